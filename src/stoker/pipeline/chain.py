"""A pipeline's steps as they run, and what can be done to all of them at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stoker.engine.background import Deadline
from stoker.pipeline.equipment import Equipment
from stoker.pipeline.readers import Reader, fresh_position, open_reader
from stoker.pipeline.source import Source
from stoker.pipeline.stage import Position, Site, Stage, StageCounters, Step
from stoker.pipeline.state import layers
from stoker.pipeline.window import Gaps, Window

Key = tuple[int, int]  # the seed and the epoch


def with_window(steps: Sequence[Step], window: Window, skip_gaps: bool) -> tuple[Step, ...]:
    if window.step <= window.size:
        return (*steps, window)
    place = len(steps)
    while skip_gaps and place and steps[place - 1].is_one_to_one:
        place -= 1
    return (*steps[:place], Gaps(window), *steps[place:], window)


class Run:
    """The stages of one pass."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.last: Stage = reader
        self.is_stopped = False

    def interrupt(self) -> None:
        self.is_stopped = True
        for stage in self._stages():
            stage.interrupt()

    def join(self, deadline: Deadline) -> bool:
        stopped = [stage.join(deadline) for stage in self._stages()]
        return all(stopped)

    def _stages(self) -> Iterator[Stage]:
        stage: Stage | None = self.last
        while stage is not None:
            yield stage
            stage = stage.upstream


class Chain:
    def __init__(self, source: Source, steps: Sequence[Step]) -> None:
        self.source, self.steps = source, steps
        self.counters = [StageCounters(name) for name in ("source", *(step.name for step in steps))]
        self.equipment = [Equipment() for _ in steps]
        self.signature = [step.signature for step in steps if step.is_keyed or step.width]

    @property
    def obstacle(self) -> str | None:
        for step in self.steps:
            if step.replays and self.source.is_unordered:
                return f"{step.signature} must read some items again, but the source has in_order=False"
            if step.obstacle:
                return step.obstacle
        return None

    def length(self) -> int:
        length = len(self.source.value)
        for step in self.steps:
            length = step.length(length)
        return length

    def fresh(self, key: Key, source: Position | None = None) -> Position:
        position = source or fresh_position(self.source)
        for step, site in self._sites(key):
            if step.width:
                position = (position, *step.fresh(site))
        return position

    def restore(self, key: Key, position: Position, *, abandon: bool = False) -> None:
        """Put back the objects of the steps, but not the source."""
        placed = [(step, site) for step, site in self._sites(key) if step.width]
        for (step, site), layer in zip(placed, layers(position)[1:], strict=True):
            step.restore(layer, site)
            if abandon:
                step.abandon(site)

    def open(self, key: Key, saved: Position | None, strict: bool) -> tuple[Run, Position]:
        """Start a pass, and say where it starts. Processes are forked first, then come the threads."""
        run = None
        try:
            for step, site in self._sites(key):
                step.prepare(site)
            run = Run(open_reader(self.source, layers(saved)[0] if saved else None, strict, self.counters[0]))
            if saved:
                self.restore(key, saved)
            start = saved or self.fresh(key, run.reader.start)
            position, *later = layers(start)
            for step, site in self._sites(key):
                position = later.pop(0) if step.width else position
                run.last = step.open(run.last, position, site)
        except BaseException:
            if run:
                run.interrupt()
                run.join(Deadline(0))
            self.close(Deadline(0))
            raise
        return run, start

    def close(self, deadline: Deadline) -> bool:
        closed = [equipment.close(deadline) for equipment in self.equipment]
        return all(closed)

    def _sites(self, key: Key) -> Iterator[tuple[Step, Site]]:
        number, device = 0, None
        for place, (step, equipment) in enumerate(zip(self.steps, self.equipment, strict=True), 1):
            is_replayed = any(later.replays for later in self.steps[place:])
            yield step, Site((*key, number), self.counters[place], equipment, is_replayed, device)
            number += step.is_keyed
            device = equipment.device or device
