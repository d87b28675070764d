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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pickle import PickleBuffer
from typing import Any, NamedTuple

import psutil

from stoker.engine.background import start_thread
from stoker.engine.process import board_file
from stoker.engine.process.child import STACK_SIGNAL, _tune_process as tune_process
from stoker.engine.process.thread_limits import limit_threads
from stoker.engine.protocol import Begin, Order, Result
from stoker.engine.remote import witness
from stoker.engine.remote.pool import Pool, out_of_band
from stoker.engine.worker import ProcessWorker
from stoker.fetch.failure import Failure
from stoker.fetch.job import Job, Phase, Seat
from stoker.observe.monitor import Monitor, watch_from_outside
from stoker.observe.outside import OutsideWatcher
from stoker.transport.names import Peer
from stoker.transport.parcel import pickle_job, unpickle_job

_WITNESS_SECONDS = 15.0
_HOLD_SECONDS = 0.25
_MEMORY_SECONDS = 0.05


class Hello(NamedTuple):
    node: str
    host: str
    pid: int
    folder: str
    clock: float  # the worker's time.monotonic()


class Answer(NamedTuple):
    """An order's results from its first on, so one that comes later repeats an earlier one."""

    first_ticket: int
    round: int
    results: list[Result]
    handed_back: bool
    clock: float


class Parcel(NamedTuple):
    """An object that Ray does not look into, so that a failure to unpickle it is ours to explain."""

    body: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, value: object) -> Parcel:
        try:
            body, buffers, _ = pickle_job(value, Peer.REMOTE)
        except Exception as error:
            raise TypeError(
                f"What Ray workers run must be pickled, which failed: {error}. "
                "Open files, locks and connections inside each worker, as cluster.dataset() does."
            ) from error
        return cls(body, [PickleBuffer(buffer) for buffer in buffers])

    def open(self) -> Any:
        with _explaining_imports():
            # Copies, since the object store is read-only and a dataset may write to its arrays.
            return unpickle_job(self.body, [Pool().copy(buffer) for buffer in self.buffers], [])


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
        self._pool, self._courier = Pool(), _Courier()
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
        seat = Seat(worker_id, num_workers, True, self._board, self._pool.allocate)
        load_job: Callable[[], Job] = partial(self._load, job)
        self._worker = ProcessWorker(load_job, seat, self._pool.place, Peer.REMOTE)
        if monitor and not (self._monitored and self._monitored[0] == worker_id):
            self._stop_monitor()
            self._monitored = (worker_id, watch_from_outside(monitor[0], monitor[1], worker_id, monitor[2]))

    def begin(self, message: Begin) -> None:
        assert self._worker is not None
        self._worker.begin(Begin(self._pool.own(message.setup)))

    def serve(self, order: Order) -> Answer:
        assert self._worker is not None
        if order.deaths or time.monotonic() - self._measured > _MEMORY_SECONDS:
            self._board.note_memory(self._process.memory_info().rss)
            self._measured = time.monotonic()
        tasks = [(ticket, self._pool.own(payload)) for ticket, payload in order.tasks]
        self._courier.open(order)
        handed_back = self._worker.serve(order._replace(tasks=tasks), self._courier.hold)
        self._worker.rest()
        return self._courier.close(handed_back=handed_back)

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


class _Courier:
    """Gathers an order's results, and does not let a slow task hold back those before it."""

    def __init__(self) -> None:
        self.post: Callable[[Answer], object] | None = None  # to the trainer, by way of the witness
        self._answer: Answer | None = None
        self._expected = 0
        self._holding = threading.Event()
        start_thread("courier", self._post_overdue)

    def open(self, order: Order) -> None:
        self._answer, self._expected = (
            Answer(order.tasks[0][0], order.round, [], False, 0.0),
            len(order.tasks),
        )

    def hold(self, result: Result) -> None:
        assert self._answer is not None
        self._answer.results.append(result._replace(value=out_of_band(result.value)))
        self._expected -= 1
        if self._expected and not self._holding.is_set():
            self._holding.set()

    def close(self, *, handed_back: bool) -> Answer:
        answer, self._answer = self._answer, None
        assert answer is not None
        return answer._replace(handed_back=handed_back, clock=time.monotonic())

    def _post_overdue(self) -> None:
        while self._holding.wait():
            self._holding.clear()
            before = self._held()
            time.sleep(_HOLD_SECONDS)
            answer, is_stalled = self._answer, self._held() == before
            if answer and answer.results and is_stalled and self.post:
                self.post(answer._replace(results=answer.results[:], clock=time.monotonic()))
            del answer

    def _held(self) -> tuple[int, int] | None:
        answer = self._answer
        return answer and (answer.first_ticket, len(answer.results))


@contextmanager
def _explaining_imports() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error} on the Ray node {socket.gethostname()}. Install it on every node, or send it with "
            'actor_options={"runtime_env": ...} or ray.init(runtime_env={"py_modules": [...]}).',
            name=error.name,
        ) from error
