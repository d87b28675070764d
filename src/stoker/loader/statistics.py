"""A loader's totals, from what the workers say about each batch that the trainer receives."""

from __future__ import annotations

import math
import time
from collections import Counter
from typing import Any

from stoker.call_context import canonical
from stoker.checks import warn_user
from stoker.diagnostics.bottleneck import Circumstances, explained
from stoker.diagnostics.clues import SHARED_GENERATOR, Comparison, Origin, ProbeReadings
from stoker.diagnostics.counters import (
    LONG_SECONDS,
    ConsumerCounters,
    DeviceCounters,
    Slow,
    Slowest,
    WorkerCounters,
    WorkerCounts,
)
from stoker.diagnostics.findings import Finding, printable
from stoker.diagnostics.stats import SourceStats, Stats, share
from stoker.engine.protocol import Result
from stoker.engine.window import Window
from stoker.fetch.batch import as_list
from stoker.fetch.messages import WHOLE_BATCH, ProbeHints
from stoker.fetch.probe import TIMED_SECONDS
from stoker.loader.config import Config
from stoker.loader.runs import EpochRun
from stoker.rank_share import rank_share

_ENOUGH_MEASURED_SECONDS = 0.01
_COMPARED_PASSES = 4  # two are enough, but frameworks open some that they do not read


class StatsCollector(ConsumerCounters):
    """The totals behind `loader.stats()`, over all passes."""

    def __init__(self) -> None:
        super().__init__()
        self.workers = WorkerCounters()
        self.device = DeviceCounters()
        self.has_unsaved_state = False  # a worker's dataset has one, which the trainer could not know
        self._fetch = self._collate = self._transform = self._worked = 0.0
        self._measured = self._blocked = self._queued = 0.0
        self._cache_hits = self._cache_misses = 0
        self._slowest = Slowest()
        self._circumstances = Circumstances()
        self._findings: dict[str, Finding] = {}
        self._comparison = Comparison(0)
        self._counts, self._transfers = WorkerCounts(), False
        self._passes = 0
        self._source_samples: Counter[str] = Counter()
        self._source_passes: dict[str, int] = {}

    def configure(self, config: Config) -> None:
        """At the start of each pass."""
        self._passes += 1
        self._transfers = config.uses_processes
        if not config.is_auto:
            self.set_num_workers(config.workers)
        self._circumstances = Circumstances(
            self._circumstances.long_samples,
            config.concurrency,
            has_threads=config.uses_threads,
            is_persistent=config.persistent,
            is_stream=config.is_iterable or config.stream is not None,
            is_bound=config.pins_batches,
            is_auto=config.is_auto,
            can_be_auto=config.can_be_auto,
            is_seeded=config.seed is not None,
            has_generator=config.generator is not None,
            prefetches_next_epoch=config.prefetches_next_epoch,
            can_prefetch_next_epoch=config.can_load_early,
            cores=rank_share().cores if config.executor == "process" and config.workers else math.inf,
        )
        self._comparison = self._comparison.for_next_pass(config.workers)

    def set_num_workers(self, count: int) -> None:
        self._counts.set(count, self.loop_seconds)

    def totals(self) -> Window:
        workers = self.workers
        loop = self.loop_seconds, self.wait_seconds, self.batches
        tasks = workers.tasks, sum(workers.busy_seconds.copy().values()), workers.task_seconds_squared
        return Window(*loop, *tasks, self._measured, self._blocked, self._queued)

    def hints(self) -> ProbeHints:
        return ProbeHints(
            has_cheap_samples=self._fetch < self.samples * TIMED_SECONDS,
            slow_seconds=self._slowest.floor,
            compares_generators=SHARED_GENERATOR not in self._findings and self._passes <= _COMPARED_PASSES,
        )

    def add(self, result: Result, run: EpochRun, waiting_since: float | None) -> None:
        """`waiting_since` is None unless the trainer gets a batch."""
        samples, fetch, collate, transform = result.timings or (0, 0.0, 0.0, 0.0)
        if result.error is None:
            self._fetch += fetch
            self._collate += collate
            self._transform += transform
            self._worked += result.seconds
        else:
            self.errors += 1
        if meta := result.meta:
            if run.config.stream and result.error is None:
                self._source_samples.update(result.task.position.sources)
                self._source_passes = result.task.position.passes
            self.errors += len(meta.bad)
            self.has_unsaved_state |= meta.has_unsaved_state
            for seconds, slot in meta.slow if samples else ():
                if seconds > self._slowest.floor or seconds >= LONG_SECONDS:
                    self._add_slow(result, run, seconds, slot)
            if readings := meta.readings:
                self._measured += readings.measured_seconds
                self._blocked += readings.blocked_seconds
                self._queued += readings.queued_seconds
                self._cache_hits += readings.cache_hits
                self._cache_misses += readings.cache_misses
                if readings.marks or readings.beginning or readings.whole or readings.only_core:
                    self._compare(result, run, readings)
        if waiting_since is not None:
            self.batches += 1
            self.samples += samples
            now = time.monotonic()
            self.waited(waiting_since, now)
            if self.workers.span:
                self.workers.span("trainer", "wait", waiting_since, now - waiting_since)

    def log_columns(self) -> dict[str, float]:
        """The trainer's row in the monitor's log."""
        return {
            "batches": self.batches,
            "samples": self.samples,
            **self.so_far(),
            "buffered_bytes": self.workers.buffered_bytes,
            "restarts": self.workers.restarts,
            "errors": self.errors,
            "start_seconds": self.start_seconds,
            **self._circumstances.log_columns(),
        }

    def stats(self) -> Stats:
        loading, busy = self._fetch + self._collate + self._transform, self.workers.busy_seconds
        measured = self._measured if self._measured >= _ENOUGH_MEASURED_SECONDS else 0.0
        lives = self._counts.lives(self.loop_seconds)
        stats = Stats.of(
            self,
            self.samples,
            restarts=self.workers.restarts,
            buffered_bytes=self.workers.buffered_bytes,
            fetch_seconds=self._fetch,
            collate_seconds=self._collate,
            transform_seconds=self._transform,
            transfer_seconds=max(0.0, self._worked - loading) if self._transfers else 0.0,
            device_seconds=self.device.seconds,
            device_copy_seconds=self.device.copy_seconds,
            device_wait_seconds=self.device.wait_seconds,
            blocked_fraction=share(self._blocked, measured),
            queued_fraction=share(self._queued, measured),
            cache_hits=self._cache_hits,
            cache_misses=self._cache_misses,
            cache_hit_rate=share(self._cache_hits, self._cache_hits + self._cache_misses),
            num_workers=len(lives),
            worker_counts=tuple(self._counts.history.copy()),
            worker_busy=tuple(share(busy.get(n, 0.0), seconds) for n, seconds in enumerate(lives)),
            sources={
                name: SourceStats(self._source_samples[name], passes)
                for name, passes in self._source_passes.items()
            },
            slowest=self._slowest.entries,
            findings=tuple(self._findings.values()),
        )
        return explained(stats, self._circumstances)

    def _add_slow(self, result: Result, run: EpochRun, seconds: float, slot: int) -> None:
        config, key, place = run.config, run.key(result), ""
        indices: Any
        if config.is_iterable:
            first = key[0] * (config.batch_size or 1)
            indices = range(first, first + result.timings[0])
            place = f"worker {result.worker}'s stream" if config.workers > 1 else "the stream"
        else:
            indices = as_list(key[1], config.source.is_batched)
        is_first = slot <= 0 and key[0] < (1 if config.is_iterable else max(1, self._counts.count))
        is_batch = slot == WHOLE_BATCH and len(indices) != 1
        index = tuple(indices) if is_batch else indices[slot]
        self._slowest.add(
            Slow(index.tolist() if hasattr(index, "tolist") else index, seconds, is_batch, place, is_first)
        )
        if seconds >= LONG_SECONDS and not is_first:
            self._circumstances.long_samples.add(seconds, len(indices) if is_batch else 1)

    def _compare(self, result: Result, run: EpochRun, readings: ProbeReadings) -> None:
        config, index = run.config, None
        if not config.is_iterable:
            index = canonical(as_list(run.key(result)[1], config.source.is_batched)[-1:])
        for finding in self._comparison.add(Origin(run.epoch, result.worker, index), readings):
            if finding.kind not in self._findings:
                self._findings = {**self._findings, finding.kind: finding}  # `stats` may be reading the old
                warn_user(printable(str(finding)))
