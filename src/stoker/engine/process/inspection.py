"""Seeing into a worker process that is busy, stuck or dead: a trainer's own, or a Ray actor.

The two sides share a status file. It begins with the worker's `WorkerStatus`, and the worker appends its
stack there when it gets a signal or crashes. Unlike a socket, a file never blocks that write.
"""

from __future__ import annotations

import faulthandler
import fcntl
import io
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from stoker.engine.status import Activity, Phase, WorkerStatus
from stoker.resources import start_thread
from stoker.transport.segments import Segment

STATUS_BYTES = 8 * WorkerStatus.CELLS
_STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGXFSZ + 1) - 1
_STACK_LOOKS, _STACK_PAUSE = 16, 0.05
_MOST_TEXT_BYTES = 1 << 20
_MEMORY_SECONDS = 0.05


def _map_status(descriptor: int) -> WorkerStatus:
    cells: Any = Segment(descriptor).view(0, STATUS_BYTES).data.cast("d")
    return WorkerStatus(cells)


class Reporter:
    """The worker's side. It keeps both descriptors for the rest of the process's life."""

    def __init__(self, status_file: int, refresh_requests: int) -> None:
        self.status, self._file, self._measured_at = _map_status(status_file), status_file, 0.0
        os.set_inheritable(status_file, False)
        os.set_inheritable(refresh_requests, False)
        fcntl.fcntl(status_file, fcntl.F_SETFL, os.O_APPEND)
        faulthandler.disable()  # or a handler that a library has since put in its place would stay
        faulthandler.enable(status_file, all_threads=False)
        faulthandler.register(_STACK_SIGNAL, status_file, all_threads=True)
        self.status.start(-1, Phase.STARTING)
        self.note_memory()
        with suppress(RuntimeError):  # without a thread, reports name the batch and not its sample
            start_thread("status", self._refresh_on_request, refresh_requests)

    def note_memory(self, *, at_once: bool = False) -> None:
        """Record the resident size, unless that was done a moment ago."""
        now = time.monotonic()
        if at_once or now - self._measured_at > _MEMORY_SECONDS:
            self._measured_at = now
            with suppress(OSError):
                self.status.note_memory(_resident_bytes())

    def write(self, text: str) -> None:
        """Leave text for `Inspector.text`."""
        os.write(self._file, text.encode(errors="replace"))

    def _refresh_on_request(self, requests: int) -> None:
        with suppress(OSError):
            os.set_blocking(requests, True)
            while os.read(requests, 4096):
                self.status.refresh()


def _resident_bytes() -> int:
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    with open("/proc/self/statm", "rb", buffering=0) as file:  # a tenth of psutil's cost in a new worker
        return int(file.read().split()[1]) * mmap.PAGESIZE


class Inspector:
    """The side of the trainer, or of a Ray node's agent. The caller closes the file."""

    def __init__(self, status_file: io.FileIO, ask_for_refresh: Callable[[], object]) -> None:
        self.status = _map_status(status_file.fileno())
        self._file, self._ask_for_refresh = status_file, ask_for_refresh

    def activity(self) -> Activity:
        with suppress(OSError):
            self._ask_for_refresh()
        return self.status.read()

    def stack(self, process: psutil.Process | None) -> str:
        """The stacks of the worker's threads, or why there are none."""
        with suppress(psutil.Error):
            if process and process.status() == psutil.STATUS_STOPPED:
                return "The worker is stopped (SIGSTOP), so it has no stack to show."
            if self.activity().phase is Phase.BOOTING:
                return "The worker is still starting its interpreter."
            if process and is_running(process):
                self._file.truncate(STATUS_BYTES)
                process.send_signal(_STACK_SIGNAL)
                return self._await_text() or "The worker did not answer with its stack."
        return "The worker has died."

    def text(self) -> str:
        """What the worker has appended: after its death, the stack of its crash."""
        return os.pread(self._file.fileno(), _MOST_TEXT_BYTES, STATUS_BYTES).decode(errors="replace")

    def _await_text(self) -> str:
        """faulthandler writes in pieces and marks no end, so read until it pauses."""
        text = ""
        for _ in range(_STACK_LOOKS):
            time.sleep(_STACK_PAUSE)
            before, text = text, self.text()
            if text and text == before:
                break
        self._file.truncate(STATUS_BYTES)
        return text


def find_process(pid: int) -> psutil.Process | None:
    """Unlike a pid, the result never comes to mean another process."""
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None


def is_running(process: psutil.Process | None) -> bool:
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def describe_exit(code: int) -> str:
    """In torch's words. A negative code is a signal."""
    if code >= 0:
        return f"exited unexpectedly with exit code {code}."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"is killed by signal: {signal.strsignal(-code)} ({name})."
