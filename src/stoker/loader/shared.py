"""What a loader shares with its iterators, and keeps from one epoch to the next."""

from __future__ import annotations

import os
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from stoker.diagnostics.monitor import Monitor, Recording
from stoker.engine.backend import Backend
from stoker.loader.autoscaler import Autoscaler
from stoker.loader.chunk_run import ChunkRun
from stoker.loader.config import Config
from stoker.loader.position import Position
from stoker.loader.statistics import StatsCollector
from stoker.loader.steps import DrawHistory
from stoker.loader.uneven.flag import PaddingFlag
from stoker.resources import DROP_SECONDS, Closable, Deadline, Finalizer, Resources, ThreadPool

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage
    from stoker.loader.iterator import LoaderIterator


class LoaderState:
    """A loader's position and totals, and the resources that outlive its passes.

    Each resource is made on first use, and again after `close`. An iterator keeps this alive, not the loader.
    """

    def __init__(self, position: Position | None = None) -> None:
        self.position, self.stats = position or Position(), StatsCollector()
        self.iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self.resources, self.pid = Resources(), os.getpid()
        self.idle_threads: list[ThreadPool] = []  # a device's libraries keep handles for each thread
        self.has_warned_of_replay = False
        self.padding = PaddingFlag()
        self.common_length: tuple[int | None] | None = None  # see `internals.agree_on_length`
        self.is_alone = False  # see `internals.join_ranks`
        self.owes_rewind: Closable | None = None  # the workers of a pass that was left during a slow read
        self._recording: Recording | None = None
        self._backend: Backend | None = None
        self._autoscaler: Autoscaler | None = None
        self._measuring = ThreadPool("memory")  # the autoscaler's
        self._stage: tuple[tuple[Any, ...], DeviceStage] | None = None
        self.draw_history = DrawHistory()  # of the latest stage
        self._finalizer = Finalizer(partial(self.resources.close, DROP_SECONDS))

    def start_monitor(self, config: Config) -> None:
        if config.monitor is not None and self._recording is None:
            recording = Recording(Monitor.of(config.monitor), config.rank, self.stats.log_columns)
            self._recording = self.resources.add(recording)
            self.stats.workers.span = recording.span if recording.tracing else None

    def backend(self, config: Config) -> Backend:
        if self._backend is None or self._backend.executor != config.executor:
            self._backend = self.resources.add(Backend(config.executor, self._recording))
        return self._backend

    def autoscaler(self, config: Config) -> Autoscaler:
        thread = self.resources.add(self._measuring)
        self._autoscaler = self._autoscaler or Autoscaler(self.stats, thread, config.first_workers)
        return self._autoscaler

    def stage(self, config: Config) -> DeviceStage | None:
        if config.device is None:
            return None
        seeds = config.seed is not None and config.device_transform is not None
        key = (config.device, config.device_transform, config.device_prefetch, seeds)
        if self._stage is None or self._stage[0] != key:
            from stoker.device.stage import DeviceStage

            stage = DeviceStage(*key, counters=self.stats.device)
            self._stage, self.draw_history = (key, stage), DrawHistory()
        return self.resources.add(self._stage[1])

    def thread(self) -> ThreadPool:
        return self.resources.add(self.idle_threads.pop() if self.idle_threads else ThreadPool("device"))

    def take_back_dataset(self) -> None:
        """End any pass whose thread reads the trainer's stateful dataset, so that it is rewound by now."""
        for iterator in list(self.iterators):
            if iterator.config.rewinds_here and iterator.is_running:
                iterator.stop(None, "iter() or set_epoch() has ended this pass over a stateful dataset.")
        owing, self.owes_rewind = self.owes_rewind, None
        if owing:
            owing.close(None)

    def close(self, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        for iterator in list(self.iterators):
            iterator.stop(deadline.left())
        if isinstance(self.position.run, ChunkRun):
            self.position.run.open_chunks = None
        self._recording, self._backend, self.idle_threads = None, None, []
        return self.resources.close(deadline.left())

    def copy(self) -> LoaderState:
        """For a copy of the loader, in this process or another: its position, and nothing that runs."""
        return LoaderState(self.position.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderState, (self.position.copy(),)
