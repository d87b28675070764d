"""Grouping a dataset's samples by length.

The buckets depend on the lengths alone, so how much of each has been taken is a position that holds for any
budget and world size. The arithmetic is part of the stored format (docs/format.md). It uses only those
floating-point operations that round alike on every platform.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from stoker.sampling.permutation import Indices

Lengths = NDArray[np.float64]

# More buckets pad less. Fewer vary the batches more from epoch to epoch, and make a smaller state.
_LEAST_BUCKETS, _MOST_BUCKETS = 32, 128
_CELL_SHIFT = 44  # of a float's bits, which leaves 256 cells for each doubling of the length
_CELLS = 32 * 256  # all that is shorter still shares the last
_SLICE = 1 << 16


class Buckets:
    """A dataset's indices in groups of like length, the longest group first.

    Attributes:
        longest: The greatest length in each bucket.
        members: The indices, bucket after bucket, and ascending in each.
        counts: The samples in each.
        edges: Where each bucket begins in `members`, and then its size.
        digest: Of the lengths.
    """

    def __init__(self, lengths: Lengths) -> None:
        self.digest = xxhash.xxh3_64_hexdigest(lengths.data)
        cells = lengths.view(np.int64) >> _CELL_SHIFT
        np.minimum(np.subtract(cells.max(), cells, out=cells), _CELLS - 1, out=cells)
        counts, longest = np.bincount(cells), np.zeros(_CELLS)
        np.maximum.at(longest, cells, lengths)
        most = min(max(math.isqrt(len(lengths)), _LEAST_BUCKETS), _MOST_BUCKETS)
        firsts = _first_cells(counts, longest, most)
        self.longest: Lengths = longest[firsts]
        self.counts: Indices = np.add.reduceat(counts, firsts)
        self.edges: Indices = np.append(0, self.counts.cumsum())
        bucket_of_cell = np.searchsorted(firsts, np.arange(len(counts)), side="right") - 1
        numbers = bucket_of_cell.astype(np.uint8)[cells]
        del cells  # before the sort, which needs twice as much
        self.members = numbers.argsort(kind="stable").astype(np.min_scalar_type(len(lengths)))

    def __len__(self) -> int:
        return len(self.longest)


def _first_cells(counts: Indices, longest: Lengths, most: int) -> Indices:
    """Join the neighbours that add the least padding, until `most` are left.

    Padding counts for less among short samples. Their batches are large, and need large buckets to vary.
    """
    firsts = np.flatnonzero(counts)
    counts, tops = counts[firsts], longest[firsts] / (longest[0] or 1)
    while len(firsts) > most:
        at = int((counts[1:] * (tops[:-1] - tops[1:]) * np.sqrt(tops[:-1])).argmin())
        counts[at] += counts[at + 1]
        firsts, counts, tops = (np.delete(each, at + 1) for each in (firsts, counts, tops))
    return firsts


def checked_lengths(lengths: Any) -> Lengths:
    """A copy as 64-bit floats."""
    is_scalar = not isinstance(lengths, Iterable) or getattr(lengths, "ndim", None) == 0
    if is_scalar or isinstance(lengths, str | bytes | Mapping | set):
        raise TypeError(
            f"lengths is of type {type(lengths).__name__}; use a list, an array, a tensor or a column with "
            "one number for each sample"
        )
    column: Any = lengths if isinstance(lengths, Sized) and hasattr(lengths, "__getitem__") else list(lengths)
    values = np.empty(len(column))
    # A Hugging Face column is slow to iterate, and large as a list.
    for begin in range(0, len(values), _SLICE):
        values[begin : begin + _SLICE] = _as_numbers(column[begin : begin + _SLICE])
    if len(wrong := np.flatnonzero(~(values >= 0))):
        problem = "NaN or missing" if math.isnan(values[wrong[0]]) else f"negative ({values[wrong[0]]:g})"
        raise ValueError(f"lengths[{wrong[0]}] is {problem}; each length must be a number of at least 0")
    return np.abs(values, out=values)  # -0.0 has other bits


def _as_numbers(part: Any) -> Lengths:
    advice = "lengths must hold one number for each sample, such as its count of tokens"
    try:
        array = np.asarray(part.detach().cpu().double() if isinstance(part, torch.Tensor) else part)
        if array.ndim == 1 and array.dtype.kind in "iufO":
            return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{advice}, got {part!r:.80}") from error
    raise TypeError(f"{advice}, got {part!r:.80}")
