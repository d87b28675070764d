"""The stages that put a thread between themselves and the next: prefetch, map_batches and to."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from stoker import call_context
from stoker.engine.read_ahead import ReadAhead
from stoker.pipeline.function_state import FunctionState, RngPolicy
from stoker.pipeline.stage import (
    Items,
    StageContext,
    StageCounters,
    StageSpec,
    Stopped,
    add_to_digest,
    holds_items,
)
from stoker.resources import ThreadPool
from stoker.state.pipeline_format import DevicePosition, Position, ReplayPosition

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage

_DEPTH = 2

# The values of one call of `map_batches`, the first one's number, and the number and position of each that
# is still owed, which after a resume are only the last few.
Group = tuple[Any, int, list[tuple[int, Position]]]


class Prefetcher:
    """An iterator that a thread fills from another.

    The thread refers to it weakly, so a pipeline whose functions refer back to it can still be collected.
    """

    def __init__(
        self,
        upstream: Iterator[Any],
        depth: int,
        context: StageContext,
        counters: StageCounters,
        thread: ThreadPool | None = None,
    ) -> None:
        self._upstream: Iterator[Any] | None = upstream  # None once stopped
        self._depth, self._counters, self._thread = depth, counters, thread
        self._earlier_put, self._earlier_get = counters.put_seconds, counters.get_seconds
        self._modes = context.current.modes
        self.reader: ReadAhead[Any] | None = None
        context.current.parts.append(self)

    def start(self) -> None:
        produce = partial(Prefetcher._produce, weakref.ref(self))
        self.reader = ReadAhead(
            produce, self._depth, name=self._counters.name, thread=self._thread, within=self._modes.entered()
        )

    @staticmethod
    def _produce(reference: weakref.ref[Prefetcher]) -> Any:
        upstream = getattr(reference(), "_upstream", None)
        if upstream is None:
            raise Stopped
        return next(upstream)

    def __iter__(self) -> Prefetcher:
        return self

    def __next__(self) -> Any:
        reader, counters = self.reader, self._counters
        assert reader
        reader.is_waiting = False
        try:
            item = reader.get()
        except StopIteration:
            if self._upstream is None:
                raise Stopped from None
            raise
        finally:
            counters.put_seconds = self._earlier_put + reader.seconds_full
            counters.get_seconds = self._earlier_get + reader.seconds_empty
        counters.items += 1
        return item

    def interrupt(self) -> None:
        self.close(0)

    def close(self, timeout: float | None) -> bool:
        self._upstream = None
        return self.reader is None or self.reader.close(timeout)


def across_thread(
    upstream: Iterator[Any],
    depth: int,
    context: StageContext,
    counters: StageCounters,
    kind: Callable[..., Prefetcher] = Prefetcher,
) -> Any:
    """Each thread has its own current stream, so what is on a device is handed over once more."""
    if (device := context.upstream_device) is None:
        return kind(upstream, depth, context, counters)
    return with_values(device.receive, kind(with_values(device.adopt, upstream), depth, context, counters))


def with_values(change: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    for value, number, position in items:
        value = change(value)
        yield value, number, position


def _counted(items: Iterator[Any], counters: StageCounters) -> Iterator[Any]:
    for item in items:
        counters.items += 1
        yield item


@dataclass
class Prefetch(StageSpec):
    """`prefetch`."""

    depth: int
    name = "prefetch"
    is_one_to_one = True
    is_keyed = False

    def __post_init__(self) -> None:
        self.has_thread = self.depth > 0

    def run(self, upstream: Items, start: Position, context: StageContext) -> Items:
        return across_thread(upstream, self.depth, context, context.counters) if self.depth else upstream


@dataclass
class MapBatches(StageSpec):
    """`map_batches`: one thread reads groups of items, and another calls the function on them.

    A resume processes a whole group again, because a result may depend on the others in its group. With
    `is_tied` it has no thread.
    """

    function: Callable[[list[Any]], Any]
    size: int
    device: Any
    is_tied: bool = False
    name = "map_batches"
    position_type = ReplayPosition
    is_one_to_one = True

    def __post_init__(self) -> None:
        self.signature = f"map_batches({self.size})"
        self.replays, self.has_thread = self.size > 1, not self.is_tied

    def inputs_for(self, outputs: int) -> int:
        return max(outputs, self.size)

    def function_state(self, policy: RngPolicy) -> FunctionState:
        return FunctionState(self.function, policy)

    def run(self, upstream: Items, start: ReplayPosition, context: StageContext) -> Items:
        if self.device is not None:
            context.device_stage(self.device)
        groups = self._groups(upstream, start, context)
        if self.is_tied:
            results = _counted(self._processed(groups, context), context.counters)
        else:
            depth = 1 if context.current.limits_read_ahead else _DEPTH  # for each of the two threads
            groups = across_thread(groups, depth, context, StageCounters("read"))
            results = Prefetcher(self._processed(groups, context), depth, context, context.counters)
        if device := context.device or context.upstream_device:
            results = with_values(device.receive, results)
        return self._singly(results, context.counters)

    def _groups(self, upstream: Items, start: ReplayPosition, context: StageContext) -> Iterator[Group]:
        before, repeats, is_full = start.upstream, start.repeats, True
        while is_full:
            values, digest, ending = [], 0, None
            places: list[tuple[int, Position]] = []
            try:
                for taken, (value, number, after) in enumerate(islice(upstream, self.size), 1):
                    values.append(value)
                    if taken == self.size:
                        places.append((number, ReplayPosition(after)))
                        before = after
                    else:
                        digest = add_to_digest(digest, value)
                        places.append((number, ReplayPosition(before, 0, taken, digest, after)))
                    if taken == repeats:
                        context.confirm(start.digest, digest)
            except Stopped:
                raise
            except BaseException as error:
                ending = error  # the items before it go first
            if ending is None and len(values) < repeats:
                context.confirm(start.digest, digest)
            is_full = len(values) == self.size
            if len(values) > repeats:
                yield values, places[0][0], places[repeats:]
            if ending is not None:
                raise ending
            repeats = 0

    def _processed(self, groups: Iterator[Group], context: StageContext) -> Iterator[Group]:
        own, device = context.device, context.device or context.upstream_device
        function = context.function
        assert function
        after = function.capture()
        while True:
            with own.side_stream() if own else nullcontext():
                if (group := next(groups, None)) is None:
                    return
                values, number, places = group
                started = own.mark() if own else None
                results = context.call(number, partial(self._process, own), values)
                results = device.adopt(results, started) if device else results
            before, after = after, function.capture() if function.is_needed else {}
            if before or after:  # a resume inside the group calls the function on it again
                held = [before] * (len(places) - 1) + [after]
                places = [(n, context.noted(at, inner)) for (n, at), inner in zip(places, held, strict=True)]
            del group, values
            yield results, number, places

    def _process(self, device: DeviceStage | None, values: list[Any]) -> list[Any]:
        if device:
            call_context.context().device = device.device
        size, returned = len(values), self.function(values)
        if not holds_items(returned):
            raise TypeError(f"The function of map_batches must return a list, got {returned!r:.80}")
        results = list(returned)
        if len(results) != size:
            raise ValueError(
                f"The function of map_batches returned {len(results)} results for {size} items, but the "
                "length must stay the same. Use batch, map and unbatch to change it."
            )
        return results

    @staticmethod
    def _singly(groups: Iterator[Group], counters: StageCounters) -> Items:
        for results, _, places in groups:
            counters.items += len(places) - 1  # the group was counted as one
            for value, (number, position) in zip(results[-len(places) :], places, strict=True):
                yield value, number, position


@dataclass
class ToDevice(StageSpec):
    """`to`: the device stage, on a thread that lasts from pass to pass. With `is_tied` it has no thread."""

    device: Any
    transform: Callable[[Any], Any] | None
    is_tied: bool = False
    name = "to"
    position_type = DevicePosition
    is_one_to_one = True

    def __post_init__(self) -> None:
        self.has_thread = not self.is_tied

    def function_state(self, policy: RngPolicy) -> FunctionState | None:
        return None if self.transform is None else FunctionState(self.transform, policy, skip_own_state=True)

    def first_position(self, upstream: Position, context: StageContext) -> Position:
        return DevicePosition(upstream, context.device_stage(self.device, self.transform).snapshot())

    def restore(self, position: DevicePosition, context: StageContext, abandon: bool) -> None:
        context.device_stage(self.device, self.transform).restore(position.state)

    def run(self, upstream: Items, start: DevicePosition, context: StageContext) -> Items:
        device = context.device_stage(self.device, self.transform)
        sent = self._sent(upstream, device, context)
        if self.is_tied:
            return with_values(device.receive, _counted(sent, context.counters))
        thread = context.kept = context.kept or ThreadPool("device")
        return with_values(device.receive, Prefetcher(sent, _DEPTH, context, context.counters, thread))

    @staticmethod
    def _sent(upstream: Items, device: DeviceStage, context: StageContext) -> Items:
        while True:
            # What an earlier device stage made must be received on the stream that reads it.
            with device.side_stream() if context.upstream_device else nullcontext():
                if (item := next(upstream, None)) is None:
                    return
            value, number, position = item
            staged = context.call(number, device.send, value)
            del item, value
            yield staged, number, context.noted(DevicePosition(position, staged.transform_state))
