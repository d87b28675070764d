"""What a worker measures and notices while it loads, for `stats()`. None of it changes a batch."""

from __future__ import annotations

import contextlib
import heapq
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

from stoker.call_context import CacheUse
from stoker.diagnostics.clues import ProbeReadings
from stoker.diagnostics.counters import LONG_SECONDS, SLOWEST
from stoker.engine.protocol import WorkerEnv
from stoker.fetch.generator_watch import GLOBAL_GENERATORS, GeneratorWatch, checksum_of
from stoker.fetch.messages import WHOLE_BATCH, WorkerConfig
from stoker.fetch.stream_tally import StreamTally

TIMED_SECONDS = 100e-6  # cheaper samples are neither timed nor marked, which would slow them by over 3%
# Time in the dataset earns credit, and each sample spends TIMED_SECONDS of it. So a loader's first 200
# samples are timed, and after a slow one among cheap ones, as many as leave the average above that mark.
_FIRST_CREDIT, _MOST_CREDIT = 0.02, 2.0
_CHECKED_BATCHES = (1, 2, 3, 8, 16, 64)
_MEASURE_EVERY = 0.05


class WorkerProbe:
    """Times one worker's samples, and gathers the readings that the trainer compares between workers.

    No failure in here reaches the user: a dataset may hold anything.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self.measure_at = _next_tick()
        self._readings: dict[str, Any] = {}
        self.cache_use = CacheUse()
        self._batches, self._has_peers = 0, False
        self._private_generators: Callable[[], Mapping[str, Any]] = dict
        self._watch: GeneratorWatch | None = None
        self.info_reads: set[str] | None = set() if config.is_iterable else None  # see `StreamTally`
        self.tally: StreamTally | None = None  # while it is of interest
        self._credit = 0.0 if config.hints.has_cheap_samples else _FIRST_CREDIT
        self.times_samples = self._credit > 0
        self._slowest = [min(config.hints.slow_seconds, LONG_SECONDS)] * SLOWEST  # a heap
        self._slow: list[tuple[float, int]] = []
        self._has_timed = False  # a sample of the present batch

    def start_comparing(
        self, generators: Callable[[], Mapping[str, Any]], env: WorkerEnv, *, is_carried: bool
    ) -> None:
        """Before a new worker's first pass. `generators` gives the private ones that it has now.

        With `is_carried` it goes on from a persistent worker's last epoch, and so shares that one's origin.
        """
        config = self._config
        self._has_peers = env.num_workers > 1
        if not env.own_process or not (config.is_iterable or config.seed is None):
            return
        # The global ones differ by worker and epoch, unless the user's code seeds them.
        also = GLOBAL_GENERATORS if config.worker_init_fn and config.seed is None else {}
        self._private_generators = generators
        if config.hints.compares_generators and not is_carried:
            with contextlib.suppress(Exception):
                self._watch = GeneratorWatch(lambda: {**generators(), **also}, is_stream=config.is_iterable)
        if self._has_peers and self.info_reads is not None:
            self.tally, self.measure_at = StreamTally(self.info_reads), 0.0

    def stop_comparing(self) -> None:
        self._has_peers, self._watch, self.tally = False, None, None

    def measure(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call it, and note how long it queued for a core, and how long it neither ran nor queued."""
        if self.tally and self.tally.is_beginning:
            return self.tally.call(function, argument)
        if not self._batches:  # imports and opening files are not what loading is like
            return function(argument)
        # The whole process's CPU time, as a thread may be waiting for its fellows.
        queued, ran, started = _queued_seconds(), time.process_time(), time.monotonic()
        value = function(argument)
        seconds = time.monotonic() - started
        ran, queued = time.process_time() - ran, min(_queued_seconds() - queued, seconds)
        blocked = max(0.0, seconds - ran - queued)
        self._readings.update(measured_seconds=seconds, blocked_seconds=blocked, queued_seconds=queued)
        self.measure_at = _next_tick()
        return value

    def timed(self, slot: int, seconds: float) -> None:
        self._has_timed = True
        if seconds > self._slowest[0]:
            heapq.heapreplace(self._slowest, min(seconds, LONG_SECONDS))
            self._slow.append((seconds, slot))

    def forget_slow(self) -> None:
        self._slow, self._has_timed = [], False

    def finish_batch(
        self, seconds: float, samples: int
    ) -> tuple[tuple[tuple[float, int], ...], ProbeReadings | None]:
        """Given the time of a batch's fetch, returns its slow samples and any new readings."""
        credit = self._credit + seconds - samples * TIMED_SECONDS
        self._credit, self.times_samples = min(credit, _MOST_CREDIT) if credit > 0 else 0.0, credit > 0
        if not self._has_timed and seconds > self._slowest[0]:
            self.timed(WHOLE_BATCH, seconds)
        self._batches, self._has_timed = self._batches + 1, False
        if (self._watch or self._has_peers) and self._batches in _CHECKED_BATCHES:
            with contextlib.suppress(Exception):
                self._check()
        if self.tally:
            with contextlib.suppress(Exception):
                self._report_stream(self.tally)
        if (use := self.cache_use).served:
            self._readings.update(cache_hits=use.hits, cache_misses=use.misses)
            use.hits -= self._readings["cache_hits"]  # other threads may be counting
            use.misses -= self._readings["cache_misses"]
        if not (self._slow or self._readings):
            return (), None
        slow, self._slow, readings, self._readings = self._slow, [], self._readings, {}
        return tuple(slow), ProbeReadings(**readings) if readings else None

    def _check(self) -> None:
        if self._watch and (marks := self._watch.marks(self._batches)):
            self._readings["marks"] = marks
        if self._batches == 1 and self._has_peers and hasattr(os, "sched_getaffinity"):
            cores = os.sched_getaffinity(0)
            if len(cores) == 1 < (os.cpu_count() or 1):
                self._readings["only_core"] = (socket.gethostname(), *cores)

    def _report_stream(self, tally: StreamTally) -> None:
        if (beginning := tally.beginning()) is not None:  # private generators may differ by worker too
            self._readings["beginning"] = hash((beginning, checksum_of(self._private_generators())))
        if whole := tally.whole():
            self._readings["whole"] = whole
        if tally.is_over:
            self.tally = None


def _next_tick() -> float:
    """Measuring by the clock's ticks costs short passes no more than long ones."""
    return (time.monotonic() // _MEASURE_EVERY + 1) * _MEASURE_EVERY


def _queued_seconds() -> float:
    """This thread's time in the run queue, or 0 where the system does not tell."""
    queued = 0
    with (
        contextlib.suppress(OSError, ValueError, IndexError),
        open("/proc/thread-self/schedstat", "rb", 0) as file,
    ):
        queued = int(file.read(100).split()[1])
    return queued / 1e9
