"""The settings that torch keeps for each thread, carried from the caller to threads and workers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

_AUTOCAST_DEVICES = ("cpu", "mps", "cuda", "xpu")


@dataclass(frozen=True)
class TorchModes:
    """One thread's grad mode, inference mode, autocast and default device. A new thread's by default."""

    is_grad_enabled: bool = True
    is_inference: bool = False
    autocast: tuple[tuple[str, Any, bool], ...] = ()  # a device type, its dtype, and whether casts are cached
    default_device: Any = None  # unless it is the CPU

    @classmethod
    def current(cls) -> TorchModes:
        """The calling thread's. torch is not imported for this."""
        if (torch := sys.modules.get("torch")) is None:
            return cls()
        autocast = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_cache_enabled())
            for kind in _AUTOCAST_DEVICES
            if torch.is_autocast_enabled(kind)
        )
        device = torch.empty(0).device  # in torch 2.6, get_default_device() misses `with torch.device(...)`
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            autocast,
            None if device.type == "cpu" else device,
        )

    def without_devices(self) -> TorchModes:
        """For another process, which may not have the caller's accelerator."""
        autocast = tuple(entry for entry in self.autocast if entry[0] == "cpu")
        return replace(self, autocast=autocast, default_device=None)

    @property
    def is_default(self) -> bool:
        return self == TorchModes()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """On one of Stoker's threads, or in a worker."""
        with ExitStack() as stack:
            if not self.is_default:
                import torch

                if self.default_device is not None:
                    stack.enter_context(self.default_device)
                if self.is_inference:
                    stack.enter_context(torch.inference_mode())
                stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
                for kind, dtype, is_cached in self.autocast:
                    stack.enter_context(torch.autocast(kind, dtype, cache_enabled=is_cached))
            yield
