"""A worker's side of the protocol, the same on a thread, in a process and on another machine."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from stoker.engine.protocol import Begin, Order, Result
from stoker.fetch.failure import Failure, annotate
from stoker.fetch.job import Job, Outcome, Phase, Runner, Seat
from stoker.transport.codec import Packed, Place, decode, encode
from stoker.transport.names import Peer
from stoker.transport.rows import are_simple
from stoker.transport.size import estimate_bytes

_ENCODED = (Packed, Failure)


class Worker:
    """Runs orders in the trainer's own process, so values and exceptions pass as they are."""

    def __init__(self, load_job: Callable[[], Job], seat: Seat) -> None:
        self._load_job = load_job
        self._seat = seat
        self._runner: Runner | None = None
        self._start_error: BaseException | None = None
        self._begin_error: BaseException | None = None
        self._handed_back = -1  # the latest round that is void for that reason

    def begin(self, message: Begin) -> None:
        board = self._seat.board
        board.begin(-1, Phase.STARTING, time.monotonic())
        self._begin_error = self._start_error
        try:
            if self._start_error is None:
                self._runner = self._runner or self._load_job().open(self._seat)
                self._runner.begin(self._unpack(message.setup))
        except BaseException as error:
            self._let_through(error)
            self._begin_error = error
            self._start_error = None if self._runner else error
        board.begin(-1, Phase.IDLE, time.monotonic())

    def serve(
        self, order: Order, emit: Callable[[Result], None], following: Begin | Order | None = None
    ) -> bool:
        """Run an order, emitting each result. True if the rest of its round is handed back.

        The caller marks the board idle once it has sent the results. `following` is the message
        after this one, if that has arrived.
        """
        board = self._seat.board
        if order.round <= self._handed_back or board.is_cancelled(order.round):
            return False
        clock, runner = time.monotonic, None if self._begin_error else self._runner
        opened, tasks = clock(), self._opened(order)
        if runner and not order.deaths:
            expected = [payload for _, payload in tasks if type(payload) is not _Raised]
            if isinstance(following, Order) and following.round == order.round and not following.deaths:
                expected += [payload for _, payload in following.tasks if type(payload) not in _ENCODED]
            self._attempt(runner.expect, expected)
        round_number, _, deaths, byte_limit, seconds_limit = order
        last, fetching = tasks[-1][0], Phase.FETCHING
        for ticket, payload in tasks:
            if board.is_cancelled(round_number):
                break
            started = clock()
            board.begin(ticket, fetching, started)
            if runner is None:
                outcome = Outcome(error=self._begin_error, where="start-up")
            elif type(payload) is _Raised:
                outcome = Outcome(error=payload.error)
            else:
                try:
                    outcome = runner.run(payload, deaths)
                except BaseException as error:
                    self._let_through(error)
                    outcome = Outcome(error=error)
            result = self._result(ticket, outcome, started)
            del outcome
            emit(result)
            is_late = started + result.seconds - opened > seconds_limit and ticket != last
            if is_late or result.nbytes > byte_limit:
                self._handed_back = round_number
                return True
        return False

    def rest(self) -> None:
        self._seat.board.begin(-1, Phase.IDLE, time.monotonic())

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

    def _opened(self, order: Order) -> list[tuple[int, Any]]:
        """The order's tasks, with each payload or what unpacking it raised."""
        return order.tasks

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            self._let_through(error)
            return _Raised(error)

    def _let_through(self, error: BaseException) -> None:
        """Raise what should end this worker instead of being a task's error."""

    def _unpack(self, payload: Any) -> Any:
        return payload

    def _result(self, ticket: int, outcome: Outcome, started: float) -> Result:
        error = None if outcome.error is None else annotate(outcome.error, str(outcome.where))
        nbytes = estimate_bytes(outcome.value)
        return Result(ticket, outcome.value, error, outcome.note, started, time.monotonic() - started, nbytes)


class ProcessWorker(Worker):
    """Runs orders made by `pack`, and encodes what comes of them."""

    def __init__(
        self, load_job: Callable[[], Job], seat: Seat, place: Place, peer: Peer = Peer.FORKED
    ) -> None:
        super().__init__(load_job, seat)
        self._place, self._peer = place, peer
        self._name = f"DataLoader worker process {seat.worker_id}"
        self._pid = os.getpid()

    def _let_through(self, error: BaseException) -> None:
        # Raised in the trainer, sys.exit() would end the run without a word. As a death it is reported.
        if isinstance(error, SystemExit) or os.getpid() != self._pid:
            raise error

    def _opened(self, order: Order) -> list[tuple[int, Any]]:
        tasks = list(order.tasks)
        for place, (ticket, payload) in enumerate(tasks):
            if type(payload) in _ENCODED:
                self._seat.board.begin(ticket, Phase.SENDING, time.monotonic())
                tasks[place] = (ticket, self._attempt(self._unpack, payload))
        return tasks

    def _unpack(self, payload: Any) -> Any:
        if isinstance(payload, Failure):
            raise payload.rebuild()
        return decode(payload) if type(payload) is Packed else payload

    def _result(self, ticket: int, outcome: Outcome, started: float) -> Result:
        value, error, note, where = outcome
        packed: Any = None
        failure = None
        if type(value) is Packed:
            packed = value
        elif error is None:
            self._seat.board.enter(Phase.SENDING)
            packed = self._attempt(encode, value, self._place, self._peer)
            if type(packed) is _Raised:
                packed, error, where = None, packed.error, f"pickling the result for {where or 'a task'}"
        if error is not None:
            failure = Failure.of(error, self._name, str(where))
        nbytes = packed.nbytes if packed else 0
        return Result(ticket, packed, failure, note, started, time.monotonic() - started, nbytes)


class _Raised:
    def __init__(self, error: BaseException) -> None:
        self.error = error


def pack(message: Begin | Order, place: Place, peer: Peer) -> Begin | Order:
    """Encode each payload apart, so that one that cannot travel fails only its own task."""

    def pack_one(payload: Any) -> Any:
        try:
            return payload if are_simple([payload]) else encode(payload, place, peer)
        except Exception as error:
            return Failure.of(error, "the trainer", "pickling a task for a worker")

    if isinstance(message, Begin):
        return Begin(pack_one(message.setup))
    if are_simple([payload for _, payload in message.tasks]):
        return message
    return message._replace(tasks=[(ticket, pack_one(payload)) for ticket, payload in message.tasks])


def unpack(result: Result) -> tuple[Any, BaseException | None]:
    """The value and the error of a ProcessWorker's result."""
    if result.error is not None:
        return None, result.error.rebuild() if isinstance(result.error, Failure) else result.error
    try:
        return decode(result.value), None
    except Exception as error:
        return None, annotate(error, "a worker's result, which could not be unpickled")
