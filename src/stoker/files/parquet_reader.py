"""Reading a span of a Parquet file into chunks, each an Arrow stream of one batch."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stoker.files import errors
from stoker.files.access import BLOCK_BYTES, Access, Block, LocalAccess, ReadAhead
from stoker.files.background import Job, no_tick
from stoker.files.errors import Damage, MissingColumn, too_large
from stoker.files.file_list import File
from stoker.files.parquet_layout import Footer, RowGroup, plan_of
from stoker.files.sequential import Chunks, Cursor, raw_chunk
from stoker.files.source import RawChunk, Span

ALL_GROUPS = -1  # the stop of a span that was made without the footer
_BUFFER_BYTES = 64 << 10  # for each column; without one, pyarrow reads the whole row group
_MOST_CACHED_BYTES = 64 << 20


class _ArrowFile:
    """What pyarrow reads from. It keeps the error of a failed read, which must never pass for damage."""

    closed = False

    def __init__(self, access: Access, size: int) -> None:
        self._access, self._size, self._position = access, size, 0
        self._failure: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        start, stop = self._position, min(self._position + count, self._size)
        if not 0 <= start < stop:
            return b""
        self._position = stop
        try:
            return self._access.read(start, stop)
        except BaseException as error:
            self._failure = error
            raise

    def close(self) -> None:
        pass

    @contextlib.contextmanager
    def decoding(self, what: str) -> Iterator[None]:
        """Turns pyarrow's complaints into `Damage`."""
        try:
            yield
        except (MemoryError, MissingColumn):
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            failure, self._failure = self._failure, None
            raise failure or Damage(f"{what} ({str(error).strip():.300})") from None


class Footers:
    """The footers that this process read last. It has no lock, which a fork could leave taken."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        self.columns = columns
        self._cached: dict[int, Footer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, (self.columns,)

    def get(self, file: File, access: Access | None = None, keep: bool = True) -> Footer:
        if footer := self._cached.get(file.number):
            return footer
        own = ReadAhead(file, [], 0, no_tick) if file.remote else LocalAccess(file)
        source = _ArrowFile(access or own, file.size)
        with contextlib.closing(own), source.decoding("the file is truncated, damaged or not Parquet"):
            footer = Footer(pq.ParquetFile(source).metadata, file.name, self.columns)
        if keep:
            older = self._cached.copy()
            memory = footer.memory + sum(each.memory for each in older.values())
            for number, each in older.items():
                if memory > _MOST_CACHED_BYTES:
                    memory -= each.memory
                    self._cached.pop(number, None)
            self._cached[file.number] = footer
        return footer


class SpanReading:
    """One pass over a span. For a remote file, a thread gets the footer and starts the read-ahead."""

    def __init__(
        self, file: File, span: Span, footers: Footers, chunk_bytes: int, first: int, tick: Callable[[], None]
    ) -> None:
        self._file, self._span, self._footers = file, span, footers
        self._chunk_bytes, self._first, self._tick = chunk_bytes, first, tick
        self._cancelled = threading.Event()
        self._access: Access = LocalAccess(file)
        self._opening = Job(self._open_remote) if file.remote else None

    def pause(self) -> None:
        self._access.pause()

    def close(self) -> None:
        self._cancelled.set()
        self._access.close()

    def _open_remote(self) -> Footer:
        file = self._file
        # `tick` is the reader's own, so this thread does not call it.
        if self._span.stop == ALL_GROUPS and file.size <= BLOCK_BYTES:
            self._access = ReadAhead(file, [Block(0, file.size)], 0, no_tick, self._cancelled)
            return self._footer(self._access)
        footer = self._footer(ReadAhead(file, [], 0, no_tick, self._cancelled))
        plan = plan_of(_groups_from(footer, self._numbers(footer), self._chunk_bytes, self._first), file.size)
        self._access = ReadAhead(
            file, plan, self._chunk_bytes + BLOCK_BYTES // 2, self._tick, self._cancelled
        )
        return footer

    def _footer(self, access: Access | None) -> Footer:
        # A file that is one span needs its footer once in a pass.
        return self._footers.get(self._file, access, keep=self._span.stop != ALL_GROUPS)

    def _numbers(self, footer: Footer) -> list[int]:
        stop = None if self._span.stop == ALL_GROUPS else self._span.stop
        return [n for n in range(len(footer.rows))[self._span.start : stop] if footer.rows[n] > 0]

    def chunks(self, cursor: Cursor) -> Chunks:
        file = self._file
        try:
            footer = self._opening.result(file.name, self._tick) if self._opening else self._footer(None)
        except Damage as damage:
            cursor.is_last = True
            yield self._empty(0, [("its footer", str(damage))])
            return
        source = _ArrowFile(self._access, file.size)
        parquet = pq.ParquetFile(
            source,
            metadata=footer.metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        numbers = self._numbers(footer)
        row = sum(footer.rows[: self._span.start])
        for number in numbers:
            self._tick()
            group = footer.row_group(number, self._chunk_bytes)
            if cursor.number + group.chunks <= cursor.wanted:
                cursor.number += group.chunks
            else:
                self._access.forget(group.ranges[0][0] if group.ranges else 0)
                yield from self._group_chunks(parquet, source, group, row, cursor, number == numbers[-1])
            row += group.rows

    def _group_chunks(
        self, parquet: Any, source: _ArrowFile, group: RowGroup, row: int, cursor: Cursor, is_last: bool
    ) -> Chunks:
        """After damage the other chunks are empty, so that later ones keep the numbers of the metadata."""
        batches = self._batches(parquet, source, group)
        end = cursor.number + group.chunks
        for start in range(row, row + group.rows, group.chunk_rows):
            if cursor.wanted >= end:
                cursor.number = end
                return
            self._tick()
            cursor.is_last = is_last and cursor.number == end - 1
            try:
                ready = [self._chunk(next(batches, None), start, cursor)]
            except Damage as damage:
                place = f"row group {group.number}, rows {start} to {row + group.rows - 1}"
                ready = [self._empty(start, [(place, str(damage))])]
            yield ready.pop()  # so that a reader at rest does not hold it

    def _batches(self, parquet: Any, source: _ArrowFile, group: RowGroup) -> Iterator[Any]:
        if group.decoded_bytes > errors.MAX_RECORD_BYTES * group.rows:
            raise Damage(too_large("the average row"))
        columns = self._footers.columns
        batches = None
        for start in range(0, group.rows, group.chunk_rows):
            with source.decoding("the data is damaged"):
                batches = batches or parquet.iter_batches(
                    group.chunk_rows, [group.number], columns, use_threads=False
                )
                ready = [next(batches, None)]
                if ready[0] is None or ready[0].num_rows != min(group.chunk_rows, group.rows - start):
                    raise Damage("the data is damaged (it has fewer rows than the footer says)")
            yield ready.pop()

    def _empty(self, row: int, faults: list[tuple[str, str]]) -> RawChunk:
        return raw_chunk(b"", (self._file.number, row, [], faults))

    def _chunk(self, batch: Any, row: int, cursor: Cursor) -> RawChunk:
        if batch is None or not cursor.is_wanted:
            return self._empty(row, [])
        if self._footers.columns is not None:
            batch = batch.select(self._footers.columns)
        batch = batch.replace_schema_metadata()
        large = []
        if batch.get_total_buffer_size() > errors.MAX_RECORD_BYTES:
            large = [n for n in range(len(batch)) if batch.slice(n, 1).nbytes > errors.MAX_RECORD_BYTES]
        sink = pa.BufferOutputStream()
        starts = []
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            for before, after in zip([-1, *large], [*large, len(batch)], strict=True):
                if after > before + 1:
                    writer.write_batch(batch.slice(before + 1, after - before - 1))
                    starts.append(before + 1)
        faults = [(f"row {row + number}", too_large("the row")) for number in large]
        return raw_chunk(memoryview(sink.getvalue()), (self._file.number, row, starts, faults))


def _groups_from(footer: Footer, numbers: list[int], chunk_bytes: int, first: int) -> Iterator[RowGroup]:
    """The row groups that hold chunk `first` and those after it."""
    for number in numbers:
        group = footer.row_group(number, chunk_bytes)
        first -= group.chunks
        if first < 0:
            yield group
