"""The size of a value that is handed over without being encoded."""

from __future__ import annotations

import sys
from typing import Any

_SAMPLED = 16
_NUMBERS = {int, float}


def estimate_bytes(value: Any, depth: int = 6) -> int:
    """Exact for arrays in small containers; a long container is judged by some of its items."""
    if type(value) in _NUMBERS:
        return 32
    try:
        return _estimate(value, depth)
    except Exception:  # a sparse tensor has no nbytes, and a user's attribute may raise anything
        return 0


def _estimate(value: Any, depth: int) -> int:
    if getattr(type(value), "nbytes", None) is not None:
        return int(value.nbytes)
    if isinstance(value, dict):
        items: Any = list(value.values())
    elif isinstance(value, (list, tuple)):
        items = value
    elif hasattr(value, "__dict__") and not callable(value):
        items = list(vars(value).values())
    else:
        return sys.getsizeof(value, 0)
    if not items or not depth:
        return 0
    some = items[:: max(1, len(items) // _SAMPLED)]
    return sum(estimate_bytes(item, depth - 1) for item in some) * len(items) // len(some)
