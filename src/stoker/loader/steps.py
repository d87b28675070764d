"""What is done to a loaded batch in the trainer's process: pinning it, or the device stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from stoker._compat import torch as torch_private
from stoker.call_context import Context, derive, this_thread
from stoker.checks import warn_user
from stoker.device import rng
from stoker.device.copy_threads import one_intra_op_thread
from stoker.device.overlap import must_not_overlap
from stoker.engine.protocol import Result
from stoker.fetch.batch import is_for_trainer
from stoker.loader.config import Config
from stoker.loader.runs import EpochRun
from stoker.state.serialize import Serialized

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage, Staged

_FIRST_TRIALS, _TRIAL_EVERY = (1, 4, 16, 64), 256  # in calls during which someone drew


def has_batch(result: Result) -> bool:
    return result.error is None and not (result.meta and result.meta.is_empty)


class Step(ABC):
    """Work on each batch of one pass, in order."""

    needs_turn = False  # the next batch must be done while the trainer waits for it

    @abstractmethod
    def apply(self, result: Result, is_in_turn: bool, on_copied: Callable[[], None]) -> Serialized | None:
        """Change the result, and return the transform's state. See `DeviceStage.send` for `on_copied`."""

    def leave_generators_alone(self) -> None:  # noqa: B027
        """For the rest of the pass: the trainer does not wait for the batches, so it may be drawing."""


class PinStep(Step):
    """Pins a batch as torch's loader does."""

    def apply(self, result: Result, is_in_turn: bool = True, on_copied: object = None) -> None:
        try:
            result.value = _pinned(result.value)
        except Exception as error:
            if is_for_trainer(error):
                raise
            result.value, result.error = None, error


def _pinned(batch: Any) -> Any:
    with one_intra_op_thread():
        return torch_private.pin_memory(batch)


@dataclass
class DrawHistory:
    """What `DeviceStep` has learnt of one device stage's transform. It lasts from pass to pass."""

    draws_from_trainer: bool = False
    calls_amid_draws: int = 0  # those ahead of the trainer during which someone drew


class DeviceStep(Step):
    """Sends each batch through the device stage, and keeps the transform's draws apart from the trainer's.

    Whose draw moved a global generator can be told only while the trainer waits. So a pass's first batch is
    a trial, done in its turn, and so is a later one now and then if somebody draws while the transform runs.
    A transform that is seen to draw gets every batch in its turn, with `seed` under generators seeded for it.
    Work that `must_not_overlap` gets every batch in its turn too. With `pins`, the result is pinned.
    """

    def __init__(self, stage: DeviceStage, history: DrawHistory, run: EpochRun, *, pins: bool) -> None:
        self._stage, self._history, self._run, self._seed = stage, history, run, run.config.seed
        self._root, self._pins = run.epoch_config.root, pins
        self._transform = run.config.device_transform
        self._watches = self._transform is not None
        self._must_not_overlap = must_not_overlap(stage.device, self._transform)
        self.needs_turn = self._watches or self._must_not_overlap
        self._may_have_raced, self._is_first = False, True

    def leave_generators_alone(self) -> None:
        self.needs_turn, self._watches = self._must_not_overlap, False

    def apply(self, result: Result, is_in_turn: bool, on_copied: Callable[[], None]) -> Serialized | None:
        stage, epoch, key = self._stage, self._run.epoch, self._run.key(result)
        context = this_thread.context = Context((self._root, epoch, *key), epoch, key[0])
        context.at("device")
        try:
            if not self._watches:
                staged = stage.send(result.value, on_copied)
            elif is_in_turn:
                staged = self._send_in_turn(result.value, context)
            else:
                staged = self._send_ahead(result.value, on_copied)
            if self._pins:
                staged.value = _pinned(staged.value)
            result.value = staged
            return staged.transform_state
        except Exception as error:
            result.value, result.error = None, error
            return stage.snapshot()
        finally:
            this_thread.context = None

    def _send_in_turn(self, batch: Any, context: Context) -> Staged:
        stage, history, generators = self._stage, self._history, self._stage.trainers_generators
        with (
            nullcontext()
            if self._seed is None
            else rng.seeded(derive(context.digest, "device"), stage.device)
        ):
            generators.watch()
            try:
                staged = stage.send(batch, is_in_turn=True)
            finally:
                history.draws_from_trainer |= generators.have_moved()
        if self._is_first:  # a transform may compile a part of itself when it is first called
            self._must_not_overlap, self._is_first = must_not_overlap(stage.device, self._transform), False
        self.needs_turn = history.draws_from_trainer or self._must_not_overlap
        if history.draws_from_trainer and self._may_have_raced and self._seed is not None:
            self._may_have_raced = False
            raise ValueError(
                "device_transform began to draw from the global generators in the middle of a pass, while it "
                "ran ahead of the trainer, so seed= did not reach those draws. Draw from "
                "stoker.context().generator, or draw for every batch, the first included."
            )
        return staged

    def _send_ahead(self, batch: Any, on_copied: Callable[[], None]) -> Staged:
        stage, history = self._stage, self._history
        before = stage.trainers_generators.marks()
        staged = stage.send(batch, on_copied)
        if stage.trainers_generators.marks() != before:
            self._may_have_raced, history.calls_amid_draws = True, history.calls_amid_draws + 1
            self.needs_turn |= (
                history.calls_amid_draws in _FIRST_TRIALS or not history.calls_amid_draws % _TRIAL_EVERY
            )
        return staged


def can_pin(config: Config) -> bool:
    """Whether batches are to be pinned, with torch's warnings. On torch 2.6 this initialises CUDA."""
    if not config.pin_memory:
        return False
    if config.pin_memory_device:
        warn_user(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{config.pin_memory_device}'."
        )
    if not torch.accelerator.is_available():
        reason = "no accelerator is found, then"
    elif getattr(torch.accelerator.current_accelerator(), "type", None) == "mps":
        reason = "not supported on MPS now,"
    else:
        return config.device is None or torch.device(config.device).type == "cpu"
    warn_user(f"'pin_memory' argument is set as true but {reason} device pinned memory won't be used.")
    return False
