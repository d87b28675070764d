"""Where a Hugging Face streaming dataset departs from the usual state protocol.

A state that is loaded stays loaded, so every later pass of the same epoch would start from it. A
state is ignored unless the dataset's epoch is the saved one, and shows only once the stream is read. A
shuffle buffer is not saved.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

_POSITION = "examples_iterable"


def is_stream(dataset: object) -> bool:
    datasets = sys.modules.get("datasets")
    return issubclass(type(dataset), getattr(datasets, "IterableDataset", ()))  # runs no code of a proxy


def is_split_by_node(dataset: Any) -> bool:
    """Whether a stream came from `split_dataset_by_node`."""
    return dataset._distributed is not None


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
        ("Cycling" in type(stage).__name__ or getattr(stage, "batched", False)) and user_functions(stage)
        for stage in _stages_of(dataset)
    )


def _stages_of(dataset: object) -> Iterator[Any]:
    return _stages(getattr(dataset, "_ex_iterable", None) if is_stream(dataset) else None)


def _stages(last: Any) -> Iterator[Any]:
    stages = [last]
    while stages:
        yield (stage := stages.pop())
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])


def user_functions(last: Any) -> list[Any]:
    """Those given to `map`, `filter` and `from_generator`, up to this stage of a stream."""
    found = []
    for stage in _stages(last):
        builder = getattr(getattr(stage, "generate_examples_fn", None), "__self__", None)
        given = getattr(stage, "mask_function", getattr(stage, "function", None))
        for function in (getattr(getattr(builder, "config", None), "generator", None), given):
            inner = function
            while isinstance(inner, functools.partial):
                inner = inner.func
            if inner is not None and not str(getattr(inner, "__module__", "")).startswith("datasets."):
                found.append(function)
    return found
