"""The memory that outlives a worker: its board, and after that the stack that it writes as it crashes.

A socket would not do for the stack: nobody reads it then, and faulthandler's many small writes fill it.
"""

from __future__ import annotations

import faulthandler
import os
from typing import Any

from stoker.fetch.job import Board
from stoker.transport.segments import Segment

_BOARD_BYTES = 8 * Board.CELLS
SIZE = 64 << 10


class BoardFile:
    def __init__(self, descriptor: int) -> None:
        self._bytes = Segment(descriptor).view(0, SIZE)
        cells: Any = self._bytes[:_BOARD_BYTES].data.cast("d")
        self.board = Board(cells)

    def last_words(self) -> str:
        return self._bytes[_BOARD_BYTES:].tobytes().rstrip(b"\0").decode(errors="replace")


def record_crashes(descriptor: int) -> None:
    """The descriptor stays open for the rest of this process's life."""
    os.set_inheritable(descriptor, False)
    os.lseek(descriptor, _BOARD_BYTES, os.SEEK_SET)
    faulthandler.disable()  # or a handler that a library has since put in its place would stay
    faulthandler.enable(descriptor, all_threads=False)
