"""The reading side of shared memory: views of the peer's blocks, returned when the last view dies.

A forked child shares the blocks that were in use at the fork and cannot return them, so they also
wait for the end of that child.
"""

from __future__ import annotations

import os
import socket
import weakref
from collections import Counter, deque

from stoker.transport.arena import Loan, capacity_for
from stoker.transport.segments import Bytes, Segment

_mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()
_forks: weakref.WeakSet[_Fork] = weakref.WeakSet()
_child_ends: list[socket.socket] = []  # during a fork


class _Fork:
    """A child, and its own children, which hold the other end of a socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection

    def is_alive(self) -> bool:
        if self._connection.fileno() >= 0:
            try:
                self._connection.recv(1)
            except BlockingIOError:
                return True
            except OSError:  # another thread has just seen the end
                pass
            self._connection.close()
        return False

    def __del__(self) -> None:
        self._connection.close()


class _View(weakref.ref):  # type: ignore[type-arg]
    """Refers to the array that was made for a loan."""

    __slots__ = ("forks", "loan")
    forks: tuple[_Fork, ...]
    loan: Loan

    def is_in_a_child(self) -> bool:
        return any(fork.is_alive() for fork in self.forks)


class Mirror:
    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._borrowed: dict[int, _View] = {}  # by id, since a reference to an array cannot be hashed
        self._dead_views: deque[_View] = deque()
        self._in_children: deque[_View] = deque()  # dead here, and still borrowed
        self._pid = os.getpid()
        _mirrors.add(self)

    def add_segment(self, descriptor: int) -> None:
        try:
            self._segments.append(Segment(descriptor))
        finally:
            os.close(descriptor)

    def borrow(self, loans: list[Loan]) -> list[Bytes]:
        segments, borrowed, on_death, arrays = self._segments, self._borrowed, self._dead_views.append, []
        for loan in loans:
            segment, offset, size = loan
            data = segments[segment].view(offset, size)
            view = _View(data, on_death)
            view.loan, view.forks = loan, ()
            borrowed[id(view)] = view
            arrays.append(data)
        return arrays

    def returns(self) -> list[Loan]:
        """The loans that ended since the last call."""
        dead, ended = self._dead_views, []
        for _ in range(len(dead)):
            view = dead.popleft()
            if view.forks and view.is_in_a_child():
                self._in_children.append(view)
            else:
                ended.append(self._borrowed.pop(id(view)).loan)
        return ended

    def reconsider(self) -> None:
        """Have `returns` look again at what only forked children held."""
        waiting, self._in_children = self._in_children, deque()
        self._dead_views.extend(waiting.copy())

    def live_views(self) -> list[_View]:
        return [view for view in list(self._borrowed.values()) if view() is not None]

    def close(self) -> None:
        """The peer is gone: free what is not borrowed now, and the rest as its views die."""
        segments, self._segments = self._segments, []
        if os.getpid() != self._pid or not segments:
            return
        views = sorted(self._borrowed.values(), key=lambda view: view.loan)
        held = [(view, data) for view in views if (data := view()) is not None or view.is_in_a_child()]
        self._borrowed = {id(view): view for view, data in held if data is not None}
        self._dead_views.clear()
        self._in_children.clear()
        starts = [0] * len(segments)
        borrowers = Counter(view.loan[:2] for view, _ in held)
        for view, data in held:
            number, offset, size = view.loan
            segments[number].discard(starts[number], offset - starts[number])
            starts[number] = offset + capacity_for(size)
            if data is not None:
                # A block that was sent twice, like one that a child outlives, goes only with its segment.
                sole = segments[number] if borrowers[number, offset] == 1 else None
                weakref.finalize(data, self._free, view, sole).atexit = False
        for segment, start in zip(segments, starts, strict=True):
            segment.discard(start, segment.size - start)

    def _free(self, view: _View, segment: Segment | None) -> None:
        del self._borrowed[id(view)]
        self._dead_views.clear()
        if segment and os.getpid() == self._pid and not view.is_in_a_child():
            segment.discard(view.loan[1], capacity_for(view.loan[2]))
        view.forks = ()


def release_forked_holds() -> None:
    """Let go of what was kept for children that have ended."""
    for fork in list(_forks):
        fork.is_alive()
    for mirror in list(_mirrors):
        mirror.reconsider()


def _before_fork() -> None:
    release_forked_holds()
    if views := [view for mirror in list(_mirrors) for view in mirror.live_views()]:
        ours, theirs = socket.socketpair()
        _child_ends.append(theirs)
        _forks.add(fork := _Fork(ours))
        living = {other for other in list(_forks) if other.is_alive()}
        for view in views:
            view.forks = (*living.intersection(view.forks), fork)


def _in_parent() -> None:
    while _child_ends:
        _child_ends.pop().close()


def _in_child() -> None:
    while _child_ends:
        _child_ends.pop().detach()  # stays open until this process ends


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
