"""A loader's options at the moment an iterator is made, and what follows from them."""

from __future__ import annotations

import math
import operator
import threading
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from stoker._compat import datasets as hugging_face
from stoker._compat import torch as torch_private
from stoker.checks import group_rank, is_read_in_chunks, length_of
from stoker.engine.backend import executor_kind
from stoker.engine.budget import TORCH_PREFETCH_FACTOR, Limits
from stoker.engine.protocol import Runner, WorkerEnv
from stoker.fetch.lazy import LazyDataset
from stoker.fetch.map_style import MapStyleRunner
from stoker.fetch.messages import MOST_AUTO_WORKERS, ProbeHints, WorkerConfig
from stoker.fetch.runner import contents_of
from stoker.fetch.streams import IterableRunner
from stoker.loader.drawn_seed import DrawnSeed
from stoker.loader.options import AutoWorkers, DefaultPrefetch, has_set_epoch, keeps_state, state_holder
from stoker.loader.pass_kinds import SeededPass, TorchPass
from stoker.rank_share import rank_share
from stoker.sampling.indexed import IndexedBatches, indexed_batches
from stoker.sampling.samplers import SeededShuffle
from stoker.sampling.shard import Shard
from stoker.sampling.source import IndexSource
from stoker.state.contents import Contents
from stoker.state.inner import InnerState
from stoker.state.progress import Origin, Progress
from stoker.state.serialize import is_stateful
from stoker.stream.runner import ChunkRunner

if TYPE_CHECKING:
    from stoker.stream.api import Stream

# How far a sampler is read ahead may show in its indices, so under "auto" that is as for this many workers.
_AUTO_READ_AHEAD_WORKERS = 16
_MOST_FIRST_WORKERS = 8


class LoaderJob(WorkerConfig):
    """The job that a loader gives the engine."""

    def open(self, env: WorkerEnv) -> Runner:
        if self.is_auto:
            env.num_workers = MOST_AUTO_WORKERS
        if is_read_in_chunks(self.dataset):
            return ChunkRunner(self, env)
        return (IterableRunner if self.is_iterable else MapStyleRunner)(self, env)


_JOB_FIELDS = [field.name for field in fields(LoaderJob)]


class Config:
    """A copy of a loader's options. So an iterator sees no later change, and keeps no loader alive."""

    def __init__(self, loader: Any) -> None:
        self.dataset = loader.dataset
        self.stream: Stream | None = self.dataset if is_read_in_chunks(self.dataset) else None
        self.batch_size: int | None = loader.batch_size
        self.drop_last: bool = loader.drop_last
        self.collate_fn, self.worker_init_fn = loader.collate_fn, loader.worker_init_fn
        self.batch_transform = loader.batch_transform
        self.is_auto = isinstance(loader.num_workers, AutoWorkers)
        self.workers = _AUTO_READ_AHEAD_WORKERS if self.is_auto else operator.index(loader.num_workers)
        self.executor, self.multiprocessing_context = loader.executor, loader.multiprocessing_context
        self.persistent = bool(loader.persistent_workers and self.workers)
        self.prefetches_next_epoch = loader.prefetch_next_epoch and self.persistent
        self.prefetch_factor: int = loader.prefetch_factor or DefaultPrefetch(TORCH_PREFETCH_FACTOR)
        self.allows_gaps = not loader.in_order  # also with no workers: a loaded state may have some
        self.in_order = bool(loader.in_order or not self.workers)
        self.timeout: float = loader.timeout
        self.pin_memory, self.pin_memory_device = loader.pin_memory, loader.pin_memory_device
        self.seed = None if loader.seed is None else operator.index(loader.seed)
        if self.stream:
            self.seed, self.in_order, self.allows_gaps = self.stream.seed, True, False
        self.generator = loader.generator if self.seed is None else None
        self._has_own_seed = isinstance(loader.seed, DrawnSeed) and not loader.seed.is_shared
        self.concurrency: int = loader.concurrency
        self.max_buffer_bytes: int | None = loader.max_buffer_bytes
        is_whole = getattr(loader.batch_sampler, "drop_last", False)  # then every batch has to be full
        self.on_error: str = "replace" if loader.on_error == "skip" and is_whole else loader.on_error
        self.max_errors: int | None = loader.max_errors
        self.max_retries: int = loader.max_retries
        self.sample_timeout: float | None = loader.sample_timeout
        self.device, self.device_transform = loader.device, loader.device_transform
        self.device_prefetch: int = loader.device_prefetch
        self.monitor = loader.monitor
        self.uneven: str | None = loader.uneven
        self.process_group = loader.process_group

        self.is_iterable = isinstance(self.dataset, IterableDataset) and not self.stream
        self.uses_threads = self.workers > 0 and executor_kind(self.executor) == "thread"
        self.uses_processes = self.workers > 0 and not self.uses_threads
        every = loader.snapshot_every_n_steps
        self.snapshot_every = every or None
        self.kind = TorchPass(self) if self.seed is None else SeededPass(self)  # the one place that chooses
        self.refresh(loader)

    def refresh(self, loader: Any) -> None:
        """Take what even persistent workers get afresh for each pass."""
        kept = vars(loader)["_shared"].position.of_samplers
        self.source = IndexSource(loader.sampler, loader.batch_sampler, self.generator, self.dataset, kept)
        # Persistent processes read copies of their own, so there it is enough to follow what was found.
        earlier = vars(self).get("contents") if self.uses_processes else None
        self._are_contents_current = earlier is None or earlier.is_outdated()
        if self._are_contents_current:
            vars(self).pop("contents", None)
        self.reported_length = torch_private.reported_length(loader)
        group = group_rank()
        self.process_rank, self.world = group or (0, 1)
        self.sampler_rank, self.replicas = (
            self.stream.shard() if self.stream else self.source.rank_and_replicas or (0, 1)
        )
        self.rank = self.process_rank if group else self.sampler_rank

    def iter_returns(self) -> None:
        """The trainer may now change its objects, so workers that start later search them anew."""
        self._are_contents_current = False

    @cached_property
    def contents(self) -> Contents:
        """What the trainer's own dataset, collator and batch transform hold."""
        return contents_of(
            self.dataset, self.collate_fn, self.batch_transform, is_read_here=not self.uses_processes
        )

    @property
    def seeds_private_generators(self) -> bool:
        return not (self.kind.carries_generators or self.is_iterable)

    @property
    def has_inner_states(self) -> bool:
        """Besides the dataset, something on the way to a batch has a state that loading may change."""
        contents = self.contents
        return not (self.is_auto or self.stream) and (
            bool(contents.stateful)
            or contents.has_lazy_state
            or any(map(_may_change, contents.modules.values()))
        )

    @property
    def leaves_trace(self) -> bool:
        """Loading a batch may change a state, so it cannot simply be loaded again."""
        return self.is_iterable or self.stream is not None or self.is_stateful or self.has_inner_states

    @property
    def can_load_early(self) -> bool:
        """With a seed, batches of another epoch could be loaded now, and dropped, without that showing."""
        # Threads read the trainer's own objects, which it may change between two epochs.
        if not self.uses_processes or self.leaves_trace or has_set_epoch(self.dataset, self.contents):
            return False
        return self.source.can_be_foreseen and not self._has_shared_values

    @property
    def can_be_auto(self) -> bool:
        return not (
            self.is_iterable or self.executor == "thread" or state_holder(self.dataset, self.contents)
        )

    @property
    def threads(self) -> int:
        """How many read one copy of the dataset at a time."""
        return (self.workers if self.uses_threads else 1) * self.concurrency

    @property
    def checks_draws(self) -> bool:
        """A seeded pass is read on threads beside the trainer: see `DrawCheck`."""
        return self.uses_threads and not self.kind.carries_generators

    @property
    def avoids_own_state(self) -> bool:
        """The stream's state would lose samples, so inside a pass it is replayed."""
        return self.is_iterable and self.is_stateful and self.contents.hides_shuffle_buffer

    @property
    def is_stateful(self) -> bool:
        return keeps_state(self.dataset)

    @property
    def shared_dataset(self) -> Any:
        """The dataset that loading reads, if that is the trainer's own object."""
        if self.uses_processes:
            return None
        return self.dataset.instance() if isinstance(self.dataset, LazyDataset) else self.dataset

    @property
    def pins_batches(self) -> bool:
        """Batch i of a map-style dataset has to go to worker i % n."""
        is_carried = self.kind.carries_generators and self.uses_processes
        return self.in_order and (self.is_stateful or is_carried or self.has_inner_states)

    @property
    def drains(self) -> bool:
        """What is read ahead changes a dataset that outlives the pass, so what torch would read is read."""
        keeps_inner = (self.kind.carries_generators or self.uses_threads) and self.has_inner_states
        is_changed = self.is_iterable or self.is_stateful or keeps_inner
        return (self.persistent or self.uses_threads) and is_changed

    @property
    def is_paced(self) -> bool:
        """Reading further ahead than torch could show: in a dataset that stays, a queue or a shared value."""
        if not self.workers or self.stream:
            return False
        is_default = self.max_buffer_bytes is None and isinstance(self.prefetch_factor, DefaultPrefetch)
        may_be_used_up = self.is_iterable and not self.is_stateful and is_default
        return self.drains or may_be_used_up or self._has_shared_values

    @property
    def _has_shared_values(self) -> bool:
        return bool(self.contents.shared or self.source.shared_values)

    @property
    def loads_ahead_for_device(self) -> bool:
        """With no workers, `next()` also loads the batches after its own, for the device's thread."""
        if self.workers or self.device is None or self.stream:
            return False
        has_work = self.device_transform is not None or torch.device(self.device) != torch.device("cpu")
        is_moved = self.has_inner_states or (self.contents.generators and self.kind.carries_generators)
        return has_work and not (self.is_iterable or self.is_stateful or is_moved or self._has_shared_values)

    @property
    def saves_dataset(self) -> bool:
        """The dataset has a state that lasts from one pass to the next, and snapshots hold it."""
        is_unsaved = self.is_iterable and self.snapshot_every is None
        return self.is_stateful and not is_unsaved and not hugging_face.is_stream(self.dataset)

    @property
    def rewinds(self) -> bool:
        """When a pass is left, the dataset is put back to where the trainer was.

        Without `seed`, persistent workers instead finish what torch's would have had in flight.
        """
        can_go_back = self.saves_dataset and not self.avoids_own_state
        if self.uses_threads and self.threads == 1 and not (self.is_iterable or self.stream):
            # An inner state may be the trainer's too, and on a thread nobody can tell who changed it.
            can_go_back |= bool(self.contents.generators) and not self.has_inner_states
        if self.persistent:
            return can_go_back and not self.kind.carries_generators
        return self.uses_threads and can_go_back and self.shared_dataset is not None

    @property
    def rewinds_here(self) -> bool:
        """And the dataset is the trainer's own object, which a thread reads."""
        return self.rewinds and self.shared_dataset is not None

    def substitutes(self, epoch: int) -> Shard | None:
        return self.source.substitutes(epoch) if self.on_error == "replace" else None

    def keeps_earlier(self, epoch: int) -> bool:
        """The substitutes for bad samples have to be found as the sampler is read."""
        return self.on_error == "replace" and self.substitutes(epoch) is None

    def indexed_batches(self, epoch: int, origin: Origin, progress: Progress) -> IndexedBatches:
        return indexed_batches(
            self.source, epoch, origin, progress, with_substitutes=self.on_error == "replace"
        )

    @property
    def is_portable(self) -> bool:
        """The position is the same on all ranks, and any rank can go on from it."""
        source = self.source
        if self.stream:
            return True
        if self.is_iterable or self.is_stateful or self.allows_gaps or not source.is_indexed:
            return False
        if self._has_own_seed and self.world > 1:
            return False
        is_sharded = source.rank_and_replicas is not None and not isinstance(source.iterable, SeededShuffle)
        is_sharded &= source.bucketed is None or self.replicas > 1 or self.world == 1
        if self.uneven and self.world > 1 and not is_sharded:  # then each rank has a dataset of its own
            return False
        has_one_order = is_sharded or not self.kind.carries_generators
        return has_one_order and not _differs_by_rank(self.device_transform)

    def identity(self) -> dict[str, Any]:
        """See `Checkpoint.identity`."""
        if self.stream:
            return {"dataset kind": "stoker.Stream", **self.stream.identity()}
        common = {
            "dataset kind": "iterable" if self.is_iterable else "map-style",
            "seed": self.seed,
            "whether the dataset has a state": self.is_stateful,
            "number of torch generators": len(self.source.generators),
        }
        if self.is_iterable:
            return common
        return {**common, "dataset length": length_of(self.dataset), **self.source.identity()}

    def batching(self) -> dict[str, Any]:
        source = self.source
        if source.bucketed is not None:
            budget, most, world = source.bucketed.capacity(self.replicas)
            return {"batch size": None, "budget": budget, "max_batch_size": most, "number of replicas": world}
        size = source.batch_size or getattr(source.iterable, "batch_size", None)
        size = size if source.is_batched and isinstance(size, int) else None
        return {"batch size": size, "drop_last": source.drop_last, "number of replicas": self.replicas}

    def location(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "world size": max(self.world, self.replicas),
            "sampler rank": self.sampler_rank,
            "num_workers": self.workers,
            "persistent_workers": self.persistent,
        }

    def checkpoint_fields(self) -> dict[str, Any]:
        """The fields of a `Checkpoint` that the options decide."""
        is_portable, mixture = self.is_portable, self.source.mixture
        has_own = not is_portable or self.kind.carries_generators or self.on_error != "raise"
        has_own = has_own or bool(self.contents.stateful) or self.contents.has_lazy_state
        return {
            "identity": self.identity(),
            "batching": self.batching(),
            "location": self.location() if has_own and not self.stream else None,
            "is_portable": is_portable,
            "mixture": None if mixture is None else mixture.state,
        }

    def job(
        self, dataset_epoch: int | None, inner: InnerState, hints: ProbeHints, *, inline: bool
    ) -> LoaderJob:
        own: dict[str, Any] = {
            "inner": None if self.uses_processes else inner,
            "contents": self.contents if self._are_contents_current and self.uses_processes else None,
            "hints": hints,
            "worker_init_fn": None if inline else self.worker_init_fn,
            "is_batched": self.source.is_batched,
            "dataset_epoch": dataset_epoch,
            "thread_started": threading.Semaphore(0) if self.uses_threads and not inline else None,
        }
        same = {name: getattr(self, name) for name in _JOB_FIELDS if name not in own}
        return LoaderJob(**own, **same)

    @property
    def first_workers(self) -> int:
        """Under "auto". Workers are added only after a batch, and a stream's first takes dozens of chunks."""
        is_local = self.stream and self.executor == "process"
        return min(rank_share().whole_cores, _MOST_FIRST_WORKERS) if is_local else 1

    def most_tasks(self) -> int:
        """The batches that could be loaded at once, by how far the sampler is read ahead."""
        source = self.source
        if self.stream:
            return MOST_AUTO_WORKERS
        if not (source.is_indexed or source.free_batches):
            return self.workers * self.prefetch_factor
        return source.count_batches() * (2 if self.prefetches_next_epoch and self.can_load_early else 1)

    def limits(self) -> Limits:
        batch_size = self.batching()["batch size"] or (self.concurrency if self.source.is_batched else 1)
        # A paced plan keeps to prefetch_factor by itself. Room for one more tells the scheduler that it has.
        most = None if isinstance(self.prefetch_factor, DefaultPrefetch) else self.prefetch_factor
        return Limits(
            in_order=self.in_order and not self.stream,  # a stream's plan keeps the order itself
            max_bytes=None if self.max_buffer_bytes is None else int(self.max_buffer_bytes),
            per_worker=most + 1 if most and self.is_paced else most,
            least_request=math.ceil(self.concurrency / batch_size),
            overlaps=self.concurrency > 1,
            timeout=self.timeout or None,
            sample_timeout=self.sample_timeout,
            max_retries=self.max_retries,
        )


def _differs_by_rank(transform: Any) -> bool:
    """A module in eval mode, or one with only weights, is taken to be the same on every rank."""
    return _may_change(transform) if isinstance(transform, torch.nn.Module) else is_stateful(transform)


def _may_change(module: torch.nn.Module) -> bool:
    return any(
        type(layer).get_extra_state is not torch.nn.Module.get_extra_state
        or type(layer).state_dict is not torch.nn.Module.state_dict
        or (layer.training and next(layer.buffers(recurse=False), None) is not None)
        for layer in module.modules()
    )
