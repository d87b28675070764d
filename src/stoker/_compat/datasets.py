"""Where a Hugging Face streaming dataset departs from the usual state protocol.

A state that is loaded stays loaded, so every later pass of the same epoch would start from it. A
state is ignored unless the dataset's epoch is the saved one, and shows only once the stream is read. And
a shuffle buffer is not saved.
"""

from __future__ import annotations

import sys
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
        self._dataset, self._starts = dataset, 0
        self._live: Any = None
        if len(self):
            dataset.set_epoch(self["epoch"])
            dataset._state_dict = dict(self)
            dataset.load_state_dict(self)

    def __getitem__(self, key: str) -> Any:
        if key == _POSITION:  # the stream is starting from it
            self._live, self._starts = self._dataset._state_dict, self._starts + 1
        return super().__getitem__(key)

    def __bool__(self) -> bool:
        """The stream asks this as it starts, which a wrapper may have it do again within one batch."""
        if self._starts == 1:  # in a worker it starts twice over before it reads anything
            return bool(self._live[_POSITION] == self.get(_POSITION))
        return self._starts == 0 and len(self) > 0

    @property
    def is_used(self) -> bool:
        return self._starts > 0

    def forget(self) -> None:
        if self._dataset._starting_state_dict is self:
            forget_loaded_state(self._dataset)


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether the dataset's own state would lose and repeat samples."""
    if getattr(dataset, "hides_shuffle_buffer", False) is True:  # a stand-in for a remote dataset
        return True
    stages: list[Any] = [getattr(dataset, "_ex_iterable", None)] if is_stream(dataset) else []
    while stages:
        stage = stages.pop()
        if "BufferShuffled" in type(stage).__name__:
            return True
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return False
