"""The files of shared memory that workers have left, kept with their pages for the next epoch's workers.

    worker's Arena --announce--> trainer's ArenaReader --put--> SegmentStore --take--> a new worker's Arena

A file is put only once its worker has exited, and taken only once no batch is left in it, here or in a forked
child. The bounds are for the whole process, since a program may have many loaders. The oldest files go first.
"""

from __future__ import annotations

import io
import math
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from stoker.rank_share import rank_share

WORKER_FILES, _WORKER_BYTES = 8, 512 << 20  # the most that is kept for one worker
_MEMORY_SHARE, _DESCRIPTOR_SHARE = 1 / 16, 1 / 8

_open: set[SegmentFile] = set()
# The store and the worker of each, oldest first. Whoever pops a file owns it: a finalizer can take no lock.
_stored: dict[SegmentFile, tuple[SegmentStore, int]] = {}


class Holder(Protocol):
    """A batch in a file, or a forked child that shares one."""

    def is_alive(self) -> bool: ...


class SegmentFile(io.FileIO):
    """The trainer's descriptor of a worker's segment. A forked child closes its copy."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "r+")
        os.set_inheritable(descriptor, False)
        self.size = os.fstat(descriptor).st_size
        self.holders: set[Holder] = set()  # since its worker exited
        _open.add(self)

    def is_held(self) -> bool:
        return any(holder.is_alive() for holder in self.holders.copy())

    def close(self) -> None:
        _open.discard(self)
        super().close()


Keep = Callable[[list[SegmentFile]], None]  # `SegmentStore.put`, for one worker


class SegmentStore:
    """One loader's files, by the number of the worker that left them. Any thread may use it."""

    def __init__(self) -> None:
        self._is_closed = False

    def put(self, worker: int, files: list[SegmentFile]) -> None:
        """Add files, and free what passes a bound: of a worker's, first the held ones, then the small."""
        _stored.update(dict.fromkeys(files, (self, worker)))
        own = sorted(self._files_of(worker), key=lambda file: (not file.is_held(), file.size))
        for file in own[:-WORKER_FILES]:
            _free(file)
        _limit_bytes(own[-WORKER_FILES:], _WORKER_BYTES)
        _limit_bytes(list(_stored), rank_share().memory * _MEMORY_SHARE)
        if self._is_closed:
            self.close()

    def take(self, worker: int) -> list[SegmentFile]:
        """The files for a new worker, which the caller closes or puts back."""
        free = [file for file in self._files_of(worker) if not file.is_held()]
        return [file for file in free[:WORKER_FILES] if _stored.pop(file, None) is not None]

    def close(self) -> None:
        """Free its files, and any that are put later."""
        self._is_closed = True
        for file, (store, _) in _stored.copy().items():
            if store is self:
                _free(file)

    def _files_of(self, worker: int) -> list[SegmentFile]:
        return [file for file, owner in _stored.copy().items() if owner == (self, worker)]


def limit_open_files() -> bool:
    """Free stored files while too many are open. False if that is not enough."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = math.inf if limit == resource.RLIM_INFINITY else limit * _DESCRIPTOR_SHARE
    for file in list(_stored):
        if len(_open) > most:
            _free(file)
    return len(_open) <= most


def _limit_bytes(files: list[SegmentFile], room: float) -> None:
    """Keep those that fit, from the last to the first."""
    for file in reversed(files):
        if file.size <= room:
            room -= file.size
        else:
            _free(file)


def _free(file: SegmentFile) -> None:
    if _stored.pop(file, None) is not None:
        with suppress(OSError), file:
            if not file.is_held():
                file.truncate(0)  # a forked child may still map it, which would keep its pages


def _close_in_child() -> None:
    for file in list(_open):
        file.close()
    _stored.clear()


os.register_at_fork(after_in_child=_close_in_child)
