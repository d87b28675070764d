"""Loading batches of a map-style dataset: sample by sample, or several at once on threads."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from operator import length_hint
from typing import Any

from stoker.call_context import Context, this_thread
from stoker.checks import raise_or_warn
from stoker.collate.columns import writer_for
from stoker.collate.gather import can_gather, gather
from stoker.engine.protocol import Result, WorkerEnv
from stoker.engine.status import Phase
from stoker.errors import StateMismatch, WorkerDied
from stoker.fetch.attempts import Attempts, Outcome
from stoker.fetch.batch import (
    SKIPPED,
    Batch,
    as_list,
    fetch_whole,
    fetches_whole_batches,
    is_for_trainer,
)
from stoker.fetch.draw_check import DrawCheck
from stoker.fetch.messages import BatchMeta, IndexPayload, WorkerConfig, needs_fixed_workers
from stoker.fetch.runner import LoaderRunner
from stoker.resources import ThreadPool
from stoker.state.cursors import unsaved_cursor
from stoker.state.progress import Snapshot, WorkerState
from stoker.state.serialize import deserialize, is_stateful, serialize
from stoker.state.user_states import state_if_opened, takes_epoch

_CLOSE_SECONDS = 1.0


class MapStyleRunner(LoaderRunner):
    """Turns a batch of indices into a batch: by one gather, by `__getitems__`, or sample by sample."""

    def __init__(self, config: WorkerConfig, env: WorkerEnv) -> None:
        super().__init__(config, env)
        self._threads = ThreadPool("fetch", config.concurrency) if config.concurrency > 1 else None
        self._early: dict[int, list[Fetch]] = {}  # the fetches of batches that are expected, by number
        # Where the worker is a thread itself, the trainer makes the check.
        self._has_checked_draws = config.seed is None or self._threads is None or bool(config.thread_started)
        self._draw_check: DrawCheck | None = None  # of this runner's own threads

    def go_to(self, state: WorkerState, *, load: bool) -> None:
        self._refuse_lost_cursor()
        self._is_stateful = is_stateful(self.dataset)
        self._hides_epoch = self.dataset is not self.config.dataset and takes_epoch(self.dataset)
        self._whole_batches = self.config.is_batched and fetches_whole_batches(self.dataset)
        self._can_gather = self.has_stock_collate and can_gather(self.dataset)
        self._cancel_early()
        if load and (saved := state.snapshot.state) is not None:
            self.dataset.load_state_dict(deserialize(saved)["dataset"])
            if state.latest is None:
                self.pass_on_epoch()  # the state is from the end of the epoch before
        inner, epoch = self.inner, self.epoch
        if self.env.own_process and state.latest:
            inner.restore(state.latest.inner)
        elif epoch.is_rewind and not self.env.own_process:
            inner.restore(inner.without_trainers_states(self.opening_inner | state.snapshot.inner))
        inner.restore_waiting()
        self.randomness.restore(state.snapshot.generators)
        self._inner = state.snapshot.inner  # as the trainer knows them
        self._state = state_if_opened(self.dataset) if self._is_stateful else None  # before the next batch
        self._has_inner = inner.is_needed
        # By the saved run. A worker saves only the generators that it has drawn from.
        self._has_been_used = self.env.own_process or state.latest is not None or epoch.epoch > 0

    def _refuse_lost_cursor(self) -> None:
        epoch = self.epoch
        is_new_copy = (epoch.follows_batches or epoch.is_replacement) and not epoch.is_rewind
        is_unchecked = self.config.is_auto and self.dataset is not self.config.dataset  # it was built here
        if not ((is_new_copy or is_unchecked) and (path := unsaved_cursor(self.dataset))):
            return
        if self.config.is_auto:
            raise needs_fixed_workers(f"it takes its samples from {path}")
        cause = (
            f"The dataset ignores its index and takes its samples from {path}, so they would start again. "
            "Give it state_dict and load_state_dict, or make it an IterableDataset."
        )
        if epoch.is_replacement:
            raise WorkerDied(f"A worker died, and cannot be replaced. {cause}")
        advice = "If you have restored that yourself, load the state with strict=False."
        raise_or_warn(StateMismatch(f"The epoch cannot be resumed. {cause} {advice}"), epoch.strict)

    def expect(self, payloads: Sequence[IndexPayload]) -> None:
        if self._threads is None or self._is_stateful or self._whole_batches or self._can_gather:
            return
        if self._has_inner or not self._has_checked_draws:
            return
        started, self._early = self._early, {}
        for number, indices, _, fatal in payloads:
            if not fatal:
                self._early[number] = started.pop(number, []) or self._submit(number, indices)
        for fetches in started.values():
            _cancel(fetches)

    def close(self) -> None:
        if self._threads:
            self._cancel_early()
            self._threads.close(_CLOSE_SECONDS)

    def _cancel_early(self) -> None:
        while self._early:
            _cancel(self._early.popitem()[1])

    def run(self, payload: IndexPayload, deaths: int) -> Result:
        batch = Batch(self, payload, deaths, self._whole_batches)
        if self._has_inner:
            batch, value, error = self._attempts().load(batch, self._state)
        else:
            batch, value, error = self._attempt(batch)
            if self.inner.contents.is_outdated():
                is_late, self._has_inner = self.inner.follow_changes(), self.inner.is_needed
                self.inner.note_loading({})
                if is_late:
                    batch, value, error = self._attempts().again(batch, self._state, {}, {})
        is_changed, state = self.env.own_process and bool(self.randomness.moved()), None
        if self._is_stateful:
            is_changed, state = True, serialize({"dataset": self.dataset.state_dict()})
            self._state = state
        if self._has_inner:
            before, self._inner = self._inner, self.capture_inner()
            is_changed |= before != self._inner
        if self.config.is_auto and (state or self._inner):
            holder = "the dataset" if state else next(iter(self._inner)).partition(" ")[2]
            return Result(error=needs_fixed_workers(f"loading changes the state of {holder}"))
        slow, readings = self.probe.finish_batch(self.fetch_seconds, len(batch.indices))
        meta = None
        if is_changed or slow or readings or batch.bad or self._hides_epoch:
            snapshot = Snapshot(self.randomness.capture(), state, inner=self._inner) if is_changed else None
            is_unsaved = self._is_stateful and not self.config.is_stateful
            meta = BatchMeta(
                0,
                value is SKIPPED,
                snapshot,
                slow,
                readings,
                "",
                None,
                batch.bad,
                is_unsaved,
                self._hides_epoch,
            )
        timings = (batch.count, self.fetch_seconds, self.collate_seconds, self.transform_seconds)
        result = Result(None if value is SKIPPED else value, error, meta, timings)
        # Outside a worker, an error that is no sample's stays exactly as torch would raise it.
        result.where = batch if batch.culprit is not None or self.env.own_process else ""
        return result

    def _attempts(self) -> Attempts:
        """Made anew each time, since one that was kept would hold the runner in a cycle."""
        return Attempts(self, self._attempt, has_been_used=self._has_been_used)

    def _attempt(self, batch: Batch) -> Outcome:
        self.fetch_seconds = self.collate_seconds = self.transform_seconds = 0.0
        try:
            value = self._gather(batch) if self._can_gather else None
            if value is None:
                value = self.call(batch.context, self._load, batch)
            if self.epoch.draw_check:
                self.epoch.draw_check.finish()
            return batch, value, None
        except BaseException as error:
            # sys.exit() ends a worker process. On the trainer's thread, this may be no error of the batch.
            if isinstance(error, SystemExit) if self.env.own_process else is_for_trainer(error):
                raise
            self.collator.discard()
            return batch, None, error

    def _gather(self, batch: Batch) -> Any:
        started = time.monotonic()
        value = gather(self.dataset, batch.given, self.collator)
        self.fetch_seconds = time.monotonic() - started
        if value is None or self.config.batch_transform is None:
            return value
        return self.call(batch.context, lambda gathered: self.transform(gathered, batch.context), value)

    def _load(self, batch: Batch) -> Any:
        if not (self._has_checked_draws or self._whole_batches):
            self._draw_check = DrawCheck(self.inner.contents, self.config.concurrency)
        self._has_checked_draws, started = True, self.status.enter(Phase.FETCHING)
        try:
            samples = fetch_whole(batch) if self._whole_batches else self._fetch_samples(batch)
        finally:
            self.status.find_slot = None
            if self._draw_check:
                self._draw_check.finish()
        if batch.bad and not batch.count:
            self.fetch_seconds = time.monotonic() - started
            return batch.drop()
        return self.finish(samples if self.config.is_batched else samples[0], batch.context, started)

    def _fetch_samples(self, batch: Batch) -> list[Any]:
        """Whether samples are timed and marked depends on the clock, and changes nothing else."""
        dataset, count, remaining = self.dataset, len(batch.indices), iter(batch.indices)
        # After a death, one marked sample at a time shows which it was.
        is_suspect = batch.deaths or batch.fatal
        fetches = None
        if self._threads and not is_suspect:
            fetches = self._early.pop(batch.number, None) or self._submit(batch.number, batch.given)
        is_marked = is_suspect or fetches or self.probe.times_samples
        may_write = self.has_stock_collate and count > 1
        samples: list[Any] = []
        writer = None

        def slot() -> int:
            return count - length_hint(remaining) - 1

        self.status.find_slot, batch.context.slot = None if is_marked else slot, slot
        try:
            for index in remaining:
                try:
                    sample = self._marked(batch, slot(), index, fetches) if is_marked else dataset[index]
                    if not (is_marked or may_write):  # the rest in a tight loop
                        samples.append(sample)
                        for other in remaining:
                            samples.append(dataset[other])
                        break
                except BaseException as error:
                    sample = batch.instead_of(slot(), error)[1]
                    batch.context.at("sample", slot)
                    if sample is SKIPPED:
                        continue
                if may_write and not samples:
                    writer = writer_for(sample, length_hint(remaining) + 1, self.collator)
                    may_write = writer is not None
                if writer:
                    sample = writer.write(sample)  # frees the original, so that the next reuses its memory
                samples.append(sample)
        finally:
            if fetches:
                _cancel(fetches)
        return samples

    def _marked(self, batch: Batch, slot: int, index: Any, fetches: list[Fetch] | None) -> Any:
        started = self.status.sample(slot)
        if batch.fatal:
            batch.check_not_fatal(slot)
        sample = fetches[slot].result() if fetches else self.dataset[index]
        self.probe.timed(slot, fetches[slot].seconds if fetches else time.monotonic() - started)
        return sample

    def _submit(self, number: int, indices: Any) -> list[Fetch]:
        assert self._threads is not None
        fetches = []
        for slot, index in enumerate(as_list(indices, self.config.is_batched)):
            fetches.append(Fetch(self.dataset, index, self.context(number, indices), slot))
            self._threads.run(fetches[-1].run)
        return fetches


def _cancel(fetches: Iterable[Fetch]) -> None:
    for fetch in fetches:
        fetch.cancelled = True


class Fetch:
    """One sample on its way. It is cheaper than a Future, which matters at thousands a second."""

    __slots__ = ("_call", "_done", "_error", "_sample", "cancelled", "seconds")

    def __init__(self, dataset: Any, index: Any, context: Context, slot: int) -> None:
        context.at("sample", slot.__int__)
        self._call = (dataset, index, context)
        self.cancelled = False
        self.seconds = 0.0
        self._sample: Any = None
        self._error: BaseException | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def run(self) -> None:
        dataset, index, this_thread.context = self._call
        started = time.monotonic()
        try:
            if not self.cancelled:
                self._sample = dataset[index]
        except BaseException as error:
            self._error = error
        self.seconds = time.monotonic() - started
        self._done.release()

    def result(self) -> Any:
        self._done.acquire()
        sample, error, self._sample, self._error = self._sample, self._error, None, None
        if error is not None:
            raise error
        return sample
