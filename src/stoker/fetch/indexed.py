"""Loading batches of a map-style dataset."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import length_hint
from typing import Any

from torch.utils.data import Subset

from stoker.call_context import Context, this_thread
from stoker.fetch.bad_samples import SKIPPED, BadSamples, check_not_fatal, refusal
from stoker.fetch.concurrent import Fetch, FetchPool
from stoker.fetch.gather import can_gather, gather
from stoker.fetch.job import Outcome, Phase, Seat
from stoker.fetch.recipe import IndexTask, Note, Recipe
from stoker.fetch.runner import LoaderRunner
from stoker.order import generators
from stoker.order.lanes import Snapshot
from stoker.order.stored import freeze, is_stateful, thaw

_POOL_CLOSE_SECONDS = 1.0
_PROBE_AFTER_DEATHS = 2  # one death may be chance, and probing is not what a faultless run does


def fetches_whole_batches(dataset: Any) -> bool:
    """Subset's own `__getitems__` only passes the batch on."""
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            break
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def name_indices(indices: Any, slot: int | None = None) -> str:
    if slot is not None:
        index = indices[slot]
        return f"index {index.tolist() if hasattr(index, 'tolist') else index!r:.200}"
    if len(indices) == 1:
        return name_indices(indices, 0)
    shown = [index.tolist() if hasattr(index, "tolist") else index for index in indices[:8]]
    return f"the batch of indices {shown!r:.300}" + (
        f" and {len(indices) - 8} more" if len(indices) > 8 else ""
    )


def as_list(indices: Any, *, is_batched: bool) -> list[Any]:
    if not is_batched:
        return [indices]
    return indices if type(indices) is list else list(indices)


class _Batch:
    """One batch while it is being loaded."""

    __slots__ = ("bad", "context", "count", "culprit", "deaths", "indices", "task")

    def __init__(self, task: IndexTask, indices: list[Any], context: Context, deaths: int) -> None:
        self.task, self.indices, self.context, self.deaths = task, indices, context, deaths
        self.culprit: int | None = None  # the slot whose error is being raised
        self.bad: BadSamples | None = None
        self.count = len(indices)

    def __str__(self) -> str:
        return name_indices(self.indices, self.culprit)


class IndexedRunner(LoaderRunner):
    def __init__(self, recipe: Recipe, seat: Seat) -> None:
        super().__init__(recipe, seat)
        self._pool = FetchPool(recipe.concurrency) if recipe.concurrency > 1 else None
        self._started_early: dict[int, list[Fetch]] = {}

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

    def expect(self, payloads: Sequence[IndexTask]) -> None:
        if self._pool is None:
            return
        for fetches in self._started_early.values():
            _cancel(fetches)
        self._started_early = {}
        if not (self._is_stateful or self._whole_batches or self._can_gather):
            self._started_early = {task.number: self._submit(task) for task in payloads if not task.fatal}

    def close(self) -> None:
        if self._pool:
            self.expect([])
            self._pool.close(_POOL_CLOSE_SECONDS)

    def run(self, payload: IndexTask, deaths: int) -> Outcome:
        context = self.context(payload.number, payload.indices)
        batch = _Batch(payload, as_list(payload.indices, is_batched=self.recipe.is_batched), context, deaths)
        self.timings = [0.0, 0.0, 0.0]
        value = error = None
        try:
            value = self._gathered(batch) if self._can_gather else None
            if value is None:
                value = self.call(context, self._load, batch)
            elif self.recipe.batch_transform is not None:
                value = self.call(context, self.transform, value, context)
        except Exception as raised:
            error = raised
            self.collator.written.clear()
        note = Note(
            batch.count,
            *self.timings,
            slow=self.take_slow(),
            snapshot=self._snapshot(),
            bad=tuple(batch.bad.found) if batch.bad else (),
            is_empty=value is SKIPPED,
            has_unsaved_state=self._is_stateful and not self.recipe.is_stateful,
        )
        # Outside a worker, an error that is no sample's stays exactly as torch would raise it.
        where = batch if batch.culprit is not None or self.seat.own_process else ""
        return Outcome(None if value is SKIPPED else value, error, note, where)

    def _snapshot(self) -> Snapshot | None:
        moved = self.moved_generators()
        state = freeze({"dataset": self.dataset.state_dict()}) if self._is_stateful else None
        return Snapshot(moved, state) if moved or state else None

    def _gathered(self, batch: _Batch) -> Any:
        started = time.monotonic()
        value = gather(self.dataset, batch.task.indices, self.collator)
        self.timings[0] = time.monotonic() - started
        return value

    def _load(self, batch: _Batch) -> Any:
        started = self.board.enter(Phase.FETCHING)
        if self._whole_batches:
            samples = self._fetch_whole(batch)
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
        return self.finish(samples if self.recipe.is_batched else samples[0], batch.context, started)

    def _fetch_cheap(self, batch: _Batch) -> list[Any]:
        dataset, samples, remaining = self.dataset, [], iter(batch.indices)
        slot = self.board.find_slot = partial(_slot_of, remaining, len(batch.indices))
        while True:
            batch.context.at("sample", slot)
            try:
                for index in remaining:
                    samples.append(dataset[index])
                return samples
            except Exception as error:
                if (sample := self._instead_of(batch, slot(), error)[1]) is not SKIPPED:
                    samples.append(sample)

    def _fetch_marked(self, batch: _Batch) -> list[Any]:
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
                        check_not_fatal(task, slot)
                    sample = fetches[slot].result() if fetches else dataset[index]
                    self.timed(slot, fetches[slot].seconds if fetches else clock() - started)
                except Exception as error:
                    sample = self._instead_of(batch, slot, error)[1]
                    batch.context.at("sample", current)
                    if sample is SKIPPED:
                        continue
                if not samples:
                    columns = self.columns(sample, len(batch.indices) - slot)
                samples.append(columns.write(sample) if columns else sample)
                del sample
        finally:
            _cancel(fetches or [])
        return samples

    def _fetch_whole(self, batch: _Batch) -> Any:
        if batch.deaths >= _PROBE_AFTER_DEATHS or batch.task.fatal:
            with self._draws_undone():
                samples = self._fetch_singly(batch)
            if batch.bad:
                return samples
            self.board.enter(Phase.FETCHING)
        batch.context.at("batch")
        self.board.allow((self.recipe.sample_timeout or 0) * (len(batch.indices) - 1))
        try:
            return self.dataset.__getitems__(batch.task.indices)
        except Exception as error:
            if self.recipe.on_error != "raise":
                return self._fetch_singly(batch)
            if not self._is_stateful:  # whose state the extra calls would move
                self._find_culprit(batch)
            raise error

    def _find_culprit(self, batch: _Batch) -> None:
        with self._draws_undone():
            try:
                self._fetch_singly(batch)
            except Exception:
                return

    def _fetch_singly(self, batch: _Batch) -> Any:
        indices, pieces = [], []
        for slot, index in enumerate(batch.indices):
            try:
                piece = self._fetch_one(batch, slot, index)
            except Exception as error:
                index, piece = self._instead_of(batch, slot, error)
            if piece is not SKIPPED:
                indices.append(index)
                pieces.append(piece)
        if self.recipe.on_error == "raise" or all(
            type(piece) is list and len(piece) == 1 for piece in pieces
        ):
            return [piece[0] for piece in pieces if type(piece) is list and piece]
        batch.context.at("batch")
        return self.dataset.__getitems__(indices)  # columns, which only the dataset knows how to join

    def _fetch_one(self, batch: _Batch, slot: int, index: Any) -> Any:
        self.board.sample(slot)
        check_not_fatal(batch.task, slot)
        batch.context.at("sample", lambda: slot)
        return self.dataset.__getitems__([index]) if self._whole_batches else self.dataset[index]

    def _instead_of(self, batch: _Batch, slot: int, error: Exception) -> tuple[Any, Any]:
        batch.culprit = slot
        if self.recipe.on_error == "raise":
            raise error
        batch.bad = batch.bad or BadSamples(
            self.recipe.on_error, batch.task, batch.indices, batch.context, self.setup.substitutes
        )
        index, sample = batch.bad.handle(slot, error, partial(self._fetch_one, batch))
        batch.culprit = None
        batch.count -= sample is SKIPPED
        return index, sample

    def _draws_undone(self) -> AbstractContextManager[None]:
        return nullcontext() if this_thread.background else generators.preserved()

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
