"""The files of shared memory that workers have left, kept with their pages for the next epoch's workers.

    worker's Arena --announce--> trainer's ArenaReader --put--> SegmentStore --take--> a new worker's Arena

A file is put here only once its worker has exited and no batch is left in it, so it has one writer at a time.
The bounds are for the whole process, since a program may have many loaders. The oldest files go first.
"""

from __future__ import annotations

import io
import math
import os
import resource
from contextlib import suppress

from stoker.rank_share import rank_share

WORKER_FILES, _WORKER_BYTES = 8, 512 << 20  # the most that one worker leaves
_MEMORY_SHARE, _DESCRIPTOR_SHARE = 1 / 16, 1 / 8

_open: set[SegmentFile] = set()
# Oldest first. Whoever pops an entry owns its files: a lock could deadlock in a finalizer.
_stored: dict[tuple[SegmentFile, ...], SegmentStore] = {}


class SegmentFile(io.FileIO):
    """The trainer's descriptor of a worker's segment. A forked child closes its copy."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "r+")
        os.set_inheritable(descriptor, False)
        self.size = os.fstat(descriptor).st_size
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        super().close()

    def free(self) -> None:
        """Close it and give its pages back, even where a forked child still maps them."""
        with suppress(OSError, ValueError), self:
            self.truncate(0)


def limit_open_files() -> bool:
    """Free stored files while too many are open. False if that is not enough."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = math.inf if limit == resource.RLIM_INFINITY else limit * _DESCRIPTOR_SHARE
    for kept in list(_stored):
        if len(_open) > most:
            _free(kept)
    return len(_open) <= most


class SegmentStore:
    """One loader's files, in a set for each former worker. Any thread may use it."""

    def __init__(self) -> None:
        self._is_closed = False

    def put(self, files: list[SegmentFile]) -> None:
        """Keep the largest that fit the bounds, and free the others."""
        most, fitting = rank_share().memory * _MEMORY_SHARE, list[SegmentFile]()
        room = min(_WORKER_BYTES, most)
        for file in sorted(files, key=lambda file: -file.size):
            if file.size <= room:
                fitting.append(file)
                room -= file.size
            else:
                file.free()
        if fitting:
            _stored[tuple(fitting)] = self
        for kept in reversed(list(_stored)):
            most -= sum(file.size for file in kept)
            if most < 0:
                _free(kept)
        if self._is_closed:
            self.close()

    def take(self) -> list[SegmentFile]:
        """The files for one new worker, which the caller closes or puts back."""
        for kept, store in _stored.copy().items():
            if store is self and _stored.pop(kept, None) is not None:
                return list(kept)
        return []

    def close(self) -> None:
        """Free its files, and any that are put later."""
        self._is_closed = True
        for kept, store in _stored.copy().items():
            if store is self:
                _free(kept)


def _free(kept: tuple[SegmentFile, ...]) -> None:
    if _stored.pop(kept, None) is not None:
        for file in kept:
            file.free()


def _close_in_child() -> None:
    for file in list(_open):
        file.close()
    _stored.clear()


os.register_at_fork(after_in_child=_close_in_child)
