"""Which epoch a loader is in: its sampler's where that has one, otherwise a count of passes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from stoker.order.checkpoint import Checkpoint
from stoker.order.index_source import IndexSource
from stoker.order.samplers import SeededShuffle


def takes_epoch(dataset: Any) -> bool:
    return callable(getattr(dataset, "set_epoch", None))


def shown_epoch(dataset: Any) -> int | None:
    epoch = getattr(dataset, "epoch", None) if takes_epoch(dataset) else None
    return epoch if type(epoch) is int else None


@dataclass
class Epochs:
    counted: int = 0  # the next pass's epoch, unless a sampler says otherwise
    asked: int | None = None  # the latest argument of loader.set_epoch
    last: int | None = None  # the latest pass's
    has_warned: bool = False

    def upcoming(self, source: IndexSource) -> int:
        shown = source.epoch
        return self.counted if shown is None else shown

    def for_workers(self, dataset: Any) -> int | None:
        """What a worker's copy of the dataset is to be set to."""
        shown = shown_epoch(dataset)
        return self.asked if self.asked is None or shown is None else shown

    def set(self, epoch: int, source: IndexSource, dataset: Any) -> None:
        for holder in source.epoch_holders:
            holder.set_epoch(epoch)
        if takes_epoch(dataset):
            dataset.set_epoch(epoch)
        self.counted = self.asked = epoch

    def open(self, source: IndexSource) -> int:
        epoch = self.upcoming(source)
        for shuffle in source.seeded_shuffles:
            if not shuffle.pinned:
                shuffle.epoch = epoch
        return epoch

    def claim(self, epoch: int, source: IndexSource) -> None:
        """A pass has been asked for its first batch. An iterator that is never used counts for nothing."""
        if epoch == self.last == source.epoch and source.shuffles_by_epoch and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"This is a second pass with the sampler still at epoch {epoch}, so it repeats the same "
                "order. Call loader.set_epoch(epoch) before each epoch.",
                stacklevel=5,
            )
        self.counted, self.last = epoch + 1, epoch

    def restore(self, saved: Checkpoint, source: IndexSource, dataset: Any) -> None:
        # Between epochs, a trainer may call set_epoch for the next one before it loads the state.
        is_between = not saved.is_open and saved.last_epoch is not None
        present = self.asked if source.epoch is None else source.epoch
        self.last = saved.last_epoch
        if is_between and present is not None and present - 1 == saved.last_epoch != saved.epoch - 1:
            return
        self.counted = saved.epoch
        if is_between and self.asked == saved.epoch:
            return
        self.asked = saved.asked_epoch
        for shuffle in source.seeded_shuffles:
            shuffle.epoch, shuffle.pinned = saved.epoch, saved.pinned
        if source.epoch not in (None, saved.epoch) or (source.epoch is None and self.asked is not None):
            for holder in source.epoch_holders:
                if not isinstance(holder, SeededShuffle):
                    holder.set_epoch(saved.epoch if source.epoch is not None else self.asked)
        wanted = self.asked if saved.dataset_epoch is None else saved.dataset_epoch
        if takes_epoch(dataset) and wanted is not None:
            kept = (wanted, wanted + 1) if is_between else (wanted,)
            if shown_epoch(dataset) not in kept:
                dataset.set_epoch(wanted)
