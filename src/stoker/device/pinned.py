"""A bounded pool of pinned memory, each slot of which is reused only after its copies have ended."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stoker.device.streams import Event, Streams

ALIGNMENT = 256
SMALLEST_BUFFER = 1 << 16


class Slot:
    """The host memory of one batch."""

    def __init__(self, streams: Streams) -> None:
        self.copied: Event | None = None
        self._streams = streams
        self._buffers: list[torch.Tensor] = []  # the last is in use; copies may still read the outgrown ones
        self._used = 0

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """A pinned copy of the tensor, with the strides that `tensor.to(device)` would have."""
        start = -(-self._used // ALIGNMENT) * ALIGNMENT
        end = start + tensor.nbytes
        if not self._buffers or end > len(self._buffers[-1]):
            # Room for the whole batch so far, so that the next one fits in this buffer alone.
            size = max(SMALLEST_BUFFER, 1 << (end - 1).bit_length())
            self._buffers.append(self._streams.allocate_pinned(size))
        self._used = end
        strides = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
        return self._buffers[-1][start:end].view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    def is_free(self) -> bool:
        return self.copied is None or self.copied.query()

    def reclaim(self) -> None:
        """Wait for the copies from this slot, and empty it."""
        if self.copied is not None:
            self.copied.synchronize()
        self.copied, self._used = None, 0
        del self._buffers[:-1]


class PinnedPool:
    """At most `size` slots. Dropping the pool closes it."""

    def __init__(self, streams: Streams, size: int) -> None:
        self._streams = streams
        self._size = size
        self._slots: deque[Slot] = deque()  # oldest copy first
        self._lock = threading.Lock()
        weakref.finalize(self, _drain, self._slots, os.getpid()).atexit = False

    @contextmanager
    def lease(self) -> Iterator[Slot]:
        """A slot for the copies that the block starts on the current stream."""
        with self._lock:
            reuse = self._slots and (len(self._slots) >= self._size or self._slots[0].is_free())
            slot = self._slots.popleft() if reuse else Slot(self._streams)
        slot.reclaim()
        try:
            yield slot
        finally:  # after an error too, since some copies may have started
            slot.copied = self._streams.record()
            with self._lock:
                self._slots.append(slot)

    def close(self) -> None:
        with self._lock:
            _drain(self._slots, os.getpid())


def _drain(slots: deque[Slot], owner: int) -> None:
    while slots and os.getpid() == owner:  # a forked worker must not touch the accelerator
        slots.popleft().reclaim()
