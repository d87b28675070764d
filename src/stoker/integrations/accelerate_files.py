"""Stoker's files in a checkpoint folder of Accelerate or transformers. Each rank writes its own."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType

from stoker.integrations import checkpoints, gradients

Folder = str | os.PathLike[str]

_SHARDING = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)


def save_state(state: dict[str, Any], folder: Folder, number: int, rank: int) -> None:
    """Accelerate's own file has one name for all ranks, so the last writer would win."""
    torch.save(state, _state_file(folder, number, rank))


def read_state(folder: Folder, number: int, rank: int) -> dict[str, Any] | None:
    """A rank that saved nothing gets the first one's state, and its loader says whether that fits."""
    for path in (_state_file(folder, number, rank), _state_file(folder, number, 0)):
        if path.exists():
            state: dict[str, Any] = torch.load(path, weights_only=True)
            return state
    return None


def pending_gradients(
    accelerator: Accelerator, models: Iterable[torch.nn.Module]
) -> gradients.Gradients | None:
    """A copy, or None if none wait for an optimizer step. That of a sharded model is empty."""
    parameters = [] if accelerator.distributed_type in _SHARDING else _parameters(models)
    is_accumulating = not accelerator.sync_gradients or gradients.are_pending(parameters)
    return gradients.capture(parameters) if is_accumulating else None


def save_gradients(
    accelerator: Accelerator, pending: gradients.Gradients | None, folder: Folder
) -> dict[str, Any]:
    """Returns the entries that `load_gradients` needs of a state."""
    path = _gradients_file(folder, accelerator.process_index)
    path.unlink(missing_ok=True)
    if pending is not None and accelerator.distributed_type in _SHARDING:
        checkpoints.warn_at_saving(gradients.MISSING)
    elif pending is not None:
        torch.save(pending, path)
    return {"is_accumulating": pending is not None, "world": accelerator.num_processes}


def load_gradients(
    accelerator: Accelerator,
    models: Iterable[torch.nn.Module],
    folder: Folder,
    state: dict[str, Any],
    way_out: str,
    *,
    strict: bool,
) -> gradients.Loaded | None:
    if not state.get("is_accumulating"):
        return None
    world = state.get("world", 1)
    ranks = [accelerator.process_index] if world == accelerator.num_processes else range(world)
    paths = [_gradients_file(folder, rank) for rank in ranks]
    if accelerator.distributed_type in _SHARDING or not all(map(Path.exists, paths)):
        checkpoints.refuse(gradients.MISSING, way_out, strict=strict)
        return None
    saved = gradients.mean(torch.load(path, weights_only=True) for path in paths)
    return gradients.Loaded(_parameters(models), saved)


def _parameters(models: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    return [parameter for model in models for parameter in model.parameters()]


def _state_file(folder: Folder, number: int, rank: int) -> Path:
    return Path(folder, f"stoker_loader{number}_rank{rank}.bin")


def _gradients_file(folder: Folder, rank: int) -> Path:
    return Path(folder, f"stoker_gradients_rank{rank}.bin")
