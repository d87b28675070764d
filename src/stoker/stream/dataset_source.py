"""A map-style dataset as the source of a `Stream`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from stoker import global_rng
from stoker.call_context import Context, this_thread
from stoker.fetch.batch import fetches_whole_batches
from stoker.files.source import RawChunk, Span, Spans
from stoker.state.contents import Contents
from stoker.state.inner import InnerState
from stoker.transport.size import estimate_bytes

_MEASURED = 7
_UNKNOWN_BYTES = 4096
_NO_DATA = np.empty(0, np.uint8)


class DatasetSource:
    """A `Source` whose sizes are counted in records. A chunk is a range of indices, which `parse` fetches."""

    is_remote = False

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset, name

    def identity(self) -> dict[str, Any]:
        return {"dataset length": len(self._dataset)}

    def stored_bytes(self) -> int:
        return len(self._dataset)

    def record_bytes(self) -> int:
        """From a few records, which are seeded and rounded to a power of two so that all ranks agree."""
        sizes, length = [], len(self._dataset)
        inner, context = InnerState(Contents({"dataset": self._dataset}), seeds=True), Context((0,), 0, 0)
        outer, this_thread.context = this_thread.context, context
        try:
            with global_rng.preserved():
                global_rng.seed_all(context.digest)
                inner.seed(context.digest)
                for index in sorted({place * length // _MEASURED for place in range(_MEASURED)}):
                    with suppress(Exception):  # it is reported in its turn
                        sizes.append(estimate_bytes(self._dataset[index]))
        finally:
            this_thread.context = outer
            inner.unseed()
        return 1 << round(math.log2(max(1, statistics.median(sizes)))) if sizes else _UNKNOWN_BYTES

    def spans(self, chunk_bytes: int, wanted: int) -> Spans:
        length = len(self._dataset)
        step = chunk_bytes * max(1, length // chunk_bytes // wanted)
        start = np.arange(0, length, step)
        stop = np.minimum(start + step, length)
        return Spans(start * 0, start, stop, stop - start, -((start - stop) // chunk_bytes))

    def open(self, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]) -> _Ranges:
        return _Ranges(span, chunk_bytes, tick)

    def parse(self, chunk: RawChunk, on_bad: Callable[[str, Exception], None]) -> list[Any]:
        dataset, (indices, tick), records = self._dataset, chunk.place, []
        if fetches_whole_batches(dataset):
            with suppress(Exception):  # the loop below finds the culprit
                if type(together := dataset.__getitems__(list(indices))) is list:
                    return together
        for index in indices:
            tick()
            try:
                records.append(dataset[index])
            except Exception as error:
                on_bad(f"index {index} of source {self._name!r}", error)
        return records

    def describe(self, span: Span) -> str:
        return f"indices {span.start} to {span.stop - 1} of source {self._name!r}"


class _Ranges:
    """The `ChunkReader` of a dataset. Its chunks are parsed by the worker that reads them."""

    def __init__(self, span: Span, size: int, tick: Callable[[], None]) -> None:
        self._indices, self._size, self._tick = range(span.start, span.stop), size, tick

    def read(self, number: int) -> RawChunk | None:
        indices = self._indices[number * self._size : (number + 1) * self._size]
        return RawChunk(_NO_DATA, (indices, self._tick)) if indices else None

    def is_past_end(self, number: int) -> bool:
        return number * self._size >= len(self._indices)

    def close(self) -> None:
        pass
