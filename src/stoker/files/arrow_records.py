"""Arrow batches as Python records, in which a list of numbers is a numpy array. None refers to the batch."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def records_of(batch: Any) -> list[dict[str, Any]]:
    return _dicts(batch.schema.names, batch.columns, batch.num_rows)


def _dicts(names: list[str], columns: list[Any], count: int) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in zip(names, columns, strict=True):
        for record, value in zip(records, _values(column), strict=True):
            record[name] = value
    return records


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _has_arrays(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _has_arrays(kind.storage_type)
    if _is_list(kind):
        return _is_number(kind.value_type) or _has_arrays(kind.value_type)
    return pa.types.is_struct(kind) and any(_has_arrays(field.type) for field in kind)


def _values(array: Any) -> list[Any]:
    kind = array.type
    if not _has_arrays(kind):
        return list(array.to_pylist())
    if isinstance(kind, pa.BaseExtensionType):
        return _values(array.storage)
    if _is_list(kind):
        values = _lists(array)
    else:
        fields = [array.field(number) for number in range(kind.num_fields)]
        values = _dicts([field.name for field in kind], fields, len(array))
    if array.null_count:
        for row in np.flatnonzero(_nulls(array)).tolist():
            values[row] = None
    return values


def _lists(array: Any) -> list[Any]:
    if not len(array):
        return []
    if pa.types.is_fixed_size_list(array.type):
        offsets = (np.arange(len(array) + 1) + array.offset) * array.type.list_size
    else:
        offsets = _numbers(array.offsets)
    items = array.values.slice(int(offsets[0]), int(offsets[-1] - offsets[0]))
    offsets -= offsets[0]
    bounds = offsets.tolist()
    flat = _numbers(items) if _is_number(items.type) else _values(items)
    lists: list[Any] = [flat[start:stop] for start, stop in pairwise(bounds)]
    if _is_number(items.type) and items.null_count:
        nulls_before = np.append(0, np.cumsum(_nulls(items)))[offsets]
        for row in np.flatnonzero(np.diff(nulls_before)).tolist():
            lists[row] = items[bounds[row] : bounds[row + 1]].to_pylist()
    return lists


def _numbers(array: Any) -> NDArray[Any]:
    """A writable copy. `to_numpy` would make floats of integers that have a null among them."""
    kind = array.type
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    dtype = np.dtype(f"{letter}{kind.bit_width // 8}")
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize).copy()


def _nulls(array: Any) -> NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return np.logical_not(bits[array.offset : array.offset + len(array)])
