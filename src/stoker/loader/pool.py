"""The running half of an iterator: its workers, and the thread that feeds a device."""

from __future__ import annotations

import threading
from contextlib import ExitStack, closing

from stoker.engine.base_scheduler import BaseScheduler
from stoker.engine.inline import InlineScheduler
from stoker.engine.protocol import WorkerEnv
from stoker.engine.scheduler import Scheduler
from stoker.engine.staged import StagedInlineScheduler, StagedScheduler
from stoker.loader.autoscaler import Autoscaler
from stoker.loader.config import Config, LoaderJob
from stoker.loader.next_epoch import NextEpoch
from stoker.loader.prefetcher import DevicePrefetcher
from stoker.loader.runs import EpochRun, MapStyleRun
from stoker.loader.shared import LoaderState
from stoker.loader.steps import DeviceStep, PinStep, can_pin
from stoker.resources import Deadline, Resources
from stoker.state.inner import COUNT, MODULE, ORDER, RNG, STATE, only
from stoker.state.user_states import shown_epoch


class WorkerPool:
    """The scheduler, its workers and the device's thread of one iterator. It runs one `EpochRun` at a time.

    It does not refer to its iterator, so that dropping the iterator can stop it.
    """

    def __init__(self, shared: LoaderState, config: Config) -> None:
        self._shared, self._config = shared, config
        self._resources = Resources(shared.resources)
        self._pins: bool | None = None  # until the workers have started
        self.stage = shared.stage(config)
        self._draw_history = shared.draw_history
        self.scheduler: BaseScheduler | None = None
        self.prefetcher: DevicePrefetcher | None = None
        self.inline_step: PinStep | None = None  # with no workers, pinning is done on the trainer's thread
        self._run: EpochRun | None = None
        self._left: EpochRun | None = None  # the pass before, if its workers have yet to rewind
        self.autoscaler: Autoscaler | None = None
        self._next_epoch = NextEpoch(config) if config.prefetches_next_epoch and not config.stream else None
        self._is_put_off = False  # the workers are told of the pass only at its first `next()`

    def start(self, run: EpochRun) -> None:
        """Have the workers go on from the run's position. The first call starts them."""
        if self._config.workers:
            run.prime()
        # A `set_epoch` may yet come before the first `next()`, and make the early work right or wrong.
        self._is_put_off = isinstance(self.scheduler, Scheduler) and self.scheduler.has_early_work
        if self._is_put_off:
            self._run = run
        else:
            self._start(run)

    def first_next(self, run: EpochRun) -> None:
        """What had to wait until the pass is asked for a batch."""
        if self._next_epoch:
            self._next_epoch.note(run.start.epochs)
        if self._is_put_off:
            self._is_put_off = False
            self._start(run)
        elif not self._config.workers:
            self.start_reading(run)

    def resize(self, autoscaler: Autoscaler, run: EpochRun) -> None:
        """Under "auto", after a batch: give the scheduler the autoscaler's count, if that has changed."""
        scheduler = self.scheduler
        if isinstance(scheduler, Scheduler) and autoscaler.after_batch(scheduler):
            run.follow_count(autoscaler.count)
            scheduler.resize(autoscaler.count)

    def _start(self, run: EpochRun) -> None:
        config, scheduler, shared, started = self._config, self.scheduler, self._shared, None
        if config.is_auto:
            self.autoscaler = shared.autoscaler(config)
            is_new = (scheduler is None or scheduler.closed) and config.executor == "process"
            self.autoscaler.before_pass(config.most_tasks(), starts_processes=is_new)
            run.follow_count(self.autoscaler.count)
        with ExitStack() as copying:
            if scheduler is None or scheduler.closed:
                inner, epoch = (
                    shared.position.inner(config),
                    shared.position.epochs.for_workers(config.dataset),
                )
                if run.start.copied:  # the sampler, or before a resume the trainer, may have moved them since
                    copying.enter_context(
                        inner.set_to(only(run.start.copied, STATE, MODULE, COUNT, ORDER, RNG))
                    )
                job = config.job(epoch, inner, shared.stats.hints(), inline=not config.workers)
                scheduler = self.scheduler = self._resources.add(self._new_scheduler(job))
                started = job.thread_started if config.worker_init_fn else None
            left, self._left, self._run = self._left, None, run
            if left:
                run.rewind_to = left.rewind_targets()
            scheduler.start_pass(run)
        if self._pins is None:  # only now, since a worker that is forked after this cannot use CUDA
            self._pins = can_pin(config)
        if started and not scheduler.closed:
            for _ in range(config.workers):
                started.acquire(timeout=config.timeout or None)
        if config.workers:
            self.start_reading(run)

    def _new_scheduler(self, job: LoaderJob) -> BaseScheduler:
        config, shared = self._config, self._shared
        if not config.workers:
            return (StagedInlineScheduler if config.stream else InlineScheduler)(
                job, can_repeat=not config.leaves_trace
            )
        count = self.autoscaler.count if self.autoscaler else config.workers
        executor = shared.backend(config).start(job, count, config.multiprocessing_context)
        kind = StagedScheduler if config.stream else Scheduler
        return kind(executor, job, config.limits(), shared.stats.workers, self._next_epoch)

    def start_reading(self, run: EpochRun) -> None:
        """Without workers this waits for the first `next()`, which is when torch reads its sampler."""
        run.prime()
        stage, scheduler, pins = self.stage, self.scheduler, bool(self._pins)
        if pins and not (stage or self._config.workers):
            self.inline_step = PinStep()
        elif (stage or pins) and scheduler and self.prefetcher is None:
            step = DeviceStep(stage, self._draw_history, run, pins=pins) if stage else PinStep()
            prefetcher = DevicePrefetcher(scheduler, step, run, stage, self._shared.thread())
            self.prefetcher = self._resources.add(prefetcher)

    def recut(self, run: MapStyleRun) -> None:
        """The trainer has changed the batch size in the middle of the pass."""
        is_ahead = bool(self.prefetcher and self.prefetcher.jobs)
        if is_ahead:
            self.pause(None)
        if run.recut(must_restart=is_ahead):
            self.start(run)
            if not self._config.workers:
                self.start_reading(run)
        elif self.scheduler:
            self.scheduler.wake()

    def pause(self, timeout: float | None) -> bool:
        """Stop reading ahead of the trainer on a thread, and undo what the device transform did there."""
        run, prefetcher, self.prefetcher = self._run, self.prefetcher, None
        if scheduler := self.scheduler:
            scheduler.abandon()
        if prefetcher is None:
            return True
        if not self._resources.release(prefetcher, timeout):
            return False
        self._shared.idle_threads.append(self._shared.resources.add(prefetcher.thread))
        if self.stage and run and run is self._shared.position.run and not run.is_finished:
            self.stage.restore(run.received.transform)
        return True

    def end_pass(self) -> None:
        """Leave the workers, and the datasets in them, ready for another pass."""
        run, config, scheduler = self._run, self._config, self.scheduler
        is_cut = run is not None and scheduler is not None and not run.is_finished
        if is_cut and config.rewinds_here:
            self.close(None)
            return
        if run and scheduler and is_cut and config.drains and not config.rewinds:
            run.drain()
            scheduler.wake()
            if self.prefetcher:
                self.prefetcher.close(None)
            while scheduler.next():
                pass
            run.drained = tuple(run.workers)
        self.pause(None)
        if run:
            run.leave()
        self._run, self._left = None, run if is_cut and config.rewinds else self._left

    def close(self, timeout: float | None, *, rewind: bool = True) -> bool:
        deadline, run, config = Deadline(timeout), self._run, self._config
        has_stopped = self.pause(deadline.left())
        self._run = self._left = self.scheduler = None
        has_stopped &= self._resources.close(deadline.left())
        if run and has_stopped:
            run.leave()
        is_cut = run is not None and not run.is_finished and threading.main_thread().is_alive()  # not at exit
        if run and is_cut and rewind and config.rewinds_here and run is self._shared.position.run:
            if has_stopped:
                self.rewind(run)
            else:  # a read is still under way, so it has to wait until the loader is next used
                self._run, self._shared.owes_rewind = run, self
        return has_stopped

    def rewind(self, run: EpochRun) -> None:
        """Put the trainer's own dataset, which a thread has read ahead, back to where the trainer was."""
        config, position, state = self._config, self._shared.position, run.rewind_targets()[0]
        if state is None:
            return
        if config.is_iterable and not state.batches:
            position.load_dataset(state.snapshot.state, config)
            return
        epoch = shown_epoch(config.shared_dataset)
        rewound = run.epoch_config._replace(state=state.before_last_batch(), is_resumed=True, is_rewind=True)
        job = config.job(None, position.inner(config), self._shared.stats.hints(), inline=True)
        with closing(job.open(WorkerEnv())) as runner:
            runner.start_pass(rewound)
        if epoch != run.start.epochs.of_dataset and epoch is not None:
            config.shared_dataset.set_epoch(epoch)  # the trainer had called it, perhaps to reset the position
