"""Checking, copying and sharding the loader that a framework is to run."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any, cast

import torch.utils.data

from stoker._compat import datasets as hugging_face
from stoker.checks import group_rank, is_read_in_chunks
from stoker.loader import drawn_seed
from stoker.loader.data_loader import DataLoader
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.samplers import DistributedSampler, IndexedSampler, LateShard, SeededShuffle
from stoker.sampling.source import IndexSource
from stoker.state.user_states import takes_epoch

OPTIONS = tuple(
    name
    for name in inspect.signature(DataLoader.__init__).parameters
    if name not in inspect.signature(torch.utils.data.DataLoader.__init__).parameters
)


def check_is_stokers(loader: object) -> None:
    if not issubclass(type(loader), DataLoader):  # not isinstance: a prepared loader reports its inner class
        raise TypeError(
            "prepare() needs a stoker.DataLoader that no framework has prepared yet, "
            f"got a {type(loader).__module__}.{type(loader).__qualname__}"
        )


def copy_with(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy with other attributes. No constructor runs, so a subclass loses nothing."""
    copied = copy.copy(loader)
    vars(copied).update(attributes)
    return copied


def is_sharded(sampler: object) -> bool:
    """Whether it is one of Stoker's, and gives only one rank's shard."""
    return isinstance(sampler, IndexedSampler) and sampler.num_replicas > 1


def self_sharding(loader: Any) -> LateShard | None:
    """Its `Stream` or `BucketSampler`."""
    if is_read_in_chunks(loader.dataset):
        return cast(LateShard, loader.dataset)
    return IndexSource(loader.sampler, loader.batch_sampler, None).find(BucketSampler)


def has_own_share(loader: Any) -> bool:
    """Whether it is known to give this rank's data alone, which a framework must not shard."""
    if self_sharding(loader) is not None:
        return True
    return loader.uneven is not None and is_own_share(loader.dataset, loader.sampler, loader.batch_sampler)


def is_own_share(dataset: Any, sampler: Any = None, batch_sampler: Any = None) -> bool:
    """See `has_own_share`. Ranks that a framework deals a stream out to could not end unevenly."""
    if hugging_face.is_stream(dataset):
        return hugging_face.is_split_by_node(dataset)
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return True
    return (
        sampler is not None and (IndexSource(sampler, batch_sampler, None).rank_and_replicas or (0, 1))[1] > 1
    )


def shard_like(sharded: LateShard | None, sampler_arguments: Mapping[str, Any] | None) -> None:
    """Have it shard itself as the framework's `DistributedSampler` would, or else not at all.

    That differs from the process group under tensor parallelism, and for a trainer on one rank of a group.
    """
    if sharded is not None:
        given = sampler_arguments or {}
        shard = given.get("rank", 0), given.get("num_replicas", 1)
        sharded.framework_shard = None if shard == (group_rank() or (0, 1)) else shard


def repaired(rebuilt: DataLoader[Any], original: DataLoader[Any]) -> DataLoader[Any]:
    """A loader that Fabric or Lightning's Trainer has rebuilt around another sampler, with nothing lost.

    They drop the options of a subclass with `**kwargs`, and turn a seeded shuffle into a list.
    """
    if rebuilt is original:
        return original
    loader = copy_with(rebuilt, **{name: getattr(original, name) for name in (*OPTIONS, "num_workers")})
    injected: Any = loader.sampler
    is_wrapper = type(injected).__name__ == "DistributedSamplerWrapper"  # of either Lightning package
    wraps_shuffle = is_wrapper and type(original.sampler) is SeededShuffle
    # Without seed the order has to stay the one that torch's loader gets.
    if loader.seed is not None and (wraps_shuffle or type(injected) is torch.utils.data.DistributedSampler):
        shuffles = injected.shuffle or wraps_shuffle
        sampler = DistributedSampler(
            loader.dataset, injected.num_replicas, injected.rank, shuffles, loader.seed
        )
        sampler.follow(loader.seed)
        sampler.torch_seed, vars(loader)["sampler"] = injected.seed, sampler
        if loader.batch_sampler is not None:
            vars(loader.batch_sampler)["sampler"] = sampler
    return loader


def share_drawn_seed(loader: DataLoader[Any], world: int) -> None:
    """If the ranks share out its order. `world` is the framework's, which may run on one rank of a group."""
    if world > 1 and IndexSource(loader.sampler, loader.batch_sampler, None).rank_and_replicas:
        drawn_seed.share(loader, "lightning")


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    """As Lightning and Fabric do before each epoch, which leaves the dataset alone."""
    found = (
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    for sampler in {id(each): each for each in found}.values():
        if takes_epoch(sampler):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
