"""The three global generators, together with that of one device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from stoker import global_rng
from stoker.global_rng import RngStates


def capture(device: torch.device) -> RngStates:
    return global_rng.capture() | _device_states(device)


def restore(states: RngStates, device: torch.device) -> None:
    global_rng.restore(states)
    if (state := states.get(f"device {device.type}")) is not None:
        _module(device).set_rng_state(state.cpu(), device)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws."""
    before = capture(device)
    try:
        yield
    finally:
        restore(before, device)


@contextmanager
def seeded(key: bytes, device: torch.device) -> Iterator[None]:
    """Seed them from 32 bytes for the block, and put them back. This is part of the stored format."""
    with preserved(device):
        global_rng.seed_all(key)
        if module := _module(device):
            generator = torch.Generator(device).manual_seed(int.from_bytes(key[24:], "little"))
            module.set_rng_state(generator.get_state(), device)
        yield


class TrainersGenerators:
    """Notices draws from them. Only `marks` may be used while the trainer runs on another thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._watch: global_rng.Watch | None = None
        self._before: RngStates = {}
        self._device_before: RngStates = {}

    def marks(self) -> list[bytes]:
        """Bytes that change when anyone draws."""
        return global_rng.marks() + _as_bytes(_device_states(self._device))

    def watch(self) -> None:
        """Remember the present states, for `have_moved` and `undo`."""
        self._watch = self._watch or global_rng.Watch()
        self._watch.changes()
        self._before, self._device_before = self._watch.states, _device_states(self._device)

    def capture(self) -> RngStates:
        """As the module's `capture`, but quicker for the generators that nobody has used since."""
        self.watch()
        return self._before | self._device_before

    def have_moved(self) -> bool:
        assert self._watch is not None
        self._watch.changes()
        if self._watch.states != self._before:
            return True
        return _as_bytes(_device_states(self._device)) != _as_bytes(self._device_before)

    def undo(self) -> bool:
        """Take back what was drawn since `watch`. True if anything was."""
        if has_moved := self.have_moved():
            restore(self._before | self._device_before, self._device)
        return has_moved


def _device_states(device: torch.device) -> RngStates:
    """Empty for a device without a generator of its own."""
    module = _module(device)
    return {f"device {device.type}": module.get_rng_state(device)} if module else {}


def _as_bytes(device_states: RngStates) -> list[bytes]:
    return [bytes(state.numpy()) for state in device_states.values()]


@cache  # it is asked for each batch
def _module(device: torch.device) -> Any:
    """torch's module for that kind of device, if it has a generator of its own."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None
