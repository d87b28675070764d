"""What to do about workers that are dead or stuck, and what to tell the user."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field

from stoker.engine.budget import Limits
from stoker.engine.protocol import Death, Executor, Plan, Task
from stoker.engine.stacks import tidy
from stoker.engine.status import Activity, Phase
from stoker.errors import WorkerDied

logger = logging.getLogger("stoker")

LONG_WAIT_SECONDS = 60.0
START_SECONDS = 30.0  # under sample_timeout, the least that a first start may take
_START_SAMPLES = 10
_START_GROWTH = 4  # each retry gets this much longer, so that a slow start succeeds in the end
_LOOKS = 8  # in each sample_timeout
_REDO_TASKS = 10  # redone work may stand still for this many times the slowest task so far
_VERBS = {Phase.SENDING: "pickling or unpickling", Phase.IDLE: "about to load"}


class WaitTimedOut(RuntimeError):
    """`timeout` ran out. The pass can go on."""


def warn_of_long_wait(whereabouts: str, *, can_kill: bool = False) -> None:
    advice = " (a DataLoader's sample_timeout= replaces a stuck worker)" if can_kill else ""
    logger.warning("Nothing has come for %g seconds%s. %s", LONG_WAIT_SECONDS, advice, whereabouts)


@dataclass
class WorkerRecord:
    """What a scheduler and its supervisor know about one worker."""

    number: int
    sent: dict[int, Task] = field(default_factory=dict)  # its unanswered tasks, by seq
    generation: int = 0
    plan: Plan | None = None  # of its latest `StartPass`
    is_joining: bool = False  # it was added, and has not finished starting
    failed_starts: int = 0  # deaths outside any task since its last reply
    seen: Activity | None = None  # at the latest look
    still_seconds: float = 0.0  # how long that has been seen not to change
    killed: tuple[str, str] | None = None  # why we killed it, and its stack then


class Supervisor:
    """Judges the deaths of one scheduler's workers, and looks for stuck ones while the trainer waits.

    A worker's time counts only while the trainer is there to watch it. So the time for which a whole job
    was suspended is charged to no sample.
    """

    def __init__(self, executor: Executor, limits: Limits, workers: dict[int, WorkerRecord]) -> None:
        self._executor, self._limits, self._workers = executor, limits, workers
        self.deaths: dict[int, list[Activity | None]] = {}  # by the seq of each task that is being redone
        self._sample_timeout = limits.sample_timeout if executor.can_kill else None
        self._interval = (self._sample_timeout or LONG_WAIT_SECONDS) / _LOOKS
        self._looked_at = 0.0
        self._latest_report = ""
        self.next_look = 0.0 if self._sample_timeout else math.inf
        # After this long without any result, call `waited_too_long`.
        self.patience = limits.timeout or (math.inf if limits.sample_timeout else LONG_WAIT_SECONDS)

    def judge(self, death: Death, plan: Plan) -> tuple[int, WorkerDied] | None:
        """Account for a death. Returns a task's seq if it has failed for good; raises if the worker has."""
        worker, activity = self._workers[death.worker], death.activity
        cause, stack = worker.killed or (death.cause, death.stack)
        worker.killed, worker.seen, worker.still_seconds = None, None, 0.0
        seq = activity.seq if activity and activity.seq in worker.sent else None
        # A worker that overlaps its requests is at work on the next one even between two.
        if seq is None and (activity is None or (self._limits.overlaps and activity.phase >= Phase.IDLE)):
            seq = next(iter(worker.sent), None)
        report = f"{cause} It was {self._doing(plan, worker, seq, activity)}."
        if activity and activity.memory:
            report += f" Its last memory reading was {activity.memory / 2**20:.0f} MiB."
        if "SIGKILL" in cause:
            report += " The usual cause of SIGKILL is the out-of-memory killer."
        stack = f"\n{tidy(stack)}" if stack else ""
        if seq is None:
            self._judge_start(worker, death, report, stack)
        elif error := self._judge_task(worker, seq, death, plan, report, stack):
            return seq, error
        self._latest_report, self.next_look = report, 0.0
        logger.warning("%s Worker %d is being replaced, and its work redone.%s", report, worker.number, stack)
        return None

    def look(self, plan: Plan, now: float, slowest_task: float) -> None:
        """Kill the workers that are past `sample_timeout`. Without one, give up on a redo that is stuck."""
        watched, self._looked_at = min(now - self._looked_at, 1.5 * self._interval), now
        is_needed = self._sample_timeout or (self.deaths and self._limits.timeout is None)
        self.next_look = now + self._interval if is_needed else math.inf
        for worker in self._workers.values() if is_needed else ():
            activity = self._executor.activity(worker.number) if worker.sent and not worker.killed else None
            is_still = activity is not None and activity == worker.seen
            worker.seen, worker.still_seconds = activity, worker.still_seconds + watched if is_still else 0.0
            if activity is None:
                continue
            if self._sample_timeout:
                self._kill_if_stuck(worker, activity, self._sample_timeout)
            elif worker.still_seconds >= max(LONG_WAIT_SECONDS, _REDO_TASKS * slowest_task):
                self._give_up_if_redoing(plan, worker, activity)

    def waited_too_long(self, plan: Plan) -> None:
        """Raise for `timeout`, or else warn."""
        if self._limits.timeout:
            waiting_for = self._waiting_for(plan)
            raise WaitTimedOut(f"DataLoader timed out after {self._limits.timeout} seconds. {waiting_for}")
        if any(worker.sent for worker in self._workers.values()):
            warn_of_long_wait(self._waiting_for(plan), can_kill=self._executor.can_kill)

    def _judge_start(self, worker: WorkerRecord, death: Death, report: str, stack: str) -> None:
        retries, activity = self._limits.max_retries, death.activity
        was_resting = not worker.sent and (activity is None or activity.phase is Phase.IDLE)
        worker.failed_starts += 0 if was_resting and retries else 1
        if death.is_fatal:
            raise WorkerDied(f"{report} Worker {worker.number} is not replaced.{stack}")
        if worker.failed_starts > retries:
            often = f"has died {worker.failed_starts} times in a row without doing any work"
            ending = f"Worker {worker.number} {often if retries else 'is not replaced'}"
            raise WorkerDied(f"{report} {ending} (max_retries={retries}).{stack}")

    def _judge_task(
        self, worker: WorkerRecord, seq: int, death: Death, plan: Plan, report: str, stack: str
    ) -> WorkerDied | None:
        deaths, retries = self.deaths.setdefault(seq, []), self._limits.max_retries
        deaths.append(death.activity)
        if len(deaths) <= retries:
            return None
        error = WorkerDied(
            f"{report} That was try {len(deaths)} at this work (max_retries={retries}).{stack}"
        )
        task = plan.retry(worker.sent[seq], deaths, error)
        if task is not worker.sent[seq]:
            del self.deaths[seq]
        if task is None:
            return error
        worker.sent[seq] = task
        return None

    def _kill_if_stuck(self, worker: WorkerRecord, activity: Activity, sample_timeout: float) -> None:
        if activity.phase <= Phase.STARTING:
            limit = max(START_SECONDS, _START_SAMPLES * sample_timeout) * _START_GROWTH**worker.failed_starts
            why = f"{limit:g} seconds to start"
        else:
            limit, why = sample_timeout * max(1, -activity.slot), f"sample_timeout={sample_timeout:g} seconds"
        if worker.still_seconds < limit:
            return
        stack = self._executor.stack(worker.number)
        if self._executor.activity(worker.number) == activity:
            worker.killed = (f"DataLoader worker {worker.number} was killed for taking over {why}.", stack)
            self._executor.kill(worker.number)

    def _give_up_if_redoing(self, plan: Plan, worker: WorkerRecord, activity: Activity) -> None:
        """The dead worker may have held a lock, which the work that it died in needs again."""
        if activity.phase > Phase.STARTING and not self.deaths.keys().isdisjoint(worker.sent):
            raise WorkerDied(
                f"{self._latest_report} The worker that redoes its work has not moved for "
                f"{worker.still_seconds:.0f} seconds, as happens when the dead one held a multiprocessing "
                f"lock. If samples can take that long, set sample_timeout. {self._waiting_for(plan, worker)}"
            )

    def _waiting_for(self, plan: Plan, worker: WorkerRecord | None = None) -> str:
        busy = [each for each in self._workers.values() if each.sent]
        if not busy:
            return "No worker has any work."
        worker = worker or min(busy, key=lambda each: next(iter(each.sent)))
        stack = self._executor.stack(worker.number)  # first, since asking also refreshes the status
        activity = self._executor.activity(worker.number)
        seq = activity.seq if activity else next(iter(worker.sent))
        return f"Worker {worker.number} is {self._doing(plan, worker, seq, activity)}.\n{tidy(stack)}"

    def _doing(self, plan: Plan, worker: WorkerRecord, seq: int | None, activity: Activity | None) -> str:
        if seq in worker.sent:
            phase = activity.phase if activity else Phase.FETCHING
            place = plan.describe(worker.sent[seq], activity, len(self.deaths.get(seq, ())))
            return f"{_VERBS.get(phase, phase.name.lower())} {place}"
        if activity is None or activity.phase is Phase.IDLE:
            return "between tasks"
        return "starting" if activity.seq < 0 else "on work that is no longer needed"
