"""Pieces of a checkpoint that several frameworks leave out: other ranks, and the global generators."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stoker.order import generators

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    """Every rank has to call this."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def merged(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from which each rank reads its own part. The shared part is the first rank's."""
    whole: dict[str, Any] = {}
    for state in states:
        whole = {**state, **whole}
    return whole


def capture_generators(device: torch.device) -> dict[str, Any]:
    states = generators.capture()
    module = getattr(torch, device.type, None)
    if module is not None and hasattr(module, "get_rng_state"):
        states[f"device {device.type}"] = module.get_rng_state(device)
    return states


def restore_generators(by_rank: list[dict[str, Any]], rank: int, world: int, device: torch.device) -> None:
    """On another world size no saved stream is this rank's, and they are left as they are."""
    if len(by_rank) == world:
        set_generators(by_rank[rank], device)


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    generators.restore(states)
    if (state := states.get(f"device {device.type}")) is not None:
        getattr(torch, device.type).set_rng_state(state.cpu(), device)


def warn_of_no_state(writer: str) -> None:
    warnings.warn(
        f"The checkpoint was not written with {writer}, so it holds no Stoker state for this loader: "
        "the data's position was not restored.",
        stacklevel=3,
    )


def warn_at_saving(problem: str) -> None:
    """While there is still time to change the set-up. The resume warns again."""
    warnings.warn(f"A resume from this checkpoint will not be exact: {problem}", stacklevel=3)


def warn_inexact(problem: str) -> None:
    warnings.warn(f"The resume is not exact: {problem}", stacklevel=3)
