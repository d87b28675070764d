"""Hands a plan's tasks to workers and gives back their results.

    plan.take() -> waiting -> sent[worker] -> ready -> next()
                      ^----------'  a worker died, or handed its work back

It has no thread of its own: everything happens inside the consumer's calls, and while the consumer
is away the workers run through the orders that they hold.
"""

from __future__ import annotations

import heapq
import math
import os
import threading
import time
from collections import deque
from multiprocessing.util import Finalize

from stoker.engine import supervisor
from stoker.engine.protocol import Begin, Death, Done, Executor, Order, Plan, Reply, Result, Task
from stoker.engine.window import Limits, Window
from stoker.engine.worker import unpack
from stoker.errors import StokerError
from stoker.observe.counters import WorkerCounters

DROP_SECONDS = 2.0  # how long workers get to stop when nobody called close()
_COLLECT_SECONDS = 1e-3


class Scheduler:
    """One thread at a time calls `begin`, `next` and `feed`. Any may call `wake`, `abandon` and `close`."""

    def __init__(self, executor: Executor, limits: Limits, counters: WorkerCounters) -> None:
        self._executor, self._limits, self._counters = executor, limits, counters
        workers = executor.num_workers
        self._window = Window(limits, workers, executor.message_seconds)
        self._waiting: deque[Task] = deque()  # by ticket
        self._sent: list[dict[int, Task]] = [{} for _ in range(workers)]
        self._ready: dict[int, tuple[Task, int, Result]] = {}  # in order of arrival
        self._rounds = [0] * workers
        self._supervisor = supervisor.Supervisor(executor, limits, self._sent)
        self._plan: Plan | None = None
        self._tickets = self._head = 0  # the next to be issued, and in order the next to be delivered
        self._ahead = 0  # sent or ready
        self._ready_bytes = 0
        self._saturated = False  # no worker can take more until something arrives
        self._collected_at = self._left_at = 0.0
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._midway = False  # inside a step that Ctrl-C would leave half done
        self._sleeping = self._woken = False
        self.closed = False
        self._pid = os.getpid()
        self._finalize = Finalize(self, executor.close, (DROP_SECONDS,), exitpriority=10)

    def begin(self, plan: Plan) -> None:
        """Start a pass, and forget what is left of the last."""
        with self:
            self._waiting.clear()
            self._ready.clear()
            self._head, self._ahead, self._ready_bytes = self._tickets, 0, 0
            self._plan, self._left_at = plan, 0.0
            for worker, sent in enumerate(self._sent):
                sent.clear()
                self._new_round(worker)
                self._executor.send(worker, Begin(plan.setup(worker)))
            self._dispatch(plan)
            self._executor.primed()

    def next(self) -> Done | None:
        """The next result, or None at the end of the pass, and after `abandon` or `close`."""
        with self:
            plan, now = self._plan, time.monotonic()
            if plan is None:
                return None
            if self._left_at:
                self._window.consumer_was_away(now - self._left_at)
            is_stale = (
                now - self._collected_at > _COLLECT_SECONDS and len(self._ready) <= self._window.size // 2
            )
            if is_stale or not self._has_next():
                self._collect(plan)
            if not self._has_next() and not self._wait(plan):
                return None
            task, worker, result = self._ready.pop(
                self._head if self._limits.in_order else next(iter(self._ready))
            )
            self._head += 1
            self._ahead -= 1
            self._ready_bytes -= result.nbytes
            self._counters.buffered_bytes = self._ready_bytes
            if self._left_at:
                self._refill(plan)
            else:  # filling a whole window would hold up the first batch
                self._dispatch(plan, most=len(self._sent))
            value, error = unpack(result) if self._executor.encodes else (result.value, result.error)
            self._left_at = time.monotonic()
            return Done(task, worker, value, error, result.note, result.seconds)

    def feed(self) -> None:
        """Hand out tasks that the plan has got since the last call."""
        with self:
            if self._plan:
                self._refill(self._plan)

    def wake(self) -> None:
        """From another thread: the plan has more tasks, or has ended."""
        self._woken = True
        if self._sleeping:
            self._executor.wake()

    def abandon(self) -> None:
        """End the pass and keep the workers."""
        self._plan = None
        self.wake()

    def close(self, timeout: float | None) -> bool:
        self.closed = True
        if os.getpid() != self._pid:  # a forked child's copy: the workers are not its own
            return True
        self.abandon()
        # A signal handler or the garbage collector may call this inside `next`, which then closes.
        if self._holder == threading.get_ident():
            return False
        if not self._lock.acquire(timeout=-1 if timeout is None else timeout):
            return False
        try:
            return self._shut_down(timeout)
        finally:
            self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._holder, self._midway = threading.get_ident(), True

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is not None and self._midway:
                self.closed, self._plan = True, None
            if self.closed and self._finalize.still_active():
                self._shut_down(DROP_SECONDS if error is None else 0)
        finally:
            self._holder = None
            self._lock.release()

    def _shut_down(self, timeout: float | None) -> bool:
        self._finalize.cancel()
        self._waiting.clear()
        self._ready.clear()
        for sent in self._sent:
            sent.clear()
        self._counters.buffered_bytes = 0
        return self._executor.close(timeout)

    def _has_next(self) -> bool:
        return self._head in self._ready if self._limits.in_order else bool(self._ready)

    def _wait(self, plan: Plan) -> bool:
        """Block until a result can be delivered. False if none will come."""
        limits, heard_at = self._limits, time.monotonic()
        is_patient = limits.timeout is None and limits.sample_timeout is None
        warn_at = heard_at + supervisor.LONG_WAIT_SECONDS if is_patient else math.inf
        while not self._has_next():
            self._woken = False
            # An idle worker whose results wait behind the head is ahead, and can wait for a whole order.
            if self._waiting or not (self._ready or all(self._sent)):
                self._dispatch(plan)
            else:
                self._refill(plan)
            if self._plan is not plan or (plan.exhausted and not self._ahead and not self._waiting):
                return False
            now = time.monotonic()
            give_up_at = math.inf if limits.timeout is None else heard_at + limits.timeout
            if now >= give_up_at:
                self._midway = False
                raise self._supervisor.timed_out(plan)
            if now >= warn_at:
                warn_at = math.inf
                if any(self._sent):
                    self._supervisor.warn_of_long_wait(plan)
            self._sleep(min(give_up_at, warn_at, self._supervisor.kill_stuck(now)) - now)
            if self._collect(plan):
                heard_at = time.monotonic()
        return True

    def _sleep(self, seconds: float) -> None:
        # `wake` sets its flag and then reads ours; we do the reverse, so one of us sees the other.
        self._sleeping, self._midway = True, False
        try:
            if not self._woken:
                self._executor.sleep(None if seconds == math.inf else max(0.0, seconds))
        finally:
            self._sleeping = False
        self._midway = True

    def _collect(self, plan: Plan) -> bool:
        """Take in what has arrived. True if there was a result."""
        before, events = len(self._ready), self._executor.collect()
        self._collected_at = time.monotonic()
        for event in events:
            if isinstance(event, Death):
                self._recover(event, plan)
            elif event.round == self._rounds[event.worker]:
                self._accept(event, plan)
        if events:
            self._saturated = False
            self._window.update()
            self._counters.buffered_bytes = self._ready_bytes
        return len(self._ready) > before

    def _accept(self, reply: Reply, plan: Plan) -> None:
        worker = reply.worker
        for result in reply.results:
            task = self._sent[worker].pop(result.ticket)
            self._ready[task.ticket] = (task, worker, result)
            self._ready_bytes += result.nbytes
            self._window.measured(result.seconds, result.nbytes)
            self._counters.worked(worker, result.started, result.seconds)
            plan.arrived(task, worker, result.note)
        self._supervisor.fruitless[worker] = 0
        if reply.handed_back:
            self._take_back(worker)

    def _recover(self, death: Death, plan: Plan) -> None:
        worker = death.worker
        if failed := self._supervisor.judge(death, plan):
            task, error = failed
            del self._sent[worker][task.ticket]
            self._ready[task.ticket] = (task, worker, Result(task.ticket, None, error, None, 0.0, 0.0, 0))
        self._counters.restarts += 1
        try:
            self._executor.replace(worker)
        except OSError as error:
            raise StokerError(f"{death.cause} No replacement could be started: {error}") from error
        self._take_back(worker)
        self._executor.send(worker, Begin(plan.setup(worker)))

    def _take_back(self, worker: int) -> None:
        sent = self._sent[worker]
        self._ahead -= len(sent)
        self._waiting = deque(sorted([*sent.values(), *self._waiting], key=lambda task: task.ticket))
        sent.clear()
        self._new_round(worker)

    def _new_round(self, worker: int) -> None:
        self._rounds[worker] += 1
        self._executor.cancel(worker, self._rounds[worker])
        self._saturated = False

    def _refill(self, plan: Plan) -> None:
        if not self._saturated and self._window.size - self._ahead >= self._window.refill:
            self._dispatch(plan)

    def _dispatch(self, plan: Plan, most: float = math.inf) -> None:
        window, waiting = self._window, self._waiting
        room = min(most, window.size - self._ahead)
        if self._ready_bytes >= window.max_bytes:
            room = min(room, len(self._sent) - self._ahead)
        if waiting and waiting[0].ticket == self._head and self._limits.in_order:
            room = max(room, 1)  # nothing can leave the window before this one
        if room <= 0:
            return
        hungry = window.depth - window.order_size
        free = [(len(sent), worker) for worker, sent in enumerate(self._sent) if len(sent) <= max(0, hungry)]
        heapq.heapify(free)
        handed: dict[int, list[Task]] = {}
        while room > 0 and (waiting or self._take(plan)):
            worker = waiting[0].lane
            if worker is None:
                if not free:
                    self._saturated = True
                    break
                load, worker = heapq.heappop(free)
                if load + 1 < window.depth:
                    heapq.heappush(free, (load + 1, worker))
            handed.setdefault(worker, []).append(waiting.popleft())
            room -= 1
        for worker, tasks in handed.items():
            self._send(worker, tasks)

    def _take(self, plan: Plan) -> bool:
        task = plan.take()
        if task is None:
            return False
        task.ticket = self._tickets
        self._tickets += 1
        self._waiting.append(task)
        return True

    def _send(self, worker: int, tasks: list[Task]) -> None:
        window, sent = self._window, self._sent[worker]
        if not sent:
            self._supervisor.busy_since[worker] = time.monotonic()
        self._ahead += len(tasks)
        # An even split, so that a remainder does not travel alone.
        most = math.ceil(len(tasks) / max(1, len(tasks) // window.order_size))
        orders: list[list[Task]] = []
        for task in tasks:
            sent[task.ticket] = task
            if orders and len(orders[-1]) < most and not task.deaths and not orders[-1][0].deaths:
                orders[-1].append(task)
            else:
                orders.append([task])
        for order in orders:
            first, payloads = order[0], [(task.ticket, task.payload) for task in order]
            seconds = window.seconds_limit if first.lane is None else math.inf
            message = Order(self._rounds[worker], payloads, len(first.deaths), window.byte_limit, seconds)
            self._executor.send(worker, message)
