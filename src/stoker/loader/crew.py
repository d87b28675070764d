"""The workers and the thread behind one iterator."""

from __future__ import annotations

from stoker.engine.background import Deadline, KeptThread
from stoker.engine.inline import InlineScheduler
from stoker.engine.scheduler import Scheduler
from stoker.fetch.loading import LoaderJob
from stoker.loader.config import Config
from stoker.loader.history import Record
from stoker.loader.plans import IndexPlan, StreamPlan
from stoker.loader.session import Session
from stoker.loader.supply import BackgroundSupply, Supply, device_step, pin_step


class Crew:
    """It does not refer to its iterator, so that dropping the iterator can stop it."""

    def __init__(self, session: Session, config: Config, *, pins: bool) -> None:
        self._session, self._config, self._pins = session, config, pins
        self.stage = session.equipment.stage(config)
        self.scheduler: Scheduler | InlineScheduler | None = None
        self.supply: Supply | None = None
        self._pass: tuple[Record, IndexPlan | StreamPlan] | None = None
        self._thread: KeptThread | None = None

    def begin(self, record: Record, plan: IndexPlan | StreamPlan) -> None:
        config, session = self._config, self._session
        if config.workers:
            plan.received(record.ledger.mark)
        started = None
        if self.scheduler is None or self.scheduler.closed:
            recipe = config.recipe(session.history.epochs.for_workers(config.dataset))
            if config.workers:
                executor = session.equipment.backend(config).start(LoaderJob(recipe), config.workers)
                self.scheduler = Scheduler(executor, config.limits(), session.workers)
            else:
                self.scheduler = InlineScheduler(LoaderJob(recipe))
            started = recipe.thread_started if recipe.worker_init_fn else None
        self._pass = (record, plan)
        self.scheduler.begin(plan)
        for _ in range(config.workers if started else 0):
            assert started is not None
            started.acquire(timeout=config.timeout or None)
        if config.workers:
            self.start_supply()

    def start_supply(self) -> Supply:
        """Without workers this waits for the first `next()`, which is when torch reads its sampler."""
        assert self._pass is not None
        assert self.scheduler is not None
        (record, plan), config = self._pass, self._config
        plan.received(record.ledger.mark)
        step = pin_step() if self._pins and not self.stage else None
        if self.stage:
            root = record.opening.base_seed if config.seed is None else config.seed
            step = device_step(self.stage, root or 0, record.opening.epoch)
        self.supply = Supply(self.scheduler, plan, step)
        if self.stage or (step and config.workers):
            idle = self._session.equipment.threads
            self._thread = idle.pop() if idle else KeptThread("device")
            self.supply = BackgroundSupply(self.supply, config, self._thread)
        return self.supply

    def settle(self) -> None:
        """Before the next pass on the same workers, whose datasets keep a trace of what they read."""
        if self._pass and isinstance(self.scheduler, Scheduler) and self._config.is_paced:
            record, plan = self._pass
            plan.settle()
            self.scheduler.wake()
            if self.supply:
                self.supply.stop(None)
            while self.scheduler.next():
                pass
            record.settled_lanes = tuple(plan.lanes)
        self.end_pass(None)

    def end_pass(self, timeout: float | None) -> None:
        """Stop reading, and keep the workers."""
        ended, self._pass = self._pass, None
        supply, self.supply = self.supply, None
        thread, self._thread = self._thread, None
        if self.scheduler:
            self.scheduler.abandon()
        has_stopped = supply.stop(timeout) if supply else True
        equipment = self._session.equipment
        if thread and not has_stopped:
            thread.close(0)
            equipment.still_stopping(thread)
        elif thread:
            equipment.threads.append(thread)
            if self.stage and ended and not ended[0].ledger.finished:
                self.stage.restore(ended[0].ledger.mark.transform)  # it had run ahead

    def close(self, timeout: float | None) -> None:
        deadline = Deadline(timeout)
        self.end_pass(deadline.left())
        scheduler, self.scheduler = self.scheduler, None
        if scheduler and not scheduler.close(deadline.left()):
            self._session.equipment.still_stopping(scheduler)
