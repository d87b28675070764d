"""Reading ahead on a thread, behind a bounded queue."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

from stoker import current_gpu
from stoker.interrupts import Bell
from stoker.resources import Deadline, ThreadPool

T = TypeVar("T")


class ReadAhead(Generic[T]):
    """Calls `produce` on a thread, and keeps at most `depth` of its results ready or under way.

    `produce` raises StopIteration at the end. Any other exception also ends the reading, and `get` raises it
    after the items before it. `produce` must not refer to the owner of this object, or the running thread
    would keep that from being dropped. Without `thread`, it starts one of its own. The thread enters
    `within` once, around all its calls.
    """

    def __init__(
        self,
        produce: Callable[[], T],
        depth: int,
        *,
        name: str = "prefetch",
        thread: ThreadPool | None = None,
        within: AbstractContextManager[object] | None = None,
    ) -> None:
        self._depth = depth
        self._items: deque[T] = deque()
        self._has_item, self._has_room = Bell(), Bell()
        self._error: BaseException | None = None
        self._ended = self._closed = False
        self._running = threading.Lock()  # held until the thread has left `produce` for good
        self._owns_thread = thread is None
        self.thread = thread or ThreadPool(name)
        self.is_waiting = False
        self.seconds_full = 0.0  # the thread waited for room
        self.seconds_empty = 0.0  # the consumer waited for an item
        self._running.acquire()
        self.thread.run(current_gpu.carried(lambda: self._read(produce, within or nullcontext())))
        if self._owns_thread:
            self.thread.close(0)

    def wait(self, timeout: float | None, unless: Callable[[], bool] = bool) -> bool:
        """True once `get` would not block. Whoever makes `unless` true ends the wait with `wake`."""
        deadline, started = Deadline(timeout), time.monotonic()
        self.is_waiting = True
        while not (is_ready := bool(self._items or self._ended or self._closed)):
            if deadline.left() == 0 or unless():
                break
            self._has_item.wait(deadline.left())
        self.seconds_empty += time.monotonic() - started
        self.is_waiting = False
        return is_ready

    def wake(self) -> None:
        self._has_item.ring()

    def get(self) -> T:
        if not self._items:
            self.wait(None)
        try:
            item = self._items.popleft()
        except IndexError:
            pass
        else:
            self._has_room.ring()
            return item
        error, self._error = self._error, None
        try:
            raise StopIteration if error is None or self._closed else error
        finally:
            del error  # its traceback holds this frame

    def close(self, timeout: float | None) -> bool:
        """Drop what was read. False if the thread is still inside `produce` after the time-out."""
        self._closed, self._error = True, None
        self._items.clear()
        self._has_item.ring()
        self._has_room.ring()
        if self._owns_thread:
            return self.thread.close(timeout)
        seconds = 0 if self.thread.is_current else -1 if timeout is None else timeout
        if self._running.locked() and self._running.acquire(timeout=seconds):
            self._running.release()
        return self._ended

    def _read(self, produce: Callable[[], T], within: AbstractContextManager[object]) -> None:
        items = self._items
        try:
            with within:
                while not self._closed:
                    if len(items) < self._depth:
                        items.append(produce())
                        self._has_item.ring()
                    else:
                        started = time.monotonic()
                        self._has_room.wait()
                        self.seconds_full += time.monotonic() - started
        except StopIteration:
            pass
        except BaseException as error:
            self._error = error
        if self._closed:
            self._error = None
            items.clear()
        self._ended = True
        self._has_item.ring()
        self._running.release()
