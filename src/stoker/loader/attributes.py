"""Noticing that the trainer has changed a dataset between two steps, as in `dataset.size = 224`."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from stoker.state.walk import Place, Walk

_MOST_HOLDERS, _MOST_ITEMS = 512, 64


class AttributeWatch:
    """The attributes of some objects and of those inside them, and the items of their short containers."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._holders: list[Any] = []  # live views
        Walk(roots, self._notice)
        self.remember()

    def remember(self) -> None:
        self._values = self._present()

    def has_changed(self) -> bool:
        """Since `remember`."""
        present = self._present()
        return len(present) != len(self._values) or not all(map(operator.is_, present, self._values))

    def _present(self) -> list[Any]:
        values: list[Any] = []
        for holder in self._holders:
            values += holder if len(holder) <= _MOST_ITEMS else ()  # a cache may have grown
        return values

    def _notice(self, value: Any, place: Place) -> bool:
        if len(self._holders) < _MOST_HOLDERS and not place.is_variable:
            if type(value) in (list, dict):
                self._holders.append(value.values() if type(value) is dict else value)
            elif (
                type(value).__dictoffset__
                and type(held := object.__getattribute__(value, "__dict__")) is dict
            ):
                self._holders.append(held.values())
        return False
