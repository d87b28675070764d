"""What to do about workers that are dead or stuck, and what to tell the user."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence

from stoker.engine.protocol import Death, Executor, Loss, Plan, Task
from stoker.engine.stacks import tidy
from stoker.engine.window import Limits
from stoker.errors import WorkerDied
from stoker.fetch.job import Phase, Progress

logger = logging.getLogger("stoker")

LONG_WAIT_SECONDS = 60.0
START_SECONDS = 30.0  # under sample_timeout, the least that a first start may take
_START_SAMPLES = 10
_START_GROWTH = 4  # each retry gets this much longer, so that a slow start succeeds in the end
_VERBS = {Phase.SENDING: "pickling or unpickling", Phase.IDLE: "about to load"}


class WaitTimedOut(RuntimeError):
    """`timeout` ran out. The pass can go on."""


def warn_of_long_wait(whereabouts: str, *, can_kill: bool = False) -> None:
    advice = " (a DataLoader's sample_timeout= replaces a stuck worker)" if can_kill else ""
    logger.warning("Nothing has come for %g seconds%s. %s", LONG_WAIT_SECONDS, advice, whereabouts)


class Supervisor:
    def __init__(self, executor: Executor, limits: Limits, sent: Sequence[Mapping[int, Task]]) -> None:
        self._executor, self._limits = executor, limits
        self._sent = sent  # the scheduler's record of each worker's unanswered tasks, by ticket
        self.busy_since = [0.0] * executor.num_workers  # when it last went from no work to some
        self.fruitless = [0] * executor.num_workers  # deaths outside any task since its last reply
        self._killed: dict[int, tuple[str, str]] = {}  # cause and stack, by worker

    def judge(self, death: Death, plan: Plan) -> tuple[Task, WorkerDied] | None:
        """Account for a death. Returns a task that has failed for good; raises if the worker has."""
        worker, progress, sent = death.worker, death.progress, self._sent[death.worker]
        cause, stack = self._killed.pop(worker, (death.cause, death.stack))
        task = sent.get(progress.ticket) if progress else None
        # A worker that overlaps its orders is at work on the next one even between two.
        if task is None and (progress is None or (self._limits.overlaps and progress.phase >= Phase.IDLE)):
            task = next(iter(sent.values()), None)
        report = f"{cause} It was {self._doing(plan, task, progress)}."
        if progress and progress.memory:
            report += f" Its last memory reading was {progress.memory / 2**20:.0f} MiB."
        if "SIGKILL" in cause:
            report += " The usual cause of SIGKILL is the out-of-memory killer."
        stack = f"\n{tidy(stack)}" if stack else ""
        retries = self._limits.max_retries
        if task is None:
            was_resting = not sent and (progress is None or progress.phase is Phase.IDLE)
            self.fruitless[worker] += 0 if was_resting and retries else 1
            if death.hopeless or self.fruitless[worker] > retries:
                ending = (
                    f"Worker {worker} has died {self.fruitless[worker]} times in a row without doing any work"
                )
                if death.hopeless or not retries:
                    ending = f"Worker {worker} is not replaced"
                limit = "" if death.hopeless else f" (max_retries={retries})"
                raise WorkerDied(f"{report} {ending}{limit}.{stack}")
        else:
            task.deaths += (Loss(cause, progress),)
            if len(task.deaths) > retries:
                ending = f"That was try {len(task.deaths)} at this work (max_retries={retries})."
                error = WorkerDied(f"{report} {ending}{stack}")
                if not plan.give_up(task, error):
                    return task, error
        logger.warning("%s Worker %d is being replaced, and its work redone.%s", report, worker, stack)
        return None

    def kill_stuck(self, now: float) -> float:
        """Kill the workers that are past `sample_timeout`. Returns when to look again."""
        allowed, soonest = self._limits.sample_timeout, math.inf
        if allowed is None or not self._executor.can_kill:
            return soonest
        for worker, sent in enumerate(self._sent):
            if not sent or worker in self._killed:
                continue
            progress = self._executor.progress(worker)
            starting = progress is None or progress.phase <= Phase.STARTING
            limit = allowed
            if starting:
                limit = max(START_SECONDS, _START_SAMPLES * allowed) * _START_GROWTH ** self.fruitless[worker]
            due = max(progress.since if progress else 0.0, self.busy_since[worker]) + limit
            if now < due:
                soonest = min(soonest, due, now + allowed)  # it may reach a sample and stick there
                continue
            stack = self._executor.stack(worker)
            if self._executor.progress(worker) == progress:
                why = f"{limit:g} seconds to start" if starting else f"sample_timeout={allowed:g} seconds"
                self._killed[worker] = (
                    f"DataLoader worker {worker} was killed for taking over {why}.",
                    stack,
                )
                self._executor.kill(worker)
            soonest = now
        return soonest

    def timed_out(self, plan: Plan) -> WaitTimedOut:
        return WaitTimedOut(
            f"DataLoader timed out after {self._limits.timeout} seconds. {self._waiting_for(plan)}"
        )

    def warn_of_long_wait(self, plan: Plan) -> None:
        warn_of_long_wait(self._waiting_for(plan), can_kill=self._executor.can_kill)

    def _waiting_for(self, plan: Plan) -> str:
        oldest = min(
            ((next(iter(sent)), worker) for worker, sent in enumerate(self._sent) if sent), default=None
        )
        if oldest is None:
            return "No worker has any work."
        ticket, worker = oldest
        stack = self._executor.stack(worker)  # first, since asking also brings the progress up to date
        progress = self._executor.progress(worker)
        task = self._sent[worker].get(progress.ticket if progress else ticket)
        return f"Worker {worker} is {self._doing(plan, task, progress)}.\n{tidy(stack)}"

    @staticmethod
    def _doing(plan: Plan, task: Task | None, progress: Progress | None) -> str:
        if task is not None:
            phase = progress.phase if progress else Phase.FETCHING
            return f"{_VERBS.get(phase, phase.name.lower())} {plan.describe(task, progress)}"
        if progress is None or progress.phase is Phase.IDLE:
            return "between tasks"
        return "starting" if progress.ticket < 0 else "on work that is no longer needed"
