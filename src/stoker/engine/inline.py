"""No workers: each task runs on the caller's thread when it is asked for."""

from __future__ import annotations

import time

from stoker.engine.base_scheduler import BaseScheduler
from stoker.engine.failure import annotate
from stoker.engine.protocol import Job, Plan, Result, Task, WorkerEnv


class InlineScheduler(BaseScheduler):
    """A scheduler that reads nothing ahead. Its plans must have a task whenever they are not exhausted."""

    def __init__(self, job: Job, *, can_repeat: bool) -> None:
        """`can_repeat` says that a task in which Ctrl-C landed may simply be run again."""
        super().__init__()
        self._can_repeat = can_repeat
        self._runner = job.open(WorkerEnv())
        self._running: list[Task] = []

    def start_pass(self, plan: Plan) -> None:
        with self._lock:
            self._is_entered = True
            try:
                if not self.closed:
                    self._runner.start_pass(plan.pass_config(0))
                    self._plan, self._running = plan, []
            finally:
                self._is_entered = False
                if self.closed:
                    self._shut_down(None)

    def next(self) -> Result | None:
        with self._lock:
            plan = self._plan
            if plan is None or self.closed:
                return None
            self._is_entered, self.was_waiting = True, False
            try:
                running = self._running = self._running or plan.take(1)
                if not running:
                    return None
                started, self.was_waiting = time.monotonic(), self._can_repeat
                result = self._runner.run(running[0].payload, 0)
                self.was_waiting = False
                result.task, result.worker, result.seconds = running.pop(0), 0, time.monotonic() - started
                if result.meta is not None:  # or else it tells the plan nothing
                    plan.arrived([result])
                if result.error is not None:
                    annotate(result.error, str(result.where))
                return result
            finally:
                self._is_entered = False
                if self.closed:
                    self._shut_down(None)

    def put_back(self, tasks: list[Task]) -> None:
        """Have the tasks of the latest results run again."""
        self._running = tasks + self._running

    def _shut_down(self, timeout: float | None) -> bool:
        self._runner.close()
        return True
