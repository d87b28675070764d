"""A loader's totals, from what the workers say about each batch that the trainer receives."""

from __future__ import annotations

import warnings
from typing import Any

from stoker.fetch.batch import as_list
from stoker.fetch.recipe import WHOLE_BATCH, Note
from stoker.loader.config import Config
from stoker.loader.plans import Delivery
from stoker.observe.bottleneck import Circumstances, explained
from stoker.observe.clues import Clues, Comparison
from stoker.observe.counters import LONG_SECONDS, ConsumerCounters, Slow, Slowest, WorkerCounters
from stoker.observe.findings import Finding, printable
from stoker.observe.stats import Stats, share

_ENOUGH_MEASURED_SECONDS = 0.01


class Tally:
    def __init__(self) -> None:
        self._fetch = self._collate = self._transform = self._worked = self._device = 0.0
        self._measured = self._blocked = self._queued = 0.0
        self._slowest = Slowest()
        self._circumstances = Circumstances()
        self._findings: dict[str, Finding] = {}
        self._comparison = Comparison(0)
        self._workers, self._batch_size = 0, 1
        self._is_batched = self._has_device = self._transfers = False

    def pass_started(self, config: Config) -> None:
        self._workers, self._batch_size = config.workers, config.batch_size or 1
        self._is_batched = config.source.is_batched
        self._circumstances = Circumstances(
            self._circumstances.long_samples,
            config.concurrency,
            has_threads=config.uses_threads,
            is_persistent=config.persistent,
            is_stream=config.is_stream,
            is_bound=config.is_bound,
        )
        self._has_device, self._transfers = config.device is not None, config.has_own_generators
        self._comparison = Comparison(config.workers)

    def add(self, delivery: Delivery, worker: int, seconds: float, note: Note) -> None:
        if delivery.error is None:
            self._fetch += note.fetch_seconds
            self._collate += note.collate_seconds
            self._transform += note.transform_seconds
            self._worked += seconds
            if self._has_device and delivery.is_batch:
                self._device += delivery.value.copy_seconds + delivery.value.transform_seconds
        for took, slot in note.slow:
            if (took > self._slowest.floor or took >= LONG_SECONDS) and note.samples:
                slow = self._slow(delivery, worker, note, took, slot)
                self._slowest.add(slow)
                if took >= LONG_SECONDS and not slow.is_first:
                    self._circumstances.long_samples.add(took, len(slow.index) if slow.is_batch else 1)
        if note.clues:
            self._compare(worker, note.clues, note)

    def stats(self, consumer: ConsumerCounters, workers: WorkerCounters) -> Stats:
        loading, loop = self._fetch + self._collate + self._transform, consumer.loop_seconds
        measured = self._measured if self._measured >= _ENOUGH_MEASURED_SECONDS else 0.0
        stats = Stats.of(
            consumer,
            consumer.samples,
            restarts=workers.restarts,
            buffered_bytes=workers.buffered_bytes,
            fetch_seconds=self._fetch,
            collate_seconds=self._collate,
            transform_seconds=self._transform,
            transfer_seconds=max(0.0, self._worked - loading) if self._transfers else 0.0,
            device_seconds=self._device,
            blocked_fraction=share(self._blocked, measured),
            queued_fraction=share(self._queued, measured),
            worker_busy=tuple(share(workers.busy_seconds.get(n, 0.0), loop) for n in range(self._workers)),
            slowest=self._slowest.entries,
            findings=tuple(self._findings.values()),
        )
        return explained(stats, self._circumstances)

    def _slow(self, delivery: Delivery, worker: int, note: Note, seconds: float, slot: int) -> Slow:
        number, place, is_stream = delivery.key[0], "", self._circumstances.is_stream
        indices: Any
        if is_stream:
            indices = range(number * self._batch_size, number * self._batch_size + note.samples)
            place = f"worker {worker}'s stream" if self._workers > 1 else "the stream"
        else:
            indices = as_list(delivery.key[1], is_batched=self._is_batched)
        is_first = slot <= 0 and number < (1 if is_stream else max(1, self._workers))
        if slot == WHOLE_BATCH and len(indices) != 1:
            return Slow(tuple(indices), seconds, True, place, is_first)
        index = indices[slot]
        return Slow(index.tolist() if hasattr(index, "tolist") else index, seconds, False, place, is_first)

    def _compare(self, worker: int, clues: Clues, note: Note) -> None:
        self._measured += clues.measured_seconds
        self._blocked += clues.blocked_seconds
        self._queued += clues.queued_seconds
        for finding in self._comparison.add(worker, clues, note.digest):
            if finding.kind not in self._findings:
                self._findings = {**self._findings, finding.kind: finding}  # `stats` may be reading the old
                warnings.warn(printable(str(finding)), stacklevel=7)
