"""What `stoker profile` runs in its host. Each job emits what it knows so far, until it is killed."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils import data

from stoker import global_rng, job
from stoker.checks import is_read_in_chunks
from stoker.cli.host import BadTarget
from stoker.cli.profile import cache_trial
from stoker.cli.profile.own_code import OwnCode
from stoker.cli.profile.search import FOR_WORKERS, Facts, Setting
from stoker.cli.subject import Emit, Subject, user_objects
from stoker.diagnostics.monitor import Monitor
from stoker.engine.process import tuning
from stoker.fetch.generator_watch import checksum_of
from stoker.fetch.runner import contents_of
from stoker.loader.data_loader import DataLoader
from stoker.loader.options import AutoWorkers, has_set_epoch, state_holder
from stoker.pipeline.api import Pipeline
from stoker.resources import start_thread
from stoker.state.contents import Contents

_EMIT_SECONDS = 0.05
_SAMPLES_OF_RESOURCES = 24
_TRIED = ("num_workers", "executor", "concurrency", "persistent_workers")
_BETWEEN_EPOCHS = ("prefetch_next_epoch",)  # which a trial without a training step has no time for
_NOT_LOADING = ("device", "device_transform", "device_prefetch", "pin_memory", "pin_memory_device", "monitor")
_WATCHED_BATCHES = 16
_SHOWN = 8
_LEAST_SHARE = 0.01
Line = tuple[str, int]


def facts(subject: Subject, emit: Emit, batch_size: int) -> None:
    if isinstance(subject.made, Pipeline):
        raise BadTarget(f"{subject.target}() returned a Pipeline, whose stats() has each stage's share")
    given = subject.arguments(batch_size)
    kept = {name: _spelled(name, value) for name, value in given.items() if name not in _TRIED}
    workers = given.get("num_workers", 0) if subject.is_loader else None
    parts = subject.dataset, given.get("collate_fn"), given.get("batch_transform")
    contents = contents_of(*parts, is_read_here=False)
    is_plain = not (subject.is_stream or state_holder(subject.dataset, contents))
    takes_epoch = has_set_epoch(subject.dataset, contents)
    count = None if workers is None else int(workers)
    emit(
        Facts(
            kept,
            count,
            subject.is_stream,
            is_plain,
            _is_auto(subject),
            takes_epoch,
            is_read_in_chunks(subject.dataset),
        )
    )


def draws(subject: Subject, emit: Emit, batch_size: int) -> None:
    """Emits which parts of a map-style loader draw from a generator that threads would share."""
    loader = _loader(subject, batch_size, Setting(0))
    roots = user_objects(loader)
    is_batched, transform = loader.batch_sampler is not None, loader.batch_transform or (lambda batch: batch)
    dataset, contents = roots["dataset"], Contents(roots)
    found: set[str] = set()

    def watched(part: str, function: Callable[[Any], Any], argument: Any) -> Any:
        before = global_rng.marks(), checksum_of(contents.again().generators)
        value = function(argument)
        if (global_rng.marks(), checksum_of(contents.again().generators)) != before:
            found.add(part)
            emit(found)
        return value

    # Two samples of each batch, so that a slow dataset is heard from in time.
    for indices in itertools.islice(loader.batch_sampler if is_batched else loader.sampler, _WATCHED_BATCHES):
        if not is_batched:
            samples = watched("dataset", dataset.__getitem__, indices)
        elif fetch := getattr(dataset, "__getitems__", None):
            samples = watched("dataset", fetch, list(indices)[:2])
        else:
            samples = [watched("dataset", dataset.__getitem__, index) for index in list(indices)[:2]]
        watched("batch", lambda samples: transform(loader.collate_fn(samples)), samples)
        if "dataset" in found:
            return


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


class LineTimer:
    """A tracer that adds up the time that the thread which made it spends on each line of the user's code.

    A line's time includes what it calls in libraries. `slowest` may be called on another thread, also
    while a line hangs.
    """

    def __init__(self, dataset: Any) -> None:
        self._is_traced = OwnCode(dataset).includes
        self._seconds: defaultdict[Line | None, float] = defaultdict(float)
        self._callers: list[Line | None] = []
        self._line: Line | None = None
        self._since = time.perf_counter()
        sys.settrace(self._on_call)

    def forget(self) -> None:
        self._seconds, self._since = defaultdict(float), time.perf_counter()

    def slowest(self) -> list[dict[str, Any]]:
        seconds = self._seconds.copy()
        seconds[self._line] += time.perf_counter() - self._since
        total = sum(seconds.values())
        ranked = sorted(((took, line) for line, took in seconds.items() if line), reverse=True)
        return [
            {
                "file": file,
                "line": number,
                "code": linecache.getline(file, number).strip(),
                "share": took / total,
            }
            for took, (file, number) in ranked[:_SHOWN]
            if took >= _LEAST_SHARE * total
        ]

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_traced(frame.f_code.co_filename):
            return None
        self._callers.append(self._line)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._seconds[self._line] += time.perf_counter() - self._since
        if event == "return":
            self._line = self._callers.pop() if self._callers else None
        else:
            self._line = (frame.f_code.co_filename, frame.f_lineno)
        self._since = time.perf_counter()
        return self._on_line


def lines(subject: Subject, emit: Emit, batch_size: int) -> None:
    loader = _loader(subject, batch_size, Setting(0))
    timer = LineTimer(subject.dataset)

    def report() -> None:
        while True:
            time.sleep(_EMIT_SECONDS)
            emit(timer.slowest())

    start_thread("line-report", report)
    started = time.perf_counter()
    for count, _ in enumerate(_endless(loader)):
        if count == 0 and time.perf_counter() - started < 4 * _EMIT_SECONDS:
            timer.forget()  # start-up, where there is time for more batches


def watch(subject: Subject, emit: Emit, batch_size: int, workers: int, folder: str, seconds: float) -> None:
    """Emits the loader's findings and the samples in an epoch, while the monitor logs to `folder`."""
    interval = max(0.02, seconds / _SAMPLES_OF_RESOURCES)
    auto = {"num_workers": "auto"} if _is_auto(subject) else {}  # or the remedies would advise it
    loader = _loader(
        subject, batch_size, Setting(workers), monitor=Monitor(folder, interval, interval), **auto
    )
    emitted = 0.0
    epoch_samples = 0  # until the first epoch has ended
    while True:
        for _ in loader:
            if time.perf_counter() - emitted > _EMIT_SECONDS:
                emit((loader.stats().findings, epoch_samples))
                emitted = time.perf_counter()
        epoch_samples = epoch_samples or _some(loader.stats().samples)
        emit((loader.stats().findings, epoch_samples))


def cache(subject: Subject, emit: Emit, batch_size: int, enough_seconds: float) -> None:
    """Emits a `CacheAdvice`, or None. After `enough_seconds` it does not improve on one."""
    torch.set_num_threads(1)  # these two as in a worker
    tuning.tune_process()
    started = time.perf_counter()
    for advice in cache_trial.estimates(_loader(subject, batch_size, Setting(0))):
        emit(advice)
        if time.perf_counter() - started > enough_seconds:
            return


def _is_auto(subject: Subject) -> bool:
    return isinstance(subject.made, DataLoader) and isinstance(subject.made.num_workers, AutoWorkers)


def _spelled(name: str, value: Any) -> str:
    """As source code. An object that has no name goes by that of its argument."""
    if isinstance(value, torch.device):
        value = str(value)
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)
    own_name = getattr(value, "__name__", "")
    return own_name if isinstance(own_name, str) and own_name.isidentifier() else name


def _loader(subject: Subject, batch_size: int, setting: Setting, **more: Any) -> Any:
    job.adopt(os.urandom(16).hex())  # so each `Cache` in memory is empty, or later trials would win by hits
    left_out = {*_TRIED, *_BETWEEN_EPOCHS, *_NOT_LOADING, *(() if setting.workers else FOR_WORKERS)}
    given = {name: value for name, value in subject.arguments(batch_size).items() if name not in left_out}
    given |= setting.arguments() | more
    if _is_auto(subject) and setting.library == "stoker":  # it implies a seed
        given = {"seed": 0} | given | {"generator": None}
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
