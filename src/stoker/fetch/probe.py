"""What a worker measures and notices while it loads, for `stats()`. None of it changes a batch."""

from __future__ import annotations

import contextlib
import heapq
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.diagnostics.clues import ProbeReadings
from stoker.diagnostics.counters import LONG_SECONDS, SLOWEST
from stoker.fetch.messages import WHOLE_BATCH
from stoker.fetch.stored_generators import StoredGenerators
from stoker.state import digest

TIMED_SECONDS = 100e-6  # cheaper samples are neither timed nor marked, which would slow them by over 3%
# Time in the dataset earns credit, and each sample spends TIMED_SECONDS of it. So a worker's first 200
# samples are timed, and after a slow one among cheap ones, as many as leave the average above that mark.
_FIRST_CREDIT, _MOST_CREDIT = 0.02, 2.0
_CHECKED_BATCHES = (1, 2, 4, 8, 16, 64)
_SAMPLES_A_BATCH = 8
# With fewer, the shards of a stream could begin alike by chance.
_TELLING_SAMPLES, _TELLING_VALUES = 16, 3
_MEASURE_EVERY = 0.05


class WorkerProbe:
    """Times one worker's samples, and gathers the readings that the trainer compares between workers.

    No failure in here reaches the user: a dataset may hold anything.
    """

    def __init__(self) -> None:
        self.measure_at = _next_tick()
        self._readings: dict[str, Any] = {}
        self._batches = self._samples = 0
        self._generators: StoredGenerators | None = None
        self._is_stream = self._has_peers = False
        self.first_values: set[digest.Digest] | None = None  # a stream's, while they are of interest
        self.times_samples, self._credit = True, _FIRST_CREDIT
        self._slowest = [0.0] * SLOWEST  # a heap
        self._slow: list[tuple[float, int]] = []
        self._has_timed = False  # a sample of the present batch

    def compare_with_peers(self, copied: Mapping[str, Any], *, is_stream: bool) -> None:
        """Before the first batch. `copied` has the user's objects of which each worker has its own."""
        self._has_peers, self._is_stream = True, is_stream
        self.first_values = set() if is_stream else None
        with contextlib.suppress(Exception):
            self._generators = StoredGenerators(copied)

    def stop_comparing(self) -> None:
        self._has_peers, self._generators, self.first_values = False, None, None

    def read(self, samples: Sequence[Any], *, is_last: bool) -> None:
        """Look at a stream's samples until they are varied enough to be compared."""
        assert self.first_values is not None
        self._samples += len(samples)
        with contextlib.suppress(Exception):
            for sample in samples[:: 1 + len(samples) // _SAMPLES_A_BATCH]:
                if len(self.first_values) < _TELLING_VALUES:
                    self.first_values.add(digest.extend(0, sample))
        if len(self.first_values) >= _TELLING_VALUES and (is_last or self._samples >= _TELLING_SAMPLES):
            self._readings["digest_tells"], self.first_values = True, None

    def measure(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call it, and note how long it queued for a core, and how long it neither ran nor queued."""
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
        if self._has_peers and self._batches in _CHECKED_BATCHES:
            with contextlib.suppress(Exception):
                self._check()
        if not (self._slow or self._readings):
            return (), None
        slow, self._slow, readings, self._readings = self._slow, [], self._readings, {}
        return tuple(slow), ProbeReadings(**readings) if readings else None

    def _check(self) -> None:
        generators = self._generators
        if generators and self._is_stream and self._batches == 1:
            generators.overlook_draws()  # all workers rightly shuffle the shards alike
        elif generators and (marks := generators.drawn()):
            self._readings["generators"] = marks
        if self._batches == _CHECKED_BATCHES[-1]:
            self.stop_comparing()
        if self._batches == 1 and hasattr(os, "sched_getaffinity"):
            cores = os.sched_getaffinity(0)
            if len(cores) == 1 < (os.cpu_count() or 1):
                self._readings["only_core"] = (socket.gethostname(), *cores)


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
