"""Keeping the place of a `stoker.Stream` under Lightning's Trainer.

An endless stream goes on from where its last pass was left, and a finite one counts its passes. But Lightning
drops the batch that it has read ahead, and opens a reloaded loader twice.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker._compat import lightning as compat
from stoker.checks import is_read_in_chunks
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Streams:
    """The training loaders of one `fit` that read a `Stream`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loaders = self._found()  # by their number among all training loaders
        self._unopened: dict[int, internals.Bookmark] = {}  # until the epoch of the first pass begins

    def before_first_open(self) -> None:
        """Lightning has just asked for the loaders, at the start or for a reload."""
        self.give_back()
        earlier, self._loaders = self._loaders, self._found()
        for number in earlier.keys() & self._loaders.keys():
            internals.go_on_from(self._loaders[number], earlier[number])
        if self._trainer.current_epoch:
            self._unopened = {n: internals.bookmark_after_pass(each) for n, each in self._loaders.items()}

    def before_reopening(self) -> None:
        """An epoch begins with another pass. One that was opened only in setting up counts for nothing."""
        if not self._unopened:
            self.give_back()
        for number, state in self._unopened.items():
            internals.restore(self._loaders[number], state())

    def keep_pass(self) -> None:
        """Training goes on with the passes that are open, or with a checkpoint's."""
        self._unopened = {}

    def give_back(self) -> None:
        """Lightning leaves the passes that are open."""
        if compat.holds_batch_ahead(self._trainer):
            for loader in self._loaders.values():
                internals.give_back(loader, 1)

    def _found(self) -> dict[int, DataLoader[Any]]:
        found = enumerate(compat.training_loaders(self._trainer))
        return {
            n: each for n, each in found if isinstance(each, DataLoader) and is_read_in_chunks(each.dataset)
        }
