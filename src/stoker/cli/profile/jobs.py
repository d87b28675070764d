"""What `stoker profile` runs in its host. Each job emits what it knows so far, until it is killed."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils import data

from stoker.cli.host import BadTarget
from stoker.cli.profile.lines import LineTimer
from stoker.cli.profile.search import Facts, Setting
from stoker.cli.report.digest import digest_all
from stoker.cli.report.logs import find_logs
from stoker.cli.report.summary import summarise
from stoker.cli.subject import Subject, spelled
from stoker.loader.data_loader import DataLoader
from stoker.loader.options import keeps_state
from stoker.observe.clues import unsharded_stream
from stoker.observe.findings import Finding
from stoker.observe.monitor import Monitor
from stoker.pipeline.api import Pipeline

Emit = Callable[[Any], None]

_EMIT_SECONDS = 0.05
_SAMPLES_OF_RESOURCES = 24
_FROM_LOGS = ("copy-on-write", "memory-leak", "restarts", "errors")
_TRIED = ("num_workers", "executor", "concurrency", "persistent_workers")
_NOT_LOADING = ("device", "device_transform", "device_prefetch", "pin_memory", "pin_memory_device", "monitor")
_FOR_PROCESSES = ("multiprocessing_context", "sample_timeout")
_FOR_WORKERS = (*_FOR_PROCESSES, "prefetch_factor", "timeout")


def facts(subject: Subject, emit: Emit, batch_size: int) -> None:
    if isinstance(subject.made, Pipeline):
        raise BadTarget(f"{subject.target}() returned a Pipeline, whose stats() has each stage's share")
    given = subject.arguments(batch_size)
    kept = {name: value for name, value in given.items() if name not in _TRIED}
    needs_processes = any(name in given for name in _FOR_PROCESSES)
    is_plain = not (subject.is_stream or keeps_state(subject.dataset))
    emit(
        Facts(
            spelled(kept),
            workers=given.get("num_workers", 0) if subject.is_loader else None,
            is_stream=subject.is_stream,
            allows_no_workers=not needs_processes and "worker_init_fn" not in given,
            allows_threads=is_plain and not needs_processes and "worker_init_fn" not in given,
            allows_concurrency=is_plain,
            allows_seed=is_plain and "seed" not in given and "generator" not in given,
            needs_workers=_FOR_WORKERS,
        )
    )


def rate(subject: Subject, emit: Emit, batch_size: int, setting: Setting) -> None:
    """Emits a `Trial`'s measurements."""
    loader = _loader(subject, batch_size, setting)
    size = _mean_batch_size(loader)
    started = emitted = warm_at = time.perf_counter()
    first, warm_up = 0.0, max(1, setting.workers)  # each worker's first batch comes at about the same time
    for count, _ in enumerate(_endless(loader), 1):
        now = time.perf_counter()
        first = first or now - started
        if count == warm_up:
            warm_at = now
        if count <= 4 * warm_up or now - emitted > _EMIT_SECONDS:
            is_steady = count >= 4 * warm_up and now - warm_at > _EMIT_SECONDS
            batches = (count - warm_up) / (now - warm_at) if is_steady else count / (now - started)
            emit((batches * size, first, 1 / batches, is_steady))
            emitted = now


def lines(subject: Subject, emit: Emit, batch_size: int) -> None:
    timer = LineTimer(subject.dataset)
    loader = _loader(subject, batch_size, Setting(0))

    def report() -> None:
        while True:
            time.sleep(_EMIT_SECONDS)
            emit(timer.slowest())

    threading.Thread(target=report, daemon=True).start()
    started = time.perf_counter()
    timer.start()
    for count, _ in enumerate(_endless(loader)):
        if count == 0 and time.perf_counter() - started < 4 * _EMIT_SECONDS:
            timer.forget()  # start-up, where there is time for more batches


def watch(subject: Subject, emit: Emit, batch_size: int, workers: int, folder: str, seconds: float) -> None:
    """Emits the loader's findings, while the monitor logs to `folder`."""
    interval = max(0.02, seconds / _SAMPLES_OF_RESOURCES)
    loader = _loader(subject, batch_size, Setting(workers), monitor=Monitor(folder, interval, interval))
    emitted = 0.0
    counts: list[int] = []  # the samples of the first epoch, once it has ended
    while True:
        for _ in loader:
            if time.perf_counter() - emitted > _EMIT_SECONDS:
                emit((loader.stats().findings, counts))
                emitted = time.perf_counter()
        counts = counts or [_some(loader.stats().samples)]
        emit((loader.stats().findings, counts))


def resources(subject: Subject, emit: Emit, folder: str) -> None:
    summary = summarise(Path(folder), digest_all(find_logs(Path(folder))))
    found = [each for each in summary.findings if each.kind in _FROM_LOGS]
    emit([Finding(each.kind, each.title, each.evidence[0], each.remedy) for each in found])


def duplicates(subject: Subject, emit: Emit, batch_size: int, workers: int, samples: int) -> None:
    """Counting also finds a stream whose copies differ by their noise."""
    loader = _loader(subject, batch_size, Setting(1))
    for _ in loader:
        pass
    alone = loader.stats().samples
    if alone * workers == samples:
        emit([unsharded_stream(f"One worker gives {alone:,} samples, and {workers} give {samples:,}.")])


def _loader(subject: Subject, batch_size: int, setting: Setting, **more: Any) -> Any:
    left_out = {*_TRIED, *_NOT_LOADING, *(() if setting.workers else _FOR_WORKERS)}
    given = {name: value for name, value in subject.arguments(batch_size).items() if name not in left_out}
    given |= setting.arguments() | more
    if setting.library == "stoker":
        return DataLoader(subject.dataset, **given)
    if transform := given.get("batch_transform"):
        default = data.default_convert if given.get("batch_size", 1) is None else data.default_collate
        given["collate_fn"] = partial(_collate_then, given.get("collate_fn", default), transform)
    known = inspect.signature(data.DataLoader).parameters
    return data.DataLoader(subject.dataset, **{name: given[name] for name in given if name in known})


def _collate_then(collate: Callable[[Any], Any], transform: Callable[[Any], Any], samples: Any) -> Any:
    return transform(collate(samples))


def _endless(loader: Any) -> Iterator[None]:
    while True:
        count = 0
        for count, _ in enumerate(loader, 1):  # noqa: B007
            yield
        _some(count)


def _some(count: int) -> int:
    if not count:
        raise BadTarget("the dataset gives no batches")
    return count


def _mean_batch_size(loader: Any) -> float:
    if loader.batch_sampler is None:
        return 1.0
    if loader.batch_size is None:
        sizes = [len(batch) for batch in itertools.islice(loader.batch_sampler, 100)]
        return sum(sizes) / _some(len(sizes))
    with contextlib.suppress(TypeError, ZeroDivisionError):
        if not loader.drop_last:
            return len(loader.sampler) / len(loader)
    return float(loader.batch_size)
