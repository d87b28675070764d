"""The `Source` of a list of files: what all formats share, and the choice among them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, Protocol

from stoker.files.background import no_tick
from stoker.files.errors import OnBad, refuse
from stoker.files.file_list import FileList
from stoker.files.source import ChunkReader, RawChunk, Span, Spans

_ITERATION_CHUNK_BYTES = 1 << 20
_OPENED_EARLY = 8  # remote files, in an iteration


class Format(Protocol):
    """The methods of a `Source` that depend on the format."""

    def spans(self, chunk_bytes: int, wanted: int) -> Spans: ...

    def open(self, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]) -> ChunkReader: ...

    def parse(self, chunk: RawChunk, on_bad: OnBad) -> list[Any]: ...

    def describe(self, span: Span) -> str: ...


def _format(name: str, files: FileList, columns: Sequence[str] | None) -> Format:
    """Each imports its own libraries."""
    if name == "parquet":
        from stoker.files.parquet import Parquet

        return Parquet(files, columns)
    if name == "tar":
        from stoker.files.tar import Tar

        return Tar(files)
    from stoker.files.lines import Lines

    return Lines(files, is_json=name == "jsonl")


class FileSource:
    """The records of files of one format, in chunks. `Source` documents its methods."""

    def __init__(self, files: FileList, format: str, columns: Sequence[str] | None) -> None:
        self._files, self._name, self._columns = files, format, columns
        self.format = _format(format, files, columns)
        self._contents: str | None = None

    @property
    def is_remote(self) -> bool:
        return self._files.is_remote

    def identity(self) -> dict[str, Any]:
        self._contents = self._contents or self._files.contents_digest()
        return {
            "format": self._name,
            "columns": None if self._columns is None else list(self._columns),
            "files": len(self._files),
            "bytes": self.stored_bytes(),
            "names": self._files.names_digest(),
            "contents": self._contents,
        }

    def stored_bytes(self) -> int:
        return int(self._files.sizes.sum())

    def spans(self, chunk_bytes: int, wanted: int) -> Spans:
        return self.format.spans(chunk_bytes, max(1, wanted))

    def open(self, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]) -> ChunkReader:
        return self.format.open(span, chunk_bytes, first, tick)

    def parse(self, chunk: RawChunk, on_bad: OnBad) -> list[Any]:
        return self.format.parse(chunk, on_bad)

    def describe(self, span: Span) -> str:
        return self.format.describe(span)

    def records(self) -> Iterator[Any]:
        """All of them, in order. A bad one raises after the good ones of earlier chunks."""
        spans = self.spans(_ITERATION_CHUNK_BYTES, 1)
        waiting = (self.open(spans.at(n), _ITERATION_CHUNK_BYTES, 0, no_tick) for n in range(len(spans.file)))
        readers: deque[ChunkReader] = deque()
        try:
            readers.extend(islice(waiting, _OPENED_EARLY if self.is_remote else 1))
            while readers:
                for number in count():
                    if (chunk := readers[0].read(number)) is None:
                        break
                    yield from self.parse(chunk, refuse)
                readers.popleft().close()
                readers.extend(islice(waiting, 1))
        finally:
            for reader in readers:
                reader.close()
