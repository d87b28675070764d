"""Tar shards. A chunk ends with the record that takes it to `chunk_bytes` of the archive."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.files import errors
from stoker.files.access import BLOCK_BYTES, Block, LocalAccess, ReadAhead, access_to
from stoker.files.background import no_tick
from stoker.files.byte_stream import PlainBytes, byte_stream
from stoker.files.errors import Damage, OnBad, refuse, report
from stoker.files.file_list import File, FileList
from stoker.files.sequential import Chunks, Cursor, Held, SequentialReader, raw_chunk, whole_files
from stoker.files.source import ChunkReader, RawChunk, Span, Spans
from stoker.files.tar_members import Record, TarWalk

Fault = tuple[str, str]  # the place in the file, and the problem


class Tar:
    """The format of tar shards. A raw chunk holds the members' bytes, and its place their names and sizes."""

    def __init__(self, files: FileList) -> None:
        self._files = files

    def spans(self, chunk_bytes: int, wanted: int) -> Spans:
        return whole_files(self._files.sizes)

    def open(self, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]) -> ChunkReader:
        return SequentialReader(partial(_begin, self._files[span.file], chunk_bytes, tick), first)

    def describe(self, span: Span) -> str:
        return self._files.name(span.file)

    def parse(self, chunk: RawChunk, on_bad: OnBad) -> list[Any]:
        file, layouts, faults = chunk.place
        for place, problem in faults:
            report(on_bad, f"{self._files.name(file)}, {place}", problem)
        data, start, records = chunk.data.data, 0, []
        for key, sizes in layouts:
            record: dict[str, Any] = {"__key__": key}
            for extension, size in sizes.items():
                record[extension] = bytes(data[start : start + size])
                start += size
            records.append(record)
        return records

    def offsets(self, file: File) -> Iterator[NDArray[np.int64]]:
        """The start and stop of each record, in rows."""
        access = access_to(file, 0, file.size, BLOCK_BYTES, no_tick)
        walk = TarWalk(PlainBytes(access, 0, file.size), no_tick)
        try:
            bounds = (
                bound for record in walk.records(lambda: False) for bound in (record.start, record.stop)
            )
            yield np.fromiter(bounds, np.int64).reshape(-1, 2)
        except Damage as damage:
            report(refuse, f"{file.name}, {_place_of(walk)}", str(damage))
        finally:
            access.close()

    def record(self, file: File, start: int, stop: int) -> list[Any]:
        """As a list of one, unless the file has been rewritten."""
        plan = [Block(start, stop)] if stop - start < errors.MAX_RECORD_BYTES else []
        access = ReadAhead(file, plan, 0, no_tick) if file.remote else LocalAccess(file)
        walk = TarWalk(PlainBytes(access, start, stop), no_tick, stop)
        try:
            found = list(walk.records(lambda: True))
        except Damage as damage:
            report(refuse, f"{file.name}, {_place_of(walk)}", str(damage))
        finally:
            access.close()
        for place, problem in _faults(found):
            report(refuse, f"{file.name}, {place}", problem)
        return [{"__key__": record.key, **record.members} for record in found]


def _begin(file: File, chunk_bytes: int, tick: Callable[[], None], cursor: Cursor) -> tuple[Held, Chunks]:
    access = access_to(file, 0, file.size, chunk_bytes, tick)
    return access, _chunks(file, TarWalk(byte_stream(file, access, tick), tick), chunk_bytes, cursor)


def _chunks(file: File, walk: TarWalk, chunk_bytes: int, cursor: Cursor) -> Chunks:
    records: list[Record] = []
    damages: list[Fault] = []

    def take() -> RawChunk | None:
        good = [record for record in records if not record.fault]
        chunk = None
        if cursor.is_wanted:
            data = b"".join([member for record in good for member in record.members.values()])
            layouts = [(r.key, {name: len(member) for name, member in r.members.items()}) for r in good]
            chunk = raw_chunk(data, (file.number, layouts, _faults(records) + damages))
        for record in good:
            record.members.clear()  # the walk still refers to the last
        records.clear()
        return chunk

    try:
        for record in walk.records(lambda: cursor.is_wanted):
            records.append(record)
            if record.stop - records[0].start >= chunk_bytes and not walk.has_ended:
                yield take()
    except Damage as damage:
        damages.append((_place_of(walk), str(damage)))
    if records or damages:
        cursor.is_last = True
        yield take()


def _faults(records: list[Record]) -> list[Fault]:
    return [(f"record {r.key!r} at byte {r.start}", r.fault) for r in records if r.fault]


def _place_of(walk: TarWalk) -> str:
    return f"byte {walk.offset}" if walk.key is None else f"record {walk.key!r}, byte {walk.offset}"
