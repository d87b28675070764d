"""Private memory for batches, used again once no view of it lives. Fresh pages cost more than the copy."""

from __future__ import annotations

import mmap
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.transport.arena import capacity_for
from stoker.transport.codec import Packed
from stoker.transport.segments import Bytes

_POOLED_BYTES = 128 << 10  # malloc reuses smaller blocks by itself
_HUGE_BYTES = 4 << 20
_ALIGNMENT = 64  # as torch's, on which BLAS rounding can depend
_IDLE_BYTES = 128 << 20
_IDLE_BLOCKS = 4


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[mmap.mmap] = []  # latest last
        self._lent: dict[int, weakref.ref[Bytes]] = {}  # by address
        # Views die on any thread, even inside our lock, so they only leave a note.
        self._released: deque[tuple[int, mmap.mmap]] = deque()

    def allocate(self, size: int) -> Bytes:
        """Uninitialised memory, the caller's for as long as any view of it lives."""
        if size < _POOLED_BYTES:
            padded = np.empty(size + _ALIGNMENT, np.uint8)
            return padded[-_address(padded) % _ALIGNMENT :][:size]
        with self._lock:
            block = self._take(capacity_for(size))
            # Its base is no array, so numpy keeps this very object alive under every view made from it.
            data: Bytes = np.ndarray(size, np.uint8, block)
            note, released = (_address(data), block), self._released
            self._lent[note[0]] = weakref.ref(data, lambda _: released.append(note))
        return data

    def copy(self, buffer: Any) -> Bytes:
        source = np.frombuffer(buffer, np.uint8)
        data = self.allocate(source.size)
        data[:] = source
        return data

    def place(self, data: Bytes) -> Bytes:
        """`data` itself if it was allocated here, otherwise a copy."""
        return data if _address(data) in self._lent else self.copy(data)

    def own(self, value: Any) -> Any:
        """What came out of Ray's object store, in writable memory that does not pin it."""
        return _with_large_buffers(value, self.copy)

    def close(self) -> None:
        """Free what is idle. Views stay valid, and their blocks go with them."""
        with self._lock:
            self._idle.clear()
            self._lent.clear()
            self._released.clear()

    def _take(self, capacity: int) -> mmap.mmap:
        idle = self._idle
        while self._released:
            address, block = self._released.popleft()
            self._lent.pop(address, None)
            idle.append(block)
        for position in reversed(range(len(idle))):
            if len(idle[position]) == capacity:
                block = idle.pop(position)
                break
        else:
            block = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
            if capacity >= _HUGE_BYTES:
                with suppress(AttributeError, OSError):
                    block.madvise(mmap.MADV_HUGEPAGE)
        spare = sum(map(len, idle)) - _IDLE_BYTES
        while spare > 0 and len(idle) > _IDLE_BLOCKS:
            spare -= len(idle.pop(0))
        return block


def out_of_band(value: Any) -> Any:
    """`value` with buffers that Ray writes straight into its object store."""
    return _with_large_buffers(value, pickle.PickleBuffer)


def _with_large_buffers(value: Any, convert: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Packed) or not value.buffers:
        return value
    buffers = [buffer if type(buffer) is bytearray else convert(buffer) for buffer in value.buffers]
    return Packed(value.body, buffers, value.nbytes)


def _address(data: Bytes) -> int:
    address: int = data.__array_interface__["data"][0]
    return address
