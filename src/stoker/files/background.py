"""Calls that wait on a network, each on a thread that ends with it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from stoker.resources import start_thread

T = TypeVar("T")
Item = TypeVar("Item")

CONCURRENT_REQUESTS = 32
MOST_WAIT_SECONDS = 900.0  # for a filesystem that has no time-out of its own


def no_tick() -> None:
    pass


class Job(Generic[T]):
    """One call, which starts at once. Nobody has to wait for it."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._done = threading.Event()
        self._error: BaseException | None = None
        start_thread("files", self._run, call)

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._value = call()
        except BaseException as error:
            self._error = error
        self._done.set()

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def result(self, name: str, tick: Callable[[], None] = no_tick) -> T:
        deadline = time.monotonic() + MOST_WAIT_SECONDS
        while not self._done.wait(0.25):
            tick()
            if time.monotonic() > deadline:
                raise TimeoutError(f"Cannot read {name}: no reply came in {MOST_WAIT_SECONDS:g} seconds")
        if self._error:
            raise self._error
        return self._value


def concurrently(call: Callable[[Item], T], items: Sequence[Item], threads: int) -> list[T]:
    """The results in order. After a failure no more calls start, and the earliest item's error is raised."""
    if threads == 1 or len(items) < 2:
        return [call(item) for item in items]
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    numbers = iter(range(len(items)))
    stopped = threading.Event()

    def work() -> None:
        while not stopped.is_set() and (number := next(numbers, None)) is not None:
            try:
                results[number] = call(items[number])
            except BaseException as error:
                errors[number] = error
                stopped.set()

    try:
        for thread in [start_thread("files", work) for _ in range(min(threads, len(items)))]:
            thread.join()
    finally:
        stopped.set()  # after Ctrl-C
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]
