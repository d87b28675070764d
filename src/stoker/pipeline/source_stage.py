"""The first stage of a pass, which reads the source and lets go of it at the end."""

from __future__ import annotations

import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from stoker.errors import StokerError
from stoker.pipeline.opening import OpeningRecorder, reopen
from stoker.pipeline.snapshots import SnapshotSchedule
from stoker.pipeline.source import Source, SourceReader
from stoker.pipeline.stage import Item, StageContext, Stopped, attempt
from stoker.resources import DROP_SECONDS
from stoker.state.pipeline_format import SourcePosition, SourceSnapshot, Unsaved
from stoker.state.resumable import END
from stoker.state.serialize import Serialized

logger = logging.getLogger("stoker")

# By process and source, the stages that were stopped while a thread was inside, and have yet to rewind.
_rewinding: dict[tuple[int, int], SourceStage] = {}


def wait_for_rewind(source: Source) -> None:
    """Before a pass: an earlier pipeline on the same object may not have let go of it."""
    if stage := _rewinding.get((os.getpid(), id(source.value))):
        stage.close(None)


class SourceStage:
    """An iterator of the source's items with their positions.

    Closing it releases the source: its iterator is closed, what was read ahead is put back, and a one-shot
    iterator is closed. Whoever is inside the source at that moment does all this on the way out.
    """

    def __init__(self, source: Source, start: SourcePosition, context: StageContext) -> None:
        self._source, self._context, self._counters = source, context, context.counters
        self._reader = SourceReader(source, context.current.strict, context)
        self._schedule = SnapshotSchedule()
        self._start, self._snapshot = start, start.snapshot
        self._opening, self._previous = start.opening, start.previous
        self._recorder: OpeningRecorder | None = None  # until the first item of a pass
        self._first: SourcePosition | None = None
        self._is_in_memory = type(source.value) in (list, tuple, range)
        self._reads = start.count  # items asked of the source
        self._has_state = self._may_keep_place = self._must_not_be_empty = False
        self._lock = threading.RLock()  # a handler or the garbage collector may close us on our own thread
        self._is_entered = self._is_stopped = self._is_closing = self._holds_source = False
        self.has_failed = False
        # What `close` is to do:
        self.used: SourcePosition | None = None  # rewind the source to here
        self.reads_ahead = True  # if not, whatever was read counts as used
        self.closes_source = False
        self.keeps_source = False  # not even a one-shot iterator, which the next pass goes on with

    def open(self, *, is_resumed: bool) -> SourcePosition:
        """Returns where the pass starts, which some sources can say only now. If stopped, close it again."""
        with self._lock:
            try:
                self._is_entered = True
                if not self._is_stopped:
                    self._open(is_resumed)
            finally:
                self._is_entered = False
        return self._start

    def _open(self, is_resumed: bool) -> None:
        source, reader, start = self._source, self._reader, self._start
        snapshot = start.snapshot if is_resumed and not start.previous_pass else SourceSnapshot()
        is_spent = source.is_touched if source.is_one_shot else source.has_ended and snapshot.state is None
        if source.unread is not None:
            source.unread = None if start.count else source.unread  # a skip may be of any length
        elif is_spent and source.may_be_own_iterator and iter(source.value) is source.value:
            # One that has ended may be started again by an `__iter__` of its own.
            method = type(source.value).__iter__
            if not source.has_ended or not inspect.isfunction(method) or method is Iterator.__iter__:
                raise _second_pass_error(source.value)
            self._must_not_be_empty = True
        if not start.count and not source.is_stokers:
            loaded = snapshot.state or (source.loaded and source.loaded.given)
            reader.maybe_exhausted = (loaded,) if isinstance(loaded, Serialized) else ()
        if is_resumed and not start.previous_pass and not snapshot.inner and not source.is_one_shot:
            # A count of passes is left out while it is as it first was, but `prefetch` may have moved it.
            source.state.restore({}, is_between_passes=not snapshot.count)
        reader.start_digest(start.digest)
        reader.first = start.first
        if start.opening:
            # Here on the consumer's thread, since the global generators are set for it.
            self._holds_source = True
            self._read_again(reopen(reader, start))
        elif source.has_opening and not start.count:
            self._recorder = OpeningRecorder(reader, start.snapshot)
            self._recorder.open(snapshot)
        else:
            reader.open_at(snapshot)
        self._holds_source, source.close_after_pass = True, self._close_with_source
        self._has_state, self._may_keep_place = reader.has_state, source.may_keep_place
        self.seek(start.count)
        source.has_ended, source.needs_closing, source.loaded, source.left = False, True, None, None
        if (
            not is_resumed
            and source.is_stateful
            and (source.is_loader or isinstance(start.snapshot.state, Unsaved))
        ):
            self._start = source.first_position()
            self._snapshot = self._start.snapshot

    @property
    def length(self) -> int | None:
        return self._reader.length if self._source.is_sequence else None

    def seek(self, items: int) -> bool:
        """Pass over some items. False if they have to be read."""
        can_seek = self._source.is_sequence and not self._source.is_stateful
        if can_seek:
            self._reader.count += items
        return can_seek

    def __iter__(self) -> SourceStage:
        return self

    def __next__(self) -> Item:
        if self._is_in_memory:
            return self._next_in_memory()
        try:
            with self._lock:
                started, number, self._is_entered = perf_counter(), -1, True
                try:
                    if self._is_stopped:
                        raise Stopped
                    value, position = self._read()
                    number = position.count - 1
                finally:
                    self._is_entered = False
                    self._counters.worked(number, perf_counter() - started)
        except Exception as error:
            self.has_failed = not isinstance(error, StopIteration)
            raise
        finally:
            # `close` sets the flag and then tries the lock; we do the reverse, so one of us does the closing.
            if self._is_closing:
                self.close(DROP_SECONDS)
            if self._is_stopped:
                raise Stopped
        self._counters.items += 1
        return value, number, self._context.noted(position)

    def _next_in_memory(self) -> Item:
        """A list cannot block or be closed, so it is read without the lock and is not timed."""
        reader, index = self._reader, self._reader.count
        if self._is_stopped:
            raise Stopped
        if index >= reader.length:
            raise StopIteration
        reader.count += 1
        self._counters.items += 1
        return reader.source[index], index, SourcePosition(index + 1, self._snapshot)

    def _read(self) -> tuple[Any, SourcePosition]:
        reader, schedule, earlier = self._reader, self._schedule, self._snapshot
        if reader.count < self._start.count:
            self._replay()
        if is_large := schedule.room > 0:
            schedule.before_step()
        self._reads += 1
        if recorder := self._recorder:
            self._recorder, (value, self._opening) = None, recorder.first()
            self._has_state, reader.first = reader.has_state, reader.digest
        else:
            value = reader.next()
        if value is END:
            if self._must_not_be_empty and not reader.count:
                raise _second_pass_error(reader.source)
            self._source.has_ended = not self._is_stopped
            raise StopIteration
        if not self._has_state:
            return value, SourcePosition(
                reader.count, earlier, reader.digest, None, None, self._opening, None, reader.first
            )
        if not (is_large and schedule.may_skip()):
            state = schedule.take(reader.source, reader.state)
            self._snapshot = SourceSnapshot(reader.count, state, self._source.state.after_item(earlier.inner))
            self._previous = earlier if self._opening and self._opening.is_lazy else None
            if self._source.is_loader:
                schedule.room = 0
            reader.digest, reader.is_digested = 0, schedule.room > 0
        position = SourcePosition(
            reader.count,
            self._snapshot,
            reader.digest,
            earlier if self._may_keep_place else None,
            None,
            self._opening,
            self._previous,
        )
        self._first = self._first or position
        return value, position

    def _replay(self) -> None:
        self._read_again(self._reader.replay(self._start.count, self._start.digest))
        if self._is_stopped:
            raise Stopped

    def _read_again(self, steps: Iterator[Any]) -> None:
        count = self._start.count
        if self._start.snapshot.state is None:
            logger.warning("The source has no state to restore, so its first %d items are read again.", count)
        for _ in steps:
            if self._is_stopped:
                return

    def start(self) -> None:
        pass

    def interrupt(self) -> None:
        source, used, self._is_stopped = self._source, self.used, True
        will_rewind = used is not None and source.is_stateful and (used.earlier or not used.count)
        if self._is_entered and will_rewind:
            _rewinding[os.getpid(), id(source.value)] = self
        if self._is_entered and source.is_stokers and self._reader.iterator is not None:
            # Free the thread that waits inside it.
            if close := getattr(self._reader.iterator, "close", None):
                close(0)
            elif will_rewind or self.closes_source:  # otherwise a loader keeps its workers
                source.value.close(0)

    def close(self, timeout: float | None) -> bool:
        self._is_stopped = self._is_closing = True
        if not self._lock.acquire(timeout=-1 if timeout is None else timeout):
            return False
        was_entered = self._is_entered
        try:
            self._is_entered = True
            return not was_entered and self._release(timeout)
        finally:
            self._is_entered = was_entered
            self._lock.release()

    def _close_with_source(self, timeout: float) -> None:
        self.closes_source = True
        self.interrupt()
        self.close(timeout)

    def _release(self, timeout: float | None) -> bool:
        source = self._source
        if self._holds_source:
            is_spent = self._reader.iterator is source.value and source.is_one_shot and source.is_touched
            self.closes_source |= is_spent and not self.keeps_source and not source.has_ended
            if _logged("Closing the iterator of", self._reader.close_iterator, timeout) is False:
                return False
            self._holds_source, source.close_after_pass = False, None
            _logged("Rewinding", self._put_back)
        if _rewinding.get(key := (os.getpid(), id(source.value))) is self:
            del _rewinding[key]
        if self.closes_source:
            self.closes_source = _logged("Closing", source.close, timeout) is False
            return not self.closes_source
        return True

    def _put_back(self) -> None:
        source, used = self._source, self.used
        is_exiting = not threading.main_thread().is_alive()
        if used is None or is_exiting or isinstance((used.earlier or used.snapshot).state, Unsaved):
            return
        if not used.count:
            source.undo_pass(used, self._first)
        elif self.reads_ahead and self._reads > used.count:
            source.rewind(used)
        elif self._reads == used.count:
            source.note_left(used)


def _logged(doing: str, function: Callable[..., Any], *args: Any) -> Any:
    """Nobody may be there to catch an error."""
    result, error = attempt(function, *args)
    if error is not None:
        logger.error("%s a pipeline's source raised.", doing, exc_info=error)
    return result


def _second_pass_error(source: object) -> StokerError:
    return StokerError(
        f"The source ({type(source).__name__}) is a one-shot iterator that has already been read, so there "
        "can be no second pass over it. Build a new pipeline, or use a source whose __iter__ starts afresh."
    )
