"""The reading side of shared memory: arrays over the peer's blocks, each returned when its array dies.

A forked child shares the batches that had been delivered at the fork and cannot return their blocks, so
those also wait for the end of that child. What was only read ahead is of no use to it, and does not wait.
"""

from __future__ import annotations

import os
import socket
import weakref
from collections import deque

from stoker.transport.arena import BlockRef, capacity_for
from stoker.transport.segment_store import WORKER_FILES, Holder, Keep, SegmentFile, limit_open_files
from stoker.transport.segments import Segment

# Held strongly: the garbage collector clears weak references that are themselves garbage, and a reader
# that was closed during a collection would then take live batches for dead.
_readers: set[ArenaReader] = set()
_forks: weakref.WeakSet[_Fork] = weakref.WeakSet()
_child_ends: list[socket.socket] = []  # during a fork


class _Fork:
    """A forked child and its own children, which hold the other end of a socket while they live."""

    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        try:
            self._connection, theirs = socket.socketpair()
        except OSError:  # no descriptor is left, so it has to count as alive for good
            return
        self._connection.setblocking(False)
        _child_ends.append(theirs)

    def is_alive(self) -> bool:
        if self._connection is None:
            return True
        try:
            self._connection.recv(1)
        except BlockingIOError:
            return True
        except OSError:  # the end was seen before
            pass
        self._connection.close()
        return False

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()


class BlockUse(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to the array over one of the peer's blocks."""

    __slots__ = ("forks",)
    __hash__, __eq__ = object.__hash__, object.__eq__  # an array has no hash
    forks: tuple[_Fork, ...] | None  # the children that share it; None until `decode` delivers it

    def is_alive(self) -> bool:
        """As a `Holder`, it lasts until `ArenaReader._free` has removed it."""
        return True

    def is_in_a_child(self) -> bool:
        return any(fork.is_alive() for fork in self.forks or ())


class ArenaReader:
    """This process's mappings of a peer's `Arena`, and the blocks in use. Its `Channel` keeps the lists."""

    def __init__(self, *, keeps_files: bool) -> None:
        self.segments: list[Segment] = []
        self._files: dict[int, SegmentFile] = {}  # by segment: the largest few, for a `SegmentStore`
        self._most_files = WORKER_FILES if keeps_files else 0
        self.in_use: dict[BlockUse, BlockRef] = {}
        self.ended: deque[BlockUse] = deque()  # their arrays have died
        self.in_children: deque[BlockUse] = deque()  # ended here, and not in a forked child
        self._pid = os.getpid()

    def add_segment(self, descriptor: int) -> None:
        files = self._files
        files[len(self.segments)] = SegmentFile(descriptor)
        self.segments.append(Segment(descriptor))
        _readers.add(self)
        if len(files) > self._most_files or not limit_open_files():
            files.pop(min(files, key=lambda number: files[number].size)).close()

    def close(self, keep: Keep | None = None) -> None:
        """The peer is gone: free what is not in use now, and the rest as its arrays die.

        `keep` gets the files, and those with no block in use keep their pages. The peer must have exited.
        """
        segments, self.segments = self.segments, []
        try:
            if os.getpid() == self._pid and segments:
                self._release(segments, self._files if keep else {})
                if keep:
                    files, self._files = self._files, {}
                    keep(list(files.values()))
        finally:
            while self._files:
                self._files.popitem()[1].close()

    def _release(self, segments: list[Segment], kept: dict[int, SegmentFile]) -> None:
        uses = sorted((ref, use, use()) for use, ref in list(self.in_use.items()))
        self.in_use = {use: ref for ref, use, array in uses if array is not None}
        self.ended.clear()
        self.in_children.clear()
        starts = [0] * len(segments)
        for (number, offset, size), use, array in uses:
            holders = kept[number].holders if number in kept else set()
            if array is not None or use.is_in_a_child():  # what a child outlives goes with its segment
                segments[number].discard(starts[number], offset - starts[number])
                starts[number] = offset + capacity_for(size)
                holders.update(use.forks or ())
            if array is not None:
                holders.add(use)
                weakref.finalize(array, self._free, use, segments[number], holders).atexit = False
        for number, (segment, start) in enumerate(zip(segments, starts, strict=True)):
            if start or number not in kept:
                segment.discard(start, segment.size - start)
        if not self.in_use:
            _readers.discard(self)

    def _free(self, use: BlockUse, segment: Segment, holders: set[Holder]) -> None:
        _, offset, size = self.in_use.pop(use)
        if os.getpid() == self._pid and not use.is_in_a_child():
            segment.discard(offset, capacity_for(size))
        holders.update(use.forks or ())
        holders.discard(use)  # only now, since a new worker may then write to the block
        use.forks = None
        self.ended.clear()
        if not self.in_use:
            _readers.discard(self)


def release_forked_holds() -> None:
    """Let go of what was kept for children that have ended."""
    for fork in list(_forks):
        fork.is_alive()
    for reader in list(_readers):
        waiting, reader.in_children = reader.in_children, deque()
        reader.ended.extend(waiting.copy())


def _before_fork() -> None:
    release_forked_holds()
    uses = [use for reader in list(_readers) for use in list(reader.in_use)]
    if delivered := [use for use in uses if use.forks is not None and use() is not None]:
        living = {other for other in list(_forks) if other.is_alive()}
        _forks.add(fork := _Fork())
        for use in delivered:
            use.forks = (*living.intersection(use.forks or ()), fork)


def _in_parent() -> None:
    while _child_ends:
        _child_ends.pop().close()


def _in_child() -> None:
    while _child_ends:
        _child_ends.pop().detach()  # stays open until this process ends


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
