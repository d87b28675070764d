"""The order in which an unordered `map` gave its items.

A later stage, such as `window`, may resume from before items that it has already read, and they must then
come in the same order. So a position holds a link of a list that grows at its far end. A state saves the
list from there on, and links that no position reaches any more are freed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator


class Trail:
    __slots__ = ("step",)

    def __init__(self, turns: Iterable[int] = ()) -> None:
        self.step: tuple[int, Trail] | None = None  # the next item's turn, and the link after it
        link = self
        for turn in turns:
            link = link.advance(turn)

    def advance(self, turn: int) -> Trail:
        if self.step is None:
            self.step = (turn, Trail())
        return self.step[1]

    def __iter__(self) -> Iterator[int]:
        link = self
        while link.step is not None:
            turn, link = link.step
            yield turn
