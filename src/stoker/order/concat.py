"""From an index into concatenated datasets to the dataset that holds it."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate


class ConcatIndices:
    """`ConcatIndices(sizes)[i]` is `(dataset number, index within it)` for index `i` of the concatenation."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = tuple(_checked_size(number, size) for number, size in enumerate(sizes))
        self._starts = [0, *accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[int, int]:
        index = operator.index(index)
        if not 0 <= index < self._starts[-1]:
            raise IndexError(f"index {index} is outside a concatenation of {self._starts[-1]} samples")
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]


def _checked_size(number: int, size: int) -> int:
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(
            f"sizes[{number}] is of type {type(size).__name__}; use an int, such as len(dataset)"
        ) from None
    if size < 0:
        raise ValueError(f"sizes[{number}] is {size}; use a size of 0 or more")
    return size
