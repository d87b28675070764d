"""Sockets that a forked child does not keep.

A death is noticed when a socket reaches its end, which never happens while some unrelated child
holds a copy of the other side.
"""

from __future__ import annotations

import os
import socket
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_passing_on = threading.local()


def keep_private(connection: socket.socket) -> socket.socket:
    connection.set_inheritable(False)
    _private.add(connection)
    return connection


def private_pair() -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair()
    return keep_private(first), keep_private(second)


@contextmanager
def passing_on(connection: socket.socket) -> Iterator[None]:
    """Let a child that this thread forks keep one socket."""
    _passing_on.connection = connection
    try:
        yield
    finally:
        _passing_on.connection = None


def _close_in_child() -> None:
    kept, _passing_on.connection = getattr(_passing_on, "connection", None), None
    for connection in list(_private):
        if connection is not kept:
            connection.close()


os.register_at_fork(after_in_child=_close_in_child)
