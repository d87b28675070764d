"""Accelerate's two wrappers, around a Stoker loader and with a state that allows for their reading ahead.

Both fetch the next step's batches before they yield this step's. So inside a pass the loader is a step ahead
of the training loop, and at the last step it is in the next epoch already.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler

from stoker._compat.accelerate import WrapperHooks
from stoker.global_rng import RngStates
from stoker.integrations import checkpoints, loaders
from stoker.integrations.checkpoints import ReadAheadRng
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader
from stoker.sampling.source import IndexSource

_KEY = "accelerate"


@dataclass
class LoopPosition:
    """How far the training loop is in one epoch."""

    epoch: int
    steps: int = 0
    is_at_end: bool = False  # it has the last batch, and has not asked for another
    rng_states: RngStates | None = None  # as the batches that were read ahead found them
    lag: int = 0  # how many those are


class PreparedLoader(WrapperHooks):
    """The wrapper that `prepare` returns. What it lacks, such as `stats` and `close`, is the loader's.

    Attributes:
        last_event: "set" by `set_epoch`, "loaded" from a state, "batch" once a pass has yielded, and "end"
            once it has been run to its end.
    """

    base_dataloader: DataLoader[Any]
    end_of_dataloader: bool
    batches_a_step = 1
    reads = True

    def __init__(self, wrapper: Any, loader: DataLoader[Any]) -> None:
        super().__init__(wrapper, loader)
        self.iteration = vars(self).pop("iteration")
        self.last_event: Literal["set", "loaded", "batch", "end"] = "set"
        self._position: LoopPosition | None = None  # between passes the loader's own is right
        self._read_ahead_rng = ReadAheadRng()
        self._may_draw = False
        self._first_batch = 0
        chain = IndexSource(loader.sampler, loader.batch_sampler, None).chain
        self._seedable = [sampler for sampler in chain if isinstance(sampler, SeedableRandomSampler)]
        for sampler in self._seedable:
            # It would make one when first read, and a state taken then would not fit a new loader.
            sampler.generator = sampler.generator or torch.Generator(torch.get_default_device())

    @property
    def position(self) -> LoopPosition:
        return self._position or LoopPosition(internals.epoch_of(self.base_dataloader))

    @property
    def epoch(self) -> int:
        """The epoch that the training loop is in, or else the next."""
        return self.position.epoch

    @property
    def batches_done(self) -> int:
        """The batches of that epoch that this rank's training loop has received."""
        return self.position.steps

    @property
    def iteration(self) -> int:
        """Accelerate's name for the epoch. It passes this to `set_epoch`, and adds 1 after a whole pass."""
        return self.epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self._position = None
        if epoch != self.epoch:  # a loader that was read to its end has counted by itself
            self.base_dataloader.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._position = None
        self.base_dataloader.set_epoch(epoch)
        if self._position is None or self.last_event != "loaded":
            self.last_event = "set"

    def __iter__(self) -> Iterator[Any]:
        if self.last_event != "loaded":
            # Accelerate counts only whole passes, so a seeded order would repeat after a break.
            is_next = self.last_event == "batch" and self.base_dataloader.seed is not None
            self._position = LoopPosition(self.epoch + is_next)
        self.last_event = "set"
        if self.position.is_at_end:
            self.iteration += 1
        else:
            yield from self._rest_of_pass(self.position)
        self._position, self.last_event = None, "end"

    def _rest_of_pass(self, position: LoopPosition) -> Iterator[Any]:
        self._first_batch, skipped = internals.batches_received(self.base_dataloader), position.steps
        self._may_draw = internals.draws_from_trainer(self.base_dataloader)
        rng = self._read_ahead_rng = ReadAheadRng(position.rng_states)
        if skipped:
            rng.swap_in()
        try:
            for batch in super().__iter__():  # type: ignore[misc]
                rng.swap_out()
                self.last_event = "batch"
                position.steps += 1
                position.is_at_end, position.rng_states = self.end_of_dataloader, rng.states or None
                used = (position.steps - skipped) * self.batches_a_step
                position.lag = 0 if position.is_at_end else max(self._fetched() - used, 0)
                if skipped and position.is_at_end:
                    self._check_resumed_end()
                yield batch
        finally:
            rng.swap_out()

    def _fetched(self) -> int:
        return internals.batches_received(self.base_dataloader) - self._first_batch

    def before_fetch(self) -> None:
        fetched = self._fetched()
        if fetched and fetched % self.batches_a_step == 0:
            self._read_ahead_rng.swap_out()
            if self._may_draw:
                self._read_ahead_rng.record()

    def _check_resumed_end(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """What this rank's training loop has received."""
        position = self.position
        state = self.base_dataloader.state_dict(position.lag) if self.reads else {}
        return {**state, _KEY: self._own_state(position)}

    def state_after(self, epoch: int) -> dict[str, Any]:
        """With nothing left of that epoch, whether or not the training loop has seen its end."""
        state = internals.state_after_pass(self.base_dataloader) if self.reads else {}
        return {**state, _KEY: self._own_state(LoopPosition(epoch, steps=1, is_at_end=True))}

    def _own_state(self, position: LoopPosition) -> dict[str, Any]:
        return {
            "epoch": position.epoch,
            # Without data_seed, each process makes up its own.
            "sampler_seeds": [sampler.initial_seed for sampler in self._seedable],
            "steps": position.steps,
            "is_at_end": position.is_at_end,
            "generators": position.rng_states,
        }

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        if not isinstance(state, Mapping) or _KEY not in state:
            checkpoints.warn_of_no_state("stoker.integrations.accelerate.prepare")
            return
        if self.reads:
            self.base_dataloader.load_state_dict(state, strict)
        own = state[_KEY]
        for sampler, seed in zip(self._seedable, own["sampler_seeds"], strict=False):
            sampler.initial_seed = seed
        self._position = LoopPosition(own["epoch"], own["steps"], own["is_at_end"], own["generators"])
        self.last_event = "loaded"

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __enter__(self) -> PreparedLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.base_dataloader.close()


class ShardedLoader(PreparedLoader, DataLoaderShard):  # type: ignore[misc]
    """The wrapper with which each rank loads its own shard."""

    @property
    def total_batch_size(self) -> int:
        sampler = getattr(self.batch_sampler, "sampler", None)
        replicas: int = getattr(sampler, "num_replicas", 1) if loaders.is_sharded(sampler) else 1
        return int(super().total_batch_size) * replicas

    def begin(self) -> None:
        super().begin()
        sampler: Any = getattr(self.batch_sampler, "sampler", None)
        if loaders.is_sharded(sampler):
            # gather_for_metrics cuts padding off the end, and only the last rank's is there.
            size = sampler.order(self.epoch).size
            is_cut = sampler.uneven == "pad" and -size % sampler.num_replicas == 1 and not self.drops_last
            self.remainder = size % self.total_batch_size if is_cut else 0


class DispatchedLoader(PreparedLoader, DataLoaderDispatcher):  # type: ignore[misc]
    """The wrapper with which the first rank loads for all."""

    def __init__(self, wrapper: Any, loader: DataLoader[Any]) -> None:
        self.reads = wrapper.state.process_index == 0
        if not self.reads:  # Accelerate opens the loader here too, and would leave its workers idle
            idle = dict.fromkeys(
                ("sample_timeout", "device", "device_transform", "monitor", "prefetch_factor")
            )
            loader = loaders.copy_with(
                loader, num_workers=0, persistent_workers=False, executor="process", timeout=0, **idle
            )
        super().__init__(wrapper, loader)
        self.batches_a_step = 1 if self.split_batches or self.submesh_tp else self.state.num_processes

    def _check_resumed_end(self) -> None:
        if not self.drops_last and self.remainder % self.state.num_processes:
            checkpoints.warn_inexact(
                "Accelerate fills up this epoch's last batch from its first one, which is another after a "
                "resume. Use drop_last=True, or dispatch_batches=False."
            )
