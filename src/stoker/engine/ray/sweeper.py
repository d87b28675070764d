"""A script that removes a local Ray's folders if its parent is killed: sweeper.py PARENT_PID FOLDER...

It imports only the standard library.
"""

import os
import shutil
import signal
import sys
import time

_PAUSE = 0.2
_SWEEPS = 15  # Ray's processes take a moment to end, and may write meanwhile


def main(parent: int, folders: list[str]) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # a scheduler sends them to the whole job
        signal.signal(number, signal.SIG_IGN)
    # Not the end of a pipe, which the trainer's forked children would hold open.
    while os.getppid() == parent:
        time.sleep(_PAUSE)
    for _ in range(_SWEEPS):
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        time.sleep(_PAUSE)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
