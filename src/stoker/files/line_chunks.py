"""Cutting line files into chunks of whole lines.

A plain file is cut into equal ranges of bytes, and a chunk has the lines that start in its range. A chunk of
a compressed file ends with the line that holds its `chunk_bytes`-th byte.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.files import errors
from stoker.files.access import Access, access_to
from stoker.files.byte_stream import ByteStream
from stoker.files.errors import Damage, too_large
from stoker.files.file_list import File, FileList
from stoker.files.formats import PLAIN
from stoker.files.sequential import Chunks, Cursor, raw_chunk
from stoker.files.source import RawChunk, Span, Spans

LEAST_RANGE_BYTES = 64
_MOST_RANGE_BYTES = 1 << 60


class LinePlace(NamedTuple):
    """The `place` of a chunk, which travels as a plain tuple."""

    file: int
    offset: int  # of its first line, in uncompressed bytes
    line: int | None  # the number of lines before it, if that is known
    fault: str | None  # of the line after its last


def line_chunk(data: bytes | bytearray | memoryview, place: LinePlace) -> RawChunk:
    return raw_chunk(data, tuple(place))


def _range_bytes(chunk_bytes: int) -> int:
    return min(max(chunk_bytes, LEAST_RANGE_BYTES), _MOST_RANGE_BYTES)


def line_spans(files: FileList, chunk_bytes: int, wanted: int) -> Spans:
    numbers = np.flatnonzero(files.sizes).astype(np.int64)
    sizes, is_plain = files.sizes[numbers], files.compressions[numbers] == PLAIN
    chunks = np.where(is_plain, -(-sizes // _range_bytes(chunk_bytes)), 1)
    steps = -(-sizes // chunks)
    in_a_span = max(1, -(-int(chunks.sum()) // wanted))
    counts = -(-chunks // in_a_span)
    of = np.repeat(np.arange(len(numbers)), counts)
    nth = np.arange(len(of)) - np.repeat(np.cumsum(counts) - counts, counts)
    first, last = (n * chunks[of] // counts[of] for n in (nth, nth + 1))
    start, stop = first * steps[of], np.minimum(last * steps[of], sizes[of])
    return Spans(numbers[of], start, stop, stop - start, np.where(is_plain[of], last - first, -1))


class RangeReader:
    """The `ChunkReader` of a span of a plain file."""

    def __init__(
        self, file: File, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]
    ) -> None:
        self._file, self._span, self._tick = file, span, tick
        self._step = -(-file.size // -(-file.size // _range_bytes(chunk_bytes)))
        # Enough to hold the end of the last line, as a rule, so that it takes no request of its own.
        self._margin = min(max(self._step // 16, 256), 128 << 10)
        self._access: Access | None = None if self.is_past_end(first) else self._open(first)

    def _open(self, number: int) -> Access:
        start = max(0, self._span.start + number * self._step - 1)
        stop = min(self._span.stop + self._margin, self._file.size)
        return access_to(self._file, start, stop, self._step, self._tick)

    def read(self, number: int) -> RawChunk | None:
        if self.is_past_end(number):
            return None
        access = self._access = self._access or self._open(number)
        start = self._span.start + number * self._step
        try:
            return self._lines(access, start, min(start + self._step, self._span.stop))
        except BaseException:
            self.close()
            raise
        finally:
            access.pause()

    def _lines(self, access: Access, start: int, stop: int) -> RawChunk:
        file = self._file
        base = max(0, start - 1)
        access.forget(base)
        data = access.read(base, min(stop + self._margin, file.size))
        last = stop - 1 - base  # a line that starts in the range follows a newline before this
        front = data.find(b"\n", 0, last) + 1 if start else 0
        place = LinePlace(file.number, base + front, None, None)
        if start and not front:
            return line_chunk(b"", place)
        end = data.find(b"\n", last) + 1
        parts = [memoryview(data)[front : end or None]]
        last_line = data.rfind(b"\n", 0, last) + 1
        position, count = base + len(data), max(self._margin, 16 << 10)
        while not end and position < file.size:
            if position - base - last_line > errors.MAX_RECORD_BYTES:
                return line_chunk(data[front:last_line], place._replace(fault=too_large("the line")))
            self._tick()
            more = access.read(position, min(position + count, file.size))
            end = more.find(b"\n") + 1
            parts.append(memoryview(more)[: end or None])
            position, count = position + len(more), min(4 * count, 8 << 20)
        return line_chunk(parts[0] if len(parts) == 1 else b"".join(parts), place)

    def is_past_end(self, number: int) -> bool:
        return self._span.start + number * self._step >= self._span.stop

    def close(self) -> None:
        access, self._access = self._access, None
        if access:
            access.close()


class _Buffer:
    """The bytes of a stream that are not yet in a chunk. Damage is kept until they have been used."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self.data = bytearray()
        self.damage: str | None = None

    def fill(self) -> bool:
        if self.damage:
            return False
        try:
            piece = self._stream.piece()
        except Damage as damage:
            self.damage = str(damage)
            return False
        self.data += piece
        return bool(piece)

    def cut(self, chunk_bytes: int) -> tuple[int, str | None]:
        """The length of the next chunk, and the fault of the line after it."""
        data, searched, scanned, last_line = self.data, chunk_bytes - 1, 0, 0
        while not (end := data.find(b"\n", searched) + 1):
            last_line = data.rfind(b"\n", scanned) + 1 or last_line
            scanned, searched = len(data), max(searched, len(data))
            if len(data) - last_line > errors.MAX_RECORD_BYTES:
                return last_line, too_large("the line")
            if not self.fill():
                return (last_line, self.damage) if self.damage else (len(data), None)
        return end, None

    def drop_line(self) -> int:
        """Returns its length."""
        dropped = 0
        while not (end := self.data.find(b"\n") + 1):
            dropped += len(self.data)
            self.data.clear()
            if dropped > errors.MAX_DISCARD_BYTES:
                self.damage = "the line before this does not end, so the rest of the file is not read"
            if not self.fill():
                break
        del self.data[:end]
        return dropped + end


def sequential_lines(file: File, stream: ByteStream, chunk_bytes: int, cursor: Cursor) -> Chunks:
    buffer = _Buffer(stream)
    data, offset, line = buffer.data, 0, 0
    while data or buffer.fill() or buffer.damage:
        end, fault = buffer.cut(chunk_bytes)
        place = LinePlace(file.number, offset, line, fault)
        ready = [line_chunk(data[:end], place) if cursor.is_wanted else None]
        offset, line = offset + end, line + data.count(b"\n", 0, end)
        del data[:end]
        if fault and fault == buffer.damage:
            cursor.is_last = True
        elif fault:
            offset += len(data)
            data.clear()
        else:
            cursor.is_last = not (data or buffer.fill() or buffer.damage)
        yield ready.pop()  # so that a reader at rest does not hold it
        if cursor.is_last:
            return
        if fault:
            offset, line = offset + buffer.drop_line(), line + 1
