"""Where a Hugging Face streaming dataset departs from the usual state protocol.

A state that is loaded stays loaded, so every later pass of the same epoch would start from it. A
state is ignored unless the dataset's epoch is the saved one. And a shuffle buffer is not saved.
"""

from __future__ import annotations

import sys
from typing import Any


def is_stream(dataset: object) -> bool:
    datasets = sys.modules.get("datasets")
    return isinstance(dataset, getattr(datasets, "IterableDataset", ()))


def forget_loaded_state(dataset: Any) -> None:
    """Call after the first `next()` of a resumed pass, which is when the state is read."""
    if is_stream(dataset):
        dataset.load_state_dict({})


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
