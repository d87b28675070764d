"""Telling whether something inside a dataset has changed since some moment."""

from __future__ import annotations

import operator
import sys
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np

from stoker.state import digest
from stoker.state.code_variables import is_dataset
from stoker.state.walk import Place, Walk

_CONTAINERS = (dict, list, set, deque)


class Interior:
    """What the containers, arrays and objects inside a dataset hold at one moment."""

    def __init__(self, dataset: Any) -> None:
        self._held: list[tuple[Any, list[Any]]] = []
        self._digests: list[tuple[Any, Any]] = []
        Walk({"dataset": dataset}, self._notice)

    def has_changed(self) -> bool:
        """In any way, apart from the dataset's own attributes."""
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
        if issubclass(kind, _CONTAINERS):
            self._held.append((value, _items(value)))
        if place.outer and (attributes := _attributes_of(value)):
            self._held.append((attributes, _items(attributes)))
        return False


class Holdings:
    """What a dataset and the objects in it hold at one moment, but not what is deeper, as in a client."""

    def __init__(self, dataset: Any) -> None:
        self._held: list[tuple[Any, Any]] = []  # each container, and a copy
        self._has_iterator = False
        Walk({"dataset": dataset}, self._notice)

    def are_used_up(self) -> bool:
        """Something was removed or replaced. What was only added, as to a cache, does not count."""
        return self._has_iterator or not all(_still_holds(now, before) for now, before in self._held)

    def _notice(self, value: Any, place: Place) -> bool:
        def is_within(levels: int) -> bool:
            return not place.outer or any(is_dataset(type(each)) for each in place.outer[-levels:])

        if not place.is_variable and is_within(2):
            self._has_iterator |= bool(place.outer) and _is_iterator(value)
            if isinstance(value, _CONTAINERS):
                self._held.append((value, dict(value) if isinstance(value, dict) else list(value)))
            if is_within(1) and (attributes := _attributes_of(value)):
                self._held.append((attributes, dict(attributes)))
        return False


def _is_iterator(value: Any) -> bool:
    """A file that can seek is taken to be read by offset."""
    return hasattr(type(value), "__next__") and not hasattr(value, "seek")


def _still_holds(now: Any, before: Any) -> bool:
    if len(now) < len(before):
        return False
    if isinstance(now, set):
        return now.issuperset(before)
    old, new = (before.values(), map(now.get, before)) if isinstance(now, dict) else (before, now)
    return all(a is b or a is None or a is False for a, b in zip(old, new, strict=False))


def _attributes_of(value: Any) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ and not isinstance(value, (type, ModuleType)) else {}


def _items(container: Any) -> list[Any]:
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)
