"""The order of a list or an array that a stream or a sampler shuffles in place, pass after pass."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from itertools import chain
from operator import is_
from typing import Any

import numpy as np

from stoker.state.serialize import Serialized, deserialize, serialize

_MOST_PARTS = 100_000  # more are records, and not buckets


class ShuffledInPlace:
    """Saves an array as it is, and a list as the first places of its items, which may be anything."""

    def __init__(self, items: Any) -> None:
        self._items = items
        self._first = self._seen = items.copy()
        self._saved = serialize(None)  # as it first was

    def save(self) -> Serialized | None:
        """None once the list has other items, since it is then no order of its first ones."""
        items, seen = self._items, self._seen
        if isinstance(items, np.ndarray):
            if not np.array_equal(items, seen):
                self._seen, self._saved = items.copy(), serialize(items)
        elif len(items) != len(seen) or not all(map(is_, items, seen)):
            places = {id(item): place for place, item in enumerate(self._first)}
            order = np.array([places.get(id(item), -1) for item in items], np.int32)
            if len(order) != len(self._first) or order.min(initial=0) < 0:
                return None
            self._seen, self._saved = items.copy(), serialize(order)
        return self._saved

    def load(self, saved: Serialized) -> None:
        order = deserialize(saved)
        if len(self._items) != len(self._first) or (order is not None and len(order) != len(self._first)):
            return
        if order is None or isinstance(self._items, np.ndarray):
            self._items[:] = self._first if order is None else order
        else:
            self._items[:] = [self._first[place] for place in order.tolist()]
        self._seen, self._saved = self._items.copy(), saved


class ShuffledParts:
    """Saves the lists or the arrays inside a container, such as a sampler's buckets, as if they were one."""

    def __init__(self, container: Any) -> None:
        self._parts = list(_values(container))
        self._lengths, self._joined = list(map(len, self._parts)), self._join()
        self._order = ShuffledInPlace(self._joined)

    def save(self) -> Serialized | None:
        return self._order.save() if self._refresh() else None

    def load(self, saved: Serialized) -> None:
        if self._refresh():
            self._order.load(saved)
            start = 0
            for part in self._parts:
                part[:] = self._joined[start : start + len(part)]
                start += len(part)

    def _refresh(self) -> bool:
        """False once a part has another length."""
        if is_intact := list(map(len, self._parts)) == self._lengths:
            self._joined[:] = self._join()
        return is_intact

    def _join(self) -> Any:
        is_list = type(self._parts[0]) is list
        return list(chain.from_iterable(self._parts)) if is_list else np.concatenate(self._parts)


def has_parts(value: Any) -> bool:
    """Whether it holds lists alone, or flat arrays of one dtype alone."""
    if not (type(value) in (list, tuple, dict, defaultdict, OrderedDict) and 0 < len(value) <= _MOST_PARTS):
        return False
    first = next(iter(parts := _values(value)))
    if type(first) is np.ndarray:
        return all(
            type(each) is np.ndarray and each.ndim == 1 and each.dtype == first.dtype for each in parts
        )
    return all(type(each) is list for each in parts)


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container
