"""What the scheduler, its plan and its executor say to each other.

Plan --Task--> Scheduler --Begin, Order--> Executor --> worker (engine.worker runs a Job)
Plan <-Result- Scheduler <--Reply, Death-- Executor <-- worker
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from stoker.fetch.job import Job, Progress
from stoker.transport.rows import Rows, from_rows, to_rows


class Task:
    """One piece of work. With a `lane`, only that worker may do it, in the order given."""

    __slots__ = ("deaths", "lane", "payload", "position", "ticket")

    def __init__(self, payload: Any, lane: int | None = None, position: Any = None) -> None:
        self.payload = payload  # goes to the worker
        self.lane = lane
        self.position = position  # stays in the trainer
        self.ticket = -1  # the scheduler's running number
        self.deaths: tuple[Loss, ...] = ()


class Begin(NamedTuple):
    setup: Any


class Order(NamedTuple):
    """Tasks for one worker, answered by one Reply or more."""

    round: int  # orders of an earlier round are void
    tasks: list[tuple[int, Any]]  # ticket and payload
    deaths: int  # workers that the first task has killed
    byte_limit: float  # after a larger result, the worker hands back everything else of this round
    seconds_limit: float  # likewise once the order has taken this long

    def __reduce__(self) -> tuple[Any, ...]:
        tickets, payloads = zip(*self.tasks, strict=True)
        return _order, (self.round, tickets, to_rows(payloads), *self[2:])


def _order(round_number: int, tickets: tuple[int, ...], payloads: Rows, *rest: Any) -> Order:
    return Order(round_number, list(zip(tickets, from_rows(*payloads), strict=True)), *rest)


class Result(NamedTuple):
    ticket: int
    value: Any  # a transport.codec.Packed from a worker in another process
    error: Any  # the exception; from another process, a fetch.failure.Failure
    note: Any
    started: float
    seconds: float
    nbytes: int


class Reply(NamedTuple):
    worker: int
    round: int
    results: list[Result]
    handed_back: bool = False  # nothing more of this round will be done

    def __reduce__(self) -> tuple[Any, ...]:
        columns: list[Any] = list(zip(*self.results, strict=True))
        for nested in _NESTED if columns else ():
            columns[nested] = to_rows(columns[nested])
        return _reply, (self.worker, self.round, columns, self.handed_back)


_NESTED = (Result._fields.index("value"), Result._fields.index("note"))


def _reply(worker: int, round_number: int, columns: list[Any], handed_back: bool) -> Reply:
    for nested in _NESTED if columns else ():
        columns[nested] = from_rows(*columns[nested])
    return Reply(worker, round_number, from_rows(Result, zip(*columns, strict=True)), handed_back)


@dataclass(frozen=True)
class Death:
    worker: int
    cause: str  # a sentence, as in "DataLoader worker (pid 7) is killed by signal: Killed (SIGKILL)."
    progress: Progress | None  # None where nothing can be known
    hopeless: bool = False  # a replacement would fare no better
    stack: str = ""  # where it crashed, if it could say


class Loss(NamedTuple):
    """A death that is charged to a task."""

    cause: str
    progress: Progress | None


class Executor(Protocol):
    """A set of workers that run one job. Only `wake` may be called from a second thread."""

    num_workers: int
    message_seconds: float  # what a message costs; orders are sized to dwarf it
    can_kill: bool
    encodes: bool  # its workers are `engine.worker.ProcessWorker`s

    def send(self, worker: int, message: Begin | Order) -> None:
        """Never waits for the worker."""

    def primed(self) -> None:
        """The first orders are out: finish the set-up that was not to delay them."""

    def sleep(self, timeout: float | None) -> None:
        """Return once `collect` may have something, or on `wake`. Safe to interrupt."""

    def collect(self) -> list[Reply | Death]:
        """What has arrived, in each worker's own order. Never blocks."""

    def wake(self) -> None: ...

    def cancel(self, worker: int, round_number: int) -> None:
        """Best effort: have the worker skip orders of earlier rounds."""

    def progress(self, worker: int) -> Progress | None: ...

    def stack(self, worker: int) -> str:
        """The worker's Python stack, or why there is none. Returns within about a second."""

    def kill(self, worker: int) -> None:
        """Kill a stuck worker; `collect` then reports its Death."""

    def replace(self, worker: int) -> None:
        """Start a worker with the job as it first was, in place of one that died."""

    def close(self, timeout: float | None) -> bool:
        """Stop the workers; True if all are gone. It may be called again."""


class Watcher(Protocol):
    """Told which processes and threads are workers."""

    def watch(self, worker: int, pid: int, thread_id: int | None = None) -> None: ...

    def unwatch(self, worker: int, pid: int, thread_id: int | None = None) -> None: ...


class Backend(Protocol):
    """Where a loader's or a stage's workers run. It outlives the executors that it starts."""

    def start(self, job: Job, num_workers: int) -> Executor: ...

    def close(self, timeout: float | None) -> bool: ...


class Plan(Protocol):
    """The work that one pass still owes."""

    @property
    def exhausted(self) -> bool:
        """No more tasks will come."""

    def take(self) -> Task | None:
        """The next task, or None if there is none yet; then call the scheduler's `wake` once there is."""

    def setup(self, worker: int) -> Any:
        """What `Runner.begin` needs to go on after the results that have arrived from this worker."""

    def arrived(self, task: Task, worker: int, note: Any) -> None:
        """A worker finished a task. Called in each worker's own order, perhaps long before delivery."""

    def describe(self, task: Task, progress: Progress | None) -> str:
        """Where a worker was in a task, as in "index 7"."""

    def give_up(self, task: Task, error: Exception) -> bool:
        """The task has used up its retries. True to try again, having changed its payload or deaths."""


class Done(NamedTuple):
    """A task as it is delivered."""

    task: Task
    worker: int
    value: Any
    error: BaseException | None
    note: Any
    seconds: float  # the worker's time on it, encoding included
