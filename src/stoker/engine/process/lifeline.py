"""A socket whose other end the trainer holds and never writes to: any event means that it is gone."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import sys
from contextlib import suppress

from stoker.engine.background import start_thread

_F_SETSIG = 10


def tie(lifeline: socket.socket, pid: int) -> None:
    """Have Linux itself kill a process then, be it stopped, still importing, or holding the GIL."""
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
            fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def die_with_trainer(lifeline: socket.socket) -> None:
    """The caller keeps the socket open for as long as this process lives."""

    def watch(flags: int) -> None:
        with suppress(BlockingIOError):
            lifeline.recv(1, flags)
            os.kill(os.getpid(), signal.SIGKILL)

    lifeline.setblocking(True)
    if sys.platform == "linux":
        tie(lifeline, os.getpid())
        watch(socket.MSG_DONTWAIT)  # it may have died before that
    else:
        start_thread("lifeline", watch, 0)
