"""The one epoch counter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stoker._compat import datasets as hugging_face
from stoker.checks import warn_user
from stoker.fetch.lazy import LazyDataset
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.source import IndexSource
from stoker.state.progress import EpochState
from stoker.state.user_states import restore_epoch, shown_epoch, takes_epoch


@dataclass
class EpochCounter:
    """Which epoch a loader is in: its sampler's where that shows one, and otherwise a count of passes."""

    following: int = 0  # the one after the latest pass's, or what loader.set_epoch has said since
    asked: int | None = None  # the latest argument of loader.set_epoch
    last: int | None = None  # the latest pass's
    has_warned: bool = False
    # Since the latest loader.set_epoch:
    visited: tuple[tuple[int, int], ...] = ()  # the epochs of all passes, as runs from first to last
    repeats: int = 0  # the passes whose epoch was among those already

    def repeat_of(self, epoch: int) -> int:
        """0 for the first pass of an epoch, and otherwise a number that gives it new random augmentation."""
        return self.repeats + 1 if any(first <= epoch <= last for first, last in self.visited) else 0

    def of_new_pass(self, source: IndexSource) -> int:
        shown = source.epoch
        return self.following if shown is None else shown

    def upcoming(self, source: IndexSource) -> int:
        """As `of_new_pass`, but past an epoch that has ended although its sampler still shows it."""
        epoch = self.of_new_pass(source)
        return self.following if epoch == self.last else epoch

    def chosen(self, source: IndexSource) -> int | None:
        """The epoch of a new pass where someone has said which it is, and it is not just counted."""
        return self.of_new_pass(source) if source.epoch is not None or self.asked == self.following else None

    def of_samplers(self, source: IndexSource) -> int | None:
        return self.asked if source.epoch is None else source.epoch

    def of_dataset(self, dataset: Any) -> int | None:
        shown = shown_epoch(dataset)
        return self.asked if shown is None else shown

    def for_workers(self, dataset: Any) -> int | None:
        """What a worker's copy of the dataset is to be set to."""
        # These two pass their own epoch on to persistent workers, which remote ones would miss.
        is_followed = hugging_face.is_stream(dataset) or isinstance(dataset, LazyDataset)
        return self.of_dataset(dataset) if is_followed or self.asked is not None else None

    def set(self, epoch: int, source: IndexSource, dataset: Any) -> None:
        source.set_epoch(epoch)
        if takes_epoch(dataset):
            dataset.set_epoch(epoch)
        self.following = self.asked = epoch
        self.visited, self.repeats = (), 0

    def count(self, of_pass: EpochState, source: IndexSource) -> None:
        """A pass has been asked for its first batch. An iterator that is never used counts for nothing."""
        epoch = of_pass.epoch
        if epoch == self.last == source.epoch and source.shuffles_by_epoch and not self.has_warned:
            self.has_warned = True
            warn_user(
                f"This is a second pass with the sampler still at epoch {epoch}, so it repeats the same "
                "order. Call loader.set_epoch(epoch) before each epoch."
            )
        self.following, self.last = epoch + 1, epoch
        if (sampler := source.find(BucketSampler)) is not None:
            sampler.next_loaders_epoch = epoch + 1
        self.visited, self.repeats = _with_epoch(self.visited, epoch), max(self.repeats, of_pass.repeat)

    def state(self, source: IndexSource, dataset: Any) -> EpochState:
        is_set = any(shuffle.is_set for shuffle in source.counting)
        epoch = self.of_new_pass(source)
        repeats = self.repeat_of(epoch), self.repeats, self.visited
        return EpochState(
            epoch, self.following, self.last, self.asked, shown_epoch(dataset), is_set, *repeats
        )

    @contextmanager
    def restoring(self, saved: EpochState, source: IndexSource, dataset: Any) -> Iterator[None]:
        """Around the load of users' states, which may hold epochs too: then puts each epoch where it was.

        The exception is the one after a finished epoch, if the trainer has set it already.
        """
        of_samplers, of_dataset = self.of_samplers(source), self.of_dataset(dataset)
        yield
        self.last = saved.last
        after = None if saved.last is None else saved.last + 1
        source.restore_epoch(after if of_samplers == after else None)
        restore_epoch(dataset, after if of_dataset == after else None)
        is_ahead = after is not None and saved.epoch in (saved.last, after) and self.chosen(source) == after
        if is_ahead and self.asked == self.following:
            return
        self.visited, self.repeats = saved.visited, saved.repeats
        if not is_ahead:
            for shuffle in source.counting:
                shuffle.epoch, shuffle.is_set = saved.epoch, saved.shuffle_is_set
            # Of a sampler that does not show its epoch, only what the loader passed on is known.
            source.restore_epoch(saved.asked if source.epoch is None else saved.epoch)
        guess = saved.epoch + (source.epoch == saved.last is not None)
        self.following, self.asked = guess if saved.following is None else saved.following, saved.asked
        wanted = saved.asked if saved.of_dataset is None else saved.of_dataset
        if wanted is not None and (after is None or shown_epoch(dataset) != wanted + 1):
            restore_epoch(dataset, wanted)


def opened(epochs: EpochState) -> EpochState:
    """As they are inside the pass that starts from them."""
    visited, repeats = _with_epoch(epochs.visited, epochs.epoch), max(epochs.repeats, epochs.repeat)
    return epochs._replace(last=None, following=epochs.epoch + 1, visited=visited, repeats=repeats)


def _with_epoch(visited: tuple[tuple[int, int], ...], epoch: int) -> tuple[tuple[int, int], ...]:
    if any(first <= epoch <= last for first, last in visited):
        return visited
    if visited and visited[-1][1] == epoch - 1:
        return (*visited[:-1], (visited[-1][0], epoch))
    return (*visited, (epoch, epoch))
