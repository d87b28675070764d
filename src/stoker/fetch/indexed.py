"""Loading batches of a map-style dataset."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from functools import partial
from operator import length_hint
from typing import Any

from stoker.call_context import this_thread
from stoker.fetch.bad_samples import SKIPPED, refusal
from stoker.fetch.batch import Batch, as_list
from stoker.fetch.concurrent import Fetch, FetchPool
from stoker.fetch.gather import can_gather, gather
from stoker.fetch.job import Outcome, Phase, Seat
from stoker.fetch.recipe import IndexTask, Note, Recipe
from stoker.fetch.runner import LoaderRunner
from stoker.fetch.trays import Trays
from stoker.fetch.whole_batches import fetch_whole, fetches_whole_batches
from stoker.order.lanes import Snapshot
from stoker.order.stored import freeze, is_stateful, thaw
from stoker.transport.codec import Packed

_POOL_CLOSE_SECONDS = 1.0


class IndexedRunner(LoaderRunner):
    def __init__(self, recipe: Recipe, seat: Seat) -> None:
        super().__init__(recipe, seat)
        self._pool = FetchPool(recipe.concurrency) if recipe.concurrency > 1 else None
        self._started_early: dict[int, list[Fetch]] = {}
        self._trays: Trays | None = None

    def resume(self, *, load: bool) -> None:
        self._is_stateful = is_stateful(self.dataset)
        self._whole_batches = self.recipe.is_batched and fetches_whole_batches(self.dataset)
        self._can_gather = self.writes_columns and can_gather(self.dataset)
        snapshot = self.setup.lane.snapshot
        if load and snapshot.state is not None:
            self.dataset.load_state_dict(thaw(snapshot.state)["dataset"])
            if self.setup.lane.latest is None:
                self.pass_on_epoch()  # the state is from the end of the epoch before
        self.restore_generators(snapshot.generators)
        self.expect([])
        has_trays = self.seat.arena is not None and self.writes_columns and not self._whole_batches
        self._tries_trays = has_trays and self.recipe.batch_transform is None and self.collator.has_stock_ints

    def expect(self, payloads: Sequence[IndexTask]) -> None:
        if self._pool is None:
            return
        started, self._started_early = self._started_early, {}
        if not (self._is_stateful or self._whole_batches or self._can_gather):
            self._started_early = {
                task.number: started.pop(task.number, []) or self._submit(task)
                for task in payloads
                if not task.fatal
            }
        for fetches in started.values():
            _cancel(fetches)

    def close(self) -> None:
        if self._pool:
            self.expect([])
            self._pool.close(_POOL_CLOSE_SECONDS)

    def run(self, payload: IndexTask, deaths: int) -> Outcome:
        batch = Batch(self, payload, deaths, is_whole=self._whole_batches)
        context = batch.context
        self.timings = [0.0, 0.0, 0.0]
        value = error = None
        try:
            value = self._gathered(batch) if self._can_gather else None
            if value is None:
                value = self.call(context, self._load, batch)
            elif self.recipe.batch_transform is not None:
                value = self.call(context, self.transform, value, context)
        except BaseException as raised:
            if not self._is_the_batchs(raised):
                raise
            value, error = None, raised
            self.collator.written.clear()
        fetching, collating, transforming = self.timings
        note = Note(
            batch.count,
            fetching,
            collating,
            transforming,
            slow=self.take_slow(),
            snapshot=self._snapshot(),
            bad=tuple(batch.bad.found) if batch.bad else (),
            is_empty=value is SKIPPED,
            has_unsaved_state=self._is_stateful and not self.recipe.is_stateful,
            clues=self.lookout.take(),
        )
        # Outside a worker, an error that is no sample's stays exactly as torch would raise it.
        where = batch if batch.culprit is not None or self.seat.own_process else ""
        return Outcome(None if value is SKIPPED else value, error, note, where)

    def _is_the_batchs(self, error: BaseException) -> bool:
        """sys.exit() ends a worker process, and on the trainer's thread a signal handler may be raising."""
        if self.seat.own_process:
            return not isinstance(error, SystemExit)
        return isinstance(error, Exception) or this_thread.background

    def _snapshot(self) -> Snapshot | None:
        moved = self.moved_generators()
        state = freeze({"dataset": self.dataset.state_dict()}) if self._is_stateful else None
        return Snapshot(moved, state) if moved or state else None

    def _gathered(self, batch: Batch) -> Any:
        started = time.monotonic()
        value = gather(self.dataset, batch.task.indices, self.collator)
        self.timings[0] = time.monotonic() - started
        return value

    def _load(self, batch: Batch) -> Any:
        started = self.board.enter(Phase.FETCHING)
        if self._whole_batches:
            samples = fetch_whole(batch)
        elif self.is_timing or self._pool or batch.deaths or batch.task.fatal:
            samples = self._fetch_marked(batch)
        else:
            try:
                samples = self._fetch_cheap(batch)
            finally:
                self.board.find_slot = None
        started = self.fetched(started, len(batch.indices))
        if batch.bad and not batch.count:
            if self.recipe.is_only_rank:
                return SKIPPED
            batch.culprit = batch.bad.found[-1].slot
            reason = (
                'the whole batch is bad, and dropping it would stall the other ranks: use on_error="replace"'
            )
            raise refusal(batch.bad.found[-1].failure.rebuild(), reason)
        if self._tries_trays and (packed := self._on_tray(samples)):
            self.timings[1] = time.monotonic() - started
            return packed
        return self.finish(samples if self.recipe.is_batched else samples[0], batch.context, started)

    def _on_tray(self, samples: list[Any]) -> Packed | None:
        if self._trays is None:
            assert self.seat.arena is not None
            self._trays = Trays.suited_to(samples, self.seat.arena) if samples else None
            self._tries_trays = self._trays is not None
        return self._trays.collate(samples) if self._trays and not self.collator.written else None

    def _fetch_cheap(self, batch: Batch) -> list[Any]:
        dataset, remaining = self.dataset, iter(batch.indices)
        samples: list[Any] = []
        slot = self.board.find_slot = partial(_slot_of, remaining, len(batch.indices))
        while True:
            batch.context.at("sample", slot)
            try:
                if self.recipe.sample_timeout:
                    self.board.fetch_each(dataset, remaining, slot() + 1, samples)
                for index in remaining:
                    samples.append(dataset[index])
                return samples
            except BaseException as error:
                if (sample := batch.instead_of(slot(), error)[1]) is not SKIPPED:
                    samples.append(sample)

    def _fetch_marked(self, batch: Batch) -> list[Any]:
        """Each sample is timed, marked on the board, and if large written into the batch at once."""
        dataset, mark, clock, task = self.dataset, self.board.sample, time.monotonic, batch.task
        fetches = self._started_early.pop(task.number, None)
        if fetches is None and self._pool and not (batch.deaths or task.fatal):
            fetches = self._submit(task)  # after a death, one at a time shows which sample it was
        samples: list[Any] = []
        columns, slot = None, 0
        current = lambda: slot  # noqa: E731
        batch.context.at("sample", current)
        try:
            for slot, index in enumerate(batch.indices):
                started = mark(slot)
                try:
                    if task.fatal:
                        batch.check_not_fatal(slot)
                    sample = fetches[slot].result() if fetches else dataset[index]
                    self.timed(slot, fetches[slot].seconds if fetches else clock() - started)
                except BaseException as error:
                    sample = batch.instead_of(slot, error)[1]
                    batch.context.at("sample", current)
                    if sample is SKIPPED:
                        continue
                if not samples and self._trays is None:
                    columns = self.columns(sample, len(batch.indices) - slot)
                samples.append(columns.write(sample) if columns else sample)
                del sample
        finally:
            _cancel(fetches or [])
        return samples

    def _submit(self, task: IndexTask) -> list[Fetch]:
        assert self._pool is not None
        fetches = []
        for slot, index in enumerate(as_list(task.indices, is_batched=self.recipe.is_batched)):
            context = self.context(task.number, task.indices)
            context.at("sample", partial(int, slot))
            fetches.append(self._pool.submit(Fetch(self.dataset, index, context)))
        return fetches


def _slot_of(remaining: Iterator[Any], count: int) -> int:
    """The position of the item that a list's iterator gave last."""
    return count - length_hint(remaining) - 1


def _cancel(fetches: list[Fetch]) -> None:
    for fetch in fetches:
        fetch.cancelled = True
