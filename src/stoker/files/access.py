"""How one reader gets at a file's bytes: from the disk as it asks, or from a network ahead of need."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

from stoker.files.background import Job
from stoker.files.file_list import File

BLOCK_BYTES = 2 << 20  # a request costs a few milliseconds of CPU, so it should not be small
_LEAST_WEIGHT = BLOCK_BYTES // 16  # what a small block counts for, which bounds the requests under way
_MOST_GROWTH = 32 << 20  # of one reader's window
_MOST_TOTAL_GROWTH = 64 << 20  # of all the windows in a process

_growth: dict[int, int] = {}
os.register_at_fork(after_in_child=_growth.clear)


class Access(Protocol):
    """One reader's way to the bytes of one file."""

    def read(self, start: int, stop: int) -> bytes:
        """All of a range that lies inside the file."""

    def forget(self, before: int) -> None:
        """No byte before this offset will be needed."""

    def pause(self) -> None:
        """No read will come for a while."""

    def close(self) -> None: ...


class LocalAccess:
    """A local file. Its descriptor is held only until a `pause`, since a rank has hundreds of readers."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._descriptor: int | None = None

    def read(self, start: int, stop: int) -> bytes:
        if self._descriptor is None:
            self._descriptor = self._file.open()
        return self._file.read_from(self._descriptor, start, stop)

    def forget(self, before: int) -> None:
        pass

    def pause(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    close = pause


class Block:
    """A range that one request fetches. Those of one `lane` are read in order, so each frees the last."""

    def __init__(self, start: int, stop: int, lane: int | None = None) -> None:
        self.start, self.stop, self.lane = start, stop, lane
        self.job: Job[bytes] | None = None
        self.is_reached = False


def blocks_of(start: int, stop: int, lane: int = 0, most: int = BLOCK_BYTES) -> Iterator[Block]:
    count = -((start - stop) // most)
    for number in range(count):
        low, high = (start + (stop - start) * step // count for step in (number, number + 1))
        yield Block(low, high, lane)


class ReadAhead:
    """Fetches the blocks of a plan in its order, a window ahead of the reader. It starts at once.

    The window is about one block, which is enough where many readers take turns. It doubles whenever the
    reader has to wait, within a budget for the whole process. What is not in the plan is fetched on demand.
    """

    def __init__(
        self,
        file: File,
        plan: Iterable[Block],
        window: int,
        tick: Callable[[], None],
        cancelled: threading.Event | None = None,
    ) -> None:
        self._file, self._plan, self._tick = file, iter(plan), tick
        self._cancelled = cancelled or threading.Event()
        self._window = min(max(window, BLOCK_BYTES // 2), _MOST_GROWTH)
        self._blocks: list[Block] = []
        self._forgotten = 0
        self._has_read = False
        self._top_up()

    def read(self, start: int, stop: int) -> bytes:
        needed = []
        position = start
        while position < stop:
            block = self._find(position) or Block(position, stop)
            needed.append((block, block.job or self._start(block), block.is_reached))
            block.is_reached = True
            position = block.stop
        if not all(was_reached for _, _, was_reached in needed):
            if self._has_read and not all(job.is_done for _, job, _ in needed):
                self._grow()
            self._drop_passed(needed[0][0])
            self._top_up()
        self._has_read = True
        parts = []
        for block, job, _ in needed:
            data = memoryview(job.result(self._file.name, self._tick))
            parts.append(data[max(0, start - block.start) : stop - block.start])
        return b"".join(parts)

    def forget(self, before: int) -> None:
        self._forgotten = before
        if any(block.stop <= before for block in self._blocks):
            self._blocks = [block for block in self._blocks if block.stop > before]

    def pause(self) -> None:
        pass

    def close(self) -> None:
        """A request under way is not tried again, and its thread ends with it."""
        self._cancelled.set()
        self._blocks = []
        _growth.pop(id(self), None)

    def __del__(self) -> None:
        if _growth:  # None when the interpreter shuts down
            _growth.pop(id(self), None)

    def _start(self, block: Block) -> Job[bytes]:
        block.job = Job(partial(self._file.read, block.start, block.stop, self._cancelled))
        return block.job

    def _known_blocks(self) -> Iterator[Block]:
        """Those already taken from the plan, and then more of it."""
        yield from self._blocks
        for block in self._plan:
            if block.stop > self._forgotten:
                self._blocks.append(block)
                yield block

    def _find(self, offset: int) -> Block | None:
        return next((block for block in self._known_blocks() if block.start <= offset < block.stop), None)

    def _drop_passed(self, current: Block) -> None:
        if current.lane is not None:
            self._blocks = [b for b in self._blocks if b.lane != current.lane or b.stop > current.start]

    def _top_up(self) -> None:
        room = self._window + _growth.get(id(self), 0)
        for block in self._known_blocks():
            if room <= 0 or self._cancelled.is_set():
                return
            if not block.is_reached:
                room -= max(block.stop - block.start, _LEAST_WEIGHT)
                if not block.job:
                    self._start(block)

    def _grow(self) -> None:
        own = _growth.get(id(self), 0)
        free = _MOST_TOTAL_GROWTH - sum(_growth.copy().values())
        _growth[id(self)] = min(own + max(0, min(own + self._window, free)), _MOST_GROWTH)


def access_to(file: File, start: int, stop: int, chunk_bytes: int, tick: Callable[[], None]) -> Access:
    """For a reader that goes through one range from its front."""
    if file.remote:
        return ReadAhead(file, blocks_of(start, stop), chunk_bytes + chunk_bytes // 4, tick)
    return LocalAccess(file)
