"""A cheap running checksum of a stream's items, which tells whether a replay gave the same ones.

It is part of the stored format. It must not import torch, and must never change or fail an item.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np

from stoker.interrupts import is_interrupt

Digest = int | tuple[int, ...]  # a tuple comes from a state of version 1

_MOST_BYTES = 512  # of one array or string; of a longer one, half as many, spread over the whole
_MOST_ITEMS = 256  # of one container
_DEEPEST = 8
_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(0)  # indexed by address


def extend(digest: Digest, value: Any) -> Digest:
    if isinstance(digest, tuple):
        from stoker.state import digest_v1

        return digest_v1.extend(digest, value)
    try:
        return _add_all(digest, (value,), _DEEPEST, sys.modules.get("torch"))
    except Exception as error:
        if is_interrupt(error):
            raise
        return crc32(type(value).__name__.encode(), digest)


def empty_like(digest: Digest) -> Digest:
    """The digest of no items, of the same version."""
    return (0,) * len(digest) if isinstance(digest, tuple) else 0


def _add_all(digest: int, values: Any, depth: int, torch: Any) -> int:
    for value in values:
        kind = type(value)
        if kind is int:
            digest = crc32(b"%x," % value, digest)
        elif torch and isinstance(value, torch.Tensor):
            tensor = value if kind is torch.Tensor else torch.Tensor.as_subclass(value, torch.Tensor)
            if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
                tensor = tensor if tensor.is_contiguous() else tensor.contiguous()  # asking is quicker
                if (size := tensor.nbytes) and (address := tensor.data_ptr()):
                    digest = crc32(_MEMORY[address : address + size : _step(size)], digest)
        elif kind is dict and depth and len(value) <= _MOST_ITEMS:
            digest = _add_all(digest + 1, map(value.get, sorted(value, key=str)), depth - 1, torch)
        elif (data := _leaf_bytes(value)) is not None:
            digest = crc32(data, digest + 1)
        elif depth:
            parts = _parts(value)
            digest = _add_all(digest + 1, parts[:: 1 + len(parts) // (_MOST_ITEMS + 1)], depth - 1, torch)
    return digest & 0xFFFFFFFF


def _leaf_bytes(value: Any) -> bytes | None:
    """None for a value that has parts."""
    if isinstance(value, (list, tuple, dict)):
        return None
    if isinstance(value, (str, bytes, bytearray)):
        part: Any = value if len(value) <= _MOST_BYTES else value[:: _step(len(value))] + value[-16:]  # type: ignore[operator]
        return b"%d:" % len(value) + (part.encode(errors="replace") if isinstance(part, str) else bytes(part))
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.hasobject:
            return None
        elements = np.asarray(value).flat[:: _step(value.size, _MOST_BYTES // 4)]
        return bytes(elements.tobytes())
    if value is None or isinstance(value, (int, float, complex)):
        return ascii(value).encode()
    if hasattr(type(value), "__fspath__"):
        return _leaf_bytes(value.__fspath__())
    # An image in memory. One that still has its file open would be decoded by this, and has a file name.
    if hasattr(type(value), "__array_interface__") and getattr(value, "fp", None) is None:
        return _leaf_bytes(np.asarray(value))
    return None


def _parts(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return list(map(value.__getitem__, sorted(value, key=str)))  # a dict made from a set has no order
    if isinstance(value, (set, frozenset)):
        return sorted(extend(0, item) for item in value)  # type: ignore[type-var,unused-ignore]
    if isinstance(value, np.ndarray):
        return value.reshape(-1)
    kind: Any = type(value)
    if callable(value):
        return [getattr(value, "__qualname__", kind.__name__)]
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    names = sorted({*getattr(value, "__dict__", ()), *slots} - {"__dict__", "__weakref__"})
    if names := [name for name in names if not name.startswith("_")] or names:
        return [getattr(value, name, None) for name in names]
    text = ascii(value)  # a date, a decimal, a range
    return [kind.__name__ if " at 0x" in text else text]


@functools.lru_cache(maxsize=64)
def _step(size: int, most: int = _MOST_BYTES) -> int:
    """Odd, so that it does not keep hitting the same column, or the same byte of a number."""
    return 1 if size <= most else (2 * size // most) | 1
