"""The process executor: one blocking wait on every worker's socket and on a wake-up socket."""

from __future__ import annotations

import multiprocessing
import select
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stoker.engine.background import Deadline
from stoker.engine.process.handle import Handle
from stoker.engine.process.launch import Launcher, SpareChild
from stoker.engine.process.sockets import private_pair
from stoker.engine.protocol import Begin, Death, Order, Reply, Watcher
from stoker.engine.worker import pack
from stoker.fetch.job import Job, Progress
from stoker.transport.mirror import release_forked_holds
from stoker.transport.names import Peer

_GRACE_SECONDS = 5.0  # for a worker to finish its task, when closing has no time-out


@dataclass
class ProcessBackend:
    context: Any = None  # a multiprocessing context; None for the default one
    watcher: Watcher | None = None

    def start(self, job: Job, num_workers: int) -> ProcessExecutor:
        return ProcessExecutor(self.context or multiprocessing.get_context(), job, num_workers, self.watcher)

    def close(self, timeout: float | None) -> bool:
        return True


class ProcessExecutor:
    message_seconds = 2e-4
    can_kill = True
    encodes = True

    def __init__(self, context: Any, job: Job, num_workers: int, watcher: Watcher | None) -> None:
        self.num_workers = num_workers
        self._watcher = watcher
        self._launcher = Launcher(context, job, num_workers)
        self._peer = Peer.FORKED if self._launcher.method == "fork" else Peer.SPAWNED
        self._handles: dict[int, Handle] = {}  # by worker
        self._polled: dict[int, Handle] = {}  # by descriptor
        self._poll = select.poll()
        self._alarm, self._bell = private_pair()
        self._alarm.setblocking(False)
        self._bell.setblocking(False)
        self._poll.register(self._alarm, select.POLLIN)
        self._events: list[tuple[int, int]] = []
        self._all_gone = True
        self._unstarted = set(range(num_workers))

    def send(self, worker: int, message: Begin | Order) -> None:
        if worker in self._unstarted:  # so that it sets itself up while the next is forked
            self.replace(worker)
        channel = self._handles[worker].channel
        channel.send(pack(message, channel.arena.place, self._peer), block=False)
        if channel.has_unsent:
            self._poll.modify(channel.socket, select.POLLIN | select.POLLOUT)

    def primed(self) -> None:
        for worker in sorted(self._unstarted):
            self.replace(worker)
        self._launcher.make_spare()
        release_forked_holds()

    def sleep(self, timeout: float | None) -> None:
        self._events = self._poll.poll(None if timeout is None else min(timeout, 86400) * 1000)

    def collect(self) -> list[Reply | Death]:
        events, self._events = self._events or self._poll.poll(0), []
        arrived: list[Reply | Death] = []
        for descriptor, event in events:
            handle = self._polled.get(descriptor)
            if handle is None:
                with suppress(BlockingIOError):
                    self._alarm.recv(4096)
                continue
            channel = handle.channel
            if event & select.POLLOUT:
                channel.flush()
                if not channel.has_unsent:
                    self._poll.modify(descriptor, select.POLLIN)
            arrived += channel.receive(block=False)
            if channel.ended:
                self._forget(handle)
                arrived.append(handle.death())
        return arrived

    def wake(self) -> None:
        with suppress(OSError):  # already ringing, or closed
            self._bell.send(b".")

    def cancel(self, worker: int, round_number: int) -> None:
        if handle := self._handles.get(worker):
            handle.board.cancel_before(round_number)

    def progress(self, worker: int) -> Progress | None:
        return self._handles[worker].board.read()

    def stack(self, worker: int) -> str:
        return self._handles[worker].stack()

    def kill(self, worker: int) -> None:
        handle = self._handles[worker]
        handle.kill()
        # A read stuck in the kernel can delay the death for ever; the channel ends now all the same.
        with suppress(OSError):
            handle.channel.socket.shutdown(socket.SHUT_RD)

    def replace(self, worker: int) -> None:
        self._unstarted.discard(worker)
        handle = self._handles[worker] = Handle(self._launcher, worker)
        self._polled[handle.channel.socket.fileno()] = handle
        self._poll.register(handle.channel.socket, select.POLLIN)
        if self._watcher:
            self._watcher.watch(worker, handle.pid)

    def close(self, timeout: float | None) -> bool:
        handles = list(self._handles.values())
        grace = Deadline(_GRACE_SECONDS if timeout is None else 0.8 * timeout)
        try:
            for handle in handles:
                self._forget(handle)
                handle.board.cancel_before(sys.maxsize)
                with suppress(OSError):
                    handle.channel.socket.shutdown(socket.SHUT_RDWR)
            self._launcher.dismiss_spare(in_use=any(isinstance(h.child, SpareChild) for h in handles))
            for handle in handles:
                if handle.is_importing or not handle.wait(grace.left() or 0):
                    handle.kill()
        finally:  # also on a second Ctrl-C
            for handle in handles:
                self._all_gone &= handle.finish()
            self._launcher.close()
            self._alarm.close()
            self._bell.close()
            release_forked_holds()
        return self._all_gone

    def _forget(self, handle: Handle) -> None:
        descriptor = handle.channel.socket.fileno()
        self._poll.unregister(descriptor)
        del self._handles[handle.worker], self._polled[descriptor]
        if self._watcher:
            self._watcher.unwatch(handle.worker, handle.pid)
