"""`batch`. Its field is the number of batches made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.pipeline.stage import Item, Position, Site, Stage, Step


@dataclass
class Batch(Step):
    size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any] | None
    name = "batch"
    width = 1

    @property
    def signature(self) -> str:
        return f"batch({self.size})"

    def length(self, upstream: int) -> int:
        return upstream // self.size if self.drop_last else -(-upstream // self.size)

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return _Batching(upstream, self, start[1], site)


class _Batching(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, step: Batch, count: int, site: Site) -> None:
        self.upstream, self._step, self._count, self._site = upstream, step, count, site
        self._has_ended = False

    def next(self) -> Item:
        if self._has_ended:
            raise StopIteration
        step, number, values = self._step, self._count, []
        try:
            for _ in range(step.size):
                value, _, position = self.upstream.next()
                values.append(value)
        except StopIteration:
            self._has_ended = True
            if step.drop_last or not values:
                raise
        batch = values if step.collate is None else self._site.call(number, step.collate, values)
        self._count += 1
        self._site.counters.items += 1
        return batch, number, (position, number + 1)
