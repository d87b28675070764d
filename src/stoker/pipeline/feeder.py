"""The plan of a parallel `map`: a thread reads upstream, so that a slow read holds back no ready result."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from stoker.engine.background import Deadline, join, start_thread
from stoker.engine.protocol import Done, Task
from stoker.engine.scheduler import Scheduler
from stoker.fetch.job import Progress
from stoker.pipeline.stage import Site, Stage, Stopped
from stoker.transport.size import estimate_bytes

_ITEMS_A_WORKER = 128
_MOST_BYTES = 16 << 20  # but an item for each worker is always allowed
_SLOW_READ_SECONDS = 2e-4  # quicker reads are left to pile up, so that they travel together


class Feeder:
    """A task's position is `(its turn in the reading, its number, the position after it)`."""

    def __init__(
        self,
        upstream: Stage,
        scheduler: Scheduler,
        site: Site,
        first_turn: int,
        admit: Callable[[Task], bool] | None,
    ) -> None:
        self._scheduler, self._counters, self._workers = scheduler, site.counters, site.counters.workers
        self._queue: deque[tuple[Task, int]] = deque()
        self._bytes_in = self._bytes_out = 0  # each has one writer
        self._changed = threading.Condition()  # re-entrant: the garbage collector may close us inside it
        self._driving = threading.Lock()  # held by whoever is inside the scheduler
        self._is_full = self._has_ended = self._is_stopped = False
        self._error: BaseException | None = None
        scheduler.begin(self)
        self._thread = start_thread("map-reader", self._read, upstream, first_turn, admit)

    def next(self) -> Done:
        """The next result. After the last, raises whatever ended the reading."""
        started = perf_counter()
        with self._driving:
            done = self._scheduler.next()
        self._counters.get_seconds += perf_counter() - started
        if self._is_stopped:
            raise Stopped
        if done is None:
            raise self._error or StopIteration
        self._counters.worked(done.task.position[1], done.seconds)
        return done

    def interrupt(self) -> None:
        with self._changed:
            self._is_stopped, self._error = True, None
            self._queue = deque()
            self._changed.notify()
        self._scheduler.abandon()

    def join(self, deadline: Deadline) -> bool:
        return self._scheduler.close(deadline.left()) & join(self._thread, deadline.left())

    def _read(self, upstream: Stage, turn: int, admit: Callable[[Task], bool] | None) -> None:
        try:
            while self._wait_for_room():
                self._read_one(upstream, turn, admit)
                turn += 1
        except StopIteration:
            pass
        except BaseException as error:
            self._error = None if self._is_stopped else error
        self._has_ended = True
        self._scheduler.wake()

    def _read_one(self, upstream: Stage, turn: int, admit: Callable[[Task], bool] | None) -> None:
        started = perf_counter()
        value, number, position = upstream.next()
        was_slow = perf_counter() - started > _SLOW_READ_SECONDS
        task, queue = Task((value, number), None, (turn, number, position)), self._queue
        if self._is_stopped or (admit and not admit(task)):
            return
        size = estimate_bytes(value)
        self._bytes_in += size
        queue.append((task, size))
        if was_slow and self._driving.acquire(blocking=False):
            try:
                self._scheduler.feed()
            finally:
                self._driving.release()
        elif len(queue) == 1:
            self._scheduler.wake()

    def _has_room(self, share: float) -> bool:
        count = len(self._queue)
        is_light = self._bytes_in - self._bytes_out < share * _MOST_BYTES
        return count < self._workers or (is_light and count < share * _ITEMS_A_WORKER * self._workers)

    def _wait_for_room(self) -> bool:
        if not self._has_room(1):
            started = perf_counter()
            with self._changed:
                self._is_full = True
                self._changed.wait_for(lambda: self._is_stopped or self._has_room(0.5))
                self._is_full = False
            self._counters.put_seconds += perf_counter() - started
        return not self._is_stopped

    @property
    def exhausted(self) -> bool:
        return self._has_ended and not self._queue

    def take(self) -> Task | None:
        queue = self._queue
        if not queue:
            return None
        task, size = queue.popleft()
        self._bytes_out += size
        if self._is_full and self._has_room(0.5):
            with self._changed:
                self._changed.notify()
        return task

    def setup(self, worker: int) -> Any:
        return None

    def arrived(self, task: Task, worker: int, note: Any) -> None:
        task.payload = None  # the window bounds only the results' bytes

    def describe(self, task: Task, progress: Progress | None) -> str:
        return f"item {task.position[1]} of a map"

    def give_up(self, task: Task, error: Exception) -> bool:
        return False
