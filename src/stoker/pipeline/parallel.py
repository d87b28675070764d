"""`map` on workers, in order or not.

upstream --a reading thread--> MapPlan --> Scheduler --> workers (MapJob) --> results --> the next stage
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

from stoker.call_context import Context
from stoker.engine.backend import Backend, executor_kind
from stoker.engine.budget import TORCH_PREFETCH_FACTOR, Limits
from stoker.engine.protocol import Result, Task, WorkerEnv
from stoker.engine.scheduler import Scheduler
from stoker.engine.status import Activity
from stoker.global_rng import seed_all
from stoker.interrupts import Bell
from stoker.pipeline.function_state import FunctionState, RngPolicy
from stoker.pipeline.stage import Items, StageContext, StageCounters, StageSpec, Stopped, call_in
from stoker.pipeline.threaded import across_thread
from stoker.pipeline.torch_modes import TorchModes
from stoker.resources import Deadline, join, start_thread
from stoker.state.contents import Contents
from stoker.state.pipeline_format import DeliveryLog, Position, UnorderedPosition
from stoker.state.progress import advance
from stoker.transport.size import estimate_bytes

_QUEUED_A_WORKER = 128
_MOST_BYTES = 64 << 20  # of the inputs whose results have not arrived
_LEAST_A_WORKER = 2  # such inputs, whatever their size
_SLOW_READ_SECONDS = 2e-4  # quicker reads are left to pile up, so that they travel together


@dataclass
class ParallelMap(StageSpec):
    """`map` with workers, which last for one pass."""

    function: Callable[[Any], Any]
    num_workers: int
    executor: Any
    prefetch_factor: int | None
    name = "map"
    is_one_to_one = True
    has_thread = True

    def function_state(self, policy: RngPolicy) -> FunctionState | None:
        if executor_kind(self.executor) != "thread":
            return None
        is_shared = policy is RngPolicy.SEEDED and self.num_workers > 1
        return FunctionState(self.function, RngPolicy.REFUSED if is_shared else policy)

    def run(self, upstream: Items, start: Any, context: StageContext) -> Items:
        items = self._items(upstream, start, context)
        # Workers use the default stream, which the consumer's own stream must wait for.
        return across_thread(items, 1, context, StageCounters("map")) if context.upstream_device else items

    def _items(self, upstream: Items, start: Any, context: StageContext) -> Items:
        return _in_order(MapPlan(self, upstream, context), context)


def _in_order(plan: MapPlan, context: StageContext) -> Items:
    for result in plan.results():
        if result.error is not None:
            raise result.error
        plan.counters.items += 1
        number, position, _ = result.task.position
        yield result.value, number, context.noted(position, result.meta) if result.meta else position


class UnorderedMap(ParallelMap):
    """`map` with `in_order=False`."""

    signature = "map(in_order=False)"
    position_type = UnorderedPosition
    replays = True
    in_order = False

    def first_position(self, upstream: Position, context: StageContext) -> Position:
        return UnorderedPosition(upstream, DeliveryLog())

    def _items(self, upstream: Items, start: UnorderedPosition, context: StageContext) -> Items:
        given: dict[int, Position] = {}  # by input index, the position after those past the oldest one owed
        return _as_they_come(MapPlan(self, _owed(upstream, start, given), context), given, start, context)


def _owed(upstream: Items, start: UnorderedPosition, given: dict[int, Position]) -> Iterator[Any]:
    """On the reading thread: the inputs that no earlier pass gave, each with its input index."""
    for index, (value, number, position) in enumerate(upstream, start.input_index):
        if index >= start.high or index in start.holes:
            yield value, number, (index, position)
        else:
            given[index] = position


def _as_they_come(
    plan: MapPlan, given: dict[int, Position], start: UnorderedPosition, context: StageContext
) -> Items:
    oldest, before = start.input_index, start.upstream
    high, holes, log = start.high, start.holes, start.log
    held: dict[int, Result] = {}  # by input index, the results that may not go yet
    failed: int | None = None  # the earliest that has raised, which waits for all before it

    def allowed() -> int | None:
        if log.rest is not None:
            return log.input_index if log.input_index in held else None
        if failed is None:
            return next(iter(held), None)
        return next((index for index in held if index < failed or index == min(holes, default=high)), None)

    for result in plan.results():
        _, (index, _), _ = result.task.position
        held[index] = result
        if result.error is not None and (failed is None or index < failed):
            failed = index
        while (index := allowed()) is not None:
            result = held.pop(index)
            if result.error is not None:
                raise result.error
            high, holes = advance(high, holes, index)
            log = log.advance(index) if context.is_replayed else log
            number, (_, given[index]), _ = result.task.position
            while oldest in given:
                oldest, before = oldest + 1, given.pop(oldest)
            context.counters.items += 1
            position = UnorderedPosition(before, log, oldest, high, holes)
            yield result.value, number, context.noted(position, result.meta or {})


class MapPlan:
    """The plan, scheduler and reading thread of a parallel map, in one pass.

    Upstream is read on a thread, so that a slow read holds back no ready result. While that thread waits
    for room it refers to this object weakly, so a pipeline whose function refers back to it can be collected.
    A task's `position` is its item's number, position and size in bytes.
    """

    is_pinned = False

    def __init__(self, spec: ParallelMap, upstream: Items, context: StageContext) -> None:
        self._spec, self._context = spec, context
        self._upstream: Items | None = upstream  # None once stopped
        self.counters, context.counters.num_workers = context.counters, spec.num_workers
        self._queue: deque[Task] = deque()
        self._bytes_in = self._bytes_out = self._count_in = self._count_out = 0  # each has one writer
        self._count_given = 0
        is_limited = context.current.limits_read_ahead or (
            context.function is None and Contents({"function": spec.function}).shared
        )
        factor = spec.prefetch_factor or (TORCH_PREFETCH_FACTOR if is_limited else math.inf)
        self._most_ahead = factor * spec.num_workers * context.items_per_output
        self.has_room = Bell()
        self._driving = threading.Lock()  # held by whoever is inside the scheduler
        self._has_ended = self.exhausted = False
        self._error: BaseException | None = None
        self._scheduler: Scheduler | None = None
        self._thread: threading.Thread | None = None
        context.current.parts.append(self)
        if executor_kind(spec.executor) == "process":
            self._start_workers()

    def _start_workers(self) -> None:
        spec, context, current = self._spec, self._context, self._context.current
        modes = current.modes if executor_kind(spec.executor) == "thread" else current.modes.without_devices()
        key = (current.base_seed, current.epoch, context.number)
        job = MapJob(spec.function, key, None if modes.is_default else modes, context.function)
        context.kept = context.kept or Backend(spec.executor)
        executor = context.kept.start(job, spec.num_workers)
        self._scheduler = Scheduler(executor, job, Limits(in_order=spec.in_order), self.counters.workers)
        self._scheduler.start_pass(self)

    def start(self) -> None:
        if self._scheduler is None:
            self._start_workers()
        self._thread = start_thread(
            "map-reader", MapPlan._read, weakref.ref(self), self._context.current.modes
        )

    def results(self) -> Iterator[Result]:
        """After the last, it raises whatever ended the reading."""
        scheduler, counters = self._scheduler, self.counters
        assert scheduler
        while True:
            started = perf_counter()
            with self._driving:
                result = scheduler.next()
            counters.get_seconds += perf_counter() - started
            if self._upstream is None:
                raise Stopped
            if result is None:
                break
            counters.worked(result.task.position[0], result.seconds)
            self._count_given += 1
            if self._count_in - self._count_given + 1 >= self._most_ahead:
                self.has_room.ring()
            yield result
        if self._error is not None:
            raise self._error

    def interrupt(self) -> None:
        self._upstream, self._error, self._queue = None, None, deque()
        self.has_room.ring()
        if self._scheduler:
            self._scheduler.abandon()

    def close(self, timeout: float | None) -> bool:
        self.interrupt()
        deadline = Deadline(timeout)
        has_stopped = self._scheduler is None or self._scheduler.close(timeout)
        return (self._thread is None or join(self._thread, deadline.left())) and has_stopped

    @staticmethod
    def _read(reference: weakref.ref[MapPlan], modes: TorchModes) -> None:
        with modes.entered():
            while (plan := reference()) and plan.fill():
                has_room, counters, started = plan.has_room, plan.counters, perf_counter()
                del plan
                has_room.wait()
                counters.put_seconds += perf_counter() - started

    def fill(self) -> bool:
        """Read until there is no room. False at the end."""
        assert self._scheduler
        try:
            while (upstream := self._upstream) is not None:
                if self._count_in - self._count_given >= self._most_ahead:
                    self._feed(self._scheduler)  # so few are read that none should wait for the consumer
                    return True
                if not self._is_below(1):
                    return True
                self._read_one(upstream, self._scheduler)
        except StopIteration:
            pass
        except BaseException as error:
            self._error = None if self._upstream is None else error
        self._has_ended = True
        self._scheduler.wake()
        return False

    def _read_one(self, upstream: Items, scheduler: Scheduler) -> None:
        queue, started = self._queue, perf_counter()
        value, number, position = next(upstream)
        was_slow = perf_counter() - started > _SLOW_READ_SECONDS
        nbytes = estimate_bytes(value)
        self._bytes_in += nbytes
        self._count_in += 1
        queue.append(Task([value, number], None, (number, position, nbytes)))
        if not (was_slow and self._feed(scheduler)) and len(queue) == 1:
            scheduler.wake()

    def _feed(self, scheduler: Scheduler) -> bool:
        """Hand out what has been read. False if the consumer is inside the scheduler."""
        if not self._driving.acquire(blocking=False):
            return False
        try:
            scheduler.feed()
        finally:
            self._driving.release()
        return True

    def _is_below(self, share: float) -> bool:
        """Whether less than this share of the room for inputs is in use."""
        workers = self._spec.num_workers
        if self._bytes_in - self._bytes_out >= share * _MOST_BYTES:
            return self._count_in - self._count_out < _LEAST_A_WORKER * workers
        return len(self._queue) < share * _QUEUED_A_WORKER * workers

    def take(self, most: int) -> list[Task]:
        queue = self._queue
        tasks: list[Task] = []
        # The reader wakes the scheduler only from an empty queue, so too few tasks must leave it empty.
        while queue and len(tasks) < most:
            tasks.append(queue.popleft())
        self.exhausted = self._has_ended and not queue
        if self._is_below(0.5):
            self.has_room.ring()
        return tasks

    def pass_config(self, worker: int) -> None:
        return None

    def arrived(self, results: list[Result]) -> None:
        for result in results:
            result.task.payload.clear()  # the scheduler's budget counts only the result's bytes
            self._bytes_out += result.task.position[2]
        self._count_out += len(results)
        if self._is_below(0.5):
            self.has_room.ring()

    def describe(self, task: Task, activity: Activity | None, deaths: int) -> str:
        return f"item {task.position[0]} of a map"

    def retry(self, task: Task, deaths: list[Activity | None], error: Exception) -> None:
        return None


@dataclass
class MapJob:
    """What the workers of a parallel map run. With `env`, it is the runner in one worker."""

    function: Callable[[Any], Any]
    key: tuple[int, int, int]
    modes: TorchModes | None = None
    state: FunctionState | None = None  # threads share the trainer's
    env: Any = None

    def open(self, env: WorkerEnv) -> MapJob:
        return replace(
            self, env=env, state=self.state or FunctionState(self.function, RngPolicy.SEEDED_COPIES)
        )

    def start_pass(self, config: None) -> None:
        pass

    def expect(self, payloads: Sequence[Any]) -> None:
        pass

    def run(self, payload: Any, deaths: int) -> Result:
        (value, number), (seed, epoch, stage), env = payload, self.key, self.env
        context = Context((seed, epoch, stage, number), epoch, number, env.worker_id, env.num_workers)
        if env.own_process:
            seed_all(context.digest)
        state = self.state if self.state and self.state.is_needed else None
        function = partial(state.call, context, self.function) if state else self.function
        try:
            if self.modes is None:
                result = Result(call_in(context, function, value))
            else:
                with self.modes.entered():
                    result = Result(call_in(context, function, value))
            if state and not env.own_process:
                result.meta = state.capture()
            return result
        except BaseException as error:  # raised from here, SystemExit would count as the worker's death
            # On a thread the consumer gets the very exception, as it does without workers.
            return Result(error=error, where=f"item {number}" if env.own_process else "")

    def close(self) -> None:
        pass
