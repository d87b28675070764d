"""One small actor on each node, which sees the workers there as a trainer sees its own processes.

A worker that is stuck in native code, stopped or dead cannot answer a call, and Ray does not say how
it ended. The witness maps each worker's board, and can signal it.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import select
import shutil
import signal
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from stoker.engine.process.board_file import BoardFile
from stoker.engine.process.child import STACK_SIGNAL
from stoker.fetch.job import Progress

BOARD, STACK, REQUESTS = "board", "stack", "requests"  # a worker's files, until they are opened here
_STACK_SECONDS, _STACK_PAUSE = 0.8, 0.1
_REAP_SECONDS = 1.0
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # Linux 6.15
_PIDFD_INFO = struct.Struct("=Q52xi")  # the mask, and the exit status


class Remains(NamedTuple):
    progress: Progress
    exit_code: int | None  # negative for a signal; None where the system does not tell
    last_words: str


class StokerWitness:
    """Workers go by the folder that they made."""

    def __init__(self) -> None:
        self._wards: dict[str, _Ward] = {}

    async def adopt(self, folder: str, pid: int) -> None:
        try:
            self._wards[folder] = _Ward(Path(folder), pid)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    async def progress(self, folder: str) -> Progress:
        return self._wards[folder].file.board.read()

    async def stack(self, folder: str) -> tuple[str, Progress]:
        ward = self._wards[folder]
        return await ward.stack(), ward.file.board.read()

    async def cancel(self, folder: str, round_number: int) -> None:
        board = self._wards[folder].file.board
        if not board.is_cancelled(round_number):
            board.cancel_before(round_number)

    async def post(self, folder: str, letter: bytes) -> None:
        """From a worker, which cannot answer its trainer before its whole order is done."""
        if ward := self._wards.get(folder):
            ward.letters.put_nowait(letter)

    async def letter(self, folder: str) -> bytes | None:
        """The next one that is posted, or None once the worker is gone."""
        return await self._wards[folder].letters.get()

    async def finish(self, folder: str) -> Remains:
        """Make sure that the worker is gone, and say what it left."""
        ward = self._wards.pop(folder)
        ward.letters.put_nowait(None)
        return await asyncio.to_thread(ward.finish)


class _Ward:
    def __init__(self, folder: Path, pid: int) -> None:
        self.letters: asyncio.Queue[bytes | None] = asyncio.Queue()
        with open(folder / BOARD, "r+b") as file:
            self.file = BoardFile(file.fileno())
        self._stack = os.open(folder / STACK, os.O_RDWR)
        self._requests = os.open(folder / REQUESTS, os.O_RDWR | os.O_NONBLOCK)
        self._process: psutil.Process | None = None  # it guards against a pid that is used again
        self._pidfd: int | None = None
        with suppress(psutil.Error, AttributeError, OSError):
            self._process = psutil.Process(pid)
            self._pidfd = os.pidfd_open(pid)
        self._request()  # the first one lets the worker begin

    async def stack(self) -> str:
        with suppress(psutil.Error):
            if self._process and self._process.status() == psutil.STATUS_STOPPED:
                return "The worker is stopped (SIGSTOP), so it has no stack to show."
        os.ftruncate(self._stack, 0)
        self._request()
        self._signal(STACK_SIGNAL)
        # faulthandler writes in pieces and marks no end, so read once it pauses.
        size, deadline = 0, time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(_STACK_PAUSE)
            before, size = size, os.fstat(self._stack).st_size
            if size and size == before:
                break
        text = os.pread(self._stack, size, 0).decode(errors="replace")
        return text or "The worker did not answer with its stack."

    def finish(self) -> Remains:
        if not self._wait():
            self._signal(signal.SIGKILL)
            self._wait()
        remains = Remains(self.file.board.read(), self._exit_code(), self.file.last_words())
        for descriptor in (self._stack, self._requests, self._pidfd):
            if descriptor is not None:
                os.close(descriptor)
        return remains

    def _request(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._requests, b".")

    def _signal(self, number: int) -> None:
        with suppress(psutil.Error):
            if self._process:
                self._process.send_signal(number)

    def _wait(self) -> bool:
        if self._pidfd is None:
            return not (self._process and psutil.wait_procs([self._process], _REAP_SECONDS)[1])
        poll = select.poll()
        poll.register(self._pidfd, select.POLLIN)
        has_ended = bool(poll.poll(_REAP_SECONDS * 1000))
        if has_ended and self._exit_code() is None and self._info():
            poll.modify(self._pidfd, select.POLLHUP)  # the status is there once Ray has reaped it
            poll.poll(_REAP_SECONDS * 1000)
        return has_ended

    def _info(self) -> tuple[int, int] | None:
        with suppress(OSError):
            if self._pidfd is not None:
                asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                return _PIDFD_INFO.unpack(fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, asked))
        return None

    def _exit_code(self) -> int | None:
        mask, status = self._info() or (0, 0)
        return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None
