"""Keeping the user's random draws off the threads of a Hugging Face stream.

`shuffle` and `interleave_datasets` read their inputs ahead on threads, which overlaps downloads. Draws there
would race with each other, and with the seeding of each batch. So the first sample is made in turn, as a
trial, and if that draws, so are all the others.

The stage that starts the threads is made anew for each pass, and has no option for this. So its class gets
methods that run the same code with another executor, whenever Stoker is the reader.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import FunctionType, SimpleNamespace
from typing import Any

from stoker._compat.datasets import user_functions

# Given some functions, it starts to watch. The result tells whether they may have drawn since.
WatchDraws = Callable[[list[Any]], Callable[[], bool]]


def keep_draws_in_order(watch: WatchDraws) -> None:
    module = sys.modules.get("datasets.iterable_dataset")
    kind = getattr(module, "CyclingMultiSourcesExamplesIterable", object)
    for name in ("__iter__", "_iter_arrow"):
        method = getattr(kind, name, None)
        if isinstance(method, FunctionType) and "ThreadPoolExecutor" in method.__code__.co_names:
            setattr(kind, name, _with_trial(method, watch))


def _with_trial(method: FunctionType, watch: WatchDraws) -> Callable[[Any], Any]:
    @functools.wraps(method)
    def start(stage: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if not (any(name.startswith("stoker.") for name in callers) and (functions := user_functions(stage))):
            return method(stage)
        kinds = {tuple(map(id, user_functions(each))) for each in stage.ex_iterables}
        trials = 1 if len(kinds) == 1 else len(stage.ex_iterables)
        executor = functools.partial(_InTurnIfDrawing, functools.partial(watch, functions), trials)
        concurrent = SimpleNamespace(futures=SimpleNamespace(ThreadPoolExecutor=executor))
        return FunctionType(method.__code__, {**method.__globals__, "concurrent": concurrent})(stage)

    return start


class _InTurnIfDrawing(ThreadPoolExecutor):
    """Finishes each of the first few calls as it is submitted, and if one of them draws, every later one."""

    def __init__(self, watch: Callable[[], Callable[[], bool]], trials: int, max_workers: int) -> None:
        super().__init__(max_workers)
        self._watch, self._trials, self._has_drawn = watch, trials, False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = functools.partial(function, *args, **kwargs)
        if self._has_drawn:
            return self._in_turn(call)
        if not self._trials:
            return super().submit(call)
        has_drawn, future = self._watch(), self._in_turn(call)
        self._trials, self._has_drawn = self._trials - 1, has_drawn()
        return future

    def _in_turn(self, call: Callable[[], Any]) -> Future[Any]:
        if sys.modules["asyncio"]._get_running_loop():  # as in a notebook; an async `map` needs its own
            future = super().submit(call)
            wait([future])
            return future
        future = Future()
        try:
            future.set_result(call())
        except Exception as error:  # it is raised when its sample is due
            future.set_exception(error)
        return future
