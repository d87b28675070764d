"""`stoker.BucketSampler`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from stoker._compat import callers
from stoker.checks import checked_int
from stoker.sampling.bucket_plan import BucketPlan, Capacity, Line
from stoker.sampling.buckets import Buckets, checked_lengths
from stoker.sampling.samplers import CountedEpochs, LateShard, Scalar

_STEPS_AT_ONCE = 64


class BucketSampler(CountedEpochs, LateShard, Sampler[list[int]]):
    """A batch sampler that puts samples of like length together, as many as fit in a budget.

    Each sample comes exactly once an epoch, and all ranks get equally many batches. Each pass is the next
    epoch until `set_epoch` is called. A loader's state loads on any rank, world size and budget.

    Args:
        lengths: Each sample's length, in tokens, frames or seconds: a list, an array, a tensor or a column.
        budget: The most that a batch's number of samples times its longest length may be, on one rank.
        max_batch_size: The most samples in a batch, however short they are.
        shuffle: Whether each epoch has batches of its own. With False the longest come first.
        seed: Of the shuffle. It must be equal on all ranks.
        num_replicas: The number of ranks; by default the framework's or the process group's, or 1.
        rank: This process's rank; by default the framework's or the process group's, or 0.

    Example:
        >>> sampler = stoker.BucketSampler(dataset["seconds"], budget=200)
        >>> loader = stoker.DataLoader(dataset, batch_sampler=sampler, collate_fn=pad, seed=0)
    """

    def __init__(
        self,
        lengths: Iterable[float],
        budget: float,
        *,
        max_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        LateShard.__init__(self, rank, num_replicas)
        if not isinstance(shuffle, bool):
            raise TypeError(f"shuffle must be True or False, got {shuffle!r:.80}")
        self.budget, self.max_batch_size = budget, max_batch_size
        self.shuffle, self.seed = shuffle, checked_int("seed", seed)
        self.next_loaders_epoch = 0  # a new loader goes on after the latest pass of an earlier one
        values, limit = checked_lengths(lengths), _checked_budget(budget)
        if not len(values):
            raise ValueError("lengths is empty, so there are fewer samples than ranks")
        if len(over := np.flatnonzero(values > limit)):
            others = f", as are {len(over) - 1} others, up to {values.max():g}" if len(over) > 1 else ""
            raise ValueError(
                f"lengths[{over[0]}] is {values[over[0]]:g}, which is over the budget of {limit:g}{others}. "
                "Raise the budget, or leave out or shorten such samples."
            )
        self.samples, self.buckets = len(values), Buckets(values)
        world = self._world or 1
        with suppress(ValueError):  # a framework has yet to make the process group; each pass checks again
            world = self.num_replicas
        self._count_steps(world)

    @property
    def rank(self) -> int:
        return self.shard()[0]

    @property
    def num_replicas(self) -> int:
        return self.shard()[1]

    @property
    def sampler(self) -> BucketSampler:
        """Itself. Lightning and Accelerate call `set_epoch` on a batch sampler's `sampler`."""
        return self

    def __len__(self) -> int:
        _, world, copies = self._share(callers.accelerate_dealer())
        return self._count_steps(world) * copies

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that an iterator which is never read counts for nothing: torch makes one.
        rank, world, copies = self._share(callers.accelerate_dealer())
        plan = self.plan(self.epoch, self.capacity(world))
        self.epoch += not self.is_set
        for begin in range(0, plan.steps, _STEPS_AT_ONCE):
            for batch in plan.batches(rank, begin, begin + _STEPS_AT_ONCE):
                yield from [batch] * copies

    def capacity(self, world: int) -> Capacity:
        """By the present attributes, which the trainer may have changed."""
        budget, most = _checked_budget(self.budget), self.max_batch_size
        if (longest := self.buckets.longest[0]) > budget:
            raise ValueError(f"The longest length is {longest:g}, which is over the budget of {budget:g}")
        return Capacity(budget, None if most is None else checked_int("max_batch_size", most, 1), world)

    def plan(self, epoch: int, capacity: Capacity, taken: Sequence[int] = ()) -> BucketPlan:
        return BucketPlan(self.buckets, capacity, (self.seed, epoch) if self.shuffle else None, taken)

    def identity(self) -> dict[str, Scalar]:
        """All that determines the buckets' orders besides the epoch. Checkpoints save and compare it."""
        return {
            "sampler length": self.samples,
            "digest of the lengths": self.buckets.digest,
            "shuffle": self.shuffle,
            "sampler seed": self.seed if self.shuffle else None,
        }

    def _count_steps(self, world: int) -> int:
        return Line(self.buckets, self.capacity(world)).count_steps()

    def _share(self, dealer: tuple[int, int] | None) -> tuple[int, int, int]:
        """The rank, the world size, and how many times each batch is given.

        Under torch's loader, Accelerate keeps one batch in every `world`. So it gets that many of each.
        """
        return (*self.shard(dealer), dealer[1] if dealer else 1)


def _checked_budget(budget: Any) -> float:
    number = budget.item() if getattr(budget, "ndim", None) == 0 else budget
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"budget must be a number, in the unit of the lengths, got {budget!r:.80}")
    if not 0 < float(number) < math.inf:
        raise ValueError(f"budget must be a finite number above 0, got {number}")
    return float(number)
