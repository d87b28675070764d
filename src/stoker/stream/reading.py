"""Reading the spans that can only be read from their front, once for all of a rank's partitions.

Cursor --ReadTask--> one worker's reader --raw chunks--> the Feed of each partition that shares the span
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from stoker.engine.protocol import Result, Task
from stoker.files.source import RawChunk
from stoker.stream.dealing import Piece
from stoker.stream.layout import CutSource
from stoker.stream.tasks import ReadTask, SpanRef

_READ_BYTES, _READ_CHUNKS = 8 << 20, 64  # in one task
# A partition that falls behind the others by both of these gets a reader of its own.
_BEHIND_BYTES, _BEHIND_CHUNKS = 32 << 20, 16


@dataclass(slots=True, eq=False)
class Chunk:
    """One chunk on its way from a file to samples."""

    ref: SpanRef
    number: int
    raw: RawChunk | None = None
    error: BaseException | None = None
    result: Any = None  # a `ChunkResult`
    nbytes: int = 0
    arrays: Any = None  # if the trainer may stack its samples: `Columns.arrays`, and the tables
    tables: Any = None


class Feed:
    """The chunks of one piece that have been read and are in no window yet."""

    def __init__(self, source: CutSource, source_pass: int, piece: Piece, taken: int, owner: Any) -> None:
        spans = source.spans
        self.ref = SpanRef(source.name, spans.at(piece.span), source.chunk_size, source_pass)
        self.piece, self.owner = piece, owner
        self.taken = self.wanted = taken  # counted in the piece's own chunks
        self.chunks: deque[Chunk] = deque()
        self.cursor: Cursor | None = None
        count = int(spans.chunks[piece.span])
        self.is_read_apart = count < 0 or source.source.is_remote  # or else a chunk's own task seeks to it
        self.length = None if count < 0 else piece.length(count)
        self.source = source
        if piece.chunk(taken) >= source.past_end.get(piece.span, math.inf):
            self.length = taken
        self.least = max(1, int(spans.size[piece.span]) // source.chunk_size // piece.step)  # a guess

    @property
    def is_finished(self) -> bool:
        return self.length is not None and self.taken >= self.length

    @property
    def expected(self) -> int:
        """How many more it probably has, or fewer."""
        if self.length is not None:
            return max(0, self.length - self.taken)
        return max(self.least - self.taken, len(self.chunks), 1)

    def ahead(self, count: int = 0) -> int:
        """The number in the span of the first chunk that has not arrived, or of a later one."""
        return self.piece.chunk(self.taken + len(self.chunks) + count)

    @property
    def lacks(self) -> int:
        wanted = self.wanted if self.length is None else min(self.wanted, self.length)
        return wanted - self.taken - len(self.chunks)

    @property
    def is_complete(self) -> bool:
        return self.length is not None and self.taken + len(self.chunks) >= self.length

    def take(self) -> Chunk | None:
        """None if the next has not been read yet."""
        if self.is_read_apart and not self.chunks:
            return None
        chunk = self.chunks.popleft() if self.chunks else Chunk(self.ref, self.ahead())
        self.taken += 1
        return chunk


@dataclass(eq=False)
class Cursor:
    """The trainer's side of one worker's reader. It has one task under way at a time."""

    number: int
    feeds: list[Feed]
    worker: int
    is_busy: bool = False
    asked: list[tuple[int, Feed]] = field(default_factory=list)


class Reads:
    """The read tasks of one rank."""

    def __init__(self) -> None:
        self.workers = 1
        self._due: deque[Cursor] = deque()
        self._sent: dict[int, Cursor] = {}
        self._numbers = itertools.count()
        self._unopened: dict[int, Cursor] = {}  # remote ones that no worker has been told of

    def __bool__(self) -> bool:
        return bool(self._due)

    def open(self, feeds: list[Feed], *, is_remote: bool = False) -> None:
        """Give one reader to some pieces of a span."""
        number = next(self._numbers)
        cursor = Cursor(number, feeds, number % self.workers)
        for feed in feeds:
            feed.cursor = cursor
        if is_remote:
            self._unopened[number] = cursor

    def want(self, feed: Feed) -> None:
        """Call it after raising its `wanted`."""
        if feed.is_read_apart and feed.lacks > 0:
            if feed.cursor is None:
                self.open([feed])
            assert feed.cursor is not None
            if not feed.cursor.is_busy:
                feed.cursor.is_busy = True
                self._due.append(feed.cursor)

    def issue_again(self) -> None:
        self._due += self._sent.values()
        self._sent.clear()

    def take(self) -> Task:
        cursor = self._due.popleft()
        self._sent[cursor.number] = cursor
        ref = cursor.feeds[0].ref
        for feed in cursor.feeds:
            is_behind = len(feed.chunks) > max(_BEHIND_CHUNKS, _BEHIND_BYTES // ref.chunk_size)
            if feed.is_complete or (is_behind and feed.lacks <= 0):
                feed.cursor = None
        feeds = cursor.feeds = [feed for feed in cursor.feeds if feed.cursor]
        last = max(feed.ahead(feed.lacks - 1) for feed in feeds if feed.lacks > 0)
        most = max(1, min(_READ_CHUNKS, _READ_BYTES // ref.chunk_size))
        owners = {feed.ahead(place): feed for feed in feeds for place in range(most + 1)}
        numbers = sorted(owners)
        asked = [number for number in numbers[:most] if number <= last]
        cursor.asked = [(number, owners[number]) for number in asked]
        self._unopened.pop(cursor.number, None)
        task = ReadTask(cursor.number, ref, asked, numbers[len(asked)], self._to_open(cursor.worker))
        return Task(task, cursor.worker)

    def arrived(self, result: Result) -> list[Any]:
        """Returns the owners of the feeds that have changed."""
        cursor = self._sent.pop(result.task.payload.reader)
        cursor.worker, cursor.is_busy = result.worker, False
        if result.error is None:
            for (number, feed), raw in zip(cursor.asked, result.value.chunks, strict=False):
                feed.chunks.append(Chunk(feed.ref, number, raw))
        first = cursor.feeds[0]
        if result.error is None and first.piece.step > 1 and len(result.value.chunks) < len(cursor.asked):
            missing, known = cursor.asked[len(result.value.chunks)][0], first.source.past_end
            known[first.piece.span] = min(missing, known.get(first.piece.span, missing))
        for feed in cursor.feeds:
            if result.error is not None:
                feed.chunks.append(Chunk(feed.ref, feed.ahead(), error=result.error))
            if result.error is not None or result.value.is_last:
                feed.length = feed.taken + len(feed.chunks)
        for feed in cursor.feeds:
            self.want(feed)
        return [feed.owner for feed in cursor.feeds]

    def _to_open(self, worker: int) -> list[tuple[int, SpanRef, int]]:
        cursors = [cursor for cursor in self._unopened.values() if cursor.worker == worker]
        for cursor in cursors:
            del self._unopened[cursor.number]
        return [
            (each.number, each.feeds[0].ref, min(feed.ahead() for feed in each.feeds)) for each in cursors
        ]
