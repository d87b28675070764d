"""Finding a map-style dataset that ignores its index, and gives its samples in turn from a cursor.

Another copy of such a dataset, in a resumed run or in a dead worker's replacement, would start again from
its first sample. The cursor is never restored, since it may belong to an open file.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stoker.state.bytecode import cursors_in, ignores_argument
from stoker.state.code_variables import methods_reached
from stoker.state.serialize import is_stateful
from stoker.state.walk import Place, Walk


def unsaved_cursor(dataset: Any) -> str | None:
    """The path of one that no `state_dict` holds, such as "dataset.position"."""
    paths: list[str] = []

    def notice(value: Any, place: Place) -> bool:
        names = sorted(_cursors_of(value))
        if names and not any(map(is_stateful, (*place.outer, value))):
            paths.append(f"{place.path}.{names[0]}")
        return False

    Walk({"dataset": dataset}, notice)
    return next(iter(paths), None)


def _cursors_of(value: Any) -> Iterator[str]:
    own = getattr(getattr(type(value), "__getitem__", None), "__code__", None)
    if own is None or not ignores_argument(own):
        return
    found = list(map(cursors_in, methods_reached(type(value), "__getitem__")))
    for name in frozenset().union(*(each.returned for each in found)):
        is_counted = any(name in each.counted for each in found) and type(getattr(value, name, 0)) is int
        if is_counted or any(name in each.taken for each in found):
            yield name
