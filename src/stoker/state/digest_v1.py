"""The two digests of format version 1. An epoch that was saved with one is checked and finished with it."""

from __future__ import annotations

import ctypes
import dataclasses
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np

_MOST_BYTES = 2 << 10  # of one array; of a larger one, half as many, spread over the whole
_Memory = ctypes.c_char * (1 << 46)  # one type for all sizes: making one for each is slow
_MOST_ITEMS = 256
_DEEPEST = 8
_CHILDREN = 4
_ELEMENTS = 16
_CHARACTERS = 256


def extend(digest: tuple[int, ...], value: Any) -> tuple[int, ...]:
    """A pipeline's digest is one sum, and a loader's is two: of all but floats, and of floats."""
    if len(digest) == 1:
        return (_extend_item(digest[0], value),)
    sums = list(digest)
    _add(sums, value, _DEEPEST)
    return tuple(sums)


def _add(sums: list[int], value: Any, depth: int) -> None:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.is_quantized):
            _add_tensor(sums, value)
    elif isinstance(value, (np.ndarray, np.generic)):
        if value.nbytes and not value.dtype.hasobject:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)[:: _step(value.nbytes)].tobytes()
            _add_bytes(sums, data, is_float=value.dtype.kind in "fc")
    elif isinstance(value, (str, bytes)):
        part = value[:: _step(len(value))]
        _add_bytes(sums, part.encode(errors="replace") if isinstance(part, str) else part)
    elif isinstance(value, (int, float)):
        _add_bytes(sums, repr(value).encode(), is_float=isinstance(value, float))
    elif depth and (items := _items(value)):
        for item in items[:: 1 + len(items) // (_MOST_ITEMS + 1)]:
            _add(sums, item, depth - 1)


def _items(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]  # a dict built from a set has no fixed order
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    attributes = getattr(value, "__dict__", {}) if not callable(value) else {}
    return [item for name, item in sorted(attributes.items()) if not name.startswith("_")]


def _add_tensor(sums: list[int], tensor: Any) -> None:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor:
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
    tensor = tensor.contiguous()
    if (nbytes := tensor.nbytes) and (address := tensor.data_ptr()):
        data: Any = _Memory.from_address(address)[: nbytes : _step(nbytes)]
        _add_bytes(sums, data, is_float=tensor.is_floating_point() or tensor.is_complex())


def _step(nbytes: int) -> int:
    """Odd, so that it does not keep hitting the same column, or the same byte of a number."""
    return 1 if nbytes <= _MOST_BYTES else (2 * nbytes // _MOST_BYTES) | 1


def _add_bytes(sums: list[int], data: Any, *, is_float: bool = False) -> None:
    sums[is_float] = crc32(data, sums[is_float])


def _extend_item(digest: int, value: Any, depth: int = 3) -> int:
    """Looks at a few parts of a value, and only at the type of one that it does not know."""
    try:
        return _extend(digest, value, depth)
    except Exception:  # looking at an item must not keep it from the consumer
        return crc32(type(value).__name__.encode(), digest)


def _extend(digest: int, value: Any, depth: int) -> int:
    kind = type(value)
    if kind is int:
        return crc32(b"%x," % value, digest)
    if kind is str:
        return crc32(value[:_CHARACTERS].encode(errors="replace"), digest + len(value))
    if kind is bytes:
        return crc32(value[:_CHARACTERS], digest + len(value))
    if isinstance(value, np.integer):  # timedelta64 too
        return crc32(abs(float(value.astype(float))).hex().encode(), digest)
    if kind in (float, bool) or isinstance(value, np.number):
        return crc32(float(abs(value)).hex().encode(), digest)
    if isinstance(value, (list, tuple, dict)):
        return _extend_all(digest + len(value), value.values() if isinstance(value, dict) else value, depth)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufSU":
        sample = np.asarray(value).flat[:: max(1, value.size // _ELEMENTS)]
        return crc32(repr(sample.tolist()).encode(errors="replace"), digest + value.size)
    torch = sys.modules.get("torch")
    if torch and kind is torch.Tensor and value.is_cpu:
        try:
            # Unlike `.numpy()`, this leaves the tensor resizable.
            return _extend_item(digest, np.from_dlpack(value.detach().resolve_conj().resolve_neg()))
        except (BufferError, TypeError, RuntimeError):  # numpy has no such dtype or layout
            return crc32(str(value.dtype).encode(), digest)
    if dataclasses.is_dataclass(kind):
        return _extend_all(digest, (getattr(value, f.name, None) for f in dataclasses.fields(kind)), depth)
    if hasattr(kind, "__fspath__"):
        return _extend_item(digest, value.__fspath__())
    return crc32(kind.__name__.encode(), digest)


def _extend_all(digest: int, values: Any, depth: int) -> int:
    for value in islice(values, _CHILDREN if depth else 0):
        digest = _extend_item(digest, value, depth - 1)
    return digest & 0xFFFFFFFF
