"""`prepare`, for Lightning Fabric."""

from __future__ import annotations

from stoker.integrations.versions import require

require("lightning", extra="lightning")

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import _set_sampler_epoch

from stoker.integrations import checkpoints, loaders
from stoker.integrations.lightning_rebuild import mended
from stoker.loader.data_loader import DataLoader

__all__ = ["FabricLoader", "prepare"]

_KEY = "fabric"


def prepare(
    fabric: Fabric, loader: DataLoader[Any], use_distributed_sampler: bool = True, move_to_device: bool = True
) -> FabricLoader:
    """In place of `fabric.setup_dataloaders(loader)`. Put the result in the state for `save` and `load`."""
    loaders.check_is_stokers(loader)
    wrapper: Any = fabric.setup_dataloaders(
        loader,
        use_distributed_sampler=use_distributed_sampler and not loaders.is_dealt(loader.sampler),
        move_to_device=move_to_device,
    )
    if not isinstance(wrapper._dataloader, DataLoader):
        raise ValueError(
            f"{type(fabric.strategy).__name__} reads ahead on its own, which Stoker cannot follow"
        )
    vars(fabric)["load"] = partial(_load, fabric)
    return FabricLoader(fabric, mended(wrapper._dataloader, loader), moves=wrapper.device is not None)


def _load(fabric: Fabric, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """`Fabric.load`, which on its own refuses a checkpoint without the loader, or passes over it silently."""
    entries = state if isinstance(state, dict) else {}
    ours = {key: value for key, value in entries.items() if isinstance(value, FabricLoader)}
    if not ours:
        return type(fabric).load(fabric, path, state, *args, **kwargs)
    others = {key: value for key, value in entries.items() if key not in ours}
    remainder = type(fabric).load(fabric, path, others, *args, **kwargs)
    entries.update(others)  # plain values, such as a step count, are loaded by replacing them
    for key, loader in ours.items():
        loader.load_state_dict(remainder.pop(key, {}))
    return remainder


class FabricLoader:
    """Fabric's own wrapper would start again from epoch 0, and save only the first rank's state."""

    def __init__(self, fabric: Fabric, loader: DataLoader[Any], *, moves: bool) -> None:
        self.loader = loader
        self.epoch = 0  # the one under way, or else the next
        self._fabric, self._moves = fabric, moves
        self._has_begun = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.epoch += self._has_begun  # the last pass was left early
        self._has_begun = True
        _set_sampler_epoch(self.loader, self.epoch)
        for batch in self.loader:
            yield move_data_to_device(batch, self._fabric.device) if self._moves else batch
        self.epoch, self._has_begun = self.epoch + 1, False

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
        self.epoch, self._has_begun = epoch, False

    def state_dict(self) -> dict[str, Any]:
        """The position and the global generators of all ranks, each of which has to call this."""
        own = (self.loader.state_dict(), checkpoints.capture_generators(self._fabric.device))
        states, generators = zip(*checkpoints.from_all_ranks(own), strict=True)
        return {**checkpoints.merged(states), _KEY: {"epoch": self.epoch, "generators": list(generators)}}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        if not isinstance(state, Mapping) or _KEY not in state:
            checkpoints.warn_of_no_state("stoker.integrations.fabric.prepare")
            return
        self.loader.load_state_dict(state, strict)
        self.epoch, self._has_begun = state[_KEY]["epoch"], False
        fabric = self._fabric
        checkpoints.restore_generators(
            state[_KEY]["generators"], fabric.global_rank, fabric.world_size, fabric.device
        )

    def __enter__(self) -> FabricLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()
