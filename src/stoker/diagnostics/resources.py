"""Readings of a process or thread, taken from outside it and named as the log's columns."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

Reading = dict[str, float | str]

# What a platform lacks or forbids is left out of a reading.
_UNAVAILABLE = (psutil.Error, OSError, AttributeError, NotImplementedError)
# Any other failure, such as a shortage of descriptors or memory, says nothing about the process.
_ENDED = (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError)
_IO_NAMES = {
    "syscr": "read_count",
    "syscw": "write_count",
    "read_bytes": "read_bytes",
    "write_bytes": "write_bytes",
    "rchar": "read_chars",
    "wchar": "write_chars",
}
_CPUS_ON_HOST = os.cpu_count() or 1


class Probe:
    """A reader of the CPU time, memory and I/O of one process, or of one of its threads.

    Memory and descriptors are always the whole process's.
    """

    def __init__(self, pid: int, thread_id: int | None = None) -> None:
        self.pid = pid
        self.thread_id = thread_id
        self._previous: tuple[float, float] | None = None
        self._process: psutil.Process | None = None
        with contextlib.suppress(*_UNAVAILABLE):
            self._find()  # at once, before its id can be another's

    def _find(self) -> psutil.Process:
        if self._process is None:
            # Linux takes a thread's id for a pid, and then gives its own switches, affinity and core.
            thread_id = self.thread_id if sys.platform == "linux" else None
            self._process = psutil.Process(thread_id or self.pid)
        return self._process

    def read(self) -> Reading | None:
        """The cheap columns, or None if the process or thread has ended. Raises if that cannot be told."""
        try:
            process = self._find()
            # is_running also notices a process id that was handed to someone else.
            if not process.is_running():
                return None
            reading: Reading = {"time": time.time()}
            with process.oneshot():
                if process.status() == psutil.STATUS_ZOMBIE:
                    return None
                _read_process(process, reading)
            if not reading["rss_bytes"]:  # exiting: its memory is already released
                return None
            if sys.platform == "linux":
                task = Path(f"/proc/{self.pid}/task/{self.thread_id or self.pid}")
                if self.thread_id:
                    _read_thread(task, reading)
                with contextlib.suppress(OSError):
                    reading["cpu_queued"] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
        except _ENDED:
            return None
        now, used = time.monotonic(), float(reading["cpu_user"]) + float(reading["cpu_system"])
        then, used_then = self._previous or (now, used)
        reading["cpu_percent"] = round(100 * (used - used_then) / (now - then), 1) if now > then else 0.0
        self._previous = now, used
        return reading

    def read_sharing(self) -> Reading:
        """Proportional and private memory. The kernel walks every page for these, so they cost more."""
        reading: Reading = {}
        if self._process is not None:
            with contextlib.suppress(*_UNAVAILABLE):
                memory = self._process.memory_full_info()
                if memory.rss:
                    reading["private_bytes"] = memory.uss
                    if sys.platform == "linux":
                        reading["pss_bytes"] = memory.pss
        return reading


def _read_process(process: psutil.Process, reading: Reading) -> None:
    reading.update({f"cpu_{name}": value for name, value in process.cpu_times()._asdict().items()})
    memory = process.memory_info()
    reading.update(rss_bytes=memory.rss, num_threads=process.num_threads(), cpus_on_host=_CPUS_ON_HOST)
    with contextlib.suppress(*_UNAVAILABLE):
        switches = process.num_ctx_switches()
        reading.update(ctx_switches_voluntary=switches.voluntary)
        reading.update(ctx_switches_involuntary=switches.involuntary)
    if sys.platform != "darwin":
        with contextlib.suppress(*_UNAVAILABLE):
            reading.update(process.io_counters()._asdict())
        with contextlib.suppress(*_UNAVAILABLE):
            reading.update(_affinity(process.cpu_affinity()))
    with contextlib.suppress(*_UNAVAILABLE):
        reading["num_fds"] = process.num_fds()
    if sys.platform == "linux":
        reading.update(anonymous_bytes=memory.rss - memory.shared, cpu_num=process.cpu_num())


def _read_thread(task: Path, reading: Reading) -> None:
    """Put one Linux thread's own CPU time and I/O, which psutil does not give, in place of its process's."""
    fields = (task / "stat").read_bytes().rpartition(b")")[2].split()  # from the third field of proc(5)
    ticks = os.sysconf("SC_CLK_TCK")
    reading.update(cpu_user=int(fields[11]) / ticks, cpu_system=int(fields[12]) / ticks)
    reading.update(cpu_children_user=0.0, cpu_children_system=0.0)  # children belong to the process
    with contextlib.suppress(OSError, KeyError):
        io = dict(line.split(":") for line in (task / "io").read_text().splitlines())
        reading.update({column: int(io[name]) for name, column in _IO_NAMES.items()})


def _affinity(cpus: Iterable[int]) -> Reading:
    """CPUs as "[0-3 8]". Without the brackets a spreadsheet would make a date of it."""
    ordered = sorted(cpus)
    groups = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    runs = [[cpu for _, cpu in group] for _, group in groups]
    text = " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return {"cpu_affinity": f"[{text}]", "cpus_allowed": len(ordered)}
