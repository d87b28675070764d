"""An epoch's batches of indices: their common interface, and the case where the order can be indexed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from stoker.sampling.source import IndexSource
from stoker.state.progress import Origin, Progress, SamplerCursor, SamplerState

# A batch's number, its indices, the sampler's position after it, and earlier indices for on_error="replace".
IndexBatch = tuple[int, Any, SamplerState | None, tuple[Any, ...]]

_CHUNK_BATCHES, _CHUNK_INDICES = 64, 4096  # what is read at once, where nobody can tell


class Batches(ABC):
    """The batches that an epoch still owes. They are put in `backlog`, in order, for the plan to take."""

    def __init__(self, source: IndexSource) -> None:
        self.source, self.size = source, source.batch_size
        self.backlog: deque[IndexBatch] = deque()
        self.ended = False  # nothing more will be put in the backlog
        self.error: BaseException | None = None  # what the sampler raised instead of ending
        self.paced_from = math.inf  # `pace` is needed once this many batches have been received

    @property
    def chunk(self) -> int:
        return max(1, min(_CHUNK_BATCHES, _CHUNK_INDICES // (self.size or 1)))

    @abstractmethod
    def fill(self, wanted: int) -> None:
        """Add that many batches or more to the backlog, as far as they may be read yet."""

    @abstractmethod
    def recut(self, number: int, size: int, before: SamplerState | None, taken_back: list[Any]) -> None:
        """From batch `number` on, cut batches of another size. `taken_back` has the indices read since."""

    def pace(self, progress: Progress) -> None:  # noqa: B027
        """On the trainer's thread: read as far as torch would have by now."""

    def saved(self, progress: Progress) -> tuple[Progress, SamplerCursor | None, list[Any]]:
        """What a checkpoint holds for a trainer that has received `progress`, with the generators' states."""
        return progress, None, self.source.generator_states()


class IndexedBatches(Batches):
    """Batches that are slices of this rank's shard of the epoch, so a resume seeks."""

    def __init__(self, source: IndexSource, epoch: int, origin: Origin, progress: Progress) -> None:
        super().__init__(source)
        self._epoch, self._next = epoch, progress.high
        self._cut_from(origin)
        self.backlog += [self._batch(number) for number in progress.holes if number < self._end]

    @property
    def unread(self) -> int:
        return len(self.backlog) + max(self._end - self._next, 0)

    def fill(self, wanted: int) -> None:
        stop = min(self._end, self._next + max(wanted, self.chunk))
        size, offset = self.size or 1, self._next - self.origin.number
        indices = self._shard.slice(offset * size, (stop - self.origin.number) * size)
        for number in range(self._next, stop):
            begin = (number - self._next) * size
            batch = indices[begin : begin + size] if self.source.is_batched else indices[begin]
            self.backlog.append((number, batch, None, ()))
        self._next, self.ended = max(stop, self._next), stop >= self._end

    def recut(self, number: int, size: int, before: SamplerState | None, taken_back: list[Any]) -> None:
        taken = (number - self.origin.number) * (self.size or 1) * self._shard.world
        self.size, self._next = size, number
        self._cut_from(self.origin._replace(number=number, position=self.origin.position + taken))

    def _cut_from(self, origin: Origin) -> None:
        self.origin, self._shard = origin, self.source.shard(self._epoch, origin.position, origin.torch_seed)
        whole, rest = divmod(len(self._shard), self.size or 1)
        self._end = origin.number + whole + (rest > 0 and not self.source.drop_last)
        self.ended = self._next >= self._end

    def _batch(self, number: int) -> IndexBatch:
        begin = (number - self.origin.number) * (self.size or 1)
        indices = self._shard.slice(begin, begin + (self.size or 1))
        return number, indices if self.source.is_batched else indices[0], None, ()
