"""What the trainer has received of one pass. Only the outermost `__next__` writes here."""

from __future__ import annotations

import builtins
import re
import sys
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from stoker.order.lanes import Lane
from stoker.order.stored import Frozen, freeze

MOST_LAG = 256


class Anchor(NamedTuple):
    """A stateful sampler's state between two batches."""

    number: int  # of the batch that comes next
    digest: int
    ended: bool  # it ran to its end for the batch before, and may have rewound itself
    state: Frozen


@dataclass(frozen=True)
class SampleError:
    """A sample that `on_error` skipped or replaced."""

    index: Any
    error: BaseException
    epoch: int
    batch: int
    trace: str = field(default="", repr=False, compare=False)  # not kept in a checkpoint

    @cached_property
    def frozen(self) -> Frozen:
        kinds = [[kind.__module__, kind.__qualname__] for kind in type(self.error).__mro__[:-1]]
        message = re.sub(r" \(pid \d+\)| Its last memory reading.*", "", str(self.error), flags=re.DOTALL)
        return freeze([self.index, kinds, message[:500], self.epoch, self.batch])


def exception_class(kinds: list[list[str]]) -> type[BaseException]:
    """The nearest of a saved error's classes that this process has. A state never causes an import."""
    for module, name in kinds:
        found: Any = sys.modules.get(module, builtins)
        for part in name.split("."):
            found = getattr(found, part, None)
        if isinstance(found, type) and issubclass(found, BaseException):
            return found
    return Exception


class Position(NamedTuple):
    """What receiving one item means."""

    number: int | None = None  # a map-style batch
    anchor: Anchor | None = None
    worker: int = 0
    lane: Lane | None = None  # that worker's, if it moved
    errors: tuple[SampleError, ...] = ()
    transform: Frozen | None = None  # the device transform's state


class Mark(NamedTuple):
    """All that was received, at one moment."""

    high: int = 0  # one past the highest batch number
    holes: tuple[int, ...] = ()  # lower numbers that are still owed: at most the work in flight
    anchor: Anchor | None = None  # at or before the first batch that is owed
    lanes: tuple[Lane, ...] = ()
    errors: tuple[SampleError, ...] = ()
    transform: Frozen | None = None

    @property
    def received(self) -> int:
        return self.high - len(self.holes)

    def owes(self, number: int) -> bool:
        return number >= self.high or number in self.holes

    def after(self, position: Position) -> Mark:
        high, holes, anchor, lanes, errors, transform = self
        number = position.number
        if number is not None:
            if position.anchor and number == (holes[0] if holes else high):
                anchor = position.anchor
            if number < high:
                holes = tuple(hole for hole in holes if hole != number)
            else:
                high, holes = number + 1, holes + tuple(range(high, number))
        if position.lane is not None:
            lanes = (*lanes[: position.worker], position.lane, *lanes[position.worker + 1 :])
        return Mark(high, holes, anchor, lanes, errors + position.errors, position.transform or transform)


class Ledger:
    def __init__(self, start: Mark) -> None:
        self._marks = deque([start], MOST_LAG + 1)
        self.finished = False  # the trainer has seen the end

    @property
    def mark(self) -> Mark:
        return self._marks[-1]

    def commit(self, position: Position, *, is_batch: bool = True) -> None:
        """`is_batch` is False for what the trainer does not see: a dropped batch, a stream's end."""
        mark = self._marks[-1].after(position)
        if is_batch:
            self._marks.append(mark)
        else:
            self._marks[-1] = mark

    def start_transform(self, state: Frozen | None) -> None:
        self._marks[0] = self._marks[0]._replace(transform=state)

    def ago(self, lag: int) -> Mark:
        if lag >= len(self._marks):
            known = len(self._marks) - 1
            raise ValueError(f"lag={lag} reaches too far back: this pass remembers {known} batches")
        return self._marks[-1 - lag]
