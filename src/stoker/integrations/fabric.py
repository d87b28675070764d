"""`prepare`, for Lightning Fabric."""

from __future__ import annotations

from stoker.integrations import require

require("lightning", extra="lightning")

from typing import Any, cast

from lightning.fabric import Fabric

from stoker.integrations import entry_points, loaders
from stoker.integrations.fabric_loader import FabricLoader
from stoker.loader.data_loader import DataLoader

__all__ = ["FabricLoader", "prepare"]


def prepare(
    fabric: Fabric, loader: DataLoader[Any], use_distributed_sampler: bool = True, move_to_device: bool = True
) -> FabricLoader:
    """Set up a loader for Fabric. Where Stoker is installed, `fabric.setup_dataloaders` does the same.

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
    entry_points.lightning_fabric()
    wrapper = fabric.setup_dataloaders(
        loader, use_distributed_sampler=use_distributed_sampler, move_to_device=move_to_device
    )
    return cast(FabricLoader, wrapper)
