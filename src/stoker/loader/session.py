"""What a loader shares with its iterators and keeps from one epoch to the next."""

from __future__ import annotations

import time
import warnings
import weakref
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any, Protocol

from stoker.engine.backends import backend_for
from stoker.engine.background import Deadline, KeptThread
from stoker.engine.protocol import Backend
from stoker.engine.scheduler import DROP_SECONDS
from stoker.loader.config import Config
from stoker.loader.history import History
from stoker.loader.plans import Delivery
from stoker.loader.tally import Tally
from stoker.observe.counters import ConsumerCounters, WorkerCounters
from stoker.observe.monitor import Monitor, Recording
from stoker.observe.stats import Stats

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage


class Closable(Protocol):
    def close(self, timeout: float | None) -> bool: ...


class Equipment:
    """Made on first use, and again after `close`."""

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.threads: list[KeptThread] = []  # idle ones
        self._backend: tuple[tuple[Any, Any], Backend] | None = None
        self._stage: tuple[tuple[Any, ...], DeviceStage] | None = None
        self._retired: list[Closable] = []  # what a later close() still has to vouch for

    def backend(self, config: Config) -> Backend:
        key = (config.executor, config.context)
        if self._backend is None or self._backend[0] != key:
            if self._backend:
                self._retired.append(self._backend[1])
            self._backend = (key, backend_for(*key, self.recording))
        return self._backend[1]

    def stage(self, config: Config) -> DeviceStage | None:
        if config.device is None:
            return None
        key = (config.device, config.device_transform, config.device_prefetch)
        if self._stage is None or self._stage[0] != key:
            from stoker.device.stage import DeviceStage

            self._stage = (key, DeviceStage(*key))
        return self._stage[1]

    def still_stopping(self, straggler: Closable) -> None:
        self._retired.append(straggler)

    def close(self, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        parts: list[Closable] = [*self._retired, *self.threads]
        parts += [self._backend[1]] if self._backend else []
        parts += [self.recording] if self.recording else []
        self._backend, self.recording, self.threads = None, None, []
        self._retired = [part for part in parts if not part.close(deadline.left())]
        if self._stage:
            self._stage[1].close()
        return not self._retired


class Session:
    def __init__(self, history: History | None = None) -> None:
        self.history = history or History()
        self.consumer, self.workers = ConsumerCounters(), WorkerCounters()
        self.equipment, self._tally = Equipment(), Tally()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._finalize: Finalize[Any] | None = None

    def start(self, config: Config) -> None:
        equipment = self.equipment
        self._tally.pass_started(config)
        if self._finalize is None:
            self._finalize = Finalize(self, equipment.close, (DROP_SECONDS,), exitpriority=5)
        if config.monitor is not None and equipment.recording is None:
            columns = partial(_trainer_columns, self.consumer, self.workers)
            recording = equipment.recording = Recording(Monitor.of(config.monitor), config.rank, columns)
            self.workers.span = recording.span if recording.tracing else None

    def stop_iterators(self, deadline: Deadline, reason: str | None = None) -> None:
        for iterator in list(self.iterators):
            iterator.stop(deadline.left(), reason)

    def close(self, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        self.stop_iterators(deadline)
        return self.equipment.close(deadline.left())

    def waited(self, started: float) -> None:
        ended = time.monotonic()
        self.consumer.waited(started, ended)
        if self.workers.span:
            self.workers.span("trainer", "wait", started, ended - started)

    def received(self, delivery: Delivery) -> None:
        consumer, note = self.consumer, delivery.note
        if delivery.error is not None:
            consumer.errors += 1
        elif delivery.is_batch:
            consumer.batches += 1
            consumer.samples += note.samples if note else 0
        if not note:
            return
        consumer.errors += len(note.bad)
        self.history.has_unsaved_state |= note.has_unsaved_state
        if note.warning:
            warnings.warn(f"{note.warning} The resume is not exact.", stacklevel=5)
        self._tally.add(delivery, delivery.worker, delivery.seconds, note)

    def stats(self) -> Stats:
        return self._tally.stats(self.consumer, self.workers)

    def copy(self) -> Session:
        """For a copy of the loader: the epoch and any loaded state, and nothing that runs."""
        history = self.history
        return Session(History(replace(history.epochs), None, history.pending, history.strict))

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.copy().history,)


def _trainer_columns(consumer: ConsumerCounters, workers: WorkerCounters) -> dict[str, float]:
    return {
        "batches": consumer.batches,
        "samples": consumer.samples,
        **consumer.so_far(),
        "buffered_bytes": workers.buffered_bytes,
        "restarts": workers.restarts,
        "errors": consumer.errors,
    }
