"""Saving and restoring a device transform's state. Call these with the side stream current."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stoker.device.containers import mapped
from stoker.state import serialize as stored

# Stands in for a device tensor, so that a checkpoint names no device and loads on any rank.
_ON_DEVICE = "stoker.on_device"


def save(stateful: Any) -> stored.Serialized:
    return stored.serialize(mapped(stateful.state_dict(), _to_host))


def load(stateful: Any, saved: stored.Serialized, to_device: Callable[[torch.Tensor], Any]) -> None:
    def from_host(value: Any) -> Any:
        is_marked = type(value) is dict and value.keys() == {_ON_DEVICE}
        return to_device(value[_ON_DEVICE]) if is_marked else NotImplemented

    stateful.load_state_dict(mapped(stored.deserialize(saved), from_host))


def _to_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return NotImplemented
    return value if value.device == torch.device("cpu") else {_ON_DEVICE: value.detach().to("cpu")}
