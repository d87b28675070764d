"""Checksums of one worker's stream, by which the trainer tells that every worker reads the same samples."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from stoker import global_rng
from stoker.call_context import context
from stoker.state import digest

# With fewer, the shards of a stream could be alike by chance.
_TELLING_SAMPLES, _TELLING_VALUES, _MANY_VALUES = 16, 3, 32
_LONGEST_BEGINNING = 1024
_FREE_SECONDS, _SHARE_OF_TIME = 0.2, 0.02  # it gives up on a stream of samples too cheap to be summed


class StreamTally:
    """Sums up a stream in constant memory, until the stream shows that it knows of the other workers.

    There are two checksums. That of the beginning also serves an endless stream, and counts only if nothing
    that differs between workers has had a part in it: workers that draw their shards at random may begin
    alike. That of the whole pass ignores the order, and so finds a stream that shuffles itself.

    Args:
        info_reads: The attributes of `get_worker_info()` that this process has read. It grows.
    """

    def __init__(self, info_reads: set[str]) -> None:
        self._info_reads = info_reads
        self.is_beginning, self.is_over = True, False
        self._has_ended = False
        self._count = self._in_order = self._in_any_order = 0
        self._values: set[digest.Digest] = set()
        self._started, self._spent = time.monotonic(), 0.0

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Run the stream's code, during the beginning."""
        before = global_rng.marks()
        try:
            return function(argument)
        finally:
            self.is_beginning &= global_rng.marks() == before and not context().has_drawn

    def read(self, samples: Sequence[Any], *, is_last: bool) -> None:
        is_too_dear = self._spent > _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._started)
        if is_too_dear or "num_workers" in self._info_reads:
            self.is_beginning, self.is_over = False, True
            return
        started, digests = time.thread_time(), [digest.extend(0, sample) for sample in samples]
        self._count, self._has_ended = self._count + len(digests), is_last
        self._in_order = hash((self._in_order, *digests))
        self._in_any_order += sum(map(hash, zip(digests)))  # sums of plain CRCs collide on regular data
        for value in digests if len(self._values) < _MANY_VALUES else ():
            self._values.add(value)
            if len(self._values) == _MANY_VALUES:
                break
        self._spent += time.thread_time() - started

    def beginning(self) -> int | None:
        """After each batch: the checksum of the beginning, once."""
        self.is_beginning &= self._info_reads.isdisjoint(("id", "seed"))
        is_telling = len(self._values) >= _TELLING_VALUES and (
            self._has_ended or self._count >= _TELLING_SAMPLES
        )
        if self.is_beginning and is_telling:
            self.is_beginning = False
            return self._in_order
        self.is_beginning &= self._count < _LONGEST_BEGINNING
        return None

    def whole(self) -> tuple[int, int] | None:
        """After each batch: the number of samples and their checksum, once the stream has ended."""
        if self.is_over or not self._has_ended:
            return None
        self.is_over, values = True, len(self._values)
        is_varied = values == _MANY_VALUES or _TELLING_VALUES <= values == self._count
        return (self._count, self._in_any_order) if is_varied else None
