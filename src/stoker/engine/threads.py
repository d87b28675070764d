"""The thread executor, for work that waits or releases the GIL."""

from __future__ import annotations

import os
import queue
import sys
import threading
from collections import deque
from dataclasses import dataclass
from functools import partial

from stoker.engine.background import Deadline, join, stack_of, start_thread
from stoker.engine.protocol import Begin, Death, Order, Reply, Result, Watcher
from stoker.engine.worker import Worker
from stoker.fetch.job import Board, Job, Progress, Seat


@dataclass
class ThreadBackend:
    watcher: Watcher | None = None

    def start(self, job: Job, num_workers: int) -> ThreadExecutor:
        return ThreadExecutor(job, num_workers, self.watcher)

    def close(self, timeout: float | None) -> bool:
        return True


class ThreadExecutor:
    message_seconds = 5e-5
    can_kill = False
    encodes = False

    def __init__(self, job: Job, num_workers: int, watcher: Watcher | None) -> None:
        self.num_workers = num_workers
        self._watcher = watcher
        self._boards = [Board() for _ in range(num_workers)]
        self._inboxes: list[queue.SimpleQueue[Begin | Order | None]] = [
            queue.SimpleQueue() for _ in self._boards
        ]
        self._results: deque[tuple[int, int, Result | None]] = deque()  # None: the round is handed back
        self._bell = threading.Event()
        self._closed = False
        self._threads = [start_thread(f"worker-{n}", self._serve, job, n) for n in range(num_workers)]

    def _serve(self, job: Job, number: int) -> None:
        worker = Worker(lambda: job, Seat(number, self.num_workers, board=self._boards[number]))
        identity = (number, os.getpid(), threading.get_native_id())
        if self._watcher:
            self._watcher.watch(*identity)
        while (message := self._inboxes[number].get()) and not self._closed:
            if isinstance(message, Begin):
                worker.begin(message)
            else:
                if worker.serve(message, partial(self._emit, number, message.round)):
                    self._emit(number, message.round, None)
                worker.rest()
            del message
        if self._watcher:
            self._watcher.unwatch(*identity)
        worker.close()

    def _emit(self, worker: int, round_number: int, result: Result | None) -> None:
        if not self._closed:
            self._results.append((worker, round_number, result))
            self.wake()

    def send(self, worker: int, message: Begin | Order) -> None:
        self._inboxes[worker].put(message)

    def primed(self) -> None:
        pass

    def sleep(self, timeout: float | None) -> None:
        if not self._results:
            self._bell.wait(timeout)
        self._bell.clear()

    def collect(self) -> list[Reply | Death]:
        replies: list[Reply | Death] = []
        results: list[Result] = []
        source = None
        for _ in range(len(self._results)):
            worker, round_number, result = self._results.popleft()
            if result is None or source != (worker, round_number):
                source, results = (worker, round_number), []
                replies.append(Reply(worker, round_number, results, handed_back=result is None))
            if result is not None:
                results.append(result)
        return replies

    def wake(self) -> None:
        if not self._bell.is_set():
            self._bell.set()

    def cancel(self, worker: int, round_number: int) -> None:
        self._boards[worker].cancel_before(round_number)

    def progress(self, worker: int) -> Progress | None:
        return self._boards[worker].read()

    def stack(self, worker: int) -> str:
        self._boards[worker].refresh()
        return stack_of(self._threads[worker])

    def kill(self, worker: int) -> None:
        raise NotImplementedError("A thread cannot be killed.")

    def replace(self, worker: int) -> None:
        raise NotImplementedError("A thread does not die.")

    def close(self, timeout: float | None) -> bool:
        self._closed = True
        for board, inbox in zip(self._boards, self._inboxes, strict=True):
            board.cancel_before(sys.maxsize)
            inbox.put(None)
        deadline = Deadline(timeout)
        stopped = [join(thread, deadline.left()) for thread in self._threads]
        self._results.clear()
        return all(stopped)
