"""`to`: the device stage on a thread. Its field is the transform's state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stoker.pipeline.prefetch import Background, Receiving
from stoker.pipeline.stage import Item, Position, Site, Stage, Step

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage

_DEPTH = 2


@dataclass
class ToDevice(Step):
    device: Any
    transform: Callable[[Any], Any] | None
    name = "to"
    width = 1
    is_one_to_one = True

    def _stage(self, site: Site) -> DeviceStage:
        return site.equipment.device_stage(self.device, self.transform)

    def fresh(self, site: Site) -> tuple[Any, ...]:
        return (self._stage(site).snapshot(),)

    def restore(self, position: Position, site: Site) -> None:
        self._stage(site).restore(position[1])

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        stage = self._stage(site)
        sending = _Sending(upstream, stage, site)
        return Receiving(Background(sending, _DEPTH, site.counters, site.equipment.thread()), stage)


class _Sending(Stage):
    upstream: Stage

    def __init__(self, upstream: Stage, stage: DeviceStage, site: Site) -> None:
        self.upstream, self._stage, self._site = upstream, stage, site

    def next(self) -> Item:
        # What an earlier device stage made must be received on the stream that reads it.
        with self._stage.side_stream() if self._site.device else nullcontext():
            value, number, position = self.upstream.next()
        staged = self._site.call(number, self._stage.send, value)
        return staged, number, (position, staged.transform_state)
