"""Noticing ignite's `DeterministicEngine`, which leaves no mark on a loader of an iterable dataset."""

from __future__ import annotations

import sys
import traceback

_MODULE = "ignite.engine.deterministic"


def is_deterministic_engine_calling() -> bool:
    """Whether that engine is opening its data, to start or resume a run, further up this thread's stack."""
    engine = getattr(sys.modules.get(_MODULE), "DeterministicEngine", None)
    opens = getattr(getattr(engine, "_from_iteration", None), "__code__", None)
    return opens is not None and any(
        frame.f_code is opens for frame, _ in traceback.walk_stack(sys._getframe())
    )
