"""Noticing a framework that is about to misuse a loader, and offers no hook: it shows only on the stack."""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any


def is_deterministic_engine_calling() -> bool:
    """Whether ignite's `DeterministicEngine` is opening its data, to start or resume a run."""
    engine = getattr(sys.modules.get("ignite.engine.deterministic"), "DeterministicEngine", None)
    opens = getattr(getattr(engine, "_from_iteration", None), "__code__", None)
    return opens is not None and any(
        frame.f_code is opens for frame, _ in traceback.walk_stack(sys._getframe())
    )


def torch_fetcher() -> object | None:
    """The object by which torch's own loader is reading a dataset, if it is. Each pass has a new one."""
    return _calling_object("torch.utils.data._utils.fetch", "fetch")


def torch_iterator_starting() -> object | None:
    """The iterator of torch's own loader that is starting its workers, if one is."""
    return _calling_object("torch.utils.data.dataloader", "__init__")


def _calling_object(module: str, method: str) -> object | None:
    scope = getattr(sys.modules.get(module), "__dict__", None)
    frame: FrameType | None = sys._getframe(2)
    while frame and scope:
        if frame.f_globals is scope and frame.f_code.co_name == method:
            found: object = frame.f_locals.get("self")
            return found
        frame = frame.f_back
    return None


def is_accelerate_copying() -> bool:
    """Whether the attribute that calls this is read by Accelerate, to build a loader of torch's from it."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__getattr__" and frame.f_back:  # a wrapper's
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "accelerate.data_loader"


def is_accelerate_sharding() -> bool:
    """Whether Accelerate is reading an iterable dataset in order to share it out among the ranks."""
    reader = type(_calling_object("accelerate.data_loader", "__iter__"))
    return any(each.__name__ in ("DataLoaderDispatcher", "IterableDatasetShard") for each in reader.__mro__)


def accelerate_dealer(batch_sampler: object) -> tuple[int, int] | None:
    """For a helper of its `__iter__` and `__len__`: the rank and world size, if Accelerate deals it out."""
    frame = sys._getframe(2)
    # By name first: reading a user's `f_locals` would keep what they refer to alive.
    while frame.f_code.co_name in ("__iter__", "__len__") and frame.f_locals.get("self") is batch_sampler:
        assert frame.f_back is not None
        frame = frame.f_back
    if frame.f_globals.get("__name__") != "accelerate.data_loader":
        return None
    caller: Any = frame.f_locals.get("self")
    is_dealer = isinstance(caller, frame.f_globals["BatchSamplerShard"])
    return (caller.process_index, caller.num_processes) if is_dealer else None


def is_lightning_loading() -> bool:
    """Whether the method that calls this was called by Lightning's own restoring of the training loaders."""
    return str(sys._getframe(2).f_globals.get("__name__")).endswith(".utilities.combined_loader")
