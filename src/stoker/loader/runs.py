"""One pass of a loader: the tasks that it still owes, and what each result adds to its progress."""

from __future__ import annotations

import logging
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from stoker.engine.protocol import Plan, Result, Task
from stoker.engine.status import Activity, Phase
from stoker.fetch.batch import as_list, name_indices
from stoker.fetch.messages import NEXT, STOP, EpochConfig
from stoker.loader.config import Config
from stoker.sampling.indexed import Batches, IndexBatch, IndexedBatches
from stoker.state.progress import MOST_LAG, Checkpoint, Progress, SampleError, Snapshot, WorkerState, advance
from stoker.state.serialize import Serialized

logger = logging.getLogger("stoker")

_new = tuple.__new__  # makes a named tuple in a third of the time, which shows on cheap batches

_HISTORY_BYTES = 64 << 20  # of users' states that are kept for `state_dict(lag)`
_LEAST_LAG = 4
_MOST_DRAWS = 1024  # of about 7 KB each
_DEATHS_TO_LOCATE = 2  # beyond max_retries, under on_error, to learn which sample kills


class EpochRun(Plan):
    """One pass: the scheduler's `Plan`, and the record of what the trainer has received.

    The plan's side may be driven by a device's thread. `progress` is assigned only by the iterator's
    `__next__`. A run holds no worker, so keeping it for `state_dict()` keeps none alive.
    """

    is_pinned = False
    exhausted = False
    needs_meta = False  # a result without one ends the pass
    error: BaseException | None = None  # what the sampler raised instead of ending
    batch_size = 0
    can_take_early = False  # with no workers: nobody can tell if the sampler is read for the next task now

    def __init__(self, config: Config, start: Checkpoint, epoch_config: EpochConfig) -> None:
        self.config, self.start, self.epoch_config = config, start, epoch_config
        self.epoch, self.sampler_rank = start.epochs.epoch, config.sampler_rank
        self.progress = start.progress
        self.failed: Progress | None = None  # with the batch that has just raised, which is still owed
        self.live_batch_size: Callable[[], int] = int  # not `batch_size` once the trainer has changed it
        self.is_finished = False  # the trainer has seen the end
        self.allows_more = False  # receiving a batch can allow another task
        self.workers = list(start.progress.workers)  # as of what has arrived: where a replacement starts
        self.drained: tuple[WorkerState, ...] | None = None  # after what was in flight when it was left
        self.rewind_to: Sequence[WorkerState | None] = ()  # see `EpochConfig`
        self._history = deque([start.progress], MOST_LAG + 2)
        self._started: set[int] = set()
        self._is_draining = False

    def pass_config(self, worker: int) -> EpochConfig:
        is_replacement = worker in self._started
        self._started.add(worker)
        rewind_to = self.rewind_to[worker] if self.rewind_to else None
        state = WorkerState() if self.config.is_auto else self.workers[worker]
        return self.epoch_config._replace(state=state, is_replacement=is_replacement, rewind_to=rewind_to)

    def retry(self, task: Task, deaths: list[Activity | None], error: Exception) -> Task | None:
        return None

    @abstractmethod
    def after(self, result: Result, transform: Serialized | None) -> Progress:
        """The progress once the trainer has this result, for `__next__` to assign."""

    @abstractmethod
    def key(self, result: Result) -> tuple[Any, ...]:
        """The batch's number, and whatever else its random numbers depend on."""

    @property
    @abstractmethod
    def is_at_rest(self) -> bool:
        """Nothing has been begun that the trainer has not received."""

    def batches_to_come(self) -> int:
        """Batches that the trainer has not received and is sure to get. `uneven=` agrees that far ahead."""
        return 0

    def after_padding(self) -> Progress:
        """As `after`, for a batch that `uneven="pad"` added."""
        batches, high, padded = self.progress.batches, self.progress.high, self.progress.padded
        # A position that another rank may load has to be past the batch that this step had there.
        high += self.start.is_portable and not self.config.is_iterable
        progress = self.progress._replace(batches=batches + 1, high=high, padded=padded + 1)
        self._history.append(progress)
        return progress

    def start_of_epoch(self) -> Checkpoint:
        """The checkpoint before the first batch of this pass's epoch, which may be before its `start`."""
        start = self.start
        workers = tuple(WorkerState(each.opening) for each in start.progress.workers)
        return start._replace(
            origin=start.origin._replace(number=0, position=0, taken=()),
            progress=Progress(workers=workers, transform=start.progress.transform),
            # A sampler's first read is replayed, since that is where it shuffles.
            cursor=start.cursor and start.cursor._replace(reads=1, digest=None, owed=None),
        )

    def discard(self, results: Iterable[Result]) -> None:
        """Let the dataset and the sampler go past results that the trainer never receives."""
        progress, history = self.progress, self._history.copy()
        try:
            for result in results:
                self.progress = self.after(result, None)
        finally:
            self.drained, self.progress, self._history = self.progress.workers, progress, history

    def prime(self) -> None:
        """Read the sampler as far as torch does before the first batch."""

    def follow_count(self, workers: int) -> None:
        """Under "auto": there are now this many."""

    def leave(self) -> None:
        """No more of it will be read, so it can let go of what it had loaded."""

    def drain(self) -> None:
        """The trainer has left: finish what torch would have had in flight, and no more."""
        self._is_draining = True

    @property
    def received(self) -> Progress:
        """For what follows this pass, in which a batch that raised is not tried again."""
        return self.failed or self.progress

    def rewind_targets(self) -> list[WorkerState | None]:
        """None for a stream that has just raised: it has read no further, and a replay might not raise."""
        pairs = zip(self.received.workers, self.progress.workers, strict=True)
        return [None if self.config.is_iterable and now is not before else now for now, before in pairs]

    def checkpoint(self, lag: int) -> Checkpoint:
        return self.start._replace(progress=self._ago(lag), generators=self.config.source.generator_states())

    def _ago(self, lag: int) -> Progress:
        if not lag:
            return self.progress
        history, wanted = self._history.copy(), self.progress.batches - lag
        for progress in reversed(history):
            if progress.batches == wanted and lag <= MOST_LAG:
                return progress
        known = min(self.progress.batches - history[0].batches, MOST_LAG)
        raise ValueError(f"lag={lag} reaches too far back: this pass remembers {known} batches")

    def _trim(self, progress: Progress, snapshot: Snapshot | None, *states: Serialized | None) -> Progress:
        """Count the states that a batch brought, and forget the oldest ones if they take too much room."""
        states += (snapshot.state, *snapshot.inner.values()) if snapshot else ()
        size = sum(len(state.text) + len(state.objects or b"") for state in states if state)
        progress, history = progress._replace(state_bytes=progress.state_bytes + size), self._history
        while len(history) > _LEAST_LAG and progress.state_bytes - history[0].state_bytes > _HISTORY_BYTES:
            history.popleft()
        return progress


class MapStyleRun(EpochRun):
    """A pass over a map-style dataset. A task's position is the sampler's state after its batch."""

    def __init__(
        self, config: Config, start: Checkpoint, epoch_config: EpochConfig, batches: Batches
    ) -> None:
        super().__init__(config, start, epoch_config)
        self._batches, self.is_pinned = batches, config.pins_batches
        self._torchs_depth = config.prefetch_factor * config.workers
        self._depth = self._torchs_depth if config.is_paced else math.inf
        self._in_flight: dict[int, Task] = {}  # issued and not received, by number
        self.dataset_takes_epoch: bool | None = None  # as a `LazyDataset`'s workers say, once one has
        self._recuts: list[tuple[int, dict[str, Any]]] = []  # what changes in checkpoints from a number on
        self.allows_more = config.is_paced or batches.paced_from < math.inf
        # torch fixes the size for a pass with drop_last. In free order its batches depend on timing anyway.
        if (
            config.kind.carries_generators
            and config.in_order
            and batches.size
            and not config.source.drop_last
        ):
            self.live_batch_size = partial(getattr, config.source.batch_sampler, "batch_size")
            self.batch_size = batches.size

    @property
    def error(self) -> BaseException | None:  # type: ignore[override]
        return self._batches.error

    @property
    def is_at_rest(self) -> bool:
        return not self._in_flight and self._history[-1] is self.progress

    @property
    def can_take_early(self) -> bool:  # type: ignore[override]
        return max(self.progress.high, max(self._in_flight, default=-1) + 1) < self._batches.paced_from

    def batches_to_come(self) -> int:
        """On several ranks, `on_error` never drops a whole batch."""
        return len(self._in_flight) + len(self._batches.backlog)

    def prime(self) -> None:
        self._batches.pace(self.progress)

    def follow_count(self, workers: int) -> None:
        if self._depth < math.inf:
            self._depth = self.config.prefetch_factor * workers

    def issued(self) -> list[IndexBatch]:
        """The batches that have been taken and not received."""
        return [(n, task.payload[1], task.position, task.payload[2]) for n, task in self._in_flight.items()]

    def upcoming(self, most: int) -> list[IndexBatch]:
        """The batches that `take` would give next."""
        if len(self._batches.backlog) < most and not self._batches.ended:
            self._batches.fill(most)
        return list(islice(self._batches.backlog, most))

    def take(self, most: int) -> list[Task]:
        batches, backlog, in_flight = self._batches, self._batches.backlog, self._in_flight
        room = self._depth - len(in_flight)
        allowed = most if most < room else room  # quicker than `min`
        if len(backlog) < allowed and not batches.ended:
            batches.fill(most)
        tasks: list[Task] = []
        has_ended = batches.ended
        while backlog and len(tasks) < allowed:
            number, indices, sampler, substitutes = backlog.popleft()
            worker = number % len(self.workers) if self.is_pinned else None
            task = in_flight[number] = _new(Task, ((number, indices, substitutes, ()), worker, sampler))
            tasks.append(task)
        self.exhausted = (has_ended and not backlog) or (self._is_draining and len(in_flight) >= self._depth)
        return tasks

    def arrived(self, results: list[Result]) -> None:
        for result in results:
            if self.dataset_takes_epoch is None and result.timings:
                self.dataset_takes_epoch = bool(result.meta and result.meta.takes_epoch)
            if snapshot := result.meta and result.meta.snapshot:
                self.workers[result.worker] = self.workers[result.worker]._replace(latest=snapshot)

    def after(self, result: Result, transform: Serialized | None) -> Progress:
        batches, high, holes, sampler, workers, errors, before, size, padded = self.progress
        number, position, meta = result.task.payload[0], result.task.position, result.meta
        if position and number == (holes[0] if holes else high):
            sampler = position
        high, holes = (high + 1, holes) if number == high else advance(high, holes, number)
        snapshot = meta and meta.snapshot
        if snapshot:
            at = result.worker
            workers = (*workers[:at], WorkerState(workers[at].opening, snapshot), *workers[at + 1 :])
        if meta and meta.bad:
            errors += self._sample_errors(result)
        if isinstance(result.error, StopIteration):
            logger.warning("The dataset raised StopIteration, which ends a for loop early. %s", result.error)
        batches += not (meta and meta.is_empty)
        state = transform or before
        progress = _new(Progress, (batches, high, holes, sampler, workers, errors, state, size, padded))
        if sampler.state or transform or (snapshot and (snapshot.state or snapshot.inner)):
            progress = self._trim(progress, snapshot, sampler.state, transform)
        self._history.append(progress)
        # The sampler first: a task that is allowed must also be there.
        if high - len(holes) >= self._batches.paced_from:
            self._batches.pace(progress)
        self._in_flight.pop(number, None)
        return progress

    def recut(self, *, must_restart: bool) -> bool:
        """Follow a change of the batch sampler's `batch_size`, from the batch at which torch would.

        True if all that was in flight is to be issued again; the workers must then start the pass anew.
        """
        batches, progress, size = self._batches, self.progress, self.live_batch_size()
        owed = sorted([*self.issued(), *batches.backlog], key=lambda batch: batch[0])
        # A sampler that is not pure has been read no further than torch reads it, and cannot be read again.
        reads = progress.numbers_done + self._torchs_depth if batches.paced_from > 0 else math.inf
        kept = [batch for batch in owed if batch[0] < max(progress.high, reads)]
        first = max(progress.high, kept[-1][0] + 1 if kept else 0)
        before = kept[-1][2] if kept and kept[-1][0] == first - 1 else progress.sampler
        batches.recut(first, size, before, list(chain.from_iterable(batch[1] for batch in owed[len(kept) :])))
        must_restart |= any(number >= first for number in self._in_flight)
        if must_restart:
            self.epoch_config = self.epoch_config._replace(is_resumed=False)
            self._in_flight, self._started = {}, set()
            self.workers, self.rewind_to = list(progress.workers), progress.workers
        batches.backlog = deque(batch for batch in kept if batch[0] not in self._in_flight)
        if isinstance(batches, IndexedBatches):
            batching = {**self.start.batching, "batch size": size}
            self._recuts.append((first, {"origin": batches.origin, "batching": batching}))
        self.batch_size, self.exhausted = size, False
        self.allows_more |= batches.paced_from < math.inf
        return must_restart

    def key(self, result: Result) -> tuple[Any, ...]:
        return tuple(result.task.payload[:2])

    def checkpoint(self, lag: int) -> Checkpoint:
        progress, cursor, generators = self._batches.saved(self._ago(lag))
        changes: dict[str, Any] = {"progress": progress, "cursor": cursor, "generators": generators}
        for number, changed in self._recuts:
            changes |= changed if number <= progress.high else {}
        return self.start._replace(**changes)

    def describe(self, task: Task, activity: Activity | None, deaths: int) -> str:
        indices = self._indices(task)
        if activity is None or activity.phase is not Phase.FETCHING or activity.slot < 0:
            return name_indices(indices)
        if activity.slot >= len(indices):
            return f"a substitute for a bad sample in {name_indices(indices)}"
        # Until a death, the mark is the sample that the worker waits for, not always the one that kills it.
        others = ", and others at the same time" if self.config.concurrency > 1 and not deaths else ""
        return name_indices(indices, activity.slot) + others

    def retry(self, task: Task, deaths: list[Activity | None], error: Exception) -> Task | None:
        """Under `on_error`, a sample that kills its worker is one more bad sample."""
        config, last, fatal = self.config, deaths[-1], task.payload[3]
        if config.on_error == "raise":
            return None
        if config.concurrency > 1 and len(deaths) == 1:
            return task  # it may have been a sample of the next batch, which had been started early
        if last is None or last.phase is not Phase.FETCHING:
            return None
        if config.max_errors is not None and len(fatal) > config.max_errors:
            return None  # each costs several workers, so the rest of a large batch is not tried
        marked = deaths[1:] if config.concurrency > 1 else deaths
        slots = [each.slot for each in marked if each and each.phase is Phase.FETCHING and each.slot >= 0]
        if set(slots[-2:]) != {last.slot}:
            return task if len(deaths) <= config.max_retries + _DEATHS_TO_LOCATE else None
        return task._replace(payload=(*task.payload[:3], (*fatal, (last.slot, str(error)))))

    def _indices(self, task: Task) -> list[Any]:
        return as_list(task.payload[1], self.config.source.is_batched)

    def _sample_errors(self, result: Result) -> tuple[SampleError, ...]:
        indices, number = self._indices(result.task), result.task.payload[0]
        return tuple(
            SampleError(indices[slot], failure.rebuild(), self.epoch, number, trace)
            for slot, failure, trace, _ in result.meta.bad
        )


class IterableRun(EpochRun):
    """A pass over an iterable dataset. A result's position is its worker's state after it.

    Workers take turns, as in torch. In free order, the one with the least in flight is next.
    """

    is_pinned = needs_meta = True

    def __init__(self, config: Config, start: Checkpoint, epoch_config: EpochConfig) -> None:
        super().__init__(config, start, epoch_config)
        self._issued = [worker.batches for worker in self.workers]
        self._done = self._issued.copy()
        unfinished = [number for number, worker in enumerate(self.workers) if not worker.ended]
        self._turns = deque(sorted(unfinished, key=self._issued.__getitem__))
        self.allows_more, self.exhausted = config.is_paced, not unfinished
        self._depth = config.prefetch_factor if self.allows_more else math.inf

    @property
    def is_at_rest(self) -> bool:
        return self._issued == self._done and self._history[-1] is self.progress

    def batches_to_come(self) -> int:
        return sum(worker.batches for worker in self.workers) - sum(self._done)

    def take(self, most: int) -> list[Task]:
        turns, issued, done = self._turns, self._issued, self._done
        tasks: list[Task] = []
        while turns and len(tasks) < most:
            if not self.config.in_order:
                turns.rotate(-turns.index(min(turns, key=lambda worker: issued[worker] - done[worker])))
            worker = turns[0]
            if issued[worker] - done[worker] < self._depth:
                tasks.append(_new(Task, (NEXT, worker, None)))
                issued[worker] += 1
                turns.rotate(-1)
            elif self._is_draining:
                tasks.append(Task(STOP, turns.popleft()))
            else:
                break
        self.exhausted = not turns
        return tasks

    def arrived(self, results: list[Result]) -> None:
        for result in results:
            if (meta := result.meta) is None:
                continue
            at, is_end = result.worker, meta.is_empty
            opening, latest, batches, _, _, earlier, draws, first = self.workers[at]
            if meta.snapshot:
                latest, earlier = meta.snapshot, (*earlier[-1:], latest) if latest else ()
                since = earlier[0].count if len(earlier) > 1 else 0
                draws = tuple(each for each in draws or () if latest.has_drawn and not 0 < each[0] < since)
            if meta.draws and draws is not None:
                draws = (*draws, (batches, meta.draws)) if len(draws) < _MOST_DRAWS else None
            first = first if batches or is_end else meta.digest
            batches += not is_end
            state = _new(WorkerState, (opening, latest, batches, meta.digest, is_end, earlier, draws, first))
            self.workers[at], result.task = state, _new(Task, (NEXT, at, state))
            if is_end and at in self._turns:
                self._turns.remove(at)
                self.exhausted = not self._turns

    def after(self, result: Result, transform: Serialized | None) -> Progress:
        meta, at = result.meta, result.worker
        batches, high, holes, sampler, workers, errors, before, size, padded = self.progress
        workers = (*workers[:at], result.task.position, *workers[at + 1 :])
        batches += not meta.is_empty
        state = transform or before
        progress = _new(Progress, (batches, high, holes, sampler, workers, errors, state, size, padded))
        if transform or meta.snapshot:
            progress = self._trim(progress, meta.snapshot, transform)
        self._history.append(progress)
        self._done[at] = workers[at].batches
        return progress

    def key(self, result: Result) -> tuple[Any, ...]:
        return result.task.position.batches - 1, "stream", result.worker

    def describe(self, task: Task, activity: Activity | None, deaths: int) -> str:
        count = self.workers[task.worker or 0].batches
        if activity and activity.phase is Phase.FETCHING and activity.slot >= 0:
            return f"index {count * (self.config.batch_size or 1) + activity.slot} of its stream"
        return f"batch {count} of its stream"
