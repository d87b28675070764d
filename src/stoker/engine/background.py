"""Reading ahead on a thread, behind a bounded queue."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Generic, TypeVar

from stoker.call_context import this_thread

T = TypeVar("T")
_EXIT_SECONDS = 2.0
_running: weakref.WeakSet[ReadAhead[object]] = weakref.WeakSet()
_guarded_pid = 0


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """Start a daemon thread that is marked as Stoker's own."""

    def run() -> None:
        this_thread.background = True
        target(*args)

    thread = threading.Thread(target=run, name=f"stoker-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread, timeout: float | None) -> bool:
    """Wait for a thread. The garbage collector may call this on that very thread."""
    if thread is not threading.current_thread():
        thread.join(timeout)
    return not thread.is_alive()


def stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else "The thread has ended."


class Deadline:
    """One time-out shared by several waits."""

    def __init__(self, timeout: float | None) -> None:
        self._at = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - time.monotonic())


class KeptThread:
    """A thread that runs one function after another, so that it can outlive an epoch."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = start_thread(name, self._serve, self._calls)
        self._stop = Finalize(self, self._calls.put, (None,))

    @staticmethod
    def _serve(calls: queue.SimpleQueue[Callable[[], None] | None]) -> None:
        while call := calls.get():
            call()
            del call  # an idle thread must not keep the last pass alive

    def run(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def stack(self) -> str:
        return stack_of(self._thread)

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def close(self, timeout: float | None) -> bool:
        self._stop()
        return join(self._thread, timeout)


class ReadAhead(Generic[T]):
    """Calls `produce` on a thread, keeping at most `depth` results made or in the making.

    `produce` raises StopIteration at the end. Any other exception also ends the reading, and `get`
    raises it after the items before it. `finish` runs on the thread when the reading is over, for
    whatever reason. Neither may hold the owner of this object, which closes it when it is dropped.
    """

    def __init__(
        self,
        produce: Callable[[], T],
        depth: int,
        *,
        name: str = "prefetch",
        thread: KeptThread | None = None,
        finish: Callable[[], None] | None = None,
    ) -> None:
        self._depth = depth
        self._items: deque[T] = deque()
        self._changed = threading.Condition()  # re-entrant: the collector may close us inside it
        self._error: BaseException | None = None
        self._ended = self._closed = False
        self._done = threading.Event()
        self._pid = os.getpid()
        self._owns_thread = thread is None
        self._thread = thread or KeptThread(name)
        self.seconds_full = 0.0  # the reader waited for room
        self.seconds_empty = 0.0  # the consumer waited for an item
        _stop_at_exit(self)
        self._thread.run(lambda: self._read(produce, finish))
        if self._owns_thread:
            self._thread.close(0)

    def __len__(self) -> int:
        return len(self._items)

    def wait(self, timeout: float) -> bool:
        """True once `get` would not block."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: self._items or self._ended or self._closed, timeout))

    def get(self) -> T:
        with self._changed:
            if not self._items:
                started = time.monotonic()
                self._changed.wait_for(lambda: self._items or self._ended or self._closed)
                self.seconds_empty += time.monotonic() - started
            if self._items:
                self._changed.notify_all()
                return self._items.popleft()
            error, self._error = self._error, None
        try:
            raise error or StopIteration
        finally:
            del error  # its traceback holds this frame

    def close(self, timeout: float | None) -> bool:
        """Drop what was read. False if the thread is still inside `produce` after the time-out."""
        if os.getpid() != self._pid:
            return True
        with self._changed:
            self._closed, self._error = True, None
            self._items.clear()
            self._changed.notify_all()
        if self._owns_thread:
            return self._thread.close(timeout)
        return self._done.wait(0 if self._thread.is_current else timeout)

    def _read(self, produce: Callable[[], T], finish: Callable[[], None] | None) -> None:
        try:
            try:
                while self._wait_for_room():
                    self._put(produce())
            finally:
                if finish:
                    finish()
        except StopIteration:
            pass
        except BaseException as error:
            self._error = None if self._closed else error
        with self._changed:
            self._ended = True
            self._changed.notify_all()
        self._done.set()

    def _wait_for_room(self) -> bool:
        with self._changed:
            if len(self._items) >= self._depth:
                started = time.monotonic()
                self._changed.wait_for(lambda: len(self._items) < self._depth or self._closed)
                self.seconds_full += time.monotonic() - started
            return not self._closed

    def _put(self, item: T) -> None:
        with self._changed:
            if not self._closed:
                self._items.append(item)
                self._changed.notify_all()


def _stop_at_exit(reader: ReadAhead[T]) -> None:
    """A daemon thread that is inside torch while the interpreter exits can abort the process."""
    global _guarded_pid
    if _guarded_pid != os.getpid():
        _guarded_pid = os.getpid()
        Finalize(None, _stop_all, exitpriority=15)
    _running.add(reader)  # type: ignore[arg-type]


def _stop_all() -> None:
    readers, deadline = list(_running), Deadline(_EXIT_SECONDS)
    for reader in readers:
        reader.close(0)
    for reader in readers:
        reader.close(deadline.left())
