"""`gather_for_metrics` where each rank loads a share of its own.

Accelerate's takes all ranks' batches to be equally large, and knows nothing of padding batches.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from stoker.integrations.accelerate_loader import ShardedLoader


def gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """In the place of the accelerator's method, which it leaves all other loaders to."""
    loader = accelerator.gradient_state.active_dataloader
    if not (isinstance(loader, ShardedLoader) and loader.is_ragged and accelerator.num_processes > 1):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    is_padding = loader.padding_flag.held
    if use_gather_object or not _has_only_tensors(input_data):
        return gather_object([] if is_padding else list(input_data))
    return recursively_apply(partial(_gather_rows, accelerator, is_padding), input_data)


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _gather_rows(accelerator: Accelerator, is_padding: bool, tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor if tensor.ndim else tensor[None]
    rows = rows[:0] if is_padding else rows
    counts = accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    if not (most := max(counts)):
        return rows
    filled = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])
    parts = accelerator.gather(filled).split(most)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
