"""The order of a list or an array that a stream or a sampler shuffles in place, pass after pass."""

from __future__ import annotations

from operator import is_
from typing import Any

import numpy as np

from stoker.state.serialize import Serialized, deserialize, serialize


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
