"""The settings that a worker changes in its own process. The trainer's process is left as it is.

The others are in `thread_pools`, `inherited_files`, `inspection` and `stoker.interrupts`.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import resource
import sys
from contextlib import suppress

from stoker.transport.segments import huge_page_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
_HEAP_BYTES = 120 << 20  # under the trim threshold, so that it stays in the heap when it is freed
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_has_mallopt = hasattr(_libc, "mallopt")


def freeze_inherited_objects() -> None:
    """Collecting them would copy their pages, and run the trainer's finalizers here."""
    gc.freeze()
    gc.enable()


def tune_process() -> None:
    """Set the scheduling policy, and how malloc gets memory from the system."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        # A worker that is woken with a request should not take the core from the trainer that sent it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if _has_mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        # Otherwise glibc returns each sample's memory to the system, and faults it in for the next.
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        _prefer_huge_pages()


def _prefer_huge_pages() -> None:
    """Extend the heap, untouched, and advise huge pages there, so that large samples take few faults."""
    huge = huge_page_bytes()
    if not 0 < 2 * huge < _HEAP_BYTES or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return
    _libc.mallopt(_M_MMAP_MAX, 0)
    start = _libc.malloc(ctypes.c_size_t(_HEAP_BYTES))
    _libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    if start:
        first = (start // huge + 2) * huge  # a worker that allocates little stays below it
        size = (start + _HEAP_BYTES - first) // huge * huge
        _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        _libc.free(ctypes.c_void_p(start))
