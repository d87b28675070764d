"""The thread executor, for work that waits or releases the GIL."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from functools import partial

from stoker.engine.protocol import Death, Job, Reply, Request, Result, StartPass, Watcher, WorkerEnv
from stoker.engine.status import Activity
from stoker.engine.worker import WorkerLoop
from stoker.interrupts import Bell
from stoker.resources import Deadline, ThreadPool


class ThreadExecutor:
    """Workers that are threads of the trainer's process. They share the job, and nothing is pickled."""

    message_seconds = 5e-5
    can_kill = False
    encodes = False

    def __init__(self, job: Job, num_workers: int, watcher: Watcher | None) -> None:
        self.num_workers, self.is_waiting = num_workers, False
        self._job, self._watcher = job, watcher
        self._workers: dict[int, tuple[WorkerLoop, ThreadPool]] = {}
        self._results: deque[tuple[int, int, Result | None]] = deque()  # None: the generation is handed back
        self._bell = Bell()
        self._closed = False

    def start_worker(self, worker: int) -> None:
        job, thread = self._job, ThreadPool(f"worker-{worker}")
        self._workers[worker] = (WorkerLoop(lambda: job, WorkerEnv(worker, self.num_workers)), thread)
        thread.run(partial(self._announce, worker, is_starting=True))

    def send(self, worker: int, message: StartPass | Request) -> None:
        if worker not in self._workers:
            self.start_worker(worker)
        loop, thread = self._workers[worker]
        thread.run(partial(self._serve, loop, message))

    def primed(self) -> None:
        pass

    def receive(self, timeout: float | None) -> list[Reply | Death]:
        if not self._results and timeout != 0:
            self.is_waiting = True
            self._bell.wait(timeout)
            self.is_waiting = False
        replies: list[Reply | Death] = []
        results: list[Result] = []
        source = None
        for _ in range(len(self._results)):
            worker, generation, result = self._results.popleft()
            if result is None or source != (worker, generation):
                source, results = (worker, generation), []
                replies.append(Reply(worker, generation, results, handed_back=result is None))
            if result is not None:
                results.append(result)
        return replies

    def wake(self) -> None:
        self._bell.ring()

    def cancel(self, worker: int, generation: int) -> None:
        if worker in self._workers:
            self._workers[worker][0].env.status.cancel_before(generation)

    def activity(self, worker: int) -> Activity | None:
        status = self._workers[worker][0].env.status
        status.refresh()
        return status.read()

    def stack(self, worker: int) -> str:
        return self._workers[worker][1].stack()

    def kill(self, worker: int) -> None:
        raise NotImplementedError("A thread cannot be killed.")

    def close(self, timeout: float | None) -> bool:
        was_closed, self._closed, deadline = self._closed, True, Deadline(timeout)
        for worker, (loop, thread) in () if was_closed else self._workers.items():
            self.cancel(worker, sys.maxsize)
            thread.run(partial(self._announce, worker, is_starting=False))
            thread.run(loop.close)
            thread.close(0)
        stopped = [thread.close(deadline.left()) for _, thread in self._workers.values()]
        self._results.clear()
        return all(stopped)

    def _announce(self, worker: int, *, is_starting: bool) -> None:
        if self._watcher:
            tell = self._watcher.watch if is_starting else self._watcher.unwatch
            tell(worker, os.getpid(), threading.get_native_id())

    def _serve(self, loop: WorkerLoop, message: StartPass | Request) -> None:
        if self._closed:
            return
        if isinstance(message, StartPass):
            loop.start_pass(message)
            return
        emit = partial(self._emit, loop.env.worker_id, message.generation)
        if loop.serve(message, emit):
            emit(None)
        loop.rest()

    def _emit(self, worker: int, generation: int, result: Result | None) -> None:
        if not self._closed:
            self._results.append((worker, generation, result))
            self._bell.ring()
