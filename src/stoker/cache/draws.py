"""Refusing to cache a function that draws random numbers, since a hit would repeat its augmentation."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from stoker import global_rng
from stoker.cache.keys import are_same
from stoker.call_context import this_thread
from stoker.errors import NotCacheable
from stoker.state import private_rng
from stoker.state.contents import Contents

_GLOBAL = ("`random`", "numpy", "torch")


class DrawGuard:
    """Calls one function, and raises NotCacheable if it draws."""

    def __init__(self) -> None:
        self._generators: dict[str, Any] = {}
        self._is_outdated: Callable[[], bool] = lambda: True

    def call(self, function: Any, call: Callable[[], Any], given: list[Any]) -> Any:
        """`call` calls the `function`, with the generators `given` among its arguments.

        A generator may also have been moved by another thread. So where there are any, the function is called
        again, and must give the same. On the main thread it must also not draw again while all others rest.
        """
        value, drawn, is_certain = self._watch(function, call, given)
        if not drawn:
            return value
        if not (is_certain and threading.active_count() == 1):
            times, is_main = _other_threads_times(), threading.current_thread() is threading.main_thread()
            again, drawn_again, is_certain = self._watch(function, call, given)
            has_drawn = drawn_again and is_certain and is_main and times == _other_threads_times()
            if not has_drawn and are_same(value, again):
                return value
        raise _refusal(f"draws from {drawn}")

    def _watch(self, function: Any, call: Callable[[], Any], given: list[Any]) -> tuple[Any, str, bool]:
        """The value, the generator that moved, if any, and whether it is known to have been drawn from."""
        known = self._find(function)
        generators = known | {f"#{number} of its arguments": each for number, each in enumerate(given, 1)}
        before = global_rng.marks(), list(map(private_rng.mark, generators.values()))
        context_calls = this_thread.context_calls
        value = call()
        if this_thread.context_calls != context_calls:
            raise _refusal("uses stoker.context()")
        for name, was, now in zip(_GLOBAL, before[0], global_rng.marks(), strict=False):
            if was != now:
                return value, f"the global generator of {name}", True
        for (path, generator), mark in zip(generators.items(), before[1], strict=True):
            if private_rng.mark(generator) != mark:
                return value, f"the generator {path}", True
        made = [path for path, each in self._find(function).items() if known.get(path) is not each]
        return value, f"the generator {made[0]}" if made else "", False

    def _find(self, function: Any) -> dict[str, Any]:
        if self._is_outdated():
            contents = Contents({"self": function})
            self._generators, self._is_outdated = contents.generators, contents.is_outdated
        return self._generators


def _other_threads_times() -> object:
    """A value that changes whenever another thread runs: the CPU time of each, by Linux's clocks for them."""
    times = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id:
            try:  # not `pthread_getcpuclockid`, which may crash on a thread that has just ended
                times[thread] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
            except OSError:
                return object()
    return times


def _refusal(cause: str) -> NotCacheable:
    return NotCacheable(
        f"The cached part {cause}, so every epoch would repeat the random augmentation of the first. "
        "Move that part to `transform`, as in cache.dataset(dataset, transform=augment), "
        "or cache only the function that decodes."
    )
