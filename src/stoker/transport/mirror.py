"""The reading side of shared memory: views of the peer's blocks, returned when the last view dies."""

from __future__ import annotations

import os
import socket
import weakref
from collections import Counter, deque
from contextlib import suppress
from operator import itemgetter

from stoker.transport.arena import Loan, capacity_for
from stoker.transport.segments import Bytes, Segment

_mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()


class Mirror:
    def __init__(self) -> None:
        self._segments: list[Segment] = []
        # By the id of the weak reference, since one to an array cannot be hashed.
        self._borrowed: dict[int, tuple[weakref.ref[Bytes], Loan]] = {}
        self._dead_views: deque[weakref.ref[Bytes]] = deque()
        self._pid = os.getpid()
        _mirrors.add(self)

    def add_segment(self, descriptor: int) -> None:
        try:
            self._segments.append(Segment(descriptor))
        finally:
            os.close(descriptor)

    def borrow(self, loan: Loan) -> Bytes:
        segment, offset, size = loan
        data = self._segments[segment].view(offset, size)
        view = weakref.ref(data, self._dead_views.append)
        self._borrowed[id(view)] = (view, loan)
        return data

    def returns(self) -> list[Loan]:
        """The loans that ended since the last call."""
        dead, borrowed = self._dead_views, self._borrowed
        return [borrowed.pop(id(dead.popleft()))[1] for _ in range(len(dead))]

    def in_use(self) -> list[tuple[Loan, Bytes]]:
        return [(loan, data) for view, loan in list(self._borrowed.values()) if (data := view()) is not None]

    def close(self) -> None:
        """The peer is gone: free what is not borrowed now, and the rest as its views die."""
        segments, self._segments = self._segments, []
        if os.getpid() != self._pid or not segments:
            return
        held = sorted(self.in_use(), key=itemgetter(0))
        starts = [0] * len(segments)
        borrowers = Counter(loan[:2] for loan, _ in held)
        for (number, offset, size), data in held:
            segments[number].discard(starts[number], offset - starts[number])
            starts[number] = offset + capacity_for(size)
            if borrowers[number, offset] == 1:  # a block that was sent twice goes only with its segment
                weakref.finalize(data, self._discard, segments[number], offset, size).atexit = False
        for segment, start in zip(segments, starts, strict=True):
            segment.discard(start, segment.size - start)

    def _discard(self, segment: Segment, offset: int, size: int) -> None:
        if os.getpid() == self._pid:
            segment.discard(offset, capacity_for(size))


class _ForkGuard:
    """A forked child shares our blocks but cannot return them, so we hold them until it is gone."""

    def __init__(self) -> None:
        self._held: list[tuple[socket.socket, list[Bytes]]] = []
        self._child_ends: list[socket.socket] = []

    def before_fork(self) -> None:
        self.sweep()
        if blocks := [data for mirror in list(_mirrors) for _, data in mirror.in_use()]:
            ours, theirs = socket.socketpair()
            ours.setblocking(False)
            self._held.append((ours, blocks))
            self._child_ends.append(theirs)

    def in_parent(self) -> None:
        while self._child_ends:
            self._child_ends.pop().close()

    def in_child(self) -> None:
        while self._child_ends:
            self._child_ends.pop().detach()  # stays open until this process ends
        while self._held:
            self._held.pop()[0].close()

    def sweep(self) -> None:
        for entry in list(self._held):
            with suppress(OSError, ValueError):  # still open, or swept by another thread
                entry[0].recv(1)
                self._held.remove(entry)
                entry[0].close()


_guard = _ForkGuard()
release_forked_holds = _guard.sweep
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_guard.before_fork, after_in_parent=_guard.in_parent, after_in_child=_guard.in_child
    )
