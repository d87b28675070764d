"""`stoker.BucketSampler`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from stoker._compat import callers
from stoker.checks import checked_int
from stoker.errors import mismatch
from stoker.sampling.bucket_plan import BucketPlan, Capacity, Line
from stoker.sampling.buckets import Buckets, checked_lengths
from stoker.sampling.counted import CountedEpochs
from stoker.sampling.samplers import LateShard, Scalar

_STEPS_AT_ONCE = 64


class BucketSampler(CountedEpochs, LateShard, Sampler[list[int]]):
    """A batch sampler that puts samples of like length together, as many as fit in a budget.

    Each sample comes exactly once an epoch, and all ranks get equally many batches. Each pass is the next
    epoch until `set_epoch` is called. A loader's state loads on any rank, world size and budget.

    Args:
        lengths: Each sample's length, in tokens, frames or seconds: a list, an array, a tensor or a column.
        budget: The most that a batch's number of samples times its longest length may be. It is for one
            rank, and must be equal on all.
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
            raise ValueError("lengths is empty; each rank needs at least one sample")
        if len(over := np.flatnonzero(values > limit)):
            others = f", as are {len(over) - 1} others, up to {values.max()}" if len(over) > 1 else ""
            raise ValueError(
                f"lengths[{over[0]}] is {values[over[0]]}, which is over the budget of {limit}{others}. "
                "Raise the budget, or leave out or shorten such samples."
            )
        self.num_samples, self.buckets = len(values), Buckets(values)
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
    def sampler(self) -> SimpleNamespace:
        """Lightning and Accelerate call `set_epoch` on a batch sampler's `sampler`, so this has that."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def __len__(self) -> int:
        _, world, copies = self._share()
        return self._count_steps(world) * copies

    def __iter__(self) -> Iterator[list[int]]:
        return _Pass(self, *self._share())

    def capacity(self, world: int) -> Capacity:
        """By the present attributes, which the trainer may have changed."""
        budget, most = _checked_budget(self.budget), self.max_batch_size
        if (longest := self.buckets.longest[0]) > budget:
            raise ValueError(f"The longest length is {longest}, which is over the budget of {budget}")
        return Capacity(budget, None if most is None else checked_int("max_batch_size", most, 1), world)

    def plan(self, epoch: int, capacity: Capacity, taken: Sequence[int] = ()) -> BucketPlan:
        return BucketPlan(self.buckets, capacity, (self.seed, epoch) if self.shuffle else None, taken)

    def identity(self) -> dict[str, Scalar]:
        """All that determines the buckets' orders besides the epoch. Checkpoints save and compare it."""
        return {
            "sampler length": self.num_samples,
            "digest of the lengths": self.buckets.digest,
            "shuffle": self.shuffle,
            "sampler seed": self.seed if self.shuffle else None,
        }

    def _count_steps(self, world: int) -> int:
        return Line(self.buckets, self.capacity(world)).count_steps()

    def _share(self) -> tuple[int, int, int]:
        """The rank, the world size, and how many times each batch is given.

        Under torch's loader, Accelerate keeps one batch in every `world`. So it gets that many of each.
        """
        dealer = callers.accelerate_dealer(self)
        return (*self.shard(dealer), dealer[1] if dealer else 1)


class _Pass(Iterator[list[int]]):
    """A pass under another library's loader. Its state is for those that save one, as torchdata's does.

    It takes its epoch only when it is first read, since torch makes an iterator that it never uses.
    """

    def __init__(self, sampler: BucketSampler, rank: int, world: int, copies: int) -> None:
        self._sampler, self._rank, self._copies = sampler, rank, copies
        self._capacity, self._epoch, self._given = sampler.capacity(world), sampler.epoch, 0
        self._batches: Iterator[list[int]] | None = None

    def __next__(self) -> list[int]:
        if self._batches is None:
            self._batches = self._open(self._sampler.epoch)
        batch = next(self._batches)
        self._given += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "batches": self._given, "sampler": self._arguments()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["batches"] and state["sampler"] != self._arguments():
            advice = "With stoker.DataLoader, the budget and the number of ranks may change."
            raise mismatch("the BucketSampler", state["sampler"], self._arguments(), advice)
        self._epoch, self._given, self._batches = state["epoch"], state["batches"], None
        if self._given:
            self._batches = self._open(self._epoch)
        elif not self._sampler.is_set:
            self._sampler.epoch = self._epoch

    def _arguments(self) -> dict[str, Any]:
        return {**self._sampler.identity(), **self._capacity._asdict()}

    def _open(self, epoch: int) -> Iterator[list[int]]:
        """From the batch after those that it has given."""
        sampler, rank, copies, self._epoch = self._sampler, self._rank, self._copies, epoch
        plan, (first, skipped) = sampler.plan(epoch, self._capacity), divmod(self._given, copies)
        if not sampler.is_set:
            sampler.epoch = epoch + 1
        steps = range(first, plan.steps, _STEPS_AT_ONCE)
        batches = chain.from_iterable(plan.batches(rank, step, step + _STEPS_AT_ONCE) for step in steps)
        return islice((batch for batch in batches for _ in range(copies)), skipped, None)


def _checked_budget(budget: Any) -> float:
    number = budget.item() if getattr(budget, "ndim", None) == 0 else budget
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"budget must be a number, in the unit of the lengths, got {budget!r:.80}")
    if not 0 < float(number) < math.inf:
        raise ValueError(f"budget must be a finite number above 0, got {number}")
    return float(number)
