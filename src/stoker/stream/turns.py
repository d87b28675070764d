"""Which partition each rank takes its next sample from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from stoker.sampling.permutation import Indices


class Turns:
    """The partition, and the index in it, of each rank's sample at each turn.

    Where the world size divides the partitions, the ranks go round them together, so a global batch is the
    same on any such size. On any other, each rank has an equal stretch of them, and shares those at its
    ends. Either way all partitions move at one speed, and after any turn each has been read with no gap.

    Args:
        totals: The samples taken from each partition before the first turn.
        slot: The turns of all ranks before it.
        world: The number of ranks.
    """

    def __init__(self, totals: Sequence[int], slot: int, world: int) -> None:
        self._totals, count = np.array(totals, np.int64), len(totals)
        common = math.gcd(count, world)
        self._period, self._each = count // common, world // common  # turns, and samples of a partition
        turns, ranks = np.arange(self._period)[:, None], np.arange(world)
        if common == world:
            self._table = (slot + turns * world + ranks) % count
        else:
            self._table = (ranks * count + (slot // world + turns) * world % count) // world
        offsets = np.empty(self._table.size, np.int64)
        offsets[self._table.argsort(axis=None, kind="stable")] = np.arange(offsets.size) % self._each
        self._first = self._totals[self._table] + offsets.reshape(self._table.shape)

    def partitions_of(self, rank: int) -> list[int]:
        return list(dict.fromkeys(self._table[:, rank].tolist()))

    def take(self, rank: int, start: int, stop: int) -> tuple[Indices, Indices]:
        """The partitions and the indices of some turns."""
        periods, turns = np.divmod(np.arange(start, stop), self._period)
        return self._table[turns, rank], self._first[turns, rank] + periods * self._each

    def totals(self, turns: int) -> Indices:
        """After that many turns of every rank."""
        periods, rest = divmod(turns, self._period)
        begun = np.bincount(self._table[:rest].ravel(), minlength=len(self._totals))
        totals: Indices = self._totals + periods * self._each + begun
        return totals

    def needed(self, samples: int, lengths: Mapping[int, int]) -> Indices:
        """The turns that each rank needs for that many samples, if some partitions have these lengths."""
        limits = np.full(len(self._totals), 1 << 62)
        limits[list(lengths)] = list(lengths.values())
        there = np.maximum(0, -((self._first - limits[self._table]) // self._each))
        turns = np.full(self._table.shape[1], samples)
        while True:
            rounds = self._rounds(turns)
            missing = (samples - np.minimum(rounds, there).sum(axis=0)) * (rounds < there).any(axis=0)
            if not missing.any():
                return turns
            turns += missing

    def frontier(self, turns: Indices) -> tuple[Indices, Indices]:
        """After those turns: each partition's first sample that is left, and one past the last taken."""
        following = self._first + (rounds := self._rounds(turns)) * self._each
        low, high = np.full(len(self._totals), 1 << 62), self._totals.copy()
        np.minimum.at(low, self._table, following)
        np.maximum.at(high, self._table[rounds > 0], following[rounds > 0] - self._each + 1)
        return low, high

    def _rounds(self, turns: Indices) -> Indices:
        """How often each turn of the period has come."""
        rounds: Indices = turns // self._period + (np.arange(self._period)[:, None] < turns % self._period)
        return rounds
