"""How far to read ahead and how much to put in one order, from measured sizes and costs."""

from __future__ import annotations

import functools
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_MOST_A_WORKER = 128
_MOST_IN_FREE_ORDER = 64  # what a stuck worker holds is held up, and listed in a state
_USUAL_BYTES_A_WORKER = 64 << 20  # beyond two batches, the default window holds no more than this
_ORDER_BYTES = 8 << 20
_WORK_A_MESSAGE = 40  # an order should take this many times what its messages cost
_HEADROOM = 1.25  # for results somewhat larger than any so far


@dataclass(frozen=True)
class Limits:
    """The user's bounds on one scheduler."""

    in_order: bool = True
    max_bytes: int | None = None  # None: a share of the memory
    per_worker: int | None = None  # results ahead
    least_order: int = 1  # tasks that a worker needs at once to keep busy
    overlaps: bool = False  # a worker starts on its next order before it has finished this one
    timeout: float | None = None
    sample_timeout: float | None = None
    max_retries: int = 3


class Window:
    def __init__(self, limits: Limits, num_workers: int, message_seconds: float) -> None:
        self._limits, self._workers, self._message_seconds = limits, num_workers, message_seconds
        self.max_bytes = limits.max_bytes or default_buffer_bytes()
        self._bytes = 0.0  # a slowly fading maximum
        self._seconds = 0.0  # a moving average; 0 until a task is done
        self._away = 0.0  # a fading maximum of the consumer's time between calls
        self.update()

    def measured(self, seconds: float, nbytes: int) -> None:
        self._bytes = max(nbytes, self._bytes * 0.99)
        self._seconds = 0.9 * self._seconds + 0.1 * seconds if self._seconds else max(seconds, 1e-7)

    def consumer_was_away(self, seconds: float) -> None:
        self._away = max(seconds, self._away * 0.8)

    def update(self) -> None:
        limits, workers = self._limits, self._workers
        most = _MOST_A_WORKER if limits.in_order else _MOST_IN_FREE_ORDER
        most = min(limits.per_worker or most, most)
        size, cost = max(1.0, self._bytes), self._seconds
        if not cost:
            # Nothing is known, so a limit that the user set allows only what is always allowed.
            self.size = workers * (1 if limits.max_bytes else min(most, 2 * limits.least_order))
        else:
            if limits.max_bytes is None and limits.per_worker is None:
                most = min(most, max(2 * limits.least_order, int(_USUAL_BYTES_A_WORKER / size)))
            self.size = max(workers, min(workers * most, int(self.max_bytes / (size * _HEADROOM))))
        share = -(-self.size // workers)
        cheap = int(min(_WORK_A_MESSAGE * self._message_seconds / cost, _ORDER_BYTES / size)) if cost else 1
        self.order_size = max(1, min(cheap, share // 3), min(limits.least_order, share))
        # Waiting for room for a whole order each keeps orders from splintering.
        self.refill = max(1, min(self.order_size * workers, self.size // 3)) if self.order_size > 1 else 1
        self.byte_limit = max(size * _HEADROOM, self.max_bytes / self.size)
        self.seconds_limit = 4 * self.order_size * cost + _WORK_A_MESSAGE * self._message_seconds * 4
        if not cost:
            self.seconds_limit = math.inf
        self.depth = min(share, self._depth())

    def _depth(self) -> int:
        """Unbound tasks handed to one worker: few, since a slow one holds up the rest."""
        if not self._seconds or (self._limits.overlaps and self._away < self._seconds):
            return 2 * self.order_size
        unattended = 2 * self._away + 5 * self._message_seconds
        if unattended < 0.05 * self._seconds * self.order_size / self._limits.least_order:
            return self.order_size
        return self.order_size + max(self.order_size, math.ceil(unattended / self._seconds))


def default_buffer_bytes() -> int:
    """A quarter of the memory that this process may use, divided among the ranks on its host."""
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    counts = [int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()]
    return memory_limit() // 4 // max([1, *counts])


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or less if this process's cgroup or one above it says so."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            top, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such group here, or "max"
                    limits.append(int((root / "sys/fs/cgroup" / top / folder / name).read_text()))
    return int(min(limits))
