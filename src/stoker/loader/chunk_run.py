"""One pass of a loader over a `stoker.Stream`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from operator import add, attrgetter
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from stoker.collate.collator import Collator
from stoker.diagnostics.clues import ProbeReadings
from stoker.engine.protocol import Result, Task
from stoker.engine.status import Activity, Phase
from stoker.fetch.messages import BatchMeta, EpochConfig
from stoker.loader.config import Config
from stoker.loader.options import DefaultPrefetch
from stoker.loader.runs import EpochRun
from stoker.state.progress import MOST_LAG, Checkpoint, Progress, SampleError, WorkerState
from stoker.state.serialize import Serialized
from stoker.state.stream_position import ALL_SOURCES, SourceProgress, StreamPosition, ends_in
from stoker.stream import positions
from stoker.stream.partition import OpenChunks
from stoker.stream.plan import FAILED, Batching, StreamPlan
from stoker.stream.tasks import BatchTask, ChunkTask
from stoker.stream.worker import describe

_FADING = 0.99  # of the costs, with each task
_source = attrgetter("ref.source")


class Delivery(NamedTuple):
    """What a result of a `ChunkRun` has for its task's position."""

    number: int
    turn: int  # of the pass, after it
    sources: dict[str, int]  # its samples
    passes: dict[str, int]


def open_run(
    config: Config, start: Checkpoint, epoch_config: EpochConfig, latest: EpochRun | None, *, is_resumed: bool
) -> ChunkRun:
    """The pass from `start`. Unless it `is_resumed` inside an epoch, `start` has where the last was left."""
    assert config.stream is not None
    epoch, left, chunks = epoch_config.epoch, start.stream, None
    position, repeat = left, start.epochs.repeat
    if left is None or not is_resumed:
        multiple = (config.batch_size or 1) if config.drop_last else 1
        position = positions.of_epoch(
            config.stream, left, epoch, config.replicas, multiple, goes_on=repeat > 0
        )
    if isinstance(latest, ChunkRun) and (began := latest.start.stream) and left and position:
        chunks, latest.open_chunks = latest.open_chunks, None
        if began.epoch == epoch and not (repeat or latest.start.progress.high):
            position = began  # it has the hints that spare a replay up to there
        was, now = (
            (each.uses_processes, each.sampler_rank, each.replicas) for each in (latest.config, config)
        )
        if position.progress is not left.progress or was != now:
            chunks = None
    return ChunkRun(config, start._replace(stream=position), epoch_config, chunks)


class ChunkRun(EpochRun):
    """A pass over a `Stream`. It joins the stream's plan to the scheduler and the loader's checkpoints."""

    needs_meta = True

    def __init__(
        self, config: Config, start: Checkpoint, epoch_config: EpochConfig, open_chunks: OpenChunks | None
    ) -> None:
        super().__init__(config, start, epoch_config._replace(keeps_readers=open_chunks is not None))
        self.open_chunks: OpenChunks | None = None  # once it is left: what the next pass can go on with
        assert config.stream is not None and start.stream is not None
        self._stream, self._position, self._size = config.stream, start.stream, config.batch_size or 1
        is_plain = config.collate_fn is default_collate and not (
            config.batch_transform or config.worker_init_fn
        )
        batching = Batching(
            self._size,
            config.drop_last,
            config.workers,
            None if isinstance(config.prefetch_factor, DefaultPrefetch) else config.prefetch_factor,
            config.max_buffer_bytes or math.inf,
            is_plain and config.source.is_batched and Collator(None, in_worker=False).is_stock,
            epoch_config.strict,
            shares_hints=True,
        )
        shard, first = (config.sampler_rank, config.replicas), start.progress.high
        self._plan = StreamPlan(
            self._stream, start.stream, *shard, batching, first, start.epochs.repeat, open_chunks
        )
        self._turns = {first: 0}  # by `Progress.high`
        self._seconds, self._readings = 0.0, [0.0] * 5  # of the tasks since the latest batch
        self._chunk_costs, self._batch_costs = [0.0, 0.0], [0.0, 0.0]  # fading sums of seconds and of batches

    @property
    def held_bytes(self) -> int:
        return self._plan.held_bytes

    @property
    def is_at_rest(self) -> bool:
        return False

    def take(self, most: int) -> list[Task]:
        return self._plan.take(most)

    def advance(self) -> None:
        self._plan.advance()

    def pass_config(self, worker: int) -> EpochConfig:
        return self.epoch_config._replace(state=WorkerState())

    def follow_count(self, workers: int) -> None:
        self._plan.follow_count(workers)

    def leave(self) -> None:
        self.open_chunks = self._plan.leave(self._turns[self.received.high])

    def arrived(self, results: list[Result]) -> None:
        pass

    def is_final(self, task: Task) -> bool:
        return type(task.payload) is BatchTask

    def absorb(self, result: Result) -> float:
        kind = type(result.task.payload)
        if result.meta and result.meta.readings:
            self._readings = list(map(add, self._readings, result.meta.readings[-5:]))
        self._seconds += 0.0 if kind is BatchTask else result.seconds
        self._plan.absorb(result)
        if kind is ChunkTask and result.error is None and result.value.is_packed:
            self._stream.note_packing(result.task.payload.ref.source, result.value.length)
        made = result.value.length / self._size if kind is ChunkTask and result.error is None else 0.0
        costs = self._batch_costs if kind is BatchTask else self._chunk_costs
        costs[:] = _FADING * costs[0] + result.seconds, _FADING * costs[1] + made + (kind is BatchTask)
        cost = sum(seconds / count for seconds, count in (self._chunk_costs, self._batch_costs) if count)
        return result.seconds / cost if cost else 0.0

    def pop(self) -> Result | None:
        batch = self._plan.pop()
        if batch is None or (result := batch.result) is None:
            return None
        batch.result, self.exhausted = None, self._plan.has_ended
        if batch.number == FAILED or (result.meta is None and result.error is not None):
            return result
        meta, (samples, fetch, *rest) = result.meta or BatchMeta(), result.timings or (0, 0.0, 0.0, 0.0)
        readings = ProbeReadings((), None, None, None, *self._readings) if any(self._readings) else None  # type: ignore[arg-type]
        is_empty, bad = meta.is_empty or not batch.chunks, (*batch.bad, *meta.bad)
        result.meta = BatchMeta(is_empty=is_empty, readings=readings, bad=bad)
        result.timings, result.seconds = (
            (samples, fetch + self._seconds, *rest),
            result.seconds + self._seconds,
        )
        self._seconds, self._readings = 0.0, [0.0] * 5
        delivery = Delivery(batch.number, batch.turn, Counter(map(_source, batch.chunks)), batch.passes)
        result.task, result.worker = Task(None, None, delivery), 0
        return result

    def after(self, result: Result, transform: Serialized | None) -> Progress:
        before, meta, (number, turn, sources, _) = self.progress, result.meta, result.task.position
        errors = tuple(
            SampleError(bad.place, bad.failure.rebuild(), self.epoch, number, bad.trace) for bad in meta.bad
        )
        progress = before._replace(
            batches=before.batches + (not meta.is_empty),
            high=number + bool(sources),
            errors=before.errors + errors,
            transform=transform or before.transform,
        )
        if sources:
            self._note_turn(number, turn)
        if transform:
            progress = self._trim(progress, None, transform)
        self._history.append(progress)
        return progress

    def batches_to_come(self) -> int:
        return max(0, self._plan.chosen - self.progress.high)

    def after_padding(self) -> Progress:
        high = self.progress.high
        self._note_turn(high, self._turns[high])
        return super().after_padding()

    def start_of_epoch(self) -> Checkpoint:
        multiple = self._size if self.config.drop_last else 1
        position = positions.of_epoch(
            self._stream, self._position, self.epoch, self.config.replicas, multiple
        )
        return super().start_of_epoch()._replace(stream=position)

    def _note_turn(self, number: int, turn: int) -> None:
        self._turns[number + 1] = turn
        self._turns.pop(number - 2 * MOST_LAG, None)

    def key(self, result: Result) -> tuple[Any, ...]:
        return result.task.position.number, "stream", self.sampler_rank

    def describe(self, task: Task, activity: Activity | None, deaths: int) -> str:
        is_marked = activity is not None and activity.phase is Phase.FETCHING
        return describe(self._stream, task.payload, activity.slot if activity and is_marked else -1)

    def retry(self, task: Task, deaths: list[Activity | None], error: Exception) -> Task | None:
        """Under `on_error`, a sample whose transform kills its worker is one more bad sample."""
        payload, last, most = task.payload, deaths[-1], self.config.max_errors
        if self.config.on_error == "raise" or type(payload) is not BatchTask or last is None:
            return None
        if (
            last.phase is not Phase.FETCHING
            or last.slot < 0
            or (most is not None and len(payload.fatal) > most)
        ):
            return None
        return task._replace(payload=payload._replace(fatal=(*payload.fatal, (last.slot, str(error)))))

    def checkpoint(self, lag: int) -> Checkpoint:
        progress = self._ago(lag)
        return self.start._replace(progress=progress, stream=self.position_at(progress))

    def position_at(self, progress: Progress) -> StreamPosition:
        plan, world, steps = self._plan, self.config.replicas, progress.high - self.start.progress.high
        if not steps:
            return self._position
        start = plan.position
        plan.hints.publish()
        plan.hints.fetch()
        if self._stream.schedule or world == 1:  # then it knows which turns have been skipped
            position = positions.advanced(self._stream, start, plan.turns, self._turns[progress.high], world)
            for name in self._stream.names if self._stream.schedule else [ALL_SOURCES]:
                position.progress[name] = self._hinted(name, position, position.progress[name].counts)
            return position if self._stream.schedule else positions.within_ends(position)
        taken, ends = start.taken + steps * self._size, ends_in(start.progress[ALL_SOURCES].hints)
        counts = plan.turns.frontier(plan.turns.needed(taken, ends | plan.hints.ends()))[0].tolist()
        return start._replace(
            progress={ALL_SOURCES: self._hinted(ALL_SOURCES, start, counts)}, world=world, taken=taken
        )

    def _hinted(self, name: str, position: StreamPosition, counts: Sequence[int]) -> SourceProgress:
        saved, best = position.progress[name], self._plan.hints.best
        return saved._replace(
            hints=tuple(best((name, at), count, saved.hints[at]) for at, count in enumerate(counts))
        )
