"""Sockets whose end means that the process at the other side is gone.

That holds only while no third process has a copy, so a forked child closes every private one. A parent
watch is such a socket, to which the trainer never writes: any event on it kills the child.
"""

from __future__ import annotations

import fcntl
import io
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeVar

from stoker.resources import start_thread

_F_SETSIG = 10
_File = TypeVar("_File", socket.socket, io.FileIO)
_private: weakref.WeakSet[socket.socket | io.FileIO] = weakref.WeakSet()
_passing_on = threading.local()


class WorkerEnds(NamedTuple):
    """A worker's ends of its sockets, which it gets as it is started.

    They cannot follow on the connection: the trainer would close them before the worker has read that, and
    on macOS they may then arrive closed.
    """

    connection: socket.socket
    parent_watch: socket.socket
    refresh: socket.socket  # see `Inspector`


def keep_private(file: _File) -> _File:
    os.set_inheritable(file.fileno(), False)
    _private.add(file)
    return file


def private_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    """Each end is closed with its stack."""
    near, far = socket.socketpair()
    return ours.enter_context(keep_private(near)), theirs.enter_context(keep_private(far))


@contextmanager
def passing_on(*kept: socket.socket) -> Iterator[None]:
    """Let a child that this thread forks keep these sockets."""
    try:
        _passing_on.kept = kept
        yield
    finally:
        _passing_on.kept = ()


def _close_in_child() -> None:
    kept, _passing_on.kept = getattr(_passing_on, "kept", ()), ()
    for file in list(_private):
        if file not in kept:
            file.close()


os.register_at_fork(after_in_child=_close_in_child)


def arm_parent_watch(childs_end: socket.socket, pid: int) -> None:
    """Have Linux itself do the killing, be the child stopped, still importing, or holding the GIL."""
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            fcntl.fcntl(childs_end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(childs_end, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(childs_end, fcntl.F_SETFL, fcntl.fcntl(childs_end, fcntl.F_GETFL) | os.O_ASYNC)


def watch_parent(childs_end: socket.socket) -> None:
    """In the child, which keeps the socket open for as long as it lives."""

    def die_at_its_end(flags: int) -> None:
        with suppress(BlockingIOError):
            childs_end.recv(1, flags)
            os.kill(os.getpid(), signal.SIGKILL)

    childs_end.setblocking(True)
    if sys.platform == "linux":
        arm_parent_watch(childs_end, os.getpid())
        die_at_its_end(socket.MSG_DONTWAIT)  # the trainer may have let go before that
    else:
        with suppress(RuntimeError):  # without a thread, the worker ends after its present task
            start_thread("parent-watch", die_at_its_end, 0)
