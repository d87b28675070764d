"""What the parts of the engine say to each other. The engine knows nothing of datasets.

    Plan --Task---> Scheduler --StartPass, Request--> Executor --> WorkerLoop --payload--> Runner
    Plan <-Result-- Scheduler <-----Reply, Death----- Executor <-- WorkerLoop <--Result--- Runner

A loader or a pipeline's `map` supplies the two ends: a `Plan` in the trainer, and a `Job` for the workers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from stoker.engine.capacity import Capacity
from stoker.engine.status import Activity, WorkerStatus
from stoker.transport.arena import Arena
from stoker.transport.names import Peer


class Task(NamedTuple):
    """One piece of work, such as a batch."""

    payload: Any  # goes to the worker
    worker: int | None = None  # the one to do it, in the order given; in a plan that is not pinned, a wish
    position: Any = None  # stays in the trainer, for the plan


@dataclass(slots=True, eq=False)
class Result:
    """What came of one task. The same type goes from the runner all the way to `__next__`.

    A runner sets the first four fields and `where`, its worker the numbers, and the scheduler the last two.
    """

    value: Any = None  # it and `error` are encoded while they travel between processes
    error: Any = None
    meta: Any = None  # for the plan: small, and None if there is nothing to say
    timings: Any = None  # for `stats()`
    seq: int = -1  # the task's number in its scheduler
    started: float = 0.0
    seconds: float = 0.0
    nbytes: int = 0
    where: object = ""  # its str() says what was loaded, as in "index 7", for the message of an error
    task: Task = field(init=False, repr=False)
    worker: int = field(init=False, repr=False)

    # What crosses to another process, in the order of the constructor's arguments.
    SENT = ("value", "error", "meta", "timings", "seq", "started", "seconds", "nbytes")


class StartPass(NamedTuple):
    """Tells a worker where to go on from. It applies to the requests after it."""

    config: Any


class Request(NamedTuple):
    """Tasks for one worker, answered by one `Reply` or more. Cheap tasks travel several to a request."""

    generation: int  # it rises whenever the scheduler takes a worker's tasks back, which voids the earlier
    seqs: Sequence[int]
    payloads: Any
    deaths: int  # workers that the first task has killed
    byte_limit: float  # after a larger result, the worker hands back the rest of this generation
    seconds_limit: float  # likewise once the request has taken this long


class Reply(NamedTuple):
    """Results from one worker, in the order of its requests."""

    worker: int
    generation: int
    results: list[Result]
    handed_back: bool = False  # nothing more of this generation will be done


@dataclass(frozen=True)
class Death:
    """The report that a worker has ended."""

    worker: int
    cause: str  # a sentence, as in "DataLoader worker (pid 7) is killed by signal: Killed (SIGKILL)."
    activity: Activity | None  # None where nothing can be known
    is_fatal: bool = False  # a replacement would die too
    stack: str = ""  # where it crashed, if it could say


@dataclass
class WorkerEnv:
    """What the engine gives a job in one worker."""

    worker_id: int = 0
    num_workers: int = 1
    own_process: bool = False  # the global generators and torch's worker info are this worker's alone
    status: WorkerStatus = field(default_factory=WorkerStatus)
    arena: Arena | None = None  # memory that reaches the trainer without a copy
    peer: Peer = Peer.FORKED  # how the trainer is related to a worker process


class Runner(Protocol):
    """A job as it runs in one worker. Its methods are called on one thread."""

    def start_pass(self, config: Any) -> None:
        """Start a pass, or take over a dead worker's. If it raises, each task of the pass gets the error."""

    def expect(self, payloads: Sequence[Any]) -> None:
        """These tasks come next, unless they are cancelled. A runner may start on them early."""

    def run(self, payload: Any, deaths: int) -> Result:
        """Do one task, which has killed `deaths` workers so far."""

    def close(self) -> None: ...


class Job(Protocol):
    """What workers do. Each worker process inherits or unpickles it, and worker threads share it."""

    def open(self, env: WorkerEnv) -> Runner: ...


class Executor(Protocol):
    """Workers that run one job: threads, processes or Ray actors. Only `wake` is for a second thread.

    Its threads and its open files must not keep the job alive, or a loader whose `collate_fn` refers back
    to it would never be collected. The scheduler holds the job.
    """

    num_workers: int
    message_seconds: float  # what a message costs; requests are sized to dwarf it
    can_kill: bool
    encodes: bool  # its workers are `EncodingLoop`s
    is_waiting: bool  # see `stoker.interrupts`

    def send(self, worker: int, message: StartPass | Request) -> None:
        """Never waits for the worker."""

    def primed(self) -> None:
        """The first requests are out: finish the set-up that was not to delay them."""

    def receive(self, timeout: float | None) -> list[Reply | Death]:
        """What has arrived, in each worker's own order. With nothing, it first waits for that or `wake`."""

    def wake(self) -> None: ...

    def cancel(self, worker: int, generation: int) -> None:
        """Best effort: have the worker skip the requests of earlier generations."""

    def activity(self, worker: int) -> Activity | None:
        """The worker's status as it stands. It also asks for a `refresh`, which a later call shows."""

    def stack(self, worker: int) -> str:
        """The worker's Python stack, or why there is none. Returns within about a second."""

    def kill(self, worker: int) -> None:
        """Kill a stuck worker; `receive` then reports its death."""

    def start_worker(self, worker: int) -> None:
        """Start a worker with the job as it first was, under a number that no live worker has."""

    def close(self, timeout: float | None) -> bool:
        """Stop the workers; True if all are gone. It may be called again."""


class Resizable(Executor, Protocol):
    """An executor whose workers can be added, by `start_worker`, and retired: processes or Ray actors."""

    def retire(self, worker: int) -> None:
        """Stop the highest-numbered worker without waiting for it. Nothing more is heard from it."""

    def capacity(self, bytes_ahead: int) -> Capacity | None:
        """Measure the workers, of which each may load that much ahead. It is slow, and for any thread."""


class Watcher(Protocol):
    """A monitor, which is told which processes and threads are workers."""

    def watch(self, worker: int, pid: int, thread_id: int | None = None) -> None: ...

    def unwatch(self, worker: int, pid: int, thread_id: int | None = None) -> None: ...


class Plan(Protocol):
    """The work that one pass still owes."""

    is_pinned: bool  # its tasks name their worker
    exhausted: bool  # no more tasks will come

    def take(self, most: int) -> list[Task]:
        """The next tasks.

        After fewer than `most`, the plan is not asked again until it calls the scheduler's `wake` or `feed`.
        """

    def pass_config(self, worker: int) -> Any:
        """What `Runner.start_pass` needs to go on after the results that have arrived from this worker."""

    def arrived(self, results: list[Result]) -> None:
        """Results of one worker, in its own order and still encoded, perhaps long before their delivery."""

    def describe(self, task: Task, activity: Activity | None, deaths: int) -> str:
        """Where a worker was in a task, as in "index 7"."""

    def retry(self, task: Task, deaths: list[Activity | None], error: Exception) -> Task | None:
        """The task has used up its retries. Returns None to fail it, or what to try instead.

        Another task than the one given starts again with no deaths.
        """


class NextPass(Protocol):
    """A guess at the pass after the present one, for workers that have run out of tasks."""

    def guess(self, plan: Plan) -> Plan | None:
        """What will probably follow `plan`. Its tasks leave no trace, and any worker can do them."""

    def confirm(self, guessed: Plan, plan: Plan) -> bool:
        """Whether `plan` begins with the very tasks that `guessed` has given. If so, they count as taken."""
