"""A cheap running checksum of a stream's batches, to tell whether a replay gave the same ones.

It is part of the stored format. Floats are summed apart from the rest, since noise lives in them.
"""

from __future__ import annotations

import ctypes
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stoker.order.lanes import Digest

_MOST_BYTES = 2 << 10  # of one array; of a larger one, half as many, spread over the whole
_Memory = ctypes.c_char * (1 << 46)  # one type for all sizes: making one for each is slow
_MOST_ITEMS = 256
_DEEPEST = 8


def extend(digest: Digest, value: Any) -> Digest:
    sums = list(digest)
    _add(sums, value, _DEEPEST)
    return sums[0], sums[1]


def _add(sums: list[int], value: Any, depth: int) -> None:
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


def _add_tensor(sums: list[int], tensor: torch.Tensor) -> None:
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
    sums[is_float] = zlib.crc32(data, sums[is_float])
