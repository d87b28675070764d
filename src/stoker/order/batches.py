"""An epoch's batches of indices, where the order can be indexed."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple, Protocol

from stoker.order.index_source import IndexSource
from stoker.order.ledger import Anchor, Mark


class IndexBatch(NamedTuple):
    number: int
    indices: Any
    anchor: Anchor | None = None  # a stateful sampler's state after it
    earlier: tuple[Any, ...] = ()  # some indices of earlier batches, if asked for


class Batches(Protocol):
    """The batches that an epoch still owes, in order."""

    error: BaseException | None  # what the sampler raised instead of ending
    is_free: bool  # `take` never has to wait for `pace`

    @property
    def exhausted(self) -> bool: ...

    def take(self) -> IndexBatch | None:
        """None at the end, and while the next must not be read yet."""

    def pace(self, mark: Mark) -> None:
        """On the trainer's thread: read as far as torch would have by now."""


class Origin(NamedTuple):
    """Where the present deal starts. It moves when an epoch goes on with another world or batch size."""

    number: int = 0
    position: int = 0  # in the order of all ranks


class IndexedBatches:
    error: BaseException | None = None
    is_free = True

    def __init__(self, source: IndexSource, epoch: int, origin: Origin, mark: Mark) -> None:
        self._deal = source.deal(epoch, origin.position)
        self._size, self._is_batched = source.batch_size or 1, source.is_batched
        self._first = origin.number
        whole, rest = divmod(len(self._deal), self._size)
        self._end = origin.number + whole + (rest > 0 and not source.drop_last)
        self._holes = deque(number for number in mark.holes if number < self._end)
        self._next = mark.high

    @property
    def exhausted(self) -> bool:
        return not self._holes and self._next >= self._end

    def take(self) -> IndexBatch | None:
        if self._holes:
            number = self._holes.popleft()
        elif self._next < self._end:
            number, self._next = self._next, self._next + 1
        else:
            return None
        begin = (number - self._first) * self._size
        indices = self._deal.slice(begin, begin + self._size)
        return IndexBatch(number, indices if self._is_batched else indices[0])

    def pace(self, mark: Mark) -> None:
        pass
