"""The three kinds of task of a `Stream`, and what comes of them."""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.fetch.messages import BadSample
from stoker.files.source import RawChunk, Span
from stoker.stream.samples import Samples, Selection


class SpanRef(NamedTuple):
    """A span in one pass over one source."""

    source: str
    span: Span
    chunk_size: int
    source_pass: int


class ReadTask(NamedTuple):
    """Read some chunks of a span. The worker keeps its reader, so the next such task should go there too."""

    reader: int
    ref: SpanRef
    numbers: list[int]
    following: int  # the next that will be asked for
    to_open: list[tuple[int, SpanRef, int]]  # readers that can start to fetch, each with its first chunk


class ReadResult(NamedTuple):
    """The chunks that there were of those asked for."""

    chunks: list[RawChunk]
    is_last: bool  # the span has no more for this reader


class ChunkTask(NamedTuple):
    """Turn a chunk into samples."""

    ref: SpanRef
    number: int
    raw: RawChunk | None  # None if the worker can seek to it


class ChunkResult(NamedTuple):
    """A chunk's samples, and the records that `on_error` skipped."""

    samples: Samples
    length: int
    bad: list[BadSample]
    is_packed: bool


class BatchTask(NamedTuple):
    """Transform and collate some samples."""

    number: int
    key: tuple[Any, ...]  # of the batch's random numbers
    samples: list[Any] | Selection
    refs: list[SpanRef]  # where each came from
    # Each sample's partition and its index there, which key its random numbers on any world size.
    partitions: list[int]
    indices: list[int]
    fatal: tuple[tuple[int, str], ...] = ()  # the slots that kill their worker, each with how
