"""The first stage of a pass, which reads the source.

Its position is `(None, items read, check, the source's state, its iterator's state)`. The check is a
sequence's length, a replayed stream's digest, or whether a stateful source's pass before this one ended.
"""

from __future__ import annotations

import logging
import threading
from time import perf_counter
from typing import Any

from stoker.engine.background import Deadline
from stoker.errors import mismatch
from stoker.fetch import hugging_face
from stoker.order.stored import Frozen, is_stateful, thaw
from stoker.pipeline import digest
from stoker.pipeline.source import Source, is_front_door, second_pass_error, snapshot
from stoker.pipeline.stage import Item, Position, Stage, StageCounters, Stopped
from stoker.pipeline.state import complain

logger = logging.getLogger("stoker")


def fresh_position(source: Source) -> Position:
    check = len(source.value) if source.is_sequence else int(source.is_stateful and source.has_ended)
    return (None, 0, check, source.snapshot_at_start(), None)


class Reader(Stage):
    """The source is never closed while another thread is inside it: that thread closes it on its way out."""

    start: Position

    def __init__(self, source: Source, counters: StageCounters) -> None:
        self._source, self._counters = source, counters
        self._lock = threading.RLock()  # the garbage collector may interrupt us on our own thread
        self._is_reading = self._is_stopped = False
        self._released = threading.Event()
        self._closes_source = False
        self.keeps_source = False  # set before `interrupt`, if another pass is about to go on with it

    def next(self) -> Item:
        with self._lock:
            if self._is_stopped:
                raise Stopped
            self._is_reading = self._source.is_touched = True
        started, number = perf_counter(), -1
        try:
            item = self._read()
            number = item[1]
        except StopIteration:
            self._source.has_ended = not self._is_stopped
            raise
        finally:
            self._counters.worked(number, perf_counter() - started)
            with self._lock:
                self._is_reading, is_late = False, self._is_stopped
            if is_late:
                self._release()
                raise Stopped
        self._counters.items += 1
        return item

    def close_source_too(self) -> bool:
        """Ask for the source to be closed with the pass. False if this reader has already let go of it."""
        with self._lock:
            if self._is_stopped and not self._is_reading:
                return False
            self._closes_source = True
        return True

    def interrupt(self) -> None:
        with self._lock:
            was_stopped, self._is_stopped, is_reading = self._is_stopped, True, self._is_reading
        if is_reading:
            self._unblock()
        elif not was_stopped:
            self._release()

    def join(self, deadline: Deadline) -> bool:
        return self._released.wait(deadline.left())

    def _release(self) -> None:
        try:
            self._close_iterator()
            if self._closes_source and not is_front_door(self._source.value):
                self._source.close(Deadline(0))
        except Exception:
            logger.exception("Closing a pipeline's source raised.")
        finally:
            self._source.close_when_idle = bool
            self._released.set()

    def _read(self) -> Item:
        raise NotImplementedError

    def _close_iterator(self) -> None:
        pass

    def _unblock(self) -> None:
        pass


class SequenceReader(Reader):
    def __init__(self, source: Source, saved: Position | None, strict: bool, counters: StageCounters) -> None:
        super().__init__(source, counters)
        self.length = len(source.value)
        if saved and saved[1] and saved[2] != self.length:
            complain(mismatch("the source's length", saved[2], self.length), strict)
        if saved:
            source.load(saved[3], strict)
        self.start = (None, saved[1], self.length, *saved[3:]) if saved else fresh_position(source)
        self._count: int = self.start[1]

    def skip(self, count: int) -> None:
        if self._source.is_stateful:
            super().skip(count)
        else:
            self._count += count

    def _read(self) -> Item:
        source, number = self._source, self._count
        if number >= self.length:
            raise StopIteration
        try:
            value = source.value[number]
        except StopIteration as error:
            raise RuntimeError(f"The source raised StopIteration at index {number}.") from error
        self._count = number + 1
        state = snapshot(source.value) if source.is_stateful else None
        return value, number, (None, number + 1, self.length, state, None)


class StreamReader(Reader):
    """Restores a source or an iterator that has a state, and replays any other."""

    def __init__(self, source: Source, saved: Position | None, strict: bool, counters: StageCounters) -> None:
        super().__init__(source, counters)
        self._strict, self._saved = strict, saved
        self._count = self._digest = 0
        self._must_not_be_empty = False
        self._iterator: Any = self._open(saved)
        self._saves_iterator = self._iterator is not source.value and is_stateful(self._iterator)
        self._is_replayed = not (source.is_stateful or self._saves_iterator)
        if saved and self._saves_iterator and isinstance(saved[4], Frozen):
            self._iterator.load_state_dict(thaw(saved[4]))
        if saved and not self._is_replayed:
            self._count = saved[1]
        self.start = saved or fresh_position(source)

    def _open(self, saved: Position | None) -> Any:
        source, state = self._source, saved[3] if saved else None
        if source.may_be_own_iterator and (iterator := iter(source.value)) is source.value:
            if source.is_touched and state is None:
                if not (source.has_ended and source.may_rewind()):
                    raise second_pass_error(source.value)
                self._must_not_be_empty = True
            source.load(state, self._strict)
            return iterator
        source.load(state, self._strict)
        return iter(source.value)

    def _read(self) -> Item:
        source = self._source
        value = self._first() if self._saved or self._must_not_be_empty else next(self._iterator)
        number = self._count
        self._count = number + 1
        if self._is_replayed:
            self._digest = digest.extend(self._digest, value)
            return value, number, (None, number + 1, self._digest, None, None)
        state = snapshot(source.value) if source.is_stateful else None
        iterator_state = snapshot(self._iterator) if self._saves_iterator else None
        return value, number, (None, number + 1, 0, state, iterator_state)

    def _first(self) -> Any:
        saved, must_not_be_empty, source = self._saved, self._must_not_be_empty, self._source
        self._saved, self._must_not_be_empty = None, False
        if saved and saved[1] and self._is_replayed:
            self._replay(saved[1], saved[2])
        try:
            return next(self._iterator)
        except StopIteration:
            if must_not_be_empty:
                raise second_pass_error(source.value) from None
            if not (saved and source.is_stateful and saved[1:3] == (0, 1)):
                raise
        finally:
            if saved and saved[3] is not None:
                hugging_face.forget_loaded_state(source.value)
        # The state was that of a finished pass, and the source resumed its empty rest. Ours is the next.
        self._iterator = iter(source.value)
        return next(self._iterator)

    def _replay(self, count: int, saved_digest: int) -> None:
        logger.warning("The source has no state to restore, so its first %d items are read again.", count)
        for number in range(count):
            if self._is_stopped:
                raise Stopped
            try:
                self._digest = digest.extend(self._digest, next(self._iterator))
            except StopIteration:
                complain(mismatch("the number of items in the replayed source", count, number), self._strict)
                raise
        self._count = count
        if self._digest != saved_digest:
            complain(replay_mismatch(saved_digest, self._digest), self._strict)

    def _close_iterator(self) -> None:
        source, iterator, self._iterator = self._source, self._iterator, None
        is_spared = self.keeps_source or self._closes_source or source.has_ended
        if iterator is not source.value:
            if callable(getattr(iterator, "close", None)):
                iterator.close()
        elif source.is_one_shot and source.is_touched and not is_spared:
            source.close(Deadline(0))

    def _unblock(self) -> None:
        value = self._source.value
        if is_front_door(value) and hasattr(self._iterator, "interrupt"):
            self._iterator.interrupt()


def replay_mismatch(saved: int, present: int) -> Exception:
    advice = "A source without state_dict and load_state_dict must give the same items again."
    return mismatch("the digest of the replayed items", saved, present, advice)


def open_reader(source: Source, saved: Position | None, strict: bool, counters: StageCounters) -> Reader:
    reader = (SequenceReader if source.is_sequence else StreamReader)(source, saved, strict, counters)
    source.has_ended, source.needs_closing = False, True
    source.close_when_idle = reader.close_source_too
    return reader
