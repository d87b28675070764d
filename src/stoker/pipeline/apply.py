"""`apply`: a user's stage that takes and gives any number of items.

Its fields are the items given so far, the user's state, how many items to pass over after starting from
that state, and whether the stage has been flushed. The state is saved only after a `push` that gave items,
so a resume repeats the pushes since.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from stoker.errors import mismatch
from stoker.order.stored import Frozen, is_stateful, thaw
from stoker.pipeline.source import snapshot
from stoker.pipeline.stage import Item, Position, Site, Stage, Step

_FLUSH = -1  # the number that keys the noise of a flush


@dataclass
class Apply(Step):
    stage: Any
    name = "apply"
    width = 4
    replays = True

    @property
    def obstacle(self) -> str | None:
        if is_stateful(self.stage):
            return None
        return f"{type(self.stage).__name__}, given to apply, has no state_dict and load_state_dict"

    def save(self) -> Any:
        return snapshot(self.stage) if is_stateful(self.stage) else None

    def fresh(self, site: Site) -> tuple[Any, ...]:
        return 0, self.save(), 0, 0

    def restore(self, position: Position, site: Site) -> None:
        if isinstance(position[2], Frozen):
            self.stage.load_state_dict(thaw(position[2]))

    def abandon(self, site: Site) -> None:
        """What it still holds belongs to the old pass."""
        site.call(_FLUSH, _collect, [], self.stage.flush)

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return _Applying(upstream, self, start, site)


def _collect(into: list[Any], method: Any, *args: Any) -> None:
    values = method(*args)
    if values is None:
        return
    if isinstance(values, (Mapping, str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"push and flush must return a list or other iterable of items, got {values!r:.80}")
    into.extend(values)


class _Applying(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, step: Apply, start: Position, site: Site) -> None:
        self.upstream, self._step, self._site = upstream, step, site
        self._before, self._count, self._state, self._repeats, self._is_flushed = start
        self._after = self._before
        self._ready: deque[Item] = deque()
        self._error: BaseException | None = None

    def next(self) -> Item:
        while not self._ready:
            if self._error is not None:
                raise self._error
            if self._is_flushed:
                raise StopIteration
            self._advance()
        self._site.counters.items += 1
        return self._ready.popleft()

    def interrupt(self) -> None:
        self._ready, self._error = deque(), None

    def _advance(self) -> None:
        stage = self._step.stage
        values: list[Any] = []
        try:
            value, number, self._after = self.upstream.next()
            call: tuple[Any, ...] = (stage.push, value)
        except StopIteration:
            self._is_flushed, number, call = 1, _FLUSH, (stage.flush,)
        try:
            self._site.call(number, _collect, values, *call)
        except BaseException as error:
            self._error = error  # a generator's earlier items go first
        if self._error is None and (values or self._is_flushed) and len(values) < self._repeats:
            raise mismatch("the number of items that apply's stage gave", f">= {self._repeats}", len(values))
        if values:
            self._queue(values)

    def _queue(self, values: list[Any]) -> None:
        before, state, repeats = self._before, self._state, self._repeats
        self._before, self._state, self._repeats = self._after, self._step.save(), 0
        for taken, value in enumerate(values[repeats:], repeats + 1):
            self._count = count = self._count + 1
            if taken == len(values) and self._error is None:
                position = (self._after, count, self._state, 0, self._is_flushed)
            else:
                position = (before, count, state, taken, 0)
            self._ready.append((value, count - 1, position))
