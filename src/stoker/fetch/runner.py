"""What loading a map-style and an iterable dataset have in common: start-up, seeding, collation."""

from __future__ import annotations

import heapq
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings

from stoker import torch_private
from stoker.call_context import Context, this_thread
from stoker.fetch.collate import Collator
from stoker.fetch.columns import Columns, columns_for
from stoker.fetch.job import Phase, Seat
from stoker.fetch.lazy import LazyDataset
from stoker.fetch.lookout import Lookout
from stoker.fetch.recipe import WHOLE_BATCH, Recipe, Setup
from stoker.observe.counters import LONG_SECONDS, SLOWEST
from stoker.order import generators
from stoker.order.generators import GeneratorStates

TIMED_SECONDS = 20e-6  # cheaper samples are neither timed nor marked, which would slow them by a tenth
# Time in the dataset earns credit, and each sample spends TIMED_SECONDS of it. So a worker's first thousand
# samples are timed, and after a slow one among cheap ones, as many as leave the average above that mark.
_FIRST_CREDIT, _MOST_CREDIT = 0.02, 2.0
_LOOK_EVERY = 16
_thread_start = threading.Lock()


def seed_datapipe(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


class LoaderRunner:
    def __init__(self, recipe: Recipe, seat: Seat) -> None:
        self.recipe, self.seat, self.board = recipe, seat, seat.board
        self.dataset = recipe.dataset
        self.collator = Collator(seat.allocate, in_worker=seat.own_process)
        self.is_default_collate = recipe.is_batched and recipe.collate_fn is default_collate
        self._collate = self.collator if self.is_default_collate else recipe.collate_fn
        self.is_new = True  # no pass has begun
        self._start_error: Exception | None = None
        self._dataset_epoch = recipe.dataset_epoch
        self._watch: generators.Watch | None = None
        self._initial: GeneratorStates = {}
        self.lookout = Lookout()
        self._credit = _FIRST_CREDIT
        self._small_batches = 0  # that are taken to have no large sample, since the last had none
        self._has_timed = False  # a sample of the present batch
        self._slowest: list[float] = [0.0] * SLOWEST
        self.slow: list[tuple[float, int]] = []
        self.timings = [0.0, 0.0, 0.0]  # fetch, collate and transform, of the present batch
        self.setup: Setup

    def begin(self, setup: Setup) -> None:
        self.setup = setup
        if self._start_error:
            raise self._start_error
        if self.is_new:
            try:
                self._start()
            except Exception as error:
                self._start_error = error
                raise
        elif self.seat.own_process:
            seed_datapipe(self.dataset, setup.shared_seed)
        if setup.dataset_epoch != self._dataset_epoch:
            self.pass_on_epoch()
        self.writes_columns = self.is_default_collate and self.collator.is_stock
        was_new, self.is_new = self.is_new, False
        self.lookout.stop_comparing()
        self.resume(load=(was_new and self._owns_dataset) or setup.is_resumed)
        if was_new and self.seat.num_workers > 1:
            recipe = self.recipe
            own = {
                "dataset": self.dataset,
                "collate_fn": recipe.collate_fn,
                "batch_transform": recipe.batch_transform,
            }
            self.lookout.compare_with_peers(own if self.seat.own_process else {}, is_stream=recipe.is_stream)

    def resume(self, *, load: bool) -> None:
        """Go to the position of `setup.lane`. With `load`, the dataset does not hold its state yet."""
        raise NotImplementedError

    def expect(self, payloads: Sequence[Any]) -> None:
        pass

    def close(self) -> None:
        pass

    def pass_on_epoch(self) -> None:
        self._dataset_epoch = self.setup.dataset_epoch
        if self._dataset_epoch is not None and self._takes_epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._dataset_epoch)

    @property
    def _owns_dataset(self) -> bool:
        return self.seat.own_process or (self.recipe.thread_started is not None and self._takes_epoch)

    @property
    def _takes_epoch(self) -> bool:
        """The trainer's call of `set_epoch` does not reach this copy."""
        return self.seat.own_process or self.dataset is not self.recipe.dataset

    def _start(self) -> None:
        recipe, seat = self.recipe, self.seat
        if seat.own_process:
            self._start_process()
        elif recipe.thread_started is None:
            self._build(LazyDataset.instance)
            self._shard(1)
        else:
            try:
                self._build(LazyDataset.build)
                self._shard(1)
                if recipe.worker_init_fn:
                    # It may well seed the generators, which are the trainer's. The trainer is waiting.
                    with _thread_start, generators.preserved():
                        recipe.worker_init_fn(seat.worker_id)
            finally:
                recipe.thread_started.release()

    def _start_process(self) -> None:
        """The steps of torch's workers, in their order."""
        seat, base_seed = self.seat, self.setup.base_seed
        seed = base_seed + seat.worker_id
        random.seed(seed)
        torch.manual_seed(seed)
        entropy = [seat.worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
        np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        seed_datapipe(self.dataset, self.setup.shared_seed)
        self.collator.install()
        torch_private.set_worker_info(seat.worker_id, seat.num_workers, seed, self.dataset)
        if self._build(lambda lazy: lazy.instance()):
            torch_private.set_worker_info(seat.worker_id, seat.num_workers, seed, self.dataset)
        self._shard(seat.num_workers)
        if self.recipe.worker_init_fn:
            self.recipe.worker_init_fn(seat.worker_id)
        if self.recipe.seed is None:
            self._watch = generators.Watch()
            self._initial = self._watch.states

    def _build(self, build: Callable[[LazyDataset[Any]], Any]) -> bool:
        if not isinstance(self.dataset, LazyDataset):
            return False
        self.dataset, self._dataset_epoch = build(self.dataset), None
        return True

    def _shard(self, num_workers: int) -> None:
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            world, number = self.recipe.world, self.seat.worker_id % num_workers
            graph_settings.apply_sharding(
                self.dataset, world * num_workers, number * world + self.recipe.rank
            )

    def restore_generators(self, states: GeneratorStates) -> None:
        """Put a worker's own generators at a snapshot, whatever it has loaded since."""
        if self._watch:
            self._watch.move_to({**self._initial, **states})

    def moved_generators(self) -> GeneratorStates:
        return self._watch.changes() if self._watch else {}

    def context(self, batch: int, *key: object) -> Context:
        setup, seat = self.setup, self.seat
        root = setup.base_seed if self.recipe.seed is None else self.recipe.seed
        return Context((root, setup.epoch, batch, *key), setup.epoch, batch, seat.worker_id, seat.num_workers)

    def call(self, context: Context, function: Callable[..., Any], *args: Any) -> Any:
        """Run user code in a context, and with `seed` under generators seeded from it."""
        outer, this_thread.context = this_thread.context, context
        trainers = None
        try:
            if self.recipe.seed is not None and (self.seat.own_process or not this_thread.background):
                trainers = None if self.seat.own_process else generators.capture()
                generators.seed_all(context.digest)
            if time.monotonic() >= self.lookout.measure_at:
                return self.lookout.measure(function, args)
            return function(*args)
        finally:
            this_thread.context = outer
            if trainers:
                generators.restore(trainers)

    @property
    def is_timing(self) -> bool:
        return self._credit > 0

    def timed(self, slot: int, seconds: float) -> None:
        self._has_timed = True
        if seconds > self._slowest[0]:
            heapq.heapreplace(self._slowest, min(seconds, LONG_SECONDS))
            self.slow.append((seconds, slot))

    def take_slow(self) -> tuple[tuple[float, int], ...]:
        if not self._has_timed:
            self.timed(WHOLE_BATCH, self.timings[0])
        slow, self.slow, self._has_timed = self.slow, [], False
        return tuple(slow)

    def columns(self, first: Any, count: int) -> Columns | None:
        if self._small_batches or not self.writes_columns or count < 2:
            self._small_batches = max(0, self._small_batches - 1)
            return None
        columns = columns_for(first, count, self.collator)
        self._small_batches = 0 if columns else _LOOK_EVERY
        return columns

    def fetched(self, started: float, count: int) -> float:
        """Account for the fetch of a batch, and mark the start of its collation."""
        now = self.board.enter(Phase.COLLATING)
        self.timings[0] = now - started
        credit = self._credit + now - started - count * TIMED_SECONDS
        self._credit = min(credit, _MOST_CREDIT) if credit > 0 else 0.0
        if not count and self.lookout.values is not None:
            self.lookout.read((), is_last=True)
        return now

    def finish(self, samples: Any, context: Context, started: float) -> Any:
        """Collate and transform."""
        if self.lookout.values is not None:
            read = samples if self.recipe.is_batched else [samples]
            self.lookout.read(read, is_last=len(read) < (self.recipe.batch_size or 1))
        context.at("collate")
        batch = self._collate(samples)
        self.timings[1] = time.monotonic() - started
        return self.transform(batch, context)

    def transform(self, batch: Any, context: Context) -> Any:
        if self.recipe.batch_transform is not None:
            context.at("transform")
            started = self.board.enter(Phase.TRANSFORMING)
            batch = self.recipe.batch_transform(batch)
            self.timings[2] = time.monotonic() - started
        return batch
