"""Accelerate's two wrappers, around a Stoker loader and with a state that allows for their reading ahead.

Both fetch the next step's batches before they yield this step's, and call `_update_state_dict` before each
such fetch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler

from stoker.integrations import checkpoints, loaders
from stoker.loader.data_loader import DataLoader
from stoker.order import generators
from stoker.order.generators import GeneratorStates
from stoker.order.index_source import IndexSource

_KEY = "accelerate"


@dataclass
class Progress:
    """How far the training loop is in one epoch."""

    steps: int = 0
    is_at_end: bool = False  # it has the last batch, and has not asked for another
    generators: GeneratorStates | None = None  # as the batches that were read ahead found them


class PreparedLoader:
    """What `prepare` returns. Attributes that it lacks, such as `stats` and `close`, are the loader's."""

    base_dataloader: DataLoader[Any]
    iteration: int
    end_of_dataloader: bool
    batches_a_step = 1
    reads = True

    def __init__(self, wrapper: Any, loader: DataLoader[Any]) -> None:
        vars(self).update(vars(wrapper), base_dataloader=loader, use_stateful_dataloader=False)
        self.progress = Progress()
        self._is_loaded = False  # the progress is a checkpoint's, and the next pass goes on from it
        self._was_left = False  # a pass has begun and not ended, and no epoch was set since
        self._may_draw = False
        self._first_batch = self._lag = 0
        self._generators_ahead: GeneratorStates | None = None
        self._trainers_generators: GeneratorStates | None = None  # while the saved ones stand in
        chain = IndexSource(loader.sampler, loader.batch_sampler, None).chain
        self._seedable = [sampler for sampler in chain if isinstance(sampler, SeedableRandomSampler)]
        for sampler in self._seedable:
            # It would make one when first read, and a state taken then would not fit a new loader.
            sampler.generator = sampler.generator or torch.Generator(torch.get_default_device())

    def __iter__(self) -> Iterator[Any]:
        loader = self.base_dataloader
        if self._was_left and loader.seed is not None:
            self.iteration += 1  # Accelerate counts only whole passes, so the order would repeat
        progress = self.progress = self.progress if self._is_loaded else Progress()
        self._is_loaded, self._lag = False, 0
        if not progress.is_at_end:
            self._first_batch, skipped = loaders.batches_received(loader), progress.steps
            self._may_draw = loaders.draws_from_trainer(loader)
            self._lend_generators(progress)
            try:
                for batch in super().__iter__():  # type: ignore[misc]
                    self._return_generators()
                    self._was_left = True
                    progress.steps += 1
                    progress.is_at_end, progress.generators = self.end_of_dataloader, self._generators_ahead
                    used = (progress.steps - skipped) * self.batches_a_step
                    self._lag = 0 if progress.is_at_end else max(self._fetched() - used, 0)
                    if skipped and progress.is_at_end:
                        self._check_resumed_end()
                    yield batch
            finally:
                self._return_generators()
        else:
            self.iteration += 1
        self.progress, self._was_left, self._lag = Progress(), False, 0

    def _fetched(self) -> int:
        return loaders.batches_received(self.base_dataloader) - self._first_batch

    def _lend_generators(self, progress: Progress) -> None:
        """The first step of a resumed pass has made its draws already, before the checkpoint."""
        if progress.steps:
            self._trainers_generators = generators.capture()
            generators.restore(progress.generators or {})

    def _return_generators(self) -> None:
        if self._trainers_generators is not None:
            generators.restore(self._trainers_generators)
            self._trainers_generators = None

    def _update_state_dict(self) -> None:
        fetched = self._fetched()
        if fetched and fetched % self.batches_a_step == 0:
            self._return_generators()
            if self._may_draw:
                self._generators_ahead = generators.capture()

    def _check_resumed_end(self) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        self.base_dataloader.set_epoch(epoch)
        if epoch != self.iteration:
            self.iteration, self.progress, self._lag = epoch, Progress(), 0
        self._was_left = False

    def state_dict(self) -> dict[str, Any]:
        """What this rank's training loop has received."""
        state = self.base_dataloader.state_dict(self._lag) if self.reads else {}
        return {**state, _KEY: self._own_state(self.iteration, self.progress)}

    def state_after(self, epoch: int) -> dict[str, Any]:
        """With nothing left of that epoch, whether or not the training loop has seen its end."""
        state = loaders.state_after_pass(self.base_dataloader) if self.reads else {}
        return {**state, _KEY: self._own_state(epoch, Progress(steps=1, is_at_end=True))}

    def _own_state(self, epoch: int, progress: Progress) -> dict[str, Any]:
        seeds = [sampler.initial_seed for sampler in self._seedable]  # without data_seed, the process's own
        return {"epoch": epoch, "sampler_seeds": seeds, **vars(progress)}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        if not isinstance(state, Mapping) or _KEY not in state:
            checkpoints.warn_of_no_state("stoker.integrations.accelerate.prepare")
            return
        if self.reads:
            self.base_dataloader.load_state_dict(state, strict)
        own = state[_KEY]
        for sampler, seed in zip(self._seedable, own["sampler_seeds"], strict=False):
            sampler.initial_seed = seed
        self.iteration = own["epoch"]
        self.progress = Progress(own["steps"], own["is_at_end"], own["generators"])
        self._is_loaded, self._was_left, self._lag = True, False, 0

    @property
    def epoch(self) -> int:
        """The one under way, or else the next."""
        return self.iteration

    @property
    def is_resuming(self) -> bool:
        return self._is_loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __enter__(self) -> PreparedLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.base_dataloader.close()


class ShardedLoader(PreparedLoader, DataLoaderShard):  # type: ignore[misc]
    """Each rank loads its own share."""

    @property
    def total_batch_size(self) -> int:
        sampler = getattr(self.batch_sampler, "sampler", None)
        replicas: int = getattr(sampler, "num_replicas", 1) if loaders.is_dealt(sampler) else 1
        return int(super().total_batch_size) * replicas

    def begin(self) -> None:
        super().begin()
        sampler: Any = getattr(self.batch_sampler, "sampler", None)
        if loaders.is_dealt(sampler):
            # gather_for_metrics cuts padding off the end, and only the last rank's is there.
            size = sampler.order(self.iteration).size
            is_cut = sampler.uneven == "pad" and -size % sampler.num_replicas == 1 and not self._drop_last
            self.remainder = size % self.total_batch_size if is_cut else 0


class DispatchedLoader(PreparedLoader, DataLoaderDispatcher):  # type: ignore[misc]
    """The first rank loads for all."""

    def __init__(self, wrapper: Any, loader: DataLoader[Any]) -> None:
        self.reads = wrapper.state.process_index == 0
        if not self.reads:  # Accelerate opens the loader here too, and would leave its workers idle
            idle = dict.fromkeys(
                ("sample_timeout", "device", "device_transform", "monitor", "prefetch_factor")
            )
            loader = loaders.altered(
                loader, num_workers=0, persistent_workers=False, executor="process", timeout=0, **idle
            )
        super().__init__(wrapper, loader)
        self.batches_a_step = 1 if self.split_batches or self.submesh_tp else self.state.num_processes

    def _check_resumed_end(self) -> None:
        if not self._drop_last and self.remainder % self.state.num_processes:
            checkpoints.warn_inexact(
                "Accelerate fills up this epoch's last batch from its first one, which is another after a "
                "resume. Use drop_last=True, or dispatch_batches=False."
            )
