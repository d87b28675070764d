"""The contract between the engine and the work that it runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.transport.arena import Arena


class Phase(IntEnum):
    BOOTING = 0
    STARTING = 1
    IDLE = 2
    FETCHING = 3
    COLLATING = 4
    TRANSFORMING = 5
    SENDING = 6


class Progress(NamedTuple):
    """Where a worker was last seen."""

    phase: Phase
    ticket: int  # the task, or -1
    slot: int  # the sample within it, or -1 if samples are not being marked
    since: float  # time.monotonic() of the last mark
    memory: int  # resident bytes, or 0


class Board:
    """A worker's latest progress, in cells that outlive the worker when they are shared memory."""

    CELLS = 6
    _PHASE, _TICKET, _SLOT, _SINCE, _MEMORY, _ROUND = range(CELLS)

    def __init__(self, cells: MutableSequence[float] | None = None) -> None:
        self._cells = [0.0] * self.CELLS if cells is None else cells
        # Where samples are too cheap to mark, this finds the present one when somebody asks.
        self.find_slot: Callable[[], int] | None = None

    def begin(self, ticket: int, phase: Phase, now: float) -> None:
        cells = self._cells
        cells[3], cells[2], cells[1], cells[0] = now, -1, ticket, phase

    def enter(self, phase: Phase) -> float:
        """Mark a new phase of the present task, and return the time."""
        cells, now = self._cells, time.monotonic()
        cells[3], cells[2], cells[0] = now, -1, phase
        return now

    def sample(self, slot: int) -> float:
        """Mark the start of a sample, and return the time."""
        cells = self._cells
        cells[3] = now = time.monotonic()
        cells[2] = slot
        return now

    def fetch_each(self, dataset: Any, indices: Iterator[Any], first_slot: int, samples: list[Any]) -> None:
        """Append samples, marking each as `sample` does, at a fraction of its cost."""
        cells, marks = self._cells, zip(indices, iter(time.monotonic, None), count(first_slot), strict=False)
        for index, cells[3], cells[2] in marks:
            samples.append(dataset[index])

    def allow(self, seconds: float) -> None:
        """Give the present step longer, because it does many samples in one call."""
        self._cells[self._SINCE] += seconds

    def note_memory(self, resident_bytes: int) -> None:
        self._cells[self._MEMORY] = resident_bytes

    def cancel_before(self, round_number: int) -> None:
        """Called by the trainer: orders of earlier rounds are not to be started."""
        self._cells[self._ROUND] = round_number

    def is_cancelled(self, round_number: int) -> bool:
        return round_number < self._cells[5]

    def refresh(self) -> None:
        """Called on another thread of the worker's process."""
        if find_slot := self.find_slot:
            self._cells[self._SLOT] = find_slot()

    def read(self) -> Progress:
        phase, ticket, slot, since, memory, _ = self._cells
        ticket = ticket if phase else -1  # nothing has been written yet
        return Progress(Phase(int(phase)), int(ticket), int(slot), since, int(memory))


@dataclass
class Seat:
    """What the engine gives a job in one worker."""

    worker_id: int = 0
    num_workers: int = 1
    own_process: bool = False  # the global generators and worker info are this worker's alone
    board: Board = field(default_factory=Board)
    # Memory that reaches the trainer without a copy, or None where there is none.
    allocate: Callable[[int], NDArray[np.uint8]] | None = None
    arena: Arena | None = None  # that memory's source, if its blocks are lent to the trainer


class Outcome(NamedTuple):
    """What one task gave."""

    value: Any = None  # with `Seat.arena` it may be encoded already, as a transport.codec.Packed
    error: BaseException | None = None
    note: Any = None  # for the plan: small, picklable, and delivered with an error too
    where: object = ""  # its str() says what raised the error, as in "index 7"


class Runner(Protocol):
    """A job as it runs in one worker. Its methods are called on one thread."""

    def begin(self, setup: Any) -> None:
        """Start a pass, or take over a dead worker's. If it raises, each task of the pass gets the error."""

    def expect(self, payloads: Sequence[Any]) -> None:
        """These tasks come next, unless they are cancelled; a runner may start on them early."""

    def run(self, payload: Any, deaths: int) -> Outcome:
        """Do one task, which has killed `deaths` workers so far. An exception is the task's error."""

    def close(self) -> None: ...


class Job(Protocol):
    """Inherited or unpickled by each worker process, and shared by worker threads."""

    def open(self, seat: Seat) -> Runner: ...
