"""The format of the monitor's CSV logs, and appending to them."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stoker.diagnostics.bottleneck import LOGGED_OPTIONS

FORMAT_VERSION = 2

IDENTITY = ("version", "time", "loader_id", "pid", "thread_id")
_RESOURCES = (
    "cpu_percent",
    "cpu_user",
    "cpu_system",
    "cpu_children_user",
    "cpu_children_system",
    "cpu_iowait",
    "cpu_queued",
    "cpu_affinity",
    "cpus_allowed",
    "cpus_on_host",
    "cpu_num",
    "num_threads",
    "ctx_switches_voluntary",
    "ctx_switches_involuntary",
    "read_count",
    "write_count",
    "read_bytes",
    "write_bytes",
    "read_chars",
    "write_chars",
    "num_fds",
    "rss_bytes",
    "anonymous_bytes",
    "pss_bytes",
    "private_bytes",
)
_LOADER = ("batches", "samples", "wait_seconds", "loop_seconds", "buffered_bytes", "restarts", "errors")
SINCE_VERSION_2 = ("start_seconds", "cores", *LOGGED_OPTIONS)
# `event` is last and never empty, so a row that has every cell has every number whole.
WORKER_COLUMNS = (*IDENTITY, *_RESOURCES, "event")
TRAINER_COLUMNS = (*IDENTITY, *_RESOURCES, *_LOADER, *SINCE_VERSION_2, "event")

LOG_NAME = re.compile(
    r"(?P<host>.+)-rank(?P<rank>\d+)-(?:worker(?P<worker>\d+)|trainer)\.csv", re.DOTALL | re.IGNORECASE
)

Row = Mapping[str, float | str]


def file_prefix(rank: int) -> str:
    host = re.sub(r"[^\w.-]", "_", socket.gethostname()) or "localhost"
    return f"{host}-rank{rank}"


def _format_row(columns: Sequence[str], row: Row) -> str:
    """One line. No cell needs quoting: each is a number or a word of Stoker's own."""
    cells = (row.get(column, "") for column in columns)
    return ",".join(str(round(cell, 3) if isinstance(cell, float) else cell) for cell in cells) + "\n"


class LogFile:
    """A log that other loaders, in this process or another, may be appending to as well."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path = path
        self._columns = columns
        self._header = (",".join(columns) + "\n").encode()
        self._has_written = False

    def append(self, rows: Sequence[Row]) -> None:
        text = "".join(_format_row(self._columns, row) for row in rows).encode()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that a child forked at this moment inherits no rows to flush.
        with open(self._path, "a+b", buffering=0) as file, _locked(file.fileno()):
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            # Below rows of another layout (a spreadsheet's, another release's) the names are given again.
            if not size or (not self._has_written and file.read(len(self._header)) != self._header):
                text = self._header + text
            if size:
                file.seek(size - 1)
                if file.read(1) != b"\n":  # a kill or a full disk cut the last row off
                    text = b"\n" + text
            write_all(file, text)
        self._has_written = True


def write_all(file: io.FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


@contextlib.contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        # Closing is not enough: a child forked meanwhile would keep the lock alive.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
