"""`prepare`, for Lightning Fabric."""

from __future__ import annotations

from stoker.device import rng
from stoker.integrations import require

require("lightning", extra="lightning")

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.utils.data
from lightning.fabric import Fabric
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

from stoker._compat import lightning as compat
from stoker.integrations import checkpoints, loaders
from stoker.loader.data_loader import DataLoader
from stoker.loader.internals import epoch_of, is_inside_epoch
from stoker.sampling.samplers import SeededShuffle

__all__ = ["FabricLoader", "prepare"]

_KEY = "fabric"


def prepare(
    fabric: Fabric, loader: DataLoader[Any], use_distributed_sampler: bool = True, move_to_device: bool = True
) -> FabricLoader:
    """Set up a loader for Fabric, in place of `fabric.setup_dataloaders(loader)`.

    Args:
        fabric: The Fabric that runs the training.
        loader: A `stoker.DataLoader` that no framework has prepared yet.
        use_distributed_sampler: Give each rank its shard of a map-style dataset, unless the sampler does.
        move_to_device: Move each batch to `fabric.device`.

    Returns:
        What to iterate, and to put in the state for `fabric.save` and `fabric.load`.

    Example:
        loader = prepare(fabric, stoker.DataLoader(dataset, batch_size=32, shuffle=True, seed=0))
        fabric.load("last.ckpt", {"model": model, "loader": loader})
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                ...
    """
    loaders.check_is_stokers(loader)
    wrapper: Any = fabric.setup_dataloaders(
        loader,
        use_distributed_sampler=use_distributed_sampler and not loaders.is_sharded(loader.sampler),
        move_to_device=move_to_device,
    )
    rebuilt = compat.loader_inside(wrapper)
    if not isinstance(rebuilt, DataLoader):
        raise ValueError(
            f"{type(fabric.strategy).__name__} reads ahead on its own, which Stoker cannot follow"
        )
    compat.wrap_fabric_load(fabric, _load)
    return FabricLoader(fabric, repaired(rebuilt, loader), moves=wrapper.device is not None)


def repaired(rebuilt: DataLoader[Any], original: DataLoader[Any]) -> DataLoader[Any]:
    """A loader that Fabric or Lightning's Trainer has rebuilt around another sampler, with nothing lost.

    They drop the options of a subclass with `**kwargs`, and turn a seeded shuffle into a list.
    """
    if rebuilt is original:
        return original
    loader = loaders.copy_with(rebuilt, **{name: getattr(original, name) for name in loaders.OPTIONS})
    injected: Any = loader.sampler
    wraps_shuffle = type(injected) is DistributedSamplerWrapper and type(original.sampler) is SeededShuffle
    # Without seed the order has to stay the one that torch's loader gets.
    if loader.seed is not None and (wraps_shuffle or type(injected) is torch.utils.data.DistributedSampler):
        sampler = vars(loader)["sampler"] = loaders.sharding_sampler(
            loader, injected.rank, injected.num_replicas, shuffle=injected.shuffle or wraps_shuffle
        )
        if loader.batch_sampler is not None:
            vars(loader.batch_sampler)["sampler"] = sampler
    return loader


def _load(
    load: Callable[..., dict[str, Any]], path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """`Fabric.load`, which on its own refuses a checkpoint without the loader, or passes over it silently."""
    entries = state if isinstance(state, dict) else {}
    ours = {key: value for key, value in entries.items() if isinstance(value, FabricLoader)}
    if not ours:
        return load(path, state, *args, **kwargs)
    others = {key: value for key, value in entries.items() if key not in ours}
    remainder = load(path, others, *args, **kwargs)
    entries.update(others)  # plain values, such as a step count, are loaded by replacing them
    for key, loader in ours.items():
        loader.load_state_dict(remainder.pop(key, {}))
    return remainder


class FabricLoader:
    """The wrapper that `prepare` returns. What it lacks, such as `batches_done` and `stats`, is the loader's.

    Fabric's own wrapper would start again from epoch 0, and save only the first rank's state.
    """

    def __init__(self, fabric: Fabric, loader: DataLoader[Any], *, moves: bool) -> None:
        self.loader = loader
        self._fabric, self._moves = fabric, moves
        self._has_begun = False  # since the latest load or set_epoch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        was_left_early = self._has_begun and is_inside_epoch(self.loader)
        self._has_begun = True
        compat.set_sampler_epoch(self.loader, self.epoch + was_left_early)
        for batch in self.loader:
            yield move_data_to_device(batch, self._fabric.device) if self._moves else batch

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the next."""
        return epoch_of(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
        self._has_begun = False

    def state_dict(self) -> dict[str, Any]:
        """The position and the global RNG state of all ranks, each of which has to call this."""
        own = (self.loader.state_dict(), rng.capture(self._fabric.device))
        states, rng_states = zip(*checkpoints.from_all_ranks(own), strict=True)
        return {**checkpoints.merged(states), _KEY: {"epoch": self.epoch, "generators": list(rng_states)}}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        if not isinstance(state, Mapping) or _KEY not in state:
            checkpoints.warn_of_no_state("stoker.integrations.fabric.prepare")
            return
        self.loader.load_state_dict(state, strict)
        self._has_begun = False
        fabric = self._fabric
        rng_states = checkpoints.of_rank(state[_KEY]["generators"], fabric.global_rank, fabric.world_size)
        rng.restore(rng_states, fabric.device)

    def __enter__(self) -> FabricLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()
