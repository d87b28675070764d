"""`prepare`, for Accelerate."""

from __future__ import annotations

from stoker.integrations import require

require("accelerate", extra="accelerate")

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    skip_first_batches,
)
from torch.utils.data import BatchSampler, IterableDataset

from stoker._compat import accelerate as compat
from stoker.checks import is_read_in_chunks, warn_user
from stoker.errors import StokerError
from stoker.integrations import accelerate_files as files
from stoker.integrations import checkpoints, gradients, loaders
from stoker.integrations.accelerate_loader import DispatchedLoader, PreparedLoader, ShardedLoader
from stoker.integrations.accelerate_metrics import gather_for_metrics
from stoker.loader import drawn_seed, internals
from stoker.loader.data_loader import DataLoader, state_of
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.samplers import DistributedSampler, GatheredBatches, LateShard, SeededShuffle
from stoker.sampling.source import IndexSource

__all__ = ["PreparedLoader", "prepare"]

_WAY_OUT = "pass strict=False to stoker.integrations.accelerate.prepare"


def prepare(accelerator: Accelerator, loader: DataLoader[Any], *, strict: bool = True) -> PreparedLoader:
    """Prepare a loader, in place of `accelerator.prepare(loader)`, which would swap it for torch's.

    `accelerator.save_state` and `load_state` then include its position, and any accumulated gradients.

    Args:
        accelerator: The Accelerator that runs the training.
        loader: A `stoker.DataLoader` that no framework has prepared yet.
        strict: `load_state` raises `StateMismatch` for a checkpoint that cannot be resumed exactly. With
            False that is a warning, and the loader goes on as well as it can.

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
    has_own_share = loaders.has_own_share(loader) and not loaders.is_sharded(loader.sampler)
    is_sharded = accelerator.num_processes > 1 and not has_own_share
    is_unbatched = loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler)
    if is_sharded and is_unbatched and not is_stream:
        raise ValueError("Accelerate shards a map-style dataset by batches: give the loader a batch_size")
    compat.check_names()
    stand_in = object.__new__(torch.utils.data.DataLoader)  # Stoker's own refuses to be copied
    vars(stand_in).update(vars(loader))
    if isinstance(sharded := loaders.self_sharding(loader), BucketSampler):
        # Only the wrapper's ranks are needed, and an older Accelerate refuses batches without a fixed size.
        vars(stand_in)["batch_sampler"] = BatchSampler((), accelerator.num_processes, drop_last=False)
    with dispatch_off(accelerator, has_own_share):
        wrapper = accelerator.prepare_data_loader(stand_in)
    parts = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")
    is_changed = is_sharded and not isinstance(wrapper, DataLoaderDispatcher)
    changes = {name: getattr(wrapper, name) for name in parts} if is_changed else {}
    if sharded is not None:
        follow_sharding(sharded, wrapper)
        warn_of_data_seed(sharded, accelerator)
    if is_read_in_chunks(loader.dataset) and wrapper.batch_size != loader.batch_size:  # by split_batches
        changes = {"batch_size": wrapper.batch_size, "batch_sampler": wrapper.batch_sampler}
    prepared = take_over(accelerator, wrapper, loaders.copy_with(loader, **changes))
    prepared.strict = strict
    state_of(loader).padding = prepared.padding_flag
    internals.join_ranks(prepared.base_dataloader, accelerator.num_processes)
    vars(prepared)["batch_size"] = loader.batch_size  # for DeepSpeed's "auto"; a sharded loader's is None
    gradients.follow_optimizers()
    if compat.replace_skip_first_batches(accelerator, _skip_first_batches):
        compat.wrap_gather_for_metrics(accelerator, gather_for_metrics)
        accelerator.register_save_state_pre_hook(partial(_save_hook, accelerator))
        accelerator.register_load_state_pre_hook(partial(_load_hook, accelerator))
    return prepared


@contextmanager
def dispatch_off(accelerator: Accelerator, has_own_share: bool) -> Iterator[None]:
    """By default the first rank loads a stream for all, which is wrong where each has a share of its own."""
    config = accelerator.dataloader_config
    before = config.dispatch_batches
    if has_own_share and before:
        raise ValueError(
            "With a stoker.Stream, a BucketSampler or uneven=, each rank loads its own share, and with "
            "dispatch_batches=True the first loads for all: leave out dispatch_batches"
        )
    config.dispatch_batches = False if has_own_share else before
    try:
        yield
    finally:
        config.dispatch_batches = before


def follow_sharding(sharded: LateShard, wrapper: Any) -> None:
    """Have it shard itself among the ranks that Accelerate's wrapper would deal the data out to."""
    shard: Any = wrapper.dataset if isinstance(wrapper.dataset, IterableDataset) else wrapper.batch_sampler
    is_dealt = isinstance(shard, IterableDatasetShard | BatchSamplerShard)
    if is_dealt and shard.split_batches and isinstance(sharded, BucketSampler):
        raise ValueError(
            "A BucketSampler's budget is that of one rank, and split_batches=True would share each batch "
            "out: leave out split_batches, and divide the budget by the number of ranks"
        )
    ranks = {"rank": shard.process_index, "num_replicas": shard.num_processes} if is_dealt else None
    loaders.shard_like(sharded, ranks)


def warn_of_data_seed(sharded: Any, accelerator: Accelerator) -> None:
    data_seed, name = accelerator.dataloader_config.data_seed, type(sharded).__name__
    if sharded.shuffle and data_seed not in (None, sharded.seed):
        warn_user(
            f"data_seed={data_seed} has no effect on a stoker.{name}, whose order follows its own "
            f"seed={sharded.seed}. Pass seed={data_seed} to the {name}."
        )


def take_over(accelerator: Accelerator, wrapper: Any, loader: DataLoader[Any]) -> PreparedLoader:
    """Put `loader`, which has the wrapper's dataset and samplers, in the place of the one inside it."""
    registered = compat.registered_loaders(accelerator)
    registered[:] = [other for other in registered if other is not wrapper]
    prepared: PreparedLoader
    drawn_seed.share(loader, "accelerate")
    has_seeded_shuffle = (
        IndexSource(loader.sampler, loader.batch_sampler, None).find(SeededShuffle) is not None
    )
    if isinstance(wrapper, DataLoaderDispatcher):
        if loaders.is_sharded(loader.sampler):
            raise ValueError("With dispatch_batches the first rank loads for all: use a sampler for one rank")
        vars(loader).update(uneven=None, process_group=None)  # all ranks get the first one's steps
        prepared = DispatchedLoader(wrapper, loader)
    elif isinstance(wrapper, DataLoaderShard):
        prepared = ShardedLoader(wrapper, _sharded_by_index(loader))
    else:
        raise ValueError(f"{type(wrapper).__name__} reads ahead on its own, which Stoker cannot follow")
    if has_seeded_shuffle:
        prepared.shuffle_by(accelerator.dataloader_config.data_seed)
    compat.set_prepared(prepared)
    registered.append(prepared)
    return prepared


def _sharded_by_index(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Without Accelerate's sharding, where one of Stoker's samplers can do it or has done it."""
    shard: Any = loader.batch_sampler
    if type(shard) is not BatchSamplerShard:
        return loader
    batches = shard.batch_sampler
    if loaders.is_sharded(getattr(batches, "sampler", None)):
        if type(batches) is BatchSampler:
            batches = GatheredBatches(batches.sampler, batches.batch_size, batches.drop_last)
        return loaders.copy_with(loader, sampler=batches.sampler, batch_sampler=batches)
    if type(batches) is not BatchSampler or type(batches.sampler) is not SeededShuffle:
        return loader
    if loader.seed is None or not shard.even_batches:
        return loader
    sampler = DistributedSampler(
        loader.dataset, shard.num_processes, shard.process_index, True, loader.seed, batches.drop_last
    )
    sampler.torch_seed = batches.sampler.torch_seed
    size = batches.batch_size // shard.num_processes if shard.split_batches else batches.batch_size
    return loaders.copy_with(
        loader, sampler=sampler, batch_sampler=GatheredBatches(sampler, size, batches.drop_last)
    )


def _prepared_loaders(accelerator: Accelerator) -> list[PreparedLoader]:
    return [each for each in compat.registered_loaders(accelerator) if isinstance(each, PreparedLoader)]


def _save_hook(accelerator: Accelerator, models: list[torch.nn.Module], weights: object, folder: str) -> None:
    pending = files.pending_gradients(accelerator, models)
    own = files.save_gradients(accelerator, pending, folder) | {"step": accelerator.step}
    for number, loader in enumerate(_prepared_loaders(accelerator)):
        files.save_state(loader.state_dict() | own, folder, number, accelerator.process_index)


def _load_hook(accelerator: Accelerator, models: list[torch.nn.Module], folder: str) -> None:
    # Accelerate allows this class only from numpy 1.25, and without it skips the RNG state in silence.
    torch.serialization.add_safe_globals([type(np.dtype(np.uint32))])
    found, first = _prepared_loaders(accelerator), None
    for number, loader in enumerate(found):
        state = files.read_state(folder, number, accelerator.process_index)
        if state is None:
            checkpoints.refuse(checkpoints.NO_POSITION, _WAY_OUT, strict=loader.strict)
            continue
        loader.load_state_dict(state, loader.strict)
        first = first or state
    if first is not None:
        accelerator.step = first.get("step", accelerator.step)  # Accelerate has none for a rank that is new
        strict = all(each.strict for each in found)
        loaded = files.load_gradients(accelerator, models, folder, first, _WAY_OUT, strict=strict)
        for loader in found:
            loader.gradients = loaded


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    if not isinstance(dataloader, PreparedLoader):
        return skip_first_batches(dataloader, num_batches)
    if dataloader.last_event == "loaded":
        is_there = num_batches == dataloader.batches_done
    else:
        is_there = not num_batches or dataloader.seek(dataloader.epoch, num_batches)
    if not is_there:
        raise StokerError(
            "skip_first_batches would repeat or lose samples, since those batches are not the ones that were "
            "trained on. Leave the call out: accelerator.load_state restores the position."
        )
    return dataloader
