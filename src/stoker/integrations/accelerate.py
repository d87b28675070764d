"""`prepare`, for Accelerate."""

from __future__ import annotations

from stoker.integrations import require

require("accelerate", extra="accelerate")

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    skip_first_batches,
)
from torch.utils.data import BatchSampler, IterableDataset

from stoker._compat import accelerate as compat
from stoker.errors import StokerError
from stoker.integrations import checkpoints, loaders
from stoker.integrations.accelerate_loader import DispatchedLoader, PreparedLoader, ShardedLoader
from stoker.loader.data_loader import DataLoader
from stoker.sampling.samplers import SeededShuffle

__all__ = ["PreparedLoader", "prepare"]

_PARTIAL_GRADIENTS = (
    "the checkpoint was taken between two optimizer steps, and Accelerate does not save accumulated "
    "gradients. Save when accelerator.sync_gradients is true."
)


def prepare(accelerator: Accelerator, loader: DataLoader[Any]) -> PreparedLoader:
    """Prepare a loader, in place of `accelerator.prepare(loader)`, which would swap it for torch's.

    `accelerator.save_state` and `load_state` then include its position.

    Args:
        accelerator: The Accelerator that runs the training.
        loader: A `stoker.DataLoader` that no framework has prepared yet.

    Returns:
        What to iterate. It wraps a copy of the loader, so call `stats`, `set_epoch` and `close` on it.

    Example:
        loader = prepare(accelerator, stoker.DataLoader(dataset, batch_size=32, shuffle=True, seed=0))
        accelerator.load_state("last")
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                ...
    """
    loaders.check_is_stokers(loader)
    is_stream = isinstance(loader.dataset, IterableDataset)
    is_sharded = accelerator.num_processes > 1
    is_unbatched = loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler)
    if is_sharded and is_unbatched and not is_stream:
        raise ValueError("Accelerate shards a map-style dataset by batches: give the loader a batch_size")
    stand_in = loaders.copy_with(loader)
    compat.set_prepared(stand_in, False)  # or the loader would warn that it is being swapped
    wrapper = accelerator.prepare_data_loader(stand_in)
    parts = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")
    is_changed = is_sharded and not isinstance(wrapper, DataLoaderDispatcher)
    changes = {name: getattr(wrapper, name) for name in parts} if is_changed else {}
    prepared = take_over(accelerator, wrapper, loaders.copy_with(loader, **changes))
    if compat.replace_skip_first_batches(accelerator, _skip_first_batches):
        accelerator.register_save_state_pre_hook(partial(_save_hook, accelerator))
        accelerator.register_load_state_pre_hook(partial(_load_hook, accelerator))
    return prepared


def take_over(accelerator: Accelerator, wrapper: Any, loader: DataLoader[Any]) -> PreparedLoader:
    """Put `loader`, which has the wrapper's dataset and samplers, in the place of the one inside it."""
    registered = compat.registered_loaders(accelerator)
    registered[:] = [other for other in registered if other is not wrapper]
    prepared: PreparedLoader
    if isinstance(wrapper, DataLoaderDispatcher):
        if loaders.is_sharded(loader.sampler):
            raise ValueError("With dispatch_batches the first rank loads for all: use a sampler for one rank")
        prepared = DispatchedLoader(wrapper, loader)
    elif isinstance(wrapper, DataLoaderShard):
        prepared = ShardedLoader(wrapper, _sharded_by_index(loader))
    else:
        raise ValueError(f"{type(wrapper).__name__} reads ahead on its own, which Stoker cannot follow")
    compat.set_prepared(prepared, True)
    registered.append(prepared)
    return prepared


def _sharded_by_index(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Without Accelerate's sharding, where one of Stoker's samplers can do it or has done it."""
    shard: Any = loader.batch_sampler
    if type(shard) is not BatchSamplerShard:
        return loader
    batches = shard.batch_sampler
    if loaders.is_sharded(getattr(batches, "sampler", None)):
        return loaders.copy_with(loader, sampler=batches.sampler, batch_sampler=batches)
    if type(batches) is not BatchSampler or type(batches.sampler) is not SeededShuffle:
        return loader
    if loader.seed is None or not shard.even_batches:
        return loader
    sampler = loaders.sharding_sampler(
        loader, shard.process_index, shard.num_processes, drop_last=batches.drop_last
    )
    size = batches.batch_size // shard.num_processes if shard.split_batches else batches.batch_size
    return loaders.copy_with(
        loader, sampler=sampler, batch_sampler=BatchSampler(sampler, size, batches.drop_last)
    )


def save(state: dict[str, Any], folder: str | os.PathLike[str], number: int, rank: int) -> None:
    """A file for each rank. Accelerate's own has one name for all, so the last writer would win."""
    torch.save(state, _file(folder, number, rank))


def read(folder: str | os.PathLike[str], number: int, rank: int) -> dict[str, Any] | None:
    """A rank that saved nothing gets the first one's state, and its loader says whether that fits."""
    for path in (_file(folder, number, rank), _file(folder, number, 0)):
        if path.exists():
            state: dict[str, Any] = torch.load(path, weights_only=True)
            return state
    return None


def _file(folder: str | os.PathLike[str], number: int, rank: int) -> Path:
    return Path(folder, f"stoker_loader{number}_rank{rank}.bin")


def _prepared_loaders(accelerator: Accelerator) -> list[PreparedLoader]:
    return [each for each in compat.registered_loaders(accelerator) if isinstance(each, PreparedLoader)]


def _save_hook(accelerator: Accelerator, models: object, weights: object, folder: str) -> None:
    is_accumulating = not accelerator.sync_gradients
    if is_accumulating:
        checkpoints.warn_at_saving(_PARTIAL_GRADIENTS)
    for number, loader in enumerate(_prepared_loaders(accelerator)):
        state = {**loader.state_dict(), "is_accumulating": is_accumulating}
        save(state, folder, number, accelerator.process_index)


def _load_hook(accelerator: Accelerator, models: object, folder: str) -> None:
    for number, loader in enumerate(_prepared_loaders(accelerator)):
        state = read(folder, number, accelerator.process_index)
        if state is None:
            checkpoints.warn_of_no_state("stoker.integrations.accelerate.prepare")
            continue
        loader.load_state_dict(state)
        if state.get("is_accumulating"):
            checkpoints.warn_inexact(_PARTIAL_GRADIENTS)


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    if not isinstance(dataloader, PreparedLoader):
        return skip_first_batches(dataloader, num_batches)
    if num_batches != (dataloader.batches_done if dataloader.last_event == "loaded" else 0):
        raise StokerError(
            "skip_first_batches would swap Stoker's loader for torch's. Leave the call out: "
            "accelerator.load_state restores the position."
        )
    return dataloader
