"""A worker's part of a `Stream`: reading, `process` and `transform`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from stoker.call_context import Context, this_thread
from stoker.collate.collator import Collator
from stoker.collate.columns import writer_for
from stoker.engine.failure import Failure, text_of
from stoker.engine.status import Phase, WorkerStatus
from stoker.errors import NotCacheable, WorkerDied
from stoker.fetch.batch import is_for_trainer
from stoker.fetch.messages import BadSample
from stoker.fetch.randomness import Randomness
from stoker.files.source import ChunkReader, RawChunk
from stoker.state.inner import InnerState
from stoker.stream import samples
from stoker.stream.packing import PackedRows
from stoker.stream.tasks import BatchTask, ChunkResult, ChunkTask, ReadResult, ReadTask, SpanRef

if TYPE_CHECKING:
    from stoker.stream.api import Stream

SeededCall = Callable[[Context, Callable[[Any], Any], Any], Any]  # calls a function under seeded generators


class StreamWorker:
    """Does the tasks of one worker, up to collation, and keeps its open readers.

    Args:
        stream: What is read.
        call: Runs user code.
        status: The worker's.
        on_error: The loader's.
        encode: Makes a chunk's samples ready for another process.
    """

    def __init__(
        self,
        stream: Stream,
        call: SeededCall,
        status: WorkerStatus,
        on_error: str = "raise",
        encode: Callable[[Iterable[Any]], samples.Samples] = list,
    ) -> None:
        self._stream, self._call, self._status, self._on_error = stream, call, status, on_error
        self._encode = encode
        self._readers: dict[int, tuple[ChunkReader, int]] = {}  # each with the first chunk that it can give
        self.where = ""  # the record or the sample that raised last
        self.bad: list[BadSample] = []  # of the latest batch

    def read(self, task: ReadTask) -> ReadResult:
        for number, ref, first in task.to_open:
            if number not in self._readers:
                self._readers[number] = self._open(ref, first), first
        reader, first = self._readers.pop(task.reader, (None, 0))
        if reader is None or task.numbers[0] < first:  # a task is run again if its result was dropped
            if reader:
                reader.close()
            reader = self._open(task.ref, task.numbers[0])
        chunks: list[RawChunk] = []
        is_last = True
        try:
            for number in task.numbers:
                if (chunk := reader.read(number)) is None:
                    return ReadResult(chunks, True)
                chunks.append(chunk)
            is_last = reader.is_past_end(task.following)
            return ReadResult(chunks, is_last)
        finally:
            if is_last:
                reader.close()
            else:
                self._readers[task.reader] = reader, task.numbers[-1] + 1

    def process(self, task: ChunkTask) -> ChunkResult:
        name, span, _, source_pass = task.ref
        key = (self._stream.seed, "process", name, source_pass, span.file, span.start, task.number)
        result: ChunkResult = self._call(Context(key, source_pass, 0), self._process, task)
        return result

    def transform(self, task: BatchTask, epoch: int, collator: Collator | None = None) -> list[Any]:
        """The batch's samples. With "skip" there may be fewer, and with "replace" some come twice.

        With the `collator` that will get them, large samples are written into their batch as they are made.
        """
        chosen, self.bad = task.samples, []
        starts = [0] * len(chosen) if isinstance(chosen, list) else [0, *accumulate(chosen.sizes)]
        if not self._stream.transforms:
            return [samples.decode(chosen, slot, starts[slot]) for slot in range(len(task.refs))]
        good: dict[int, Any] = {}
        fatal, writer = dict(task.fatal), None
        for slot, (name, *_) in enumerate(task.refs):
            self._status.sample(slot)
            record = None
            try:
                if slot in fatal:
                    raise WorkerDied(fatal[slot])
                sample = samples.decode(chosen, slot, starts[slot])
                record = sample.get("__key__") if type(sample) is dict else None
                if function := self._stream.transforms.get(name):
                    key = (self._stream.seed, name, *task.key, task.partitions[slot], task.indices[slot])
                    sample = samples.copied(sample) if isinstance(chosen, list) else sample
                    sample = self._call(Context(key, epoch, task.number), function, sample)
                if collator and not good:
                    writer = writer_for(sample, len(task.refs) - slot, collator)
                good[slot] = writer.write(sample) if writer else sample
            except Exception as error:
                place = describe(self._stream, task, slot) + (f", {record}" if type(record) is str else "")
                self.bad.append(self._skipped(error, place))
        if self._on_error != "replace" or not good:
            return list(good.values())
        kept = list(good.values())
        return [good[slot] if slot in good else kept[slot % len(kept)] for slot in range(len(task.refs))]

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1][0].close()

    def _open(self, ref: SpanRef, first: int) -> ChunkReader:
        tick: Any = partial(self._status.enter, Phase.FETCHING)
        return self._stream.sources[ref.source].open(ref.span, ref.chunk_size, first, tick)

    def _process(self, task: ChunkTask) -> ChunkResult:
        raw, source = task.raw, self._stream.sources[task.ref.source]
        bad: list[BadSample] = []
        if raw is None:
            with closing(self._open(task.ref, task.number)) as reader:
                raw = reader.read(task.number)
        records = (
            source.parse(raw, lambda place, error: bad.append(self._skipped(error, place))) if raw else []
        )
        returned: Iterable[Any] = records
        if records and (function := self._stream.processes.get(task.ref.source)):
            self._status.enter(Phase.FETCHING, len(records))
            returned = _checked(function(records))
        made = self._encode(returned)
        length = len(made) if isinstance(made, list) else len(made.ends) - 1
        return ChunkResult(made, length, bad, type(returned) is PackedRows)

    def _skipped(self, error: Exception, place: str) -> BadSample:
        """Raises the error unless `on_error` covers it."""
        if self._on_error == "raise" or isinstance(error, NotCacheable) or is_for_trainer(error):
            self.where = place
            raise error
        trace = "".join(traceback.format_exception(error))
        return BadSample(-1, Failure.of(error, "")._replace(message=text_of(error)), trace, place)


def call_seeded(
    context: Context,
    function: Callable[[Any], Any],
    argument: Any,
    randomness: Randomness,
    inner: InnerState,
    *,
    is_copy: bool,
) -> Any:
    """Call user code with the global and the private generators seeded. The trainer's own are put back."""
    outer, this_thread.context = this_thread.context, context
    try:
        if inner.contents.generators:
            inner.seed(context.digest)
        return randomness.call(context, function, argument)
    finally:
        this_thread.context = outer
        if not is_copy:
            inner.unseed()


def describe(stream: Stream, task: ReadTask | ChunkTask | BatchTask, slot: int = -1) -> str:
    """What a task loads, or one sample of a batch."""
    if isinstance(task, BatchTask):
        if slot < 0:
            return f"batch {task.number}"
        what, ref = "a sample from", task.refs[slot]
    else:
        what, ref = f"chunk {task.number if isinstance(task, ChunkTask) else task.numbers[0]} of", task.ref
    return f"{what} {stream.sources[ref.source].describe(ref.span)}"


def _checked(returned: Any) -> Iterable[Any]:
    if isinstance(returned, (Mapping, str, bytes)) or not isinstance(returned, Iterable):
        raise TypeError(
            "process gets a list of records and must return a list or an iterator of samples, but it "
            f"returned a {type(returned).__name__}. To turn one sample into one, use transform=."
        )
    return returned
