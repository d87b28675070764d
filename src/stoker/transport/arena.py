"""The writing side of shared memory: blocks that are filled, lent to the peer and used again.

A block is free once no view of it lives here and the peer has returned every loan of it. Blocks
are independent, so a batch that is held for ever stalls nothing.
"""

from __future__ import annotations

import functools
import mmap
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

from stoker.transport.segments import Bytes, Segment, create_file

_SMALLEST_SEGMENT = 16 << 20
_LARGEST_SEGMENT = 1 << 30
_IDLE_BYTES = 128 << 20
_IDLE_MESSAGES = 6


Loan = tuple[int, int, int]  # segment, offset and size


class _View(weakref.ref):  # type: ignore[type-arg]
    """Refers to the array that this process was given for a block."""

    __slots__ = ("block", "identity")
    block: _Block
    identity: int


class _Block:
    __slots__ = ("address", "capacity", "holders", "loans", "offset", "segment")

    def __init__(self, segment: int, offset: int, capacity: int, address: int) -> None:
        self.segment, self.offset, self.capacity, self.address = segment, offset, capacity, address
        self.holders = 0
        self.loans = 0  # since it was allocated


_allocated: dict[int, _View] = {}  # by address, over all arenas


def block_at(address: int, size: int) -> Bytes | None:
    """The array that `allocate` gave for just this memory, if it did."""
    view = _allocated.get(address)
    data: Bytes | None = view and view()  # type: ignore[assignment]
    return data if data is not None and data.size == size else None


@functools.lru_cache(maxsize=64)
def capacity_for(size: int) -> int:
    """Whole pages, in four steps to each doubling, so that batches of varying size share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 3))
    return (-(-size // step) or 1) * step  # an empty block would share its offset with the next


class Arena:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._segments: list[Segment] = []
        self._unshared: list[int] = []  # descriptors of segments that the peer has not seen
        self._used = 0  # of the last segment
        self._blocks: dict[tuple[int, int], _Block] = {}  # by segment and offset
        self._views: dict[int, _View] = {}  # by the id of the array
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)  # by capacity, latest last
        self._emptied: defaultdict[int, list[_Block]] = defaultdict(list)  # free, and without pages
        self._idle_bytes = 0
        self._idle_limit = _IDLE_BYTES
        # Views die on any thread, even inside our lock, so they only leave a note.
        self._dead_views: deque[_View] = deque()
        self._pid = os.getpid()

    def allocate(self, size: int) -> Bytes:
        """Uninitialised memory, the caller's for as long as any view of it lives."""
        capacity = capacity_for(size)
        with self._lock:
            if self._dead_views:
                self._collect()
            if idle := self._idle[capacity]:
                block = idle.pop()
                self._idle_bytes -= capacity
            else:
                emptied = self._emptied[capacity]
                block = emptied.pop() if emptied else self._carve(capacity)
            block.holders, block.loans = 1, 0
            data = self._segments[block.segment].view(block.offset, size)
            view = _allocated[block.address] = self._views[id(data)] = _View(data, self._dead_views.append)
            view.block, view.identity = block, id(data)
        return data

    def place(self, data: Bytes) -> Bytes:
        """`data` in a block: as it is if it was allocated here, otherwise a copy."""
        if self._is_ours(data):
            return data
        whole = block_at(data.__array_interface__["data"][0], data.size)
        if whole is not None and self._is_ours(whole):
            return whole
        block = self.allocate(data.size)
        block[:] = data
        return block

    def lend(self, contents: list[Bytes]) -> list[Loan]:
        """Place the buffers of one message, and hold their blocks until the peer returns them."""
        views, loans, total = self._views, [], 0
        placed = [
            data if (view := views.get(id(data))) and view() is data else self.place(data)
            for data in contents
        ]
        with self._lock:
            for data in placed:
                block = views[id(data)].block
                block.holders += 1
                block.loans += 1
                total += block.capacity
                loans.append((block.segment, block.offset, data.size))
            self._idle_limit = max(self._idle_limit, _IDLE_MESSAGES * total)
        return loans

    def watch_loans(self, arrays: list[Bytes]) -> Callable[[int], bool]:
        """For an owner that keeps its arrays: have they been lent so many times, and all come back?"""
        blocks = [self._views[id(data)].block for data in arrays]

        def have_come_back(loans: int) -> bool:
            for block in blocks:  # noqa: SIM110 - twice as fast as all(), once a batch
                if block.loans != loans or block.holders != 1:
                    return False
            return True

        return have_come_back

    def take_back(self, returned: list[Loan]) -> None:
        with self._lock:
            self._collect()
            for segment, offset, _ in returned:
                block = self._blocks[segment, offset]
                if block.holders > 1:
                    block.holders -= 1
                else:
                    self._release(block)

    def new_descriptors(self) -> list[int]:
        """The segments made since the last call. The caller sends and closes them."""
        with self._lock:
            descriptors, self._unshared = self._unshared, []
        return descriptors

    def close(self) -> None:
        """Free everything. Only for when the peer is gone."""
        for descriptor in self.new_descriptors():
            os.close(descriptor)
        if os.getpid() == self._pid:
            for segment in self._segments:
                segment.discard(0, segment.size)  # a forked child may still map it
        for block in self._blocks.values():
            _allocated.pop(block.address, None)
        self._blocks.clear()
        self._views.clear()
        self._dead_views.clear()
        self._segments.clear()

    def _is_ours(self, data: Bytes) -> bool:
        view = self._views.get(id(data))
        return view is not None and view() is data

    def _collect(self) -> None:
        dead, views = self._dead_views, self._views
        while dead:
            view = dead.popleft()
            if views.get(view.identity) is view:  # a new array may have that id by now
                del views[view.identity]
            _allocated.pop(view.block.address, None)
            self._release(view.block)

    def _release(self, block: _Block) -> None:
        block.holders -= 1
        if not block.holders:
            self._idle[block.capacity].append(block)
            self._idle_bytes += block.capacity
            if self._idle_bytes > self._idle_limit:
                self._shrink()

    def _shrink(self) -> None:
        """Empty the longest-idle blocks of the size that wastes most."""
        while self._idle_bytes > self._idle_limit:
            capacity = max(self._idle, key=lambda size: size * len(self._idle[size]))
            block = self._idle[capacity].pop(0)
            self._idle_bytes -= capacity
            self._segments[block.segment].discard(block.offset, capacity)
            self._emptied[capacity].append(block)

    def _carve(self, capacity: int) -> _Block:
        if not self._segments or self._used + capacity > self._segments[-1].size:
            so_far = sum(segment.size for segment in self._segments)
            descriptor = create_file(max(capacity, _SMALLEST_SEGMENT, min(so_far, _LARGEST_SEGMENT)))
            try:
                self._segments.append(Segment(descriptor))
            except OSError:
                os.close(descriptor)
                raise
            self._unshared.append(descriptor)
            self._used = 0
        place = (len(self._segments) - 1, self._used)
        block = self._blocks[place] = _Block(*place, capacity, self._segments[-1].address + self._used)
        self._used += capacity
        return block
