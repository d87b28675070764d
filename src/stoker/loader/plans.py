"""The tasks that a pass still owes, and what each result means for the ledger."""

from __future__ import annotations

import logging
from collections import deque
from typing import Any, NamedTuple

from stoker.engine.protocol import Done, Task
from stoker.fetch.batch import as_list, name_indices
from stoker.fetch.job import Phase, Progress
from stoker.fetch.recipe import IndexTask, Note, Setup
from stoker.fetch.streams import NEXT, SETTLE
from stoker.loader.config import Config
from stoker.order.batches import Batches
from stoker.order.lanes import Lane
from stoker.order.ledger import Mark, Position, SampleError

logger = logging.getLogger("stoker")
_DEATHS_TO_LOCATE = 2  # beyond max_retries, under on_error, to learn which sample kills


class Delivery(NamedTuple):
    """An item on its way to the trainer."""

    value: Any
    error: BaseException | None
    position: Position | None = None  # None: nothing is received by getting this
    is_batch: bool = True
    key: tuple[Any, ...] = ()  # the batch's number, and what else its noise depends on
    note: Note | None = None
    worker: int = 0
    seconds: float = 0.0  # the worker's, on it


class LoaderPlan:
    def __init__(self, config: Config, setup: Setup, mark: Mark) -> None:
        self._config, self._setup = config, setup
        self.lanes = list(mark.lanes)  # as of what has arrived, which is where a replacement starts
        self._begun: set[int] = set()
        self._is_settling = False

    def setup(self, worker: int) -> Setup:
        is_replacement = worker in self._begun
        self._begun.add(worker)
        return self._setup._replace(lane=self.lanes[worker], is_replacement=is_replacement)

    def settle(self) -> None:
        """The trainer has left: finish what torch would have had in flight, and no more."""
        self._is_settling = True


class IndexPlan(LoaderPlan):
    def __init__(self, config: Config, setup: Setup, mark: Mark, batches: Batches) -> None:
        super().__init__(config, setup, mark)
        self._batches = batches
        self._lane_count = config.workers if config.is_bound else 0
        self._depth = config.prefetch_factor * config.workers if config.is_paced else None
        self._issued = self._received = mark.received
        self.waits_for_trainer = config.is_paced or not batches.is_free

    @property
    def exhausted(self) -> bool:
        return self._batches.exhausted or (self._is_settling and self._is_at_pace)

    @property
    def error(self) -> BaseException | None:
        return self._batches.error

    @property
    def is_at_rest(self) -> bool:
        """Nothing has been begun that the trainer has not received."""
        return self._issued == self._received

    @property
    def _is_at_pace(self) -> bool:
        return self._depth is not None and self._issued >= self._received + self._depth

    def take(self) -> Task | None:
        batch = None if self._is_at_pace else self._batches.take()
        if batch is None:
            return None
        self._issued += 1
        lane = batch.number % self._lane_count if self._lane_count else None
        return Task(
            IndexTask(batch.number, batch.indices, batch.earlier), lane, Position(batch.number, batch.anchor)
        )

    def received(self, mark: Mark) -> None:
        # The sampler first: a task that is allowed must also be there.
        self._batches.pace(mark)
        self._received = mark.received

    def arrived(self, task: Task, worker: int, note: Note | None) -> None:
        if note and note.snapshot:
            lane = self.lanes[worker] = self.lanes[worker].with_snapshot(note.snapshot)
            task.position = task.position._replace(worker=worker, lane=lane)

    def delivery(self, done: Done) -> Delivery:
        task, worker, value, error, note, seconds = done
        position, (number, indices, _, _) = task.position, task.payload
        if note and note.bad:
            listed, epoch = self._indices(task), self._setup.epoch
            errors = [
                SampleError(listed[s], failure.rebuild(), epoch, number, trace)
                for s, failure, trace in note.bad
            ]
            position = position._replace(errors=tuple(errors))
        if isinstance(error, StopIteration):
            logger.warning("The dataset raised StopIteration, which ends a for loop early. %s", error)
        is_batch = not (note and note.is_empty)
        return Delivery(value, error, position, is_batch, (number, indices), note, worker, seconds)

    def describe(self, task: Task, progress: Progress | None) -> str:
        indices = self._indices(task)
        if progress is None or progress.phase is not Phase.FETCHING or progress.slot < 0:
            return name_indices(indices)
        if progress.slot >= len(indices):
            return f"a substitute for a bad sample in {name_indices(indices)}"
        # Until a death, the mark is the sample that the worker waits for, not always the one that kills it.
        others = ", and others at the same time" if self._config.concurrency > 1 and not task.deaths else ""
        return name_indices(indices, progress.slot) + others

    def give_up(self, task: Task, error: Exception) -> bool:
        """Under `on_error`, a sample that kills its worker is one more bad sample."""
        places = [loss.progress for loss in task.deaths]
        last = places[-1]
        if self._config.on_error == "raise":
            return False
        if self._config.concurrency > 1 and len(places) == 1:
            return True  # it may have been a sample of the next batch, which had been started early
        if last is None or last.phase is not Phase.FETCHING:
            return False
        if self._config.max_errors is not None and len(task.payload.fatal) > self._config.max_errors:
            return False  # each costs several workers, so the rest of a large batch is not tried
        marked = places[1:] if self._config.concurrency > 1 else places
        slots = [
            place.slot for place in marked if place and place.phase is Phase.FETCHING and place.slot >= 0
        ]
        if set(slots[-2:]) != {last.slot}:
            return len(places) <= self._config.max_retries + _DEATHS_TO_LOCATE
        task.payload = task.payload._replace(fatal=(*task.payload.fatal, (last.slot, str(error))))
        task.deaths = ()
        return True

    def _indices(self, task: Task) -> list[Any]:
        return as_list(task.payload.indices, is_batched=self._config.source.is_batched)


class StreamPlan(LoaderPlan):
    """Lanes take turns, as in torch; in free order the one with least in flight is next."""

    error: BaseException | None = None

    def __init__(self, config: Config, setup: Setup, mark: Mark) -> None:
        super().__init__(config, setup, mark)
        self._issued = [lane.count for lane in mark.lanes]
        self._received = mark.lanes
        unfinished = [worker for worker, lane in enumerate(mark.lanes) if not lane.ended]
        self._turns = deque(sorted(unfinished, key=self._issued.__getitem__))
        self._depth = config.prefetch_factor if config.is_paced else None
        self.waits_for_trainer = config.is_paced

    @property
    def exhausted(self) -> bool:
        return not self._turns

    @property
    def is_at_rest(self) -> bool:
        return not any(map(self._in_flight, range(len(self.lanes))))

    def take(self) -> Task | None:
        turns = self._turns
        if not turns:
            return None
        if not self._config.in_order:
            turns.rotate(-turns.index(min(turns, key=self._in_flight)))
        worker = turns[0]
        if self._depth is not None and self._in_flight(worker) >= self._depth:
            return Task(SETTLE, turns.popleft()) if self._is_settling else None
        turns.rotate(-1)
        self._issued[worker] += 1
        return Task(NEXT, worker)

    def received(self, mark: Mark) -> None:
        self._received = mark.lanes

    def arrived(self, task: Task, worker: int, note: Note | None) -> None:
        if note is None:
            return
        lane = self.lanes[worker]
        lane = lane._replace(count=lane.count + (not note.is_empty), digest=note.digest, ended=note.is_empty)
        self.lanes[worker] = lane.with_snapshot(note.snapshot) if note.snapshot else lane
        task.position = Position(worker=worker, lane=self.lanes[worker])
        if note.is_empty and worker in self._turns:
            self._turns.remove(worker)

    def delivery(self, done: Done) -> Delivery:
        if done.note is None:  # the stream could not start or be found again, so it cannot go on
            assert done.error is not None
            raise done.error
        lane: Lane = done.task.position.lane
        key = (lane.count - 1, "stream", done.worker)
        return Delivery(
            done.value,
            done.error,
            done.task.position,
            not lane.ended,
            key,
            done.note,
            done.worker,
            done.seconds,
        )

    def describe(self, task: Task, progress: Progress | None) -> str:
        has_slot = progress is not None and progress.phase is Phase.FETCHING and progress.slot >= 0
        count, size = self.lanes[task.lane or 0].count, self._config.batch_size or 1
        if progress and has_slot:
            return f"index {count * size + progress.slot} of its stream"
        return f"batch {count} of its stream"

    def give_up(self, task: Task, error: Exception) -> bool:
        return False

    def _in_flight(self, worker: int) -> int:
        return self._issued[worker] - self._received[worker].count
