"""Samplers that need no `set_epoch`. Pipelines know them too, so this imports no torch."""

from __future__ import annotations

from stoker.checks import checked_int


class CountedEpochs:
    """A sampler whose epoch is the count of passes, until someone calls `set_epoch`."""

    epoch: int = 0
    is_set = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the passes from now on, as `loader.set_epoch` does."""
        self.epoch, self.is_set = checked_int("epoch", epoch), True
