"""What `loader.is_padding` reads."""

from __future__ import annotations


class PaddingFlag:
    """Whether the latest batch was padding. An integration whose framework reads ahead has a subclass."""

    def __init__(self) -> None:
        self.latest = self.before = False  # of the latest batch, and of the one before it

    @property
    def value(self) -> bool:
        """For the batch that the training step holds."""
        return self.latest

    def note(self, is_padding: bool) -> None:
        self.before, self.latest = self.latest, is_padding

    def clear(self) -> None:
        """A pass has begun or ended."""
        self.latest = False


class ReadAheadFlag(PaddingFlag):
    """The flag under a wrapper that reads ahead, and sets `held` for each batch that it hands on."""

    held = False

    @property
    def value(self) -> bool:
        return self.held

    def clear(self) -> None:
        """The wrapper still has a batch to hand on when the pass ends."""
