"""The interface of a scheduler, with workers or without."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod

from stoker.engine.protocol import Plan, Result


class BaseScheduler(ABC):
    """What `Scheduler` and `InlineScheduler` share: their interface, and being closed at any moment.

    One thread at a time calls `start_pass`, `next` and `feed`. Any may call `wake`, `abandon` and `close`,
    and so may a signal handler or the garbage collector inside those first three. Whoever is inside then
    does the closing on the way out.
    """

    def __init__(self) -> None:
        self.closed = False
        self.was_waiting = False  # where the exception that `next` raised came from: see `stoker.interrupts`
        self._plan: Plan | None = None
        self._lock = threading.RLock()
        self._is_entered = False
        self._pid = os.getpid()

    @abstractmethod
    def start_pass(self, plan: Plan) -> None:
        """Start on a plan, and forget what is left of the last."""

    @abstractmethod
    def next(self) -> Result | None:
        """The next result, or None at the end of the pass, and after `abandon` or `close`."""

    def feed(self) -> None:  # noqa: B027
        """Hand out the tasks that the plan has got since the last call."""

    def wake(self) -> None:  # noqa: B027
        """From another thread: the plan has more tasks, or has ended."""

    def abandon(self) -> None:
        """End the pass and keep the workers."""
        self._plan = None
        self.wake()

    def close(self, timeout: float | None) -> bool:
        self.closed = True
        if os.getpid() != self._pid:  # a forked child's copy: the workers are not its own
            return True
        self.abandon()
        if not self._lock.acquire(timeout=-1 if timeout is None else timeout):
            return False
        try:
            return not self._is_entered and self._shut_down(timeout)
        finally:
            self._lock.release()

    @abstractmethod
    def _shut_down(self, timeout: float | None) -> bool: ...
