"""Shuffles that are computed by index.

The arithmetic here is part of the stored format (docs/format.md): any change alters what old
checkpoints resume with. It uses only unsigned 64-bit integers, which wrap alike on every platform.
"""

from __future__ import annotations

import hashlib
import math
import operator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]

MAX_SIZE = 2**62
HALF_WORD = np.uint64(32)

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_ROUNDS = np.arange(8, dtype=np.uint64)
# A Feistel network over a handful of values is visibly biased, so such sizes are ranked by hash.
_MAX_RANKED_SIZE = 64


class Order(Protocol):
    """A sequence of dataset indices, any part of which can be computed without the rest."""

    @property
    def size(self) -> int: ...

    def take(self, positions: Indices) -> Indices:
        """The indices at `positions`, a one-dimensional array of values in `range(size)`."""


class Identity:
    """The order 0, 1, 2, ..."""

    def __init__(self, size: int) -> None:
        self.size = checked_size(size)

    def take(self, positions: Indices) -> Indices:
        return checked_positions(positions, self.size).view(np.int64)


class Permutation:
    """A shuffle of `range(size)` that depends only on `size` and `key`."""

    def __init__(self, size: int, *key: int) -> None:
        self.size = checked_size(size)
        self._key = fold_key(*key)

    def take(self, positions: Indices) -> Indices:
        words = checked_positions(positions, self.size)
        key = np.array([self._key], dtype=np.uint64)
        if self.size <= _MAX_RANKED_SIZE:
            hashes = draw(key, np.arange(self.size, dtype=np.uint64))
            return hashes.argsort().argsort().astype(np.int64)[words.view(np.int64)]
        return _walk(words, shapes([self.size]), key).view(np.int64)


def checked_size(size: int) -> int:
    size = operator.index(size)
    if not 0 <= size <= MAX_SIZE:
        raise ValueError(f"an order's size must be between 0 and 2**62, got {size}")
    return size


def checked_positions(positions: Indices, size: int) -> Words:
    """A copy of `positions` as words. One outside the order could make `_walk` go round for ever."""
    words = np.asarray(positions).astype(np.uint64)
    if words.size and int(words.max()) >= size:
        outside = int(words.view(np.int64)[words.argmax()])
        raise IndexError(f"position {outside} is outside an order of size {size}")
    return words


def fold_key(*key: int) -> int:
    """One word from any number of integers of any size."""
    text = ",".join(format(operator.index(part), "x") for part in key)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def draw(keys: Words, counters: Words) -> Words:
    """Output number `counter` of SplitMix64 seeded with `key`. Distinct counters give distinct words."""
    words: Words = keys + (counters + np.uint64(1)) * _GAMMA
    words ^= words >> np.uint64(30)
    words *= _FIRST_MULTIPLIER
    words ^= words >> np.uint64(27)
    words *= _SECOND_MULTIPLIER
    words ^= words >> np.uint64(31)
    return words


def shapes(sizes: list[int]) -> Words:
    """A column (size, height, width) for each size: a nearly square grid that just holds it."""
    # An even width: rotating lines of odd length would only ever give even permutations.
    widths = [math.isqrt(max(size - 1, 0)) // 2 * 2 + 2 for size in sizes]
    heights = [-(-size // width) for size, width in zip(sizes, widths, strict=True)]
    return np.array([sizes, heights, widths], dtype=np.uint64)


def permute_each(positions: Words, shape: Words, keys: Words) -> Words:
    """Send each position through a permutation of its own, given by its column of `shape` and its key."""
    values = np.empty_like(positions)
    ranked = shape[0] <= _MAX_RANKED_SIZE
    walked = ~ranked
    values[ranked] = _rank(positions[ranked], shape[0, ranked], keys[ranked])
    values[walked] = _walk(positions[walked], shape.compress(walked, axis=1), keys[walked])
    return values


def _rank(positions: Words, sizes: Words, keys: Words) -> Words:
    own = draw(keys, positions)
    ranks = np.zeros_like(positions)
    for other in np.arange(int(sizes.max(initial=0)), dtype=np.uint64)[:, None]:
        ranks += (draw(keys, other) < own) & (other < sizes)
    return ranks


def _walk(positions: Words, shape: Words, keys: Words) -> Words:
    """Permute the grid, and again for whatever lands in its few spare cells.

    `shape` and `keys` hold either one entry for all positions or one for each.
    """
    values = _feistel(positions, shape, keys)
    while (spare := np.flatnonzero(values >= shape[0])).size:
        own = spare if keys.size > 1 else [0]
        values[spare] = _feistel(values[spare], shape[:, own], keys[own])
    return values


def _feistel(cells: Words, shape: Words, keys: Words) -> Words:
    _, left_size, right_size = shape
    left, right = np.divmod(cells, right_size)
    step, scratch = np.empty_like(cells), np.empty_like(cells)
    for round_key in draw(keys, _ROUNDS[:, None]):
        np.bitwise_xor(right, round_key, out=step)
        step *= _FIRST_MULTIPLIER
        step ^= np.right_shift(step, HALF_WORD, out=scratch)
        step *= _SECOND_MULTIPLIER
        step >>= HALF_WORD
        step *= left_size
        step >>= HALF_WORD
        left += step
        # The remainder without a division: the difference wraps to a huge word unless it is the answer.
        np.minimum(left, np.subtract(left, left_size, out=scratch), out=left)
        left, right, left_size, right_size = right, left, right_size, left_size
    permuted: Words = left * right_size + right
    return permuted
