"""Where replacements for dead workers come from, under fork."""

from __future__ import annotations

import errno
import itertools
import multiprocessing
import os
import signal
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from stoker.engine.process import tuning
from stoker.engine.process.inherited_files import own_offsets
from stoker.engine.process.inspection import find_process, is_running
from stoker.engine.process.processes import UNKNOWN_CODE, ChildProcess
from stoker.engine.process.sockets import WorkerEnds, arm_parent_watch, passing_on, private_pair
from stoker.interrupts import keep_exit_codes, outlive_group_signals

# Each way, the number of the question and then one value. With sockets, the question is a worker to start,
# and the answer its pid or a negative errno. Without, they are a pid and its exit code.
_MESSAGE = struct.Struct("<qq")
_STILL_RUNNING = 1 << 32
_LOOKS, _LOOK_SECONDS = 10, 0.5  # counted in looks, so that suspending the whole job uses up only one
_Start = Callable[[WorkerEnds, int], ChildProcess]


class ForkServerLost(Exception):
    """The fork server is dead, or does not answer."""


class ForkServer:
    """A copy of the trainer, made with the first workers, that only waits to fork replacements.

    It has the dataset as those workers had it, and no thread of the trainer's can be holding a lock in it,
    however late a replacement is needed.
    """

    def __init__(self, start_worker: _Start) -> None:
        self._questions = itertools.count()
        self._has_children = False
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        with ExitStack() as ours, ExitStack() as theirs:
            self._connection, connection = private_pair(ours, theirs)
            self._parent_watch, watch = private_pair(ours, theirs)
            with passing_on(connection, watch), own_offsets(for_its_children=True):
                pid = os.fork()
            if pid == 0:
                try:
                    _serve(connection, start_worker)
                finally:
                    os._exit(0)
            self._process = ChildProcess(pid)
            arm_parent_watch(watch, pid)
            ours.pop_all()

    def start(self, ends: WorkerEnds, worker: int) -> ChildProcess:
        self._has_children = True
        pid = self.ask(worker, [end.fileno() for end in ends])
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid))
        started = _Replacement(self, pid)
        if self._process.wait(0):  # while it lives it reaps no child unasked, so the pid was not used again
            raise ForkServerLost
        return started

    def ask(self, value: int, descriptors: Sequence[int] = ()) -> int:
        question = next(self._questions)
        with suppress(OSError, struct.error):  # it is dead, or has been closed
            self._connection.settimeout(_LOOK_SECONDS)
            if not self._process.wait(0):
                socket.send_fds(self._connection, [_MESSAGE.pack(question, value)], descriptors)
            for _ in range(_LOOKS):
                self._process.send_signal(signal.SIGCONT)  # in case it was stopped
                with suppress(TimeoutError):
                    answered = -1
                    while answered != question:  # an earlier one may be answered late
                        answered, answer = _MESSAGE.unpack(self._connection.recv(_MESSAGE.size))
                    return int(answer)
        raise ForkServerLost

    def stop_if_unused(self) -> None:
        """Let it end alongside the workers, unless some of them are its children."""
        if not self._has_children:
            self._process.send_signal()

    def close(self) -> None:
        self._process.send_signal()
        self._connection.close()
        self._parent_watch.close()
        self._process.wait(_LOOKS * _LOOK_SECONDS)


class _Replacement(ChildProcess):
    """A child of the fork server, which it may outlive."""

    def __init__(self, server: ForkServer, pid: int) -> None:
        super().__init__(pid)
        self._server, self._process = server, find_process(pid)

    def _poll(self) -> int | None:
        if is_running(self._process):
            return None
        try:
            code = self._server.ask(self.pid)
        except ForkServerLost:
            return UNKNOWN_CODE
        return None if code == _STILL_RUNNING else code


def _serve(connection: socket.socket, start_worker: _Start) -> None:
    tuning.freeze_inherited_objects()
    outlive_group_signals()
    keep_exit_codes()
    multiprocessing.current_process().name = "StokerSpare"
    connection.setblocking(True)
    children: dict[int, ChildProcess] = {}
    while True:
        message, descriptors, flags, _ = socket.recv_fds(connection, _MESSAGE.size, len(WorkerEnds._fields))
        if not message:
            return
        question, value = _MESSAGE.unpack(message)
        if descriptors or flags & socket.MSG_CTRUNC:
            try:
                with ExitStack() as received:
                    ends = [received.enter_context(socket.socket(fileno=each)) for each in descriptors]
                    if flags & socket.MSG_CTRUNC:
                        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                    started = start_worker(WorkerEnds(*ends), value)
                answer, children[started.pid] = started.pid, started
            except OSError as error:
                answer = -(error.errno or 1)
        else:
            child = children[value]
            child.wait(0)
            answer = _STILL_RUNNING if child.exit_code is None else child.exit_code
        connection.sendall(_MESSAGE.pack(question, answer))
