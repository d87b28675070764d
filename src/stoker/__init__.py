"""Stoker keeps accelerators fed.

Names are imported on first use, so that `import stoker` and pipelines do not import torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker.call_context import context
from stoker.errors import StateMismatch, StokerError, WorkerDied

if TYPE_CHECKING:
    from stoker import integrations as integrations
    from stoker.engine.remote.cluster import RayCluster
    from stoker.fetch.lazy import LazyDataset
    from stoker.loader.data_loader import DataLoader
    from stoker.observe.monitor import Monitor
    from stoker.order.concat import ConcatIndices
    from stoker.order.mixture import MixtureSampler
    from stoker.order.samplers import DistributedSampler
    from stoker.pipeline.api import Pipeline, prefetch

__version__ = "0.1.0"
__all__ = [
    "ConcatIndices",
    "DataLoader",
    "DistributedSampler",
    "LazyDataset",
    "MixtureSampler",
    "Monitor",
    "Pipeline",
    "RayCluster",
    "StateMismatch",
    "StokerError",
    "WorkerDied",
    "context",
    "prefetch",
]

_MODULES = {
    "ConcatIndices": "order.concat",
    "DataLoader": "loader.data_loader",
    "DistributedSampler": "order.samplers",
    "LazyDataset": "fetch.lazy",
    "MixtureSampler": "order.mixture",
    "Monitor": "observe.monitor",
    "Pipeline": "pipeline.api",
    "RayCluster": "engine.remote.cluster",
    "prefetch": "pipeline.api",
}


def _load(name: str) -> Any:
    if name == "integrations":
        return import_module("stoker.integrations")
    if name not in _MODULES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"stoker.{_MODULES[name]}"), name)
    return value


if not TYPE_CHECKING:  # a type checker should still see a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
