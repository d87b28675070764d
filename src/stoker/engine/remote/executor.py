"""The Ray executor: one job on actors that it borrows from its backend.

send -> actor.serve -> object store -> the link's thread copies it out -> collect
             `-- a stalled order's finished part, by way of the witness --^
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from stoker.engine.protocol import Begin, Death, Order, Reply
from stoker.engine.remote.handle import Handle
from stoker.engine.remote.messages import Answer
from stoker.engine.worker import pack
from stoker.errors import StokerError, WorkerDied
from stoker.fetch.job import Progress
from stoker.transport.names import Peer

if TYPE_CHECKING:
    from stoker.engine.remote.backend import RayBackend


@dataclass
class _Post:
    """One worker, and its unanswered orders, each under its round and first ticket."""

    handle: Handle
    orders: deque[tuple[tuple[int, int], Future[Answer]]] = field(default_factory=deque)
    delivered: int = 0  # results of the first order
    latest_round: int = 0
    is_dead: bool = False  # and reported


class RayExecutor:
    message_seconds = 3e-3
    can_kill = True
    encodes = True

    def __init__(self, backend: RayBackend, handles: list[Handle], job: Any) -> None:
        """`job` is a reference into the object store."""
        self.num_workers = len(handles)
        self._backend, self._job = backend, job
        self._bell = threading.Event()
        self._posts = [self._open(worker, handle) for worker, handle in enumerate(handles)]

    def send(self, worker: int, message: Begin | Order) -> None:
        post = self._posts[worker]
        packed = pack(message, self._backend.pool.copy, Peer.REMOTE)
        if isinstance(packed, Begin):
            post.handle.call("begin", packed)
            return
        post.latest_round = post.handle.first_round + packed.round
        answer = post.handle.call("serve", packed._replace(round=post.latest_round))
        post.orders.append(((post.latest_round, packed.tasks[0][0]), answer))

    def primed(self) -> None:
        pass

    def sleep(self, timeout: float | None) -> None:
        first = min((post.handle for post in self._posts), key=lambda handle: handle.due)
        first.link.check()
        first.check_started()
        seconds = min(math.inf if timeout is None else timeout, first.due - time.monotonic())
        self._bell.wait(None if seconds == math.inf else min(seconds, 86400))
        self._bell.clear()

    def collect(self) -> list[Reply | Death]:
        arrived: list[Reply | Death] = []
        for worker, post in enumerate(self._posts):
            handle, orders = post.handle, post.orders
            has_ended = handle.ended.done()  # first, so that no answer can come after its report
            while orders and orders[0][1].done():
                arrived.append(self._reply(worker, orders.popleft()[1].result()))
                post.delivered = 0
            while handle.overdue:
                key = (handle.overdue[0].reply.round, handle.overdue[0].first_ticket)
                if orders and key == orders[0][0]:
                    arrived.append(self._reply(worker, handle.overdue[0]))
                elif any(key == later for later, _ in orders):
                    break  # it has overtaken the answer to an earlier order
                handle.overdue.popleft()
            if has_ended and not post.is_dead:
                post.is_dead = True
                arrived.append(replace(handle.ended.result(), worker=worker))
        return arrived

    def wake(self) -> None:
        self._bell.set()

    def cancel(self, worker: int, round_number: int) -> None:
        post = self._posts[worker]
        if post.orders:
            post.handle.cancel(post.handle.first_round + round_number)

    def progress(self, worker: int) -> Progress | None:
        return self._posts[worker].handle.progress()

    def stack(self, worker: int) -> str:
        return self._posts[worker].handle.stack()

    def kill(self, worker: int) -> None:
        self._posts[worker].handle.dismiss()

    def replace(self, worker: int) -> None:
        dead = self._posts[worker].handle
        siblings = [post.handle for post in self._posts if not post.is_dead]
        try:
            handle = self._backend.replacement(dead, siblings)
        except StokerError as error:
            raise WorkerDied(f"{dead.ended.result().cause} No replacement can be started. {error}") from None
        self._posts[worker] = self._open(worker, handle)

    def close(self, timeout: float | None) -> bool:
        """The actors go back to the backend, which vouches for them when it is closed."""
        posts, self._posts, self._job = self._posts, [], None
        for post in posts:
            post.handle.first_round = max(post.handle.first_round, post.latest_round + 1)
            if post.orders:
                post.handle.cancel(post.handle.first_round)
            for _, answer in post.orders:
                answer.cancel()
        if posts:
            self._backend.take_back([post.handle for post in posts])
        return True

    def _open(self, worker: int, handle: Handle) -> _Post:
        handle.bell, handle.pool, handle.is_starting = self._bell, self._backend.pool, True
        handle.call("open", self._job, worker, self.num_workers, self._backend.monitor)
        return _Post(handle)

    def _reply(self, worker: int, answer: Answer) -> Reply:
        post, reply = self._posts[worker], answer.reply
        results, post.delivered = reply.results[post.delivered :], max(post.delivered, len(reply.results))
        return Reply(worker, reply.round - post.handle.first_round, results, reply.handed_back)
