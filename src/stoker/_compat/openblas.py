"""What Stoker needs of OpenBLAS, and of threadpoolctl which finds it, beyond their documented names."""

from __future__ import annotations

import ctypes
from contextlib import suppress

import threadpoolctl


class QuickScan(threadpoolctl.ThreadpoolController):  # type: ignore[misc]
    """The scan for BLAS and OpenMP pools, without resolving the path of every other library: 3 ms less."""

    def _make_controller_from_path(self, filepath: str) -> None:
        name = filepath.rpartition("/")[2].lower()
        if "blas" in name or "blis" in name or "mkl" in name or "omp" in name:
            super()._make_controller_from_path(filepath)


def use_one_thread(library: ctypes.CDLL) -> None:
    """Set the count directly, in a build that exports it.

    After a fork the official setter starts a thread for each core, and each spins for a tenth of a second.
    """
    with suppress(ValueError):
        ctypes.c_int.in_dll(library, "blas_cpu_number").value = 1
