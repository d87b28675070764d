"""Noticing a framework that is about to misuse a loader, and offers no hook: it shows only on the stack."""

from __future__ import annotations

import sys
import traceback


def is_deterministic_engine_calling() -> bool:
    """Whether ignite's `DeterministicEngine` is opening its data, to start or resume a run."""
    engine = getattr(sys.modules.get("ignite.engine.deterministic"), "DeterministicEngine", None)
    opens = getattr(getattr(engine, "_from_iteration", None), "__code__", None)
    return opens is not None and any(
        frame.f_code is opens for frame, _ in traceback.walk_stack(sys._getframe())
    )


def is_accelerate_copying() -> bool:
    """Whether the attribute that calls this is read by Accelerate, to build a loader of torch's from it."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__getattr__" and frame.f_back:  # a wrapper's
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "accelerate.data_loader"


def is_lightning_loading() -> bool:
    """Whether the method that calls this was called by Lightning's own restoring of the training loaders."""
    return str(sys._getframe(2).f_globals.get("__name__")).endswith(".utilities.combined_loader")
