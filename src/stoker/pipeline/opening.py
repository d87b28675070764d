"""The random draws with which a source begins a pass, such as a shuffle, and making them again on a resume.

A source draws in `iter()`, or in its first `next()` if it is a generator. A position does not hold what it
made of those draws, so a resume gives the generators their states from that time, for those two calls.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from stoker import global_rng
from stoker.call_context import this_thread
from stoker.errors import mismatch
from stoker.global_rng import RngStates
from stoker.pipeline.source import SourceReader
from stoker.pipeline.stage import add_to_digest
from stoker.state.inner import COUNT, RNG, only
from stoker.state.pipeline_format import Opening, SourcePosition, SourceSnapshot, as_serialized
from stoker.state.resumable import END
from stoker.state.serialize import Serialized, deserialize, serialize


class OpeningRecorder:
    """Opens a source at the start of a pass and reads its first item, and notes what was drawn."""

    def __init__(self, reader: SourceReader, start: SourceSnapshot) -> None:
        self._reader, self._start = reader, start
        self._at_iter: RngStates = {}

    def open(self, snapshot: SourceSnapshot) -> None:
        before = global_rng.peek()
        self._reader.open_at(snapshot)
        self._at_iter = _moved(before)

    def first(self) -> tuple[Any, Opening | None]:
        state = self._reader.owner.state
        before, opened = global_rng.peek(), only(state.capture(), RNG, COUNT)
        item = self._reader.next()
        at_next = _moved(before)
        state.was_read()
        state.follow()
        has_state, now = self._reader.has_state, only(state.capture(), RNG, COUNT)
        owner = self._reader.owner
        if not (has_state or owner.is_loader or state.contents.torch_loaders):
            return item, None  # it is replayed from the start and checked, and so has to repeat by itself
        is_lazy = bool(at_next) or now != opened
        has_drawn_privately = has_state and now != only(self._start.inner, RNG, COUNT)
        if not (self._at_iter or at_next or has_drawn_privately):
            return item, None
        self._reader.has_drawn = True
        # On a thread, the trainer may have drawn between our look and the source's draw.
        checks = _checks(item, at_next) if at_next and has_state and this_thread.background else ()
        draws = serialize([self._at_iter, at_next]) if self._at_iter or at_next else None
        return item, Opening(self._start, draws, is_lazy, checks)


def reopen(reader: SourceReader, position: SourcePosition) -> Iterator[Any]:
    """Take a new reader to a position that has an `opening`, with a step for each item that is read again."""
    opening, snapshot = position.opening, position.snapshot
    assert opening
    at_iter, at_next = deserialize(opening.draws) if opening.draws else ({}, {})
    if not snapshot.count:
        reader.has_drawn = True
        with _drawing(at_iter):
            reader.open_at(snapshot)
        with _drawing(at_next):
            yield from reader.replay(position.count, position.digest)
        return
    if opening.checks:
        _confirm_draws(reader, opening, at_iter, at_next)
    if opening.is_lazy and position.previous:
        # The first read makes the opening draws, so it must be of an item that is not wanted.
        _open_at(reader, position.previous, opening, at_iter)
        with _drawing(at_next):
            yield from reader.replay(snapshot.count, None)
        reader.owner.state.restore(snapshot.inner)
        if reader.count == snapshot.count and reader.state() == as_serialized(snapshot.state):
            reader.start_digest(position.digest)
            return
        # Those draws chose the item, as in a shuffle buffer, and so the state holds what came of them.
        reader.start_over(position.digest)
    _open_at(reader, snapshot, opening, at_iter)
    reader.owner.state.restore(snapshot.inner)


def _open_at(reader: SourceReader, snapshot: SourceSnapshot, opening: Opening, at_iter: RngStates) -> None:
    inner = snapshot.inner | only(opening.start.inner, RNG, COUNT)
    with _drawing(at_iter):
        reader.open_at(SourceSnapshot(snapshot.count, snapshot.state, inner))


def _confirm_draws(reader: SourceReader, opening: Opening, at_iter: RngStates, at_next: RngStates) -> None:
    """Read the first item of the pass again."""
    with global_rng.preserved():
        _open_at(reader, opening.start, opening, at_iter)
        global_rng.restore(at_next)
        before, state = global_rng.peek(), as_serialized(opening.start.state)
        reader.maybe_exhausted = (state,) if isinstance(state, Serialized) else ()
        item = reader.next()
        has_drawn, checks = bool(_moved(before)), _checks(item, at_next)
    reader.start_over(0)
    if has_drawn and item is not END and not any(map(int.__eq__, checks, opening.checks)):
        advice = (
            "It drew from a global generator on a thread while your program did too. Give it a generator of "
            "its own."
        )
        reader.refuse(mismatch("the digest of the source's first item", opening.checks[0], checks[0], advice))


def _checks(item: Any, drawn: RngStates) -> tuple[int, int]:
    """Digests of the first item, and of the generators after it. Either confirms the draws."""
    after = {name: state for name, state in global_rng.peek().items() if name in drawn}
    return add_to_digest(0, item), zlib.crc32(serialize(after).text.encode())


def _moved(before: RngStates) -> RngStates:
    """The earlier states of the global generators that have been drawn from."""
    now = global_rng.peek()
    return {name: state for name, state in before.items() if state != now[name]}


@contextmanager
def _drawing(states: RngStates) -> Iterator[None]:
    """A program that has brought the generators to these very states goes on from the draws, as it did."""
    with global_rng.preserved() if _moved(states) else nullcontext():
        global_rng.restore(states)
        yield
