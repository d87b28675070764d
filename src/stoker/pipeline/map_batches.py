"""`map_batches`: one thread reads groups of items, and another calls the function on them.

Its field is how many items of the next group have been given. A resume processes that whole group again,
because a result may depend on the others in its group.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stoker.call_context import context
from stoker.pipeline.prefetch import Background, Receiving, across_thread
from stoker.pipeline.stage import Item, Position, Site, Stage, StageCounters, Step, Stopped

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage

_DEPTH = 2


@dataclass
class MapBatches(Step):
    function: Callable[[list[Any]], Any]
    size: int
    device: Any
    name = "map_batches"
    width = 1
    is_one_to_one = True

    @property
    def signature(self) -> str:
        return f"map_batches({self.size})"

    @property
    def replays(self) -> bool:
        return self.size > 1

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        own = None if self.device is None else site.equipment.device_stage(self.device)
        device = own or site.device
        grouping = _Grouping(upstream, self.size, start)
        groups = across_thread(grouping, _DEPTH, StageCounters("read"), site.device)
        results: Stage = Background(_Processing(groups, self.function, own, site), _DEPTH, site.counters)
        return _Scattering(Receiving(results, device) if device else results, site)


class _Grouping(Stage):
    """Gives lists of values. In place of a position comes the number and position of each item still owed."""

    upstream: Stage

    def __init__(self, upstream: Stage, size: int, start: Position) -> None:
        self.upstream, self._size = upstream, size
        self._before, self._repeats = start
        self._ending: BaseException | None = None

    def next(self) -> Item:
        if self._ending is not None:
            raise self._ending
        values, places = [], []
        try:
            for taken in range(1, self._size + 1):
                value, number, after = self.upstream.next()
                values.append(value)
                places.append((number, (after, 0) if taken == self._size else (self._before, taken)))
        except Stopped:
            raise
        except BaseException as ending:
            if not values:
                raise
            self._ending = ending  # the items before it go first
        owed, self._before, self._repeats = places[self._repeats :], after, 0
        return values, places[0][0], tuple(owed)

    def interrupt(self) -> None:
        self._ending = None


class _Processing(Stage):
    upstream: Stage

    def __init__(
        self, upstream: Stage, function: Callable[[list[Any]], Any], own: DeviceStage | None, site: Site
    ) -> None:
        self.upstream, self._function, self._own, self._site = upstream, function, own, site

    def next(self) -> Item:
        device = self._own or self._site.device
        with self._own.side_stream() if self._own else nullcontext():
            values, number, places = self.upstream.next()
            results = self._site.call(number, self._process, values)
            return device.adopt(results) if device else results, number, places

    def _process(self, values: list[Any]) -> list[Any]:
        if self._own:
            context().device = self._own.device
        size, returned = len(values), self._function(values)
        if isinstance(returned, (Mapping, str, bytes)) or not isinstance(returned, Iterable):
            raise TypeError(f"The function of map_batches must return a list, got {returned!r:.80}")
        results = list(returned)
        if len(results) != size:
            raise ValueError(
                f"The function of map_batches returned {len(results)} results for {size} items, but the "
                "length must stay the same. Use batch, map and unbatch to change it."
            )
        return results


class _Scattering(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, site: Site) -> None:
        self.upstream, self._counters = upstream, site.counters
        self._ready: deque[Item] = deque()

    def next(self) -> Item:
        ready = self._ready
        while not ready:
            results, _, places = self.upstream.next()
            owed = results[len(results) - len(places) :]
            ready.extend((value, *place) for value, place in zip(owed, places, strict=True))
            self._counters.items += len(owed) - 1  # the thread counted the group as one
        return ready.popleft()

    def interrupt(self) -> None:
        self._ready = deque()
