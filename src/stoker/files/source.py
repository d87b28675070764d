"""What a `Stream` needs of a source of records.

    source --spans()--> Span --open()--> ChunkReader --read()--> raw chunk --parse()--> records

Spans and chunks decide the order of a stream, so they are part of the stored format: they depend on the
data and on `chunk_bytes` alone, never on where the files are or on how they are buffered.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Span(NamedTuple):
    """A part of one file that can be read without the rest. It holds any number of chunks, even none."""

    file: int
    start: int  # in the source's own unit, such as bytes, row groups or indices
    stop: int


class Spans(NamedTuple):
    """All the spans of a source, in order, as columns."""

    file: NDArray[np.int64]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]
    size: NDArray[np.int64]  # bytes as stored
    chunks: NDArray[np.int64]  # -1 for a sequential span: only reading it from its front gives its chunks

    def at(self, number: int) -> Span:
        return Span(int(self.file[number]), int(self.start[number]), int(self.stop[number]))


class RawChunk(NamedTuple):
    """A chunk that has been read and not parsed. Any worker can parse it."""

    data: NDArray[np.uint8]
    place: Any  # small and of builtins: what `parse` needs beside the data, such as the file and a line


class ChunkReader(Protocol):
    """The chunks of one span, in order. One thread at a time uses it."""

    def read(self, number: int) -> RawChunk | None:
        """A chunk, or None if the span has fewer. Numbers must rise, and those between are passed over.

        Damage that ends the span, such as a cut, is in its last chunk, for `parse` to report.
        """

    def is_past_end(self, number: int) -> bool:
        """Whether it is known, with no more reading, that the span has no such chunk."""

    def close(self) -> None: ...


class Source(Protocol):
    """Records that can be read in chunks. It is pickled or forked into each worker."""

    @property
    def is_remote(self) -> bool:
        """Reads wait on a network, so readers are opened well before they are needed."""

    def identity(self) -> dict[str, Any]:
        """A few small JSON values that change if the records do, and not if the files are moved."""

    def stored_bytes(self) -> int: ...

    def spans(self, chunk_bytes: int, wanted: int) -> Spans:
        """Files are cut where they can be, into about `wanted` spans in all, or as near to it as fits."""

    def open(self, span: Span, chunk_bytes: int, first: int, tick: Callable[[], None]) -> ChunkReader:
        """It does no I/O on this thread, but may start to fetch what chunk `first` needs.

        `tick` is called now and then during a long read, such as one that passes over many chunks.
        """

    def parse(self, chunk: RawChunk, on_bad: Callable[[str, Exception], None]) -> list[Any]:
        """The good records. `on_bad` gets the place and the error of each bad one, and may raise."""

    def describe(self, span: Span) -> str:
        """For an error, as in "data/part-3.parquet, row group 7"."""
