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
from stoker.device.transfer import PinnedPool, Transfer
from stoker.device.transform_state import KeptTransform
from stoker.state.serialize import Serialized

__all__ = ["DeviceStage", "Staged", "check_device"]


@dataclass(slots=True)
class Staged:
    """A batch that the side stream may still be working on. Only `DeviceStage.receive` may open it."""

    value: Any
    ready: torch.Event | None = None
    tensors: tuple[torch.Tensor, ...] = ()
    transform_state: Serialized | None = None
    seconds: float = 0.0  # to start the copy and the transform


class DeviceStage:
    """One side stream and one pool of pinned memory. Make it on the consumer's thread.

    A transform that is an `nn.Module` is moved to the device, in place, and its mode is left alone. With
    `seeds`, its private generators are seeded for each batch; otherwise they are saved with its state.
    """

    def __init__(
        self, device: Any, transform: Callable[[Any], Any] | None = None, depth: int = 2, seeds: bool = False
    ) -> None:
        checked = check_device(device)
        self._streams = open_streams(checked)
        self._pool = PinnedPool(self._streams, depth + 1) if self._streams else None
        self.device = self._streams.device if self._streams else torch.device(checked.type)
        self._overwrites = None if transform is None else OverwriteCheck(transform)
        self.trainers_generators = TrainersGenerators(self.device)
        if isinstance(transform, torch.nn.Module):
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
            started = time.perf_counter()
            with self._on_device(batch, on_copied) as value:
                undo_draws = self.trainers_generators.undo if is_in_turn else None
                staged = self.adopt(self._transform(value, undo_draws))
                staged.seconds = time.perf_counter() - started
            if self._overwrites:
                tensors = staged.tensors if self._streams else dense_tensors(staged.value)
                self._overwrites.after_call(tensors, is_ahead=not is_in_turn)
            staged.transform_state = self._transform.save()
        return staged

    def adopt(self, value: Any) -> Staged:
        """Wrap what was made inside `side_stream()`, where this must be called too. Nothing is moved."""
        if self._streams is None:
            return Staged(value)
        tensors = tuple(tensor for tensor in dense_tensors(value) if tensor.device == self.device)
        return Staged(value, self._streams.record(), tensors)

    def receive(self, staged: Staged) -> Any:
        """The batch, safe to use on this thread's current stream. The host does not wait."""
        if self._streams is not None and staged.ready is not None:
            self._streams.wait(staged.ready)
            for tensor in staged.tensors:
                self._streams.keep(tensor)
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
                copied.synchronize()

    def _upload(self, tensor: torch.Tensor) -> Any:
        with self._on_device(tensor) as moved:
            return moved

    @contextmanager
    def _between_sends(self) -> Iterator[None]:
        """The side stream, behind the caller's work so far, which may have written the transform."""
        if self._overwrites:
            self._overwrites.restart()
        with self.side_stream(), torch.no_grad():
            if self._streams is not None:
                self._streams.wait_for_origin()
            yield


def _unchanged(batch: Any) -> Any:
    return batch
