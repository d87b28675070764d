"""Where a Hugging Face streaming dataset departs from the usual state protocol.

A state that is loaded stays loaded, so every later pass of the same epoch would start from it. A
state is ignored unless the dataset's epoch is the saved one, and shows only once the stream is read. A
shuffle buffer is not saved. And `shuffle` and `interleave_datasets` read their inputs ahead on threads.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import FunctionType, SimpleNamespace
from typing import Any

_POSITION = "examples_iterable"


def is_stream(dataset: object) -> bool:
    datasets = sys.modules.get("datasets")
    return issubclass(type(dataset), getattr(datasets, "IterableDataset", ()))  # runs no code of a proxy


def show_start(dataset: Any) -> None:
    """Until it is read, a stream would show the state of the pass before."""
    if not dataset._starting_state_dict:
        dataset._prepare_ex_iterable_for_iteration()


def forget_loaded_state(dataset: Any) -> None:
    dataset.load_state_dict({})


class LoadedPosition(dict[str, Any]):
    """Takes the place of a stream's loaded state, so that it applies to one pass, in its own epoch.

    Until that pass begins, the stream shows it.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset._starting_state_dict or {})
        self._dataset, self.is_used = dataset, False
        if len(self):
            dataset.set_epoch(self["epoch"])
            dataset._state_dict = dict(self)
            dataset.load_state_dict(self)

    def __getitem__(self, key: str) -> Any:
        if key == _POSITION:  # the stream is starting from it
            self.is_used = True
        return super().__getitem__(key)

    def __bool__(self) -> bool:
        """The stream asks this as it starts, which a wrapper may have it do again within one batch."""
        if self.is_used or not len(self):
            return False
        if sys._getframe(2).f_code.co_name != "_iter_pytorch":
            return True
        # A worker starts the whole stream, drops it, and starts its own shards, whose state may have
        # another shape. So a position of the whole stream is from before it was read, and needs no load.
        self.is_used = self._dataset._state_dict[_POSITION] == self.get(_POSITION)
        return False

    def forget(self) -> None:
        if self._dataset._starting_state_dict is self:
            forget_loaded_state(self._dataset)


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether the dataset's own state would lose and repeat samples."""
    if getattr(dataset, "hides_shuffle_buffer", False) is True:  # a stand-in for a remote dataset
        return True
    return any("BufferShuffled" in type(stage).__name__ for stage in _stages_of(dataset))


def calls_user_ahead(dataset: object) -> bool:
    """Whether it holds samples that the user's code has made, which a resume from its state makes again."""
    return any(
        ("Cycling" in type(stage).__name__ or getattr(stage, "batched", False)) and _calls_user(stage)
        for stage in _stages_of(dataset)
    )


def keep_draws_in_order() -> None:
    """Have streams that Stoker reads call the user's code in a fixed order, and only while they are read.

    On the library's threads, its draws would race with each other and with the seeding of each batch. The
    stage that starts those threads is made anew for each pass, so only its class can be changed.
    """
    module = sys.modules.get("datasets.iterable_dataset")
    kind = getattr(module, "CyclingMultiSourcesExamplesIterable", object)
    for name in ("__iter__", "_iter_arrow"):
        method = getattr(kind, name, None)
        if isinstance(method, FunctionType) and "ThreadPoolExecutor" in method.__code__.co_names:
            setattr(kind, name, _in_turn(method))


def _in_turn(threaded: FunctionType) -> Callable[[Any], Any]:
    concurrent = SimpleNamespace(futures=SimpleNamespace(ThreadPoolExecutor=_InTurn))
    in_turn = FunctionType(threaded.__code__, {**threaded.__globals__, "concurrent": concurrent})

    @functools.wraps(threaded)
    def start(stage: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        is_read_by_stoker = any(name.startswith("stoker.") for name in callers)
        # Where only the library's code runs, the threads stay: they overlap downloads.
        return in_turn(stage) if is_read_by_stoker and _calls_user(stage) else threaded(stage)

    return start


class _InTurn(ThreadPoolExecutor):
    """Finishes each call as it is submitted."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if sys.modules["asyncio"]._get_running_loop():  # as in a notebook; an async `map` needs its own
            future = super().submit(function, *args, **kwargs)
            wait([future])
            return future
        future = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:  # it is raised when its sample is due
            future.set_exception(error)
        return future


def _stages_of(dataset: object) -> Iterator[Any]:
    return _stages(getattr(dataset, "_ex_iterable", None) if is_stream(dataset) else None)


def _stages(last: Any) -> Iterator[Any]:
    stages = [last]
    while stages:
        yield (stage := stages.pop())
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])


def _calls_user(last: Any) -> bool:
    """Whether there is a `map`, a `filter` or a `from_generator` of the user's up to this stage."""
    for stage in _stages(last):
        builder = getattr(getattr(stage, "generate_examples_fn", None), "__self__", None)
        if hasattr(getattr(builder, "config", None), "generator"):
            return True
        function = getattr(stage, "mask_function", getattr(stage, "function", None))
        while isinstance(function, functools.partial):
            function = function.func
        if function is not None and not str(getattr(function, "__module__", "")).startswith("datasets."):
            return True
    return False
