"""Checks of users' arguments, and warnings that point at the user's line."""

from __future__ import annotations

import inspect
import operator
import sys
import warnings
from typing import Any


class _NotAnInteger(TypeError, ValueError):
    """Both, since Python raises TypeError for such an argument and torch's DataLoader raises ValueError."""


def checked_int(name: str, value: Any, least: int | None = None) -> int:
    """`value` as a plain int, which a checkpoint can hold."""
    if type(value) is int and (least is None or value >= least):
        return value
    wanted = "an integer" if least is None else f"an integer of at least {least}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise _NotAnInteger(f"{name} must be {wanted}, got {value!r:.80}")
    number: int = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be {wanted}, got {number}")
    return number


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {value!r:.80}")


def length_of(value: Any) -> int | None:
    """That of a dataset or loader, or None if it has none."""
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def is_read_in_chunks(dataset: Any) -> bool:
    """It is a `stoker.Stream`. Asking imports nothing."""
    return getattr(type(dataset), "is_read_in_chunks", False) is True


def warn_user(message: str) -> None:
    """Warn at the nearest line outside Stoker."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("stoker."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def raise_or_warn(problem: Exception, strict: bool) -> None:
    """What `load_state_dict`'s `strict` means for a state that does not fit."""
    if strict:
        raise problem
    warn_user(f"{problem} The resume will not be exact (strict=False).")


def group_rank() -> tuple[int, int] | None:
    """The rank and the world size in the default process group, if there is one. It imports no torch."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None
