"""The device stage. It has no thread of its own: the loader and the pipeline run it on theirs.

    background thread:  pin -> copy -> transform -> record event        (`send`, on the side stream)
    consumer's thread:  wait for event -> record_stream on each tensor  (`receive`, on its own stream)

Three things keep a batch intact. The event keeps the consumer's kernels behind the side stream's.
`record_stream` keeps the allocator from giving a freed batch back to the side stream while those kernels
still read it. And no host memory is written or freed while a copy from it is in flight.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stoker.call_context import this_thread
from stoker.device.containers import dense_tensors
from stoker.device.overwrites import OverwriteCheck
from stoker.device.rng import TrainersGenerators
from stoker.device.streams import check_device, open_streams
from stoker.device.timing import EventTimer, Marks
from stoker.device.transfer import PinnedPool, Transfer
from stoker.device.transform_state import KeptTransform
from stoker.diagnostics.counters import DeviceCounters
from stoker.state.serialize import Serialized

__all__ = ["DeviceStage", "Staged", "check_device"]


@dataclass(slots=True)
class Staged:
    """A batch that the side stream may still be working on. Only `DeviceStage.receive` may open it."""

    value: Any
    marks: Marks | None = None  # on a device with streams
    tensors: tuple[torch.Tensor, ...] = ()
    transform_state: Serialized | None = None
    host_seconds: tuple[float, float] = (0.0, 0.0)  # of the copy and the transform, on one without


class DeviceStage:
    """One side stream and one pool of pinned memory. Make it on the consumer's thread.

    Args:
        device: A `torch.device`, or its name.
        transform: An `nn.Module` is moved to the device, in place, and its mode is left alone.
        depth: How many batches may be on their way.
        seeds: The transform's private generators are seeded for each batch, and not saved with its state.
        counters: Where the times go.
        follows_modes: `send` runs in the consumer's inference mode, so a state is loaded in that too.
    """

    def __init__(
        self,
        device: Any,
        transform: Callable[[Any], Any] | None = None,
        depth: int = 2,
        seeds: bool = False,
        *,
        counters: DeviceCounters | None = None,
        follows_modes: bool = False,
    ) -> None:
        checked = check_device(device)
        self._streams = open_streams(checked)
        self._pool = PinnedPool(self._streams, depth + 1) if self._streams else None
        self.device = self._streams.device if self._streams else torch.device(checked.type)
        self._overwrites = None if transform is None else OverwriteCheck(transform)
        self.trainers_generators = TrainersGenerators(self.device)
        self.counters, self._follows_modes = counters or DeviceCounters(), follows_modes
        self._timer = EventTimer(self._streams, self.counters) if self._streams else None
        # A tensor that is made in inference mode can be written only there, so the caller's mode is left out.
        self._needs_inference = isinstance(transform, torch.nn.Module) and _has_inference_tensors(transform)
        if isinstance(transform, torch.nn.Module):
            with torch.inference_mode(self._needs_inference):
                transform.to(self.device)
        with self._between_sends():
            upload = partial(DeviceStage._upload, weakref.proxy(self))  # so that dropping it frees the pool
            self._transform = KeptTransform(_unchanged if transform is None else transform, upload, seeds)

    def side_stream(self) -> AbstractContextManager[None]:
        """Make the stage's device and side stream current on this thread. It may be nested."""
        return self._streams.side() if self._streams else nullcontext()

    def send(
        self, batch: Any, on_copied: Callable[[], None] | None = None, *, is_in_turn: bool = False
    ) -> Staged:
        """Start the copy and the transform of a batch. If this raises, `snapshot` has the state after it.

        Args:
            batch: On the host.
            on_copied: Called before the transform, if the batch's host memory is no longer read by then.
            is_in_turn: The trainer waits for this batch, and `trainers_generators` is watching.
        """
        if this_thread.context is not None:  # the caller makes one for each batch
            this_thread.context.device = self.device
        with self.side_stream(), torch.no_grad():
            started = self.mark()
            with self._on_device(batch, on_copied) as value:
                copied, undo_draws = self.mark(), self.trainers_generators.undo if is_in_turn else None
                staged = self._staged(self._transform(value, undo_draws), started, copied)
            if self._overwrites:
                tensors = staged.tensors if self._streams else dense_tensors(staged.value)
                self._overwrites.after_call(tensors, is_ahead=not is_in_turn)
            staged.transform_state = self._transform.save()
        return staged

    def mark(self) -> Any:
        """The present moment on the current stream: an event, or without streams the host's time."""
        return self._streams.record() if self._streams else time.perf_counter()

    def adopt(self, value: Any, since: Any = None) -> Staged:
        """Wrap what was made on the current stream. Nothing is moved. The work `since` a `mark` is timed."""
        return self._staged(value, since, since)

    def receive(self, staged: Staged) -> Any:
        """The batch, safe to use on this thread's current stream. The host does not wait."""
        if self._streams and self._timer and staged.marks:
            self._timer.before_wait(staged.marks)
            self._streams.wait(staged.marks.ready)
            for tensor in staged.tensors:
                self._streams.keep(tensor)
        else:
            self.counters.copy_seconds += staged.host_seconds[0]
            self.counters.transform_seconds += staged.host_seconds[1]
        return staged.value

    def snapshot(self) -> Serialized | None:
        """The transform's present state. No `send` may be running; state on the device is waited for."""
        with self._between_sends():
            return self._transform.save()

    def restore(self, saved: Serialized | None) -> None:
        """Load a `Staged.transform_state` or a snapshot; None loads nothing. No `send` may be running."""
        with self._between_sends():
            self._transform.load(saved)

    def close(self, timeout: float | None = None) -> bool:
        """Wait for the copies in flight and free the pool. Batches stay valid, and the stage usable."""
        if self._pool is not None:
            self._pool.close()
        return True

    def _staged(self, value: Any, started: Any, copied: Any) -> Staged:
        ready = self.mark()
        if started is None:
            started = copied = ready
        if self._streams is None:
            return Staged(value, host_seconds=(copied - started, ready - copied))
        tensors = tuple(tensor for tensor in dense_tensors(value) if tensor.device == self.device)
        return Staged(value, Marks(started, copied, ready), tensors)

    @contextmanager
    def _on_device(self, batch: Any, on_copied: Callable[[], None] | None = None) -> Iterator[Any]:
        transfer = Transfer(self.device)
        try:
            with self._pool.lease() if self._pool else nullcontext() as transfer.slot:
                moved = transfer.move(batch)
            if on_copied and not transfer.reads_source:
                on_copied()
            yield moved
        finally:
            # Holding a pinned source would not be enough: its owner may refill it for the next batch.
            # The wait comes last, so that the transform's kernels are queued during the copy.
            if transfer.reads_source and transfer.slot and (copied := transfer.slot.copied) is not None:
                transfer.slot.streams.wait_on_host(copied)

    def _upload(self, tensor: torch.Tensor) -> Any:
        with self._on_device(tensor) as moved:
            return moved

    @contextmanager
    def _between_sends(self) -> Iterator[None]:
        """The side stream, behind the caller's work so far, which may have written the transform."""
        if self._overwrites:
            self._overwrites.restart()
        is_inference = self._needs_inference or (self._follows_modes and torch.is_inference_mode_enabled())
        with self.side_stream(), torch.inference_mode(is_inference), torch.no_grad():
            if self._streams is not None:
                self._streams.wait_for_origin()
            yield


def _has_inference_tensors(module: torch.nn.Module) -> bool:
    tensors = (*module.parameters(), *module.buffers())
    return any(not torch.nn.parameter.is_lazy(tensor) and tensor.is_inference() for tensor in tensors)


def _unchanged(batch: Any) -> Any:
    return batch
