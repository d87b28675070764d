"""`filter`. Its field is the number of items kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.pipeline.stage import Item, Position, Site, Stage, Step


@dataclass
class Filter(Step):
    predicate: Callable[[Any], Any]
    name = "filter"
    width = 1

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return _Filtering(upstream, self.predicate, start[1], site)


class _Filtering(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, predicate: Callable[[Any], Any], count: int, site: Site) -> None:
        self.upstream, self._predicate, self._count, self._site = upstream, predicate, count, site

    def next(self) -> Item:
        while True:
            value, number, position = self.upstream.next()
            if self._site.call(number, self._predicate, value):
                self._count += 1
                self._site.counters.items += 1
                return value, self._count - 1, (position, self._count)
