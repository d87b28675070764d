"""A child process that samples its parent, for workers that the trainer cannot see. It runs this file."""

from __future__ import annotations

import json
import logging
import os
import select
import subprocess
import sys

from stoker.diagnostics.monitor import Monitor, Recording

logger = logging.getLogger("stoker")

_POLL_SECONDS = 0.5


class OutsideWatcher:
    """A child process that logs this one, a remote worker, until `close()` or this one's death.

    `loader_id` is that of the trainer's Recording.
    """

    def __init__(self, monitor: Monitor, rank: int, worker: int, loader_id: int) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        job = json.dumps([str(monitor.folder), monitor.interval, rank, worker, loader_id, os.getpid()])
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-m", __name__, job],
                stdin=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # so that it outlives a signal to the worker's group
            )
        except OSError as error:
            logger.warning("The monitor cannot start for worker %d (%s). Training goes on.", worker, error)

    def close(self, timeout: float | None = 5.0) -> bool:
        """Have the child take a last sample and exit. False if it had to be killed."""
        child, self._child = self._child, None
        if child is not None:
            try:
                child.communicate(b"stop", timeout)
            except subprocess.TimeoutExpired:
                child.kill()
                return False
        return True


def _main() -> None:
    folder, interval, rank, worker, loader_id, pid = json.loads(sys.argv[1])
    # Each row is written at once, because Ray may kill a worker's children together with the worker.
    recording = Recording(Monitor(folder, interval, flush_interval=interval), rank, None, loader_id=loader_id)
    recording.watch(worker, pid)
    # The pipe alone would not show the worker's death while a fork of it lives.
    while os.getppid() == pid and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    recording.close()


if __name__ == "__main__":
    _main()
