"""The measurements from which the number of workers is chosen."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple


class Window(NamedTuple):
    """What happened in some stretch of the trainer's loop. All fields are sums."""

    seconds: float = 0.0
    waited: float = 0.0
    batches: float = 0.0  # that the trainer received
    tasks: float = 0.0  # that the workers finished
    task_seconds: float = 0.0
    task_seconds_squared: float = 0.0
    measured: float = 0.0  # the seconds of some of the tasks, and the parts of those:
    blocked: float = 0.0  # spent asleep or waiting for I/O
    queued: float = 0.0  # spent waiting for a core

    def since(self, earlier: Window) -> Window:
        return Window(*map(operator.sub, self, earlier))

    def with_tasks_of(self, other: Window) -> Window:
        """As many as its batches, at the other's costs."""
        scale = self.batches / other.tasks
        seconds, squared = scale * other.task_seconds, scale * other.task_seconds_squared
        return self._replace(tasks=self.batches, task_seconds=seconds, task_seconds_squared=squared)

    def sustained_by(self, workers: int) -> Window:
        """As it would be if no more and no less were loaded ahead at its end than at its start."""
        own = self.seconds - self.waited
        if self.tasks > self.batches:
            loading = self.seconds * self.batches / self.tasks
        else:
            loading = max(self.seconds, self.batches * self.task_seconds / self.tasks / workers)
        return self._replace(seconds=max(own, loading), waited=max(0.0, loading - own))

    @property
    def long_task(self) -> float:
        """The seconds of the task that a busy worker is on, on average. Rare slow ones weigh heavily."""
        return self.task_seconds_squared / self.task_seconds if self.task_seconds else 0.0

    @property
    def rate(self) -> float:
        return self.batches / self.seconds

    @property
    def cost(self) -> float:
        """A worker's seconds for a batch, if it had a core whenever it wanted one."""
        running = 1 - self.queued / self.measured if self.measured else 1.0
        return max(self.task_seconds / self.tasks * max(running, 0.1), 1e-7)

    @property
    def variation(self) -> float:
        """The standard deviation of a task's seconds, as a share of their mean."""
        return math.sqrt(
            max(self.task_seconds_squared * self.tasks / max(self.task_seconds**2, 1e-18) - 1, 0)
        )

    @property
    def step(self) -> float:
        """The trainer's own seconds for a batch."""
        return (self.seconds - self.waited) / self.batches

    @property
    def cores_a_worker(self) -> float | None:
        """That a busy worker uses, if that was measured."""
        wanted = self.measured - self.queued
        return max(1 - self.blocked / wanted, 1e-3) if wanted > 0 else None


def total(windows: Iterable[Window]) -> Window:
    return Window(*map(sum, zip(*windows, strict=True)))
