"""Anonymous shared memory, mapped without keeping a descriptor open.

`mmap.mmap` holds a descriptor for as long as the mapping lives, so a trainer that kept many
batches would run out of them. These mappings are made through libc and hold none.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
# How to make a contiguous tensor of some bytes: its shape, a numpy dtype's code, and the torch dtype to view
# that as if numpy has none like it.
Form = tuple[tuple[int, ...], str, Any]
LARGE_BYTES = 4 << 10  # a smaller array is copied out of shared memory, and holds no block
UINT8 = np.dtype(np.uint8)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value
_memfd_create = getattr(_libc, "memfd_create", None)  # conda's builds of Python lack `os.memfd_create`
_fallocate = getattr(_libc, "fallocate", None)
_MFD_CLOEXEC, _PUNCH_HOLE = 1, 3
_MAP_FIXED, _MADV_POPULATE_READ, _MADV_COLLAPSE = 0x10, 22, 25  # Linux's; the last two since 5.14 and 6.1
_HUGE_PAGE_SETTINGS = "/sys/kernel/mm/transparent_hugepage"


def create_file(size: int, label: str = "stoker") -> int:
    """A descriptor for sparse memory that has no name, so nothing outlives its users."""
    descriptor: int = _memfd_create(label.encode(), _MFD_CLOEXEC) if _memfd_create else -1
    if descriptor < 0:  # another system, or a sandbox that forbids it
        with tempfile.TemporaryFile(prefix="stoker") as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def discard_range(descriptor: int, offset: int, size: int) -> None:
    """Give a part of such a file back to the system, where the system can."""
    if _fallocate:
        _fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))


@functools.cache
def huge_page_bytes() -> int:
    """The size of a transparent huge page, or 0 where the system has none or has them turned off."""
    try:
        with open(f"{_HUGE_PAGE_SETTINGS}/enabled", "rb") as enabled:
            if b"[never]" in enabled.read():
                return 0
        with open(f"{_HUGE_PAGE_SETTINGS}/hpage_pmd_size", "rb") as size:
            return int(size.read())
    except (OSError, ValueError):
        return 0


def _map(descriptor: int, size: int, flags: int) -> int:
    """At a multiple of the huge page size if it can, since no other address can map huge pages."""
    access, huge = mmap.PROT_READ | mmap.PROT_WRITE, huge_page_bytes()
    if 0 < huge <= size and flags == mmap.MAP_SHARED:
        length = size + -size % mmap.PAGESIZE
        reserved = _libc.mmap(None, length + huge, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if reserved != _MAP_FAILED:
            before = -reserved % huge
            address: int = _libc.mmap(reserved + before, size, access, flags | _MAP_FIXED, descriptor, 0)
            if address != _MAP_FAILED:
                _libc.munmap(reserved, before)
                _libc.munmap(address + length, huge - before)
                return address
            _libc.munmap(reserved, length + huge)
    return int(_libc.mmap(None, size, access, flags, descriptor, 0))


class TensorBytes(np.ndarray):  # type: ignore[type-arg,unused-ignore]
    """An array of bytes that `encode` sends as a tensor of its `form`."""

    form: Any = None


class _Span(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """Raw memory of no particular length, and the object that keeps it valid."""

    owner: object


def bytes_at(address: int, size: int, owner: object) -> TensorBytes:
    """An array over raw memory. It and every view of it keep `owner` alive."""
    span = _Span.from_address(address)
    span.owner = owner
    return TensorBytes(size, UINT8, span)


class Segment:
    """One mapping of a whole file or of its first `size` bytes, unmapped when the last view of it dies."""

    def __init__(self, descriptor: int, *, private: bool = False, size: int | None = None) -> None:
        self.size = size or os.fstat(descriptor).st_size
        self.address = _map(descriptor, self.size, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
        if self.address == _MAP_FAILED:
            code = ctypes.get_errno()
            advice = " Raise `ulimit -v`, or lower max_buffer_bytes." if code == errno.ENOMEM else ""
            raise OSError(
                code, f"Cannot map {self.size} bytes of shared memory: {os.strerror(code)}.{advice}"
            )
        self.memory: Any = (ctypes.c_char * self.size).from_address(self.address)
        weakref.finalize(self.memory, _libc.munmap, self.address, self.size).atexit = False

    def view(self, offset: int, size: int) -> Bytes:
        return np.ndarray(size, UINT8, self.memory, offset)

    def populate(self, offset: int, size: int, capacity: int) -> None:
        """Map pages for the first `size` bytes of a new block at once, and huge ones where they fit in it.

        A fault for each small page costs more than filling it. This is advice, which a system may refuse.
        """
        if sys.platform != "linux":
            return
        if huge := huge_page_bytes():
            start = offset + -offset % huge
            end = min(offset + size + huge - 1, offset + capacity) // huge * huge
            if start < end:
                self.view(start, end - start)[::huge] = 0  # Linux does not collapse a range with no page
                _libc.madvise(self.address + start, end - start, _MADV_COLLAPSE)
        # Unlike a write, a read maps many existing pages to a fault. Shared memory comes writable either way.
        _libc.madvise(self.address + offset, size, _MADV_POPULATE_READ)

    def discard(self, offset: int, size: int) -> bool:
        """Give whole pages back to the system, in every process that maps them.

        False where the system cannot: macOS has no such call, and gVisor refuses it.
        """
        if size <= 0 or not hasattr(mmap, "MADV_REMOVE"):
            return False
        return not _libc.madvise(self.address + offset, size, mmap.MADV_REMOVE)

    def discard_end(self, descriptor: int, offset: int) -> bool:
        """Like `discard` for everything from `offset` on, by a way that every system has."""
        try:
            os.ftruncate(descriptor, offset)
            os.ftruncate(descriptor, self.size)
        except OSError:
            return False
        return True
