"""What a worker is doing, where the trainer can read it even after the worker has died."""

from __future__ import annotations

import time
from collections.abc import Callable, MutableSequence
from enum import IntEnum
from typing import NamedTuple

_PHASE, _SEQ, _SLOT, _STAMP, _MEMORY, _GENERATION = range(6)


class Phase(IntEnum):
    """The steps of a worker's life and of each task, in order."""

    BOOTING = 0
    STARTING = 1
    IDLE = 2
    FETCHING = 3
    COLLATING = 4
    TRANSFORMING = 5
    SENDING = 6


class Activity(NamedTuple):
    """One reading of a `WorkerStatus`. Two readings are equal if the worker has not moved on."""

    phase: Phase
    seq: int  # the task, or -1
    slot: int  # the sample's place in its batch; -n while one call does n samples, or none is marked
    stamp: float  # the worker's clock at its last mark
    memory: int  # resident bytes, or 0


class WorkerStatus:
    """A few numbers that a worker writes as it goes. For a process they are in shared memory."""

    CELLS = 6

    def __init__(self, cells: MutableSequence[float] | None = None) -> None:
        self._cells = [0.0] * self.CELLS if cells is None else cells
        # Where samples are too cheap to mark, this finds the present one when the trainer asks.
        self.find_slot: Callable[[], int] | None = None

    def start(self, seq: int, phase: Phase, generation: float = float("inf")) -> float:
        """Mark the start of a task, and return the time; 0 if that generation is cancelled."""
        cells, now = self._cells, time.monotonic()
        if generation < cells[_GENERATION]:
            return 0.0
        cells[_STAMP], cells[_SLOT], cells[_SEQ], cells[_PHASE] = now, -1, seq, phase
        return now

    def enter(self, phase: Phase, samples: int = 1) -> float:
        """Mark a new phase of the present task, and return the time."""
        cells, now = self._cells, time.monotonic()
        cells[_STAMP], cells[_SLOT], cells[_PHASE] = now, -samples, phase
        return now

    def sample(self, slot: int) -> float:
        """Mark the start of a sample, and return the time."""
        cells, now = self._cells, time.monotonic()
        cells[_STAMP], cells[_SLOT] = now, slot
        return now

    def note_memory(self, resident_bytes: int) -> None:
        self._cells[_MEMORY] = resident_bytes

    def cancel_before(self, generation: int) -> None:
        """Called by the trainer: tasks of earlier generations are not to be started."""
        self._cells[_GENERATION] = generation

    def is_cancelled(self, generation: int) -> bool:
        return generation < self._cells[_GENERATION]

    def refresh(self) -> None:
        """Called on another thread of the worker's process."""
        if find_slot := self.find_slot:
            self._cells[_SLOT] = find_slot()

    def read(self) -> Activity:
        phase, seq, slot, stamp, memory, _ = self._cells
        seq = seq if phase else -1  # nothing has been written yet
        return Activity(Phase(int(phase)), int(seq), int(slot), stamp, int(memory))
