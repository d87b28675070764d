"""One rank's share of an order."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np

from stoker.sampling.permutation import Order

Uneven = Literal["pad", "drop", "keep"]

_CHUNK = 4096


def check_share(rank: int, world: int, uneven: str) -> None:
    if world < 1:
        raise ValueError(f"num_replicas must be at least 1, got {world}")
    if not 0 <= rank < world:
        raise ValueError(f"Invalid rank {rank}, rank should be in the interval [0, {world - 1}]")
    if uneven not in get_args(Uneven):
        raise ValueError(f'uneven must be "pad", "drop" or "keep", got {uneven!r}')


class Shard:
    """The indices at positions `start + rank + j * world` of `order`.

    Where the positions from `start` on do not divide evenly, "pad" fills the last round from the order's
    beginning, "drop" leaves that round out, and "keep" gives some ranks one index fewer.

    With `gathered`, a batch size, the ranks' last batches end in all of the padding once they are joined.
    """

    def __init__(
        self, order: Order, rank: int, world: int, uneven: Uneven, start: int = 0, gathered: int | None = None
    ) -> None:
        check_share(rank, world, uneven)
        if start < 0:
            raise ValueError(f"start must not be negative, got {start}")
        self.order = order
        self.rank = rank
        self.world = world
        self.start = start
        rounds, tail = divmod(max(order.size - start, 0), world)
        in_last_round = {"pad": tail > 0, "drop": False, "keep": rank < tail}[uneven]
        self._length = rounds + in_last_round
        self.padding = world - tail if tail and uneven == "pad" else 0  # over all ranks
        # From here on, each rank gets consecutive positions. One padded index is last as it is.
        self._block = (self._length - 1) // gathered * gathered if gathered and self.padding > 1 else None
        # One attribute, so that another thread never sees the offset of one chunk with the next chunk.
        self._cache: tuple[int, list[int]] = (0, [])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> int:
        position = operator.index(position)
        if not 0 <= position < self._length:
            raise IndexError(f"position {position} is outside a share of {self._length} samples")
        return self._compute(position, position + 1)[0]

    def __iter__(self) -> Iterator[int]:
        for begin in range(0, self._length, _CHUNK):
            yield from self._compute(begin, begin + _CHUNK)

    def slice(self, begin: int, end: int) -> list[int]:
        """This share's indices from `begin` to `end`, both clipped to the share."""
        begin, end = max(begin, 0), min(end, self._length)
        if begin >= end:
            return []
        offset, chunk = self._cache
        if begin < offset or end > offset + len(chunk):
            width = end - begin
            if width >= _CHUNK:
                return self._compute(begin, end)
            # A whole number of such slices, so that reading on computes nothing twice.
            offset, chunk = self._cache = begin, self._compute(begin, begin + _CHUNK // width * width)
        return chunk[begin - offset : end - offset]

    def _compute(self, begin: int, end: int) -> list[int]:
        end = min(end, self._length)
        positions = np.arange(begin, end, dtype=np.int64)
        positions *= self.world
        positions += self.start + self.rank
        if self._block is not None and end > self._block:
            first = self.start + self._block * self.world + self.rank * (self._length - self._block)
            offsets = np.arange(max(begin - self._block, 0), end - self._block)
            positions[-len(offsets) :] = (first + offsets) % self.order.size
        positions[-1] %= self.order.size  # Only the last round can be padding.
        indices: list[int] = self.order.take(positions).tolist()
        return indices
