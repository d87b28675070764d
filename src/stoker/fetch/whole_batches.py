"""Datasets with `__getitems__`: one call a batch, and after a failure one an index."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from torch.utils.data import Subset

from stoker.call_context import this_thread
from stoker.fetch.bad_samples import SKIPPED
from stoker.fetch.batch import Batch
from stoker.fetch.job import Phase
from stoker.order import generators
from stoker.order.stored import freeze, is_stateful, thaw


def fetches_whole_batches(dataset: Any) -> bool:
    """Subset's own `__getitems__` only passes the batch on."""
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            break
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def fetch_whole(batch: Batch) -> Any:
    if batch.task.fatal:
        return _fetch_singly(batch)
    if batch.deaths:
        _probe(batch, stop_at_error=False)  # if this worker dies too, the board shows the sample
    try:
        return _fetch_together(batch, batch.task.indices)
    except Exception as error:
        if batch.runner.recipe.on_error == "raise":
            batch.culprit = _probe(batch, stop_at_error=True)
            raise error
    return _fetch_singly(batch)


def _fetch_together(batch: Batch, indices: Any) -> Any:
    runner = batch.runner
    batch.context.at("batch")
    if runner.recipe.sample_timeout or batch.deaths or batch.bad:
        runner.board.enter(Phase.FETCHING)
        runner.board.allow((runner.recipe.sample_timeout or 0) * (len(batch.indices) - 1))
    return runner.dataset.__getitems__(indices)


def _fetch_singly(batch: Batch) -> Any:
    indices, pieces = [], []
    for slot, index in enumerate(batch.indices):
        try:
            piece = batch.fetch_one(slot, index)
        except BaseException as error:
            index, piece = batch.instead_of(slot, error)
        if piece is not SKIPPED:
            indices.append(index)
            pieces.append(piece)
    if all(type(piece) is list and len(piece) == 1 for piece in pieces):
        return [piece[0] for piece in pieces]
    return _fetch_together(batch, indices)  # columns, which only the dataset knows how to join


def _probe(batch: Batch, *, stop_at_error: bool) -> int | None:
    """Ask for each index alone, and leave no trace of it. Returns the slot that it stopped at."""
    with _undone(batch.runner.dataset):
        for slot, index in enumerate(batch.indices):
            with suppress(Exception):
                batch.fetch_one(slot, index)
                continue
            if stop_at_error:
                return slot
    return None


@contextmanager
def _undone(dataset: Any) -> Iterator[None]:
    state = freeze(dataset.state_dict()) if is_stateful(dataset) else None
    with nullcontext() if this_thread.background else generators.preserved():
        yield
        if state is not None:
            dataset.load_state_dict(thaw(state))
