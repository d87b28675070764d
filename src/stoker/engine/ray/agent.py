"""One small actor on each node, which sees the workers there as a trainer sees its own processes."""

from __future__ import annotations

import asyncio
import io
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from stoker.engine import capacity
from stoker.engine.process.inspection import Inspector, find_process
from stoker.engine.status import Activity

STATUS_FILE, REFRESH_PIPE = "status", "refresh"  # in a worker's folder, until they are opened here
_EXIT_SECONDS = 1.0


class ExitInfo(NamedTuple):
    """What a dead worker has left."""

    activity: Activity
    stack: str  # of its crash, if it had one


class StokerNodeAgent:
    """Answers for the workers on its node, which go by the folder that each has made.

    A worker that is stuck in native code, stopped or dead cannot answer a call, and Ray does not say how it
    ended. The agent maps each worker's status, and can signal it.
    """

    def __init__(self) -> None:
        self._workers: dict[str, _WatchedWorker] = {}

    async def watch(self, folder: str, pid: int) -> None:
        try:
            self._workers[folder] = _WatchedWorker(Path(folder), pid)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    async def activity(self, folder: str) -> Activity:
        return self._workers[folder].inspector.activity()

    async def stack(self, folder: str) -> str:
        worker = self._workers[folder]
        return await asyncio.to_thread(worker.inspector.stack, worker.process)

    async def capacity(self, pids: list[int], bytes_ahead: int) -> capacity.Capacity:
        return await asyncio.to_thread(capacity.on_a_node, pids, bytes_ahead)

    async def cancel(self, folder: str, generation: int) -> None:
        status = self._workers[folder].inspector.status
        if not status.is_cancelled(generation):
            status.cancel_before(generation)

    async def post(self, folder: str, partial_reply: bytes) -> None:
        """From a worker, which cannot answer its trainer before its whole request is done."""
        if worker := self._workers.get(folder):
            worker.partial_replies.put_nowait(partial_reply)

    async def partial_reply(self, folder: str) -> bytes | None:
        """The next one that is posted, or None once the worker is gone."""
        return await self._workers[folder].partial_replies.get()

    async def finish(self, folder: str) -> ExitInfo:
        """Make sure that the worker is gone."""
        worker = self._workers.pop(folder)
        worker.partial_replies.put_nowait(None)
        return await asyncio.to_thread(worker.finish)


class _WatchedWorker:
    """One worker's process and files."""

    def __init__(self, folder: Path, pid: int) -> None:
        self.partial_replies: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.process = find_process(pid)
        self._status_file = io.FileIO(folder / STATUS_FILE, "r+")
        self._refresh = io.FileIO(os.open(folder / REFRESH_PIPE, os.O_RDWR | os.O_NONBLOCK), "w")
        self.inspector = Inspector(self._status_file, partial(self._refresh.write, b"."))

    def finish(self) -> ExitInfo:
        with suppress(psutil.Error):
            if self.process and psutil.wait_procs([self.process], _EXIT_SECONDS)[1]:
                self.process.kill()
                self.process.wait(_EXIT_SECONDS)
        with self._status_file, self._refresh:
            return ExitInfo(self.inspector.status.read(), self.inspector.text())
