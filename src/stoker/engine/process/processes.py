"""Waiting for a process and killing it, without ever signalling a pid that may have become another's."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import wait as wait_until_ready
from typing import Any

import psutil

from stoker._compat.multiprocessing import set_exit_code
from stoker.engine.process.inspection import find_process
from stoker.resources import Deadline

UNKNOWN_CODE = 255  # as multiprocessing says when it cannot know
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.02


class ChildProcess:
    """A child of this process. Subclasses are for those that were started in other ways."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exit_code: int | None = None  # negative for a signal

    def wait(self, timeout: float | None) -> bool:
        """True once it has ended."""
        deadline, pause = Deadline(timeout), _FIRST_PAUSE
        while self.exit_code is None:
            self.exit_code = self._poll()
            if self.exit_code is None:
                if deadline.left() == 0:
                    return False
                self._pause(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        return True

    def send_signal(self, number: int = signal.SIGKILL) -> None:
        if not self.wait(0):
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def find(self) -> psutil.Process | None:
        """None once it has ended."""
        return None if self.wait(0) else find_process(self.pid)

    def _poll(self) -> int | None:
        """The exit code, or None if the pid is still this process's. Not called again after a code."""
        try:
            has_ended, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # the program ignores SIGCHLD, or reaps every child itself
            return UNKNOWN_CODE
        return os.waitstatus_to_exitcode(status) if has_ended else None

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)


class MultiprocessingChild(ChildProcess):
    """A `multiprocessing.Process`. Its `join` would hang on one that has only closed its sentinel."""

    def __init__(self, process: Any, *, is_child: bool) -> None:
        super().__init__(process.pid)
        self._process, self._is_child = process, is_child

    def _poll(self) -> int | None:
        code: int | None = self._process.exitcode
        if code is None and self._is_child and (code := super()._poll()) is not None:
            set_exit_code(self._process, code)
        if code is not None:
            self.exit_code = code
            self._process.close()
        return code

    def _pause(self, seconds: float) -> None:
        # A grandchild may hold the sentinel open, so it only shortens the wait.
        if wait_until_ready([self._process.sentinel], _LONGEST_PAUSE):
            time.sleep(seconds)
