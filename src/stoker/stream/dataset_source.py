"""A map-style dataset as the source of a `Stream`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from stoker import global_rng
from stoker.call_context import Context, derived_seed, this_thread
from stoker.fetch.batch import fetches_whole_batches
from stoker.files.source import RawChunk, Span, Spans
from stoker.state.contents import Contents
from stoker.state.inner import InnerState
from stoker.stream.samples import copied
from stoker.transport.size import estimate_bytes

_MEASURED = 5
_MOST_PARTS = 16
_UNKNOWN_BYTES = 4096
_NO_DATA = np.empty(0, np.uint8)


class DatasetSource:
    """A `Source` whose sizes are counted in records. A chunk is a range of indices, which `parse` fetches."""

    is_remote = False

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset, name

    def identity(self) -> dict[str, Any]:
        return {"dataset length": len(self._dataset), "records": self._measured[0]}

    def stored_bytes(self) -> int:
        return len(self._dataset)

    def record_bytes(self) -> int:
        """Rounded to a power of two, so that all ranks agree."""
        sizes = self._measured[1]
        return 1 << round(math.log2(max(1, statistics.median(sizes)))) if sizes else _UNKNOWN_BYTES

    @cached_property
    def _measured(self) -> tuple[list[int | None], list[int]]:
        """The checksums and the sizes of a few records. One that varies, even seeded, has no checksum."""
        first, second = self._probe(), self._probe()
        sums = [
            one[0] if one and other and one[0] == other[0] else None
            for one, other in zip(first, second, strict=True)
        ]
        return sums, [each[1] for each in first if each]

    def _probe(self) -> list[tuple[int, int] | None]:
        length = len(self._dataset)
        found: dict[int, Any] = dict.fromkeys(
            place * length // _MEASURED for place in range(_MEASURED) if length
        )
        inner, context = InnerState(Contents({"dataset": self._dataset}), seeds=True), Context((0,), 0, 0)
        outer, this_thread.context = this_thread.context, context
        try:
            with global_rng.preserved():
                global_rng.seed_all(context.digest)
                inner.seed(context.digest)
                for index in found:
                    with suppress(Exception):  # it is reported in its turn
                        record = self._dataset[index]
                        found[index] = derived_seed(*_exact_parts(record)) % (1 << 32), estimate_bytes(record)
        finally:
            this_thread.context = outer
            inner.unseed()
        return list(found.values())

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
        if isinstance(dataset, (list, tuple)):
            return list(map(copied, dataset[indices.start : indices.stop]))
        if fetches_whole_batches(dataset):
            with suppress(Exception):  # the loop below finds the culprit
                if type(together := dataset.__getitems__(list(indices))) is list:
                    return together
        for index in indices:
            tick()
            try:
                record = dataset[index]
                records.append(record.copy() if type(record) in (dict, list) else record)  # it may be kept
            except Exception as error:
                on_bad(f"index {index} of source {self._name!r}", error)
        return records

    def describe(self, span: Span) -> str:
        return f"indices {span.start} to {span.stop - 1} of source {self._name!r}"


def _exact_parts(value: Any) -> Iterator[Any]:
    """Some of its text and integers. Pixels and floats may differ between machines, and so may folders."""
    if isinstance(value, str):
        yield value.rpartition("/")[2][:256]
    elif isinstance(value, int):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for part in islice(value.values() if isinstance(value, Mapping) else value, _MOST_PARTS):
            yield from _exact_parts(part)
    elif str(getattr(value, "dtype", "")).endswith(("int32", "int64", "uint16")):
        yield from value.reshape(-1)[:_MOST_PARTS].tolist()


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
