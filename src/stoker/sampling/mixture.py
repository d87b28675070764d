"""Sampling from several datasets in given proportions, computed by index.

All epochs are stretches of one endless stream. A binary tree over the sources sends each place in the stream
to a source and counts that source's earlier draws; the count picks a cycle and a position in that cycle's
shuffle. The arithmetic is part of the stored format (docs/format.md).
"""

from __future__ import annotations

import hashlib
import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from stoker.checks import checked_int
from stoker.sampling.permutation import (
    HALF_WORD,
    MAX_SIZE,
    Indices,
    Order,
    Words,
    checked_positions,
    draw,
    fold_key,
    permute_each,
    shapes,
)
from stoker.sampling.samplers import IndexedSampler, Scalar
from stoker.sampling.shard import check_share
from stoker.state.progress import MixtureState

_WHOLE = 2**32  # A node's share is a fraction of this.
_LOW_HALF = np.uint64(_WHOLE - 1)
_ONE = np.uint64(1)
_SHOWN = 6  # Values that an identity spells out before it resorts to a digest.


class MixtureSampler(IndexedSampler):
    """Indices into the concatenation of `sources` (datasets or sizes), in the proportions of `weights`.

    A source repeats no sample before it has given all, across epochs too. A loader's state may be loaded with
    other weights, and each source then goes on from where it was.

    Args:
        sources: The datasets, or their sizes, in the order in which they are concatenated.
        weights: Each source's share of the samples. They need not add up to 1.
        num_samples: The length of an epoch over all ranks; by default, the sum of the sizes.
        seed: Of the order. It must be equal on all ranks.
        num_replicas: The number of ranks; by default the process group's, or 1.
        rank: This process's rank; by default the process group's, or 0.

    Example:
        >>> sampler = stoker.MixtureSampler([web, code], weights=[0.7, 0.3])
        >>> loader = stoker.DataLoader(ConcatDataset([web, code]), 32, sampler=sampler, seed=0)
    """

    def __init__(
        self,
        sources: Iterable[Dataset[Any] | Sized | int],
        weights: Iterable[float],
        num_samples: int | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.sizes = _checked_sizes(sources)
        self._weights = _checked_weights(weights, self.sizes)
        self.num_samples = checked_int("num_samples", sum(self.sizes) if num_samples is None else num_samples)
        if not 1 <= self.num_samples <= MAX_SIZE:
            raise ValueError(
                f"num_samples is {num_samples}; use 1 to 2**62, or None for the sum of the sizes"
            )
        self.seed = checked_int("seed", seed)
        self.rank, self.num_replicas = self._resolve_rank(rank, num_replicas)
        check_share(self.rank, self.num_replicas, self.uneven)

        exact_weights = [Fraction(weight) for weight in self.weights]
        total, shares = sum(exact_weights), _left_shares(self.weights)
        self._stream = _Stream(self.sizes, shares, self.seed)
        self.state = MixtureState(self.weights, (0,) * len(self.sizes))  # a loader's load replaces it
        self._identity: dict[str, Scalar] = {
            "sampler length": self.num_samples,
            "sampler seed": self.seed,
            "source sizes": _summary([str(size) for size in self.sizes], self.sizes),
            "weights": _summary([f"{float(weight / total):.6g}" for weight in exact_weights], shares),
        }

    @property
    def weights(self) -> tuple[float, ...]:
        return self._weights

    @weights.setter
    def weights(self, weights: object) -> None:
        raise AttributeError(
            "A MixtureSampler's weights are fixed. To change them, make a new sampler and loader, and load "
            "the old loader's state_dict() into that."
        )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self._checked_epoch(epoch)

    def order(self, epoch: int) -> Order:
        offsets = np.array(self.state.offsets, dtype=np.int64).view(np.uint64)
        return _Stretch(
            self._stream, self._checked_epoch(epoch) * self.num_samples, self.num_samples, offsets
        )

    def has_sources_of(self, other: MixtureSampler) -> bool:
        """The two differ in their weights at most."""
        return (self.sizes, self.num_samples, self.seed) == (other.sizes, other.num_samples, other.seed)

    def has_weights(self, weights: Sequence[float]) -> bool:
        """Or weights in the same ratios."""
        return _left_shares(weights) == _left_shares(self.weights)

    def state_after(self, earlier: MixtureState, epoch: int, position: int = 0) -> MixtureState:
        """The state with which each source goes on from where `earlier` had it, at that point."""
        place = epoch * self.num_samples + min(position, self.num_samples)
        before = _Stream(self.sizes, _left_shares(earlier.weights), self.seed)
        counts = zip(
            earlier.offsets, before.draws_before(place), self._stream.draws_before(place), strict=False
        )
        return MixtureState(self.weights, tuple(offset + was - now for offset, was, now in counts))

    def identity(self) -> dict[str, Scalar]:
        return dict(self._identity)

    def _checked_epoch(self, epoch: int) -> int:
        epoch, last = checked_int("epoch", epoch), 2**63 // self.num_samples - 1
        if not 0 <= epoch <= last:
            raise ValueError(f"epoch is {epoch}; a mixture's epochs follow one another, so use 0 to {last}")
        return epoch


@dataclass
class _Stretch:
    """The part of a mixture's endless stream that is one epoch."""

    stream: _Stream
    begin: int
    size: int
    offsets: Words  # added to each source's count of draws

    def take(self, positions: Indices) -> Indices:
        return self.stream.take(checked_positions(positions, self.size) + np.uint64(self.begin), self.offsets)


class _Stream:
    """The tree is a heap: node 1 is the root, and node n has the children 2n and 2n + 1."""

    def __init__(self, sizes: tuple[int, ...], shares: list[int], seed: int) -> None:
        self._leaves = len(shares)
        self._shares = np.array(shares, dtype=np.uint64)
        self._block_lengths = np.array([_block_length(share) for share in shares], dtype=np.uint64)
        nodes = np.arange(2 * self._leaves, dtype=np.uint64)
        self._keys = draw(np.array([fold_key(seed)], dtype=np.uint64), nodes)
        self._shapes = shapes(list(sizes))
        self._starts = np.array([0, *accumulate(sizes)], dtype=np.int64)

    def take(self, places: Words, offsets: Words) -> Indices:
        nodes, counts = np.ones(len(places), dtype=np.int64), places
        for _ in range(self._leaves.bit_length() - 1):
            nodes, counts = self._descend(nodes, counts)
        sources = nodes - self._leaves
        shape = self._shapes.take(sources, axis=1)
        cycles, positions = np.divmod(counts + offsets[sources], shape[0])
        within = permute_each(positions, shape, draw(self._keys[nodes], cycles))
        return self._starts[sources] + within.view(np.int64)

    def draws_before(self, place: int) -> list[int]:
        """For each leaf of the tree."""
        counts = np.array([place], dtype=np.uint64)
        while len(counts) < self._leaves:
            children, arrivals = self._descend(np.arange(len(counts), 2 * len(counts)), counts)
            lefts = np.where(children % 2, counts - arrivals, arrivals)
            counts = np.stack([lefts, counts - lefts], axis=1).ravel()
        draws: list[int] = counts.tolist()
        return draws

    def _descend(self, nodes: Indices, counts: Words) -> tuple[Indices, Words]:
        """Send the `count`-th arrival at each node to a child, and count the child's earlier arrivals.

        A fixed interleave would fall in step with the round-robin sharding and starve some ranks of a source.
        So arrivals come in short blocks, whose quota and phase are both random: every arrival goes left with
        exactly the node's share as its probability, and yet the running total never drifts.
        """
        shares, lengths, keys = self._shares[nodes], self._block_lengths[nodes], self._keys[nodes]
        blocks, offsets = np.divmod(counts, lengths)
        noise, begins = draw(keys, blocks), counts - offsets
        before = _scale(begins, shares, noise)
        quotas = _scale(begins + lengths, shares, draw(keys, blocks + _ONE)) - before
        phases = (noise >> HALF_WORD) * lengths >> HALF_WORD
        in_block, remainders = np.divmod(offsets * quotas + phases, lengths)
        lefts = before + in_block
        goes_right = remainders + quotas < lengths
        return 2 * nodes + goes_right, np.where(goes_right, counts - lefts, lefts)


def _scale(counts: Words, shares: Words, noise: Words) -> Words:
    """`counts * shares / 2**32`, rounded at random by the low half of `noise`, without overflow."""
    low = (counts & _LOW_HALF) * shares + (noise & _LOW_HALF)
    scaled: Words = (counts >> HALF_WORD) * shares + (low >> HALF_WORD)
    return scaled


def _block_length(share: int) -> int:
    """The shortest block that owes each side a whole arrival, so that random rounding cannot overdraw it."""
    smaller = min(share, _WHOLE - share)
    return -(-_WHOLE // smaller) if smaller else 1


def _left_shares(weights: Sequence[float]) -> list[int]:
    """For each inner node, the part of its weight that lies under its left child."""
    leaves = 1 << (len(weights) - 1).bit_length()
    totals = [Fraction(0)] * leaves + list(map(Fraction, weights)) + [Fraction(0)] * (leaves - len(weights))
    shares = [0] * leaves
    for node in range(leaves - 1, 0, -1):
        left, right = totals[2 * node : 2 * node + 2]
        totals[node] = left + right
        if left and right:
            shares[node] = min(max(round(_WHOLE * left / totals[node]), 1), _WHOLE - 1)
        elif left:
            shares[node] = _WHOLE
    return shares


def _summary(shown: list[str], exact: Iterable[int]) -> str:
    digest = hashlib.blake2b(",".join(map(str, exact)).encode(), digest_size=8).hexdigest()
    more = f" and {len(shown) - _SHOWN} more" if len(shown) > _SHOWN else ""
    return f"{', '.join(shown[:_SHOWN])}{more} (digest {digest})"


def _checked_sizes(sources: Iterable[Any]) -> tuple[int, ...]:
    if isinstance(sources, Dataset | Mapping) or not isinstance(sources, Iterable):
        raise TypeError(f"sources is of type {type(sources).__name__}; use a list of datasets or sizes")
    sizes = tuple(_size_of(number, source) for number, source in enumerate(sources))
    if not sizes:
        raise ValueError("sources is empty; use at least one dataset or size")
    if sum(sizes) > MAX_SIZE:
        raise ValueError(f"the sources hold {sum(sizes)} samples; use at most 2**62")
    return sizes


def _size_of(number: int, source: Any) -> int:
    if isinstance(source, IterableDataset):
        raise ValueError(
            f"sources[{number}] is an iterable dataset, which has no indices; use a map-style one"
        )
    # The length comes first, because a tensor of one sample also converts to an int.
    if isinstance(source, Sized) and not isinstance(source, str) and getattr(source, "ndim", None) != 0:
        return len(source)
    return _checked_size(f"sources[{number}]", source, "a dataset with a length, or an int")


def _checked_size(label: str, value: Any, advice: str) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{label} is of type {type(value).__name__}; use {advice}") from None
    if size < 0:
        raise ValueError(f"{label} is {size}; use a size of 0 or more")
    return size


def _checked_weights(weights: Iterable[float], sizes: tuple[int, ...]) -> tuple[float, ...]:
    if isinstance(weights, Mapping | str) or not isinstance(weights, Iterable):
        raise TypeError(
            f"weights is of type {type(weights).__name__}; use a list of one number for each source"
        )
    values = tuple(float(weight) for weight in weights)
    if len(values) != len(sizes):
        raise ValueError(
            f"got {len(values)} weights for {len(sizes)} sources; use one weight for each source"
        )
    for number, (weight, size) in enumerate(zip(values, sizes, strict=True)):
        if not math.isfinite(weight) or weight < 0:
            raise ValueError(f"weights[{number}] is {weight}; use a finite weight of 0 or more")
        if weight and not size:
            raise ValueError(f"sources[{number}] is empty but has weight {weight}; use a weight of 0 for it")
    if not any(values):
        raise ValueError("all weights are 0; use a positive weight for at least one source")
    return values


class ConcatIndices:
    """Maps an index into concatenated datasets to the dataset's number and the index within it.

    Args:
        sizes: The length of each dataset.

    Example:
        >>> stoker.ConcatIndices([3, 5])[4]
        (1, 1)
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        advice = "an int, such as len(dataset)"
        self.sizes = tuple(_checked_size(f"sizes[{place}]", size, advice) for place, size in enumerate(sizes))
        self._starts = [0, *accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[int, int]:
        index = operator.index(index)
        if not 0 <= index < self._starts[-1]:
            raise IndexError(f"index {index} is outside a concatenation of {self._starts[-1]} samples")
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]
