"""Adding workers to a running scheduler, and retiring them."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from stoker.engine.protocol import Executor, Resizable
from stoker.engine.status import Phase
from stoker.engine.supervisor import WorkerRecord
from stoker.errors import StokerError


class Resizer:
    """Brings the number of a scheduler's workers to `wanted`. The highest-numbered are retired first.

    A new worker gets no task until it has started, since the trainer would wait for that task.
    """

    def __init__(self, executor: Executor, workers: dict[int, WorkerRecord]) -> None:
        self._executor, self._workers = executor, workers
        self.wanted = len(workers)
        self.is_busy = False
        self.was_refused = False  # the system would not start the latest

    @property
    def started(self) -> int:
        """The workers below the first that is still starting."""
        workers = list(self._workers.values())
        return next((worker.number for worker in workers if worker.is_joining), len(workers))

    def ask(self, count: int) -> None:
        """From any thread."""
        self.wanted, self.is_busy, self.was_refused = count, True, False

    def step(
        self, send_start: Callable[[WorkerRecord], None], take_back: Callable[[WorkerRecord], None]
    ) -> bool:
        """Start at most one worker, so that the trainer is not held up. True if more are to be started."""
        executor, workers, wanted = self._executor, self._workers, self.wanted
        while len(workers) > wanted:
            take_back(workers[len(workers) - 1])
            cast(Resizable, executor).retire(workers.popitem()[0])
        if (number := len(workers)) < wanted:
            try:
                executor.start_worker(number)
            except (OSError, StokerError):
                self.wanted, self.was_refused = number, True
            else:
                send_start(workers.setdefault(number, WorkerRecord(number, is_joining=True)))
        for worker in workers.values():
            if worker.is_joining and (activity := executor.activity(worker.number)):
                worker.is_joining = activity.phase < Phase.IDLE
        self.is_busy = any(worker.is_joining for worker in workers.values())
        if len(workers) != self.wanted:  # last, since `ask` may have been called meanwhile
            self.is_busy = True
        return len(workers) < self.wanted
