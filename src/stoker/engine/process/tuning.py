"""Every setting that a worker changes in its own process. The trainer's process is left as it is.

Signals are in `stoker.interrupts`, and what lets a trainer look into a worker is in `inspection`.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import sys
from contextlib import suppress
from typing import Any

from stoker._compat import openblas

_THREAD_VARIABLES = {
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "openmp": "OMP_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
}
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


def pools_to_limit() -> list[Any]:
    """The BLAS and OpenMP pools that are loaded, and whose size the user has not chosen."""
    if "OMP_NUM_THREADS" in os.environ:  # every BLAS falls back on this one
        return []
    pools = _scan(len(sys.modules))
    return [pool for pool in pools if _THREAD_VARIABLES.get(pool.internal_api, "") not in os.environ]


@functools.lru_cache(maxsize=1)
def _scan(modules_loaded: int) -> Any:
    return openblas.QuickScan().lib_controllers


def limit_threads(pools: list[Any]) -> None:
    """Give these pools and torch one thread each, and through the environment those loaded later."""
    for pool in pools:
        if pool.internal_api == "openblas" and pool.threading_layer == "pthreads":
            openblas.use_one_thread(pool.dynlib)
        if pool.num_threads != 1:
            pool.set_num_threads(1)
    if "OMP_NUM_THREADS" not in os.environ:
        for variable in _THREAD_VARIABLES.values():
            os.environ.setdefault(variable, "1")
    # Always, as torch's workers do: OpenMP hangs in a forked child that uses more.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
