"""What the integrations need of a loader beyond its public methods."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch.utils.data

from stoker.loader.config import Config
from stoker.loader.data_loader import DataLoader
from stoker.order.samplers import DistributedSampler, IndexedSampler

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


def altered(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy with other attributes. No constructor runs, so a subclass loses nothing."""
    twin = copy.copy(loader)
    vars(twin).update(attributes)
    return twin


def is_dealt(sampler: object) -> bool:
    """It gives only one rank's share already."""
    return isinstance(sampler, IndexedSampler) and sampler.num_replicas > 1


def dealing_sampler(
    loader: DataLoader[Any], rank: int, world: int, *, shuffle: bool = True, drop_last: bool = False
) -> DistributedSampler:
    """What stands in for a framework's sharding of a loader with `seed`."""
    assert loader.seed is not None
    return DistributedSampler(loader.dataset, world, rank, shuffle, loader.seed, drop_last)


def draws_from_trainer(loader: DataLoader[Any]) -> bool:
    """Fetching a batch may draw from the trainer's generators, in the dataset or in the sampler."""
    if loader.seed is not None:
        return False
    config = Config(loader)
    has_own_sampler = not (config.is_stream or config.source.is_indexed or config.source.free_batches)
    return has_own_sampler or (loader.num_workers == 0 and loader.device is None)


def batches_received(loader: DataLoader[Any]) -> int:
    """Over all passes."""
    return loader._session.consumer.batches


def state_after_pass(loader: DataLoader[Any]) -> dict[str, Any]:
    """The state with the pass counted as over, for a trainer that leaves it without seeing its end."""
    for iterator in list(loader._session.iterators):
        if iterator.config.is_paced:
            iterator._crew.settle()  # as the next iter() would: what was in flight moves the workers on
    return loader._session.history.state(lambda: Config(loader), 0, as_finished=True)
