"""One torch, BLAS and OpenMP thread a worker, unless the user chose a count."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from typing import Any

import threadpoolctl

_VARIABLES = {
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "openmp": "OMP_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
}
_scan: tuple[int, Any] = (0, None)


def loaded_pools() -> Any:
    """The thread pools in this process. Call it before forking, so that workers inherit the scan."""
    global _scan
    if _scan[0] != len(sys.modules):
        controller = threadpoolctl.ThreadpoolController()
        _scan = (len(sys.modules), controller)
    return _scan[1]


def _cap(pool: Any) -> None:
    if pool.internal_api == "openblas" and pool.threading_layer == "pthreads":
        # After a fork its setter starts a thread for each core, and each spins for a tenth of a second.
        with suppress(ValueError):  # this build does not export the count
            ctypes.c_int.in_dll(pool.dynlib, "blas_cpu_number").value = 1
    if pool.num_threads != 1:
        pool.set_num_threads(1)


def limit_threads(*, rescan: bool = True) -> None:
    """Cap the pools that are loaded, and through the environment those that are loaded later."""
    if "OMP_NUM_THREADS" not in os.environ:  # every BLAS falls back on this one
        for pool in (loaded_pools() if rescan else _scan[1]).lib_controllers:
            if _VARIABLES.get(pool.internal_api, "") not in os.environ:
                _cap(pool)
        for variable in _VARIABLES.values():
            os.environ.setdefault(variable, "1")
    # Always, as torch's workers do: OpenMP hangs in a forked child that uses more.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
