"""Pinning a batch or copying it to a device, ahead of the trainer."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from stoker._compat import torch as torch_private
from stoker.call_context import Context, this_thread
from stoker.checks import warn_user
from stoker.engine import stacks, supervisor
from stoker.engine.inline import InlineScheduler
from stoker.engine.protocol import Result
from stoker.engine.read_ahead import ReadAhead
from stoker.engine.scheduler import BaseScheduler
from stoker.engine.supervisor import WaitTimedOut
from stoker.fetch.batch import is_for_trainer
from stoker.loader.config import Config
from stoker.loader.runs import EpochRun
from stoker.resources import ThreadPool
from stoker.state.serialize import Serialized

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage

Step = Callable[[Result], Serialized | None]  # changes a result, and returns the transform's state
_Item = tuple[Result, Serialized | None] | WaitTimedOut


class DevicePrefetcher:
    """Takes a scheduler's place for the iterator, and applies a step to each batch on a thread."""

    def __init__(self, scheduler: BaseScheduler, step: Step, config: Config, thread: ThreadPool) -> None:
        self._scheduler, self._timeout = scheduler, config.timeout
        self._reader = ReadAhead(partial(_produce, scheduler, step), config.device_prefetch, thread=thread)
        self.thread = thread
        self.transform_state: Serialized | None = None  # after the latest result
        self.was_waiting = True

    def next(self) -> Result | None:
        started, scheduler, reader = time.monotonic(), self._scheduler, self._reader
        self.was_waiting = True
        if not reader.wait(supervisor.LONG_WAIT_SECONDS) and isinstance(scheduler, InlineScheduler):
            stack = stacks.tidy(self.thread.stack())
            supervisor.warn_of_long_wait(f"Stoker's thread is {scheduler.whereabouts()}.\n{stack}")
        while reader.wait(None):
            self.was_waiting = False
            try:
                item = reader.get()
            except StopIteration:
                break
            if not isinstance(item, WaitTimedOut):
                result, self.transform_state = item
                return result
            # The thread timed out, but the clock that counts is the trainer's.
            self.was_waiting, left = True, started + self._timeout - time.monotonic()
            if left <= 0 or not reader.wait(left):
                raise item
        return None

    def feed(self) -> None:
        self._scheduler.wake()

    def close(self, timeout: float | None) -> bool:
        return self._reader.close(timeout)


def _produce(scheduler: BaseScheduler, step: Step) -> _Item:
    try:
        result = scheduler.next()
    except WaitTimedOut as timed_out:
        return timed_out.with_traceback(None)
    if result is None:
        raise StopIteration
    return result, step(result) if has_batch(result) else None


def has_batch(result: Result) -> bool:
    return result.error is None and not (result.meta and result.meta.is_empty)


def device_step(stage: DeviceStage, run: EpochRun) -> Step:
    root = run.start.seeds.base if run.config.seed is None else run.config.seed

    def step(result: Result) -> Serialized | None:
        key = run.key(result)
        this_thread.context = Context((root or 0, run.epoch, *key), run.epoch, key[0])
        this_thread.context.at("device")
        try:
            staged = result.value = stage.send(result.value)
            return staged.transform_state
        except Exception as error:
            result.value, result.error = None, error
            return stage.snapshot()
        finally:
            this_thread.context = None

    return step


def pin_step() -> Step:
    """Pins on the device that is current here, on the trainer's thread."""
    module: Any = torch.get_device_module()
    device, trainer = module.current_device(), threading.get_ident()

    def step(result: Result) -> None:
        try:
            if threading.get_ident() != trainer:
                module.set_device(device)
            result.value = torch_private.pin_memory(result.value)
        except Exception as error:
            if is_for_trainer(error):
                raise
            result.value, result.error = None, error

    return step


def can_pin(config: Config) -> bool:
    """With torch's warnings."""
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
        return True
    warn_user(f"'pin_memory' argument is set as true but {reason} device pinned memory won't be used.")
    return False
