"""Parquet. A span is a range of row groups, and each row group is cut into chunks of equal rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.files.arrow_records import records_of
from stoker.files.errors import Damage, OnBad, report
from stoker.files.file_list import File, FileList
from stoker.files.parquet_reader import ALL_GROUPS, Footers, SpanReading
from stoker.files.sequential import Chunks, Cursor, Held, SequentialReader, whole_files
from stoker.files.source import ChunkReader, RawChunk, Span, Spans

_MOST_FOOTERS = 256  # that are read before the first record
_FAR_LARGER = 8  # times the median file
# Footers that take more memory than this are read again for each span, so spans must be far larger.
_HEAVY_FOOTERS = 64 << 20
_LEAST_SPANS = 64  # of a file, even then
_BAD_VALUE = (pa.ArrowInvalid, ValueError, OverflowError)  # such as bad UTF-8, or the year 300,000


class _Outline(NamedTuple):
    """What cutting a file into spans needs of its footer."""

    rows: list[int]  # of each row group
    stored_bytes: int
    memory: int


class Parquet:
    """The format of Parquet files."""

    def __init__(self, files: FileList, columns: Sequence[str] | None) -> None:
        self._files, self._footers = files, Footers(columns)

    def spans(self, chunk_bytes: int, wanted: int) -> Spans:
        whole = whole_files(self._files.sizes)
        whole.stop[:] = ALL_GROUPS
        numbers = whole.file
        if len(numbers) > _MOST_FOOTERS:
            largest = np.argsort(-whole.size, kind="stable")[:_MOST_FOOTERS]
            numbers = np.sort(numbers[largest[whole.size[largest] > _FAR_LARGER * np.median(whole.size)]])
        found = zip(numbers.tolist(), self._files.map(self._outline, numbers.tolist()), strict=True)
        outlines = {number: outline for number, outline in found if outline}
        in_a_span = max(1, -(-sum(len(outline.rows) for outline in outlines.values()) // wanted))
        are_heavy = len(outlines) > 1 and sum(each.memory for each in outlines.values()) > _HEAVY_FOOTERS
        cut = []
        for number, (rows, footer_bytes, _) in outlines.items():
            count, size, total = -(-len(rows) // in_a_span), int(self._files.sizes[number]), sum(rows)
            if are_heavy:
                count = min(count, max(_LEAST_SPANS, size // (8 * footer_bytes)))
            for start, stop in pairwise(step * len(rows) // max(1, count) for step in range(count + 1)):
                if share := sum(rows[start:stop]):
                    cut.append((number, start, stop, max(1, size * share // total), -1))
        uncut = np.stack(whole, axis=1)[~np.isin(whole.file, list(outlines))]
        table = np.concatenate([uncut, np.array(cut, np.int64).reshape(-1, 5)])
        return Spans(*table[np.argsort(table[:, 0], kind="stable")].T.copy())

    def _outline(self, file: File) -> _Outline | None:
        try:
            footer = self._footers.get(file)
        except Damage:
            return None  # its span reports it, so that it can be skipped
        return _Outline(footer.rows, footer.stored_bytes, footer.memory)

    def open(self, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]) -> ChunkReader:
        def begin(cursor: Cursor) -> tuple[Held, Chunks]:
            reading = SpanReading(
                self._files[span.file], span, self._footers, chunk_bytes, cursor.wanted, tick
            )
            return reading, reading.chunks(cursor)

        return SequentialReader(begin, first)

    def describe(self, span: Span) -> str:
        name = self._files.name(span.file)
        if span.stop == ALL_GROUPS:
            return name
        if span.stop == span.start + 1:
            return f"{name}, row group {span.start}"
        return f"{name}, row groups {span.start} to {span.stop - 1}"

    def parse(self, chunk: RawChunk, on_bad: OnBad) -> list[Any]:
        file, first_row, starts, faults = chunk.place
        faults, records = list(faults), []
        batches = pa.ipc.open_stream(pa.py_buffer(chunk.data)) if starts else []
        for start, batch in zip(starts, batches, strict=True):
            try:
                records += records_of(batch)
            except _BAD_VALUE:
                for row in range(len(batch)):
                    try:
                        records += records_of(batch.slice(row, 1))
                    except _BAD_VALUE as error:
                        faults.append((f"row {first_row + start + row}", f"a value cannot be read ({error})"))
        for place, problem in faults:
            report(on_bad, f"{self._files.name(file)}, {place}", problem)
        return records
