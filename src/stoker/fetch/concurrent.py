"""Several samples at once inside one worker, for datasets that wait on I/O."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from stoker.call_context import Context, this_thread


class Fetch:
    """One sample, on its way. Cheaper than a Future, which matters at thousands a second."""

    __slots__ = ("_done", "_error", "_sample", "call", "cancelled", "seconds")

    def __init__(self, dataset: Any, index: Any, context: Context) -> None:
        self.call = (dataset, index, context)
        self.cancelled = False
        self.seconds = 0.0
        self._sample: Any = None
        self._error: BaseException | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def run(self) -> None:
        dataset, index, this_thread.context = self.call
        started = time.monotonic()
        try:
            if not self.cancelled:
                self._sample = dataset[index]
        except BaseException as error:
            self._error = error
        self.seconds = time.monotonic() - started
        self._done.release()

    def result(self) -> Any:
        self._done.acquire()
        sample, error, self._sample, self._error = self._sample, self._error, None, None
        if error is not None:
            raise error
        return sample


class FetchPool:
    """Daemon threads: a read that never returns must not keep the interpreter from exiting."""

    def __init__(self, size: int) -> None:
        self._fetches: queue.SimpleQueue[Fetch | None] = queue.SimpleQueue()
        self._size = size
        self._threads: list[threading.Thread] = []

    def submit(self, fetch: Fetch) -> Fetch:
        self._fetches.put(fetch)
        if len(self._threads) < self._size:
            thread = threading.Thread(
                target=_serve, args=(self._fetches.get,), name="stoker-fetch", daemon=True
            )
            thread.start()
            self._threads.append(thread)
        return fetch

    def close(self, timeout: float) -> None:
        threads, self._threads = self._threads, []
        for _ in threads:
            self._fetches.put(None)
        deadline = time.monotonic() + timeout
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


def _serve(take: Callable[[], Fetch | None]) -> None:
    this_thread.background = True
    while fetch := take():
        fetch.run()
        del fetch
