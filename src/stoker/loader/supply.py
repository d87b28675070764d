"""From the scheduler to the trainer's `next()`: directly, or through the thread that pins or copies."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from stoker import torch_private
from stoker.call_context import Context, this_thread
from stoker.engine import stacks, supervisor
from stoker.engine.background import KeptThread, ReadAhead
from stoker.engine.inline import InlineScheduler
from stoker.engine.scheduler import Scheduler
from stoker.engine.supervisor import WaitTimedOut
from stoker.loader.config import Config
from stoker.loader.plans import Delivery, IndexPlan, StreamPlan

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage

Step = Callable[[Delivery], Delivery]


class Supply:
    """`get` raises StopIteration at the end; any other exception also ends the pass."""

    def __init__(
        self, scheduler: Scheduler | InlineScheduler, plan: IndexPlan | StreamPlan, step: Step | None
    ) -> None:
        self._scheduler, self._plan, self._step = scheduler, plan, step

    def get(self) -> Delivery:
        try:
            done = self._scheduler.next()
        except WaitTimedOut as timed_out:
            return Delivery(None, RuntimeError(*timed_out.args))
        if done is None:
            raise self._plan.error or StopIteration
        delivery = self._plan.delivery(done)
        if self._step is None or delivery.error is not None or not delivery.is_batch:
            return delivery
        return self._step(delivery)

    def more_is_allowed(self) -> None:
        self._scheduler.feed()

    def stop(self, timeout: float | None) -> bool:
        return True


class BackgroundSupply(Supply):
    def __init__(self, direct: Supply, config: Config, thread: KeptThread) -> None:
        self._scheduler, self._timeout, self._thread = direct._scheduler, config.timeout, thread
        self._reader = ReadAhead(direct.get, config.device_prefetch, thread=thread)

    def get(self) -> Delivery:
        started, scheduler = time.monotonic(), self._scheduler
        if isinstance(scheduler, InlineScheduler) and not self._reader.wait(supervisor.LONG_WAIT_SECONDS):
            stack = stacks.tidy(self._thread.stack())
            supervisor.warn_of_long_wait(f"Stoker's thread is {scheduler.whereabouts()}.\n{stack}")
        while (delivery := self._reader.get()).position is None:
            # The reader timed out, but the clock that counts is the trainer's.
            left = started + self._timeout - time.monotonic()
            if left <= 0 or not self._reader.wait(left):
                break
        return delivery

    def more_is_allowed(self) -> None:
        self._scheduler.wake()

    def stop(self, timeout: float | None) -> bool:
        return self._reader.close(timeout)


def device_step(stage: DeviceStage, root: int, epoch: int) -> Step:
    def step(delivery: Delivery) -> Delivery:
        assert delivery.position is not None
        context = Context((root, epoch, *delivery.key), epoch, delivery.key[0])
        context.at("device")
        this_thread.context = context
        try:
            staged, error = stage.send(delivery.value), None
            state = staged.transform_state
        except Exception as raised:
            staged, error, state = None, raised, stage.snapshot()
        finally:
            this_thread.context = None
        return delivery._replace(
            value=staged, error=error, position=delivery.position._replace(transform=state)
        )

    return step


def pin_step() -> Step:
    """Pins on the device that is current here, on the trainer's thread."""
    module: Any = torch.get_device_module()
    device, trainer = module.current_device(), this_thread.__dict__

    def step(delivery: Delivery) -> Delivery:
        try:
            if this_thread.__dict__ is not trainer:
                module.set_device(device)
            return delivery._replace(value=torch_private.pin_memory(delivery.value))
        except Exception as error:
            return delivery._replace(value=None, error=error)

    return step


def can_pin(config: Config) -> bool:
    """With torch's warnings."""
    if not config.pin_memory:
        return False
    if config.pin_memory_device:
        warnings.warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{config.pin_memory_device}'.",
            stacklevel=4,
        )
    if not torch.accelerator.is_available():
        reason = "no accelerator is found, then"
    elif getattr(torch.accelerator.current_accelerator(), "type", None) == "mps":
        reason = "not supported on MPS now,"
    else:
        return True
    warnings.warn(
        f"'pin_memory' argument is set as true but {reason} device pinned memory won't be used.", stacklevel=4
    )
    return False
