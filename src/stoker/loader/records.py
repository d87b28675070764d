"""Noticing that a map-style dataset lists its samples in another order than when a state was saved.

An index then stands for another sample, so the rest of the epoch would repeat some and lose others. A `set`,
an unsorted `glob` and an unseeded `random_split` all do that. Data that has only moved to another folder does
not count, and neither does another rank's share.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any

from torch.utils.data import Subset

from stoker._compat import monai
from stoker.cache.shared_list import SharedList
from stoker.checks import length_of
from stoker.state.code_variables import attributes_of

Landmarks = dict[str, list[int]]  # by the path of a list, checksums of the names at a few places in it

_PLACES, _DEEPEST, _MOST_PARTS = 8, 4, 8
_LISTS = (list, tuple, SharedList)


def landmarks(dataset: Any) -> Landmarks:
    return {path: _at_places(records) for path, records in _lists(dataset, "dataset", _DEEPEST).items()}


def reordered(dataset: Any, saved: Landmarks) -> str | None:
    """The path of a list in which a saved name now stands elsewhere."""
    for path, records in _lists(dataset, "dataset", _DEEPEST).items():
        missed = {
            was for was, now in zip(saved.get(path, ()), _at_places(records), strict=False) if was != now
        }
        counts = Counter(filter(missed.__contains__, map(_checksum, records))) if missed else Counter()
        if sum(count == 1 for count in counts.values()) > 1:  # one that is there often is a label
            return path
    return None


def _lists(dataset: Any, path: str, depth: int) -> dict[str, Sequence[Any]]:
    """A subset's indices, or else the first list of names, of the dataset and of those that it wraps."""
    dataset = _unwrapped(dataset)
    if type(dataset) in _LISTS:
        return {path: dataset} if dataset and _name(dataset[0]) is not None else {}
    attributes = attributes_of(dataset)
    found: dict[str, Sequence[Any]] = {}
    for name, value in list(attributes.items()):
        if type(value) in _LISTS and len(value) > 1 and not found:
            is_listing = name == "indices" if isinstance(dataset, Subset) else _name(value[0]) is not None
            if is_listing and (isinstance(dataset, Subset) or length_of(dataset) == len(value)):
                found[f"{path}.{name}"] = value
    if order := monai.smart_cache_order(dataset):
        found[f"the cache of {path}"] = order
    inner = {"dataset": attributes["dataset"]} if "dataset" in attributes else {}
    if type(parts := attributes.get("datasets")) is list:
        inner |= {f"datasets[{number}]": part for number, part in enumerate(parts[:_MOST_PARTS])}
    for name, part in inner.items() if depth else ():
        found |= _lists(part, f"{path}.{name}", depth - 1)
    return found


def _unwrapped(dataset: Any) -> Any:
    """`cache.dataset(...)` adds nothing to a path, so a state still fits once a cache is added or removed."""
    for _ in range(_DEEPEST):
        dataset = attributes_of(dataset).get("__wrapped__", dataset)
    return dataset


def _at_places(records: Sequence[Any]) -> list[int]:
    return [_checksum(records[len(records) * place // _PLACES]) for place in range(_PLACES)]


def _checksum(record: Any) -> int:
    return record if type(record) is int else zlib.crc32((_name(record) or "").encode(errors="replace"))


def _name(record: Any) -> str | None:
    """Its first string or path, less the folders above its own. This is part of the stored format."""
    fields = record if isinstance(record, (tuple, list)) else [record]
    for field in islice(record.values() if type(record) is dict else fields, _MOST_PARTS):
        if isinstance(field, (str, PurePath)):
            return "/".join(str(field).rsplit("/", 2)[-2:])
    return None
