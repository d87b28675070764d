"""A descriptor that closes with its last user, and the lock that writers take."""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = 2.0  # seconds

# A file lock belongs to the whole process, so its threads take turns by this one.
process_lock = SimpleNamespace(held=threading.RLock())
os.register_at_fork(after_in_child=lambda: setattr(process_lock, "held", threading.RLock()))


class File:
    """An open descriptor. It has no `close`, so its number is never reused under a thread that reads."""

    fd = -1  # if Ctrl-C came before `__init__`

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at shutdown
        if self.fd >= 0:
            close(self.fd)


class WriterLock:
    """A lock on a file's first byte. A killed holder loses it, and a forked child does not inherit it.

    One that was stopped keeps it. Then the others wait once, and raise TimeoutError until it is free again.
    """

    def __init__(self) -> None:
        self._patience = _PATIENCE

    def call(self, file: File, function: Callable[..., T], *args: Any) -> T:
        """Not a context manager, which Ctrl-C could leave holding the lock: see `stoker.interrupts`."""
        with process_lock.held:
            try:
                self._acquire(file.fd)
                return function(*args)
            finally:
                fcntl.lockf(file.fd, fcntl.LOCK_UN, 1)

    def _acquire(self, fd: int) -> None:
        started = time.monotonic()
        while True:
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
            else:
                self._patience = _PATIENCE
                return
            if (waited := time.monotonic() - started) >= self._patience:
                self._patience = 0.0
                raise TimeoutError("Another process has stopped while it was writing to the cache.")
            time.sleep(min(waited / 4, 0.002))
