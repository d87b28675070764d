"""The private names of OpenBLAS and threadpoolctl still do what is expected of them."""

import ctypes

import numpy as np  # noqa: F401 (it loads OpenBLAS)
import pytest
import threadpoolctl
import torch  # noqa: F401 (it loads OpenMP)

from stoker._compat.openblas import QuickScan, use_one_thread


def test_the_count_that_is_set_is_the_one_that_openblas_reports():
    openblas = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
    pools = [pool for pool in openblas.lib_controllers if hasattr(pool.dynlib, "blas_cpu_number")]
    if not pools:
        pytest.skip("no OpenBLAS here exports its count")
    with openblas.limit(limits=2):
        use_one_thread(pools[0].dynlib)
        assert pools[0].num_threads == 1


def test_the_quick_scan_finds_what_the_full_one_does():
    def paths(controller):
        return sorted(pool.filepath for pool in controller.lib_controllers)

    assert hasattr(threadpoolctl.ThreadpoolController, "_make_controller_from_path")
    assert paths(QuickScan()) == paths(threadpoolctl.ThreadpoolController())


def test_a_build_without_that_name_is_left_alone():
    use_one_thread(ctypes.CDLL("libm.so.6" if hasattr(ctypes.CDLL(None), "mallopt") else None))
