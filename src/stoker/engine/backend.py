"""From the `executor=` argument to running workers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker.engine.process.executor import ProcessExecutor
from stoker.engine.protocol import Executor, Job, Watcher
from stoker.engine.threads import ThreadExecutor
from stoker.transport.segment_store import SegmentStore

if TYPE_CHECKING:
    from stoker.engine.ray.backend import RayBackend


def executor_kind(executor: object) -> str:
    """Which of "process", "thread" and "ray" an `executor=` argument means."""
    if isinstance(executor, str) and executor in ("process", "thread", "ray"):
        return executor
    if callable(getattr(executor, "backend", None)):
        return "ray"
    raise ValueError(f'executor must be "process", "thread", "ray" or a stoker.RayCluster, got {executor!r}')


class Backend:
    """Starts the executors of one loader or stage, and keeps Ray's actors or shared memory between them."""

    def __init__(self, executor: Any, watcher: Watcher | None = None) -> None:
        self.executor, self._watcher = executor, watcher
        self._ray: RayBackend | None = None
        self._store = SegmentStore()
        if executor_kind(executor) == "ray":
            from stoker.engine.ray.backend import RayBackend
            from stoker.engine.ray.placement import Settings

            self._ray = RayBackend(Settings(), watcher) if executor == "ray" else executor.backend(watcher)

    def start(self, job: Job, num_workers: int, multiprocessing_context: Any = None) -> Executor:
        if self._ray:
            return self._ray.start(job, num_workers)
        if self.executor == "thread":
            return ThreadExecutor(job, num_workers, self._watcher)
        return ProcessExecutor(multiprocessing_context, job, num_workers, self._watcher, self._store)

    def close(self, timeout: float | None) -> bool:
        store, self._store = self._store, SegmentStore()  # a stage may start again
        store.close()
        return self._ray is None or self._ray.close(timeout)
