"""A batch or a sample as checksums of its fields, which can be compared between processes."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

Fields = dict[str, tuple[str, str]]  # by path: a checksum, and a few words for the user

_DEEPEST = 12
_SCALARS = (str, bytes, int, float, complex, type(None))


def fields_of(value: Any, path: str = "batch", depth: int = _DEEPEST) -> Fields:
    parts = _parts(value) if depth else None
    if not parts:
        return {path: leaf(value)}
    fields: Fields = {}
    for name, part in parts:
        fields |= fields_of(part, path + name, depth - 1)
    return fields


def leaf(value: Any) -> tuple[str, str]:
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return _array(f"{array.dtype}{list(array.shape)}", content, array.flat[:3].tolist())
    if isinstance(value, (set, frozenset)):
        value = sorted(map(repr, value))
    if isinstance(value, (*_SCALARS, list, tuple, dict)):
        return _checksum(repr(value).encode(errors="backslashreplace")), f"{value!r:.60}"
    try:
        content = value.tobytes() if hasattr(value, "tobytes") else pickle.dumps(value)
    except Exception:  # nothing can be known of it but its type
        content = type(value).__name__.encode()
    return _checksum(content), f"a {type(value).__name__}"


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    if isinstance(value, (list, tuple)):
        is_flat = len(value) > 16 and all(isinstance(item, _SCALARS) for item in value)
        return None if is_flat else [(f"[{number}]", item) for number, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, (torch.Tensor, np.ndarray)) or callable(value) or hasattr(value, "tobytes"):
        return None
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]


def _tensor(tensor: torch.Tensor) -> tuple[str, str]:
    if tensor.is_nested:
        return leaf([_tensor(part)[0] for part in tensor.unbind()])[0], "a nested tensor"
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.cpu().resolve_conj().resolve_neg().as_subclass(torch.Tensor).reshape(-1)
    flat = flat.clone(memory_format=torch.contiguous_format) if flat.stride() != (1,) else flat
    kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return _array(kind, flat.view(torch.uint8).numpy().data, flat[:3].tolist())


def _array(kind: str, content: Any, first: list[Any]) -> tuple[str, str]:
    shown = ", ".join(f"{item:.6g}" if isinstance(item, float) else f"{item!r:.20}" for item in first)
    return kind + _checksum(content), f"{kind} starting {shown}"


def _checksum(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
