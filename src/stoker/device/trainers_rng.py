"""The generators that a device transform shares with the trainer: the three global ones, and the device's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stoker import global_rng


class TrainersGenerators:
    """Watches and seeds them. Only `marks` may be used while the trainer runs on another thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        self._watch: global_rng.Watch | None = None
        self._before: tuple[global_rng.RngStates, bytes] = ({}, b"")

    def marks(self) -> list[bytes]:
        """Bytes that change when anyone draws."""
        return [*global_rng.marks(), self._on_device()]

    def watch(self) -> None:
        """Remember the present states, for `have_moved` and `undo`."""
        self._watch = self._watch or global_rng.Watch()
        self._watch.changes()
        self._before = (self._watch.states, self._on_device())

    def have_moved(self) -> bool:
        assert self._watch is not None
        self._watch.changes()
        return (self._watch.states, self._on_device()) != self._before

    def undo(self) -> bool:
        """Take back what was drawn since `watch`. True if anything was."""
        if has_moved := self.have_moved():
            self._restore(*self._before)
        return has_moved

    @contextmanager
    def seeded(self, key: bytes) -> Iterator[None]:
        """Seed them from 32 bytes for the block, and put them back afterwards."""
        before = (global_rng.capture(), self._on_device())
        try:
            global_rng.seed_all(key)
            if self._module:
                generator = torch.Generator(self._device).manual_seed(int.from_bytes(key[:8], "little"))
                self._module.set_rng_state(generator.get_state(), self._device)
            yield
        finally:
            self._restore(*before)

    def _on_device(self) -> bytes:
        return bytes(self._module.get_rng_state(self._device).numpy()) if self._module else b""

    def _restore(self, states: global_rng.RngStates, on_device: bytes) -> None:
        global_rng.restore(states)
        if self._module:
            self._module.set_rng_state(
                torch.frombuffer(bytearray(on_device), dtype=torch.uint8), self._device
            )
