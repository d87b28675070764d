"""The global RNG state, together with that of one device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stoker import global_rng
from stoker.global_rng import RngStates


def capture(device: torch.device) -> RngStates:
    states = global_rng.capture()
    if module := _module(device):
        states[f"device {device.type}"] = module.get_rng_state(device)
    return states


def restore(states: RngStates, device: torch.device) -> None:
    global_rng.restore(states)
    if (state := states.get(f"device {device.type}")) is not None:
        _module(device).set_rng_state(state.cpu(), device)


def seed(key: bytes, device: torch.device) -> None:
    """Seed them all from 32 bytes."""
    global_rng.seed_all(key)
    if module := _module(device):
        seeded = torch.Generator(device).manual_seed(int.from_bytes(key[24:], "little"))
        module.set_rng_state(seeded.get_state(), device)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws."""
    before = capture(device)
    try:
        yield
    finally:
        restore(before, device)


def _module(device: torch.device) -> Any:
    """torch's module for that kind of device, if it has a generator of its own."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None
