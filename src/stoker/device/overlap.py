"""Device work that is not safe while the trainer runs on another thread."""

from __future__ import annotations

from typing import Any

import torch

from stoker._compat.torch import COMPILES_BESIDE_THREADS, is_compiled
from stoker.state.walk import Walk


def must_not_overlap(device: Any, function: Any) -> bool:
    """Whether the trainer has to wait while a batch is moved to the device and the function is called.

    MPS operations on two threads at once can abort the process. And in older versions of torch, compiled
    code raises if it is called while another thread compiles, which either side may do at any batch.
    """
    if device is not None and torch.device(device).type == "mps":
        return True
    if function is None or COMPILES_BESIDE_THREADS:
        return False
    return any(map(is_compiled, Walk({"function": function}, lambda *_: False).code))
