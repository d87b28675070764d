"""Iterating a `Stream` without a Stoker loader, on the caller's thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from stoker.call_context import Context
from stoker.engine.protocol import Result
from stoker.engine.status import WorkerStatus
from stoker.fetch.randomness import Seeded
from stoker.fetch.runner import contents_of
from stoker.state.inner import InnerState
from stoker.stream import positions
from stoker.stream.plan import Batching, StreamPlan
from stoker.stream.tasks import ChunkTask, ReadTask
from stoker.stream.worker import StreamWorker, call_seeded

if TYPE_CHECKING:
    from stoker.stream.api import Stream


def samples_of(stream: Stream, rank: int, world: int) -> Iterator[Any]:
    epoch, randomness = stream.epoch or 0, Seeded(own_process=False)
    inner = InnerState(contents_of(stream, None, None), seeds=True)

    def call(context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        return call_seeded(context, function, argument, randomness, inner, is_copy=False)

    plan = StreamPlan(stream, positions.of_epoch(stream, None, epoch, world, 1), rank, world, Batching(1))
    with closing(StreamWorker(stream, call, WorkerStatus())) as worker:
        while not plan.has_ended:
            plan.advance()
            if batch := plan.pop():
                assert batch.result is not None
                if batch.result.error is not None:
                    raise batch.result.error
                yield from batch.result.value or ()
                continue
            (task,) = plan.take(1)
            if isinstance(task.payload, ReadTask):
                result = Result(worker.read(task.payload))
            elif isinstance(task.payload, ChunkTask):
                result = Result(worker.process(task.payload))
            else:
                result = Result(worker.transform(task.payload, epoch))
            result.task, result.worker = task, 0
            plan.absorb(result)
