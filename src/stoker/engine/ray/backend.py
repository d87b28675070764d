"""The Ray executor, and the backend that keeps its actors from one epoch to the next.

send -> actor.serve -> object store -> the connection's thread copies it out -> receive
             `-- a stalled request's finished part, by way of the node's agent --^
"""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.diagnostics.monitor import Recording
from stoker.engine import capacity
from stoker.engine.capacity import Capacity
from stoker.engine.encoding import encode_message
from stoker.engine.protocol import Death, Job, Reply, Request, StartPass, Watcher
from stoker.engine.ray.actor import ActorReply, SerializedJob
from stoker.engine.ray.connection import Pending, RayConnection
from stoker.engine.ray.handle import STARTING, ActorHandle
from stoker.engine.ray.placement import Placement, Placer, Settings
from stoker.engine.ray.pool import Pool
from stoker.engine.status import Activity
from stoker.errors import StokerError, WorkerDied
from stoker.interrupts import Bell
from stoker.resources import Deadline
from stoker.transport.names import Peer

FINISH_SECONDS = 10.0  # for the last task of an abandoned pass, before its actor counts as stuck
_GRACE_SECONDS = 1.0  # for an actor to close its job, before it is killed


# While a job is pickled, each dataset in it adds the actor that has built it already.
offered: ContextVar[list[tuple[Settings, ActorHandle]] | None] = ContextVar("offered", default=None)


class _Release:
    """An actor that has been asked to drop its job. A finalizer may ask, so the connection's thread calls."""

    def __init__(self, handle: ActorHandle, *, for_good: bool) -> None:
        self.handle, self.asked_at = handle, time.monotonic()
        self._posted = handle.connection.post(handle.call, "release", for_good)

    def wait(self, deadline: Deadline) -> bool:
        """True if the actor has done so, and lives."""
        if not self._posted.wait(deadline.left()) or self._posted.error:
            return False
        call = self._posted.result()
        return bool(call and call.wait(deadline.left()) and not self.handle.is_ending)


class RayBackend:
    """Starts `RayExecutor`s, and keeps their actors for the next one. It holds no job."""

    def __init__(self, settings: Settings, watcher: Watcher | None) -> None:
        self.pool = Pool()
        self.monitor = (
            (watcher.monitor, watcher.rank, watcher.loader_id) if isinstance(watcher, Recording) else None
        )
        self._settings, self._pid = settings, os.getpid()
        self._placer: Placer | None = None  # while Ray is joined
        self._handles: list[ActorHandle] = []  # all that may be alive
        self._idle: list[list[_Release]] = []  # the actors of each executor that has been closed
        self._stopping: list[Pending[Any]] = []

    def start(self, job: Job, num_workers: int) -> RayExecutor:
        builders: list[tuple[Settings, ActorHandle]] = []
        token = offered.set(builders)
        try:
            serialized = SerializedJob.of(job)
        finally:
            offered.reset(token)
        placer = self._join()
        reference = placer.connection.ray.put(serialized)
        is_first = not self._idle
        actors = self._idle_actors(num_workers)
        is_extra = any(not (h.is_ending or h.is_extra or h in actors) for h in self._handles)
        try:
            for settings, builder in builders:
                if not builder.claim():
                    continue
                self._handles.append(builder)
                is_alive = builder in placer.connection.live_actors()
                if is_alive and None in actors and settings == self._settings:
                    actors[actors.index(None)] = builder
                else:
                    builder.dismiss().result()
            if is_first and None in actors:
                nodes = [handle.node for handle in actors if handle]
                for placement in placer.choose(actors.count(None), nodes, reserve_cpus=not is_extra):
                    actors[actors.index(None)] = self._add(placer.connection, placement, is_extra)
            while None in actors:
                actors[actors.index(None)] = self.replacement(list(filter(None, actors)), False)
            return RayExecutor(self, list(filter(None, actors)), reference)
        except BaseException:
            for handle in filter(None, actors):
                handle.dismiss()
            raise

    def replacement(self, siblings: Sequence[ActorHandle], is_extra: bool) -> ActorHandle:
        placer = self._join()
        placement = placer.replacement([handle.node for handle in siblings], reserve_cpus=not is_extra)
        return self._add(placer.connection, placement, is_extra)

    def addition(self, siblings: Sequence[ActorHandle]) -> ActorHandle:
        """One more actor. The run does not depend on it, so it is no error if Ray never starts it."""
        handle = self.replacement(siblings, siblings[0].is_extra)
        handle.due = math.inf
        return handle

    def capacity(self, actors: Sequence[ActorHandle], bytes_ahead: int) -> Capacity | None:
        """On Stoker's own Ray that of this host. Otherwise what Ray and the fullest node have room for."""
        by_node: dict[str | None, tuple[ActorHandle, list[int]]] = {}
        for handle in actors:
            if handle.pid is None:
                return None
            by_node.setdefault(handle.node, (handle, []))[1].append(handle.pid)
        if (placer := self._placer) is None or placer.connection.is_lost or not by_node:
            return None
        spare, nodes = placer.spare(len(actors))
        if placer.connection.is_own_cluster:
            found = [capacity.on_this_host(pids, bytes_ahead) for _, pids in by_node.values()]
        else:
            found = [handle.capacity_of_node(pids, bytes_ahead) for handle, pids in by_node.values()]
        if None in found:
            return None
        least = min(filter(None, found), key=lambda each: each.more)
        return least._replace(more=min(least.more * nodes, spare))

    def take_back(self, actors: list[ActorHandle]) -> None:
        for handle in actors:
            if handle.is_extra:
                handle.dismiss()
        if kept := [_Release(handle, for_good=False) for handle in actors if not handle.is_extra]:
            self._idle.append(kept)

    def close(self, timeout: float | None) -> bool:
        if os.getpid() != self._pid:  # a forked child's copy: the actors are not its own
            return True
        deadline = Deadline(timeout)
        placer, self._placer = self._placer, None
        if placer:
            self._stop(placer.connection, min(_GRACE_SECONDS, math.inf if timeout is None else timeout / 2))
        self.pool.close()
        self._stopping = [pending for pending in self._stopping if not pending.wait(deadline.left())]
        return not self._stopping

    def _stop(self, connection: RayConnection, seconds: float) -> None:
        """Give the actors a moment, and kill them. The connection ends after them, with no waiter needed."""
        handles, self._handles, self._idle, grace = self._handles, [], [], Deadline(seconds)
        try:
            started = [handle for handle in handles if not (handle.is_ending or handle.is_starting)]
            for release in [_Release(handle, for_good=True) for handle in started]:
                release.wait(grace)
        finally:  # also on a second Ctrl-C
            for handle in handles:
                handle.dismiss()
            self._stopping += [connection.release(), *(handle.ended for handle in handles)]

    def _join(self) -> Placer:
        if self._placer and self._placer.connection.is_lost:
            self.close(0)
        self._placer = self._placer or Placer(self._settings)
        return self._placer

    def _add(self, connection: RayConnection, placement: Placement, is_extra: bool) -> ActorHandle:
        handle = ActorHandle(connection, placement, is_extra)
        self._handles = [*(known for known in self._handles if not known.ended.is_done), handle]
        return handle

    def _idle_actors(self, count: int) -> list[ActorHandle | None]:
        """The last executor's actors in their old places, with None for those that are dead or stuck."""
        actors: list[ActorHandle | None] = []
        for release in self._idle.pop() if self._idle else ():
            left = max(0.0, release.asked_at + FINISH_SECONDS - time.monotonic())
            is_usable = release.wait(Deadline(left)) and len(actors) < count
            actors.append(release.handle if is_usable else None)
            if not is_usable:
                release.handle.dismiss().result()
        return (actors + [None] * count)[:count]


@dataclass
class _ActorSlot:
    """One worker's actor, and its unanswered requests, each under its generation and first seq."""

    handle: ActorHandle
    first_generation: int  # what the actor calls the scheduler's generation 0
    requests: deque[tuple[tuple[int, int], Pending[ActorReply]]] = field(default_factory=deque)
    delivered: int = 0  # results of the first request
    is_dead: bool = False  # and reported


class RayExecutor:
    """Workers that run one job on actors, which are borrowed from a `RayBackend`."""

    message_seconds = 3e-3
    can_kill = True
    encodes = True

    def __init__(self, backend: RayBackend, handles: list[ActorHandle], job: Any) -> None:
        """`job` is a reference into the object store."""
        self.num_workers, self.is_waiting = len(handles), False
        self._backend, self._job = backend, job
        self._bell = Bell()
        self._slots = [self._open(worker, handle) for worker, handle in enumerate(handles)]

    def send(self, worker: int, message: StartPass | Request) -> None:
        slot = self._slots[worker]
        encoded = encode_message(message, self._backend.pool.copy, Peer.REMOTE)
        if isinstance(encoded, StartPass):
            slot.handle.call("start_pass", encoded)
            return
        generation = slot.first_generation + encoded.generation
        slot.handle.next_generation = generation + 1
        reply = slot.handle.call("serve", encoded._replace(generation=generation))
        slot.requests.append(((generation, encoded.seqs[0]), reply))

    def primed(self) -> None:
        pass

    def receive(self, timeout: float | None) -> list[Reply | Death]:
        if (arrived := self._collect()) or timeout == 0:
            return arrived
        first = min((slot.handle for slot in self._slots), key=lambda handle: handle.due)
        first.connection.check()
        first.check_started()
        seconds = min(math.inf if timeout is None else timeout, max(0.0, first.due - time.monotonic()))
        self.is_waiting = True
        self._bell.wait(None if seconds == math.inf else seconds)
        self.is_waiting = False
        return self._collect()

    def wake(self) -> None:
        self._bell.ring()

    def cancel(self, worker: int, generation: int) -> None:
        slot = self._slots[worker]
        if slot.requests:
            slot.handle.cancel(slot.first_generation + generation)

    def activity(self, worker: int) -> Activity | None:
        slot = self._slots[worker]
        if slot.handle.is_starting and not slot.requests:  # it was added, and is asked often
            return STARTING
        self.is_waiting = True
        activity = slot.handle.activity()
        self.is_waiting = False
        return activity

    def stack(self, worker: int) -> str:
        self.is_waiting = True
        stack = self._slots[worker].handle.stack()
        self.is_waiting = False
        return stack

    def kill(self, worker: int) -> None:
        self._slots[worker].handle.dismiss()

    def start_worker(self, worker: int) -> None:
        siblings = [slot.handle for slot in self._slots if not slot.is_dead]
        if worker == len(self._slots):
            self._slots.append(self._open(worker, self._backend.addition(siblings)))
            return
        dead = self._slots[worker].handle
        try:
            handle = self._backend.replacement(siblings, dead.is_extra)
        except StokerError as error:
            raise WorkerDied(f"{dead.ended.result().cause} No replacement can be started. {error}") from None
        self._slots[worker] = self._open(worker, handle)

    def retire(self, worker: int) -> None:
        self._slots.pop(worker).handle.dismiss()

    def capacity(self, bytes_ahead: int) -> Capacity | None:
        return self._backend.capacity([slot.handle for slot in self._slots.copy()], bytes_ahead)

    def close(self, timeout: float | None) -> bool:
        """The actors go back to the backend, which vouches for them when it is closed."""
        slots, self._slots, self._job = self._slots, [], None
        for slot in slots:
            if slot.requests:
                slot.handle.cancel(slot.handle.next_generation)
        self._backend.take_back([slot.handle for slot in slots])
        return True

    def _open(self, worker: int, handle: ActorHandle) -> _ActorSlot:
        handle.bell, handle.pool, handle.is_starting = self._bell, self._backend.pool, True
        handle.call("open", self._job, worker, self.num_workers, self._backend.monitor)
        return _ActorSlot(handle, handle.next_generation)

    def _collect(self) -> list[Reply | Death]:
        arrived: list[Reply | Death] = []
        for worker, slot in enumerate(self._slots):
            handle, requests, partial_replies = slot.handle, slot.requests, slot.handle.partial_replies
            has_ended = handle.ended.is_done  # first, so that no reply can come after its report
            while requests and requests[0][1].is_done and not requests[0][1].error:
                arrived += self._news(worker, requests.popleft()[1].result())
                slot.delivered = 0
            while partial_replies:
                key = (partial_replies[0].generation, partial_replies[0].first_seq)
                if requests and key == requests[0][0]:
                    arrived += self._news(worker, partial_replies[0])
                elif any(key == later for later, _ in requests):
                    break  # it has overtaken the reply to an earlier request
                partial_replies.popleft()
            if has_ended and not slot.is_dead:
                slot.is_dead = True
                arrived.append(replace(handle.ended.result(), worker=worker))
        return arrived

    def _news(self, worker: int, reply: ActorReply) -> list[Reply]:
        """What the reply adds to the results that have been delivered, unless that would leave a gap."""
        slot = self._slots[worker]
        if reply.skipped > slot.delivered:
            return []
        results = reply.rows[slot.delivered - reply.skipped :]
        slot.delivered += len(results)
        generation = reply.generation - slot.first_generation
        return [Reply(worker, generation, results, reply.handed_back)] if results or reply.handed_back else []
