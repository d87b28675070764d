"""The settings that a worker changes in its own process. The trainer's process is left as it is.

The others are in `thread_pools`, `inherited_files`, `inspection` and `stoker.interrupts`.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)


def freeze_inherited_objects() -> None:
    """Collecting them would copy their pages, and run the trainer's finalizers here."""
    gc.freeze()
    gc.enable()


def tune_process() -> None:
    """Set the scheduling policy and malloc's thresholds."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        # A worker that is woken with a request should not take the core from the trainer that sent it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if _mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        # Otherwise glibc returns each sample's memory to the system, and faults it in for the next.
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _mallopt(_M_TRIM_THRESHOLD, 128 << 20)
