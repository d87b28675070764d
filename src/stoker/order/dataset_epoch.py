"""A dataset's own epoch."""

from __future__ import annotations

from typing import Any


def takes_epoch(dataset: Any) -> bool:
    return callable(getattr(dataset, "set_epoch", None))


def shown_epoch(dataset: Any) -> int | None:
    epoch = getattr(dataset, "epoch", None) if takes_epoch(dataset) else None
    return epoch if type(epoch) is int else None


def put_at(dataset: Any, epoch: int | None) -> None:
    """Give the dataset back an epoch that it has had."""
    if epoch is not None and takes_epoch(dataset) and shown_epoch(dataset) != epoch:
        dataset.set_epoch(epoch)
