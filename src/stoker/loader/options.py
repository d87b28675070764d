"""Checks of the options that torch does not have."""

from __future__ import annotations

import math
import operator
from typing import Any

from torch.utils.data import IterableDataset

from stoker._compat import callers
from stoker._compat import datasets as hugging_face
from stoker.checks import check_callable, checked_int
from stoker.diagnostics.monitor import Monitor
from stoker.engine.backend import executor_kind
from stoker.fetch.lazy import LazyDataset
from stoker.state.serialize import is_stateful


class DefaultPrefetch(int):
    """torch's default of 2, which caps nothing, also when a framework passes it back in."""

    __slots__ = ()


def keeps_state(dataset: Any) -> bool:
    return dataset.keeps_state if isinstance(dataset, LazyDataset) else is_stateful(dataset)


def check(loader: Any) -> None:
    _check_values(loader)
    _check_workers(loader, executor_kind(loader.executor))
    if loader.seed is not None and loader.generator is not None:
        raise ValueError(
            "seed and generator both decide the order and the random augmentation: use only one of them"
        )
    if loader.seed is not None and callers.is_deterministic_engine_calling():
        raise ValueError(
            "ignite's DeterministicEngine resumes by seeding the global generators, and never tells a loader "
            "its position, so with seed the batches would differ after a resume. Leave out seed, or use "
            "ignite's Engine and save the loader in the checkpoint."
        )
    if loader.device is not None:
        from stoker.device.stage import check_device

        check_device(loader.device)
    elif loader.device_transform is not None:
        raise ValueError(
            'device_transform needs device=, which may be "cpu"; use batch_transform to run in the workers'
        )
    if isinstance(loader.dataset, IterableDataset):
        _check_stream(loader)


def _check_values(loader: Any) -> None:
    checked_int("concurrency", loader.concurrency, 1)
    checked_int("max_retries", loader.max_retries, 0)
    checked_int("device_prefetch", loader.device_prefetch, 1)
    if loader.seed is not None:
        checked_int("seed", loader.seed)
    if loader.max_errors is not None:
        checked_int("max_errors", loader.max_errors, 0)
    if (size := loader.max_buffer_bytes) is not None:
        checked_int("max_buffer_bytes", int(size) if type(size) is float and math.isfinite(size) else size, 1)
    if loader.snapshot_every_n_steps not in ("auto", None):
        checked_int('snapshot_every_n_steps, if not "auto",', loader.snapshot_every_n_steps, 0)
    if loader.on_error not in ("raise", "skip", "replace"):
        raise ValueError(f'on_error must be "raise", "skip" or "replace", got {loader.on_error!r}')
    seconds = loader.sample_timeout
    if seconds is not None and not (isinstance(seconds, (int, float)) and 0 < seconds < math.inf):
        raise ValueError(f"sample_timeout must be a positive number of seconds, or None, got {seconds!r}")
    for name in ("batch_transform", "device_transform"):
        if getattr(loader, name) is not None:
            check_callable(name, getattr(loader, name))
    if loader.monitor is not None:
        Monitor.of(loader.monitor)


def _check_workers(loader: Any, executor: str) -> None:
    workers = operator.index(loader.num_workers)
    if executor == "ray" and workers == 0:
        raise ValueError("num_workers is the number of Ray actors, so it must be at least 1")
    if executor != "ray" and getattr(loader.dataset, "needs_ray", False) is True:
        raise ValueError(
            "A dataset from cluster.dataset() exists only in Ray workers: pass executor=cluster, "
            "or use stoker.LazyDataset"
        )
    if executor != "process" and loader.multiprocessing_context is not None:
        raise ValueError('multiprocessing_context is only for executor="process"')
    if loader.sample_timeout is not None and (workers == 0 or executor == "thread"):
        raise ValueError(
            'sample_timeout needs workers that can be killed: use num_workers > 0 and executor="process"'
        )
    if executor == "thread" and workers > 1 and keeps_state(loader.dataset):
        raise ValueError(
            "Threads share one dataset, so its state_dict() would match no batch: "
            'use executor="process", or one thread'
        )


def _check_stream(loader: Any) -> None:
    if loader.executor == "thread" and loader.num_workers > 1:
        raise ValueError(
            'An iterable dataset would be read whole by each thread: use executor="process", or one thread'
        )
    if loader.concurrency > 1:
        raise ValueError("concurrency needs a map-style dataset: for an iterable one, use more workers")
    if loader.on_error != "raise":
        raise ValueError(
            "on_error needs a map-style dataset, since a generator that has raised is finished: "
            "catch the error inside the dataset's __iter__"
        )
    is_asked_for = loader.snapshot_every_n_steps not in ("auto", None, 0)
    if is_asked_for and hugging_face.has_shuffle_buffer(loader.dataset):
        raise ValueError(
            "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so resuming from it "
            "loses and repeats samples: use snapshot_every_n_steps=None, which replays the epoch"
        )
