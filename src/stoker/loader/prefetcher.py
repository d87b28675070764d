"""The thread that pins a loader's batches or copies them to a device, and how far ahead it runs.

    in turn              trainer: gets batch n, hands it over, waits     thread: the step
    ahead, workers       trainer: asks for the batches after n           thread: gets each, then the step
    ahead, no workers    trainer: loads those and hands them over        thread: the step

The step always runs on the thread. With no workers the sampler, the dataset and the collator always run on
the trainer's, as they do without a device, and load ahead only where that cannot show.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stoker import current_gpu
from stoker.call_context import this_thread
from stoker.engine import stacks, supervisor
from stoker.engine.base_scheduler import BaseScheduler
from stoker.engine.inline import InlineScheduler
from stoker.engine.protocol import Result
from stoker.engine.supervisor import WaitTimedOut
from stoker.interrupts import Bell
from stoker.loader.attributes import AttributeWatch
from stoker.loader.runs import EpochRun
from stoker.loader.steps import Step, has_batch
from stoker.resources import Deadline, ThreadPool
from stoker.state.serialize import Serialized

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage


@dataclass(slots=True, eq=False)
class _Job:
    """One result on its way through the thread."""

    result: Result | None  # if it is given none, the thread asks the scheduler
    is_in_turn: bool = False
    transform_state: Serialized | None = None
    error: BaseException | None = None  # that is no error of the batch
    is_copied: bool = False  # the loaded batch may be overwritten
    is_done: bool = False


class DevicePrefetcher:
    """Takes a scheduler's place for the iterator, and applies a step to each batch on a thread."""

    def __init__(
        self,
        scheduler: BaseScheduler,
        step: Step,
        run: EpochRun,
        stage: DeviceStage | None,
        thread: ThreadPool,
    ) -> None:
        self._scheduler, self._step, self._run, self._config = scheduler, step, run, run.config
        self.thread = thread
        self.jobs: deque[_Job] = deque()  # handed over, and not yet returned by `next`
        self.transform_state: Serialized | None = None  # after the latest result
        self.was_waiting = True
        # While the trainer loads ahead: the generators that such a batch must not draw from.
        self._generators = stage.trainers_generators if stage and run.config.loads_ahead_for_device else None
        self._stage = stage
        self._attributes: AttributeWatch | None = None  # as they were when the latest batch was loaded ahead
        self._bell, self._queue = Bell(), queue.SimpleQueue[_Job | None]()
        self._is_closed = self._has_failed = False
        self._running = threading.Lock()  # held until the thread has left for good
        self._running.acquire()
        thread.run(current_gpu.carried(self._serve))  # the thread may be from an earlier pass
        if run.config.workers:
            self._run_ahead(run.config.device_prefetch)

    def next(self) -> Result | None:
        jobs, started = self.jobs, time.monotonic()
        timed_out: BaseException | None = None
        if this_thread.background:  # as in a pipeline, whichever thread called `iter()`
            self._generators = None
            self._step.leave_generators_alone()
        if jobs and self._attributes and self._attributes.has_changed():
            self._take_back()
        while True:
            self.was_waiting = False
            if not jobs and (self._is_closed or not self._start_in_turn()):
                return None
            job = jobs[0]
            # After the thread has timed out, the clock that counts is the trainer's.
            left = None if timed_out is None else max(0.0, started + self._config.timeout - time.monotonic())
            if not self._wait(job, "is_done", left) and timed_out:
                self.was_waiting = True
                raise timed_out
            if self._is_closed:
                return None
            if job.error and not isinstance(job.error, WaitTimedOut):
                try:
                    raise job.error
                finally:
                    job.error = None  # its traceback holds this frame
            if job.error or job.result:
                self._run_ahead(self._config.device_prefetch + 1)
            if self._is_closed:
                return None
            jobs.popleft()
            if job.error is None:
                self.transform_state = job.transform_state
                return job.result
            timed_out = job.error

    def feed(self) -> None:
        self._scheduler.wake()

    def close(self, timeout: float | None) -> bool:
        """Drop what was read. False if the thread is still at work after the time-out."""
        self._is_closed = True
        self._queue.put(None)
        self._bell.ring()
        seconds = 0 if self.thread.is_current else -1 if timeout is None else timeout
        if has_stopped := self._running.acquire(timeout=seconds):
            self._running.release()
        return has_stopped

    def _start_in_turn(self) -> bool:
        """The thread is idle, so the trainer may use the scheduler. False at the end of the pass."""
        if generators := self._generators:
            generators.watch()
        result = self._get()
        if generators and generators.have_moved():
            self._generators = None
        if self._attributes:
            self._attributes.remember()
        if result:
            self._hand_over(_Job(result, is_in_turn=True))
        return result is not None

    def _run_ahead(self, most: int) -> None:
        while len(self.jobs) < most and not (self._step.needs_turn or self._is_closed):
            if self._config.workers:
                self._hand_over(_Job(None))
            elif result := self._load_ahead():
                self._hand_over(_Job(result))
            else:
                break

    def _load_ahead(self) -> Result | None:
        """A batch that draws from the trainer's generators is undone, and loaded again in its turn."""
        generators, scheduler = self._generators, self._scheduler
        if generators is None or not self._run.can_take_early:
            return None
        assert isinstance(scheduler, InlineScheduler)
        self._wait(self.jobs[-1], "is_copied", None)  # a collator may fill the same buffer again
        roots = {
            name: getattr(self._config, name) for name in ("shared_dataset", "collate_fn", "batch_transform")
        }
        attributes = self._attributes = self._attributes or AttributeWatch(roots)
        generators.watch()
        try:
            result = self._get()
        finally:
            has_drawn = generators.undo()
            attributes.remember()
        if result and has_drawn:
            self._generators = None
            scheduler.put_back([result.task])
            return None
        return result

    def _take_back(self) -> None:
        """The trainer has changed the dataset, so what was loaded ahead is loaded again, each in its turn."""
        assert isinstance(self._scheduler, InlineScheduler)
        assert self._stage is not None
        self.was_waiting = False
        self._wait(self.jobs[-1], "is_done", None)
        if not self._is_closed:
            self._stage.restore(self._run.received.transform)
            self._scheduler.put_back([job.result.task for job in self.jobs if job.result])
            self._generators, self._attributes, self._has_failed = None, None, False
            self.jobs.clear()

    def _get(self) -> Result | None:
        try:
            return self._scheduler.next()
        except BaseException:
            self.was_waiting = self._scheduler.was_waiting
            raise

    def _hand_over(self, job: _Job) -> None:
        self.jobs.append(job)
        self._queue.put(job)

    def _wait(self, job: _Job, flag: str, timeout: float | None) -> bool:
        """False if the time ran out."""
        deadline, patience = Deadline(timeout), Deadline(supervisor.LONG_WAIT_SECONDS)
        while not (getattr(job, flag) or self._is_closed):
            if deadline.left() == 0:
                return False
            if patience.left() == 0:
                patience = Deadline(None)
                if job.result:  # otherwise it waits for a worker, and the scheduler warns
                    stack = stacks.tidy(self.thread.stack())
                    supervisor.warn_of_long_wait(
                        f"Stoker's thread is moving or transforming a batch.\n{stack}"
                    )
            seconds = patience.left() if timeout is None else deadline.left()
            self.was_waiting = True
            self._bell.wait(seconds)
            self.was_waiting = False
        return True

    def _serve(self) -> None:
        while job := self._queue.get():
            if not (self._is_closed or self._has_failed):
                self._work(job)
            job.is_copied = job.is_done = True
            del job  # or its batch would live until the next comes
            self._bell.ring()
        self._running.release()

    def _work(self, job: _Job) -> None:
        def on_copied() -> None:
            job.is_copied = True
            if self._generators:
                self._bell.ring()

        try:
            result = job.result = job.result or self._scheduler.next()
            if result and has_batch(result):
                job.transform_state = self._step.apply(result, job.is_in_turn, on_copied)
        except WaitTimedOut as timed_out:
            job.error = timed_out.with_traceback(None)
        except BaseException as error:
            job.error, self._has_failed = None if self._is_closed else error, True
