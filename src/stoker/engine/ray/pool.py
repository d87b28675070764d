"""Private memory for what comes out of Ray's object store, used again once no view of it lives.

Fresh pages would cost more than the copy.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.engine.failure import Failure
from stoker.transport.arena import capacity_for
from stoker.transport.segments import LARGE_BYTES, Bytes

_POOLED_BYTES = 32 << 10  # smaller blocks are left to malloc, since the system limits the number of maps
_HUGE_BYTES = 4 << 20
_ALIGNMENT = 64  # as torch's, on which BLAS rounding can depend
_IDLE_BYTES = 128 << 20
_IDLE_BLOCKS = 4  # these many may stay, however large


class Pool:
    """The blocks of private memory of one trainer or actor. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Views die on any thread, even inside our lock, so they only append to this.
        self._idle: list[mmap.mmap] = []
        self._lent: dict[mmap.mmap, weakref.ref[Bytes]] = {}

    def allocate(self, size: int) -> Bytes:
        """Uninitialised memory, the caller's for as long as any view of it lives."""
        if size < _POOLED_BYTES:
            padded = np.empty(size + _ALIGNMENT, np.uint8)
            start = -padded.ctypes.data % _ALIGNMENT
            return padded[start : start + size]
        capacity, idle = capacity_for(size), self._idle
        with self._lock:
            block = next((block for block in reversed(idle) if len(block) == capacity), None)
            if block:
                idle.remove(block)
            block, excess = block or _new_block(capacity), sum(map(len, idle)) - _IDLE_BYTES
            while excess > 0 and len(idle) > _IDLE_BLOCKS:
                excess -= len(idle[0])
                self._lent.pop(idle.pop(0), None)
            # Its base is no array, so numpy keeps this very object alive under every view made from it.
            data: Bytes = np.ndarray(size, np.uint8, block)
            self._lent[block] = weakref.ref(data, lambda _: idle.append(block))
        return data

    def copy(self, buffer: Any) -> Bytes:
        source = np.frombuffer(buffer, np.uint8)
        data = self.allocate(source.size)
        data[:] = source
        return data

    def own(self, value: Any) -> Any:
        """An encoded value from Ray's object store, in writable memory that does not pin it."""
        if value is None or isinstance(value, Failure):
            return value
        body, forms, buffers, nbytes = value
        copies = [self.copy(b) if memoryview(b).nbytes >= LARGE_BYTES else bytearray(b) for b in buffers]
        return body, forms, copies, nbytes

    def close(self) -> None:
        """Free what is idle. Views stay valid, and their blocks go with them."""
        with self._lock:
            self._lent.clear()
            self._idle.clear()


def _new_block(capacity: int) -> mmap.mmap:
    memory = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
    if capacity >= _HUGE_BYTES:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
