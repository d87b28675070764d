"""Anonymous memory that a user's processes on one host find by a name, and that ends with the last of them.

Each holder announces its descriptor in the name of an abstract socket, which the kernel lists in
/proc/net/unix for as long as the holder lives. Another process opens that descriptor through /proc. So there
is no server, no file to clean up, and no use of /dev/shm.

    offset 0        the store's total                   see `store`
    LIMIT           the default bound on that total
    _COUNTERS       hits and misses, a slot for each process
    DIRECTORY       the store's tables                  see `store`
"""

from __future__ import annotations

import fcntl
import os
import re
import socket
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

from stoker.cache.files import File, process_lock
from stoker.resources import this_process
from stoker.transport.segments import Segment, create_file

DIRECTORY, END = 128 << 10, 256 << 10
_LIMIT, _COUNTERS = 64, 4096
_SLOTS, _SLOT_WORDS = 1024, 8  # a cache line each
_PATIENCE = 2.0  # seconds, for a process that was stopped while it made the memory

_open: weakref.WeakValueDictionary[str, HostMemory] = weakref.WeakValueDictionary()


class HostMemory:
    """This process's hold on the memory of one name. Get it from `attach`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._label = f"stoker-cache-{os.geteuid()}-{name}"
        with self._turn():
            self.file = self._find() or File(create_file(END, self._label))
            os.fchmod(self.file.fd, 0o600)
            self._announcement = _bound(f"{self._label}/{os.getpid()}/{self.file.fd}")
        weakref.finalize(self, self._announcement.close).atexit = False
        self._words = memoryview(Segment(self.file.fd, size=DIRECTORY).view(0, DIRECTORY).data).cast("q")
        self._slot, self._slot_pid = 0, 0

    @property
    def limit(self) -> int:
        return self._words[_LIMIT // 8]

    @limit.setter
    def limit(self, value: int) -> None:
        self._words[_LIMIT // 8] = value

    def count(self, *, is_hit: bool) -> None:
        if self._slot_pid != this_process.pid:
            self._slot, self._slot_pid = self._claim_slot(), this_process.pid
        self._words[self._slot + (not is_hit)] += 1

    def counts(self) -> tuple[int, int]:
        """The hits and the misses of all processes, living or not."""
        slots = self._words[_COUNTERS // 8 :][: _SLOTS * _SLOT_WORDS]
        return sum(slots[::_SLOT_WORDS]), sum(slots[1::_SLOT_WORDS])

    def _claim_slot(self) -> int:
        """By a lock that ends with the process. The slot's next owner counts on from there."""
        for number in range(os.getpid(), os.getpid() + _SLOTS):
            word = _COUNTERS // 8 + number % _SLOTS * _SLOT_WORDS
            with suppress(OSError):
                fcntl.lockf(self.file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 8 * word)
                break
        return word

    def _turn(self) -> socket.socket:
        """A socket that only one process has at a time, so that two do not both make the memory."""
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with suppress(OSError):
                return _bound(self._label)
            time.sleep(0.002)
        return socket.socket(socket.AF_UNIX)

    def _find(self) -> File | None:
        listing = ""
        with suppress(OSError):
            listing = Path("/proc/net/unix").read_text("latin-1")
        for pid, descriptor in re.findall(rf"@{self._label}/(\d+)/(\d+)", listing):
            with suppress(OSError):  # it has just ended
                path = f"/proc/{pid}/fd/{descriptor}"
                if os.readlink(path).startswith(f"/memfd:{self._label} "):
                    file = File(os.open(path, os.O_RDWR | os.O_NONBLOCK))
                    # Anyone can announce a name, and entries hold pickles.
                    is_it = os.readlink(f"/proc/self/fd/{file.fd}").startswith(f"/memfd:{self._label} ")
                    if is_it and os.fstat(file.fd).st_uid == os.geteuid():
                        return file
        return None


def attach(name: str) -> HostMemory:
    """A process opens each memory once, since closing any descriptor of a file drops its locks there."""
    with process_lock.held:
        memory = _open[name] = _open.get(name) or HostMemory(name)
    return memory


def _bound(name: str) -> socket.socket:
    """Nothing can connect to it, since it does not listen. Only Linux has such names."""
    bound = socket.socket(socket.AF_UNIX)
    try:
        if sys.platform == "linux":
            bound.bind(f"\0{name}")
    except OSError:
        bound.close()
        raise
    return bound
