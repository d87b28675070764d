"""Bytes that are written once, and then read in place by this process and all that it starts.

They lie in an anonymous file. A forked child inherits its mapping, and a spawned one is handed its
descriptor, which therefore stays open. To keep descriptors few, short contents share a file, and what counts
as short grows with the number of open files. A file's memory is freed with the last of its contents.
"""

from __future__ import annotations

import errno
import os
import pickle
import threading
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, ClassVar, SupportsIndex

from stoker.transport.segments import Segment, create_file

_SHORT_BYTES = 4 << 20
_FILES_A_DOUBLING = 16  # a fork server passes at most 256 descriptors to a child
_SHORT_IN_A_FILE = 4  # at least
_ALIGNMENT = 8


class SharedBytes:
    """Read-only bytes, of which child processes need no copy. Any other pickle holds them whole.

    Make one with `share`.
    """

    __slots__ = ("file", "start", "view")

    def __init__(self, view: memoryview, file: _File | None = None, start: int = 0) -> None:
        self.view, self.file, self.start = view, file, start

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return share, ([pickle.PickleBuffer(self.view) if int(protocol) >= 5 else bytes(self.view)],)

    def __deepcopy__(self, memo: Any) -> SharedBytes:
        return self  # as for `bytes`


def share(chunks: Iterable[Any]) -> SharedBytes:
    """Join buffers of bytes in shared memory. Only a few megabytes of them are held at a time."""
    rest, head = (memoryview(chunk) for chunk in chunks), bytearray()
    longest = _SHORT_BYTES << (len(_File.open) // _FILES_A_DOUBLING)
    for chunk in rest:
        if len(head) + len(chunk) > longest:
            return _share_long(chain((head, chunk), rest))
        head += chunk
    try:
        file, start = _packer.reserve(len(head), longest * _SHORT_IN_A_FILE)
        file.write(head, start)
    except OSError as error:
        return _private(error, [head])
    return _within(file, start, len(head))


def _share_long(chunks: Iterator[Any]) -> SharedBytes:
    file, size = _File(create_file(0)), 0
    try:
        for chunk in chunks:
            try:
                file.write(chunk, size)
            except OSError as error:
                return _private(error, chain((file.mapped()[:size] if size else b"", chunk), chunks))
            size += len(chunk)
        return _within(file, 0, size)
    except BaseException:
        file.close()  # now, since the traceback would keep it
        raise


def _within(file: _File, start: int, size: int) -> SharedBytes:
    return SharedBytes(file.mapped()[start : start + size], file, start)


def _private(refusal: OSError, chunks: Iterable[Any]) -> SharedBytes:
    """Where `ulimit -f` allows no such file. A forked child still needs no copy."""
    if refusal.errno != errno.EFBIG:
        raise refusal
    data = bytearray()
    for chunk in chunks:
        data += chunk
    return SharedBytes(memoryview(data).toreadonly())


class _File:
    """The descriptor of an anonymous file, closed when this object is dropped."""

    open: ClassVar[weakref.WeakSet[_File]] = weakref.WeakSet()

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False
        self._mapped: memoryview | None = None
        self.open.add(self)

    def write(self, data: Any, offset: int) -> None:
        """Not through the mapping, where a lack of memory would be a SIGBUS."""
        left = memoryview(data)
        while left:
            written = os.pwrite(self.descriptor, left, offset)
            left, offset = left[written:], offset + written

    def mapped(self) -> memoryview:
        """All of it. It must have its final size by now."""
        if self._mapped is None:
            self._mapped = memoryview(Segment(self.descriptor).memory).cast("B").toreadonly()
        return self._mapped


class _Packer:
    """Deals out the room in the file that short contents go to. It does not keep that file open."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._file: weakref.ref[_File] | None = None
        self._used = self._capacity = 0

    def reserve(self, size: int, capacity: int) -> tuple[_File, int]:
        with self._lock:
            file = self._file() if self._file else None
            if file is None or self._used + size > self._capacity:
                file = _File(create_file(capacity))
                self._file, self._used, self._capacity = weakref.ref(file), 0, capacity
            start, self._used = self._used, self._used + size + -size % _ALIGNMENT
            return file, start


_packer = _Packer()
os.register_at_fork(after_in_child=_packer.forget)  # or parent and child would write to the same place


def _reduce_for_multiprocessing(data: SharedBytes) -> tuple[Any, ...]:
    """By value on a queue, since its reader may come for a descriptor after the writer has exited."""
    if data.file is None or get_spawning_popen() is None:
        return data.__reduce_ex__(4)
    return _within, (data.file, data.start, len(data.view))


def _inherited_file(handle: Any) -> _File:
    descriptor = handle.detach()
    os.set_inheritable(descriptor, False)
    return _File(descriptor)


ForkingPickler.register(SharedBytes, _reduce_for_multiprocessing)
ForkingPickler.register(_File, lambda file: (_inherited_file, (DupFd(file.descriptor),)))
