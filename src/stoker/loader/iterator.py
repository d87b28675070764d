"""The loader's iterator: the outermost `__next__`, which alone commits to the ledger."""

from __future__ import annotations

import logging
import time
import warnings
from multiprocessing.util import Finalize
from typing import Any, NoReturn

import torch

from stoker import torch_private
from stoker.engine.scheduler import DROP_SECONDS
from stoker.errors import StokerError
from stoker.fetch.bad_samples import refusal
from stoker.fetch.batch import name_indices
from stoker.fetch.failure import text_of
from stoker.loader import opening
from stoker.loader.config import Config
from stoker.loader.crew import Crew
from stoker.loader.history import Record
from stoker.loader.opening import Prepared
from stoker.loader.plans import Delivery, IndexPlan, StreamPlan
from stoker.loader.session import Session
from stoker.loader.supply import can_pin

logger = logging.getLogger("stoker")


class LoaderIterator:
    def __init__(self, session: Session, config: Config, index_source: Any) -> None:
        self._session, self.config, self._index_source = session, config, index_source
        session.start(config)
        session.iterators.add(self)
        self._crew = Crew(session, config, pins=can_pin(config))
        Finalize(self, self._crew.close, (DROP_SECONDS,), exitpriority=12)
        self._prepared: Prepared | None = None  # until the first next()
        self._pass: tuple[Record, IndexPlan | StreamPlan] | None = None
        self._refusal: str | None = None
        self._yielded = 0

    def restart(self) -> None:
        """What `iter(loader)` does."""
        history, config = self._session.history, self.config
        self._pass = self._prepared = self._refusal = history.drawn = None
        self._session.start(config)
        self._crew.settle()
        is_late = opening.opens_late(config, history)
        prepared = opening.prepare(config, history, is_late=is_late)
        self._yielded = 0
        if is_late:
            history.drawn = None if history.pending else prepared.seeds
        else:
            self._open(prepared)
            if not opening.can_reopen(config):
                self._claim()
                return
        self._prepared = prepared

    def stop(self, timeout: float | None, reason: str | None = None) -> None:
        """End the pass and stop the workers. With a reason, `next()` raises it once."""
        if self._pass or self._prepared:
            self._refusal = reason
        self._pass = self._prepared = None
        self._crew.close(timeout)

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._index_source)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled: save loader.state_dict() instead")

    def __next__(self) -> Any:
        started = self._session.consumer.waiting_since = time.monotonic()
        try:
            if torch_private.is_profiling():
                with torch.profiler.record_function("enumerate(DataLoader)#LoaderIterator.__next__"):
                    return self._next()
            return self._next()
        finally:
            self._session.waited(started)

    def _next(self) -> Any:
        if self._prepared:
            self._first_next(self._prepared)
        while True:
            if self._pass is None:
                reason, self._refusal = self._refusal, None
                raise StokerError(reason) if reason else StopIteration
            record, plan = self._pass
            delivery = self._get(record, plan)
            if delivery.position is not None:
                self._commit(delivery, record, plan)
            if delivery.error is not None:
                try:
                    raise delivery.error
                finally:
                    del delivery  # or the error's traceback would hold the error, and the workers with it
            if delivery.is_batch:
                return self._hand_over(delivery)

    def _first_next(self, prepared: Prepared) -> None:
        self._prepared = None
        history, config = self._session.history, self.config
        if self._pass:
            record = self._pass[0]
            is_counted = config.source.epoch is None
            if record.seen_epoch != history.epoch_as_set(config) or (
                is_counted and record.opening.epoch != history.epochs.counted
            ):
                self._end(keep_workers=config.persistent)
        if self._pass is None:
            self._open(Prepared(prepared.seeds))
        self._claim()

    def _open(self, prepared: Prepared) -> None:
        history, config, stage = self._session.history, self.config, self._crew.stage
        record, plan = opening.open_pass(config, history, prepared)
        if stage and history.pending:
            stage.restore(record.ledger.mark.transform)
        if stage:
            record.ledger.start_transform(stage.snapshot())
        try:
            self._crew.begin(record, plan)
        except BaseException:
            self._crew.close(0)
            raise
        record.seen_epoch = history.epoch_as_set(config)
        history.record, history.pending, history.drawn = record, None, None
        self._pass = (record, plan)

    def _claim(self) -> None:
        assert self._pass is not None
        history = self._session.history
        history.record, history.drawn = self._pass[0], None
        history.epochs.claim(self._pass[0].opening.epoch, self.config.source)
        self._session.consumer.pass_started()

    def _get(self, record: Record, plan: IndexPlan | StreamPlan) -> Delivery:
        crew = self._crew
        scheduler = crew.scheduler
        try:
            return (crew.supply or crew.start_supply()).get()
        except StopIteration:
            was_stopped = self._pass is None
        except Exception:
            self._end(keep_workers=False)
            raise
        if was_stopped:
            return Delivery(None, None, is_batch=False)
        if scheduler is None or scheduler.closed or not plan.exhausted:
            self._end(keep_workers=False)
            raise StokerError(
                "This pass was interrupted half-way through a step. "
                "Use loader.load_state_dict(loader.state_dict()) and a new iterator to go on."
            )
        self._session.history.follow(record)
        record.ledger.finished = True
        self._end(keep_workers=self.config.persistent)
        raise StopIteration

    def _end(self, *, keep_workers: bool) -> None:
        self._pass = None
        if keep_workers:
            self._crew.end_pass(None)
        else:
            self._crew.close(DROP_SECONDS)

    def _commit(self, delivery: Delivery, record: Record, plan: IndexPlan | StreamPlan) -> None:
        position, session, config = delivery.position, self._session, self.config
        assert position is not None
        record.ledger.commit(position, is_batch=delivery.is_batch)
        session.history.follow(record)
        plan.received(record.ledger.mark)
        if plan.waits_for_trainer and self._crew.supply:
            self._crew.supply.more_is_allowed()
        if config.source.epoch_holders or session.history.epochs.asked is not None:
            record.seen_epoch = session.history.epoch_as_set(config)
        session.received(delivery)
        if position.errors and delivery.error is None:
            self._report_bad_samples(record, len(position.errors))

    def _report_bad_samples(self, record: Record, new: int) -> None:
        errors, config = record.ledger.mark.errors, self.config
        verb = "Skipped" if config.on_error == "skip" else "Replaced"
        for bad in errors[-new:]:
            logger.warning(
                "%s %s: %s: %s", verb, name_indices([bad.index]), type(bad.error).__name__, text_of(bad.error)
            )
        if config.max_errors is not None and len(errors) > config.max_errors:
            last = errors[-1]
            reason = (
                f"{name_indices([last.index])} makes {len(errors)} bad samples in this epoch, more than "
                f"max_errors={config.max_errors}; loader.errors lists them"
            )
            raise refusal(last.error, reason) from last.error

    def _hand_over(self, delivery: Delivery) -> Any:
        self._yielded += 1
        reported = self.config.reported_length
        if reported is not None and self._yielded > reported:
            advice = " Each worker may be reading all of it: shard it with get_worker_info()."
            warnings.warn(
                f"Length of IterableDataset {self.config.dataset} was reported to be {reported}"
                f"(when accessing len(dataloader)), but {self._yielded} samples have been fetched."
                + (advice if self.config.workers else ""),
                stacklevel=4,
            )
        stage = self._crew.stage
        return stage.receive(delivery.value) if stage else delivery.value
