"""Checks of the options that torch does not have."""

from __future__ import annotations

import math
import operator
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from stoker._compat import callers
from stoker._compat import datasets as hugging_face
from stoker.checks import check_callable, checked_int, is_read_in_chunks, length_of
from stoker.diagnostics.monitor import Monitor
from stoker.engine.backend import executor_kind
from stoker.fetch.lazy import LazyDataset
from stoker.fetch.messages import needs_fixed_workers
from stoker.fetch.runner import contents_of
from stoker.loader.drawn_seed import DrawnSeed
from stoker.rank_share import rank_share
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.state.contents import Contents
from stoker.state.cursors import unsaved_cursor
from stoker.state.serialize import is_stateful
from stoker.state.user_states import takes_epoch


class DefaultPrefetch(int):
    """torch's default of 2, which caps nothing, also when a framework passes it back in."""

    __slots__ = ()


class AutoWorkers(int):
    """`num_workers="auto"` as the integer that frameworks expect, also when they pass it back in."""

    __slots__ = ()


def resolved_workers(num_workers: Any) -> Any:
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be an integer or "auto", got {num_workers!r:.80}')
    return AutoWorkers(max(2, rank_share().whole_cores))  # Lightning warns of fewer than two


def keeps_state(dataset: Any) -> bool:
    return dataset.keeps_state if isinstance(dataset, LazyDataset) else is_stateful(dataset)


def state_holder(dataset: Any, contents: Contents) -> str | None:
    """What has a `state_dict` on the way to a batch, modules apart."""
    has_own = keeps_state(dataset) or contents.has_lazy_state
    return "the dataset" if has_own else next(iter(contents.stateful), None)


def has_set_epoch(dataset: Any, contents: Contents) -> bool:
    """It or anything else on the way to a batch."""
    factory = dataset.factory if isinstance(dataset, LazyDataset) else None
    return takes_epoch(dataset) or takes_epoch(factory) or contents.takes_epoch


def implies_persistence(loader: Any) -> bool:
    """`prefetch_next_epoch` does, unless kept workers would miss the trainer's own calls of a `set_epoch`."""
    if not loader.prefetch_next_epoch:
        return False
    contents = contents_of(loader.dataset, loader.collate_fn, loader.batch_transform, is_read_here=False)
    return not has_set_epoch(loader.dataset, contents)


def check(loader: Any) -> None:
    _check_values(loader)
    _check_uneven(loader.uneven, loader.process_group)
    _check_workers(loader, executor_kind(loader.executor))
    if loader.seed is not None and loader.generator is not None and not isinstance(loader.seed, DrawnSeed):
        raise ValueError(
            "seed and generator both decide the order and the random augmentation: use only one of them"
        )
    if loader.seed is not None and callers.is_deterministic_engine_calling():
        raise ValueError(
            "ignite's DeterministicEngine resumes by seeding the global generators, and never tells a loader "
            "its position, so with seed the batches would differ after a resume. Leave out seed and "
            "num_workers='auto', or use ignite's Engine and save the loader in the checkpoint."
        )
    is_chunked = is_read_in_chunks(loader.dataset)
    if loader.prefetch_next_epoch and loader.seed is None and not is_chunked:
        raise ValueError(
            "Without seed, an epoch depends on what the trainer draws before it, so it cannot be loaded "
            'early: prefetch_next_epoch needs seed= or num_workers="auto"'
        )
    if is_chunked:
        _check_chunked(loader)
    elif isinstance(loader.num_workers, AutoWorkers):
        _check_auto(loader)
    _check_buckets(loader)
    if loader.device is not None:
        from stoker.device.stage import check_device

        check_device(loader.device)
    elif loader.device_transform is not None:
        raise ValueError(
            'device_transform needs device=, which may be "cpu"; use batch_transform to run in the workers'
        )
    if isinstance(loader.dataset, IterableDataset) and not is_chunked:
        _check_stream(loader)


def _check_values(loader: Any) -> None:
    checked_int("concurrency", loader.concurrency, 1)
    checked_int("max_retries", loader.max_retries, 0)
    checked_int("device_prefetch", loader.device_prefetch, 1)
    if loader.seed is not None:
        checked_int("seed", loader.seed)
    if loader.max_errors is not None:
        checked_int("max_errors", loader.max_errors, 0)
    if (size := loader.max_buffer_bytes) is not None:
        checked_int("max_buffer_bytes", int(size) if type(size) is float and math.isfinite(size) else size, 1)
    if loader.snapshot_every_n_steps not in ("auto", None):
        checked_int('snapshot_every_n_steps, if not "auto",', loader.snapshot_every_n_steps, 0)
    if loader.on_error not in ("raise", "skip", "replace"):
        raise ValueError(f'on_error must be "raise", "skip" or "replace", got {loader.on_error!r}')
    seconds = loader.sample_timeout
    if seconds is not None and not (isinstance(seconds, (int, float)) and 0 < seconds < math.inf):
        raise ValueError(f"sample_timeout must be a positive number of seconds, or None, got {seconds!r}")
    for name in ("batch_transform", "device_transform"):
        if getattr(loader, name) is not None:
            check_callable(name, getattr(loader, name))
    if not isinstance(loader.prefetch_next_epoch, bool):
        raise TypeError(f"prefetch_next_epoch must be True or False, got {loader.prefetch_next_epoch!r:.80}")
    if loader.monitor is not None:
        Monitor.of(loader.monitor)


def _check_uneven(uneven: Any, group: Any) -> None:
    if not (uneven is None or (isinstance(uneven, str) and uneven in ("drop", "pad", "keep"))):
        raise ValueError(f'uneven must be "drop", "pad", "keep" or None, got {uneven!r:.80}')
    if group is None or uneven is None:  # a subclass may have a `process_group` of its own
        return
    if type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not in process_group: give each rank the group that it belongs to")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a torch.distributed.ProcessGroup, got {group!r:.80}")


def _check_workers(loader: Any, executor: str) -> None:
    workers = operator.index(loader.num_workers)
    if executor == "ray" and workers == 0:
        raise ValueError("num_workers is the number of Ray actors, so it must be at least 1")
    if executor != "ray" and getattr(loader.dataset, "needs_ray", False) is True:
        raise ValueError(
            "A dataset from cluster.dataset() exists only in Ray workers: pass executor=cluster, "
            "or use stoker.LazyDataset"
        )
    if executor != "process" and loader.multiprocessing_context is not None:
        raise ValueError('multiprocessing_context is only for executor="process"')
    if loader.sample_timeout is not None and (workers == 0 or executor == "thread"):
        raise ValueError(
            'sample_timeout needs workers that can be killed: use num_workers > 0 and executor="process"'
        )
    if executor == "thread" and isinstance(loader.num_workers, AutoWorkers):
        raise ValueError('num_workers="auto" needs executor="process" or Ray: give threads a number')
    if executor == "thread" and workers > 1 and keeps_state(loader.dataset):
        raise ValueError(
            "Threads share one dataset, so its state_dict() would match no batch: "
            'use executor="process", or one thread'
        )


def _check_auto(loader: Any) -> None:
    """A module is taken to be stateless until a worker sees its buffers change."""
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset):
        raise needs_fixed_workers("this one is iterable")
    contents = contents_of(dataset, loader.collate_fn, loader.batch_transform, is_read_here=False)
    if holder := state_holder(dataset, contents):
        raise needs_fixed_workers(f"{holder} has a state_dict")
    if cursor := unsaved_cursor(dataset):
        raise needs_fixed_workers(f"it takes its samples from {cursor}")


def _check_buckets(loader: Any) -> None:
    if isinstance(loader.sampler, BucketSampler) and loader.batch_size is not None:
        raise ValueError(
            "A BucketSampler gives whole batches: pass it as batch_sampler, without a batch_size"
        )
    for sampler in (loader.sampler, loader.batch_sampler):
        if isinstance(sampler, BucketSampler) and length_of(loader.dataset) not in (
            None,
            sampler.num_samples,
        ):
            raise ValueError(
                f"The BucketSampler has {sampler.num_samples} lengths, but the dataset has "
                f"{len(loader.dataset)} samples. Take the lengths after any filter or split."
            )


def _check_chunked(loader: Any) -> None:
    stream, world = loader.dataset, 1
    with suppress(ValueError):  # a framework has yet to make the process group; iter() checks again
        world = stream.shard()[1]
    if world > 1 and stream.schedule is None and loader.uneven is None:
        raise ValueError(
            "The ranks get different numbers of batches from a Stream without weights, so the first to end "
            'would leave the others waiting. Pass uneven="drop" to train, "pad" to evaluate on every '
            'sample, or "keep" if the ranks never wait for each other.'
        )
    if loader.concurrency > 1:
        raise ValueError("concurrency needs a map-style dataset: a Stream reads remote files ahead by itself")
    contents = contents_of(loader.dataset, loader.collate_fn, loader.batch_transform, is_read_here=False)
    if holder := state_holder(loader.dataset, contents):
        raise ValueError(
            f"{holder} has a state_dict, but any worker may load any chunk or batch of a Stream, so its "
            "functions must keep nothing between calls"
        )


def _check_stream(loader: Any) -> None:
    if loader.executor == "thread" and loader.num_workers > 1:
        raise ValueError(
            'An iterable dataset would be read whole by each thread: use executor="process", or one thread'
        )
    if loader.concurrency > 1:
        raise ValueError("concurrency needs a map-style dataset: for an iterable one, use more workers")
    if loader.on_error != "raise":
        raise ValueError(
            "on_error needs a map-style dataset, since a generator that has raised is finished: "
            "catch the error inside the dataset's __iter__"
        )
    is_asked_for = loader.snapshot_every_n_steps not in ("auto", None, 0)
    if is_asked_for and hugging_face.has_shuffle_buffer(loader.dataset):
        raise ValueError(
            "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so resuming from it "
            "loses and repeats samples: use snapshot_every_n_steps=None, which replays the epoch"
        )
