"""Where a cache's tables are, and the bound on their total size: regions of one memory, or files."""

from __future__ import annotations

import os
import re
import shutil
import stat
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from xxhash import xxh3_64_digest

from stoker.cache import host_memory
from stoker.cache.files import File, WriterLock
from stoker.cache.host_memory import HostMemory
from stoker.cache.table import EMPTY_BYTES, Entry, Header, Table
from stoker.transport.segments import discard_range

T = TypeVar("T")
_TOTAL = struct.Struct("<q")  # followed by its checksum
_NAME_BYTES, _MOST_OPEN = 16, 64
_REGION_BYTES = 1 << 42
_TABLE_FILE = re.compile(r"([0-9a-f]{32})\.stoker-cache")
_LOCK_FILE = "lock.stoker-cache"


class Store(ABC):
    """Tables by name. A method raises OSError if the system refuses something, and leaves the store whole.

    The total is kept in the file that writers lock. It is counted again if it is damaged, and after a drop.
    """

    def __init__(self) -> None:
        self._lock = WriterLock()
        self._tables: dict[bytes, Table] = {}  # those that are open
        self._distrusted: deque[bytes] = deque(maxlen=_MOST_OPEN)  # generations that were found wrong
        self._full_at: tuple[int, int] | None = None  # the total and the limit when an entry last did not fit

    @property
    @abstractmethod
    def limit(self) -> int:
        """The bound on the total, in bytes."""

    @abstractmethod
    def find(self, name: bytes) -> Table | None: ...

    @abstractmethod
    def _control(self) -> File: ...

    @abstractmethod
    def _names(self) -> list[bytes]: ...

    @abstractmethod
    def _add(self, name: bytes) -> Table: ...

    @abstractmethod
    def _remove(self, table: Table) -> None: ...

    @abstractmethod
    def _size(self, table: Table, header: Header | None) -> int: ...

    def _is_whole(self, table: Table, header: Header) -> bool:
        return True

    def get(self, name: bytes, key: bytes) -> tuple[bytes, memoryview] | None:
        """The generation of the table, and the data of its entry."""
        table, header = self._open(name)
        if table and header and header.generation not in self._distrusted:
            data = table.get(header, key)
            return None if data is None else (header.generation, data)
        return None

    def sizes(self) -> tuple[int, int]:
        """The entries and the bytes of all tables."""
        entries = size = 0
        for name in self._names():
            if table := self.find(name):
                header = table.header()
                entries, size = entries + (header.entries if header else 0), size + self._size(table, header)
        return entries, size

    def is_full(self) -> bool:
        """An entry did not fit, and nothing has changed since. So another is not worth encoding."""
        return self._full_at is not None and self._full_at == (self._stored_total(), self.limit)

    def put(self, name: bytes, key: bytes, entry: Entry) -> None:
        """Add an entry if it fits."""
        self._locked(self._put, name, key, entry)

    def drop(self, name: bytes, generation: bytes | None = None) -> int:
        """Remove a table, unless it has been made anew since that `generation`. Returns its entries."""
        if generation:
            self._distrusted.append(generation)  # in case the lock cannot be had
        return self._locked(self._drop, name, generation)

    def clear(self) -> None:
        self._locked(self._clear)

    def _locked(self, function: Callable[..., T], *args: Any) -> T:
        return self._lock.call(self._control(), function, *args)

    def _put(self, name: bytes, key: bytes, entry: Entry) -> None:
        table, header = self._open(name)
        if table and header and not self._is_whole(table, header):
            self._tables.pop(name, None)  # another may have taken its place
            table, header = self._open(name)
        if table and not (
            header and self._is_whole(table, header) and header.generation not in self._distrusted
        ):
            self._remove(table)
            self._count()
            header = None
        total = self._stored_total()
        total, limit = self._count() if total is None else total, self.limit
        if total + entry.size + (0 if header else EMPTY_BYTES) > limit:
            self._full_at = (total, limit) if limit - total < limit // 64 else None
            return
        if table is None or header is None:
            table = self._add(name)
            header, total = table.create(), total + EMPTY_BYTES
        self._store_total(total + entry.size)  # first, so that a killed writer leaves it too high
        grown = 0
        try:
            grown = table.put(header, key, entry, limit - total)
        finally:
            if grown != entry.size:
                self._store_total(total + grown)

    def _drop(self, name: bytes, generation: bytes | None) -> int:
        header = (table := self.find(name)) and table.header()
        self._tables.pop(name, None)
        if not table or (header and generation not in (None, header.generation)):
            return 0
        self._remove(table)
        self._count()
        return header.entries if header else 0

    def _clear(self) -> None:
        for table in filter(None, map(self.find, self._names())):
            self._remove(table)
        self._count()

    def _open(self, name: bytes) -> tuple[Table | None, Header | None]:
        if (table := self._tables.get(name)) and (header := table.header()):
            return table, header
        if len(self._tables) >= _MOST_OPEN:  # each may hold a descriptor
            self._tables = {}
        if (table := self.find(name)) is None:
            self._tables.pop(name, None)
            return None, None
        self._tables[name] = table
        return table, table.header()

    def _stored_total(self) -> int | None:
        raw = os.pread(self._control().fd, _TOTAL.size + 8, 0)
        return _TOTAL.unpack_from(raw)[0] if xxh3_64_digest(raw[:8]) == raw[8:] else None

    def _store_total(self, total: int) -> None:
        raw = _TOTAL.pack(total)
        os.pwrite(self._control().fd, raw + xxh3_64_digest(raw), 0)

    def _count(self) -> int:
        self._store_total(total := self.sizes()[1])
        return total


class MemoryStore(Store):
    """Tables in sparse regions of the host's memory, which a directory of their names lists in order."""

    def __init__(self, memory: HostMemory, max_bytes: int | None) -> None:
        super().__init__()
        self._memory, self._max_bytes = memory, max_bytes

    @property
    def limit(self) -> int:
        return min(self._memory.limit if self._max_bytes is None else self._max_bytes, _REGION_BYTES)

    def find(self, name: bytes) -> Table | None:
        number = self._number(name)
        return None if number is None else self._table(name, number)

    def _control(self) -> File:
        return self._memory.file

    def _names(self) -> list[bytes]:
        directory = self._directory()
        places = range(0, len(directory.rstrip(b"\0")), _NAME_BYTES)
        return [name for place in places if any(name := directory[place : place + _NAME_BYTES])]

    def _add(self, name: bytes) -> Table:
        if (number := self._number(bytes(_NAME_BYTES))) is None:
            raise OSError("The cache holds too many functions.")
        self._list(name, number)
        return self._table(name, number)

    def _remove(self, table: Table) -> None:
        table.invalidate()
        discard_range(table.file.fd, table.base, _REGION_BYTES)
        self._list(bytes(_NAME_BYTES), table.base // _REGION_BYTES)

    def _size(self, table: Table, header: Header | None) -> int:
        return header.end if header else 0

    def _directory(self) -> bytes:
        return os.pread(self._memory.file.fd, host_memory.END - host_memory.DIRECTORY, host_memory.DIRECTORY)

    def _number(self, name: bytes) -> int | None:
        directory, place = self._directory(), 0
        while (place := directory.find(name, place)) >= 0:
            if place % _NAME_BYTES == 0:
                return place // _NAME_BYTES
            place += 1
        return None

    def _list(self, name: bytes, number: int) -> None:
        os.pwrite(self._memory.file.fd, name, host_memory.DIRECTORY + number * _NAME_BYTES)

    def _table(self, name: bytes, number: int) -> Table:
        return Table(name, self._memory.file, host_memory.END + number * _REGION_BYTES)


class FolderStore(Store):
    """Tables as files of a folder, which other runs may be using too."""

    def __init__(self, folder: Path, max_bytes: int | None) -> None:
        super().__init__()
        self._folder = folder
        self._lock_file: File | None = None
        self._limit = max_bytes or 0
        with suppress(OSError):
            if max_bytes is None:  # with what is there already, so that each run does not take half again
                make_private_folder(folder)
                self._limit = (shutil.disk_usage(folder).free + self.sizes()[1]) // 2
            self._locked(self._count)  # files may have been deleted by hand

    @property
    def limit(self) -> int:
        return self._limit

    def find(self, name: bytes) -> Table | None:
        with suppress(OSError):
            return Table(name, _open_own(self._path(name), 0))
        return None

    def put(self, name: bytes, key: bytes, entry: Entry) -> None:
        if self._lock_file and not os.fstat(self._lock_file.fd).st_nlink:  # the folder was emptied
            self._lock_file = None
        super().put(name, key, entry)

    def _control(self) -> File:
        if (file := self._lock_file) is None:
            make_private_folder(self._folder)
            file = self._lock_file = _open_or_replace(self._folder / _LOCK_FILE)
        return file

    def _names(self) -> list[bytes]:
        files = os.listdir(self._folder) if self._folder.is_dir() else []
        return [bytes.fromhex(match[1]) for match in map(_TABLE_FILE.fullmatch, files) if match]

    def _add(self, name: bytes) -> Table:
        return Table(name, _open_or_replace(self._path(name)))

    def _remove(self, table: Table) -> None:
        os.ftruncate(table.file.fd, 0)  # for the processes that have it open
        self._path(table.name).unlink(missing_ok=True)

    def _size(self, table: Table, header: Header | None) -> int:
        return header.end if header else os.fstat(table.file.fd).st_size

    def _is_whole(self, table: Table, header: Header) -> bool:
        status = os.fstat(table.file.fd)
        return status.st_nlink > 0 and status.st_size >= header.end

    def _path(self, name: bytes) -> Path:
        return self._folder / f"{name.hex()}.stoker-cache"


def make_private_folder(folder: Path) -> None:
    """Make it if need be. Refuse one that someone else could put a pickle in."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"The cache's folder {folder} is not a folder.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_own(status := folder.stat()):
        is_foreign = status.st_uid != os.geteuid()
        cause = "belongs to another user" if is_foreign else "can be written by other users"
        remedy = "Name a new folder inside it" + ("." if is_foreign else ", or run `chmod go-w` on it.")
        raise PermissionError(
            f"The cache's folder {folder} {cause}, who could make your job run their code, "
            f"since entries hold pickles. {remedy}"
        )


def _open_or_replace(path: Path) -> File:
    with suppress(PermissionError):
        return _open_own(path, os.O_CREAT)
    path.unlink()
    return _open_own(path, os.O_CREAT)


def _open_own(path: Path, flags: int) -> File:
    file = File(os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))
    if not (stat.S_ISREG((status := os.fstat(file.fd)).st_mode) and _is_own(status)):
        raise PermissionError(f"{path} is not a private file.")
    return file


def _is_own(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
