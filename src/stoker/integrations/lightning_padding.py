"""`loader.is_padding` under Lightning's Trainer, which reads a loader without a length one batch ahead."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from stoker._compat import lightning as compat
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader, state_of
from stoker.loader.uneven.flag import PaddingFlag

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def follow(trainer: Trainer, loader: DataLoader[Any], given: DataLoader[Any]) -> None:
    """`loader` is what Lightning runs, and has perhaps rebuilt from `given`. The step may ask either."""
    internals.join_ranks(loader, trainer.world_size)
    if loader.uneven == "pad":
        state_of(loader).padding = state_of(given).padding = _FetcherFlag(trainer)


class _FetcherFlag(PaddingFlag):
    """Tells by the fetcher's count whether the latest batch is the step's, or was read ahead.

    Among several loaders, a fetch may skip this one, or end the epoch after it has taken a batch from it.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = weakref.ref(trainer)
        self._fetches_before: int | None = None  # the latest batch

    @property
    def value(self) -> bool:
        counts = self._counts()
        is_ahead = counts is not None and self._fetches_before == counts[0] - counts[1]
        return self.before if is_ahead else self.latest

    def note(self, is_padding: bool) -> None:
        super().note(is_padding)
        counts = self._counts()
        self._fetches_before = None if counts is None else counts[0]

    def clear(self) -> None:
        if self._counts() is None:  # or else the step still holds the pass's last batch
            super().clear()

    def _counts(self) -> tuple[int, int] | None:
        trainer = self._trainer()
        return None if trainer is None else compat.fetches(trainer)
