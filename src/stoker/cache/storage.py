"""One process's way to a cache's entries, which every process of the job on this host finds for itself."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from stoker import job
from stoker.cache import host_memory
from stoker.cache.files import process_lock
from stoker.cache.host_memory import HostMemory
from stoker.cache.store import FolderStore, MemoryStore, Store
from stoker.checks import group_rank
from stoker.rank_share import rank_share
from stoker.resources import this_process

_DEFAULT_SHARE = 4  # of memory: a quarter

_made_at: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
_by_label: weakref.WeakValueDictionary[str, Storage] = weakref.WeakValueDictionary()
_kept: set[Storage] = set()  # in a Ray actor, whose jobs end with each epoch


class Storage:
    """A cache's options, and its store once that is needed.

    Each rank makes a `Cache` of its own, and so does a spawned worker that imports the script again. They
    are one cache if they have one `label`: the same line made them, in the same turn, with equal options.
    """

    def __init__(self, label: str, folder: Path | None, max_bytes: int | None, version: Any) -> None:
        self.label, self.folder, self.max_bytes, self.version = label, folder, max_bytes, version
        self.is_closed = False
        self.memory: HostMemory | None = None  # with a folder, it holds only the counts
        self.latest_tables: dict[bytes, bytes] = {}  # in a Ray actor, by the id of the trainer's `Memo`
        self._senders_job: str | None = None  # if it was unpickled
        self._store: Store | None = None
        self._opened_for: tuple[Any, ...] = ()
        _by_label[label] = self

    @classmethod
    def made_at(cls, line: str, folder: Path | None, max_bytes: int | None, version: Any) -> Storage:
        place = ascii((line, folder, max_bytes, version))
        return cls(f"{place} {next(_made_at[place])}", folder, max_bytes, version)

    def store(self) -> Store | None:
        """None once it is closed."""
        if self._opened_for != (this_process.pid, group_rank() is None):
            self._open()
        return self._store

    def count(self, *, is_hit: bool) -> None:
        if memory := self.memory:
            memory.count(is_hit=is_hit)

    def close(self) -> None:
        with process_lock.held:
            self.is_closed, self.memory, self._store = True, None, None
            _kept.discard(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.store()  # so that the memory outlives the workers
        options = (self.label, self.folder, self.max_bytes, self.version)
        return _unpickled, (options, job.name(self._senders_job), self.is_closed)

    def _open(self) -> None:
        """In each process, and again in a new process group, whose ranks agree on the job's name."""
        with process_lock.held:
            name = xxh3_128_hexdigest(f"{job.name(self._senders_job)} {self.label}".encode())
            if not (self.is_closed or (self.memory and self.memory.name == name)):
                memory = self.memory = host_memory.attach(name)
                if self.folder:
                    self._store = self._store or FolderStore(self.folder, self.max_bytes)
                else:
                    self._store = MemoryStore(memory, self.max_bytes)
            if self.memory and not (self.memory.limit and job.is_worker()):
                self.memory.limit = max(self.memory.limit, _default_limit())
            self._opened_for = (this_process.pid, group_rank() is None)


def _default_limit() -> int:
    """Ranks that have no process group cannot share a cache, so they divide the memory."""
    share = rank_share()
    return share.memory * (share.ranks if job.adopted() else 1) // _DEFAULT_SHARE


def _unpickled(options: tuple[Any, ...], senders_job: str, is_closed: bool) -> Storage:
    with process_lock.held:
        if (storage := _by_label.get(options[0])) is None:
            storage = Storage(*options)
            storage._senders_job, storage.is_closed = senders_job, is_closed  # noqa: SLF001
        if job.is_in_ray():
            _kept.add(storage)
    return storage


def open_all() -> None:
    for storage in list(_by_label.values()):
        storage.store()
