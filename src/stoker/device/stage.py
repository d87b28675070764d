"""The device stage. It has no thread of its own: the loader and the pipeline run it on theirs.

    background thread:  pin -> copy -> transform -> record event        (`send`, on the side stream)
    consumer's thread:  wait for event -> record_stream on each tensor  (`receive`, on its own stream)

Three things keep a batch intact. The event keeps the consumer's kernels behind the side stream's.
`record_stream` keeps the allocator from giving a freed batch back to the side stream while those kernels
still read it. And no host memory is written or freed while a copy from it is in flight.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from stoker.call_context import this_thread
from stoker.device.containers import dense_tensors
from stoker.device.pinned import PinnedPool
from stoker.device.streams import Event, check_device, open_streams
from stoker.device.transfer import StreamTransfer, Transfer
from stoker.device.transform_state import state_of
from stoker.errors import mismatch
from stoker.order.stored import Frozen

__all__ = ["DeviceStage", "Staged", "check_device"]


@dataclass(slots=True)
class Staged:
    """A batch that the side stream may still be working on. Only `DeviceStage.receive` may open it."""

    value: Any
    ready: Event | None = None
    tensors: tuple[torch.Tensor, ...] = ()
    transform_state: Frozen | None = None
    copy_seconds: float = 0.0
    transform_seconds: float = 0.0


class DeviceStage:
    """One side stream and one pool of pinned memory. Make it on the consumer's thread.

    A transform that is an `nn.Module` is moved to the device, in place, and its mode is left alone.
    """

    def __init__(self, device: Any, transform: Callable[[Any], Any] | None = None, depth: int = 2) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"The device transform must be callable, not {type(transform).__name__}.")
        if depth < 0:
            raise ValueError(f"The device stage's depth must not be negative, but it is {depth}.")
        checked = check_device(device)
        self._streams = open_streams(checked)
        self._transform = transform
        self._pool = PinnedPool(self._streams, depth + 1) if self._streams else None
        self.device = self._streams.device if self._streams else torch.device(checked.type)
        if isinstance(transform, torch.nn.Module):
            if self._streams:
                self._streams.place(transform)
            else:
                transform.to(self.device)
        with self._behind_caller():
            self._state = state_of(transform)

    def side_stream(self) -> AbstractContextManager[None]:
        """Make the stage's device and side stream current on this thread. It may be nested."""
        return self._streams.side() if self._streams else nullcontext()

    def send(self, batch: Any) -> Staged:
        """Start the copy and the transform of a batch. If this raises, `snapshot` has the state after it."""
        with self.side_stream(), torch.no_grad():
            started = time.perf_counter()
            with self._on_device(batch) as value:
                copied = time.perf_counter()
                if self._transform is not None:
                    value = self._call(self._transform, value)
                transformed = time.perf_counter()
                staged = self.adopt(value)
            staged.transform_state = self._state.save() if self._state else None
        staged.copy_seconds, staged.transform_seconds = copied - started, transformed - copied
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

    def snapshot(self) -> Frozen | None:
        """The transform's present state. No `send` may be running; state on the device is waited for."""
        if self._state is None:
            return None
        with self._behind_caller():
            return self._state.save()

    def restore(self, frozen: Frozen | None) -> None:
        """Load a `Staged.transform_state` or a snapshot; None loads nothing. No `send` may be running."""
        if frozen is None:
            return
        if self._state is None:
            raise mismatch("whether the device transform has a state", True, False)
        with self._behind_caller():
            self._state.load(frozen, self._upload)

    def close(self) -> None:
        """Wait for the copies in flight and free the pool. Batches stay valid, and the stage usable."""
        if self._pool is not None:
            self._pool.close()

    @contextmanager
    def _on_device(self, batch: Any) -> Iterator[Any]:
        if self._streams is None or self._pool is None:
            yield Transfer(self.device).move(batch)
            return
        source_copied = None
        try:
            with self._pool.lease() as slot:
                transfer = StreamTransfer(self._streams, slot)
                try:
                    moved = transfer.move(batch)
                finally:
                    source_copied = self._streams.record() if transfer.reads_source else None
            yield moved
        finally:
            # Holding a pinned source would not be enough: its owner may refill it for the next batch.
            # The wait comes last, so that the transform's kernels are queued during the copy.
            if source_copied is not None:
                source_copied.synchronize()

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._on_device(tensor) as moved:
            result: torch.Tensor = moved
            return result

    def _call(self, transform: Callable[[Any], Any], batch: Any) -> Any:
        context = this_thread.context
        if context is None:
            return transform(batch)
        previous, context.device = context.device, self.device
        context.at(context.part, context.slot)  # forgets a generator that was made on the host
        try:
            return transform(batch)
        finally:
            context.device = previous
            context.at(context.part, context.slot)

    @contextmanager
    def _behind_caller(self) -> Iterator[None]:
        """The side stream, behind the caller's work so far, which may have written the transform."""
        with self.side_stream(), torch.no_grad():
            if self._streams is not None:
                self._streams.wait_for_origin()
            yield
