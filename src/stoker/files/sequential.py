"""The reader of a span whose chunks can only be found from its front."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.files.source import RawChunk, Spans

Chunks = Generator[RawChunk | None, None, None]  # None for one that is passed over


class Cursor:
    """What a reader and the generator of its chunks tell each other."""

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self.number = 0  # of the chunk that is being made
        self.is_last = False  # set before a chunk is yielded, if that is known

    @property
    def is_wanted(self) -> bool:
        return self.number >= self.wanted


class Held(Protocol):
    """What a generator of chunks holds, such as a descriptor or requests under way."""

    def pause(self) -> None: ...

    def close(self) -> None: ...


class SequentialReader:
    """A `ChunkReader` over a generator. After an error, the next read starts again from the front."""

    def __init__(self, begin: Callable[[Cursor], tuple[Held, Chunks]], first: int) -> None:
        self._begin = begin
        self._cursor = Cursor(first)
        self._running: tuple[Held, Chunks] | None = begin(self._cursor)

    def read(self, number: int) -> RawChunk | None:
        if self.is_past_end(number):
            return None
        if self._running is None or number < max(self._cursor.number, self._cursor.wanted):
            self.close()
            self._cursor = Cursor(number)
            self._running = self._begin(self._cursor)
        cursor, (held, chunks) = self._cursor, self._running
        cursor.wanted = number
        try:
            found = None
            for chunk in chunks:
                cursor.number += 1
                if cursor.number > number:
                    found = chunk
                    break
            else:
                cursor.is_last = True
        except BaseException:
            cursor.is_last = False
            self.close()
            raise
        if cursor.is_last:
            self.close()
        else:
            held.pause()
        return found

    def is_past_end(self, number: int) -> bool:
        return self._cursor.is_last and number >= self._cursor.number

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].close()


def raw_chunk(data: bytes | bytearray | memoryview, place: object) -> RawChunk:
    return RawChunk(np.frombuffer(data, np.uint8), place)


def whole_files(sizes: NDArray[np.int64]) -> Spans:
    """One sequential span for each file that is not empty."""
    files = np.flatnonzero(sizes).astype(np.int64)
    return Spans(files, np.zeros_like(files), sizes[files], sizes[files], np.full_like(files, -1))
