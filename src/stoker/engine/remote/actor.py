"""A worker as a Ray actor. Ray runs its calls one at a time, in order, on the main thread."""

from __future__ import annotations

import atexit
import faulthandler
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from stoker.engine.background import start_thread
from stoker.engine.process import board_file
from stoker.engine.process.child import STACK_SIGNAL, tune_process
from stoker.engine.process.thread_limits import limit_threads
from stoker.engine.protocol import Begin, Order
from stoker.engine.remote import built, witness
from stoker.engine.remote.courier import Courier
from stoker.engine.remote.messages import Answer, Hello, Parcel
from stoker.engine.remote.pool import Pool
from stoker.engine.worker import ProcessWorker
from stoker.fetch.failure import Failure
from stoker.fetch.job import Job, Phase, Seat
from stoker.observe.monitor import Monitor, watch_from_outside
from stoker.observe.outside import OutsideWatcher
from stoker.transport.arena import Arena, Loan
from stoker.transport.codec import as_bytes
from stoker.transport.names import Peer

_WITNESS_SECONDS = 15.0
_MEMORY_SECONDS = 0.05


class StokerWorker:
    def __init__(self, trainers_path: list[str]) -> None:
        # Where the file system is shared, the trainer's modules are found without further ado.
        sys.path += [entry for entry in trainers_path if entry not in sys.path and os.path.isdir(entry)]
        self._folder = folder = Path(tempfile.mkdtemp(prefix="stoker-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)  # in case no witness comes
        file = os.open(folder / witness.BOARD, os.O_RDWR | os.O_CREAT)
        os.write(file, bytes(board_file.SIZE))
        self._board = board_file.BoardFile(file).board
        board_file.record_crashes(file)
        stack = os.open(folder / witness.STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(STACK_SIGNAL, stack, all_threads=True)
        os.mkfifo(folder / witness.REQUESTS)
        self._is_watched = threading.Event()
        start_thread("progress", self._refresh_on_request, os.open(folder / witness.REQUESTS, os.O_RDWR))
        tune_process()
        self._pool, self._arena, self._courier = Pool(), Arena(), Courier()
        self._loans: list[Loan] = []  # the last answer's buffers, which Ray copies before the next call
        self._worker: ProcessWorker | None = None
        self._monitored: tuple[Any, OutsideWatcher] | None = None
        self._process, self._measured = psutil.Process(), 0.0
        self._board.begin(-1, Phase.STARTING, time.monotonic())

    def hello(self) -> Hello:
        import ray

        node = ray.get_runtime_context().get_node_id()
        return Hello(node, socket.gethostname(), os.getpid(), str(self._folder), time.monotonic())

    def meet(self, witness_actor: Any) -> None:
        self._courier.post = partial(witness_actor.post.remote, str(self._folder))

    def ask(self, question: Parcel) -> Any:
        """The result of calling it, or a Failure."""
        try:
            return self._load(question)()
        except Exception as error:
            return Failure.of(error, f"a Ray worker on {socket.gethostname()}")

    def open(
        self, job: Parcel, worker_id: int, num_workers: int, monitor: tuple[Monitor, int, int] | None
    ) -> None:
        self._board.begin(-1, Phase.STARTING, time.monotonic())
        seat = Seat(worker_id, num_workers, True, self._board, self._arena.allocate, self._arena)
        load_job: Callable[[], Job] = partial(self._load, job)
        self._worker = ProcessWorker(load_job, seat, self._arena.place, Peer.REMOTE)
        if monitor and not (self._monitored and self._monitored[0] == worker_id):
            self._stop_monitor()
            self._monitored = (worker_id, watch_from_outside(monitor[0], monitor[1], worker_id, monitor[2]))

    def begin(self, message: Begin) -> None:
        assert self._worker is not None
        self._worker.begin(Begin(self._pool.own(message.setup)))
        built.job_has_started()

    def serve(self, order: Order) -> Answer:
        assert self._worker is not None
        if order.deaths or time.monotonic() - self._measured > _MEMORY_SECONDS:
            self._board.note_memory(self._process.memory_info().rss)
            self._measured = time.monotonic()
        tasks = [(ticket, self._pool.own(payload)) for ticket, payload in order.tasks]
        self._arena.take_back(self._loans)
        self._courier.open(order)
        handed_back = self._worker.serve(order._replace(tasks=tasks), self._courier.hold)
        self._worker.rest()
        answer = self._courier.close(handed_back=handed_back)
        buffers = [b for result in answer.reply.results if result.value for b in result.value.buffers]
        self._loans = self._arena.lend([as_bytes(b.raw()) for b in buffers if type(b) is not bytearray])
        for descriptor in self._arena.new_descriptors():  # no other process maps them
            os.close(descriptor)
        return answer

    def release(self, *, for_good: bool = False) -> None:
        """Drop the job. Datasets from `cluster.dataset` stay."""
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        if for_good:
            self._stop_monitor()
            sys.stdout.flush()

    def _load(self, parcel: Parcel) -> Any:
        self._board.note_memory(self._process.memory_info().rss)
        limit_threads()
        loaded = parcel.open()
        limit_threads()  # those that it has brought in
        self._is_watched.wait(_WITNESS_SECONDS)  # it has been starting meanwhile
        self._is_watched.set()
        return loaded

    def _stop_monitor(self) -> None:
        monitored, self._monitored = self._monitored, None
        if monitored:
            monitored[1].close()

    def _refresh_on_request(self, requests: int) -> None:
        while os.read(requests, 1):
            self._is_watched.set()
            self._board.refresh()
