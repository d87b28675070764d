"""Hands a plan's tasks to workers, and gives back their results.

    plan.take() -> waiting -> sent, by worker -> ready -> next()
                      ^-----------'  a worker died, or handed its work back

A scheduler has no thread. Everything happens inside the consumer's calls, and while the consumer is away
the workers run through the requests that they hold. Its bookkeeping is done once a request or a reply.

With a `NextPass`, the tasks of the guessed pass follow the plan's last, within the same budget. Their results
wait apart, until the next `start_pass` confirms or drops them.
"""

from __future__ import annotations

import heapq
import math
import time
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import cast

from stoker.diagnostics.counters import WorkerCounters
from stoker.engine.base_scheduler import BaseScheduler
from stoker.engine.budget import Budget, Limits
from stoker.engine.capacity import Capacity
from stoker.engine.encoding import decode_result
from stoker.engine.protocol import (
    Death,
    Executor,
    Job,
    NextPass,
    Plan,
    Reply,
    Request,
    Resizable,
    Result,
    StartPass,
    Task,
)
from stoker.engine.resizer import Resizer
from stoker.engine.supervisor import Supervisor, WaitTimedOut, WorkerRecord
from stoker.errors import StokerError
from stoker.resources import DROP_SECONDS

RECEIVE_SECONDS = 1e-3  # how long ready results are given without looking for more
_JOIN_SECONDS = 0.01  # between two looks at the workers that are starting
_sent = attrgetter("sent")


@dataclass
class _EarlyWork:
    """What has been begun of a guessed pass."""

    plan: Plan
    first: int  # the seq of its first task
    ready: dict[int, Result] = field(default_factory=dict)


class Scheduler(BaseScheduler):
    """Runs plans on an executor's workers, within a `Budget`, and redoes the work of those that die."""

    def __init__(
        self,
        executor: Executor,
        job: Job,
        limits: Limits,
        counters: WorkerCounters,
        next_pass: NextPass | None = None,
    ) -> None:
        super().__init__()
        self._executor, self._limits, self._counters = executor, limits, counters
        self._job = job  # only to keep it alive: see `Executor`
        self._workers = {number: WorkerRecord(number) for number in range(executor.num_workers)}
        self._supervisor = Supervisor(executor, limits, self._workers)
        self.resizer = Resizer(executor, self._workers)
        self._next_pass, self._may_guess = next_pass, False
        self._early: _EarlyWork | None = None
        self._has_dropped = False  # early work, which a worker may have to finish before its next task
        self._ended_at = self._pause = 0.0  # the latest pass's end, and the seconds between two passes
        self._budget = Budget(limits, executor.message_seconds)
        self._budget.update(len(self._workers), [])
        self._waiting: list[tuple[int, Task]] = []  # a heap by seq, of tasks that were taken back
        self._ready: dict[int, Result] = {}  # by seq, in order of arrival
        self._next_seq = self._head = 0  # the next to be issued, and in order the next to be delivered
        self._ahead = 0  # tasks that are sent or ready
        self._ready_bytes = 0
        self._is_saturated = False  # nothing can be sent until something arrives
        self._is_plan_empty = False  # nothing can be taken until `feed` or `wake`
        self._received_at = self._left_at = 0.0
        self._is_asleep = self._is_woken = False
        self._is_intact = True  # False during a step that an exception would leave half done

    @property
    def has_early_work(self) -> bool:
        return self._early is not None

    def resize(self, count: int) -> None:
        """From any thread. Only for a `Resizable` executor, and for plans that are not pinned."""
        self.resizer.ask(count)
        self.wake()

    def capacity(self) -> Capacity | None:
        """See `Resizable`."""
        return cast(Resizable, self._executor).capacity(self._budget.bytes_ahead // len(self._workers))

    def start_pass(self, plan: Plan) -> None:
        with self._lock:
            self._is_entered, self._is_intact = True, False
            try:
                if not self.closed:
                    self._plan, self._left_at, self._may_guess = plan, 0.0, self._next_pass is not None
                    self._pause = time.monotonic() - self._ended_at if self._ended_at else 0.0
                    self._ended_at, early = 0.0, self._early
                    if early and self._next_pass and self._next_pass.confirm(early.plan, plan):
                        self._take_over(early, plan)
                    else:
                        self._has_dropped = early is not None
                        self._forget_tasks()
                        for worker in self._workers.values():
                            self._take_back(worker)
                            self._send_start(plan, worker)
                    self._dispatch(plan)
                    self._executor.primed()
                self._is_intact = True
            finally:
                self._is_entered = False
                if self.closed or not self._is_intact:
                    self._leave()

    def next(self) -> Result | None:
        with self._lock:
            plan, ready, budget = self._plan, self._ready, self._budget
            if plan is None or self.closed:
                return None
            self._is_entered, self._is_intact, self.was_waiting = True, False, False
            try:
                now, in_order = time.monotonic(), self._limits.in_order
                if self._left_at:
                    budget.away = max(now - self._left_at, budget.away * 0.8)
                if self.resizer.is_busy:
                    self._resize(plan)
                if not (self._head in ready if in_order else ready):
                    if not self._wait(plan, now):
                        self._is_intact = True
                        return None
                elif now - self._received_at > RECEIVE_SECONDS and len(ready) <= budget.size // 2:
                    self._receive(plan, 0)
                result = ready.pop(self._head if in_order else next(iter(ready)))
                self._head += 1
                self._ahead -= 1
                self._counters.buffered_bytes = self._ready_bytes = self._ready_bytes - result.nbytes
                if not self._left_at:  # filling the whole budget would hold up the first result
                    self._dispatch(plan, len(self._workers))
                elif budget.size - self._ahead >= budget.refill and not (
                    self._is_saturated or self._is_plan_empty
                ):
                    self._dispatch(plan)
                if self._executor.encodes:
                    decode_result(result)
                self._left_at, self._is_intact = time.monotonic(), True
                return result
            except BaseException as error:
                self.was_waiting = self._is_intact = self._executor.is_waiting or isinstance(
                    error, WaitTimedOut
                )
                self._executor.is_waiting = self._is_asleep = False
                raise
            finally:
                self._is_entered = False
                if self.closed or not self._is_intact:
                    self._leave()

    def feed(self) -> None:
        with self._lock:
            plan, budget, self._is_plan_empty = self._plan, self._budget, False
            if plan is None or self._is_saturated or budget.size - self._ahead < budget.refill:
                return
            self._is_entered, self._is_intact = True, False
            try:
                self._dispatch(plan)
                self._is_intact = True
            finally:
                self._is_entered = False
                if self.closed or not self._is_intact:
                    self._leave()

    def wake(self) -> None:
        self._is_plan_empty, self._is_woken = False, True
        if self._is_asleep:
            self._executor.wake()

    def _leave(self) -> None:
        self.closed, self._plan = True, None
        self._shut_down(DROP_SECONDS if self._is_intact else 0)

    def _shut_down(self, timeout: float | None) -> bool:
        self._forget_tasks()
        return self._executor.close(timeout)

    def _forget_tasks(self) -> None:
        self._waiting.clear()
        self._ready.clear()
        self._supervisor.deaths.clear()
        for worker in self._workers.values():
            worker.sent.clear()
            worker.plan = None
        self._head, self._ahead, self._early = self._next_seq, 0, None
        self._counters.buffered_bytes = self._ready_bytes = 0

    def _take_over(self, early: _EarlyWork, plan: Plan) -> None:
        """Make the early work the present pass's, and drop what is left of the pass before it."""
        first, deaths, workers = early.first, self._supervisor.deaths, self._workers.values()
        for worker in workers:
            if worker.sent and min(worker.sent) < first:
                self._take_back(worker)
            worker.plan = plan if worker.plan is early.plan else None
        self._waiting = sorted(entry for entry in self._waiting if entry[0] >= first)
        self._supervisor.deaths = {seq: deaths[seq] for seq in deaths if seq >= first}
        self._ready, self._early, self._head, self._has_dropped = early.ready, None, first, False
        self._ahead = len(self._ready) + sum(len(worker.sent) for worker in workers)
        self._ready_bytes = self._counters.buffered_bytes = sum(each.nbytes for each in self._ready.values())
        self._is_plan_empty = False
        for result in self._ready.values():
            plan.arrived([result])

    def _send_start(self, plan: Plan, worker: WorkerRecord) -> None:
        """Tell a worker which pass its next requests belong to."""
        worker.plan = plan
        self._executor.send(worker.number, StartPass(plan.pass_config(worker.number)))

    def _resize(self, plan: Plan) -> float:
        """Returns how soon to call it again."""
        has_more = self.resizer.step(partial(self._send_start, plan), self._take_back)
        self._budget.update(len(self._workers), [])
        self._is_saturated = False
        return 0.0 if has_more else _JOIN_SECONDS

    def _end_pass(self, plan: Plan) -> None:
        """Give the workers enough early work for as long as the consumer was last away between passes."""
        budget, away, self._ended_at = self._budget, self._budget.away, time.monotonic()
        if (
            self._early
            and self._pause > away
            and budget.size > self._ahead
            and not self._early.plan.exhausted
        ):
            budget.away = self._pause
            budget.update(len(self._workers), [])
            self._dispatch(plan)
            budget.away = away

    def _wait(self, plan: Plan, now: float) -> bool:
        """Block until a result can be delivered. False if none will come."""
        ready, budget, supervisor = self._ready, self._budget, self._supervisor
        alarm_at = now + supervisor.patience * (2 if self._has_dropped else 1)
        while not (self._head in ready if self._limits.in_order else ready):
            self._is_woken, look_at = False, now + self._resize(plan) if self.resizer.is_busy else math.inf
            # An idle worker whose results wait behind the head is ahead, and can wait for a whole request.
            is_urgent = not (ready or all(map(_sent, self._workers.values())))
            has_room = budget.size - self._ahead >= budget.refill and not self._is_saturated
            if self._waiting or ((is_urgent or has_room) and not self._is_plan_empty):
                self._dispatch(plan)
            if self._plan is not plan:
                return False
            if plan.exhausted and self._head == (self._early.first if self._early else self._next_seq):
                self._end_pass(plan)
                return False
            if now >= supervisor.next_look:
                supervisor.look(plan, now, budget.longest)
            if now >= alarm_at:
                supervisor.waited_too_long(plan)
                alarm_at = math.inf
            before, seconds = len(ready), max(0.0, min(alarm_at, supervisor.next_look, look_at) - now)
            self._receive(plan, None if seconds == math.inf else seconds)
            now = self._received_at
            if len(ready) > before and alarm_at < math.inf:
                alarm_at = now + supervisor.patience
        return True

    def _receive(self, plan: Plan, timeout: float | None) -> None:
        """Take in what has arrived."""
        # `wake` sets its flag and then reads ours; we do the reverse, so one of us sees the other.
        self._is_asleep = True
        events = self._executor.receive(0 if self._is_woken else timeout)
        self._is_asleep, self._received_at = False, time.monotonic()
        ready, early, counters, deaths = self._ready, self._early, self._counters, self._supervisor.deaths
        for event in events:
            self._is_saturated, worker = False, self._workers[event.worker]
            if not isinstance(event, Reply):
                self._recover(event, plan)
                continue
            if event.generation != worker.generation:
                continue
            busy, squares, results = 0.0, 0.0, event.results
            for result in results:
                result.task, result.worker = worker.sent.pop(result.seq), worker.number
                (early.ready if early and result.seq >= early.first else ready)[result.seq] = result
                self._ready_bytes += result.nbytes
                busy += result.seconds
                squares += result.seconds * result.seconds
                if deaths:
                    deaths.pop(result.seq, None)
                if counters.span:
                    counters.span(f"worker {worker.number}", "load", result.started, result.seconds)
            counters.busy_seconds[worker.number] += busy
            counters.tasks += len(results)
            counters.task_seconds_squared += squares
            counters.buffered_bytes, worker.failed_starts = self._ready_bytes, 0
            self._budget.update(len(self._workers), results)
            plan.arrived([result for result in results if result.seq < early.first] if early else results)
            if event.handed_back:
                self._take_back(worker)

    def _recover(self, death: Death, plan: Plan) -> None:
        worker = self._workers[death.worker]
        if failed := self._supervisor.judge(death, plan):
            (seq, error), early = failed, self._early
            result = Result(error=error, seq=seq)
            (early.ready if early and seq >= early.first else self._ready)[seq] = result
            result.task, result.worker = worker.sent.pop(seq), worker.number
        self._counters.restarts += 1
        try:
            self._executor.start_worker(worker.number)
        except OSError as error:
            raise StokerError(f"{death.cause} No replacement could be started: {error}") from error
        self._take_back(worker)
        self._send_start(plan, worker)

    def _take_back(self, worker: WorkerRecord) -> None:
        self._ahead -= len(worker.sent)
        for entry in worker.sent.items():
            heapq.heappush(self._waiting, entry)
        worker.sent.clear()
        worker.generation += 1
        self._executor.cancel(worker.number, worker.generation)
        self._is_saturated = self._is_plan_empty = False

    def _dispatch(self, plan: Plan, most: int = 1 << 62) -> None:
        """Send as many tasks as the budget has room for, those that were taken back first."""
        budget, waiting, workers = self._budget, self._waiting, self._workers
        room = min(most, budget.size - self._ahead)
        if self._ready_bytes >= budget.max_bytes:
            room = min(room, len(workers) - self._ahead)
        if waiting and self._holds_up(waiting[0][0]):
            room = max(room, 1)
        free: list[tuple[int, int]] = []  # a heap of each worker's load and number
        if not plan.is_pinned:
            capacity = 0
            for worker in workers.values():
                if len(worker.sent) <= max(0, budget.depth - budget.request_size) and not worker.is_joining:
                    heapq.heappush(free, (len(worker.sent), worker.number))
                    capacity += budget.depth - len(worker.sent)
            self._is_saturated, room = capacity < room, min(room, capacity)

        entries: list[tuple[int, Task]] = []
        while waiting and len(entries) < room:
            entries.append(heapq.heappop(waiting))
        if len(entries) < room and not plan.exhausted:
            self._is_plan_empty = True  # first, since a `wake` during `take` has to clear it
            tasks = plan.take(room - len(entries))
            entries += enumerate(tasks, self._next_seq)
            self._next_seq += len(tasks)
            if len(entries) == room:
                self._is_plan_empty = False
            else:
                self._is_saturated = False
        if self._next_pass and plan.exhausted and len(entries) < room:
            entries += self._take_early(self._next_pass, plan, room - len(entries))
        self._ahead += len(entries)

        early = self._early
        handed: dict[tuple[int, Plan], dict[int, Task]] = {}
        for seq, task in entries:
            number = task.worker
            if number is None or number >= len(workers):  # or that one has been retired
                load, number = free[0]
                heapq.heapreplace(free, (load + 1, number))
            handed.setdefault((number, early.plan if early and seq >= early.first else plan), {})[seq] = task
        seconds_limit, deaths = math.inf if plan.is_pinned else budget.seconds_limit, self._supervisor.deaths
        for (number, owner), given in handed.items():
            worker, seqs = workers[number], list(given)
            if worker.plan is not owner:
                self._send_start(owner, worker)
            worker.sent.update(given)
            payloads = list(map(attrgetter("payload"), given.values()))
            # An even split, so that a remainder does not travel alone. While work is redone, each task does.
            size = 1 if deaths else -(-len(seqs) // max(1, len(seqs) // budget.request_size))
            for start in range(0, len(seqs), size):
                part, lost = slice(start, start + size), len(deaths.get(seqs[start], ()))
                request = Request(
                    worker.generation, seqs[part], payloads[part], lost, budget.byte_limit, seconds_limit
                )
                self._executor.send(number, request)

    def _holds_up(self, seq: int) -> bool:
        """What fills the budget may be unable to leave it before this task is done."""
        return seq == self._head if self._limits.in_order else bool(self._early and seq < self._early.first)

    def _take_early(self, next_pass: NextPass, plan: Plan, most: int) -> list[tuple[int, Task]]:
        if self._may_guess:
            self._may_guess, guessed = False, next_pass.guess(plan)
            self._early = _EarlyWork(guessed, self._next_seq) if guessed else None
        if self._early is None or self._early.plan.exhausted:
            return []
        entries = list(enumerate(self._early.plan.take(most), self._next_seq))
        self._next_seq += len(entries)
        self._is_plan_empty = len(entries) < most
        return entries
