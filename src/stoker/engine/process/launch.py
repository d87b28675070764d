"""Starting worker processes, and learning how they ended.

Under fork, a replacement comes from a spare: a copy of the trainer made with the first workers,
which only waits. It has the dataset as they had it, and no thread of the trainer's can be holding
a lock in it, however late the replacement is needed.
"""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait as wait_until_ready
from multiprocessing.process import ORIGINAL_DIR  # type: ignore[attr-defined,unused-ignore]
from typing import Any, Protocol

import psutil

from stoker.engine.background import Deadline
from stoker.engine.process import child, lifeline
from stoker.engine.process.sockets import passing_on, private_pair
from stoker.engine.process.thread_limits import loaded_pools
from stoker.fetch.job import Job
from stoker.transport import parcel

logger = logging.getLogger("stoker")
_REQUEST = struct.Struct("<qd")  # a worker to start (with its socket), or a process to wait for and how long
_ANSWER = struct.Struct("<q")
_STILL_RUNNING = 1 << 32
_SPARE_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.02
_UNKNOWN_CODE = 255  # as multiprocessing says when it cannot know


class Child(Protocol):
    pid: int

    def wait(self, timeout: float) -> int | None:
        """The exit code, negative for a signal; None while it runs. Not to be called after that."""


class Launcher:
    """Starts the workers of one job."""

    def __init__(self, context: Any, job: Job, num_workers: int) -> None:
        self._context, self._num_workers = context, num_workers
        self.method: str = context.get_start_method()
        self._job: Job | parcel.Contents = job
        self._spare: _Spare | None = None
        self.descriptors: list[int] = []  # for each worker
        if self.method == "fork":
            loaded_pools()
            return
        # Started here, they do not inherit the signals that are blocked around a worker's start.
        resource_tracker.ensure_running()
        if self.method == "forkserver":
            with _without_false_script():
                forkserver.ensure_running()
        try:
            descriptor, self._job = parcel.write(job)
        except Exception as error:
            advice = f"Workers started by {self.method} need a dataset and functions that can be pickled. "
            advice += "Open files, locks and connections inside each worker, as stoker.LazyDataset does."
            raise type(error)(f"{error}. {advice}") if type(error) is TypeError else error from None
        self.descriptors.append(descriptor)

    def start(self, connection: socket.socket, worker: int) -> Child:
        if self._spare:
            with suppress(OSError):
                return self._spare.start(connection, worker)
            logger.warning(
                "The spare process that replaces workers is gone. Replacements are now forked from the "
                "trainer, and see any change made to the dataset since the workers started."
            )
            self._spare.close()
            self._spare = None
        return self.start_here(connection, worker)

    def start_here(self, connection: socket.socket, worker: int) -> Child:
        arguments = (connection, self._job, worker, self._num_workers)
        name = f"StokerWorker-{worker}"
        process = self._context.Process(target=child.main, args=arguments, name=name, daemon=True)
        with _starting(connection), nullcontext() if self.method == "fork" else _without_false_script():
            process.start()
        return _OwnChild(process)

    def make_spare(self) -> None:
        if self.method == "fork" and self._spare is None:
            self._spare = _Spare(self)

    def dismiss_spare(self, *, in_use: bool) -> None:
        """Let it end alongside the workers, unless some of them are its children."""
        if self._spare and not in_use:
            self._spare.kill()

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare:
            spare.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


@contextmanager
def _starting(connection: socket.socket) -> Iterator[None]:
    """Protect a child from signals and the garbage collector until it has set itself up."""
    collecting = gc.isenabled()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, child.GROUP_SIGNALS)
    gc.disable()
    try:
        with passing_on(connection):
            yield
    finally:
        if collecting:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@contextmanager
def _without_false_script() -> Iterator[None]:
    """multiprocessing would have a child run `__main__.__file__` even where that is "<stdin>" or a pipe."""
    main = vars(sys.modules["__main__"])
    path = main.get("__file__")
    if not isinstance(path, str) or os.path.isfile(os.path.join(ORIGINAL_DIR or "", path)):
        yield
        return
    main["__file__"] = None
    try:
        yield
    finally:
        main["__file__"] = path


class _OwnChild:
    def __init__(self, process: Any) -> None:
        self._process, self.pid = process, process.pid

    def wait(self, timeout: float) -> int | None:
        """Not `join`, which waits without limit for a process that has closed its sentinel and lives on."""
        process, deadline, pause = self._process, Deadline(timeout), _FIRST_PAUSE
        while (code := process.exitcode) is None:
            if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN and not psutil.pid_exists(self.pid):
                # The kernel has reaped it, which multiprocessing would never notice.
                code = process._popen.returncode = _UNKNOWN_CODE
                break
            if not (left := deadline.left()):
                return None
            # A grandchild may hold the sentinel open, so it only shortens the wait.
            if wait_until_ready([process.sentinel], min(left, _LONGEST_PAUSE)) and process.exitcode is None:
                time.sleep(min(left, pause))
                pause = min(2 * pause, _LONGEST_PAUSE)
        process.close()
        return int(code)


class SpareChild:
    def __init__(self, spare: _Spare, pid: int) -> None:
        self._spare, self.pid = spare, pid

    def wait(self, timeout: float) -> int | None:
        try:
            code = self._spare.ask(self.pid, timeout)
        except OSError:
            return _UNKNOWN_CODE
        return None if code == _STILL_RUNNING else code


class _Spare:
    def __init__(self, launcher: Launcher) -> None:
        self._connection, theirs = private_pair()
        self._lifeline, far = private_pair()
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        # The copy, unlike a private socket, stays open in the child.
        with theirs, far, far.dup() as kept, _starting(theirs):
            self._pid = os.fork()
            if self._pid == 0:
                try:
                    _serve_as_spare(theirs, launcher)
                finally:
                    os._exit(0)
            lifeline.tie(kept, self._pid)

    def start(self, connection: socket.socket, worker: int) -> Child:
        return SpareChild(self, self.ask(worker, 0, [connection.fileno()]))

    def ask(self, number: int, timeout: float, descriptors: list[int] | None = None) -> int:
        os.kill(self._pid, signal.SIGCONT)  # in case it was stopped
        self._connection.settimeout(timeout + _SPARE_SECONDS)
        socket.send_fds(self._connection, [_REQUEST.pack(number, timeout)], descriptors or [])
        answer = self._connection.recv(_ANSWER.size)
        if not answer:
            raise ConnectionResetError
        return int(_ANSWER.unpack(answer)[0])

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._lifeline.close()
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _serve_as_spare(connection: socket.socket, launcher: Launcher) -> None:
    gc.freeze()
    child.outlive_group_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    multiprocessing.current_process().name = "StokerSpare"
    connection.setblocking(True)
    children: dict[int, Child] = {}
    while True:
        request, descriptors, _, _ = socket.recv_fds(connection, _REQUEST.size, 1)
        if not request:
            return
        number, timeout = _REQUEST.unpack(request)
        if descriptors:
            with socket.socket(fileno=descriptors[0]) as worker_connection:
                started = launcher.start_here(worker_connection, number)
            answer, children[started.pid] = started.pid, started
        elif (code := children[number].wait(timeout)) is None:
            answer = _STILL_RUNNING
        else:
            answer = code
            del children[number]
        connection.sendall(_ANSWER.pack(answer))
