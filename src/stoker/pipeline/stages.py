"""The stages that run on their reader's thread: map, filter, batch, unbatch, window and apply."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, chain, islice, repeat
from typing import Any
from zlib import crc32

from stoker.pipeline.function_state import FunctionState, RngPolicy
from stoker.pipeline.snapshots import SnapshotSchedule, size_of
from stoker.pipeline.source_stage import SourceStage
from stoker.pipeline.stage import Items, StageContext, StageSpec, add_to_digest, attempt, holds_items
from stoker.state.contents import Contents
from stoker.state.inner import RNG, InnerState, only
from stoker.state.pipeline_format import ApplyPosition, CountPosition, Position, ReplayPosition, StageSnapshot
from stoker.state.resumable import END
from stoker.state.serialize import Serialized, deserialize, is_stateful, serialize
from stoker.state.user_states import items_of
from stoker.transport.size import estimate_bytes

_FLUSH = -1  # the item number of a flush


@dataclass
class Map(StageSpec):
    """`map` without workers."""

    function: Callable[[Any], Any]
    name = "map"
    is_one_to_one = True

    def function_state(self, policy: RngPolicy) -> FunctionState:
        return FunctionState(self.function, policy)

    def run(self, upstream: Items, start: Position, context: StageContext) -> Items:
        for value, number, position in upstream:
            value = context.call(number, self.function, value)
            context.counters.items += 1
            yield value, number, context.noted(position)


@dataclass
class Filter(StageSpec):
    """`filter`."""

    predicate: Callable[[Any], Any]
    name = "filter"
    position_type = CountPosition

    def function_state(self, policy: RngPolicy) -> FunctionState:
        return FunctionState(self.predicate, policy)

    def run(self, upstream: Items, start: CountPosition, context: StageContext) -> Items:
        count = start.count
        for value, number, position in upstream:
            if context.call(number, self.predicate, value):
                count += 1
                context.counters.items += 1
                yield value, count - 1, context.noted(CountPosition(position, count))


@dataclass
class Batch(StageSpec):
    """`batch`."""

    size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any] | None
    name = "batch"
    position_type = CountPosition

    def __post_init__(self) -> None:
        self.signature = f"batch({self.size})"

    def length(self, upstream: int) -> int:
        return upstream // self.size if self.drop_last else -(-upstream // self.size)

    def inputs_for(self, outputs: int) -> int:
        return outputs * self.size

    def function_state(self, policy: RngPolicy) -> FunctionState | None:
        return None if self.collate is None else FunctionState(self.collate, policy)

    def run(self, upstream: Items, start: CountPosition, context: StageContext) -> Items:
        count, is_full = start.count, True
        while is_full:
            batch = []
            for value, _, position in islice(upstream, self.size):  # noqa: B007
                batch.append(value)
            is_full = len(batch) == self.size
            if is_full or (batch and not self.drop_last):
                batch = batch if self.collate is None else context.call(count, self.collate, batch)
                count += 1
                context.counters.items += 1
                yield batch, count - 1, context.noted(CountPosition(position, count))


class Unbatch(StageSpec):
    """`unbatch`. A resume in the middle of a batch makes that batch again."""

    name = "unbatch"
    position_type = ReplayPosition
    replays = True
    replays_itself = True  # a batch may be a generator

    def inputs_for(self, outputs: int) -> int:
        return 1

    def run(self, upstream: Items, start: ReplayPosition, context: StageContext) -> Items:
        before, count, repeats = start.upstream, start.count, start.repeats
        for batch, _, after in upstream:
            if isinstance(batch, Mapping) or not (
                isinstance(batch, Iterable) or hasattr(batch, "__getitem__")
            ):
                raise TypeError(
                    f"unbatch needs batches that are iterables of items, got {type(batch).__name__}. "
                    "Turn each batch into a list with map first."
                )
            size = len(batch) if isinstance(batch, Sized) else None
            if size is None:
                values = self._made_lazily(batch, count - repeats, context)
            else:
                values = items_of(iter(batch))
            digest = reduce(add_to_digest, islice(values, repeats), 0)
            if repeats:
                context.confirm(start.digest, digest)
            for taken, value in enumerate(values, repeats + 1):
                count += 1
                context.counters.items += 1
                if taken == size:
                    yield value, count - 1, ReplayPosition(after, count)
                else:
                    digest = add_to_digest(digest, value)
                    yield value, count - 1, ReplayPosition(before, count, taken, digest, after)
            before, repeats = after, 0
            del batch, values
        if repeats:
            context.confirm(start.digest, 0)

    @staticmethod
    def _made_lazily(batch: Any, number: int, context: StageContext) -> Any:
        next_or = partial(next, iter(batch))
        while (value := context.call(number, next_or, END)) is not END:
            yield value
            number += 1


@dataclass
class Window(StageSpec):
    """`window`. A resume makes the items again that the next window shares with the last."""

    size: int
    step: int
    partial: bool
    name = "window"
    position_type = ReplayPosition

    def __post_init__(self) -> None:
        self.signature = f"window({self.size}, {self.step})"
        self.replays = self.step < self.size

    def length(self, upstream: int) -> int:
        starts = upstream if self.partial else max(0, upstream - self.size + 1)
        return -(-starts // self.step)

    def inputs_for(self, outputs: int) -> int:
        return outputs * min(self.size, self.step)

    def run(self, upstream: Items, start: ReplayPosition, context: StageContext) -> Items:
        values: list[Any] = []
        positions: list[Position] = []
        digests = array("I")  # of each value, from before the consumer could change it
        count, size, step = start.count, self.size, self.step
        for item in chain(upstream, repeat(None)):  # None past the end, for the partial windows
            if item:
                value, _, position = item
                values.append(value)
                positions.append(position)
                digests.append(add_to_digest(0, value) if self.replays else 0)
                if len(values) < size:
                    continue
            if start.repeats and count == start.count:
                context.confirm(start.digest, crc32(digests[: start.repeats]))
            if not item and not (self.partial and values):
                return
            window, position, reached = values.copy(), positions[:step][-1], positions[-1]
            del values[:step], positions[:step], digests[:step]
            count += 1
            context.counters.items += 1
            yield window, count - 1, ReplayPosition(position, count, len(values), crc32(digests), reached)
            del window


@dataclass
class Gaps(StageSpec):
    """What drops the items between windows, somewhere before its `Window`. The others keep their numbers."""

    window: Window
    name = "gaps"
    position_type = CountPosition
    is_one_to_one = True  # for `length`: the window counts from the items as they were
    is_keyed = False

    def inputs_for(self, outputs: int) -> int:
        return outputs * self.window.step // self.window.size

    def run(self, upstream: Items, start: CountPosition, context: StageContext) -> Items:
        window, seen = self.window, start.count
        source = upstream if isinstance(upstream, SourceStage) else None
        length = source.length if source and not window.partial else None
        while True:
            offset = seen % window.step
            if offset >= window.size:
                gap = window.step - offset
                if not (source and source.seek(gap)) and sum(1 for _ in islice(upstream, gap)) < gap:
                    return
                seen, offset = seen + gap, 0
            is_too_short = length is not None and seen - offset + window.size > length
            if is_too_short or (item := next(upstream, None)) is None:
                return
            value, number, position = item
            seen += 1
            context.counters.items += 1
            yield value, number, CountPosition(position, seen)


@dataclass
class Apply(StageSpec):
    """`apply`: a user's stage that takes and gives any number of items.

    Its state is copied after a push that gave items, and a resume repeats the pushes since from upstream.
    Between the rarer copies of a large state, the pushed items are copied instead.
    """

    stage: Any
    name = "apply"
    position_type = ApplyPosition
    replays = True
    replays_itself = True

    def __post_init__(self) -> None:
        if not is_stateful(self.stage):
            name = type(self.stage).__name__
            self.obstacle = f"{name}, given to apply, has no state_dict and load_state_dict"

    def first_position(self, upstream: Position, context: StageContext) -> Position:
        return ApplyPosition(upstream, snapshot=self._snapshot(SnapshotSchedule(), context))

    def restore(self, position: ApplyPosition, context: StageContext, abandon: bool) -> None:
        snapshot, digest = position.snapshot, 0
        if isinstance(snapshot.state, Serialized):
            self.stage.load_state_dict(deserialize(snapshot.state))
        if snapshot.inner:
            self._inner(context).restore(snapshot.inner)
        for number, value in map(deserialize, snapshot.pushes):
            values: list[Any] = []
            context.call(number, partial(_collect, partial(self.stage.push, value)), values)
            digest = reduce(add_to_digest, values, digest)
        if abandon:  # what it still holds belongs to the old pass
            context.call(_FLUSH, partial(_collect, self.stage.flush), [])
        else:
            context.confirm(snapshot.digest, digest)

    def run(self, upstream: Items, start: ApplyPosition, context: StageContext) -> Items:
        before, snapshot, count, repeats = start.upstream, start.snapshot, start.count, start.repeats
        after, is_flushed, schedule = before, start.is_flushed, SnapshotSchedule()
        while not is_flushed:
            if item := next(upstream, None):
                value, number, after = item
                pushed = _copy_of_push(number, value, snapshot, schedule.room) if schedule.room > 0 else None
                call = partial(self.stage.push, value)
            else:
                is_flushed, number, pushed, call = True, _FLUSH, None, self.stage.flush
            if pushed:
                schedule.before_step()
            values: list[Any] = []  # of a generator that raises, those before the error go first
            _, error = attempt(context.call, number, partial(_collect, call), values)
            if not values and error is None and (not repeats if is_flushed else schedule.room <= 0):
                continue
            earlier, is_whole = snapshot, error is None
            if pushed and schedule.may_skip(size_of(pushed)):
                digest = reduce(add_to_digest, values, snapshot.digest)
                snapshot = StageSnapshot(snapshot.state, (*snapshot.pushes, pushed), digest, snapshot.inner)
            else:
                snapshot = self._snapshot(schedule, context)
            # The digest after each value but the last of a whole push, which no resume makes again.
            digests = list(accumulate(values[: len(values) - is_whole], add_to_digest, initial=0))
            if repeats and (is_whole or len(values) >= repeats):
                context.confirm(start.digest, reduce(add_to_digest, values[:repeats], 0))
            for taken, value in enumerate(values[repeats:], repeats + 1):
                count += 1
                context.counters.items += 1
                if taken == len(digests):
                    position = ApplyPosition(after, count, snapshot=snapshot, is_flushed=is_flushed)
                else:
                    position = ApplyPosition(before, count, taken, digests[taken], after, snapshot=earlier)
                yield value, count - 1, position
            if error is not None:
                raise error
            before, repeats = after, 0

    def _snapshot(self, schedule: SnapshotSchedule, context: StageContext) -> StageSnapshot:
        if not is_stateful(self.stage):
            return StageSnapshot()
        state = schedule.take(self.stage, lambda: serialize(self.stage.state_dict()))
        return StageSnapshot(state, inner=only(self._inner(context).capture(), RNG))

    def _inner(self, context: StageContext) -> InnerState:
        """Its generators are saved and never seeded, since one push depends on those before."""
        context.inner = context.inner or InnerState(Contents({"stage": self.stage}, apart="stage"))
        context.inner.follow_changes()
        return context.inner


def _copy_of_push(number: int, value: Any, snapshot: StageSnapshot, room: int) -> Serialized | None:
    """None where a copy of the stage's state is as cheap, or where only that could be stored."""
    assert isinstance(snapshot.state, Serialized)
    pushed = attempt(serialize, [number, value])[0] if estimate_bytes(value) < room else None
    return pushed if pushed and (snapshot.state.objects or not pushed.objects) else None


def _collect(call: Callable[[], Any], into: list[Any]) -> None:
    values = call()
    if values is not None and not holds_items(values):
        raise TypeError(f"push and flush must return a list or other iterable of items, got {values!r:.80}")
    into.extend(() if values is None else values)
