"""The seeds of one pass: torch's draws in torch's order, or with `seed` no draw at all."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from stoker.call_context import derive
from stoker.loader.config import Config


class Seeds(NamedTuple):
    base: int | None = None  # of the workers
    shared: int | None = None  # of an IterDataPipe, equal on all ranks


def draw_base(config: Config) -> int:
    return int(_draw(config).item())


def draw_shared(config: Config) -> int | None:
    if not isinstance(config.dataset, IterDataPipe):
        return None
    seed = _draw(config)
    if config.world > 1:
        dist.broadcast(seed, src=0, group=_gloo_group(dist.group.WORLD))
    return int(seed.item())


def from_seed(config: Config, epoch: int) -> Seeds:
    """Persistent workers start once, so their seed cannot depend on the epoch in which that happens."""
    base = _derived(config.seed, "workers", None if config.persistent else epoch)
    shared = _derived(config.seed, "datapipe", epoch) if isinstance(config.dataset, IterDataPipe) else None
    return Seeds(base, shared)


def _derived(*key: object) -> int:
    return int.from_bytes(derive(*key)[:7], "little")


def _draw(config: Config) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64).random_(generator=config.generator)


@functools.lru_cache(maxsize=1)
def _gloo_group(world: Any) -> Any:
    return dist.new_group(backend="gloo")
