"""Samplers whose epochs are computed by index, so that a loader can seek in them and shard them anew."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from typing import Any, cast

import torch.utils.data
from torch.utils.data import BatchSampler, Dataset, Sampler

from stoker.call_context import derived_seed
from stoker.checks import checked_int, group_rank
from stoker.sampling.counted import CountedEpochs
from stoker.sampling.permutation import Identity, Indices, Order, Permutation
from stoker.sampling.shard import Shard, Uneven, check_share

Scalar = str | int | float | bool | None


class IndexedSampler(Sampler[int], ABC):
    """A sampler that is one rank's share of `order(epoch)`."""

    epoch: int = 0
    rank: int = 0
    num_replicas: int = 1
    uneven: Uneven = "pad"
    torch_seed: int | None = None  # of a framework's sampler that it stands in for; see `TorchShuffle`
    loaders_seed: int | None = None  # if its own is made from that
    data_seed: int | None = None  # a framework's, which goes into that too
    _found_no_group = False  # and so took itself for the only rank

    @abstractmethod
    def order(self, epoch: int) -> Order:
        """The whole of that epoch, equal on all ranks."""

    @abstractmethod
    def identity(self) -> dict[str, Scalar]:
        """All that determines `order` besides the epoch. Checkpoints save and compare it."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = checked_int("epoch", epoch)

    def follow(self, loaders_seed: int) -> None:
        seed = self.loaders_seed = int(loaders_seed)
        self.seed = seed if self.data_seed is None else derived_seed(seed, "data_seed", self.data_seed)

    def check_ranks(self) -> None:
        """For a loader that reads it directly. A framework that wraps it does the sharding itself."""
        if self._found_no_group and self.num_replicas == 1 and (group_rank() or (0, 1))[1] > 1:
            raise ValueError(
                f"This {type(self).__name__} was made before the process group, so every rank would load the "
                "same samples; make it after init_process_group(), or pass both num_replicas and rank"
            )

    def __iter__(self) -> Iterator[int]:
        return iter(self._shard())

    def __len__(self) -> int:
        return len(self._shard())

    def _resolve_rank(self, rank: int | None, num_replicas: int | None) -> tuple[int, int]:
        self._found_no_group = num_replicas is None and group_rank() is None
        return resolve_rank(rank, num_replicas)

    def _shard(self) -> Shard:
        return Shard(self.order(self.epoch), self.rank, self.num_replicas, self.uneven)


class LateShard:
    """Something that shards its data itself, and looks for its rank only when it is read.

    So it may be made before the process group, which a framework makes late.
    """

    framework_shard: tuple[int, int] | None = None  # an integration's data-parallel rank and world size

    def __init__(self, rank: int | None, num_replicas: int | None) -> None:
        self._rank = rank
        self._world = None if num_replicas is None else checked_int("num_replicas", num_replicas, 1)
        if rank is not None and self._world is not None:
            check_share(checked_int("rank", rank), self._world, "keep")

    def shard(self, assumed: tuple[int, int] | None = None) -> tuple[int, int]:
        """The rank and the world size. `assumed` stands in for the process group's."""
        rank, world = self._rank, self._world
        if self.framework_shard and rank is None and world is None:
            return self.framework_shard
        if assumed:
            rank, world = assumed[0] if rank is None else rank, world or assumed[1]
        rank, world = resolve_rank(rank, world)
        check_share(rank, world, "keep")
        return rank, world


class SeededShuffle(CountedEpochs, IndexedSampler):
    """The sampler of `DataLoader(shuffle=True, seed=...)`."""

    def __init__(self, data_source: Sized, seed: int) -> None:
        self.data_source = data_source
        self.follow(checked_int("seed", seed))

    def order(self, epoch: int) -> Order:
        return Permutation(len(self.data_source), self.seed, epoch)

    def identity(self) -> dict[str, Scalar]:
        return _shuffle_identity(len(self.data_source), shuffle=True, seed=self.seed)


class DistributedSampler(IndexedSampler, torch.utils.data.DistributedSampler[int]):
    """torch's `DistributedSampler`, with a shuffle computed by index and a checkpoint for any world size.

    Args:
        dataset: Anything with a length.
        num_replicas: The number of ranks; by default the process group's, or 1.
        rank: This process's rank; by default the process group's, or 0.
        shuffle: Whether each epoch has an order of its own.
        seed: Of the shuffle. It must be equal on all ranks.
        drop_last: The same as `uneven="drop"`.
        uneven: For a dataset that does not divide evenly: "pad" repeats a few samples, "drop" leaves a few
            out, and "keep" gives each exactly once, so that some ranks get one sample fewer.

    Example:
        >>> loader = stoker.DataLoader(dataset, 32, sampler=stoker.DistributedSampler(dataset), seed=0)
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        uneven: Uneven = "pad",
    ) -> None:
        rank, num_replicas = self._resolve_rank(rank, num_replicas)
        check_share(rank, num_replicas, uneven)
        if drop_last and uneven == "keep":
            raise ValueError(
                'drop_last=True drops the samples that uneven="keep" keeps; use only one of them'
            )
        self.uneven = "drop" if drop_last else uneven
        seed = checked_int("seed", seed)
        super().__init__(
            cast("Dataset[Any]", dataset), num_replicas, rank, shuffle, seed, drop_last=self.uneven == "drop"
        )
        if self.uneven == "keep":
            self.num_samples = len(self._shard())
            self.total_size = self._size()

    def order(self, epoch: int) -> Order:
        return Permutation(self._size(), self.seed, epoch) if self.shuffle else Identity(self._size())

    def identity(self) -> dict[str, Scalar]:
        return _shuffle_identity(self._size(), shuffle=bool(self.shuffle), seed=self.seed)

    def _size(self) -> int:
        return len(cast(Sized, self.dataset))


class TorchShuffle:
    """The order of torch's `DistributedSampler` and of Accelerate's shuffle: `seed` includes the epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self._indices = torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")

    def take(self, positions: Indices) -> Indices:
        return self._indices.numpy()[positions]


class GatheredBatches(BatchSampler):
    """Batches of an `IndexedSampler` that are gathered from all ranks, so a loader puts the padding last."""


def _shuffle_identity(size: int, *, shuffle: bool, seed: int) -> dict[str, Scalar]:
    return {"sampler length": size, "shuffle": shuffle, "sampler seed": seed if shuffle else None}


def resolve_rank(rank: int | None, num_replicas: int | None) -> tuple[int, int]:
    """Fill in what is None from the default process group; without one, this is the only rank."""
    grouped = group_rank()
    remedy = "call torch.distributed.init_process_group() first, or pass both num_replicas and rank"
    if num_replicas is None:
        launched = os.environ.get("WORLD_SIZE", "").strip()
        if not grouped and launched.isdecimal() and int(launched) > 1:
            raise ValueError(
                f"WORLD_SIZE is {launched} but there is no process group, so every rank would load the same "
                f"samples; {remedy}"
            )
        num_replicas = grouped[1] if grouped else 1
    num_replicas = checked_int("num_replicas", num_replicas)
    if rank is None:
        if not grouped and num_replicas > 1:
            raise ValueError(f"num_replicas is {num_replicas} but this process's rank is unknown; {remedy}")
        rank = grouped[0] if grouped else 0
    return checked_int("rank", rank), num_replicas
