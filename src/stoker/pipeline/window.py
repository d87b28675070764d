"""`window`, and the stage that drops what falls between windows."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

from stoker.pipeline.readers import SequenceReader
from stoker.pipeline.stage import Item, Position, Site, Stage, Step


@dataclass
class Window(Step):
    """Its field is the number of windows given. `Gaps` comes somewhere before it if `step > size`."""

    size: int
    step: int
    partial: bool
    name = "window"
    width = 1

    @property
    def signature(self) -> str:
        return f"window({self.size}, {self.step})"

    @property
    def replays(self) -> bool:
        return self.step < self.size

    def length(self, upstream: int) -> int:
        starts = upstream if self.partial else max(0, upstream - self.size + 1)
        return -(-starts // self.step)

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return _Sliding(upstream, self, start[1], site)


class _Sliding(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, window: Window, count: int, site: Site) -> None:
        self.upstream, self._window, self._count, self._site = upstream, window, count, site
        self._held: deque[Item] = deque()
        self._has_ended = False

    def next(self) -> Item:
        window, held = self._window, self._held
        try:
            while len(held) < window.size and not self._has_ended:
                held.append(self.upstream.next())
        except StopIteration:
            self._has_ended = True
        if len(held) < (1 if window.partial else window.size):
            raise StopIteration
        values = [item[0] for item in held]
        for _ in range(min(window.step, len(held))):
            position = held.popleft()[2]
        self._count += 1
        self._site.counters.items += 1
        return values, self._count - 1, (position, self._count)

    def interrupt(self) -> None:
        self._held = deque()


@dataclass
class Gaps(Step):
    """Passes only the items of some window, with their numbers. Its field is the number of items seen."""

    window: Window
    name = "gaps"
    width = 1
    is_keyed = False

    def length(self, upstream: int) -> int:
        return upstream  # the window counts from the items as they were

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return _Skipping(upstream, self.window, start[1], site)


class _Skipping(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, window: Window, seen: int, site: Site) -> None:
        self.upstream, self._window, self._seen, self._site = upstream, window, seen, site
        self._last_start: Any = float("inf")
        if isinstance(upstream, SequenceReader) and not window.partial:
            self._last_start = upstream.length - window.size

    def next(self) -> Item:
        window = self._window
        offset = self._seen % window.step
        if offset >= window.size:
            self.upstream.skip(window.step - offset)
            self._seen, offset = self._seen + window.step - offset, 0
        if self._seen - offset > self._last_start:
            raise StopIteration
        value, number, position = self.upstream.next()
        self._seen += 1
        self._site.counters.items += 1
        return value, number, (position, self._seen)
