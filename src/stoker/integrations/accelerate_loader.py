"""Accelerate's two wrappers, around a Stoker loader and with a state that allows for their reading ahead.

Both fetch the next step's batches before they yield this step's. So inside a pass the loader is a step ahead
of the training loop, and at the last step it is in the next epoch already.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    SeedableRandomSampler,
)
from accelerate.utils import recursively_apply

from stoker._compat.accelerate import WrapperHooks
from stoker.checks import group_rank, is_read_in_chunks
from stoker.global_rng import RngStates
from stoker.integrations import checkpoints, loaders
from stoker.integrations.checkpoints import ReadAheadRng
from stoker.integrations.gradients import Loaded
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader, epoch_of, state_of
from stoker.loader.uneven.flag import ReadAheadFlag
from stoker.sampling.samplers import GatheredBatches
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
    strict = True  # of `load_state`
    gradients: Loaded | None = None  # that it has restored
    held_batch: Any = None  # the one that the loop has, during a pass

    def __init__(self, wrapper: Any, loader: DataLoader[Any]) -> None:
        super().__init__(wrapper, loader)
        self._position: LoopPosition | None = None  # between passes the loader's own is right
        self.iteration = vars(self).pop("iteration")
        self.last_event: Literal["set", "loaded", "batch", "end"] = "set"
        self._read_ahead_rng = ReadAheadRng()
        self._passes = checkpoints.Passes()
        self.padding_flag = state_of(self.base_dataloader).padding = ReadAheadFlag()
        self._may_draw = False
        self._first_batch = 0
        self._ignores_data_seed = False  # as the run of a loaded state did
        self._shuffle: Any = None  # the sampler that `shuffle_by` has seeded
        self._seedable = [each for each in self._samplers() if isinstance(each, SeedableRandomSampler)]
        for sampler in self._seedable:
            # It would make one when first read, and a state taken then would not fit a new loader.
            sampler.generator = sampler.generator or torch.Generator(torch.get_default_device())

    def _samplers(self) -> list[Any]:
        return IndexSource(self.base_dataloader.sampler, self.base_dataloader.batch_sampler, None).chain

    def shuffle_by(self, data_seed: int | None) -> None:
        """Have the shuffle of a loader with `seed` depend on Accelerate's `data_seed` too."""
        seed, self._shuffle = self.base_dataloader.seed, self._samplers()[-1]
        self._shuffle.data_seed = data_seed
        self._shuffle.follow(seed)

    @property
    def position(self) -> LoopPosition:
        return self._position or LoopPosition(epoch_of(self.base_dataloader))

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
        self._give_back()
        self._position = None
        if epoch != self.epoch:  # a loader that was read to its end has counted by itself
            self.base_dataloader.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._give_back()
            self._position = None
        self.base_dataloader.set_epoch(epoch)
        if self._position is None or self.last_event != "loaded":
            self.last_event = "set"

    def __iter__(self) -> Iterator[Any]:
        if self.last_event != "loaded":
            self._give_back()
            self._position = self._next_pass()
        self.last_event = "set"
        loaded, self.gradients = self.gradients, None
        if loaded and self.position.steps:
            loaded.resume()
        if self.position.is_at_end:
            self.iteration += 1
        else:
            with self._passes.following():
                yield from self._rest_of_pass(self.position)
        self._position, self.last_event = None, "end"

    def _next_pass(self) -> LoopPosition:
        # Accelerate counts only whole passes, so a seeded order would repeat after a break.
        loader = self.base_dataloader
        is_seeded = loader.seed is not None or loaders.self_sharding(loader) is not None
        return LoopPosition(self.epoch + (self.last_event == "batch" and is_seeded))

    def _give_back(self) -> None:
        """The loop has left its pass for good. An endless stream goes on with what was read ahead."""
        position = self._position
        if position and position.lag and internals.give_back(self.base_dataloader, position.lag):
            position.lag = 0

    def _rest_of_pass(self, position: LoopPosition) -> Iterator[Any]:
        self._first_batch, skipped = internals.batches_received(self.base_dataloader), position.steps
        self._may_draw = internals.draws_from_trainer(self.base_dataloader)
        rng = self._read_ahead_rng = ReadAheadRng(position.rng_states)
        flag = state_of(self.base_dataloader).padding = self.padding_flag  # a copied loader has a new one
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
                flag.held = flag.latest if position.is_at_end else flag.before
                self.held_batch = batch
                yield batch
        finally:
            flag.held, self.held_batch = False, None
            rng.swap_out()

    def _fetched(self) -> int:
        return internals.batches_received(self.base_dataloader) - self._first_batch

    def before_fetch(self) -> None:
        fetched = self._fetched()
        if fetched and fetched % self.batches_a_step == 0:
            self._read_ahead_rng.swap_out()
            if self._may_draw:
                self._read_ahead_rng.record()

    def seek(self, epoch: int, steps: int) -> bool:
        """Go on after that many steps of an epoch under torch's loader. False if their order is unknown."""
        if not internals.seek(self.base_dataloader, epoch, steps * self.batches_a_step, was_torchs=True):
            return False
        is_at_end = steps > 0 and steps >= len(self)  # type: ignore[arg-type]
        self._position, self.last_event = LoopPosition(epoch, steps, is_at_end), "loaded"
        return True

    def state_dict(self) -> dict[str, Any]:
        """What this rank's training loop has received."""
        position = self.position
        if self.last_event == "batch" and self._passes.left_evaluation:
            return self._state_after_pass(self._next_pass())
        state = self.base_dataloader.state_dict(position.lag) if self.reads else {}
        return {**state, _KEY: self._own_state(position)}

    def state_after(self, epoch: int) -> dict[str, Any]:
        """With nothing left of that epoch, whether or not the training loop has seen its end."""
        return self._state_after_pass(LoopPosition(epoch, steps=1, is_at_end=True))

    def _state_after_pass(self, position: LoopPosition) -> dict[str, Any]:
        self._give_back()
        state = internals.bookmark_after_pass(self.base_dataloader)() if self.reads else {}
        return {**state, _KEY: self._own_state(position)}

    def _own_state(self, position: LoopPosition) -> dict[str, Any]:
        return {
            "epoch": position.epoch,
            # Without data_seed, each process makes up its own.
            "sampler_seeds": [sampler.initial_seed for sampler in self._seedable],
            "steps": position.steps,
            "is_at_end": position.is_at_end,
            "generators": position.rng_states,
            "ignores_data_seed": self._ignores_data_seed,
        }

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        if not isinstance(state, Mapping) or _KEY not in state:
            checkpoints.refuse(checkpoints.NO_POSITION, "load it with strict=False", strict=strict)
            return
        own = state[_KEY]
        self._ignores_data_seed = own.get("ignores_data_seed", True)
        if self._ignores_data_seed and self._shuffle is not None:
            self.shuffle_by(None)
        if self.reads:
            checkpoints.load(self.base_dataloader, state, strict=strict)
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
    def is_ragged(self) -> bool:
        """Each rank has a share of its own, so their batches may differ in size, or be padding."""
        is_dealt = type(self.batch_sampler) in (BatchSamplerShard, GatheredBatches)
        return not is_dealt and loaders.has_own_share(self.base_dataloader)

    @property
    def total_batch_size(self) -> int:
        sampler = getattr(self.batch_sampler, "sampler", None)
        replicas: int = getattr(sampler, "num_replicas", 1) if loaders.is_sharded(sampler) else 1
        if type(self.batch_sampler) is not BatchSamplerShard and loaders.has_own_share(self.base_dataloader):
            replicas = self.base_dataloader.shard_layout()["number of replicas"]
            if replicas == 1 and not is_read_in_chunks(self.base_dataloader.dataset):
                replicas = (group_rank() or (0, 1))[1]
        return int(super().total_batch_size) * replicas

    def begin(self) -> None:
        super().begin()
        if isinstance(self.batch_sampler, GatheredBatches):  # gather_for_metrics keeps that many
            self.remainder = internals.samples_before_padding(self.base_dataloader)
        elif loaders.is_sharded(getattr(self.batch_sampler, "sampler", None)):
            self.remainder = -1  # unknown, under a batch sampler of the user's
        elif self.is_ragged or (
            self.base_dataloader.uneven and not getattr(self.batch_sampler, "even_batches", False)
        ):
            self.remainder = -1  # Accelerate has added no samples, so it must take none away


class DispatchedLoader(PreparedLoader, DataLoaderDispatcher):  # type: ignore[misc]
    """The wrapper with which the first rank loads for all."""

    def __init__(self, wrapper: Any, loader: DataLoader[Any]) -> None:
        self.reads = wrapper.state.process_index == 0
        if not self.reads:  # Accelerate opens the loader here too, and would leave its workers idle
            idle = dict.fromkeys(
                ("sample_timeout", "device", "device_transform", "monitor", "prefetch_factor")
            )
            loader = loaders.copy_with(
                loader,
                num_workers=0,
                persistent_workers=False,
                prefetch_next_epoch=False,
                executor="process",
                timeout=0,
                **idle,
            )
        super().__init__(wrapper, loader)
        is_one_batch = self.split_batches or getattr(wrapper, "submesh_tp", None)
        self.batches_a_step = 1 if is_one_batch else self.state.num_processes
        self._slice, self.slice_fn = wrapper.slice_fn, self._slice_and_keep_padding
        # Accelerate fills up an epoch's last batch with the first rows of its first one.
        self._padding: list[torch.Tensor] | None = None
        self._expects_padding = False

    def begin(self) -> None:
        super().begin()
        self._expects_padding = not self.base_dataloader.drop_last and self.state.num_processes > 1
        self._padding = self._padding if self.position.steps else None

    def _slice_and_keep_padding(self, *args: Any, **kwargs: Any) -> Any:
        """The first slice of a pass is that padding. A resumed pass gets the saved one."""
        rows = self._slice(*args, **kwargs)
        if not self._expects_padding:
            return rows
        self._expects_padding = False
        tensors: list[torch.Tensor] = []
        recursively_apply(tensors.append, rows)
        if self._padding is None or len(self._padding) != len(tensors):
            self._padding = [each.clone() for each in tensors]
        saved = iter(self._padding)
        return recursively_apply(lambda tensor: next(saved).to(tensor.device), rows)

    def _own_state(self, position: LoopPosition) -> dict[str, Any]:
        is_needed = self._padding and position.steps and not position.is_at_end
        padding = [each.cpu() for each in self._padding or ()] if is_needed else None
        return {**super()._own_state(position), "padding": padding}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        super().load_state_dict(state, strict)
        padding = state.get(_KEY, {}).get("padding")
        # On more ranks it would be too short.
        self._padding = padding if padding and len(padding[0]) >= self.state.num_processes else None
