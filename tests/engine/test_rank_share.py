"""The cores and memory of one rank: on stand-ins for hosts and clusters, and under real launchers."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import psutil
import pytest
import threadpoolctl

import stoker
from stoker.engine.budget import default_buffer_bytes
from stoker.rank_share import rank_share
from support.hosts import pretend_host, unlaunched_environment

MEMORY = psutil.virtual_memory().total
SCRIPT = Path(__file__).with_name("share_script.py")
CORES = sorted(os.sched_getaffinity(0))[:2] if hasattr(os, "sched_getaffinity") else []
two_cores = pytest.mark.skipif(
    len(CORES) < 2 or rank_share().cores < 2 or not shutil.which("taskset"),
    reason="needs two cores and taskset",
)


@pytest.fixture
def host(monkeypatch, tmp_path):
    return lambda **options: pretend_host(monkeypatch, tmp_path, **options)


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100_000}


CGROUPS = {
    "none": ("", {}, 64, MEMORY),
    "no limit": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, MEMORY),
    "own": ("0::/a", {"a/cpu.max": "250000 100000", "a/memory.max": 5000}, 2.5, 5000),
    "parent": (
        "0::/a/b",
        {"a/b/cpu.max": "800 100", "a/cpu.max": "300 100", "a/memory.max": 5000, "memory.max": 7000},
        3,
        5000,
    ),
    "a sibling's": ("0::/a", {"b/cpu.max": "100 100", "b/memory.max": 5000}, 64, MEMORY),
    "container": ("0::/elsewhere", {"cpu.max": "50 100", "memory.max": 7000}, 0.5, 7000),
    "quota above the mask": ("0::/", {"cpu.max": "9900 100"}, 64, MEMORY),
    "version 1": (
        "3:cpu,cpuacct:/a/b\n2:memory:/c\n1:name=systemd:/\n0::/",
        version_1("a/b", -1) | version_1("a", 400_000) | {"memory/c/memory.limit_in_bytes": 6000},
        4,
        6000,
    ),
    "version 1 container": ("3:cpuacct,cpu:/docker/1f", version_1(".", 200_000), 2, MEMORY),
    "damaged": ("0::/\nnonsense", {"cpu.max": "0 0 0", "memory.max": ""}, 64, MEMORY),
}


@pytest.mark.parametrize(("groups", "files", "cores", "memory"), CGROUPS.values(), ids=list(CGROUPS))
def test_the_tightest_cgroup_counts(host, groups, files, cores, memory):
    host(groups=groups, files=files)
    assert rank_share() == (cores, memory, 1)


def srun(layout, node=0, cpus=32):
    names = ("STEP_ID", "STEP_TASKS_PER_NODE", "NODEID", "CPUS_ON_NODE")
    return {f"SLURM_{name}": value for name, value in zip(names, (0, layout, node, cpus), strict=True)}


def torchrun(ranks):
    return {"LOCAL_WORLD_SIZE": ranks, "LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": "none"}


SBATCH = {"SLURM_TASKS_PER_NODE": "8(x2)", "SLURM_NTASKS_PER_NODE": 8, "SLURM_CPUS_ON_NODE": 32}
LAUNCHES = {
    # The variables, the cores in the mask, and the cores and ranks that follow.
    "alone": ({}, 6, 6, 1),
    "torchrun": (torchrun(8), 64, 8, 8),
    "more ranks than cores": (torchrun(8), 2, 0.25, 8),
    "Lightning": ({"LOCAL_RANK": 0, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1"}, 64, 16, 4),
    "a pod for each rank": ({"LOCAL_RANK": 0, "WORLD_SIZE": 16, "MASTER_ADDR": "head"}, 64, 64, 1),
    "srun, bound": (srun("4"), 8, 8, 4),
    "srun, bound to a part of a whole node": (srun("4", cpus=64), 8, 8, 4),
    "srun, bound to sockets": (srun("4"), 16, 8, 4),
    "srun, not bound": (srun("4"), 32, 8, 4),
    "srun, third node": (srun("2(x3),1", node=2), 32, 16, 2),
    "srun, last node": (srun("2(x3),1", node=3), 32, 32, 1),
    "srun, fewer tasks than the job": (SBATCH | srun("2"), 32, 16, 2),
    "srun, only the job's layout": (SBATCH | {"SLURM_STEP_ID": 0}, 32, 4, 8),
    "srun, with torchrun's variables": (srun("4") | {"LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 1}, 8, 8, 4),
    "sbatch alone": (SBATCH, 32, 32, 1),
    "salloc's shell": (SBATCH | {"SLURM_STEP_ID": 4294967290}, 32, 32, 1),
    "torchrun in sbatch": (SBATCH | torchrun(4), 32, 8, 4),
    "torchrun in one task": (srun("1(x4)") | torchrun(8), 32, 4, 8),
    "torchrun in each of two tasks": (srun("2") | torchrun(4), 16, 4, 8),
    "Open MPI": ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 64, 16, 4),
    "MPICH": ({"MPI_LOCALNRANKS": 2}, 64, 32, 2),
    "mpirun in Slurm": (srun("1(x2)") | {"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 32, 8, 4),
    "nonsense": (srun("0,x", node="a") | {"LOCAL_WORLD_SIZE": "-1", "MPI_LOCALNRANKS": 0}, 8, 8, 1),
}


@pytest.mark.parametrize(("variables", "mask", "cores", "ranks"), LAUNCHES.values(), ids=list(LAUNCHES))
def test_the_ranks_on_a_host_divide_it(host, variables, mask, cores, ranks):
    host(mask=mask, **variables)
    assert rank_share() == (cores, MEMORY // ranks, ranks)
    assert default_buffer_bytes() == MEMORY // ranks // 4


def test_the_ranks_in_a_container_divide_its_quota(host):
    host(files={"cpu.max": "1200 100", "memory.max": 8000}, **torchrun(4))
    assert rank_share() == (3, 2000, 4)


@pytest.mark.parametrize(("inside", "expected"), [({}, (6, 4000, 2)), (torchrun(2), (3, 2000, 4))])
def test_a_slurm_tasks_own_cgroup_is_divided_only_among_the_ranks_in_it(host, inside, expected):
    job, task = "slurm/job_7", "slurm/job_7/step_0/user/task_1"
    files = {f"{job}/memory.max": 8000, f"{task}/memory.max": 5000, f"{task}/cpu.max": "600 100"}
    host(mask=16, groups=f"0::/{task}", files=files, **srun("2"), **inside)
    assert rank_share() == expected


def test_a_system_without_masks_has_all_its_cores(host, monkeypatch):
    host(cores=10, groups="", **torchrun(2))
    monkeypatch.delattr(os, "sched_getaffinity")
    assert rank_share().cores == 5


@pytest.mark.parametrize(
    ("options", "most"),
    [({"mask": 3}, 3), ({"files": {"cpu.max": "250 100"}}, 3), (torchrun(16), 4), (torchrun(128), 1)],
    ids=["mask", "quota", "ranks", "half a core"],
)
def test_more_workers_than_the_share_warn_and_stay(host, options, most):
    host(**options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stoker.DataLoader([1], num_workers=most)
        stoker.DataLoader([1], num_workers=most + 1, executor="thread")
    torchs = f"This DataLoader will create {most + 1} worker processes in total. Our suggested .* is {most},"
    with pytest.warns(UserWarning, match=f"^{torchs}"):
        assert stoker.DataLoader([1], num_workers=most + 1).num_workers == most + 1


def blas_threads(_):
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.fork
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": 4, "files": {"cpu.max": "400 100"}}, 4),
        ({"OMP_NUM_THREADS": 4, "files": {"cpu.max": "200 100"}}, 2),
        ({"OMP_NUM_THREADS": 4, **torchrun(64)}, 1),
        ({"OMP_NUM_THREADS": 4, "OPENBLAS_NUM_THREADS": 4, **torchrun(64)}, 4),
        ({"OMP_NUM_THREADS": 4, "mask": 4, "LT_CLI_USED": 1, **torchrun(2)}, 1),
    ],
    ids=["fits", "quota", "ranks", "the library's own", "fabric run"],
)
def test_a_workers_pools_stay_within_the_share(host, variables, expected):
    with threadpoolctl.threadpool_limits(4, "blas"):
        if blas_threads(0) != {4}:
            pytest.skip("numpy has no OpenBLAS here")
        host(**variables)
        assert list(stoker.DataLoader([0], collate_fn=blas_threads, num_workers=1)) == [{expected}]
        assert (blas_threads(0), os.environ["OMP_NUM_THREADS"]) == ({4}, "4")


def launch(folder, *command, **variables):
    """What two ranks have written, when the command has run on two cores."""
    command = ["taskset", "-c", ",".join(map(str, CORES)), *map(str, command)]
    environment = unlaunched_environment() | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=110, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def cores_and_ranks(reports):
    return [(report["cores"], report["ranks"]) for report in reports]


@two_cores
@pytest.mark.parametrize("is_bound", [True, pytest.param(False, marks=pytest.mark.full)])
def test_torchrun_gives_each_rank_one_of_two_cores(is_bound, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "sh", "-c"]
    bind = f"taskset -c $((LOCAL_RANK ? {CORES[1]} : {CORES[0]}))" if is_bound else ""
    reports = launch(tmp_path, *command, f'{bind} "$@" && true', "sh", sys.executable, SCRIPT, tmp_path)
    assert cores_and_ranks(reports) == [(1, 2)] * 2


@two_cores
@pytest.mark.skipif(not shutil.which("orterun") and not shutil.which("prterun"), reason="needs Open MPI")
@pytest.mark.parametrize("binding", ["none", "hwthread"])
def test_mpirun_gives_each_rank_one_of_two_cores(binding, tmp_path):
    command = ["mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "-n", "2", "--bind-to", binding]
    assert cores_and_ranks(launch(tmp_path, *command, sys.executable, SCRIPT, tmp_path)) == [(1, 2)] * 2


# As Lightning starts the ranks on one of several hosts: the first starts the other, and waits for it.
FIRST_RANK = """
import os, runpy, subprocess, sys

os.environ.update(LOCAL_RANK="0", WORLD_SIZE="6", MASTER_ADDR="head")
stays = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__'); sys.stdin.read()"
variables = os.environ | {"LOCAL_RANK": "1"}
with subprocess.Popen([sys.executable, "-c", stays, *sys.argv[1:]], stdin=subprocess.PIPE, env=variables):
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@two_cores
def test_ranks_that_no_variable_counts_are_found_among_the_processes(tmp_path):
    reports = launch(tmp_path, sys.executable, "-c", FIRST_RANK, SCRIPT, tmp_path)
    assert cores_and_ranks(reports) == [(1, 2)] * 2


@two_cores
@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
@pytest.mark.parametrize(
    "strategy", ["ddp_fork", *(pytest.param(each, marks=pytest.mark.full) for each in ("ddp", "ddp_spawn"))]
)
def test_lightning_gives_each_rank_one_of_two_cores_and_each_worker_one_thread(strategy, tmp_path):
    reports = launch(tmp_path, sys.executable, SCRIPT, tmp_path, strategy)
    assert cores_and_ranks(reports) == [(1, 2)] * 2
    for report in reports:
        assert report["pools"] == [[1], [1]]
        assert any("one of 2 ranks" in message for message in report["warnings"])
