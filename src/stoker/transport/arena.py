"""The writing side of shared memory: blocks that are filled, lent to the peer and used again.

A block is free once no view of it lives here and the peer has returned every loan of it. Blocks
are independent, so a batch that is held for ever stalls nothing.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections import defaultdict, deque
from typing import NamedTuple

from stoker.transport.segments import Bytes, Segment, Span, create_file

_SMALLEST_SEGMENT = 16 << 20
_LARGEST_SEGMENT = 1 << 30
_IDLE_BYTES = 128 << 20
_IDLE_MESSAGES = 6


class Loan(NamedTuple):
    segment: int
    offset: int
    size: int


class _Block:
    __slots__ = ("capacity", "holders", "offset", "segment", "view")

    def __init__(self, segment: int, offset: int, capacity: int) -> None:
        self.segment, self.offset, self.capacity = segment, offset, capacity
        self.holders = 0
        self.view: weakref.ref[Span] | None = None


def capacity_for(size: int) -> int:
    """Whole pages, in four steps to each doubling, so that batches of varying size share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step


class Arena:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._segments: list[Segment] = []
        self._unshared: list[int] = []  # descriptors of segments that the peer has not seen
        self._used = 0  # of the last segment
        self._blocks: dict[int, _Block] = {}  # by address
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)  # by capacity, latest last
        self._emptied: defaultdict[int, list[_Block]] = defaultdict(list)  # free, and without pages
        self._idle_bytes = 0
        self._idle_limit = _IDLE_BYTES
        # Views die on any thread, even inside our lock, so they only leave a note.
        self._released: deque[_Block] = deque()
        self._pid = os.getpid()

    def allocate(self, size: int) -> Bytes:
        """Uninitialised memory, the caller's for as long as any view of it lives."""
        capacity = capacity_for(size)
        with self._lock:
            self._collect()
            if idle := self._idle[capacity]:
                block = idle.pop()
                self._idle_bytes -= capacity
            else:
                emptied = self._emptied[capacity]
                block = emptied.pop() if emptied else self._carve(capacity)
            span = self._segments[block.segment].span(block.offset, size)
            released = self._released
            block.holders, block.view = 1, weakref.ref(span, lambda _: released.append(block))
        return span.array()

    def place(self, data: Bytes) -> Bytes:
        """`data` in a block: itself if it was allocated here, otherwise a copy."""
        if _address(data) in self._blocks:
            return data
        block = self.allocate(data.size)
        block[:] = data
        return block

    def lend(self, placed: list[Bytes]) -> list[Loan]:
        """Hold the blocks of one message until the peer returns them."""
        loans = []
        with self._lock:
            for data in placed:
                block = self._blocks[_address(data)]
                block.holders += 1
                loans.append(Loan(block.segment, block.offset, data.size))
            self._idle_limit = max(self._idle_limit, _IDLE_MESSAGES * sum(loan.size for loan in loans))
        return loans

    def take_back(self, returned: list[tuple[int, int]]) -> None:
        with self._lock:
            self._released.extend(self._blocks[self._segments[n].address + offset] for n, offset in returned)
            self._collect()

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
        self._segments.clear()
        self._blocks.clear()

    def _collect(self) -> None:
        while self._released:
            block = self._released.popleft()
            block.holders -= 1
            if block.holders:
                continue
            block.view = None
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
        block = _Block(len(self._segments) - 1, self._used, capacity)
        self._blocks[self._segments[-1].address + self._used] = block
        self._used += capacity
        return block


def _address(data: Bytes) -> int:
    source = data.base if isinstance(data.base, Span) else data
    address: int = source.__array_interface__["data"][0]  # type: ignore[index]
    return address
