"""A worker's side of the protocol, the same on a thread, in a process and on another machine."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from stoker.engine.failure import annotate
from stoker.engine.protocol import Job, Request, Result, Runner, StartPass, WorkerEnv
from stoker.engine.status import Phase
from stoker.interrupts import Bell
from stoker.resources import start_thread
from stoker.transport.size import estimate_bytes


class WorkerLoop:
    """Runs a job's tasks in the trainer's own process, so values and exceptions pass as they are."""

    def __init__(self, load_job: Callable[[], Job], env: WorkerEnv) -> None:
        self._load_job, self.env = load_job, env
        self._runner: Runner | None = None
        self._open_error: BaseException | None = None  # it lasts for good
        self._pass_error: BaseException | None = None  # it lasts until the next pass
        self._handed_back = -1  # the latest generation that is void for that reason

    def start_pass(self, message: StartPass) -> None:
        self.env.status.start(-1, Phase.STARTING)
        self._pass_error = self._open_error
        try:
            if self._open_error is None:
                self._runner = self._runner or self._load_job().open(self.env)
                self._runner.start_pass(self.config_of(message))
        except BaseException as error:
            self.let_through(error)
            self._pass_error = error
            self._open_error = None if self._runner else error
        self.rest()

    def serve(
        self, request: Request, emit: Callable[[Result], None], following: StartPass | Request | None = None
    ) -> bool:
        """Run a request, and emit each result. True if the rest of its generation is handed back.

        `following` is the message after this one, if that has arrived. Call `rest` once all is sent.
        """
        generation, seqs, _, deaths, byte_limit, seconds_limit = request
        status, runner = self.env.status, None if self._pass_error is not None else self._runner
        if generation <= self._handed_back or status.is_cancelled(generation):
            return False
        late_at = time.monotonic() + seconds_limit
        payloads, failed = self.payloads_of(request)
        if runner and not deaths and not failed:
            self._announce(runner, request, payloads, following)
        for seq, payload in zip(seqs, payloads, strict=True):
            if not (started := status.start(seq, Phase.FETCHING, generation)):
                break
            try:
                if runner is None:
                    result = Result(error=self._pass_error, where="start-up")
                elif seq in failed:
                    result = Result(error=failed[seq])
                else:
                    result = runner.run(payload, deaths)
            except BaseException as error:
                self.let_through(error)
                result = Result(error=error)
            self.prepare(result)
            now, nbytes = time.monotonic(), result.nbytes
            result.seq, result.started, result.seconds = seq, started, now - started
            emit(result)
            del result
            if nbytes > byte_limit or (now > late_at and seq != seqs[-1]):
                self._handed_back = generation
                return True
        return False

    def rest(self) -> None:
        self.env.status.start(-1, Phase.IDLE)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

    def config_of(self, message: StartPass) -> Any:
        return message.config

    def payloads_of(self, request: Request) -> tuple[Sequence[Any], dict[int, BaseException]]:
        """The payloads, and by `seq` the error of each that could not be unpickled."""
        return request.payloads, {}

    def preview(self, request: Request) -> Sequence[Any]:
        """The payloads of a later request, where getting them runs no code of the user's."""
        return self.payloads_of(request)[0]

    def prepare(self, result: Result) -> None:
        """Make a result ready to send, and measure it."""
        if result.error is not None:
            annotate(result.error, str(result.where))
        result.nbytes = estimate_bytes(result.value)

    def let_through(self, error: BaseException) -> None:
        """Raise what should end this worker instead of being a task's error."""

    def _announce(self, runner: Runner, request: Request, payloads: Sequence[Any], following: object) -> None:
        if isinstance(following, Request) and following.generation == request.generation:
            payloads = payloads if following.deaths else [*payloads, *self.preview(following)]
        try:
            runner.expect(payloads)
        except BaseException as error:  # the task itself will meet it again
            self.let_through(error)


class ReplyBatcher:
    """Gathers a request's results into one reply, but does not let a slow task hold back those before it.

    A thread sends what has been held for `hold_seconds`. Where no thread can be started, nothing is held.
    `send` takes the results and `handed_back`. If it raises on that thread, the results stay held.
    """

    def __init__(self, send: Callable[[list[Result], bool], None], hold_seconds: float) -> None:
        self._send, self._hold_seconds = send, hold_seconds
        self._lock = threading.Lock()
        self._held: list[Result] = []
        self._expected = self._replies = 0
        self._bell, self._is_timing = Bell(), False
        self._has_thread: bool | None = None

    def open(self, request: Request) -> None:
        self._expected = len(request.seqs)

    def hold(self, result: Result) -> None:
        with self._lock:
            self._held.append(result)
        self._expected -= 1
        if self._expected and not self._is_timing:
            self._start_timer()

    def flush(self, *, handed_back: bool = False) -> None:
        with self._lock:
            if self._held or handed_back:
                self._send(self._held, handed_back)
                self._held, self._replies = [], self._replies + 1

    def take(self) -> list[Result]:
        """What is held, for a worker whose last reply is a return value."""
        with self._lock:
            held, self._held, self._replies = self._held, [], self._replies + 1
        return held

    def _start_timer(self) -> None:
        if self._has_thread is None:
            try:
                self._has_thread = bool(start_thread("replies", self._flush_overdue))
            except RuntimeError:
                self._has_thread = False
        if self._has_thread:
            self._is_timing = True
            self._bell.ring()
        else:
            self.flush()

    def _flush_overdue(self) -> None:
        while True:
            self._bell.wait()
            while self._is_timing:
                replies = self._replies
                time.sleep(self._hold_seconds)
                if replies == self._replies:
                    self._is_timing = False
                    try:
                        self.flush()
                    except OSError:  # the worker's own thread sends them later, or reports the error
                        continue
