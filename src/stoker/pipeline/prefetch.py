"""`prefetch`, and the thread that other stages also put between themselves and the next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stoker.engine.background import Deadline, KeptThread, ReadAhead
from stoker.pipeline.stage import Item, Position, Site, Stage, StageCounters, Step, Stopped

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage


@dataclass
class Prefetch(Step):
    depth: int
    name = "prefetch"
    is_one_to_one = True
    is_keyed = False

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        return across_thread(upstream, self.depth, site.counters, site.device) if self.depth else upstream


def across_thread(upstream: Stage, depth: int, counters: StageCounters, device: DeviceStage | None) -> Stage:
    """Each thread has its own current stream, so what is on a device is handed over once more."""
    if device is None:
        return Background(upstream, depth, counters)
    return Receiving(Background(_Adopting(upstream, device), depth, counters), device)


class Background(Stage):
    def __init__(
        self, upstream: Stage, depth: int, counters: StageCounters, thread: KeptThread | None = None
    ) -> None:
        self.upstream, self._counters = upstream, counters
        self._earlier = (counters.put_seconds, counters.get_seconds)
        self._is_stopped = False
        self._reader = ReadAhead(upstream.next, depth, name=counters.name, thread=thread)

    def next(self) -> Item:
        reader, counters = self._reader, self._counters
        try:
            item = reader.get()
        except StopIteration:
            if self._is_stopped:
                raise Stopped from None
            raise
        finally:
            counters.put_seconds = self._earlier[0] + reader.seconds_full
            counters.get_seconds = self._earlier[1] + reader.seconds_empty
        counters.items += 1
        return item

    def interrupt(self) -> None:
        self._is_stopped = True
        self._reader.close(0)

    def join(self, deadline: Deadline) -> bool:
        return self._reader.close(deadline.left())


class _Adopting(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, device: DeviceStage) -> None:
        self.upstream, self._device = upstream, device

    def next(self) -> Item:
        value, number, position = self.upstream.next()
        return self._device.adopt(value), number, position


class Receiving(Stage):
    """Opens staged values on the thread that will use them."""

    upstream: Stage

    def __init__(self, upstream: Stage, device: DeviceStage) -> None:
        self.upstream, self._device = upstream, device

    def next(self) -> Item:
        staged, number, position = self.upstream.next()
        return self._device.receive(staged), number, position
