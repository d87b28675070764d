"""One thread for each library's pool in a worker, since the workers together already use the cores."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from stoker._compat import openblas
from stoker.rank_share import allowed_cores, rank_share

# Each of these libraries falls back on OMP_NUM_THREADS. The keys are threadpoolctl's.
_OPENMP_VARIABLES = {
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "openmp": "OMP_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
}
_OTHER_VARIABLES = (
    "OPENCV_FOR_THREADS_NUM",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",  # tokenizers, and other extensions in Rust
    "VIPS_CONCURRENCY",
)


def lowered_count() -> int | None:
    """In the trainer: what its workers get in place of OMP_NUM_THREADS, if that is too many for them.

    It does not depend on their number, because a sum rounds differently on another number of threads.
    """
    value = os.environ.get("OMP_NUM_THREADS", "")
    if not value.isdecimal():
        return None
    share = rank_share()
    if _is_lightnings(int(value), share.ranks):
        return 1
    return share.whole_cores if int(value) > share.whole_cores else None


def _is_lightnings(count: int, ranks: int) -> bool:
    """Where the user has set none, Lightning sets the variable to all cores that it sees for a rank."""
    if "LT_CLI_USED" in os.environ:  # `fabric run` does so before it starts the ranks
        return count == allowed_cores()
    has_lightning = "lightning" in sys.modules or "lightning_fabric" in sys.modules
    if has_lightning and count == max(1, allowed_cores() // ranks):
        with suppress(psutil.Error, OSError):
            return "OMP_NUM_THREADS" not in psutil.Process().environ()  # as the process was started
    return False


def pools_to_limit(lowered: int | None = None) -> list[Any]:
    """The BLAS and OpenMP pools that are loaded, and whose size the user has not chosen."""
    if "OMP_NUM_THREADS" in os.environ and not lowered:
        return []
    chosen = {api for api, variable in _OPENMP_VARIABLES.items() if variable in os.environ} - {"openmp"}
    return [pool for pool in _scan(len(sys.modules)) if pool.internal_api not in chosen]


@functools.lru_cache(maxsize=1)
def _scan(modules_loaded: int) -> Any:
    return openblas.QuickScan().lib_controllers


def limit_threads(pools: list[Any], lowered: int | None = None) -> None:
    """Limit these pools, torch and other imported libraries, and through the environment later imports."""
    count = lowered or 1
    if count > 1:
        os.environ["OMP_NUM_THREADS"] = str(count)
    elif lowered:
        os.environ.pop("OMP_NUM_THREADS", None)  # and go on as if it had not been set
    for pool in pools:
        if count == 1 and pool.internal_api == "openblas" and pool.threading_layer == "pthreads":
            openblas.use_one_thread(pool.dynlib)
        if pool.num_threads > count:
            pool.set_num_threads(count)
    for name, variables, limit in _LIBRARIES:
        if name in sys.modules and not any(variable in os.environ for variable in variables):
            with suppress(AttributeError):  # another thread was importing it at the fork
                limit(sys.modules[name])
    openmp = () if "OMP_NUM_THREADS" in os.environ else _OPENMP_VARIABLES.values()
    for variable in (*openmp, *_OTHER_VARIABLES):
        os.environ.setdefault(variable, "1")
    # Always, as torch's workers do: OpenMP hangs in a forked child that uses more.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


# Each of these leaves a count alone that is not the library's default, since the user has set it.


def _limit_opencv(cv2: Any) -> None:
    if cv2.getNumThreads() == cv2.getNumberOfCPUs():
        cv2.setNumThreads(0)  # with 1 it waits for the trainer's threads, which a forked child does not have


def _limit_arrow(pyarrow: Any) -> None:
    if pyarrow.cpu_count() in (os.cpu_count(), allowed_cores()):
        pyarrow.set_cpu_count(1)


def _limit_numexpr(numexpr: Any) -> None:
    if numexpr.get_num_threads() == numexpr.nthreads:
        numexpr.set_num_threads(1)


_LIBRARIES: tuple[tuple[str, tuple[str, ...], Callable[[Any], None]], ...] = (
    ("cv2", ("OPENCV_FOR_THREADS_NUM",), _limit_opencv),
    ("pyarrow", ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT"), _limit_arrow),
    ("numexpr", ("OMP_NUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMEXPR_MAX_THREADS"), _limit_numexpr),
)
