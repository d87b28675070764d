"""The process executor: one blocking wait on every worker's socket and on a wake-up socket."""

from __future__ import annotations

import io
import multiprocessing
import os
import select
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from functools import partial
from itertools import starmap
from typing import Any, ClassVar

from stoker.engine import capacity
from stoker.engine.encoding import encode_message
from stoker.engine.process.child import GAVE_UP
from stoker.engine.process.fork_server import ForkServerLost
from stoker.engine.process.inspection import STATUS_BYTES, Inspector, describe_exit
from stoker.engine.process.launch import Launcher, starting
from stoker.engine.process.sockets import WorkerEnds, arm_parent_watch, keep_private, private_pair
from stoker.engine.protocol import Death, Job, Reply, Request, Result, StartPass, Watcher
from stoker.engine.status import Activity, Phase
from stoker.resources import Deadline
from stoker.transport.arena_reader import release_forked_holds
from stoker.transport.channel import Channel
from stoker.transport.names import Peer
from stoker.transport.segment_store import SegmentFile, SegmentStore
from stoker.transport.segments import create_file

_GRACE_SECONDS = 5.0  # for a worker to finish its task, when closing has no time-out
_REAP_SECONDS = 1.0
_QUIETLY = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)
_GUARD_ADVICE = (
    " It failed before Stoker's code ran, and printed the cause above. Under {method} each worker runs "
    'the main script again: put the code that trains under `if __name__ == "__main__":`.'
)


class ProcessExecutor:
    """Workers that are child processes, each behind a `Channel`. Requests and replies travel as plain tuples.

    A worker starts with its first message, so that it sets itself up while the next is forked.
    """

    message_seconds = 2e-4
    can_kill = True
    encodes = True
    # Those with workers. The collection that closes a dropped owner must not finalize their sockets first.
    _running: ClassVar[set[ProcessExecutor]] = set()

    def __init__(
        self,
        context: Any,
        job: Job,
        num_workers: int,
        watcher: Watcher | None,
        store: SegmentStore | None = None,
    ) -> None:
        self.num_workers, self.is_waiting = num_workers, False
        self._store = store  # where its workers find shared memory, and leave theirs at `close`
        self._watcher, self._pid = watcher, os.getpid()
        self._handles: dict[int, WorkerHandle] = {}  # by worker
        self._polled: dict[int, WorkerHandle] = {}  # by descriptor
        self._unfinished: list[WorkerHandle] = []  # all that may still run, or hold files
        self._retired: dict[WorkerHandle, Deadline] = {}  # asked to stop, and killed at the deadline
        self._poll = select.poll()
        with ExitStack() as files:
            self._woken, self._waker = private_pair(files, files)
            self._woken.setblocking(False)
            self._waker.setblocking(False)
            self._poll.register(self._woken, select.POLLIN)
            self._launcher = Launcher(context or multiprocessing.get_context(), job, num_workers)
            files.callback(self._launcher.close)
            self._files = files.pop_all()
        self._peer = Peer.FORKED if self._launcher.method == "fork" else Peer.SPAWNED

    def send(self, worker: int, message: StartPass | Request) -> None:
        if worker not in self._handles:
            self.start_worker(worker)
        channel = self._handles[worker].channel
        encoded = encode_message(message, channel.arena.place, self._peer)
        channel.send(tuple(encoded) if isinstance(encoded, Request) else encoded, block=False)
        if channel.has_unsent:
            self._poll.modify(channel.socket, select.POLLIN | select.POLLOUT)

    def primed(self) -> None:
        self._launcher.start_fork_server()
        release_forked_holds()

    def receive(self, timeout: float | None) -> list[Reply | Death]:
        self.is_waiting = True
        events = self._poll.poll(None if timeout is None else min(timeout, 86400) * 1000)
        self.is_waiting = False
        arrived: list[Reply | Death] = []
        for descriptor, event in events:
            handle = self._polled.get(descriptor)
            if handle is None:
                with suppress(BlockingIOError):
                    self._woken.recv(4096)
                continue
            channel = handle.channel
            if handle.segment_files and event & select.POLLIN:
                _close_each(handle.segment_files)
            if event & select.POLLOUT:
                channel.flush()
                if not channel.has_unsent:
                    self._poll.modify(descriptor, select.POLLIN)
            for generation, rows, handed_back in channel.receive(block=False):
                arrived.append(Reply(handle.worker, generation, list(starmap(Result, rows)), handed_back))
            if channel.ended:
                self._forget(handle)
                arrived.append(handle.death())
                self._finish(handle)
        if self._retired:
            self._reap()
        return arrived

    def wake(self) -> None:
        with suppress(OSError):  # already ringing, or closed
            self._waker.send(b".")

    def cancel(self, worker: int, generation: int) -> None:
        if handle := self._handles.get(worker):
            handle.inspector.status.cancel_before(generation)

    def activity(self, worker: int) -> Activity | None:
        return self._handles[worker].inspector.activity()

    def stack(self, worker: int) -> str:
        self.is_waiting = True
        stack = self._handles[worker].stack()
        self.is_waiting = False
        return stack

    def kill(self, worker: int) -> None:
        handle = self._handles[worker]
        handle.process.send_signal()
        # A read stuck in the kernel can delay the death for ever; the channel ends now all the same.
        handle.hang_up(socket.SHUT_RD)

    def capacity(self, bytes_ahead: int) -> capacity.Capacity | None:
        pids = [handle.process.pid for handle in list(self._handles.values())]
        return capacity.on_this_host(pids, bytes_ahead) if pids else None

    def retire(self, worker: int) -> None:
        if handle := self._handles.get(worker):
            self._retired[handle] = Deadline(_GRACE_SECONDS)
            self._forget(handle)
            handle.ask_to_stop()

    def start_worker(self, worker: int) -> None:
        self._running.add(self)
        with starting(f"DataLoader worker {worker}"):
            try:
                handle = WorkerHandle(self._launcher, worker, self._store)
            except ForkServerLost:
                handle = WorkerHandle(self._launcher, worker, self._store)
            self._unfinished.append(handle)
            self._poll.register(handle.channel.socket, select.POLLIN)
            self._handles[worker] = self._polled[handle.channel.socket.fileno()] = handle
            if self._watcher:
                self._watcher.watch(worker, handle.process.pid)

    def close(self, timeout: float | None) -> bool:
        if os.getpid() != self._pid:  # a forked child's copy: the workers are not its own
            return True
        try:
            self._ask_to_stop(Deadline(_GRACE_SECONDS if timeout is None else 0.8 * timeout))
        finally:  # also on a second Ctrl-C
            for handle in self._unfinished:
                handle.process.send_signal()
            for handle in self._unfinished[:]:
                self._finish(handle, self._store)
            self._files.close()
            if self in self._running:
                self._running.remove(self)
                release_forked_holds()
        return not self._unfinished

    def _ask_to_stop(self, grace: Deadline) -> None:
        for worker in list(self._handles):
            self.retire(worker)
        if self._launcher.fork_server:
            self._launcher.fork_server.stop_if_unused()
        while self._retired:
            self._retired.popitem()[0].process.wait(grace.left())

    def _reap(self) -> None:
        """Free the retired workers that have ended, and kill those that are late. It waits for none."""
        for handle, deadline in list(self._retired.items()):
            if handle.process.wait(0):
                del self._retired[handle]
                self._finish(handle)
            elif deadline.left() == 0:
                handle.process.send_signal()

    def _forget(self, handle: WorkerHandle) -> None:
        descriptor = handle.channel.socket.fileno()
        del self._handles[handle.worker], self._polled[descriptor]
        self._poll.unregister(descriptor)
        if self._watcher:
            self._watcher.unwatch(handle.worker, handle.process.pid)

    def _finish(self, handle: WorkerHandle, store: SegmentStore | None = None) -> None:
        if handle.finish(store):
            self._unfinished.remove(handle)


class WorkerHandle:
    """One worker process, with its channel and its status. Creating it starts the process.

    If that fails half-way, the parent watch is closed, which ends whatever was started.
    """

    def __init__(self, launcher: Launcher, worker: int, store: SegmentStore | None) -> None:
        self.worker, self._method = worker, launcher.method
        with ExitStack() as theirs, ExitStack() as ours:
            connection, far_connection = private_pair(ours, theirs)
            _, far_watch = private_pair(ours, theirs)
            refresh, far_refresh = private_pair(ours, theirs)
            refresh.setblocking(False)
            status_file = ours.enter_context(keep_private(io.FileIO(create_file(STATUS_BYTES), "r+")))
            self.inspector = Inspector(status_file, partial(refresh.send, b".", _QUIETLY))
            self.channel = Channel(connection, keeps_files=store is not None)
            # A former worker's. They stay open until this one is heard from: see `WorkerEnds`.
            self.segment_files = store.take(worker) if store else []
            ours.callback(_close_each, self.segment_files)
            segments = [file.fileno() for file in self.segment_files]
            socket.send_fds(connection, [b"."], [status_file.fileno(), *launcher.descriptors, *segments])
            self.process = launcher.start(WorkerEnds(far_connection, far_watch, far_refresh), worker)
            arm_parent_watch(far_watch, self.process.pid)
            self._files = ours.pop_all()

    @property
    def is_importing(self) -> bool:
        """A spawned worker that has not reached our code: waiting for it would take seconds."""
        return self._method != "fork" and self.inspector.status.read().phase is Phase.BOOTING

    def ask_to_stop(self) -> None:
        """It ends after its present sample. One that is still importing has nothing to finish."""
        self.inspector.status.cancel_before(sys.maxsize)
        self.hang_up(socket.SHUT_RDWR)
        if self.is_importing:
            self.process.send_signal()

    def hang_up(self, how: int) -> None:
        with suppress(OSError):
            self.channel.socket.shutdown(how)

    def stack(self) -> str:
        process = self.process.find()
        if process is None:
            # A process that native code forked holds its socket open. Ending the channel reports the death.
            self.hang_up(socket.SHUT_RD)
        return self.inspector.stack(process)

    def finish(self, store: SegmentStore | None) -> bool:
        """Make sure that the process is gone, and free or store what it held. It may be called again."""
        self.process.send_signal()
        is_gone = self.process.wait(_REAP_SECONDS)
        # Any other may still write, or have died for want of memory.
        keep = partial(store.put, self.worker) if store and self.process.exit_code == 0 else None
        self.channel.close(keep)
        if keep and self.segment_files:
            unused, self.segment_files[:] = self.segment_files[:], []
            keep(unused)
        self._files.close()
        return is_gone

    def death(self) -> Death:
        """Call once the channel has ended, and before `finish`."""
        has_exited = self.process.wait(_REAP_SECONDS)
        self.process.send_signal()
        self.process.wait(_REAP_SECONDS)
        code, stack = self.process.exit_code or 0, self.inspector.text()
        is_fatal = GAVE_UP in stack
        if is_fatal:
            how, stack = stack[stack.index(GAVE_UP) :], ""
        elif not has_exited and code in (0, -signal.SIGKILL):
            how = "closed its connection without exiting, and was killed."
        else:
            how = describe_exit(code)
        if code == 1 and self.is_importing:
            how, is_fatal = how + _GUARD_ADVICE.format(method=self._method), True
        cause = f"DataLoader worker (pid {self.process.pid}) {how}"
        return Death(self.worker, cause, self.inspector.status.read(), is_fatal, stack)


def _close_each(files: list[SegmentFile]) -> None:
    while files:
        files.pop().close()
