"""An epoch's batches of indices: their common interface, and the case where the order can be indexed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.source import IndexSource
from stoker.state.progress import Origin, Progress, SamplerCursor, SamplerState

# A batch's number, its indices, the sampler's position after it, and its substitutes for on_error="replace".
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

    def recut(self, number: int, size: int, before: SamplerState | None, taken_back: list[Any]) -> None:
        """From batch `number` on, cut batches of another size. `taken_back` has the indices read since.

        It is only for batches that have a `size`.
        """
        raise NotImplementedError

    def pace(self, progress: Progress) -> None:  # noqa: B027
        """On the trainer's thread: read as far as torch would have by now."""

    def saved(self, progress: Progress) -> tuple[Progress, SamplerCursor | None, list[Any]]:
        """What a checkpoint holds for a trainer that has received `progress`, with the generators' states."""
        return progress, None, self.source.generator_states()


class IndexedBatches(Batches):
    """Batches that are computed from their numbers, so a resume seeks."""

    origin: Origin
    _end: int  # one past the last number

    def __init__(self, source: IndexSource, progress: Progress) -> None:
        super().__init__(source)
        self._next, self.ended = progress.high, progress.high >= self._end
        for number in progress.holes:
            self.backlog += self._compute(number, min(number + 1, self._end))

    @property
    def unread(self) -> int:
        return len(self.backlog) + max(self._end - self._next, 0)

    def fill(self, wanted: int) -> None:
        stop = min(self._end, self._next + max(wanted, self.chunk))
        self.backlog += self._compute(self._next, stop)
        self._next, self.ended = max(stop, self._next), stop >= self._end

    @abstractmethod
    def _compute(self, begin: int, end: int) -> list[IndexBatch]:
        """Those with the numbers from `begin` up to `end`."""


class SlicedBatches(IndexedBatches):
    """Slices of this rank's shard of the epoch."""

    def __init__(self, source: IndexSource, epoch: int, origin: Origin, progress: Progress) -> None:
        self._epoch = epoch
        self._cut_from(source, origin, source.batch_size)
        super().__init__(source, progress)

    def recut(self, number: int, size: int, before: SamplerState | None, taken_back: list[Any]) -> None:
        taken = (number - self.origin.number) * (self.size or 1) * self._shard.world
        origin = self.origin._replace(number=number, position=self.origin.position + taken)
        self._cut_from(self.source, origin, size)
        self.size, self._next, self.ended = size, number, number >= self._end

    def _cut_from(self, source: IndexSource, origin: Origin, size: int | None) -> None:
        self.origin, self._shard = origin, source.shard(self._epoch, origin.position, origin.torch_seed)
        whole, rest = divmod(len(self._shard), size or 1)
        self._end = origin.number + whole + (rest > 0 and not source.drop_last)

    def _compute(self, begin: int, end: int) -> list[IndexBatch]:
        size, first = self.size or 1, self.origin.number
        indices = self._shard.slice((begin - first) * size, (end - first) * size)
        places = zip(range(begin, end), range(0, len(indices), size), strict=True)
        if self.source.is_batched:
            return [(number, indices[at : at + size], None, ()) for number, at in places]
        return [(number, indices[at], None, ()) for number, at in places]


class BucketBatches(IndexedBatches):
    """This rank's batches of a `BucketSampler`'s plan."""

    def __init__(
        self, source: IndexSource, epoch: int, origin: Origin, progress: Progress, *, with_substitutes: bool
    ) -> None:
        sampler: BucketSampler = source.iterable
        self._rank, world = sampler.shard()
        self._plan = sampler.plan(epoch, sampler.capacity(world), origin.taken)
        self.origin, self._end = origin, origin.number + self._plan.steps
        self._with_substitutes = with_substitutes
        super().__init__(source, progress)

    def _compute(self, begin: int, end: int) -> list[IndexBatch]:
        first = self.origin.number
        batches = enumerate(self._plan.batches(self._rank, begin - first, end - first), begin)
        return [(number, indices, None, self._substitutes(number - first)) for number, indices in batches]

    def _substitutes(self, step: int) -> tuple[Any, ...]:
        indices = self._plan.substitutes(self._rank, step) if self._with_substitutes else []
        # As `sampler=`, its lists are the dataset's indices.
        return tuple(indices if self.source.is_batched else ([index] for index in indices))


def indexed_batches(
    source: IndexSource, epoch: int, origin: Origin, progress: Progress, *, with_substitutes: bool
) -> IndexedBatches:
    """For a source that `is_indexed`."""
    if source.bucketed is None:
        return SlicedBatches(source, epoch, origin, progress)
    return BucketBatches(source, epoch, origin, progress, with_substitutes=with_substitutes)
