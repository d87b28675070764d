"""A pipeline's source: what kind it is, how it is read, and how it is rewound."""

from __future__ import annotations

import inspect
import io
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.errors import StateMismatch, mismatch
from stoker.pipeline.snapshots import try_snapshot
from stoker.pipeline.source_contents import SourceState, is_loader
from stoker.pipeline.stage import StageContext, attempt
from stoker.resources import DROP_SECONDS
from stoker.state import digest as digests
from stoker.state import user_states
from stoker.state.inner import EPOCH
from stoker.state.pipeline_format import SourcePosition, SourceSnapshot, UserState, as_serialized
from stoker.state.progress import InnerStates
from stoker.state.resumable import END, Resumable, StokerSource
from stoker.state.serialize import Serialized, deserialize, is_stateful, serialize
from stoker.state.user_states import LoadedState

_KEY = "source"  # of its own state in a snapshot


class Source:
    """The user's iterable, shared by all pipelines that are built on one `Pipeline(source)`."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
            advice = " Call it to get its items." if callable(value) else ""
            raise TypeError(f"A pipeline's source must be iterable, got {value!r:.80}.{advice}")
        self.value = value
        self.is_stokers = isinstance(value, StokerSource)
        # A loader's state is exact before its first batch too, but its batches may not bear a replay.
        self.is_loader = self.is_stokers or is_loader(value)
        self.is_sequence = _is_sequence(value)
        # A shuffle buffer is missing from such a dataset's state, so only a replay is exact.
        self.is_stateful = is_stateful(value) and not hugging_face.has_shuffle_buffer(value)
        self.may_be_own_iterator = isinstance(value, Iterator) and not self.is_stokers
        self.is_one_shot = self.may_be_own_iterator and not self.is_stateful
        # A dataset's __getitem__ is a user's function like a stage's, and a list's is not.
        self.is_function = self.is_sequence and inspect.isfunction(getattr(type(value), "__getitem__", 0))
        self.has_opening = not (self.is_sequence or (self.is_loader and self.is_stateful))
        is_plain = type(value) in (list, tuple, range)  # what its items hold is not the source's
        self.state = SourceState(() if is_plain else value, epochs_only=not self.has_opening)
        self.is_touched = False  # read or closed since it was new, or since a state was loaded
        self.has_ended = False  # the latest pass read it to its end
        self.needs_closing = False  # when the last pipeline on it is dropped
        self.close_after_pass: Callable[[float], object] | None = None  # while a pass may be inside it
        # Until an item is received: what each read of a one-shot iterator gave or raised, to be given again.
        self.unread: list[tuple[Any, Exception | None]] | None = None
        self.loaded: LoadedState | None = None  # what it was given for a pass that has not begun
        self.left: SourcePosition | None = None  # where the latest pass was left early
        self._state_when_left: object = None
        self._epoch: int | None = None  # what it was last told through a pipeline

    @property
    def kind(self) -> str:
        return "stateful" if self.is_stateful else "sequence" if self.is_sequence else "stream"

    @property
    def is_unordered(self) -> bool:
        return getattr(self.value, "in_order", True) is False and getattr(self.value, "num_workers", 1) > 0

    @property
    def may_keep_place(self) -> bool:
        """Whether a new pass over it may go on from where the last was left, and not from the top."""
        if not self.is_stateful or hugging_face.is_stream(self.value):
            return False
        if self.is_loader and hasattr(self.value, "dataset"):
            parts = [getattr(self.value, name, None) for name in ("dataset", "sampler", "batch_sampler")]
            return any(is_stateful(part) and not hugging_face.is_stream(part) for part in parts)
        return bool(getattr(self.value, "_may_keep_place", True)) if self.is_stokers else True

    @property
    def is_used_up(self) -> bool:
        """Whether an item that is read and not delivered may be gone for good, as from a queue."""
        if self.is_one_shot and not isinstance(self.value, io.IOBase):  # leaving it closes it in any case
            return self.state.contents.has_queue
        return _is_used_up(self.value)

    @property
    def has_epoch(self) -> bool:
        if self.is_stokers:
            return bool(getattr(self.value, "_has_epoch", True))
        return user_states.takes_epoch(self.value) or bool(self.state.contents.epoch_holders)

    def look(self) -> None:
        """Between passes: find what it holds now."""
        if self.is_touched:
            self.state.look()
        else:
            self.state.follow()

    def shard_layout(self) -> dict[str, Any]:
        if self.is_stokers:
            return dict(self.value.shard_layout())
        found = {name: getattr(self.value, name, None) for name in ("rank", "num_replicas")}  # a sampler's
        return found if all(type(number) is int for number in found.values()) else {}

    def present_epoch(self) -> int | None:
        return int(self.value.epoch) if hugging_face.is_stream(self.value) else self._epoch

    def set_epoch(self, epoch: int | None) -> None:
        if epoch is not None and self.state.contents.set_epoch(epoch):
            self._epoch = epoch

    def first_position(self) -> SourcePosition:
        """Where a pass would start now."""
        state = self._shown_state()
        if self.loaded and isinstance(state, Serialized):
            state = self.loaded.updated(state)
        is_as_left = self.left is not None and self._state_when_left == self._comparable(state)
        snapshot = SourceSnapshot(0, state, self.state.capture())
        return SourcePosition(0, snapshot, previous_pass=self.left if is_as_left else None)

    def leave_at(self, position: SourcePosition, strict: bool) -> None:
        """Leave it as the saved run would have, had that ended its pass at a loaded position."""
        snapshot = position.snapshot
        self.rewind(position, strict)
        is_replayed = position.count > snapshot.count and self.has_opening and not position.earlier
        if not (is_replayed and self.state.can_move):
            self.state.restore(snapshot.inner, is_between_passes=not snapshot.count)
        elif not (self.may_be_own_iterator or self.state.contents.unrepeatable):
            with suppress(StateMismatch):  # only a replay can move its generators on
                self._reread(snapshot, position.count, strict=True, first=position.first)

    @property
    def changes_at_end(self) -> bool:
        """Whether its next pass may depend on this one's having met its end."""
        return self.has_opening and (self.is_stateful or self.state.can_move)

    def epochs_set_since(self, at_load: InnerStates, position: SourcePosition) -> InnerStates:
        """The epochs that the program has chosen itself, in place of a loaded position's."""
        saved, chosen = (position.opening.start if position.opening else position.snapshot).inner, {}
        for name, epoch in self.state.epochs().items():
            if name in saved and epoch != saved[name]:
                is_next = not position.count and deserialize(epoch) == deserialize(saved[name]) + 1
                is_next &= name.removeprefix(EPOCH) not in self.state.contents.watched
                if is_next or epoch != at_load.get(name, epoch):
                    chosen[name] = epoch
        return chosen

    def rewind(self, position: SourcePosition, strict: bool = True) -> None:
        """Leave it as a pass would that had read up to `position` and no further.

        Many sources start from the top unless a state was just loaded. So it gets its state from before the
        last item, and that item is read again.
        """
        if position.previous_pass:
            self.rewind(position.previous_pass, strict)
        elif position.earlier:
            epoch, epochs = user_states.shown_epoch(self.value), self.state.epochs()
            self._reread(position.earlier, position.count, strict)
            if position.opening and position.snapshot.count == position.count:
                self.state.restore(position.snapshot.inner)  # that read made opening draws of its own
            self.state.restore_epochs(epochs)
            user_states.restore_epoch(self.value, epoch)
            self.note_left(position)
        elif not position.count and self.is_stateful and (state := as_serialized(position.snapshot.state)):
            SourceReader(self, strict).load(self.value, deserialize(state)[_KEY])
            for stream in self.state.contents.hugging_face.values():  # each pass over one starts anew
                hugging_face.forget_loaded_state(stream)
            shown = self._shown_state()
            self.loaded = LoadedState(state, shown if isinstance(shown, Serialized) else None)

    def undo_pass(self, start: SourcePosition, first: SourcePosition | None) -> None:
        """Rewind a pass of which nothing was used. `first` is the position after its first item."""
        is_exact, epochs = self.is_loader or start.previous_pass is not None, self.state.epochs()
        if not is_exact and first and start.snapshot.state is not None:
            # If the pass did not go on from the state that the source showed, loading that would mislead it.
            is_exact = self._reread(start.snapshot, 1, strict=True) == first.snapshot.state
        if is_exact:
            self.rewind(start)
        if not self.is_one_shot:
            self.state.restore(start.snapshot.inner | epochs, is_between_passes=True)

    def note_left(self, position: SourcePosition) -> None:
        if position.earlier and not self.is_loader:
            self.left, self._state_when_left = position, self._comparable(self._shown_state())

    def close(self, timeout: float | None) -> bool:
        self.needs_closing, self.is_touched, self.unread = False, True, None
        if self.is_stokers:
            return bool(self.value.close(timeout))
        if callable(getattr(self.value, "close", None)):
            self.value.close()
        return True

    def dropped(self, timeout: float) -> None:
        if self.needs_closing:
            with suppress(Exception):  # what it belongs to, such as a cursor's connection, may be closed
                (self.close_after_pass or self.close)(timeout)

    def _shown_state(self) -> UserState:
        # Until its first item, a Hugging Face stream reports the state of the pass before.
        if not self.is_stateful or hugging_face.is_stream(self.value):
            return None
        return try_snapshot(self.value, SourceReader(self).state)

    def _comparable(self, state: UserState) -> object:
        return user_states.without_epoch(state, self.value) if isinstance(state, Serialized) else state

    def _reread(
        self, snapshot: SourceSnapshot, count: int, strict: bool, first: digests.Digest = 0
    ) -> UserState:
        """Read from a snapshot up to `count` items and leave that pass. Returns the state at that point."""
        reader = SourceReader(self, strict)
        reader.first = first
        with global_rng.preserved_if_own():
            try:
                reader.open_at(snapshot)
                deque(reader.replay(count, None), 0)
                return reader.state()
            finally:
                reader.close_iterator(DROP_SECONDS)


class SourceReader(Resumable):
    """One iteration over a source. A sequence is indexed, so that it can be sought."""

    advice = "A source that is replayed must be repeatable, or have state_dict and load_state_dict."

    def __init__(self, owner: Source, strict: bool = True, context: StageContext | None = None) -> None:
        super().__init__(owner.value, _KEY, "the source", strict=strict)
        self.owner = owner
        self.is_digested = not owner.is_sequence or owner.is_stateful
        self.length = 0  # of a sequence
        self.has_drawn = False  # as its pass began
        self.first: digests.Digest = 0  # what the digest must be after one item, if that is known
        self._pending = deque(owner.unread or ())
        self._inner: InnerStates = {}  # of the snapshot that is being restored
        self._context = context if owner.is_function else None

    def open_at(self, snapshot: SourceSnapshot) -> None:
        owner, self.count = self.owner, snapshot.count
        self._inner = {} if owner.is_one_shot and owner.is_touched else snapshot.inner
        if self._inner:
            owner.state.restore(self._inner, is_between_passes=not snapshot.count)
        self.open(as_serialized(snapshot.state), is_midway=snapshot.count > 0)
        self._inner = {}

    def replay(self, count: int, digest: digests.Digest | None) -> Iterator[Any]:
        """A source that reading uses up would lose every item of a replay, so the first is checked alone."""
        for item in super().replay(count, digest):
            if self.count == 1 and self.first and self.strict:
                self.confirm(1, self.first)
            yield item

    def start_digest(self, like: digests.Digest | None) -> None:
        self.digest = digests.empty_like(like or 0)

    def start_over(self, digest: digests.Digest | None) -> None:
        """Drop the iterator, so that `open_at` can be called again."""
        self.close_iterator(DROP_SECONDS)
        self.ended = False
        self.start_digest(digest)

    def iterate(self) -> Any:
        if not self.owner.is_sequence:
            return iter(self.source)
        self.length = len(self.source)
        return None

    def load(self, target: Any, state: Any) -> None:
        if not is_stateful(target):
            self.refuse(mismatch("whether the source's iterator has a state", True, False))
        elif self.owner.is_stokers and not self.strict:
            target.load_state_dict(state, strict=False)
        else:
            target.load_state_dict(state)
        if self._inner:  # the load may have moved a generator
            self.owner.state.restore(self._inner)
        self.owner.is_touched = self.owner.has_ended = False

    def read(self) -> Any:
        owner, index = self.owner, self.count
        owner.is_touched = True
        if self._pending or owner.unread is not None:
            item, error = self._pending.popleft() if self._pending else self._record()
            if error is not None:
                raise error
        elif not owner.is_sequence:
            item = next(self.iterator, END)
        elif index >= self.length:
            item = END
        elif self._context:
            item = self._context.call(index, self.source.__getitem__, index, is_timed=False)
        else:
            item = self.source[index]
        self.ended = item is END
        return item

    def _record(self) -> tuple[Any, Exception | None]:
        outcome = attempt(next, self.iterator, END)
        if (unread := self.owner.unread) is not None:
            unread.append(outcome)
        return outcome

    def extend_digest(self, item: Any) -> digests.Digest:
        return digests.extend(self.digest, item) if self.is_digested else 0

    @property
    def has_state(self) -> bool:
        if self.owner.has_opening and self.owner.state.contents.hides_shuffle_buffer:
            return False
        if self.has_drawn and any(map(hugging_face.calls_user_ahead, self.hugging_face_streams())):
            return False
        return self.owner.is_stateful or (self.iterator is not self.source and is_stateful(self.iterator))

    def state(self) -> UserState:
        """Like `snapshot`, but a state of Stoker's own is immutable, so it is kept as it is."""
        if self.owner.is_stokers:
            return {_KEY: self.source.state_dict()}
        if self.iterator is None and self.owner.is_stateful:
            return serialize({_KEY: self.source.state_dict(), "is_iterator": self.owner.may_be_own_iterator})
        return self.snapshot()

    def close_iterator(self, timeout: float | None) -> bool:
        """False if it is a pipeline's, and has not stopped in time."""
        close = None if self.iterator is self.source else getattr(self.iterator, "close", None)
        if close and self.owner.is_stokers and not close(timeout):
            return False
        self.iterator, self._pending = None, deque()
        self.close()
        if close and not self.owner.is_stokers:
            close()
        return True


def _is_used_up(value: Any) -> bool:
    if is_loader(value):
        is_rewound = isinstance(value, StokerSource) or is_stateful(value)
        return not (_is_sequence(value.dataset) or (is_rewound and is_stateful(value.dataset)))
    if isinstance(value, StokerSource):
        return bool(getattr(value, "_is_used_up", True))
    if isinstance(value, io.IOBase):
        return not attempt(value.seekable)[0]
    is_builtin = isinstance(value, Collection) and type(value).__module__ == "builtins"
    return not (is_builtin or is_stateful(value) or _is_sequence(value))


def _is_sequence(value: Any) -> bool:
    """Whether indexing gives what iterating would. An unknown `__iter__` may do anything, such as shuffle."""
    kind = type(value)
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")) or isinstance(value, Mapping):
        return False
    if not hasattr(kind, "__iter__"):
        return True
    if is_stateful(value):
        return False
    is_array = hasattr(kind, "__array__") and not hasattr(kind, "keys")
    is_table = isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))
    return isinstance(value, Sequence) or is_array or is_table
