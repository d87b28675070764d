"""What loading a map-style and an iterable dataset have in common: start-up, collation and transforms."""

from __future__ import annotations

import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    default_collate,
    default_convert,
    graph_settings,
)

from stoker import global_rng
from stoker._compat import torch as torch_private
from stoker.call_context import CacheUse, Context, this_thread
from stoker.checks import is_read_in_chunks
from stoker.collate.collator import Collator
from stoker.engine.protocol import WorkerEnv
from stoker.engine.ray import built
from stoker.engine.status import Phase
from stoker.fetch.lazy import LazyDataset
from stoker.fetch.messages import EpochConfig, WorkerConfig
from stoker.fetch.probe import WorkerProbe
from stoker.fetch.randomness import randomness_for
from stoker.state.contents import Contents
from stoker.state.inner import InnerState
from stoker.state.progress import InnerStates, Snapshot, WorkerState
from stoker.state.serialize import Serialized, deserialize, serialize
from stoker.state.user_states import state_if_opened, takes_epoch

_GIVEN_EPOCH = "given epoch"
_thread_start = threading.Lock()


def seed_datapipe(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def contents_of(
    dataset: Any, collate_fn: Any, batch_transform: Any, *, is_read_here: bool = True
) -> Contents:
    """All that is on the way to a batch. These names begin the paths in a stored state."""
    roots = {"dataset": dataset, "collate_fn": collate_fn, "batch_transform": batch_transform}
    roots = {name: root for name, root in roots.items() if root is not None and root is not default_collate}
    stream = "dataset" if isinstance(dataset, IterableDataset) and not is_read_in_chunks(dataset) else None
    return Contents(roots, stream=stream, apart="dataset", is_read_here=is_read_here)


class LoaderRunner(ABC):
    """A loader's job as it runs in one worker, or in the trainer where there is none."""

    epoch: EpochConfig
    inner: InnerState
    opening_inner: InnerStates  # as this pass found them

    def __init__(self, config: WorkerConfig, env: WorkerEnv) -> None:
        self.config, self.env, self.status = config, env, env.status
        self.dataset = config.dataset
        self.randomness = randomness_for(config, env.own_process)
        self.probe = WorkerProbe(config)
        self.collator = Collator(env.arena, in_worker=env.own_process)
        self.fetch_seconds = self.collate_seconds = self.transform_seconds = 0.0  # of the present batch
        self._collate: Callable[[Any], Any] = config.collate_fn
        if config.is_batched and config.collate_fn is default_collate:
            self._collate = self.collator
        elif config.collate_fn is default_convert:
            self._collate = self.collator.convert
        self._is_new = True  # no pass has begun
        self._start_error: Exception | None = None
        self._dataset_epoch = config.dataset_epoch
        self._state_at_start: Serialized | None = None  # of the latest pass, if it may be rewound

    def start_pass(self, config: EpochConfig) -> None:
        if self._start_error is not None:
            raise self._start_error
        was_new = self._is_new
        if config.rewind_to and not (was_new or config.rewind_to.ended):
            self._rewind(config.rewind_to)
        self.epoch, self.probe.cache_use = config, CacheUse()
        if was_new:
            try:
                self._start()
            except Exception as error:
                self._start_error = error
                raise
        elif self.env.own_process:
            seed_datapipe(self.dataset, config.seeds.shared)
        self._open_inner(was_new)
        self._is_new = False
        self.has_stock_collate = self._collate is self.collator and self.collator.is_stock
        # Where no user code sees the batch in this process, its tensors need never be made here.
        is_seen = self.config.batch_transform is not None
        self.encodes = self.has_stock_collate and self.env.arena is not None and not is_seen
        self.probe.stop_comparing()
        if was_new:
            inner = self.inner
            opening = config.state.opening
            is_carried = self.env.own_process and bool(opening.generators or opening.inner)
            self.probe.start_comparing(lambda: inner.contents.generators, self.env, is_carried=is_carried)
        load = (was_new and self.env.own_process) or config.is_resumed or config.is_replacement
        if self.env.own_process and (
            self.config.rewinds or (self.config.is_stateful and not self.config.is_iterable)
        ):
            self._state_at_start = (load and config.state.opening.state) or state_if_opened(self.dataset)
        self.go_to(config.state, load=load)

    @abstractmethod
    def go_to(self, state: WorkerState, *, load: bool) -> None:
        """Go to a position. With `load`, the dataset does not hold its state yet."""

    def expect(self, payloads: Sequence[Any]) -> None:  # noqa: B027
        pass

    def capture_inner(self) -> InnerStates:
        """For a snapshot. A worker's also says which epoch its dataset had been given."""
        states = self.inner.without_trainers_states(self.inner.capture())
        if states and self.env.own_process:
            states[_GIVEN_EPOCH] = serialize(self._dataset_epoch)
        return states

    def pass_on_epoch(self) -> None:
        """Give this worker's copy of the dataset the epoch that the trainer has given its own."""
        epoch = self._dataset_epoch = self.epoch.dataset_epoch
        is_copy = self.env.own_process or self.dataset is not self.config.dataset
        if epoch is not None and is_copy and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def context(self, batch: int, *key: object) -> Context:
        epoch, env = self.epoch.epoch, self.env
        context = Context((self.epoch.root, epoch, batch, *key), epoch, batch, env.worker_id, env.num_workers)
        context.cache_use = self.probe.cache_use
        return context

    def call(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        """Run user code in a context."""
        outer, this_thread.context = this_thread.context, context
        try:
            if time.monotonic() >= self.probe.measure_at:
                function = partial(self.probe.measure, function)
            if self.randomness.seeds_batches:
                return self.randomness.call(context, function, argument)
            return function(argument)
        finally:
            this_thread.context = outer

    def finish(self, samples: Any, context: Context, started: float) -> Any:
        """Collate and transform what has been fetched since `started`."""
        now = self.status.enter(Phase.COLLATING)
        self.fetch_seconds = now - started
        context.at("collate")
        batch = self.collator.encoded(samples) if self.encodes else self._collate(samples)
        self.collate_seconds = time.monotonic() - now
        return batch if self.config.batch_transform is None else self.transform(batch, context)

    def transform(self, batch: Any, context: Context) -> Any:
        assert self.config.batch_transform is not None
        context.at("transform")
        started = self.status.enter(Phase.TRANSFORMING)
        batch = self.config.batch_transform(batch)
        self.transform_seconds = time.monotonic() - started
        return batch

    def _open_inner(self, was_new: bool) -> None:
        """A worker process goes on from the end of the pass before, and only then gets the new epoch."""
        config, epoch, opening = self.config, self.epoch, self.epoch.state.opening.inner
        if was_new and config.inner is not None:  # several threads could not keep it in step with a batch
            self.inner = config.inner if self.env.num_workers == 1 else InnerState(Contents({}))
        elif was_new:
            contents = None if config.worker_init_fn else config.contents
            if epoch.dataset_epoch != self._dataset_epoch:
                self.pass_on_epoch()
                contents = None
            if contents is None or contents.differs_by_process or contents.is_outdated():
                contents = contents_of(self.dataset, config.collate_fn, config.batch_transform)
            self.inner = InnerState(contents, is_copy=True, seeds=config.seeds_private_generators)
            if _GIVEN_EPOCH in opening:
                self._dataset_epoch = deserialize(opening[_GIVEN_EPOCH])
        if self.env.own_process and (bool(opening) if was_new else not config.is_iterable):
            self.inner.unseed()
            self.inner.restore(opening, is_between_passes=True)
        if has_new_epoch := epoch.dataset_epoch != self._dataset_epoch:
            self.pass_on_epoch()
        if self.env.own_process and not was_new:  # or else only loading has changed them, which is followed
            self.inner.look(None if has_new_epoch and takes_epoch(self.dataset) else self.inner.contents)
        self.opening_inner = self.inner.capture() if self.env.own_process and config.is_iterable else opening

    def _rewind(self, received: WorkerState) -> None:
        """Undo what this worker read ahead of the trainer in the pass that was left."""
        opening = Snapshot(received.opening.generators, self._state_at_start or received.opening.state)
        self.epoch = self.epoch._replace(is_rewind=True)
        self.go_to(received._replace(opening=opening).before_last_batch(), load=True)

    def _start(self) -> None:
        config, env = self.config, self.env
        if env.own_process:
            self._start_process()
        elif config.thread_started is None:
            self._build_and_shard(1)
        else:
            try:
                self._build_and_shard(1)
                if config.worker_init_fn:
                    # It may well seed the generators, which are the trainer's. The trainer is waiting.
                    with _thread_start, global_rng.preserved():
                        config.worker_init_fn(env.worker_id)
            finally:
                config.thread_started.release()

    def _start_process(self) -> None:
        """The steps of torch's workers, in their order."""
        env, (base_seed, shared_seed) = self.env, self.epoch.seeds
        assert base_seed is not None
        seed = base_seed + env.worker_id
        random.seed(seed)
        torch_private.manual_seed(seed)
        entropy = [env.worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
        np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        seed_datapipe(self.dataset, shared_seed)
        self.collator.install()
        reads = self.probe.info_reads
        torch_private.set_worker_info(env.worker_id, env.num_workers, seed, self.dataset, reads)
        self._build_and_shard(env.num_workers)
        torch_private.set_worker_info(env.worker_id, env.num_workers, seed, self.dataset, reads)
        self.randomness.start(self._initialize if self.config.worker_init_fn else None)

    def _initialize(self) -> None:
        assert self.config.worker_init_fn is not None
        with built.noting_changes():
            self.config.worker_init_fn(self.env.worker_id)

    def _build_and_shard(self, num_workers: int) -> None:
        if isinstance(self.dataset, LazyDataset):
            given = getattr(self.dataset, "given_epoch", None)  # of a `cluster.dataset`
            self.dataset, self._dataset_epoch = self.dataset.instance(), given
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            world, rank = self.config.world, self.config.process_rank
            number = self.env.worker_id % num_workers
            graph_settings.apply_sharding(self.dataset, world * num_workers, number * world + rank)
