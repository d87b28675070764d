"""Mending a loader that Lightning's Trainer or Fabric has rebuilt around another sampler."""

from __future__ import annotations

from typing import Any

import torch.utils.data
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

from stoker.integrations.loaders import OPTIONS, altered, dealing_sampler
from stoker.loader.data_loader import DataLoader
from stoker.order.samplers import SeededShuffle


def mended(rebuilt: DataLoader[Any], original: DataLoader[Any]) -> DataLoader[Any]:
    """Lightning drops the options of a subclass with `**kwargs`, and lists a seeded shuffle whole."""
    if rebuilt is original:
        return original
    loader = altered(rebuilt, **{name: getattr(original, name) for name in OPTIONS})
    injected: Any = loader.sampler
    wraps_shuffle = type(injected) is DistributedSamplerWrapper and type(original.sampler) is SeededShuffle
    # Without seed the order has to stay the one that torch's loader gets.
    if loader.seed is not None and (wraps_shuffle or type(injected) is torch.utils.data.DistributedSampler):
        sampler = vars(loader)["sampler"] = dealing_sampler(
            loader, injected.rank, injected.num_replicas, shuffle=injected.shuffle or wraps_shuffle
        )
        if loader.batch_sampler is not None:
            vars(loader.batch_sampler)["sampler"] = sampler
    return loader
