"""The writing side of shared memory: blocks that are filled, lent to the peer and used again.

    idle --take--> filled here --lend--> the peer's --take_back--> idle
                        '--------- dropped unsent ---------------'

A block has one user at a time, so nothing that either process writes can reach the other's values.
Blocks are independent, so a batch that is held for ever stalls nothing.

Too many idle blocks give their pages back. Where the system cannot free pages in the middle of a file, the
arena uses its lowest blocks first, and frees the end of each segment.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import os
import resource
import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from operator import attrgetter
from pickle import PickleBuffer
from typing import Any

import numpy as np

from stoker.transport.segments import UINT8, Bytes, Segment, TensorBytes, create_file

_SMALLEST_SEGMENT = 16 << 20
_LARGEST_SEGMENT = 1 << 30
_IDLE_BYTES = 128 << 20
_IDLE_MESSAGES = 6  # this many recent messages' worth may stay idle, if that is more

BlockRef = tuple[int, int, int]  # segment, offset and size


@functools.lru_cache(maxsize=64)
def capacity_for(size: int) -> int:
    """Whole pages, in four steps to each doubling, so that batches of varying size share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 3))
    return (-(-size // step) or 1) * step  # an empty block would share its offset with the next


class Block(TensorBytes):
    """A piece of an arena, as an array of bytes. Users' code sees only what `Arena.view` makes of it."""

    ref: BlockRef
    capacity: int
    dropped: deque[BlockRef] | None = None  # its arena's
    user_view: weakref.ref[Any] | None = None
    tensor: Any = None  # the collator's, of this block's `form`

    def __del__(self) -> None:
        # This runs on any thread, even inside the arena's lock, so it only leaves a note.
        if self.dropped is not None:
            self.dropped.append(self.ref)


class Arena:
    """The shared memory that one process writes and one peer reads. Any thread may use it."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.mapped_by_peer = 0  # this many segments
        self._lock = threading.Lock()
        self._unused: list[int] = []  # the bytes left at the end of each segment
        self._descriptors: dict[int, int] = {}  # by segment, for as long as they are needed
        self._announced = 0  # the segments that `end_message` has returned
        self._frees_only_ends = self._has_adopted = False
        self._idle: defaultdict[int, list[Block]] = defaultdict(list)  # by capacity, latest last
        self._emptied: defaultdict[int, list[BlockRef]] = defaultdict(list)  # free, and without pages
        self._dropped: deque[BlockRef] = deque()
        self._lent: dict[BlockRef, Block] = {}
        self._viewed: dict[int, weakref.ref[Block] | None] = {}  # by address; None once it is placed
        self._message_bytes = 0.0  # a fading maximum
        self._pid = os.getpid()

    def adopt(self, descriptors: list[int]) -> None:
        """Use the files of a former arena, whose pages are there already. It owns the descriptors.

        Only such an arena asks for huge pages. They save little where a block is mapped once, and getting
        them can take long: the kernel may have to compact memory, or a hypervisor to supply it.
        """
        self._has_adopted = True
        # Smallest first, so that a small block does not take the room of a large one.
        for descriptor in sorted(descriptors, key=lambda descriptor: os.fstat(descriptor).st_size):
            os.set_inheritable(descriptor, False)
            with suppress(OSError):
                self._add_segment(descriptor)

    def take(self, size: int) -> Block | None:
        """Uninitialised memory, or None if the system has no descriptor or address space for more."""
        capacity = capacity_for(size)
        if self._dropped:
            self._shelve_dropped()
        try:
            block = self._idle[capacity].pop()  # atomic, so the usual case takes no lock
        except IndexError:
            try:
                with self._lock:
                    ref = emptied.pop() if (emptied := self._emptied[capacity]) else self._carve(capacity)
            except OSError:
                return None
            if self._has_adopted:
                self.segments[ref[0]].populate(ref[1], size, capacity)
        else:
            if block.ref[2] == size:
                return block
            block.dropped, ref = None, block.ref
        return self._block((ref[0], ref[1], size))

    def view(self, size: int) -> Bytes | None:
        """Like `take`, for memory that users' code may see and keep. `place` recognises it."""
        block = self.take(size) if os.getpid() == self._pid else None  # a forked child has no blocks
        if block is None:
            return None
        # Its base is of another class, so numpy keeps this very array alive under every view made from it.
        view: Bytes = np.ndarray(size, UINT8, block)
        block.user_view = weakref.ref(view)
        self._viewed[self.segments[block.ref[0]].address + block.ref[1]] = weakref.ref(block)
        return view

    def place(self, raw: memoryview) -> Bytes:
        """The block behind a whole `view`, or else a copy. Follow it with `unshare`."""
        if self._viewed and not raw.readonly:
            address = ctypes.addressof(ctypes.c_char.from_buffer(raw))
            viewed = self._viewed.get(address)
            if viewed and (block := viewed()) is not None and block.size == raw.nbytes:
                self._viewed[address] = None
                return block
        return self.copy(raw)

    def copy(self, raw: memoryview) -> Bytes:
        """A copy in a block, or failing that in private memory, which then travels over the socket."""
        block = self.take(raw.nbytes)
        if block is None:
            return np.copy(raw)
        block.data[:] = raw
        return block

    def unshare(self, buffers: list[Any]) -> None:
        """Once an encoded value has been dropped: replace each block that users' code still sees."""
        for number, buffer in enumerate(buffers if self._viewed else ()):
            block: Any = memoryview(buffer).obj
            if type(block) is Block and block.user_view and block.user_view() is not None:
                buffers[number] = PickleBuffer(self.copy(block.data))  # type: ignore[arg-type]

    def gather_block(self, blocks: list[Block], buffer: PickleBuffer) -> bool:
        """A `buffer_callback` for pickle: this arena's blocks go to the list, and all else stays in band."""
        block: Any = memoryview(buffer).obj
        if type(block) is not Block or block.dropped is not self._dropped:
            return True
        blocks.append(block)
        return False

    def lend(self, blocks: list[Block]) -> list[BlockRef]:
        """Hold blocks until the peer returns them."""
        refs = list(map(attrgetter("ref"), blocks))
        self._lent.update(zip(refs, blocks, strict=True))
        return refs

    def take_back(self, refs: list[BlockRef]) -> None:
        for block in map(self._lent.pop, refs):
            if self._frees_only_ends:
                bisect.insort(self._idle[block.capacity], block, key=_highest_first)
            else:
                self._idle[block.capacity].append(block)

    def note_mapped(self, count: int) -> None:
        """The peer has this many segments. On macOS, a descriptor that is closed sooner may arrive closed."""
        with self._lock:
            for number in () if self._frees_only_ends else range(self.mapped_by_peer, count):
                if number in self._descriptors:
                    os.close(self._descriptors.pop(number))
            self.mapped_by_peer = count

    def end_message(self, nbytes: int) -> list[int]:
        """Free excess idle memory. Returns the new segments' descriptors, for the caller to send."""
        self._shelve_dropped()
        with self._lock:
            self._message_bytes = max(nbytes, 0.9 * self._message_bytes)
            if sum(map(attrgetter("size"), self.segments)) > _IDLE_BYTES:
                shrink = self._shrink_ends if self._frees_only_ends else self._shrink
                shrink(max(_IDLE_BYTES, _IDLE_MESSAGES * self._message_bytes))
            first, self._announced = self._announced, len(self.segments)
            return list(map(self._descriptors.__getitem__, range(first, self._announced)))

    def close(self) -> None:
        """Free everything. Only for when the peer is gone."""
        if os.getpid() == self._pid:  # a forked child may still map them
            for number, segment in enumerate(self.segments):
                if not segment.discard(0, segment.size) and number in self._descriptors:
                    segment.discard_end(self._descriptors[number], 0)
        while self._descriptors:  # emptied as it goes, so that after a Ctrl-C none is closed twice
            os.close(self._descriptors.popitem()[1])
        for part in (self._idle, self._emptied, self._lent, self._dropped, self.segments, self._unused):
            part.clear()
        self._announced = self.mapped_by_peer = 0
        self._dropped = deque()  # blocks that are still about must not come back

    def _block(self, ref: BlockRef) -> Block:
        segment, offset, size = ref
        block = Block(size, UINT8, self.segments[segment].memory, offset)
        block.ref, block.capacity, block.dropped = ref, capacity_for(size), self._dropped
        return block

    def _shelve_dropped(self) -> None:
        with self._lock:
            while self._dropped:
                block = self._block(self._dropped.popleft())
                self._idle[block.capacity].append(block)

    def _shrink(self, limit: float) -> None:
        """Give back the pages of the longest-idle blocks of the size that wastes most."""
        idle = {capacity: capacity * len(blocks) for capacity, blocks in self._idle.copy().items()}
        with suppress(IndexError):  # another thread has taken them
            while sum(idle.values()) > limit:
                capacity = max(idle, key=idle.__getitem__)
                block = self._idle[capacity].pop(0)
                idle[capacity] -= capacity
                block.dropped = None
                self.segments[block.ref[0]].discard(block.ref[1], capacity)
                self._emptied[capacity].append(block.ref)

    def _shrink_ends(self, limit: float) -> None:
        """Give back the pages of the idle blocks at the end of each segment, the last segment first."""
        excess = sum(capacity * len(blocks) for capacity, blocks in self._idle.copy().items()) - limit
        if excess <= 0:
            return
        by_end: dict[tuple[int, int], Block] = {}
        for blocks in list(self._idle.values()):
            with suppress(IndexError):  # one by one, since `take` holds no lock
                while True:
                    block = blocks.pop()
                    by_end[block.ref[0], block.ref[1] + block.capacity] = block
        # The peer takes a segment's size from its file, so one that is still on its way must stay whole.
        for number in reversed(range(self.mapped_by_peer)):
            segment = self.segments[number]
            end = used = segment.size - self._unused[number]
            while excess > 0 and (number, end) in by_end:
                block = by_end.pop((number, end))
                block.dropped, end, excess = None, block.ref[1], excess - block.capacity
            if end < used:
                is_whole = segment.discard_end(self._descriptors[number], end)
                self._unused[number] = segment.size - end if is_whole else 0
        for block in sorted(by_end.values(), key=_highest_first):
            self._idle[block.capacity].append(block)

    def _carve(self, capacity: int) -> BlockRef:
        number = next((number for number, left in enumerate(self._unused) if left >= capacity), None)
        if number is None:
            number = len(self.segments)
            self._add_segment(self._create_file(capacity))
        offset = self.segments[number].size - self._unused[number]
        self._unused[number] -= capacity
        return number, offset, capacity

    def _create_file(self, least: int) -> int:
        size = min(max(_SMALLEST_SEGMENT, sum(part.size for part in self.segments) // 4), _LARGEST_SEGMENT)
        file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # `ulimit -f` applies to memory files too
        if file_limit != resource.RLIM_INFINITY:
            size = min(size, file_limit)
        return create_file(max(size, least))

    def _add_segment(self, descriptor: int) -> None:
        try:
            self.segments.append(Segment(descriptor))
        except OSError:
            os.close(descriptor)
            raise
        self._unused.append(self.segments[-1].size)
        self._descriptors[len(self.segments) - 1] = descriptor
        if len(self.segments) == 1:
            last_page = (self.segments[0].size - 1) // mmap.PAGESIZE * mmap.PAGESIZE  # the least used
            self._frees_only_ends = not self.segments[0].discard(last_page, mmap.PAGESIZE)


def _highest_first(block: Block) -> tuple[int, int]:
    return -block.ref[0], -block.ref[1]
