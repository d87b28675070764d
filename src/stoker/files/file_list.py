"""The files of a corpus, in a few arrays however many there are."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from stoker.files.background import CONCURRENT_REQUESTS, concurrently
from stoker.files.formats import compression_of
from stoker.files.remote import Remote, changed

T = TypeVar("T")

_SAMPLED_FILES = 64
_SAMPLED_BYTES = 4096  # at each end


class Entry(NamedTuple):
    """A file as it was listed."""

    name: str  # an absolute path, or a URL without its secrets
    size: int
    remote: Remote | None = None
    path: str = ""  # what a remote filesystem calls it
    version: str = ""  # of a remote file


class File(NamedTuple):
    """One file of a `FileList`."""

    number: int
    name: str
    size: int
    remote: Remote | None
    path: str
    compression: int

    def open(self) -> int:
        """The descriptor of a local file."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
        if (present := os.fstat(descriptor).st_size) != self.size:
            os.close(descriptor)
            raise changed(self.name, self.size, present)
        return descriptor

    def read_from(self, descriptor: int, start: int, stop: int) -> bytes:
        data = b""
        while len(data) < stop - start:
            try:
                more = os.pread(descriptor, stop - start - len(data), start + len(data))
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.name) from None
            if not more:
                raise changed(self.name, self.size, os.fstat(descriptor).st_size)
            data += more
        return data

    def read(self, start: int, stop: int, cancelled: threading.Event | None = None) -> bytes:
        """All of a range that lies inside the file."""
        if start >= stop:
            return b""
        if self.remote:
            return self.remote.read(self.path, self.name, self.size, start, stop, cancelled)
        descriptor = self.open()
        try:
            return self.read_from(descriptor, start, stop)
        finally:
            os.close(descriptor)


class _Strings:
    """Paths in one buffer, less the folder that they all share."""

    def __init__(self, strings: Sequence[str]) -> None:
        root, last = min(strings), max(strings)
        while not (last.startswith(root) and root[-1:] in "/"):
            root = root[:-1]
        self.root = root
        encoded = [string[len(self.root) :].encode(errors="surrogatepass") + b"\0" for string in strings]
        self.buffer = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __getitem__(self, number: int) -> str:
        encoded = self.buffer[self._starts[number] : self._starts[number + 1] - 1]
        return self.root + encoded.decode(errors="surrogatepass")


class FileList:
    """Names, sizes and where to read each. No file has an object of its own until it is asked for."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._names = _Strings([entry.name for entry in entries])
        self.sizes = np.array([entry.size for entry in entries], np.int64)
        self.compressions = np.array([compression_of(entry.name) for entry in entries], np.int8)
        numbers = {remote: n for n, remote in enumerate(dict.fromkeys(entry.remote for entry in entries))}
        self._remotes = list(numbers)
        self._remote_of = np.array([numbers[entry.remote] for entry in entries], np.int32)
        self.is_remote = any(self._remotes)
        self._paths = _Strings([e.path or e.name for e in entries]) if self.is_remote else self._names
        self.remote_versions = xxhash.xxh3_128_digest("\0".join(entry.version for entry in entries).encode())

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> File:
        remote = self._remotes[self._remote_of[number]]
        size, compression = int(self.sizes[number]), int(self.compressions[number])
        return File(number, self._names[number], size, remote, self._paths[number], compression)

    def __iter__(self) -> Iterator[File]:
        return map(self.__getitem__, range(len(self)))

    @property
    def root(self) -> str:
        return self._names.root

    def name(self, number: int) -> str:
        return self._names[number]

    def map(self, call: Callable[[File], T], numbers: Sequence[int], threads: int = 0) -> list[T]:
        """Remote files are visited concurrently."""
        threads = (threads or CONCURRENT_REQUESTS) if self.is_remote else 1
        return concurrently(lambda number: call(self[number]), numbers, threads)

    def names_digest(self) -> str:
        """Of the names below the root, and the sizes. A lone file may be renamed: it has no order to keep."""
        names = self._names.buffer if len(self) > 1 else b""
        return xxhash.xxh3_64_hexdigest(names + self.sizes.astype("<i8").tobytes())

    def location_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.root.encode(errors="surrogatepass") + self._names.buffer)

    def contents_digest(self) -> str:
        """Of both ends of some files that are evenly spread, which shows most rewrites of the same size."""
        count = min(len(self), _SAMPLED_FILES)
        ranges = []
        for step in range(count):
            file = self[step * (len(self) - 1) // max(1, count - 1)]
            if file.size <= 2 * _SAMPLED_BYTES:
                ranges.append((file, 0, file.size))
            else:
                ranges += [(file, 0, _SAMPLED_BYTES), (file, file.size - _SAMPLED_BYTES, file.size)]
        threads = CONCURRENT_REQUESTS if self.is_remote else 1
        return xxhash.xxh3_64_hexdigest(b"".join(concurrently(lambda at: File.read(*at), ranges, threads)))
