"""`unbatch`. Its fields are the items given so far, and how many of them the next batch upstream holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from stoker.errors import mismatch
from stoker.pipeline.stage import Item, Position, Site, Stage, Step

_END = object()


class Unbatch(Step):
    name = "unbatch"
    width = 2
    replays = True

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return _Unbatching(upstream, start, site)


class _Unbatching(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, start: Position, site: Site) -> None:
        self.upstream, self._site = upstream, site
        self._after, self._count, self._repeats = start
        self._before = self._after
        self._values: Iterator[Any] = iter(())
        self._taken = 0
        self._size: int | None = None

    def next(self) -> Item:
        while (value := next(self._values, _END)) is _END:
            self._open_batch()
        self._taken += 1
        self._count = count = self._count + 1
        self._site.counters.items += 1
        if self._taken == self._size:
            return value, count - 1, (self._after, count, 0)
        return value, count - 1, (self._before, count, self._taken)

    def interrupt(self) -> None:
        self._values = iter(())

    def _open_batch(self) -> None:
        self._before = self._after
        batch, _, self._after = self.upstream.next()
        if isinstance(batch, Mapping) or not (isinstance(batch, Iterable) or hasattr(batch, "__getitem__")):
            raise TypeError(
                f"unbatch needs batches that are iterables of items, got {type(batch).__name__}. "
                "Turn each batch into a list with map first."
            )
        self._values, self._size = iter(batch), len(batch) if isinstance(batch, Sized) else None
        self._taken, self._repeats = self._repeats, 0
        for found in range(self._taken):
            if next(self._values, _END) is _END:
                raise mismatch("the size of the batch that was being unbatched", f">= {self._taken}", found)
