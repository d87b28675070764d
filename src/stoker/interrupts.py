"""Ctrl-C and signal handlers: all that Stoker does about them.

A handler runs on the main thread, at the start of any Python function, after any call and at the end of any
loop. It may raise, call `state_dict()` or call `close()`. Four rules keep that from losing a batch:

1. `__next__` records a batch as received by plain assignments, and calls nothing after them.
2. Whatever blocks sets `is_waiting` around the blocking call. After an exception from there the pass can
   go on. After one from anywhere else it cannot, but its saved state is still right.
3. The main thread takes only locks that are written in C, and only by `with`, which cannot leak them.
   It waits on a `Bell`, since `threading.Event` and `Condition` take their lock in Python.
4. Code that catches a user's exception first asks `is_interrupt`.

Workers outlive SIGINT and SIGTERM, so that the trainer can finish its step and save.
"""

from __future__ import annotations

import functools
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # what a terminal or a scheduler sends to a whole job


class Bell:
    """Wakes the one thread that waits on it. A ring is kept until then, so check the condition in a loop."""

    def __init__(self) -> None:
        # Not a SimpleQueue: before Python 3.13, its `get` may wait for ever once a short time-out has passed.
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        """Safe from any thread, from a signal handler and from the garbage collector."""
        if self._silence.locked():
            try:  # noqa: SIM105 - `suppress` is three calls
                self._silence.release()
            except RuntimeError:  # another thread has just rung
                pass

    def wait(self, timeout: float | None = None) -> bool:
        """True if it rang."""
        return self._silence.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception on the trainer's thread is Ctrl-C or a signal handler's, and not a batch's own.

    A dataset that limits its own time with a signal restores the earlier handler, so that error is its own.
    """
    if not isinstance(error, Exception):
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    cause: BaseException | None = error
    for _ in range(8):  # a dataset may wrap whatever it catches
        if cause is None:
            break
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(cause.__traceback__)):
            return True
        cause = cause.__cause__
    return False


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") or not callable(handler) else handler.__call__
    return getattr(function, "__code__", None)


@contextmanager
def group_signals_held() -> Iterator[None]:
    """Around the start of a child, which inherits the block until it calls `outlive_group_signals`.

    Another thread may still take the signal, so Ctrl-C's handler is put off too. Raised inside a fork, its
    exception would be swallowed by a fork hook, or would lose the child's pid.
    """
    mask, handler = signal.pthread_sigmask(signal.SIG_BLOCK, ()), signal.getsignal(signal.SIGINT)
    can_put_off = callable(handler) and threading.current_thread() is threading.main_thread()
    caught: list[int] = []
    try:
        if can_put_off:
            signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
        signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)
        yield
    finally:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        finally:
            if can_put_off:
                signal.signal(signal.SIGINT, handler)
            if caught and callable(handler):
                handler(signal.SIGINT, inspect.currentframe())


@contextmanager
def sigterm_handler_kept() -> Iterator[None]:
    """Around the start of Ray, which puts its crash reporter there."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def keep_exit_codes() -> None:
    """In the fork server, which must reap its own children whatever the trainer does with SIGCHLD."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def outlive_group_signals() -> None:
    """In a worker. A handler, unlike SIG_IGN, does not pass on to the programs that a dataset runs."""
    signal.set_wakeup_fd(-1)
    for number in GROUP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
