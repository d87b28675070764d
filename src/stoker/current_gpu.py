"""The current GPU of Stoker's threads: that of their rank.

torch keeps a current GPU for each thread, and a new thread starts on GPU 0. There a bare "cuda" in a user's
code would make a CUDA context, which takes hundreds of megabytes on another rank's GPU.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from stoker._compat import torch_gpus


def carried(call: Callable[[], object]) -> Callable[[], None]:
    """The call, for another thread, on which it first selects the calling thread's GPU for good."""
    module = torch_gpus.initialized_module(sys.modules.get("torch"))
    return partial(_call_on, module, None if module is None else _index_in_use(module), call)


def _index_in_use(module: Any) -> int | None:
    """A trainer that names "cuda:3" and never calls `set_device` is still on GPU 0, and has nothing there."""
    if current := module.current_device():
        return int(current)
    return next(filter(partial(torch_gpus.has_context, module), range(module.device_count())), None)


def _call_on(module: Any, index: int | None, call: Callable[[], object]) -> None:
    if index is not None and index != module.current_device():
        module.set_device(index)
    call()
