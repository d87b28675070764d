"""The main function of a worker process."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress

import psutil

from stoker.call_context import this_thread
from stoker.engine.background import start_thread
from stoker.engine.process.board_file import BoardFile, record_crashes
from stoker.engine.process.lifeline import die_with_trainer
from stoker.engine.process.sockets import keep_private
from stoker.engine.process.thread_limits import limit_threads
from stoker.engine.protocol import Begin, Order, Reply, Result
from stoker.engine.worker import ProcessWorker
from stoker.fetch.job import Board, Job, Phase, Seat
from stoker.transport import parcel
from stoker.transport.channel import Channel

GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGXFSZ + 1) - 1
_HOLD_SECONDS = 0.02
_MEMORY_SECONDS = 0.05
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def outlive_group_signals() -> None:
    """The trainer decides when workers stop. A handler, unlike SIG_IGN, is not inherited across exec."""
    signal.set_wakeup_fd(-1)
    for number in GROUP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)


def main(connection: socket.socket, job: Job | parcel.Contents, worker_id: int, num_workers: int) -> None:
    # Collecting inherited objects would copy their pages and run the trainer's finalizers here.
    gc.freeze()
    gc.enable()
    outlive_group_signals()
    this_thread.context, this_thread.background = None, False
    keep_private(connection).setblocking(True)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 4)
    if not descriptors:
        return
    lifeline, stack = (keep_private(socket.socket(fileno=descriptor)) for descriptor in descriptors[:2])
    board = BoardFile(descriptors[2]).board
    die_with_trainer(lifeline)
    record_crashes(descriptors[2])
    faulthandler.register(STACK_SIGNAL, stack.fileno(), all_threads=True)
    board.begin(-1, Phase.STARTING, time.monotonic())
    board.note_memory(psutil.Process().memory_info().rss)
    start_thread("progress", _refresh_on_request, stack.dup(), board)
    tune_process()

    def load_job() -> Job:
        loaded: Job = parcel.read(descriptors[3], job) if isinstance(job, parcel.Contents) else job
        limit_threads(rescan=loaded is not job)  # a forked worker has the trainer's scan
        return loaded

    channel = Channel(connection)
    seat = Seat(worker_id, num_workers, True, board, channel.arena.allocate, channel.arena)
    try:
        _serve(channel, ProcessWorker(load_job, seat, channel.arena.place), seat)
    finally:
        # These stay open until the process ends: closing the lifeline's twin is how it gets killed.
        lifeline.detach()
        stack.detach()
        connection.close()


def _serve(channel: Channel, worker: ProcessWorker, seat: Seat) -> None:
    courier = _Courier(channel, seat.worker_id)
    messages: deque[Begin | Order] = deque()
    process, measured = psutil.Process(), time.monotonic()
    while True:
        # Reading even while there is work picks up the blocks that the trainer has returned.
        messages.extend(channel.receive(block=not messages))
        if channel.ended:
            worker.close()
            return
        message = messages.popleft() if messages else None
        if isinstance(message, Begin):
            worker.begin(message)
        elif message is not None:
            if message.deaths or time.monotonic() - measured > _MEMORY_SECONDS:
                seat.board.note_memory(process.memory_info().rss)
                measured = time.monotonic()
            courier.open(message)
            courier.send(handed_back=worker.serve(message, courier.hold, messages[0] if messages else None))
            worker.rest()
        del message


class _Courier:
    """Sends an order's results in one reply, but does not let a slow task hold back those before it."""

    def __init__(self, channel: Channel, worker_id: int) -> None:
        self._channel, self._worker_id = channel, worker_id
        self._lock = threading.Lock()
        self._held: list[Result] = []
        self._round = 0
        self._expected = 0
        self._replies = 0
        self._holding = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self, order: Order) -> None:
        self._round, self._expected = order.round, len(order.tasks)

    def hold(self, result: Result) -> None:
        with self._lock:
            self._held.append(result)
        self._expected -= 1
        if self._expected and not self._holding.is_set():
            self._thread = self._thread or start_thread("courier", self._send_overdue)
            self._holding.set()

    def send(self, *, handed_back: bool = False) -> None:
        with self._lock:
            held, self._held = self._held, []
            if held or handed_back:
                self._replies += 1
                self._channel.send(Reply(self._worker_id, self._round, held, handed_back), block=True)

    def _send_overdue(self) -> None:
        while self._holding.wait():
            replies = self._replies
            time.sleep(_HOLD_SECONDS)
            if replies == self._replies:
                self._holding.clear()
                with suppress(OSError):  # the worker is closing
                    self.send()


def _refresh_on_request(requests: socket.socket, board: Board) -> None:
    with suppress(OSError):
        while requests.recv(1):
            board.refresh()


def tune_process() -> None:
    if sys.platform != "linux":
        return
    with suppress(OSError):
        # A worker that is woken with an order should not take the core from the trainer that sent it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        # Otherwise glibc returns each sample's memory to the system, and faults it in for the next.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
