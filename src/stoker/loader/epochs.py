"""Which epoch a loader is in: its sampler's where that has one, otherwise a count of passes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stoker.fetch import hugging_face
from stoker.fetch.lazy import LazyDataset
from stoker.order.checkpoint import Checkpoint
from stoker.order.dataset_epoch import put_at, shown_epoch, takes_epoch
from stoker.order.index_source import IndexSource
from stoker.order.warn import warn_user


@dataclass
class Epochs:
    counted: int = 0  # the next pass's epoch, unless a sampler says otherwise
    asked: int | None = None  # the latest argument of loader.set_epoch
    last: int | None = None  # the latest pass's
    has_warned: bool = False

    def upcoming(self, source: IndexSource) -> int:
        shown = source.epoch
        return self.counted if shown is None else shown

    def named(self, source: IndexSource) -> int | None:
        """The next pass's epoch where someone has said which it is, and it is not just counted."""
        return self.upcoming(source) if source.epoch is not None or self.asked == self.counted else None

    def for_workers(self, dataset: Any) -> int | None:
        """What a worker's copy of the dataset is to be set to."""
        shown = shown_epoch(dataset)
        # These two pass their own epoch on to persistent workers, which remote ones would miss.
        is_followed = hugging_face.is_stream(dataset) or isinstance(dataset, LazyDataset)
        return shown if shown is not None and (is_followed or self.asked is not None) else self.asked

    def set(self, epoch: int, source: IndexSource, dataset: Any) -> None:
        for holder in source.epoch_holders:
            holder.set_epoch(epoch)
        if takes_epoch(dataset):
            dataset.set_epoch(epoch)
        self.counted = self.asked = epoch

    def open(self, epoch: int, source: IndexSource) -> None:
        for shuffle in source.seeded_shuffles:
            if not shuffle.pinned:
                shuffle.epoch = epoch

    def claim(self, epoch: int, source: IndexSource) -> None:
        """A pass has been asked for its first batch. An iterator that is never used counts for nothing."""
        if epoch == self.last == source.epoch and source.shuffles_by_epoch and not self.has_warned:
            self.has_warned = True
            warn_user(
                f"This is a second pass with the sampler still at epoch {epoch}, so it repeats the same "
                "order. Call loader.set_epoch(epoch) before each epoch."
            )
        self.counted, self.last = epoch + 1, epoch

    def of_samplers(self, source: IndexSource) -> int | None:
        return self.asked if source.epoch is None else source.epoch

    def of_dataset(self, dataset: Any) -> int | None:
        shown = shown_epoch(dataset)
        return self.asked if shown is None else shown

    @contextmanager
    def kept_ahead(self, saved: Checkpoint, source: IndexSource, dataset: Any) -> Iterator[None]:
        """The states that the block loads may hold an epoch. If the trainer has set the next, that stays."""
        of_samplers, of_dataset = self.of_samplers(source), self.of_dataset(dataset)
        yield
        if saved.last_epoch is None:
            return
        if of_samplers == saved.last_epoch + 1:
            source.put_at(of_samplers)
        if of_dataset == saved.last_epoch + 1:
            put_at(dataset, of_dataset)

    def restore(self, saved: Checkpoint, source: IndexSource, dataset: Any) -> None:
        """Put every epoch where it was, unless the trainer has set the one after a finished epoch already."""
        last = self.last = saved.last_epoch  # None inside an epoch
        is_ahead = last is not None and saved.epoch in (last, last + 1) and self.named(source) == last + 1
        if is_ahead and self.asked == self.counted:
            return
        self.counted, self.asked = saved.epoch + saved.is_open, saved.asked_epoch
        if not is_ahead:
            _restore_samplers(saved, source)
        wanted = saved.asked_epoch if saved.dataset_epoch is None else saved.dataset_epoch
        if takes_epoch(dataset) and wanted is not None:
            kept = (wanted,) if last is None else (wanted, wanted + 1)
            if shown_epoch(dataset) not in kept:
                dataset.set_epoch(wanted)


def _restore_samplers(saved: Checkpoint, source: IndexSource) -> None:
    for shuffle in source.seeded_shuffles:
        shuffle.epoch, shuffle.pinned = saved.epoch, saved.pinned
    # Of a sampler that does not show its epoch, only what the loader passed on is known.
    source.put_at(saved.asked_epoch if source.epoch is None else saved.epoch)
