"""How much memory this process may use."""

from __future__ import annotations

import functools
import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil


def default_buffer_bytes() -> int:
    """A quarter of the memory that this process may use, divided among the ranks on its host.

    Under `ulimit -v` it is at most an eighth of the address space that is left, since a trainer maps
    more than it has read ahead, and may have several loaders.
    """
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    counts = [int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()]
    share = memory_limit() // 4 // max([1, *counts])
    address_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_limit == resource.RLIM_INFINITY:
        return share
    return max(1, min(share, (address_limit - int(psutil.Process().memory_info().vms)) // 8))


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or less if this process's cgroup or one above it says so."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            top, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such group here, or "max"
                    limits.append(int((root / "sys/fs/cgroup" / top / folder / name).read_text()))
    return int(min(limits))
