"""Checking, copying and sharding the loader that a framework is to run."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch.utils.data

from stoker.loader.data_loader import DataLoader
from stoker.sampling.samplers import DistributedSampler, IndexedSampler

# Read at import: Lightning replaces both constructors while a *_dataloader hook runs.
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


def sharding_sampler(
    loader: DataLoader[Any], rank: int, world: int, *, shuffle: bool = True, drop_last: bool = False
) -> DistributedSampler:
    """What stands in for a framework's sharding of a loader with `seed`."""
    assert loader.seed is not None
    return DistributedSampler(loader.dataset, world, rank, shuffle, loader.seed, drop_last)
