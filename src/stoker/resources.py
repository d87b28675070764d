"""The one owner of Stoker's processes, threads and finalizers.

Whatever runs is a part of some `Resources`: a loader's, an iterator's or a pipeline's. Its owner closes it
in `close()`, and holds a `Finalizer` that does so if the owner is dropped or the interpreter exits.
"""

from __future__ import annotations

import itertools
import math
import os
import queue
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Protocol, TypeVar

from stoker import current_gpu
from stoker._compat.cpython import owners_of_thread_locals
from stoker._compat.multiprocessing import at_process_exit
from stoker.call_context import this_thread

DROP_SECONDS = 2.0  # how long workers get to stop when nobody called close()


this_process = types.SimpleNamespace(pid=os.getpid())  # for every batch, where a system call would show
os.register_at_fork(after_in_child=lambda: setattr(this_process, "pid", os.getpid()))


class Deadline:
    """One time-out shared by several waits. None and infinity both mean no limit."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, got {timeout!r}")
        is_limited = timeout is not None and timeout < threading.TIMEOUT_MAX
        self._at = time.monotonic() + (timeout or 0) if is_limited else math.inf

    def left(self) -> float | None:
        return None if self._at == math.inf else max(0.0, self._at - time.monotonic())


class Closable(Protocol):
    """Something that runs: a scheduler with its workers, a thread, a monitor."""

    def close(self, timeout: float | None) -> bool:
        """Stop, and return True once nothing runs. It may be called again, from any thread."""


Part = TypeVar("Part", bound=Closable)


class Resources:
    """The running parts of one owner, closed newest first.

    A part that does not stop in time stays listed, so a later `close` waits for it again. With a `parent`,
    it is listed there too, and so outlives a short-lived owner such as an iterator.
    """

    def __init__(self, parent: Resources | None = None) -> None:
        self._parent = parent
        self._parts: dict[int, Closable] = {}

    def add(self, part: Part) -> Part:
        self._parts[id(part)] = part
        return part

    def release(self, part: Closable, timeout: float | None) -> bool:
        """Close one part."""
        has_stopped = part.close(timeout)
        if has_stopped:
            self._parts.pop(id(part), None)
        elif self._parent:
            self._parent.add(part)
        return has_stopped

    def close(self, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        stopped = [self.release(part, deadline.left()) for part in reversed(list(self._parts.values()))]
        return all(stopped)


class Finalizer:
    """Calls a function once: when this object is dropped, or else at exit, newest first.

    Only its owner holds it, so the function may refer to users' objects that refer back to the owner, and
    the garbage collector still frees them all. A forked child never calls it.
    """

    _pending: ClassVar[weakref.WeakValueDictionary[int, Finalizer]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()
    _hooked_pid = 0

    def __init__(self, function: Callable[[], object]) -> None:
        self._functions, self._pid = [function], os.getpid()
        self._pending[next(self._numbers)] = self
        if Finalizer._hooked_pid != self._pid:
            Finalizer._hooked_pid = self._pid
            at_process_exit(Finalizer._call_all)

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:  # `os` may be gone at shutdown
        if self._functions and getpid() == self._pid:
            self._functions.pop()()

    @classmethod
    def _call_all(cls) -> None:
        for _, finalizer in sorted(cls._pending.items(), reverse=True):
            finalizer.__del__()


# A forked child frees the thread-local values of all other threads, and some then wait for ever for native
# threads that the child lacks, as PyAV's scaler does. So for each of Stoker's threads, this holds its own
# and those of the threads that led to its start. Then either side may fork.
_thread_locals: dict[threading.Thread, list[object]] = {}


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """Start one of Stoker's threads, on the caller's GPU.

    It is a daemon, so that a read that never returns cannot block the exit.
    """
    call = current_gpu.carried(partial(target, *args))
    starters = _thread_locals.get(threading.current_thread()) or owners_of_thread_locals()

    def run() -> None:
        this_thread.background = True
        _thread_locals[threading.current_thread()] = [*starters, *owners_of_thread_locals()]
        try:
            call()
        finally:
            del _thread_locals[threading.current_thread()]

    thread = threading.Thread(target=run, name=f"stoker-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread, timeout: float | None) -> bool:
    """Wait for a thread. The garbage collector may call this on that very thread."""
    if thread is not threading.current_thread():
        thread.join(timeout)
    return not thread.is_alive()


class ThreadPool:
    """Threads that run calls in the order given. Each starts when it is first needed.

    Unlike `ThreadPoolExecutor`'s they are daemons, and a call costs no future. An idle one holds no user's
    object.
    """

    def __init__(self, name: str, size: int = 1) -> None:
        self._name, self._size = name, size
        self._lock = threading.RLock()
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._started = 0  # since the last `close`

    def run(self, call: Callable[[], object]) -> None:
        """After `close`, this starts new threads."""
        with self._lock:
            if self._started < self._size:
                self._threads.append(start_thread(self._name, _serve, self._calls))
                self._started += 1
            self._calls.put(call)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def stack(self) -> str:
        """The Python stack of the newest thread."""
        frame = sys._current_frames().get(self._threads[-1].ident or 0) if self._threads else None
        return "".join(traceback.format_stack(frame)) if frame else "The thread has ended."

    def close(self, timeout: float | None) -> bool:
        """The calls already given still run."""
        with self._lock:
            self._calls.put(None)
            self._calls, self._started, threads = queue.SimpleQueue(), 0, self._threads.copy()
        deadline = Deadline(timeout)
        stopped = [join(thread, deadline.left()) for thread in threads]
        return all(stopped)


def _serve(calls: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    while call := calls.get():
        call()
        del call
    calls.put(None)  # for the next thread
