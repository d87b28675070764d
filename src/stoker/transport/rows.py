"""Lists of Stoker's own named tuples as plain ones, which pickle several times faster."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any

_SCALARS = {int, float, bool, type(None)}
_SEQUENCES = {list, tuple}
Rows = tuple[type | None, Sequence[Any]]  # the class that all rows had, if any, and the rows


def to_rows(items: Sequence[Any]) -> Rows:
    kind = _own_tuple_class(items)
    return kind, list(map(tuple, items)) if kind else items


def from_rows(kind: Any, rows: Iterable[Any]) -> list[Any]:
    return list(map(tuple.__new__, repeat(kind), rows) if kind else rows)


def are_simple(items: Sequence[Any]) -> bool:
    """Numbers, also in Stoker's own tuples: any process can unpickle them, so they need no encoding."""
    if not _own_tuple_class(items):
        return _SCALARS.issuperset(map(type, items))
    for column in zip(*items, strict=True):
        kinds = set(map(type, column))
        if not _SCALARS.issuperset(map(type, chain.from_iterable(column)) if kinds <= _SEQUENCES else kinds):
            return False
    return True


def _own_tuple_class(items: Sequence[Any]) -> type | None:
    kinds = set(map(type, items))
    kind = kinds.pop() if len(kinds) == 1 else object
    return kind if issubclass(kind, tuple) and kind.__module__.startswith("stoker.") else None
