"""The reading side of shared memory: views of the peer's blocks, returned when the last view dies."""

from __future__ import annotations

import os
import socket
import weakref
from collections import defaultdict, deque
from contextlib import suppress

from stoker.transport.arena import Loan, capacity_for
from stoker.transport.segments import Bytes, Segment, Span

_mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()


class Mirror:
    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._borrowed: dict[weakref.ref[Span], Loan] = {}
        self._returned: deque[tuple[int, int]] = deque()
        self._peer_is_gone = False
        self._pid = os.getpid()
        _mirrors.add(self)

    def add_segment(self, descriptor: int) -> None:
        try:
            self._segments.append(Segment(descriptor))
        finally:
            os.close(descriptor)

    def borrow(self, loan: Loan) -> Bytes:
        segment = self._segments[loan.segment]
        # The span keeps this mirror alive, since a dead mirror's weak references would never fire.
        span = Span(segment.address + loan.offset, loan.size, (segment, self))
        self._borrowed[weakref.ref(span, self._release)] = loan
        return span.array()

    def returns(self) -> list[tuple[int, int]]:
        """The loans that ended since the last call."""
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def spans(self) -> list[Span]:
        return [span for view in list(self._borrowed) if (span := view()) is not None]

    def close(self) -> None:
        """The peer is gone: free what is not borrowed now, and the rest as its views die."""
        if self._peer_is_gone or os.getpid() != self._pid:
            return
        self._peer_is_gone = True
        held = defaultdict(list)
        for loan in list(self._borrowed.values()):
            held[loan.segment].append(loan)
        for number, segment in enumerate(self._segments):
            start = 0
            for loan in sorted(held[number]):
                segment.discard(start, loan.offset - start)
                start = max(start, loan.offset + capacity_for(loan.size))
            segment.discard(start, segment.size - start)
        # A block that was sent twice has two borrowers, and goes only with its segment.
        places = [loan[:2] for loans in held.values() for loan in loans]
        self._has_shared_blocks = len(set(places)) < len(places)

    _has_shared_blocks = True  # until close() has looked

    def _release(self, view: weakref.ref[Span]) -> None:
        loan = self._borrowed.pop(view)
        if not self._peer_is_gone:
            self._returned.append(loan[:2])
        elif not self._has_shared_blocks and os.getpid() == self._pid:
            self._segments[loan.segment].discard(loan.offset, capacity_for(loan.size))


class _ForkGuard:
    """A forked child shares our blocks but cannot return them, so we hold them until it is gone."""

    def __init__(self) -> None:
        self._held: list[tuple[socket.socket, list[Span]]] = []
        self._child_ends: list[socket.socket] = []

    def before_fork(self) -> None:
        self.sweep()
        if spans := [span for mirror in list(_mirrors) for span in mirror.spans()]:
            ours, theirs = socket.socketpair()
            ours.setblocking(False)
            self._held.append((ours, spans))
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
