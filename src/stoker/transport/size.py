"""The size of a value that is handed over without being encoded."""

from __future__ import annotations

import gc
import io
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

_NUMBERS = {int, float, bool, type(None)}
_CODE = (type, ModuleType, FunctionType, MethodType, BuiltinFunctionType)  # no part of any one value
_ARRAY_OVERHEAD = 256  # the objects around an array's data
_SAMPLED_ITEMS, _SAMPLED_FIELDS = 16, 64


def estimate_bytes(value: Any, visits: int = 4096) -> int:
    """About the memory that a value holds. A long container is judged by some of its items."""
    if type(value) in _NUMBERS:
        return 32
    try:
        own, parts, most = _open(value)
    except Exception:  # a user's attribute may raise anything
        return 0
    if not parts or not visits:
        return own
    some = parts[:: max(1, len(parts) // min(most, visits))]
    visits //= max(2, len(some))
    return own + sum([estimate_bytes(part, visits) for part in some]) * len(parts) // len(some)


def _open(value: Any) -> tuple[int, Any, int]:
    """A value's own bytes, the values in it, and how many of those are worth a look."""
    kind = type(value)
    if kind is tuple or kind is list:
        return sys.getsizeof(value), value, _SAMPLED_ITEMS
    if kind is dict:
        return sys.getsizeof(value), list(value.values()), _SAMPLED_FIELDS
    if isinstance(value, _CODE):
        return 0, (), 0
    if getattr(kind, "nbytes", None) is not None:
        return _open_array(value)
    if kind is io.BytesIO:
        return len(value.getvalue()), (), 0
    if hasattr(kind, "getbands"):  # a PIL image
        return value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4), (), 0
    # The garbage collector knows what any other object holds: attributes, slots or items.
    return sys.getsizeof(value), gc.get_referents(value), _SAMPLED_FIELDS


def _open_array(array: Any) -> tuple[int, Any, int]:
    try:
        nbytes = int(array.nbytes)
    except RuntimeError:
        from stoker.transport.tensors import sparse_parts

        return _ARRAY_OVERHEAD, sparse_parts(array), _SAMPLED_ITEMS
    has_objects = getattr(getattr(array, "dtype", None), "kind", "") == "O" and hasattr(array, "flat")
    return _ARRAY_OVERHEAD + nbytes, array.flat if has_objects else (), _SAMPLED_ITEMS
