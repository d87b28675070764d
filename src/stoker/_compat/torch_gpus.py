"""What torch has started on accelerators. This does not import torch, nor start anything."""

from __future__ import annotations

import sys
from typing import Any

_KINDS = ("cuda", "xpu", "hpu", "mtia")  # those of which a process may see several


def initialized_module(torch: Any) -> Any:
    """Such as `torch.cuda`, if this process has initialised it. Otherwise None."""
    # torch may be None, or half imported by another thread.
    name_of_plugin = getattr(getattr(torch, "_C", None), "_get_privateuse1_backend_name", str)
    modules = (getattr(torch, kind, None) for kind in (*_KINDS, name_of_plugin()))
    return next((module for module in modules if getattr(module, "is_initialized", bool)()), None)


def has_context(module: Any, index: int) -> bool:
    """Whether this process has used that device. Only CUDA can tell, so for others it is True."""
    torch: Any = sys.modules["torch"]
    return module is not torch.cuda or bool(torch._C._cuda_hasPrimaryContext(index))
