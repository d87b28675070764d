"""Stoker keeps accelerators fed.

Names are imported on first use, so that `import stoker` and pipelines do not import torch.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker.call_context import context
from stoker.errors import StateMismatch, StokerError, WorkerDied

if TYPE_CHECKING:
    from stoker import integrations as integrations
    from stoker.cache.api import Cache
    from stoker.cache.shared_list import SharedList
    from stoker.diagnostics.monitor import Monitor
    from stoker.fetch.lazy import LazyDataset
    from stoker.fetch.ray_cluster import RayCluster
    from stoker.files.api import Files
    from stoker.loader.data_loader import DataLoader
    from stoker.pipeline.api import Pipeline, prefetch
    from stoker.sampling.bucket_sampler import BucketSampler
    from stoker.sampling.mixture import ConcatIndices, MixtureSampler
    from stoker.sampling.samplers import DistributedSampler
    from stoker.stream.api import Stream
    from stoker.stream.packing import pack

__version__ = "0.1.0"
__all__ = [
    "BucketSampler",
    "Cache",
    "ConcatIndices",
    "DataLoader",
    "DistributedSampler",
    "Files",
    "LazyDataset",
    "MixtureSampler",
    "Monitor",
    "Pipeline",
    "RayCluster",
    "SharedList",
    "StateMismatch",
    "StokerError",
    "Stream",
    "WorkerDied",
    "context",
    "pack",
    "prefetch",
]

_MODULES = {
    "BucketSampler": "sampling.bucket_sampler",
    "Cache": "cache.api",
    "ConcatIndices": "sampling.mixture",
    "DataLoader": "loader.data_loader",
    "DistributedSampler": "sampling.samplers",
    "Files": "files.api",
    "LazyDataset": "fetch.lazy",
    "MixtureSampler": "sampling.mixture",
    "Monitor": "diagnostics.monitor",
    "Pipeline": "pipeline.api",
    "RayCluster": "fetch.ray_cluster",
    "SharedList": "cache.shared_list",
    "Stream": "stream.api",
    "pack": "stream.packing",
    "prefetch": "pipeline.api",
}


def _load(name: str) -> Any:
    if name == "integrations":
        return import_module("stoker.integrations")
    if name not in _MODULES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    if sys.platform == "win32":  # not at import, which Lightning does for its entry points in any run
        raise ImportError(
            "Stoker does not run on Windows, since it needs Unix sockets and shared memory. "
            "Run it under WSL 2, or use torch.utils.data.DataLoader."
        )
    value = globals()[name] = getattr(import_module(f"stoker.{_MODULES[name]}"), name)
    return value


if not TYPE_CHECKING:  # a type checker should still see a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
