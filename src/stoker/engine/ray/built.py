"""Inside an actor: the datasets that `cluster.dataset` has built there, which outlive its jobs.

A job that is not the first must find a dataset as a new local worker would, but for its caches. What
`worker_init_fn` assigned to the dataset is undone. If it changed anything deeper, the dataset is built anew.
"""

from __future__ import annotations

import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.state import digest
from stoker.state.serialize import deserialize, is_stateful, serialize
from stoker.state.walk import Place, Walk

_BUILD_KEY = bytes(32)
_ABSENT = object()
_datasets: dict[str, _Built] = {}  # by token


class _Built:
    """One dataset, with what is needed to undo a job's changes to it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.is_changed = False  # in a way that `rewind` cannot undo
        has_state = is_stateful(dataset) and not hugging_face.is_stream(dataset)
        self._state = serialize({"dataset": dataset.state_dict()}) if has_state else None
        self._before_start: dict[str, Any] | None = dict(self._attributes())
        self._replaced: dict[str, Any] = {}  # the attributes that the last job's start assigned, as they were

    def rewind(self) -> None:
        attributes = self._attributes()
        for name, value in self._replaced.items():
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value
        self._replaced = {}
        if self._state is not None:
            self.dataset.load_state_dict(deserialize(self._state)["dataset"])
        self._before_start = dict(self._attributes())

    def job_has_started(self) -> None:
        before, self._before_start = self._before_start, None
        if before is not None:
            now = self._attributes()
            self._replaced = {
                name: before.get(name, _ABSENT)
                for name in {*before, *now}
                if before.get(name, _ABSENT) is not now.get(name, _ABSENT)
            }

    def _attributes(self) -> dict[str, Any]:
        return getattr(self.dataset, "__dict__", {})


class _Interior:
    """What the containers, arrays and objects inside a dataset hold at one moment."""

    def __init__(self, dataset: Any) -> None:
        self._held: list[tuple[Any, list[Any]]] = []
        self._digests: list[tuple[Any, Any]] = []
        Walk({"dataset": dataset}, self._notice)

    def has_changed(self) -> bool:
        return any(digest.extend(0, array) != before for array, before in self._digests) or any(
            len(now := _items(container)) != len(before) or any(map(operator.is_not, now, before))
            for container, before in self._held
        )

    def _notice(self, value: Any, place: Place) -> bool:
        kind, torch = type(value), sys.modules.get("torch")
        if place.is_variable:  # of a module or a class, which building anew would not reset
            return False
        if issubclass(kind, (np.ndarray, torch.Tensor) if torch else np.ndarray):
            self._digests.append((value, digest.extend(0, value)))
            return False
        if issubclass(kind, (dict, list, set, deque)):
            self._held.append((value, _items(value)))
        if place.outer and (attributes := _attributes_of(value)):
            self._held.append((attributes, _items(attributes)))
        return False


def _attributes_of(value: Any) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ and not isinstance(value, (type, ModuleType)) else {}


def _items(container: Any) -> list[Any]:
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)


def find(token: str) -> Any:
    """The dataset, or None outside the actors that have built it."""
    return _datasets[token].dataset if token in _datasets else None


def prepare(token: str, load_factory: Callable[[], Callable[[], Any]]) -> Any:
    """For each job: build the dataset, or undo what the last job did to it."""
    if token in _datasets and _datasets[token].is_changed:
        del _datasets[token]
        gc.collect()  # it may hold a handle that opens only once
    if token in _datasets:
        _datasets[token].rewind()
    else:
        factory = load_factory()
        global_rng.seed_all(_BUILD_KEY)  # so that every worker, and every replacement, builds the same
        dataset = factory()
        if not hasattr(dataset, "__getitem__"):  # torch's IterableDataset inherits one
            raise TypeError(
                "The factory must return a map-style dataset or an IterableDataset, "
                f"not {type(dataset).__name__}."
            )
        _datasets[token] = _Built(dataset)
    return _datasets[token].dataset


@contextmanager
def noting_changes() -> Iterator[None]:
    """Around `worker_init_fn`. One that shortens a list in place would shorten it again each epoch."""
    watched = [(entry, _Interior(entry.dataset)) for entry in _datasets.values() if not entry.is_changed]
    try:
        yield
    finally:
        for entry, interior in watched:
            entry.is_changed = interior.has_changed()


def job_has_started() -> None:
    """Note what `worker_init_fn` has assigned. One that narrows a range would narrow it again each epoch."""
    for entry in _datasets.values():
        entry.job_has_started()
