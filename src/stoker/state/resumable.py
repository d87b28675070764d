"""Finding the same place in a user's iterable again: one mechanism for streams, samplers and pipelines.

The place is a snapshot and a count. The snapshot is what the iterable and its iterator gave as their
`state_dict()`, or nothing. It is restored, the items since are replayed, and a digest confirms them.

Many iterables start each pass from the top unless a state was loaded just before, and so never rewind
their position. Their state between epochs is *exhausted*: it would make the next epoch empty. So a pass
that follows a load and gives nothing is taken for the end of the earlier one, and is opened once more.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker._compat.datasets_threads import keep_draws_in_order
from stoker.call_context import this_thread
from stoker.checks import raise_or_warn
from stoker.errors import StateMismatch, mismatch
from stoker.state import digest as digests
from stoker.state.between_passes import trace_of_empty_pass
from stoker.state.contents import Contents
from stoker.state.digest import Digest
from stoker.state.serialize import Serialized, deserialize, is_stateful, serialize
from stoker.state.user_states import state_if_opened

END: Any = object()  # in place of an item


class StokerSource:
    """Marks a loader or a pipeline, for a pipeline that reads it.

    Its `load_state_dict` takes `strict`, and its `close` takes a time-out and may come from any thread.
    """

    def shard_layout(self) -> dict[str, Any]:
        """Which share of the data it reads, where its own state would load on another."""
        return {}


class Resumable(ABC):
    """One pass over a user's iterable. A subclass says what an item is, and may override the other steps.

    Args:
        source: The iterable.
        key: Where a snapshot holds the iterable's own state. The iterator's is under "iterator".
        name: What messages call it, as in "the sampler".
        strict: Whether a resume that is not exact raises, or warns.
    """

    unit, digest_name = "items", "the digest of the replay of {}"  # for messages
    advice = "Make it repeatable, or give it state_dict and load_state_dict."

    def __init__(self, source: Any, key: str, name: str, *, strict: bool = True) -> None:
        self.source, self.name, self.strict, self._key = source, name, strict, key
        self.iterator: Any = None
        self.count = 0  # items so far
        self.digest: Digest = 0
        self.ended = False  # the iterator is not to be asked again
        self.maybe_exhausted: tuple[Serialized, ...] = ()  # states that were loaded before this pass
        self.follows_cut_pass = False  # the pass before never met its end, so meeting it now is right
        self._loaded_positions: list[hugging_face.LoadedPosition] = []

    @abstractmethod
    def read(self) -> Any:
        """The next item from `self.iterator`, or END. It sets `ended` if it met the iterator's end."""

    def iterate(self) -> Any:
        return iter(self.source)

    def load(self, target: Any, state: Any) -> None:
        target.load_state_dict(state)

    def extend_digest(self, item: Any) -> Digest:
        return digests.extend(self.digest, item)

    def refuse(self, problem: StateMismatch) -> None:
        raise_or_warn(problem, self.strict)

    def hugging_face_streams(self) -> list[Any]:
        """Those whose positions are in the source's state: the source itself, or those inside it."""
        if (
            "datasets" not in sys.modules
            or not is_stateful(self.source)
            or isinstance(self.source, StokerSource)
        ):
            return []
        if hugging_face.is_stream(self.source):
            return [self.source]
        return list(Contents({"source": self.source}).hugging_face.values())

    def prepare_to_reopen(self) -> Callable[[], None]:
        """Called before the first read after a load. The result undoes that read's other effects."""
        return lambda: None

    def open(self, snapshot: Serialized | None = None, *, is_midway: bool = False) -> None:
        """Call `iter`, and restore a snapshot. Set `count`, `digest` and `ended` to the snapshot's first."""
        states = deserialize(snapshot) if snapshot else {}
        source, has_own = self.source, self._key in states
        # A source that is its own iterator may rewind in __iter__, or have no state before that.
        is_late = has_own and (
            (is_midway and states.get("is_iterator", False))
            or (isinstance(source, Iterator) and not self.ended and state_if_opened(source) is None)
        )
        keep_draws_in_order(_watch_draws)
        for stream in self.hugging_face_streams():
            if stream is not source:
                hugging_face.show_start(stream)
        if has_own and not is_late:
            self._load_source(states[self._key], is_midway)
        self.iterator = iter(()) if self.ended else self.iterate()
        if is_late:
            self._load_source(states[self._key], is_midway)
        elif is_midway and "iterator" in states:
            self.load(self.iterator, states["iterator"])

    def next(self) -> Any:
        """The next item, or END."""
        if self.ended:
            return END
        item = self._first_after_load() if self.maybe_exhausted else self.read()
        if self._loaded_positions:
            self._forget_positions(every=False)
        if item is not END:
            self.count, self.digest = self.count + 1, self.extend_digest(item)
        return item

    def replay(self, count: int, digest: Digest | None) -> Iterator[Any]:
        """Read up to item `count` again, giving each. Then compare with the saved `digest`, if any."""
        while self.count < count and (item := self.next()) is not END:
            yield item
        if digest is not None:
            self.confirm(count, digest)

    def confirm(self, count: int, digest: Digest) -> None:
        """Refuse unless the items so far were the saved ones."""
        advice = f"It did not give the same {self.unit} again. {self.advice}"
        if self.count < count:
            what = f"the number of {self.unit} in the replay of {self.name}"
            self.refuse(mismatch(what, count, self.count, advice))
        elif self.digest != digest:
            self.refuse(mismatch(self.digest_name.format(self.name), digest, self.digest, advice))
        self.count, self.digest = count, digest

    @property
    def has_state(self) -> bool:
        return is_stateful(self.source) or is_stateful(self.iterator)

    def snapshot(self) -> Serialized | None:
        """A copy of the present state of the iterable and of its iterator; None if neither has one."""
        states: dict[str, Any] = {}
        if is_stateful(self.source):
            states = {self._key: self.source.state_dict(), "is_iterator": self.iterator is self.source}
        if self.iterator is not self.source and is_stateful(self.iterator):
            states["iterator"] = self.iterator.state_dict()
        return serialize(states) if states else None

    def present_state(self) -> Serialized | None:
        """What an empty pass must leave unchanged."""
        return self.snapshot()

    def close(self) -> None:
        """Keep a loaded state from applying to a later pass too."""
        self._forget_positions(every=True)

    def _forget_positions(self, *, every: bool) -> None:
        for position in self._loaded_positions:
            if every or position.is_used:
                position.forget()
        self._loaded_positions = [each for each in self._loaded_positions if not (every or each.is_used)]

    def _load_source(self, state: Any, is_midway: bool) -> None:
        self.load(self.source, state)
        for stream in self.hugging_face_streams():
            if is_midway:
                self._loaded_positions.append(hugging_face.LoadedPosition(stream))
            else:  # each pass over one starts anew
                hugging_face.forget_loaded_state(stream)

    def _first_after_load(self) -> Any:
        before, undo = self.present_state(), self.prepare_to_reopen()
        item = self.read()
        loaded, self.maybe_exhausted = self.maybe_exhausted, ()  # `read` may have ruled it out
        if item is not END or not loaded:
            return item
        undo()
        problem = trace_of_empty_pass(self.name, [*loaded, before], self.present_state())
        self.ended, self.iterator = False, self.iterate()
        item = self.read()
        if problem and item is not END and not self.follows_cut_pass:
            self.refuse(problem)
        return item


def _watch_draws(functions: list[Any]) -> Callable[[], bool]:
    """A check for draws from now on. Another thread's count too, and so does holding a generator."""
    before, context = global_rng.peek(), this_thread.context

    def has_drawn() -> bool:
        is_moved = global_rng.peek() != before or bool(context and context.has_drawn)
        return is_moved or bool(Contents({"functions": functions}).generators)

    return has_drawn
