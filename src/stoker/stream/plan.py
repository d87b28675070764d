"""One rank's pass over a `Stream`: choosing each batch's samples, and the tasks that this takes."""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stoker.checks import raise_or_warn
from stoker.engine.protocol import Result, Task
from stoker.errors import StokerError
from stoker.fetch.messages import BadSample
from stoker.state.stream_position import ALL_SOURCES, StreamPosition, ends_in
from stoker.stream import samples
from stoker.stream.dealing import TRACKS
from stoker.stream.hints import Hints
from stoker.stream.partition import ChunkFailed, OpenChunks, PartitionReader, empty_source
from stoker.stream.reading import Chunk
from stoker.stream.settling import Settling, settled
from stoker.stream.tasks import BatchTask, ChunkTask, ReadTask
from stoker.stream.turns import Turns
from stoker.stream.weights import Mixture

if TYPE_CHECKING:
    from stoker.stream.api import Stream

FAILED = -1  # the number of a batch that could not be chosen, which ends the pass

_TURNS_AT_ONCE = 1024
_MOST_A_WORKER, _BYTES_A_WORKER = 32, 64 << 20  # of batches ahead
_PLANNING_SECONDS = 1e-3  # at a time, beyond the batch that is needed


class Batching(NamedTuple):
    """What the loader's options mean for a plan."""

    size: int
    drop_last: bool = False
    workers: int = 0
    most_a_worker: int | None = None  # batches ahead
    most_bytes: float = math.inf
    may_stack: bool = False  # it collates by default, so rows of arrays need no second task
    strict: bool = True  # of the load that it resumes
    shares_hints: bool = False  # with the other ranks


@dataclass(slots=True, eq=False)
class Batch:
    """The samples chosen for one batch. One with none ends the pass."""

    number: int
    chunks: list[Chunk] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # of each sample in its chunk
    partitions: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    bad: list[BadSample] = field(default_factory=list)  # records that were skipped on the way to it
    turn: int = 0  # of the pass, after it
    passes: dict[str, int] = field(default_factory=dict)  # whole ones over each source, before its end
    is_stacked: bool = False  # by the trainer, when it is asked for
    result: Result | None = None


class StreamPlan:
    """Chooses samples as their windows are ready, and gives the batches in order, whatever the timing.

    Args:
        stream: What is read.
        position: Where the pass starts.
        rank, world: The stream's.
        batching: The loader's options.
        first: The number of the first batch.
        repeat: See `EpochCounter.repeat_of`.
        open_chunks: What `leave` gave at this very position.
    """

    def __init__(
        self,
        stream: Stream,
        position: StreamPosition,
        rank: int,
        world: int,
        batching: Batching,
        first: int = 0,
        repeat: int = 0,
        open_chunks: OpenChunks | None = None,
    ) -> None:
        self._stream, self._rank, self._world = stream, rank, world
        self._batching, self._repeat = batching, repeat
        self.hints = Hints(stream.exchange_name(position) if batching.shares_hints else None, rank, world)
        self._open = open_chunks or OpenChunks(most_bytes=batching.most_bytes)
        self._open.issue_again()
        self._mixture = stream.schedule and Mixture(stream.schedule, stream.names, position.partitions)
        self._names, self._sources = stream.names if self._mixture else [ALL_SOURCES], stream.cut(position)
        self._settling = None
        if position.taken and position.world != world:
            self._settling = Settling(position, [*self._sources.values()], self._open)
            position = settled(position)[0]  # until it is known: which partitions are whose is right already
        self._go_to(position)
        multiple = batching.size if batching.drop_last else 1
        self._end = stream.epoch_turns(position.slot - position.epoch_slot, world, multiple)
        self._slots: deque[tuple[PartitionReader, int]] = deque()  # of the turns from `_turn` on
        self._batch: Batch | None = Batch(first)  # the one being chosen; None after the last
        self._chosen: deque[Batch] = deque()
        self.chosen = first  # the number after that of the latest batch that has its samples
        self._unsent: deque[Batch] = deque()
        self._is_blocked = False  # until a result arrives
        self._has_failed = False
        self._batch_bytes = math.inf  # of the largest lately
        self.follow_count(batching.workers)

    @property
    def has_ended(self) -> bool:
        return self._batch is None and not self._chosen

    @property
    def held_bytes(self) -> int:
        return self._open.held_bytes

    def _lengths(self) -> dict[int, int]:
        """Of this rank's partitions that are known to have ended."""
        readers = self._open.readers.values()
        return {reader.partition: reader.length for reader in readers if reader.length is not None}

    def follow_count(self, workers: int) -> None:
        chunks, self._workers = self._open, workers
        chunks.reads.workers = max(1, workers)
        chunks.least_ahead = math.ceil(2 * workers / (len(self._own) * TRACKS))
        chunks.samples_ahead = 2 * self._batching.size / (len(self._own) * len(self._names))

    def leave(self, turn: int) -> OpenChunks | None:
        """Let go of all samples. An endless stream's are returned if no batch was chosen past that turn."""
        chunks, self._open, self._batch = self._open, OpenChunks(), None
        for queue in (self._slots, self._chosen, self._unsent):
            queue.clear()
        return chunks if self._mixture and turn == self._turn and not self._has_failed else None

    def advance(self) -> None:
        """Choose as many batches as may be loaded ahead and as there are samples for."""
        if self._is_blocked or not (batch := self._batch):
            return
        batching, until = self._batching, time.monotonic() + _PLANNING_SECONDS
        fitting = min(_BYTES_A_WORKER * self._workers, batching.most_bytes / 2) / self._batch_bytes
        most = batching.most_a_worker or _MOST_A_WORKER
        most = max(1, self._workers, min(most * self._workers, max(2 * self._workers, int(fitting))))
        try:
            while len(self._chosen) < most and (batch := self._batch):
                if not (self._place() and self._choose(batch)):
                    self._is_blocked = True
                    return
                self._finish(batch)
                if len(self._chosen) > 2 * self._workers and time.monotonic() > until:
                    return
        except (StokerError, ChunkFailed) as error:
            # It waits for its turn, so that the batches before it do not depend on the read-ahead.
            cause = error.args[0] if isinstance(error, ChunkFailed) else error.with_traceback(None)
            self._chosen.append(Batch(FAILED, result=Result(error=cause)))
            self._batch, self._has_failed = None, True

    def take(self, most: int) -> list[Task]:
        tasks: list[Task] = []
        reads, (urgent, later) = self._open.reads, self._open.due
        while len(tasks) < most:
            if self._unsent:
                tasks.append(self._task(self._unsent.popleft()))
            elif reads and (self._workers or not urgent):
                tasks.append(reads.take())
            elif urgent or later:
                chunk = (urgent or later).popleft()
                tasks.append(Task(ChunkTask(chunk.ref, chunk.number, chunk.raw), None, chunk))
            else:
                break
        return tasks

    def absorb(self, result: Result) -> None:
        payload, target = result.task.payload, result.task.position
        if type(payload) is BatchTask:
            target.result, self._open.held_bytes = result, self._open.held_bytes + result.nbytes
            size, largest = max(1, result.nbytes, _size_of(payload)), self._batch_bytes
            self._batch_bytes = size if largest == math.inf else max(size, 0.99 * largest)
            return
        self._is_blocked = False
        if type(payload) is ReadTask:
            for reader in self._open.reads.arrived(result):
                reader.fill()
        else:
            target.raw, target.result, target.error = None, result.value, result.error
            target.nbytes, self._open.held_bytes = result.nbytes, self._open.held_bytes + result.nbytes
            self._open.largest_chunk = max(self._open.largest_chunk, result.nbytes)
            may_stack = self._batching.may_stack and target.ref.source not in self._stream.transforms
            if may_stack and result.value and (columns := getattr(result.value.samples, "columns", None)):
                target.arrays, target.tables = columns.arrays, result.value.samples.tables()

    def pop(self) -> Batch | None:
        """The next batch, if its result is there."""
        batch = self._chosen[0] if self._chosen else None
        if batch is None or not (batch.result or batch.is_stacked):
            return None
        if batch.result:
            self._open.held_bytes -= batch.result.nbytes
        else:
            started, chunks = time.monotonic(), batch.chunks
            value = samples.stacked(chunks[0].arrays, [chunk.tables for chunk in chunks], batch.numbers)
            batch.result = Result(value, timings=(len(chunks), 0.0, time.monotonic() - started, 0.0))
        self.hints.delivered(self._chosen.popleft().number + 1)
        if self.has_ended:
            self.hints.publish()
        return batch

    def _go_to(self, position: StreamPosition) -> None:
        self.position, self.turns = position, Turns(position.totals, position.slot, self._world)
        self._counts = np.array([position.progress[name].counts for name in self._names])
        self._own, readers = self.turns.partitions_of(self._rank), self._open.readers
        for name in self._names:
            sources = [self._sources[name]] if self._mixture else [*self._sources.values()]
            only_pass = None if self._mixture else position.epoch
            for number in self._own:
                if (name, number) not in readers or not readers[name, number].is_started:
                    hint = position.progress[name].hints[number]
                    readers[name, number] = PartitionReader(
                        name, sources, number, hint, only_pass, self._open
                    )
        self._passes = {name: self._passes_over(name) for name in self._stream.names}
        self._turn, self._is_placed = 0, bool(self._mixture)

    def _place(self) -> bool:
        """In a finite pass, find the turn at which this rank has had `taken` samples. False to wait."""
        if self._settling:
            if (position := self._settling.advance()) is None:
                return False
            problem, self._settling = self._settling.problem, None
            self._go_to(position)
            if problem:
                raise_or_warn(problem, self._batching.strict)
        while not self._is_placed:
            self._start(ALL_SOURCES)
            ends = ends_in(self.position.progress[ALL_SOURCES].hints) | self._lengths()
            self._turn = int(self.turns.needed(self.position.taken, ends)[self._rank])
            totals, readers = self.turns.totals(self._turn).tolist(), self._open.readers.values()
            reached = [self._reach(reader, totals[reader.partition]) for reader in readers]
            if sum(reached) + len(lengths := self._lengths()) < len(readers):
                return False
            self._is_placed = lengths.keys() <= ends.keys()
        return True

    def _choose(self, batch: Batch) -> bool:
        """False while a window is not ready."""
        slots, size, chunks = self._slots, self._batching.size, batch.chunks
        while len(chunks) < size and self._turn < self._end:
            if not slots:
                self._add_slots()
            reader, index = slots[0]
            if index - reader.start < reader.size or self._reach(reader, index):
                chunks.append(reader.chunks[index - reader.start])
                batch.numbers.append(reader.numbers[index - reader.start])
                batch.partitions.append(reader.partition)
                batch.indices.append(index)
            elif reader.length is None:
                return False
            elif all(each.length is not None for each in self._open.readers.values()):
                self._end = self._turn
                break
            slots.popleft()
            self._turn += 1
        return True

    def _reach(self, reader: PartitionReader, index: int) -> bool:
        hint, batch = reader.hint, self._batch
        assert batch is not None
        is_there = reader.reach(index)
        if problem := reader.mismatch:
            reader.mismatch = None
            raise_or_warn(problem, self._batching.strict)
        if reader.bad:
            batch.bad += reader.bad
            reader.bad = []
        if reader.hint and reader.hint is not hint:
            self.hints.add((reader.name, reader.partition), reader.hint, batch.number)
            if self._mixture:
                self._passes = {**self._passes, reader.name: self._passes_over(reader.name)}
        return is_there

    def _passes_over(self, name: str) -> int:
        if not self._mixture:
            return self.position.epoch
        saved = self.position.progress[name].hints
        hints = [self._open.readers[name, number].hint or saved[number] for number in self._own]
        return min(hint.source_pass if hint else 0 for hint in hints)

    def _add_slots(self) -> None:
        partitions, indices = self.turns.take(self._rank, self._turn, self._turn + _TURNS_AT_ONCE)
        names = self._names * len(indices)
        if self._mixture:
            sources = self._mixture.between(partitions, indices, indices + 1).argmax(axis=0)
            before = self._mixture.between(partitions, np.take(self.position.totals, partitions), indices)
            indices = self._counts[sources, partitions] + before[sources, np.arange(len(indices))]
            names = list(map(self._names.__getitem__, sources.tolist()))
            for name in dict.fromkeys(names):
                if not self._sources[name].spans.size.any():
                    raise empty_source(name)
                self._start(name)
        readers = map(self._open.readers.__getitem__, zip(names, partitions.tolist(), strict=True))
        self._slots.extend(zip(readers, indices.tolist(), strict=True))

    def _start(self, name: str) -> None:
        readers = [self._open.readers[name, number] for number in self._own]
        if not readers[0].is_started:
            for reader in readers:
                reader.prepare()
            for reader in readers:
                reader.fill()

    def _finish(self, batch: Batch) -> None:
        batching, chunks = self._batching, batch.chunks
        batch.turn, batch.passes, self._batch = self._turn, self._passes, Batch(batch.number + 1)
        self._chosen.append(batch)
        if len(chunks) < (batching.size if batching.drop_last else 1):
            batch.chunks, batch.result, self._batch = [], Result(), None
            if not self._mixture:
                batch.passes = {name: passes + 1 for name, passes in self._passes.items()}
            return
        self.chosen = batch.number + 1
        arrays = chunks[0].arrays
        batch.is_stacked = arrays is not None and all(chunk.arrays == arrays for chunk in chunks)
        if not batch.is_stacked:
            self._unsent.append(batch)

    def _task(self, batch: Batch) -> Task:
        chosen = samples.select([chunk.result.samples for chunk in batch.chunks], batch.numbers)
        epoch = 0 if self._mixture else self.position.epoch  # an endless stream's indices never start again
        key, refs = (self._repeat, epoch), [chunk.ref for chunk in batch.chunks]
        return Task(BatchTask(batch.number, key, chosen, refs, batch.partitions, batch.indices), None, batch)


def _size_of(task: BatchTask) -> int:
    return 0 if isinstance(task.samples, list) else task.samples.data.nbytes
