"""The offsets of all records, which make uncompressed tar and line files a map-style dataset.

A corpus has one file in the user's cache folder, named by its location:

    version of the corpus | checksum of the rest | first record of each file | start and stop of each record

It is only ever replaced whole, by a rename, so processes that build it at once need no lock. One that is
stale or damaged is built again, and one that cannot be written stays in memory.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from stoker.files.errors import FileChanged
from stoker.files.file_list import File, FileList
from stoker.files.remote import changed

_LAYOUT = 1
_DIGEST_BYTES = 16
_CLOCK_TICK_SECONDS = 0.02  # of a file's times
_REMOTE_SCANS = 8


class Indexable(Protocol):
    """A format whose records can be read from their offsets."""

    def offsets(self, file: File) -> Iterator[NDArray[np.int64]]: ...

    def record(self, file: File, start: int, stop: int) -> list[Any]: ...


class Index:
    """Random access to records. It is built, or mapped from the cache, when it is made."""

    def __init__(self, files: FileList, name: str, format: Indexable) -> None:
        self._files, self._format = files, format
        folder = os.environ.get("XDG_CACHE_HOME", "")
        folder = folder if os.path.isabs(folder) else platformdirs.user_cache_dir()
        path = os.path.join(folder, "stoker", "indexes", f"{files.location_digest()}.{name}.{_LAYOUT}")
        version = _version(files)
        table = _load(path, version)
        if table is None:
            built = _build(files, format)
            _save(path, version, built)
            table = _load(path, version)
        self.is_mapped = table is not None
        table = built if table is None else table
        self._firsts, self._bounds = table[: len(files) + 1], table[len(files) + 1 :].reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._bounds)

    def __getitem__(self, number: int) -> Any:
        file = self._files[int(self._firsts.searchsorted(number, "right")) - 1]
        found = self._format.record(file, *self._bounds[number].tolist())
        if len(found) != 1:
            raise FileChanged(f"{file.name} has changed since its records were indexed")
        return found[0]


def _version(files: FileList) -> bytes:
    digest = xxhash.xxh3_128(files.remote_versions + files.sizes.tobytes() + files.contents_digest().encode())
    newest = 0.0
    for file in files:
        if not file.remote:
            status = os.stat(file.path)
            if status.st_size != file.size:
                raise changed(file.name, file.size, status.st_size)
            digest.update(f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns},".encode())
            newest = max(newest, status.st_ctime)
    # A file that is rewritten within one tick of its clock keeps its times, so the scan waits for the next.
    if abs(time.time() - newest) < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS)
    return digest.digest()


def _build(files: FileList, format: Indexable) -> NDArray[np.int64]:
    scans = files.map(lambda file: list(format.offsets(file)), range(len(files)), _REMOTE_SCANS)
    firsts = np.cumsum([0, *(sum(map(len, scan)) for scan in scans)])
    return np.concatenate([firsts, *(rows.ravel() for scan in scans for rows in scan)], dtype=np.int64)


def _load(path: str, version: bytes) -> NDArray[np.int64] | None:
    try:
        with open(path, "rb") as file:
            if file.read(_DIGEST_BYTES) != version:
                return None
            checksum, digest = file.read(_DIGEST_BYTES), xxhash.xxh3_128()
            while piece := file.read(1 << 20):  # not through the map, which would all become resident
                digest.update(piece)
            if digest.digest() != checksum:
                return None
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return None
    return np.frombuffer(mapped, np.int64, offset=2 * _DIGEST_BYTES)


def _save(path: str, version: bytes, table: NDArray[np.int64]) -> None:
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".")
        try:
            with open(descriptor, "wb") as file:
                file.write(version + xxhash.xxh3_128_digest(table.data))
                file.write(table.data)
            os.replace(temporary, path)
        except BaseException:
            os.unlink(temporary)
            raise
