"""The order that torch's `RandomSampler` would give, kept as an array."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch

from stoker.default_device import CPU


class DrawnOrder(Iterator[int]):
    """An iterator over a shuffled `range(size)`, which also gives many indices at once.

    The sampler makes a list of the whole epoch, which delays the first batch and takes five times the memory.
    """

    def __init__(self, size: int, generator: torch.Generator) -> None:
        self._order, self._taken = torch.randperm(size, generator=generator, device=CPU).numpy(), 0

    def __next__(self) -> int:
        if self._taken >= len(self._order):
            raise StopIteration
        self._taken += 1
        return int(self._order[self._taken - 1])

    def take(self, most: int) -> npt.NDArray[np.int64]:
        indices = self._order[self._taken : self._taken + most]
        self._taken += len(indices)
        return indices
