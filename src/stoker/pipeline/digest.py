"""A cheap running digest of a stream, which tells whether a replay gives the same items."""

from __future__ import annotations

import dataclasses
import sys
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np

_CHILDREN = 4
_ELEMENTS = 16
_CHARACTERS = 256


def extend(digest: int, value: Any, depth: int = 3) -> int:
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
            return extend(digest, np.from_dlpack(value.detach().resolve_conj().resolve_neg()))
        except (BufferError, TypeError, RuntimeError):  # numpy has no such dtype or layout
            return crc32(str(value.dtype).encode(), digest)
    if dataclasses.is_dataclass(kind):
        return _extend_all(digest, (getattr(value, f.name, None) for f in dataclasses.fields(kind)), depth)
    if hasattr(kind, "__fspath__"):
        return extend(digest, value.__fspath__())
    return crc32(kind.__name__.encode(), digest)


def _extend_all(digest: int, values: Any, depth: int) -> int:
    for value in islice(values, _CHILDREN if depth else 0):
        digest = extend(digest, value, depth - 1)
    return digest & 0xFFFFFFFF
