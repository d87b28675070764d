"""Giving a forked worker its own offset in each file that the trainer has open for reading.

After a fork, parent and child share each open file's offset, so one's `seek` moves the other's `read`. The
child therefore opens each file again, under the same descriptor. It starts at the offset that the parent
noted as it forked: a buffered reader remembers that one, and the parent may have moved on since.

Locks are not affected. The parent closes nothing, and a new child has no POSIX lock to lose.
"""

from __future__ import annotations

import fcntl
import functools
import gc
import io
import os
import stat
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any, NamedTuple

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_NOT_AGAIN = os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_NOFOLLOW | getattr(os, "O_TMPFILE", 0)
_FILE_TYPES = set(map(id, (io.FileIO, io.BufferedRandom, io.TextIOWrapper)))  # not every class has a hash

_Identity = tuple[int, int]  # device and inode
_Search = Callable[[], dict[int | None, list[Any]]]  # all file objects, by descriptor

_forking = threading.local()
_servers_files: Sequence[_OpenFile] | None = None  # in a fork server: the trainer's, at that fork
_objects: dict[int, tuple[_Identity, list[weakref.ref[Any]]]] = {}  # by descriptor
_kept_shared: set[int] = set()  # the descriptors of `_SharedWrites`


class _OpenFile(NamedTuple):
    """One of the parent's descriptors, at the fork."""

    descriptor: int
    flags: int
    offset: int
    writer: io.FileIO | None = None  # its file object, if it may be a log


@contextmanager
def own_offsets(*, for_its_children: bool = False) -> Iterator[None]:
    """Give a child that this thread forks its own offsets. A fork server only keeps them for its children."""
    try:
        _forking.is_wanted, _forking.is_server = True, for_its_children
        yield
    finally:
        _forking.is_wanted, _forking.files = False, ()


def _before_fork() -> None:
    if getattr(_forking, "is_wanted", False):
        with suppress(OSError):  # no /proc; or no descriptor is left, and then the worker cannot start
            _forking.files = list(_readable_files()) if _servers_files is None else _servers_files


def _in_child() -> None:
    global _servers_files
    files, _forking.files, _forking.is_wanted = getattr(_forking, "files", ()), (), False
    _servers_files = files if files and _forking.is_server else None
    for file in files if _servers_files is None else ():
        with suppress(OSError):  # closed by now, or no longer ours to open
            _reopen(file)


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def _readable_files() -> Iterator[_OpenFile]:
    """In the parent, where time delays the next fork. The child passes over what is no regular file."""
    outputs, search = _outputs(), functools.cache(_search)
    for descriptor in set(map(int, os.listdir(_DESCRIPTORS))) - _kept_shared:
        try:
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR:
                yield from _read_write_file(descriptor, flags, outputs, search)
            elif flags & os.O_ACCMODE != os.O_WRONLY:
                yield _OpenFile(descriptor, flags, _tell(descriptor))
        except OSError:  # a pipe, or closed since the listing
            continue


def _outputs() -> set[_Identity]:
    """The files behind stdout and stderr, which a test runner's capture opens for reading too."""
    found = set()
    for stream in (1, 2, sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, TypeError, ValueError):
            status = os.fstat(stream if isinstance(stream, int) else stream.fileno())
            found.add((status.st_dev, status.st_ino))
    return found


def _read_write_file(
    descriptor: int, flags: int, outputs: set[_Identity], search: _Search
) -> Iterator[_OpenFile]:
    """Nothing if it stays shared. One at its end may be data just written, or a log that workers add to."""
    status = os.fstat(descriptor)
    identity = (status.st_dev, status.st_ino)
    if identity in outputs or not stat.S_ISREG(status.st_mode):
        return
    writer = None
    if _tell(descriptor) >= status.st_size:
        for file in _file_objects(descriptor, identity, search):
            with suppress(OSError, RuntimeError, ValueError):
                file.flush()  # or each worker would write the trainer's buffer once more
            writer = file if type(file) is io.FileIO else writer
        if writer is None and not status.st_size:  # nothing to read, and its writes cannot be seen
            return
    yield _OpenFile(descriptor, flags, _tell(descriptor), writer)


def _file_objects(descriptor: int, identity: _Identity, search: _Search) -> list[Any]:
    """Python's objects over a descriptor. A search takes tens of milliseconds, so they are remembered."""
    known_identity, known = _objects.get(descriptor, (None, []))
    files = [reference() for reference in known]
    if known_identity != identity or any(_descriptor_of(file) != descriptor for file in files):
        files = search().get(descriptor, [])
        _objects[descriptor] = (identity, [weakref.ref(file) for file in files])
    return files


def _search() -> dict[int | None, list[Any]]:
    objects, found = gc.get_objects(), defaultdict(list)
    for file in compress(objects, map(_FILE_TYPES.__contains__, map(id, map(type, objects)))):
        found[_descriptor_of(file)].append(file)
    return found


def _descriptor_of(file: Any) -> int | None:
    """Unlike `fileno()`, this asks no wrapped object of the user's, which might make a file to answer."""
    with suppress(AttributeError, ValueError):  # dropped, detached or closed
        file = file.buffer if type(file) is io.TextIOWrapper else file
        file = file.raw if type(file) is io.BufferedRandom else file
        return file.fileno() if type(file) is io.FileIO else None
    return None


def _tell(descriptor: int) -> int:
    return os.lseek(descriptor, 0, os.SEEK_CUR)


def _reopen(file: _OpenFile) -> None:
    descriptor, flags, offset, writer = file
    status = os.fstat(descriptor)
    # A log's shared descriptor may have taken the number of a file that this child has closed.
    if not stat.S_ISREG(status.st_mode) or descriptor in _kept_shared:
        return
    own = os.open(_path_of(descriptor), flags & ~_NOT_AGAIN)
    try:
        if os.path.samestat(status, os.fstat(own)):
            os.lseek(own, offset, os.SEEK_SET)
            if writer is not None and "write" not in vars(writer):
                _SharedWrites(writer)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(own)


def _path_of(descriptor: int) -> str | bytes:
    if sys.platform == "darwin":  # where /dev/fd only duplicates
        return fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    return f"{_DESCRIPTORS}/{descriptor}"  # this also reaches a file that was deleted or renamed


class _SharedWrites:
    """Has a file object write at the offset that it shares with the trainer, until it is first moved.

    So the lines that several processes add to a log do not overwrite each other.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._shared = weakref.proxy(file), os.dup(file.fileno())
        _kept_shared.add(self._shared)
        vars(file).update(write=self.write, seek=self.seek)  # a buffered file looks these up at each call

    def write(self, data: Any) -> int:
        descriptor = self._file.fileno()
        written = os.write(self._shared, data)
        os.lseek(descriptor, _tell(self._shared), os.SEEK_SET)
        return written

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset, whence) != (0, os.SEEK_CUR):  # a buffered file asks that before each write
            vars(self._file).pop("write", None)
        return os.lseek(self._file.fileno(), offset, whence)
