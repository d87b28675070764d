"""Telling in about a microsecond whether some objects still hold what a walk saw in them."""

from __future__ import annotations

import weakref
from contextlib import suppress
from operator import getitem, is_
from typing import Any


class Links:
    """Containers whose sizes are watched, and places that are watched for holding the same object.

    Args:
        sized: Lists and dicts.
        places: A holder, a key and the value there.
        owners: By the id of its `__dict__`, each object that must not be kept alive. The trainer may drop
            a part of its dataset to free the memory, or to open a file again.
    """

    def __init__(self, sized: list[Any], places: list[tuple[Any, Any, Any]], owners: dict[int, Any]) -> None:
        self._weak: dict[int, tuple[weakref.ref[Any], int, list[str], list[Any]]] = {}
        for attributes in sized:
            if id(attributes) in owners:
                with suppress(TypeError):
                    self._weak[id(attributes)] = (
                        weakref.ref(owners[id(attributes)]),
                        len(attributes),
                        [],
                        [],
                    )
        self._sized = [each for each in sized if id(each) not in self._weak]
        self._size = sum(map(len, self._sized))
        self._holders, self._keys, self._values = [], [], []
        for holder, key, value in places:
            if weak := self._weak.get(id(holder)):
                weak[2].append(key)
                weak[3].append(value)
            else:
                self._holders.append(holder)
                self._keys.append(key)
                self._values.append(value)

    def have_changed(self) -> bool:
        if sum(map(len, self._sized)) != self._size:
            return True
        try:
            if self._holders and not all(map(is_, map(getitem, self._holders, self._keys), self._values)):
                return True
            for reference, size, keys, values in self._weak.values():
                attributes = object.__getattribute__(reference(), "__dict__")
                if len(attributes) != size or (keys and not all(map(is_, map(attributes.get, keys), values))):
                    return True
        except (AttributeError, LookupError):  # dropped or deleted
            return True
        return False
