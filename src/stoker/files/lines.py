"""JSON Lines and text: from chunks of lines to records."""

from __future__ import annotations

import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.files import errors
from stoker.files.access import BLOCK_BYTES, access_to
from stoker.files.background import no_tick
from stoker.files.byte_stream import byte_stream
from stoker.files.errors import OnBad, refuse, report, too_large
from stoker.files.file_list import File, FileList
from stoker.files.formats import PLAIN
from stoker.files.line_chunks import LinePlace, RangeReader, line_chunk, line_spans, sequential_lines
from stoker.files.sequential import Chunks, Cursor, Held, SequentialReader
from stoker.files.source import ChunkReader, RawChunk, Span, Spans

# How far into a file the lines are counted, to give an error a line's number in place of an offset.
_MOST_COUNTED_LOCAL = 1 << 30
_MOST_COUNTED_REMOTE = 8 << 20
_COUNTING_STEP = 1 << 20
_MAY_START_BLANK = np.frombuffer(b" \t\r\n\v\f" + BOM_UTF8[:1], np.uint8)

_decode = msgspec.json.Decoder().decode
Faults = list[tuple[int, str]]  # by the number of the line in its chunk


class Lines:
    """The format of JSON Lines, or of text."""

    def __init__(self, files: FileList, is_json: bool) -> None:
        self._files, self._is_json = files, is_json
        self._counted: dict[tuple[int, int], int] = {}  # the newlines in a step of a file

    def spans(self, chunk_bytes: int, wanted: int) -> Spans:
        return line_spans(self._files, chunk_bytes, wanted)

    def open(self, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]) -> ChunkReader:
        file = self._files[span.file]
        if file.compression == PLAIN:
            return RangeReader(file, span, chunk_bytes, first, tick)
        return SequentialReader(partial(_begin, file, chunk_bytes, tick), first)

    def describe(self, span: Span) -> str:
        file = self._files[span.file]
        is_whole = span.stop - span.start == file.size
        return file.name if is_whole else f"{file.name}, bytes {span.start} to {span.stop}"

    def parse(self, chunk: RawChunk, on_bad: OnBad) -> list[Any]:
        place, data = LinePlace(*chunk.place), chunk.data.tobytes()
        body = data if place.offset else data.removeprefix(BOM_UTF8)
        records, faults = _json_records(body) if self._is_json else _text_records(body)
        if place.fault:
            faults.append((data.count(b"\n"), place.fault))
        if faults:
            name, before = self._files.name(place.file), self._lines_before(place)
            starts = [0, *(np.flatnonzero(chunk.data == 10) + 1).tolist()]
            for number, problem in faults:
                if before is None:
                    report(on_bad, f"{name}, the line at byte {place.offset + starts[number]}", problem)
                else:
                    report(on_bad, f"{name}, line {before + number + 1}", problem)
        return records

    def _lines_before(self, place: LinePlace) -> int | None:
        if place.line is not None:
            return place.line
        file = self._files[place.file]
        if place.offset > (_MOST_COUNTED_REMOTE if file.remote else _MOST_COUNTED_LOCAL):
            return None
        if len(self._counted) > 16384:
            self._counted = {}
        counted, steps = self._counted, place.offset // _COUNTING_STEP
        try:
            for step in range(steps):
                if (file.number, step) not in counted:
                    data = file.read(step * _COUNTING_STEP, (step + 1) * _COUNTING_STEP)
                    counted[file.number, step] = data.count(b"\n")
            rest = file.read(steps * _COUNTING_STEP, place.offset).count(b"\n")
        except OSError:
            return None
        return rest + sum(counted[file.number, step] for step in range(steps))

    def offsets(self, file: File) -> Iterator[NDArray[np.int64]]:
        """The start and stop of each record, in rows."""
        held, chunks = _begin(file, BLOCK_BYTES, no_tick, Cursor(0))
        try:
            for chunk in filter(None, chunks):
                place, data = LinePlace(*chunk.place), chunk.data
                if place.fault:
                    line = (place.line or 0) + np.count_nonzero(data == 10) + 1
                    report(refuse, f"{file.name}, line {line}", place.fault)
                stops = np.append(np.flatnonzero(data[:-1] == 10) + 1, len(data))
                rows = np.stack([np.append(0, stops[:-1]), stops], axis=1)
                if self._is_json:
                    doubtful = np.flatnonzero(np.isin(data[rows[:, 0]], _MAY_START_BLANK)).tolist()
                    blank = [row for row in doubtful if _is_blank(data[slice(*rows[row])].tobytes())]
                    rows = np.delete(rows, blank, axis=0)
                elif file.size == len(BOM_UTF8) and data.tobytes() == BOM_UTF8:
                    return
                yield rows + place.offset
        finally:
            held.close()

    def record(self, file: File, start: int, stop: int) -> list[Any]:
        """As a list of one, unless the file has been rewritten."""
        return self.parse(
            line_chunk(file.read(start, stop), LinePlace(file.number, start, None, None)), refuse
        )


def _begin(file: File, chunk_bytes: int, tick: Callable[[], None], cursor: Cursor) -> tuple[Held, Chunks]:
    access = access_to(file, 0, file.size, chunk_bytes, tick)
    return access, sequential_lines(file, byte_stream(file, access, tick), chunk_bytes, cursor)


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(BOM_UTF8).strip()


def _json_records(data: bytes) -> tuple[list[Any], Faults]:
    records: list[Any] = []
    faults: Faults = []
    limit = errors.MAX_RECORD_BYTES
    for number, line in enumerate(data.split(b"\n")):
        if len(line) > limit:
            faults.append((number, too_large("the line")))
            continue
        try:
            records.append(_decode(line))
            continue
        except (msgspec.DecodeError, ValueError, RecursionError):
            if _is_blank(line):
                continue
        # Python's own writer gives NaN, Infinity and lone surrogates, which only its own reader takes.
        try:
            records.append(json.loads(line.decode("utf-8-sig")))
        except UnicodeDecodeError as error:
            faults.append((number, _not_utf8(line, error)))
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            faults.append((number, f"it is not one JSON value ({problem}): {error.doc[:60]!r}"))
        except (ValueError, RecursionError) as error:
            faults.append((number, f"the JSON cannot be read ({error})"))
    return records, faults


def _text_records(data: bytes) -> tuple[list[Any], Faults]:
    records: list[Any] = []
    faults: Faults = []
    if not data:
        return records, faults
    limit = errors.MAX_RECORD_BYTES
    for number, line in enumerate(data.removesuffix(b"\n").split(b"\n")):
        if len(line) > limit:
            faults.append((number, too_large("the line")))
            continue
        try:
            records.append({"text": line.removesuffix(b"\r").decode()})
        except UnicodeDecodeError as error:
            faults.append((number, _not_utf8(line, error)))
    return records, faults


def _not_utf8(line: bytes, error: UnicodeDecodeError) -> str:
    if line.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return "the file is UTF-16, and must be UTF-8"
    return f"it is not UTF-8 ({error.reason} at byte {error.start + 1} of the line)"
