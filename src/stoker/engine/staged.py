"""Schedulers for a plan whose tasks are made from the results of earlier ones.

    plan.take() -> workers -> plan.absorb() -> plan.advance() -> more tasks, or plan.pop() -> next()

Results reach the plan as they arrive. It decides what the consumer gets, and bounds what it holds.
"""

from __future__ import annotations

import time
from typing import Protocol, cast

from stoker.engine.encoding import decode_result
from stoker.engine.failure import annotate
from stoker.engine.inline import InlineScheduler
from stoker.engine.protocol import Plan, Result, Task
from stoker.engine.scheduler import RECEIVE_SECONDS, Scheduler
from stoker.engine.supervisor import WaitTimedOut


class StagedPlan(Plan, Protocol):
    """A `Plan` that keeps its tasks' results. It is `exhausted` once `pop` has given its last."""

    @property
    def held_bytes(self) -> int: ...

    def is_final(self, task: Task) -> bool:
        """Its result goes to the consumer, and so stays encoded until then."""

    def absorb(self, result: Result) -> float:
        """Returns the work that it stands for, in results for the consumer."""

    def advance(self) -> None:
        """Make the tasks and results that have become possible."""

    def pop(self) -> Result | None:
        """The consumer's next result, if it is there. Otherwise some task is owed or under way."""


class StagedScheduler(Scheduler):
    """A `Scheduler` for a `StagedPlan`. Its limits must not be `in_order`."""

    def next(self) -> Result | None:
        with self._lock:
            plan, budget = cast(StagedPlan, self._plan), self._budget
            if self._plan is None or self.closed or plan.exhausted:
                return None
            self._is_entered, self._is_intact, self.was_waiting = True, False, False
            try:
                now = time.monotonic()
                if self._left_at:
                    budget.away = max(now - self._left_at, budget.away * 0.8)
                if self.resizer.is_busy:
                    self._resize(plan)
                if now - self._received_at > RECEIVE_SECONDS:
                    self._receive(plan, 0)
                while (result := self._step(plan)) is None and self._wait(plan, time.monotonic()):
                    pass
                if result and result.seq >= 0 and self._executor.encodes:
                    decode_result(result)
                self._left_at, self._is_intact = time.monotonic(), True
                return result
            except BaseException as error:
                is_waiting = self._executor.is_waiting or isinstance(error, WaitTimedOut)
                self.was_waiting = self._is_intact = is_waiting
                self._executor.is_waiting = self._is_asleep = False
                raise
            finally:
                self._is_entered = False
                if self.closed or not self._is_intact:
                    self._leave()

    def _step(self, plan: StagedPlan) -> Result | None:
        ready, counters = self._ready, self._counters
        for result in ready.values():
            if self._executor.encodes and not plan.is_final(result.task):
                decode_result(result, borrows=True)
            counters.tasks += plan.absorb(result) - 1  # it was counted as one when it arrived
        self._head, self._ahead, self._ready_bytes = self._head + len(ready), self._ahead - len(ready), 0
        ready.clear()
        plan.advance()
        if not self._is_saturated:
            self._dispatch(plan)
        counters.buffered_bytes = plan.held_bytes
        return plan.pop()


class StagedInlineScheduler(InlineScheduler):
    """With no workers: it runs the tasks that the next result needs."""

    def next(self) -> Result | None:
        with self._lock:
            plan = cast(StagedPlan, self._plan)
            self._is_entered, self.was_waiting = True, False
            try:
                while self._plan is not None and not (self.closed or plan.exhausted):
                    plan.advance()
                    if result := plan.pop():
                        return result
                    (task,), started = plan.take(1), time.monotonic()
                    result = self._runner.run(task.payload, 0)
                    result.task, result.worker, result.seconds = task, 0, time.monotonic() - started
                    if result.error is not None:
                        annotate(result.error, str(result.where))
                    plan.absorb(result)
                return None
            finally:
                self._is_entered = False
                if self.closed:
                    self._shut_down(None)
