"""`map` on workers, in order or not."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.engine.backends import executor_kind
from stoker.engine.background import Deadline
from stoker.engine.protocol import Done, Task
from stoker.engine.scheduler import Scheduler
from stoker.engine.window import Limits
from stoker.pipeline.feeder import Feeder
from stoker.pipeline.map_job import MapJob
from stoker.pipeline.prefetch import across_thread
from stoker.pipeline.stage import Item, Position, Site, Stage, StageCounters, Step
from stoker.pipeline.trail import Trail


@dataclass
class ParallelMap(Step):
    function: Callable[[Any], Any]
    num_workers: int
    executor: Any
    in_order: bool
    name = "map"
    is_one_to_one = True

    @property
    def signature(self) -> str:
        return "map" if self.in_order else "map(in_order=False)"

    @property
    def replays(self) -> bool:
        return not self.in_order

    @property
    def width(self) -> int:
        return 0 if self.in_order else 4

    def fresh(self, site: Site) -> tuple[Any, ...]:
        return () if self.in_order else (0, 0, (), Trail())

    def prepare(self, site: Site) -> None:
        if executor_kind(self.executor) == "process":
            site.equipment.scheduler = self._start(site)

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        scheduler, site.equipment.scheduler = site.equipment.scheduler or self._start(site), None
        stage: Stage
        if self.in_order:
            stage = _InOrder(upstream, scheduler, site)
        else:
            stage = _AnyOrder(upstream, scheduler, site, start)
        # Workers use the default stream, which the consumer's own stream must wait for.
        return across_thread(stage, 1, StageCounters("map"), site.device) if site.device else stage

    def _start(self, site: Site) -> Scheduler:
        site.counters.workers = self.num_workers
        job = MapJob(self.function, site.key)
        executor = site.equipment.backend(self.executor).start(job, self.num_workers)
        scheduler = Scheduler(executor, Limits(in_order=self.in_order), site.equipment.workers)
        executor.primed()  # this may fork too
        return scheduler


class _InOrder(Stage):
    def __init__(
        self,
        upstream: Stage,
        scheduler: Scheduler,
        site: Site,
        first_turn: int = 0,
        admit: Callable[[Task], bool] | None = None,
    ) -> None:
        self.upstream, self._site = upstream, site
        self._feeder = Feeder(upstream, scheduler, site, first_turn, admit)

    def next(self) -> Item:
        done = self._feeder.next()
        if done.error is not None:
            raise done.error
        self._site.counters.items += 1
        _, number, position = done.task.position
        return done.value, number, position

    def interrupt(self) -> None:
        self._feeder.interrupt()

    def join(self, deadline: Deadline) -> bool:
        return self._feeder.join(deadline)


class _AnyOrder(_InOrder):
    """Items are known by their turn in the reading.

    The position upstream is the one before the oldest item not yet given. The fields are that item's turn,
    the turn after the newest item given, the turns below that which are still owed, and the trail.
    """

    def __init__(self, upstream: Stage, scheduler: Scheduler, site: Site, start: Position) -> None:
        after, turn, self._frontier, self._owed = start[:4]
        self._trail: Trail = start[4]
        self._saved = (self._frontier, frozenset(self._owed))
        self._lock = threading.Lock()
        self._unread: tuple[Position, int] = (after, turn)
        self._before: dict[int, Position] = {}  # by turn, of the items read and not yet given
        self._held: dict[int, Done] = {}  # results that may not go yet
        self._failed: int | None = None  # the earliest turn that has raised
        super().__init__(upstream, scheduler, site, turn, self._admit)

    def _admit(self, task: Task) -> bool:
        turn, _, after = task.position
        is_owed = turn >= self._saved[0] or turn in self._saved[1]
        with self._lock:
            if is_owed:
                self._before[turn] = self._unread[0]
            self._unread = (after, turn + 1)
        return is_owed

    def next(self) -> Item:
        done = self._choose()
        if done.error is not None:
            raise done.error
        turn, number, _ = done.task.position
        if turn < self._frontier:
            self._owed = tuple(owed for owed in self._owed if owed != turn)
        else:
            self._owed, self._frontier = (*self._owed, *range(self._frontier, turn)), turn + 1
        if self._site.is_replayed:
            self._trail = self._trail.advance(turn)
        with self._lock:
            del self._before[turn]
            oldest = next(iter(self._before), None)
            before, first = self._unread if oldest is None else (self._before[oldest], oldest)
        self._site.counters.items += 1
        return done.value, number, (before, first, self._frontier, self._owed, self._trail)

    def _choose(self) -> Done:
        held = self._held
        while (turn := self._allowed() if held else None) is None:
            done = self._feeder.next()
            turn = done.task.position[0]
            held[turn] = done
            if done.error is not None and (self._failed is None or turn < self._failed):
                self._failed = turn
        return held.pop(turn)

    def _allowed(self) -> int | None:
        if self._trail.step is not None:
            turn = self._trail.step[0]
            return turn if turn in self._held else None
        if self._failed is None:
            return next(iter(self._held), None)
        with self._lock:
            oldest = next(iter(self._before))
        if oldest == self._failed:
            return oldest
        return next((turn for turn in self._held if turn < self._failed), None)

    def interrupt(self) -> None:
        super().interrupt()
        self._held = {}
