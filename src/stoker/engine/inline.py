"""No workers: each task runs on the caller's thread when it is asked for."""

from __future__ import annotations

import time

from stoker.engine.protocol import Done, Plan, Task
from stoker.fetch.failure import annotate
from stoker.fetch.job import Job, Seat


class InlineScheduler:
    """The interface of `engine.scheduler.Scheduler`, with nothing read ahead."""

    def __init__(self, job: Job) -> None:
        self._seat = Seat()
        self._runner = job.open(self._seat)
        self.closed = False
        self._plan: Plan | None = None
        self._interrupted: Task | None = None

    def begin(self, plan: Plan) -> None:
        self._runner.begin(plan.setup(0))
        self._plan, self._interrupted = plan, None

    def next(self) -> Done | None:
        """The next result, or None at the end. The plan must have a task whenever it is not exhausted."""
        plan = self._plan
        task = None if plan is None else self._interrupted or plan.take()
        if plan is None or task is None:
            return None
        started, self._interrupted = time.monotonic(), task  # Ctrl-C inside the task does not lose it
        value, error, note, where = self._runner.run(task.payload, 0)
        self._interrupted = None
        plan.arrived(task, 0, note)
        error = None if error is None else annotate(error, str(where))
        return Done(task, 0, value, error, note, time.monotonic() - started)

    def whereabouts(self) -> str:
        """For another thread that has waited long."""
        task, plan, board = self._interrupted, self._plan, self._seat.board
        board.refresh()
        return (
            f"loading {plan.describe(task, board.read())}"
            if task and plan
            else "moving or transforming a batch"
        )

    def feed(self) -> None:
        pass

    def wake(self) -> None:
        pass

    def abandon(self) -> None:
        self._plan = None

    def close(self, timeout: float | None) -> bool:
        self._plan, self.closed = None, True
        self._runner.close()
        return True
