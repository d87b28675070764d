"""Warnings that point at the user's line, however deep in Stoker they arise."""

from __future__ import annotations

import inspect
import warnings


def warn_user(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("stoker."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
