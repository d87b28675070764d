"""PyAV keeps one scaler for each thread, whose own threads a forked process lacks."""

from __future__ import annotations

import sys

_inherited: list[object] = []  # freeing one would wait for those threads, as using it does


def forget_scaler() -> None:
    """Call in a new worker, so that `frame.to_ndarray(format=...)` makes a scaler of its own."""
    local = getattr(sys.modules.get("av.video.frame"), "_thread_local", None)
    if local is not None and hasattr(local, "reformatter"):
        _inherited.append(vars(local).pop("reformatter"))
