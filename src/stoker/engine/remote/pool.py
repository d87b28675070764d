"""Private memory for what comes out of Ray's object store, used again once no view of it lives.

Fresh pages would cost more than the copy.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.transport.arena import capacity_for
from stoker.transport.codec import Packed
from stoker.transport.segments import Bytes

_POOLED_BYTES = 32 << 10  # smaller blocks are left to malloc, since the system limits the number of maps
_HUGE_BYTES = 4 << 20
_ALIGNMENT = 64  # as torch's, on which BLAS rounding can depend
_IDLE_BYTES = 128 << 20
_IDLE_BLOCKS = 4  # these many may stay, however large
_Block = tuple[mmap.mmap, int]  # and its address


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[int, list[_Block]] = {}  # by capacity, the one released last at the end
        self._idle_bytes = self._idle_blocks = 0
        self._lent: dict[int, weakref.ref[Bytes]] = {}  # by address
        # Views die on any thread, even inside our lock, so they only leave a note.
        self._released: deque[_Block] = deque()

    def allocate(self, size: int) -> Bytes:
        """Uninitialised memory, the caller's for as long as any view of it lives."""
        if size < _POOLED_BYTES:
            padded = np.empty(size + _ALIGNMENT, np.uint8)
            start = -_address(padded) % _ALIGNMENT
            return padded[start : start + size]
        capacity, released = capacity_for(size), self._released
        with self._lock:
            while released:
                self._shelve(released.popleft())
            block = self._take(capacity, -1) if capacity in self._idle else _new_block(capacity)
            while self._idle_bytes > _IDLE_BYTES and self._idle_blocks > _IDLE_BLOCKS:
                self._take(next(iter(self._idle)), 0)
            # Its base is no array, so numpy keeps this very object alive under every view made from it.
            data: Bytes = np.ndarray(size, np.uint8, block[0])
            self._lent[block[1]] = weakref.ref(data, lambda _: released.append(block))
        return data

    def copy(self, buffer: Any) -> Bytes:
        source = np.frombuffer(buffer, np.uint8)
        data = self.allocate(source.size)
        data[:] = source
        return data

    def own(self, value: Any) -> Any:
        """What came out of Ray's object store, in writable memory that does not pin it."""
        if type(value) is not Packed or not value.buffers:
            return value
        buffers = [buffer if type(buffer) is bytearray else self.copy(buffer) for buffer in value.buffers]
        return Packed(value.body, buffers, value.nbytes)

    def close(self) -> None:
        """Free what is idle. Views stay valid, and their blocks go with them."""
        with self._lock:
            self._idle.clear()
            self._lent.clear()
            self._released.clear()
            self._idle_bytes = self._idle_blocks = 0

    def _shelve(self, block: _Block) -> None:
        capacity = len(block[0])
        self._lent.pop(block[1], None)
        self._idle[capacity] = self._idle.pop(capacity, [])
        self._idle[capacity].append(block)
        self._idle_bytes += capacity
        self._idle_blocks += 1

    def _take(self, capacity: int, position: int) -> _Block:
        block = self._idle[capacity].pop(position)
        if not self._idle[capacity]:
            del self._idle[capacity]
        self._idle_bytes -= capacity
        self._idle_blocks -= 1
        return block


def _new_block(capacity: int) -> _Block:
    memory = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
    if capacity >= _HUGE_BYTES:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory, _address(np.frombuffer(memory, np.uint8))


def _address(data: Bytes) -> int:
    address: int = data.__array_interface__["data"][0]
    return address
