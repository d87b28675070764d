"""A loader's attributes at the moment an iterator is built, and what follows from them.

It does not refer to the loader, so an iterator keeps no loader alive.
"""

from __future__ import annotations

import math
import operator
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from stoker import torch_private
from stoker.engine.backends import executor_kind
from stoker.engine.window import Limits
from stoker.fetch import hugging_face
from stoker.fetch.lazy import LazyDataset
from stoker.fetch.recipe import Recipe
from stoker.loader.options import DefaultPrefetch, keeps_state
from stoker.order.index_source import IndexSource
from stoker.order.samplers import SeededShuffle
from stoker.order.stored import is_stateful


class Config:
    def __init__(self, loader: Any) -> None:
        self.dataset = loader.dataset
        self.batch_size: int | None = loader.batch_size
        self.drop_last: bool = loader.drop_last
        self.collate_fn, self.worker_init_fn = loader.collate_fn, loader.worker_init_fn
        self.batch_transform = loader.batch_transform
        self.workers = operator.index(loader.num_workers)
        self.executor, self.context = loader.executor, loader.multiprocessing_context
        self.persistent = bool(loader.persistent_workers and self.workers)
        self.prefetch_factor: int = (
            DefaultPrefetch(2) if loader.prefetch_factor is None else loader.prefetch_factor
        )
        self.allows_gaps = not loader.in_order  # also with no workers: a loaded state may have some
        self.in_order = bool(loader.in_order or not self.workers)
        self.timeout: float = loader.timeout
        self.pin_memory, self.pin_memory_device = loader.pin_memory, loader.pin_memory_device
        self.generator = loader.generator
        self.seed = None if loader.seed is None else operator.index(loader.seed)
        self.concurrency: int = loader.concurrency
        self.max_buffer_bytes: int | None = loader.max_buffer_bytes
        self.on_error: str = loader.on_error
        self.max_errors: int | None = loader.max_errors
        self.max_retries: int = loader.max_retries
        self.sample_timeout: float | None = loader.sample_timeout
        self.device, self.device_transform = loader.device, loader.device_transform
        self.device_prefetch: int = loader.device_prefetch
        self.monitor = loader.monitor
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self.uses_threads = self.workers > 0 and executor_kind(self.executor) == "thread"
        every = loader.snapshot_every_n_steps
        self.avoids_own_state = every == "auto" and hugging_face.has_shuffle_buffer(self.dataset)
        self.snapshot_every = (
            None if self.avoids_own_state or not every else every if every == "auto" else int(every)
        )
        self.refresh(loader)

    def refresh(self, loader: Any) -> None:
        """What even persistent workers take afresh for each pass."""
        self.source = IndexSource(loader.sampler, loader.batch_sampler, loader.generator)
        self.reported_length = torch_private.reported_length(loader)
        is_grouped = dist.is_available() and dist.is_initialized()
        self.process_rank, self.world = (dist.get_rank(), dist.get_world_size()) if is_grouped else (0, 1)
        self.shard = self.source.shard or (0, 1)
        self.rank = self.process_rank if is_grouped else self.shard[0]

    @property
    def is_stateful(self) -> bool:
        return keeps_state(self.dataset)

    @property
    def lanes(self) -> int:
        return max(1, self.workers)

    @property
    def has_own_generators(self) -> bool:
        return self.workers > 0 and not self.uses_threads

    @property
    def shared_dataset(self) -> Any:
        """The dataset that loading reads, if that is the trainer's own object."""
        if isinstance(self.dataset, LazyDataset):
            return None if self.workers else self.dataset.instance()
        return None if self.has_own_generators else self.dataset

    @property
    def is_bound(self) -> bool:
        """Batch i of a map-style dataset has to go to worker i % n."""
        return self.in_order and (self.is_stateful or (self.seed is None and self.has_own_generators))

    @property
    def is_paced(self) -> bool:
        """What is read ahead leaves a trace in a dataset that lives on, so it is just what torch reads."""
        return (self.persistent or self.uses_threads) and (self.is_stream or self.is_stateful)

    @property
    def is_portable(self) -> bool:
        """The position is the same on all ranks, and any rank can go on from it."""
        source = self.source
        if self.is_stream or self.is_stateful or self.allows_gaps or not source.is_indexed:
            return False
        is_dealt = source.shard is not None and not isinstance(source.iterable, SeededShuffle)
        return (is_dealt or self.seed is not None) and not _differs_by_rank(self.device_transform)

    def data(self) -> dict[str, Any]:
        """What must be equal wherever a state is loaded."""
        common = {
            "dataset kind": "iterable" if self.is_stream else "map-style",
            "seed": self.seed,
            "whether the dataset has a state": self.is_stateful,
            "number of torch generators": len(self.source.generators),
        }
        if self.is_stream:
            return common
        try:
            length = len(self.dataset)
        except (TypeError, NotImplementedError):
            length = None
        return {**common, "dataset length": length, **self.source.identity()}

    def dealt(self) -> dict[str, Any]:
        source = self.source
        size = (
            source.batch_size or getattr(source.iterable, "batch_size", None) if source.is_batched else None
        )
        size = size if isinstance(size, int) else None
        return {"batch size": size, "drop_last": source.drop_last, "number of replicas": self.shard[1]}

    def place(self) -> dict[str, Any] | None:
        """`location`, unless the state holds nothing that is one rank's or one worker's own."""
        is_shared = self.is_portable and self.seed is not None and self.on_error == "raise"
        return None if is_shared else self.location()

    def location(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "world size": max(self.world, self.shard[1]),
            "sampler rank": self.shard[0],
            "num_workers": self.workers,
            "persistent_workers": self.persistent,
        }

    def recipe(self, dataset_epoch: int | None) -> Recipe:
        return Recipe(
            self.dataset,
            self.collate_fn,
            self.batch_transform,
            self.worker_init_fn if self.workers else None,
            is_stream=self.is_stream,
            is_batched=self.source.is_batched,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            is_stateful=self.is_stateful,
            seed=self.seed,
            concurrency=self.concurrency,
            on_error=self.on_error,
            sample_timeout=self.sample_timeout,
            snapshot_every=self.snapshot_every,
            rank=self.process_rank,
            world=self.world,
            is_only_rank=self.world == 1 and self.shard[1] == 1,
            dataset_epoch=dataset_epoch,
            thread_started=threading.Semaphore(0) if self.uses_threads else None,
        )

    def limits(self) -> Limits:
        is_capped = not isinstance(self.prefetch_factor, DefaultPrefetch)
        batch_size = self.dealt()["batch size"] or (self.concurrency if self.source.is_batched else 1)
        return Limits(
            in_order=self.in_order,
            max_bytes=None if self.max_buffer_bytes is None else int(self.max_buffer_bytes),
            per_worker=self.prefetch_factor if is_capped else None,
            least_order=math.ceil(self.concurrency / batch_size),
            overlaps=self.concurrency > 1,
            timeout=self.timeout or None,
            sample_timeout=self.sample_timeout,
            max_retries=self.max_retries,
        )


def _differs_by_rank(transform: Any) -> bool:
    """A module in eval mode, or one with only weights, is taken to be the same on every rank."""
    if not isinstance(transform, torch.nn.Module):
        return is_stateful(transform)
    return any(
        type(layer).get_extra_state is not torch.nn.Module.get_extra_state
        or (layer.training and next(layer.buffers(recurse=False), None) is not None)
        for layer in transform.modules()
    )
