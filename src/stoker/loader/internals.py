"""What the integrations need of a loader beyond its public names."""

from __future__ import annotations

from functools import partial
from typing import Any

from stoker.loader.config import Config
from stoker.loader.data_loader import DataLoader, epoch_of, state_of
from stoker.state import loader_format

__all__ = ["batches_received", "draws_from_trainer", "epoch_of", "is_inside_epoch", "state_after_pass"]


def is_inside_epoch(loader: DataLoader[Any]) -> bool:
    """A pass was begun and not finished, or such a state is loaded, and no other epoch was set since."""
    return state_of(loader).position.inside(partial(Config, loader)) is not None


def batches_received(loader: DataLoader[Any]) -> int:
    """Over all passes."""
    return state_of(loader).stats.batches


def draws_from_trainer(loader: DataLoader[Any]) -> bool:
    """Fetching a batch may draw from the trainer's generators, in the sampler, dataset or transform."""
    config = Config(loader)
    has_own_sampler = not (config.is_stream or config.source.is_indexed or config.source.free_batches)
    return config.kind.carries_generators and (
        has_own_sampler or not config.workers or config.device_transform is not None
    )


def state_after_pass(loader: DataLoader[Any]) -> dict[str, Any]:
    """The state with the pass counted as over, for a trainer that leaves it without seeing its end."""
    shared, config = state_of(loader), Config(loader)
    for iterator in list(shared.iterators):
        if iterator.config.drains or iterator.config.rewinds:
            iterator.end_pass()  # as the next iter() would, since it moves the dataset
    return loader_format.to_state(shared.position.checkpoint(lambda: config, is_over=True)[0], config.rank)
