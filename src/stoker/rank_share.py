"""How many of the host's cores, and how much of its memory, are this rank's.

Each limit is divided among the ranks that it covers:

    the host's memory, the cgroups of a job or a container    all ranks on the host
    the cgroup of one Slurm task                              the ranks that this task started
    the cores that a launcher had to give out                 the ranks that it started
    this process's affinity mask                              this rank alone

So cores that a launcher has already dealt out are not divided again. Nothing here talks to another rank.
"""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from stoker.checks import group_rank

_ROOT = Path("/")
_MPI_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on, Slurm's steps are batch scripts and interactive shells


class RankShare(NamedTuple):
    """What one rank may use, for itself and its workers together."""

    cores: float  # under a CPU quota, or among many ranks, it may be less than 1
    memory: int  # in bytes
    ranks: int  # on this host

    @property
    def whole_cores(self) -> int:
        """The fewest busy processes that use all of `cores`."""
        return math.ceil(self.cores)


class _Launch(NamedTuple):
    """What one launcher did on this host."""

    processes: int = 1
    cores: float = math.inf  # that it had for them all


class _Limit(NamedTuple):
    """One cgroup's limits."""

    cores: float
    memory: float
    is_one_tasks: bool
    folder: str = ""  # none for the host itself


def rank_share() -> RankShare:
    """This rank's share. Ask when it is needed, since Lightning starts its ranks only in `fit`."""
    tasks = max(_mpirun(), _srun(), key=lambda launch: launch.processes)  # mpirun's daemons are Slurm tasks
    # A script under srun or mpirun often sets torchrun's variables itself, for the very same processes.
    is_nested = tasks.processes == 1 or "TORCHELASTIC_RUN_ID" in os.environ
    in_task = _torch_launcher() if is_nested else _Launch()
    ranks = tasks.processes * in_task.processes
    cores = min(allowed_cores(), in_task.cores / in_task.processes, tasks.cores / ranks)
    memory = math.inf
    for limit in _limits(_ROOT):
        among = in_task.processes if limit.is_one_tasks else ranks
        cores, memory = min(cores, limit.cores / among), min(memory, limit.memory / among)
    return RankShare(cores, int(memory), ranks)


def free_memory() -> float:
    """The bytes that this rank can still take, by what is in use now on the host and in its cgroups."""
    ranks, host = rank_share().ranks, psutil.virtual_memory()
    free = float(host.available) / ranks
    for limit in _limits(_ROOT):
        if limit.folder and limit.memory < host.total:
            left = limit.memory - _unreclaimable(limit.folder)
            free = min(free, left if limit.is_one_tasks else left / ranks)
    return free


def allowed_cores(pid: int = 0) -> int:
    """The size of a process's affinity mask, whoever else may use those cores. By default, of this one's."""
    with suppress(AttributeError, OSError):  # macOS has no masks
        return len(os.sched_getaffinity(pid))
    return _host_cores()


def _host_cores() -> int:
    return os.cpu_count() or 1


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _srun() -> _Launch:
    """A batch script has most of these variables too, though it is one process whatever they say."""
    step, layout = _number("SLURM_STEP_ID"), os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if step is None or step >= _FIRST_SPECIAL_STEP:
        return _Launch()
    node = _number("SLURM_NODEID") or 0
    layout = layout or os.environ.get("SLURM_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"([1-9]\d*)(?:\(x(\d+)\))?", layout):  # as in "2(x3),1"
        node -= int(nodes or 1)
        if node < 0:
            return _Launch(int(tasks), max(_number("SLURM_CPUS_ON_NODE") or _host_cores(), allowed_cores()))
    return _Launch()


def _mpirun() -> _Launch:
    for variable in _MPI_VARIABLES:
        if processes := _number(variable):
            return _Launch(processes, _launchers_cores(variable))
    return _Launch()


def _torch_launcher() -> _Launch:
    """torchrun, which Accelerate uses too, or a launcher that does not say how many it has started."""
    if processes := _number("LOCAL_WORLD_SIZE"):
        return _Launch(processes, _launchers_cores("LOCAL_RANK"))
    group = group_rank()
    if not group and "LOCAL_RANK" not in os.environ:
        return _Launch()
    if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "::1", "localhost"):  # no other host can join
        processes = group[1] if group else _number("WORLD_SIZE")
    elif "LOCAL_RANK" in os.environ:
        processes = _count_local_ranks(os.getpid(), group)
    return _Launch(processes, _launchers_cores("LOCAL_RANK")) if processes else _Launch()


def _launchers_cores(variable: str) -> int:
    launcher = _launcher(os.getpid(), variable)
    return allowed_cores(launcher.pid) if launcher else _host_cores()


@functools.cache
def _launcher(pid: int, variable: str) -> psutil.Process | None:
    """The nearest of this process and its ancestors that was started without the variable, if it shows.

    Under Lightning that is the first rank, which starts the others.
    """
    with suppress(psutil.Error, OSError):
        process: psutil.Process | None = psutil.Process(pid)
        while process and variable in process.environ():
            process = process.parent()
        return process
    return None


@functools.cache
def _count_local_ranks(pid: int, group: tuple[int, int] | None) -> int:
    """Among the launcher's children. A new `group` has them counted again, since all have started by then."""
    found, launcher = {"0", os.environ["LOCAL_RANK"]}, _launcher(pid, "LOCAL_RANK")
    with suppress(psutil.Error, OSError):
        for child in launcher.children() if launcher else ():
            with suppress(psutil.Error, OSError):
                found.add(child.environ().get("LOCAL_RANK", "0"))
    return len(found)


@functools.cache
def _limits(root: Path) -> tuple[_Limit, ...]:
    """The host's, and those of this process's cgroups and all above them, in either version."""
    limits = [_Limit(math.inf, psutil.virtual_memory().total, False)]
    for controller, folder in _cgroups(root):
        cores = memory = math.inf
        if not controller:
            cores = _quota(*_words(folder, "cpu.max"))
            memory = _bytes(*_words(folder, "memory.max"))
        elif controller == "cpu":
            cores = _quota(*_words(folder, "cpu.cfs_quota_us"), *_words(folder, "cpu.cfs_period_us"))
        else:
            memory = _bytes(*_words(folder, "memory.limit_in_bytes"))
        limits.append(_Limit(cores, memory, bool(re.search(r"/step_.*/task_\d+(/|$)", folder)), folder))
    return tuple(limits)


def _cgroups(root: Path) -> Iterator[tuple[str, str]]:
    """Each controller, which is "" in version 2, and folder. A container has only the topmost folder."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            parts = path.rstrip("/").split("/")
            for controller in {"", "cpu", "memory"}.intersection(controllers.split(",")):
                for depth in range(len(parts), 0, -1):
                    yield controller, f"{root}/sys/fs/cgroup/{controller}{'/'.join(parts[:depth])}"


def _words(folder: str, name: str) -> list[bytes]:
    with suppress(OSError), open(f"{folder}/{name}", "rb", 0) as file:
        return file.readall().split()
    return []


def _unreclaimable(folder: str) -> int:
    """A cgroup's anonymous and shared memory. Its total would count the page cache, which gives way."""
    words = _words(folder, "memory.stat")
    sizes = dict(zip(words[::2], words[1::2], strict=False))
    names = (b"total_rss", b"total_shmem") if b"total_rss" in sizes else (b"anon", b"shmem")
    return sum(int(sizes.get(name, 0)) for name in names)


def _quota(allowed: bytes = b"", period: bytes = b"", *_: bytes) -> float:
    """No limit is written as "max" or -1."""
    is_limited = allowed.isdigit() and period.isdigit() and int(allowed) and int(period)
    return int(allowed) / int(period) if is_limited else math.inf


def _bytes(limit: bytes = b"", *_: bytes) -> float:
    return int(limit) if limit.isdigit() else math.inf
