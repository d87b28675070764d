"""The handle on a child process that samples its parent, for workers that the trainer cannot see."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import subprocess
import sys
import weakref
from pathlib import Path

logger = logging.getLogger("stoker")

_watchers: weakref.WeakSet[OutsideWatcher] = weakref.WeakSet()


class OutsideWatcher:
    """The child lives until its standard input ends, which the death of this process also brings about."""

    def __init__(self, folder: Path, interval: float, rank: int, worker: int, loader_id: int) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        job = json.dumps([str(folder), interval, rank, worker, loader_id, os.getpid()])
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "stoker.observe.outside_main", job],
                stdin=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # so that it outlives a signal to the worker's group
            )
        except OSError as error:
            logger.warning("The monitor cannot start for worker %d (%s). Training goes on.", worker, error)
        _watchers.add(self)

    def close(self, timeout: float | None = 5.0) -> bool:
        """Have the child take a last sample and exit. False if it had to be killed."""
        child = self._let_go()
        if child is None:
            return True
        try:
            child.wait(timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
            return False
        return True

    def _let_go(self) -> subprocess.Popen[bytes] | None:
        child, self._child = self._child, None
        if child is not None and child.stdin is not None:
            child.stdin.close()
        return child


def _let_go_after_fork() -> None:
    """A fork's copy of the pipe would hide the worker's death from the watcher."""
    for watcher in list(_watchers):
        if child := watcher._let_go():
            child.returncode = 0  # not this process's child to wait for


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_after_fork)
