"""How many workers there is room for, by the memory and the descriptors that the present ones use."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from stoker.rank_share import free_memory, rank_share

_USABLE = 0.9  # of a limit on memory; the rest is for what grows between two readings
_DESCRIPTORS_A_WORKER = 8


class Capacity(NamedTuple):
    """What an executor's workers may use."""

    cores: float  # for all workers together; inf where each reserves its own
    more: float  # the workers that fit beside the present ones; below 0 if these are too many
    worker_bytes: int = 0  # what one of them takes at its peak


class Footprint(NamedTuple):
    """The memory of one process."""

    proportional: int  # with its part of the pages that it shares
    private: int
    transient: int  # how much more it has had at its peak


def footprint(pid: int) -> Footprint:
    """It takes some milliseconds for each gigabyte. Raises `psutil.Error` or `OSError` once it has ended."""
    process = psutil.Process(pid)
    if not psutil.LINUX:  # elsewhere only the resident size is known without privileges
        resident = process.memory_info().rss
        return Footprint(resident, resident, 0)
    info = process.memory_full_info()
    with open(f"/proc/{pid}/status", "rb") as file:
        peak = next((int(line.split()[1]) << 10 for line in file if line.startswith(b"VmHWM:")), 0)
    if not peak:
        raise psutil.ZombieProcess(pid)
    return Footprint(info.pss, info.uss, max(0, peak - info.rss))


def fitting(workers: Sequence[Footprint], bytes_ahead: int, free: float) -> Capacity:
    """By free memory alone. Each worker may be at its peak, and have `bytes_ahead` still to load."""
    each = max(worker.private + worker.transient for worker in workers) + bytes_ahead
    # One that is smaller than its siblings may be on its way to their size.
    reserved = sum(each - worker.private for worker in workers)
    return Capacity(math.inf, (free - reserved) / max(each, 1), each)


def on_this_host(pids: Sequence[int], bytes_ahead: int) -> Capacity | None:
    """Within this rank's share, for workers among this process's descendants. None if one has ended."""
    try:
        workers = list(map(footprint, pids))
    except (psutil.Error, OSError):
        return None
    others = [process for process in _this_ranks_processes() if process.pid not in pids]
    used = _used(others, is_exact=True) + sum(worker.proportional for worker in workers)
    by_memory = fitting(workers, bytes_ahead, _room(used))
    return Capacity(rank_share().cores, min(by_memory.more, _by_descriptors()), by_memory.worker_bytes)


def before_start(count: int, worker_bytes: int) -> Capacity:
    """As `on_this_host` would be once `count` new workers of that size have started."""
    processes, wanted = list(_this_ranks_processes()), count * worker_bytes
    room = _room(_used(processes, is_exact=False))
    if room < 2 * wanted:
        room = _room(_used(processes, is_exact=True))
    more = min((room - wanted) / max(worker_bytes, 1), max(0.0, _by_descriptors() - count))
    return Capacity(rank_share().cores, more, worker_bytes)


def on_a_node(pids: Sequence[int], bytes_ahead: int) -> Capacity:
    """On a machine that only lends workers, whoever else's these are."""
    margin = (1 - _USABLE) * rank_share().memory
    return fitting(list(map(footprint, pids)), bytes_ahead, free_memory() - margin)


def _used(processes: Sequence[psutil.Process], *, is_exact: bool) -> int:
    """Resident sizes are quick to read, and count a shared page once for each process."""
    used = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            used += footprint(process.pid).proportional if is_exact else process.memory_info().rss
    return used


def _room(used: int) -> float:
    """What else runs on the host may leave less than this rank's share."""
    share = rank_share().memory
    return min(share - used, free_memory()) - (1 - _USABLE) * share


def _this_ranks_processes() -> Iterator[psutil.Process]:
    """This one and its descendants. Under Lightning the other ranks are among them, and are left out."""
    own, ranks = psutil.Process(), (None, os.environ.get("LOCAL_RANK"))
    yield own
    for process in own.children(recursive=True):
        with suppress(psutil.Error, OSError):
            if process.environ().get("LOCAL_RANK") in ranks:
                yield process


def _by_descriptors() -> float:
    """Half of the limit stays the trainer's."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return max(0.0, (limit / 2 - int(psutil.Process().num_fds())) / _DESCRIPTORS_A_WORKER)
