"""From the `executor=` argument to a backend."""

from __future__ import annotations

from typing import Any

from stoker.engine.process.executor import ProcessBackend
from stoker.engine.protocol import Backend, Watcher
from stoker.engine.threads import ThreadBackend


def executor_kind(executor: object) -> str:
    """ "process", "thread" or "ray"."""
    if isinstance(executor, str) and executor in ("process", "thread", "ray"):
        return executor
    if callable(getattr(executor, "backend", None)):
        return "ray"
    raise ValueError(f'executor must be "process", "thread", "ray" or a stoker.RayCluster, got {executor!r}')


def backend_for(executor: Any, context: Any = None, watcher: Watcher | None = None) -> Backend:
    """`context` is the multiprocessing context of process workers."""
    kind = executor_kind(executor)
    if kind == "thread":
        return ThreadBackend(watcher)
    if kind == "process":
        return ProcessBackend(context, watcher)
    from stoker.engine.remote.cluster import RayCluster

    backend: Backend = (RayCluster() if executor == "ray" else executor).backend(watcher)
    return backend
