"""What a worker notices while it loads. The trainer compares the clues of all workers."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.fetch import digest
from stoker.fetch.stored_generators import StoredGenerators
from stoker.observe.clues import Clues
from stoker.order.lanes import NO_DIGEST, Digest

_CHECKED_BATCHES = (1, 2, 4, 8, 16, 64)
_SAMPLES_A_BATCH = 8
# With fewer, the shards of a stream could begin alike by chance.
_TELLING_SAMPLES, _TELLING_VALUES = 16, 3
_MEASURE_EVERY = 0.05


class Lookout:
    """No failure in here reaches the user: a dataset may hold anything."""

    def __init__(self) -> None:
        self.measure_at = 0.0
        self._clues: dict[str, Any] = {}
        self._batches = self._samples = 0
        self._generators: StoredGenerators | None = None
        self._is_stream = self._has_peers = False
        self.values: set[Digest] | None = None  # of a stream's first samples, while they are of interest

    def compare_with_peers(self, copied: Mapping[str, Any], *, is_stream: bool) -> None:
        """Before the first batch. `copied` has the user's objects of which each worker has its own."""
        self._has_peers, self._is_stream = True, is_stream
        self.values = set() if is_stream else None
        with contextlib.suppress(Exception):
            self._generators = StoredGenerators(copied)

    def stop_comparing(self) -> None:
        self._has_peers, self._generators, self.values = False, None, None

    def read(self, samples: Sequence[Any], *, is_last: bool) -> None:
        """Look at a stream's samples until they are varied enough to be compared."""
        assert self.values is not None
        self._samples += len(samples)
        with contextlib.suppress(Exception):
            for sample in samples[:: 1 + len(samples) // _SAMPLES_A_BATCH]:
                if len(self.values) < _TELLING_VALUES:
                    self.values.add(digest.extend(NO_DIGEST, sample))
        if len(self.values) >= _TELLING_VALUES and (is_last or self._samples >= _TELLING_SAMPLES):
            self._clues["digest_tells"], self.values = True, None

    def measure(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Call it, and note how long it queued for a core, and how long it neither ran nor queued."""
        if not self._batches:  # imports and opening files are not what loading is like
            return function(*args)
        # The whole process's CPU time, as a thread may be waiting for its fellows.
        queued, ran, started = _queued_seconds(), time.process_time(), time.monotonic()
        value = function(*args)
        seconds = time.monotonic() - started
        ran, queued = time.process_time() - ran, min(_queued_seconds() - queued, seconds)
        blocked = max(0.0, seconds - ran - queued)
        self._clues.update(measured_seconds=seconds, blocked_seconds=blocked, queued_seconds=queued)
        self.measure_at = started + _MEASURE_EVERY
        return value

    def take(self) -> Clues | None:
        """Once a batch."""
        self._batches += 1
        if self._has_peers and self._batches in _CHECKED_BATCHES:
            with contextlib.suppress(Exception):
                self._check()
        if not self._clues:
            return None
        clues, self._clues = self._clues, {}
        return Clues(**clues)

    def _check(self) -> None:
        generators = self._generators
        if generators and self._is_stream and self._batches == 1:
            generators.overlook_draws()  # all workers rightly shuffle the shards alike
        elif generators and (marks := generators.drawn()):
            self._clues["generators"] = marks
        if self._batches == _CHECKED_BATCHES[-1]:
            self.stop_comparing()
        if self._batches == 1 and hasattr(os, "sched_getaffinity"):
            cores = os.sched_getaffinity(0)
            if len(cores) == 1 < (os.cpu_count() or 1):
                self._clues["only_core"] = (socket.gethostname(), *cores)


def _queued_seconds() -> float:
    """This thread's time in the run queue, or 0 where the system does not tell."""
    queued = 0
    with (
        contextlib.suppress(OSError, ValueError, IndexError),
        open("/proc/thread-self/schedstat", "rb", 0) as file,
    ):
        queued = int(file.read(100).split()[1])
    return queued / 1e9
