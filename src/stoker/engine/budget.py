"""How far to read ahead and how much to put in one request, from measured sizes and costs."""

from __future__ import annotations

import math
import resource
from dataclasses import dataclass

import psutil

from stoker.engine.protocol import Result
from stoker.rank_share import rank_share

TORCH_PREFETCH_FACTOR = 2  # the default of torch's DataLoader
_MOST_A_WORKER = 128
_MOST_IN_FREE_ORDER = 64  # what a stuck worker holds is held up, and listed in a state
_USUAL_BYTES_A_WORKER = 64 << 20  # beyond two results, a worker reads no further ahead by default
_REQUEST_BYTES = 8 << 20
_WORK_A_MESSAGE = 40  # a request should take this many times what its messages cost
_HEADROOM = 1.25  # for results somewhat larger than any so far


@dataclass(frozen=True)
class Limits:
    """The user's bounds on one scheduler."""

    in_order: bool = True
    max_bytes: int | None = None  # None: a share of the memory
    per_worker: int | None = None  # results ahead
    least_request: int = 1  # tasks that a worker needs at once to keep busy
    overlaps: bool = False  # a worker starts on its next request before it has finished this one
    timeout: float | None = None
    sample_timeout: float | None = None
    max_retries: int = 3


def default_buffer_bytes() -> int:
    """A quarter of this rank's memory.

    Under `ulimit -v` it is at most an eighth of the address space that is left, since a trainer maps
    more than it has read ahead, and may have several loaders.
    """
    share = rank_share().memory // 4
    address_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_limit != resource.RLIM_INFINITY:
        share = min(share, (address_limit - int(psutil.Process().memory_info().vms)) // 8)
    return max(1, share)


class Budget:
    """The read-ahead of one scheduler. It decides only when tasks are sent, never what they give."""

    size: int  # tasks that may be sent or ready
    request_size: int  # tasks in one request
    refill: int  # the room to wait for before sending more, so that requests stay whole
    depth: int  # tasks that one worker may hold where any could do them: a slow one holds up the rest
    byte_limit: float  # see `Request`
    seconds_limit: float

    def __init__(self, limits: Limits, message_seconds: float) -> None:
        self._limits, self._message_seconds = limits, message_seconds
        self.max_bytes = limits.max_bytes or default_buffer_bytes()
        self.away = 0.0  # a fading maximum of the consumer's time between results
        self.longest = 0.0  # the seconds of the slowest task so far
        self._bytes = 1.0  # a slowly fading maximum
        self._seconds = 0.0  # a moving average; 0 until a task is done

    @property
    def bytes_ahead(self) -> int:
        """The most that is sent or ready, in bytes."""
        return int(self.size * self._bytes)

    def update(self, workers: int, results: list[Result]) -> None:
        """Take the measurements of a reply into account."""
        limits, size, cost = self._limits, self._bytes, self._seconds
        for result in results:
            size = result.nbytes if result.nbytes > size else size * 0.99
            cost = 0.9 * cost + 0.1 * result.seconds if cost else max(result.seconds, 1e-7)
            if result.seconds > self.longest:
                self.longest = result.seconds
        self._bytes = size = max(size, results[-1].nbytes if results else 0, 1.0)
        self._seconds = cost

        most = _MOST_A_WORKER if limits.in_order else _MOST_IN_FREE_ORDER
        most = min(limits.per_worker or most, most)
        if not cost:
            # Nothing is known, so a limit that the user set allows only what is always allowed.
            self.size = workers * (1 if limits.max_bytes else min(most, 2 * limits.least_request))
        else:
            if limits.max_bytes is None and limits.per_worker is None:
                most = min(most, max(2 * limits.least_request, int(_USUAL_BYTES_A_WORKER / size)))
            self.size = max(workers, min(workers * most, int(self.max_bytes / (size * _HEADROOM))))

        share, worthwhile = -(-self.size // workers), _WORK_A_MESSAGE * self._message_seconds
        cheap = int(min(worthwhile / cost, _REQUEST_BYTES / size)) if cost else 1
        request = self.request_size = max(1, min(cheap, share // 3), min(limits.least_request, share))
        self.refill = max(1, min(request * workers, self.size // 3)) if request > 1 else 1
        self.byte_limit = max(size * _HEADROOM, self.max_bytes / self.size)
        self.seconds_limit = 4 * (request * cost + worthwhile) if cost else math.inf

        unattended = 2 * self.away + 5 * self._message_seconds  # how long a worker must do without us
        if not cost or (limits.overlaps and self.away < cost):
            extra = request
        elif unattended < 0.05 * cost * request / limits.least_request:
            extra = 0
        else:
            extra = max(request, math.ceil(unattended / cost))
        self.depth = min(share, request + extra)
