"""The batches of one epoch of a `BucketSampler`, or of its rest.

    1. Lay out what is left of the buckets in a line, the longest first.
    2. Cut the line into batches. A *step* is one batch for each rank, and these are neighbours.
    3. Shuffle the steps. The shortest stays last: it has the most samples to split among more ranks.
    4. In that order, each step takes its share of a bucket from the front of the bucket's own shuffle.

Up to 3 there are only counts, and a sample counts as its bucket's longest. So every epoch has equally many
steps. By 4, what any number of steps has taken is a count for each bucket, from which another plan can start.
The arithmetic is part of the stored format (docs/format.md).
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoker.sampling.buckets import Buckets
from stoker.sampling.permutation import Indices, Permutation, draw, fold_key, permute_each, shapes

_SUBSTITUTES = 16
_LEAST_CANDIDATES = 64


class Capacity(NamedTuple):
    """What one step can hold."""

    budget: float
    max_batch_size: int | None
    world: int


class CannotShare(ValueError):
    """The samples cannot be cut into equally many batches for each rank."""


class Line:
    """Samples in a row, known only by how many each bucket has, and how many of those a batch holds."""

    def __init__(self, buckets: Buckets, capacity: Capacity, taken: Sequence[int] = ()) -> None:
        left = buckets.counts - np.array(taken or 0)
        self.edges: list[int] = [0, *left.cumsum().tolist()]
        self.size, self._world = self.edges[-1], capacity.world
        most = min(capacity.max_batch_size or self.size, self.size)
        self.batch_sizes = [_fitting(each, capacity.budget, most) for each in buckets.longest.tolist()]

    def count_steps(self) -> int:
        steps = -(-self._count_batches(0) // self._world)
        if self.size < steps * self._world:
            cause = (
                "There are fewer samples than ranks: use fewer ranks"
                if steps == 1
                else "Too few of them fit in one batch: use fewer ranks, or a larger budget or max_batch_size"
            )
            raise CannotShare(
                f"{self.size} samples cannot give each of {self._world} ranks equally many batches without "
                f"repeating or dropping some. {cause}."
            )
        return steps

    def cut(self) -> Indices:
        """Where each batch begins, and then the end."""
        steps, world = self.count_steps(), self._world
        runs = [np.arange(run.start, run.stop, run.step) for run in self._full_batches(0)]
        starts = np.concatenate([*runs, [self.size]]).astype(np.int64, copy=False)
        if world == 1:
            return starts
        # Two steps are cut anew, since the last alone may have next to nothing.
        kept = max(steps - 2, 0) * world
        return np.append(starts[:kept], self._cut_evenly(int(starts[kept]), steps * world - kept))

    def _full_batches(self, begin: int) -> list[range]:
        """Where they begin, by bucket. The last of a bucket is filled up from those after it."""
        runs = []
        while begin < self.size:
            bucket = bisect_right(self.edges, begin) - 1
            runs.append(range(begin, self.edges[bucket + 1], self.batch_sizes[bucket]))
            begin += len(runs[-1]) * runs[-1].step
        return runs

    def _count_batches(self, begin: int) -> int:
        return sum(map(len, self._full_batches(begin)))

    def _cut_evenly(self, begin: int, batches: int) -> list[int]:
        """As `cut`, into that many batches which are about equally full."""
        starts = [begin]
        for following in reversed(range(batches)):
            starts.append(self._even_end(starts[-1], following))
        return starts

    def _even_end(self, begin: int, following: int) -> int:
        runs = self._full_batches(begin)
        needed = sum(map(len, runs[:-1])) + (self.size - runs[-1].start) / runs[-1].step
        latest = min(begin + runs[0].step, self.size - following)
        even = min(begin + math.ceil(runs[0].step * needed / (following + 1)), latest)
        ends = range(even, latest + 1)  # of which it takes the first that leaves no more than the rest hold
        return ends[bisect_left(ends, True, key=lambda end: self._count_batches(end) <= following)]


def _fitting(length: float, budget: float, most: int) -> int:
    size = int(min(budget / length, most)) if length else most
    return size - (size * length > budget)  # the quotient may have been rounded up


class BucketPlan:
    """The steps that hold each sample once, but for those that are `taken` from each bucket.

    `key` is the seed and the epoch, or None for no shuffle.
    """

    def __init__(
        self, buckets: Buckets, capacity: Capacity, key: tuple[int, int] | None, taken: Sequence[int] = ()
    ) -> None:
        line = self._line = Line(buckets, capacity, taken)
        self._buckets, self._world, self._starts = buckets, capacity.world, line.cut()
        self._taken = np.array(taken or [0] * len(buckets), dtype=np.int64)
        step_edges, edges = self._starts[:: self._world], np.array(line.edges)
        self.steps = len(step_edges) - 1
        self._order, self._keys = np.arange(self.steps), None
        if key is not None:
            shuffled = self._order[:-1]
            shuffled[:] = Permutation(len(shuffled), *key, sum(taken)).take(shuffled)
            self._keys = draw(np.array([fold_key(*key)], np.uint64), np.arange(len(buckets), dtype=np.uint64))
            self._shapes = shapes(buckets.counts.tolist())
        turns = np.empty_like(self._order)
        turns[self._order] = np.arange(self.steps)

        # A share is the part of the line that one step has of one bucket.
        bounds = np.insert(step_edges, step_edges.searchsorted(edges), edges)
        sizes = np.diff(bounds)
        self._begins, self._sizes = bounds[:-1][sizes > 0], sizes[sizes > 0]
        self._bucket = np.searchsorted(edges, self._begins, side="right") - 1
        self._turn = turns[np.searchsorted(step_edges, self._begins, side="right") - 1]
        served = (self._bucket * self.steps + self._turn).argsort()
        self._place = np.empty_like(self._begins)  # in its bucket's shuffle
        self._place[served] = self._sizes[served].cumsum() - self._sizes[served]
        self._place += (self._taken - edges[:-1])[self._bucket]

    def taken_after(self, steps: int) -> tuple[int, ...]:
        """The samples of each bucket that are gone once all ranks have had that many steps."""
        taken, is_done = self._taken.copy(), self._turn < steps
        np.add.at(taken, self._bucket[is_done], self._sizes[is_done])
        return tuple(taken.tolist())

    def batches(self, rank: int, begin: int, end: int) -> list[list[int]]:
        """That rank's, for the steps from `begin` up to `end`."""
        numbers = self._order[begin:end] * self._world + rank
        starts, sizes = self._starts[numbers], self._starts[numbers + 1] - self._starts[numbers]
        ends = sizes.cumsum()
        in_line = np.repeat(starts - ends + sizes, sizes) + np.arange(sizes.sum())
        shares = np.searchsorted(self._begins, in_line, side="right") - 1
        bucket, places = self._bucket[shares], self._place[shares] + in_line - self._begins[shares]
        if self._keys is not None:
            shape = self._shapes.take(bucket, axis=1)
            places = permute_each(places.view(np.uint64), shape, self._keys[bucket]).view(np.int64)
        indices = self._buckets.members[self._buckets.edges[bucket] + places].tolist()
        return [indices[first:stop] for first, stop in pairwise([0, *ends.tolist()])]

    def substitutes(self, rank: int, step: int) -> list[int]:
        """Some samples of like length, any of which keeps that batch within the budget."""
        line, edges, number = self._line, self._buckets.edges, int(self._order[step]) * self._world + rank
        begin, end = self._starts[number : number + 2].tolist()
        bucket = bisect_right(line.edges, begin) - 1
        stop = min(max(edges[bucket + 1], edges[bucket] + _LEAST_CANDIDATES), edges[-1])
        longest_that_fits = edges[bisect_left(line.batch_sizes, end - begin)]
        first = max(min(edges[bucket], stop - _LEAST_CANDIDATES), longest_that_fits)
        candidates = self._buckets.members[first:stop]
        # Evenly spaced, since neighbours in a dataset tend to be bad together.
        count = min(_SUBSTITUTES, len(candidates))
        places = np.arange(count) * len(candidates) // count + fold_key(step, number) % len(candidates)
        chosen: list[int] = candidates[places % len(candidates)].tolist()
        return chosen
