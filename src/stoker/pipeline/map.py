"""`map` without workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.pipeline.stage import Item, Position, Site, Stage, Step


@dataclass
class Map(Step):
    function: Callable[[Any], Any]
    name = "map"
    is_one_to_one = True

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return _Mapping(upstream, self.function, site)


class _Mapping(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, function: Callable[[Any], Any], site: Site) -> None:
        self.upstream, self._function, self._site = upstream, function, site

    def next(self) -> Item:
        value, number, position = self.upstream.next()
        value = self._site.call(number, self._function, value)
        self._site.counters.items += 1
        return value, number, position
