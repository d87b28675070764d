"""Taking memory addresses out of a result, since they mean nothing to the process that gets it as a hit.

A MONAI `MetaTensor` notes the `id()` of each transform that it went through, and `Invertd` refuses any other.
The id "none" suits every transform. MONAI's `PersistentDataset` stores that too.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any


def forget_addresses(result: Any) -> None:
    """In place, so that a miss is equal to its hits."""
    if (meta_tensor := getattr(sys.modules.get("monai.data"), "MetaTensor", None)) is None:
        return
    for tensor in _inside(result, set()):
        if isinstance(tensor, meta_tensor):
            for note in _inside([tensor.applied_operations, tensor.pending_operations], set()):
                if isinstance(note, dict) and "class" in note and type(note.get("id")) is int:
                    note["id"] = "none"


def _inside(value: Any, seen: set[int]) -> Iterator[Any]:
    yield value
    if isinstance(value, (dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in (int, float, str):
                yield from _inside(item, seen)
