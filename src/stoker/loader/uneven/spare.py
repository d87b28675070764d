"""The batch that a rank pads with: the first of its epoch, so that a resumed run pads as an unbroken one."""

from __future__ import annotations

import copy
from contextlib import closing
from typing import Any

import torch

from stoker import global_rng
from stoker.device import rng
from stoker.device.containers import dense_tensors, mapped
from stoker.engine.backend import Backend
from stoker.loader.config import Config
from stoker.loader.iterator import LoaderIterator
from stoker.loader.runs import EpochRun
from stoker.loader.shared import LoaderState
from stoker.resources import DROP_SECONDS
from stoker.state.progress import Checkpoint


def copied(batch: Any) -> Any:
    """A copy that shares nothing with the batch, apart from objects that refuse to be copied."""
    # deepcopy would take the whole storage of a view, and refuses the result of an operation with gradients.
    clones = {id(each): _clone(each) for each in dense_tensors(batch) if type(each) is torch.Tensor}
    try:
        return copy.deepcopy(batch, clones)
    except (TypeError, RuntimeError, copy.Error):
        return mapped(batch, _copied_part)


def _copied_part(part: Any) -> Any:
    try:
        return _clone(part) if isinstance(part, torch.Tensor) else copy.deepcopy(part)
    except (TypeError, RuntimeError, copy.Error):
        return NotImplemented


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    is_pinned = tensor.device.type == "cpu" and torch.cuda.is_initialized() and tensor.is_pinned()  # type: ignore[no-untyped-call]
    clone = torch.empty_like(tensor, pin_memory=True).copy_(tensor.detach()) if is_pinned else None
    return (tensor.detach().clone() if clone is None else clone).requires_grad_(tensor.requires_grad)


def load_again(shared: LoaderState, run: EpochRun, present: Checkpoint) -> list[Any]:
    """The first batch of a resumed pass's epoch, in a list that is empty if the epoch has none.

    The pass must have given all of its own batches, and `present` is its checkpoint. Two resumes are made
    beside the loader's position: to the start of the epoch, and then to `present`, which puts the dataset,
    the samplers and the device transform back as they were.
    """
    config = copy.copy(run.config)
    config.prefetches_next_epoch, config.monitor = False, None
    stage = shared.stage(config)
    with rng.preserved(stage.device) if stage else global_rng.preserved():
        try:
            return _first_batch(shared, config, run.start_of_epoch())
        finally:
            _first_batch(shared, config, present)


def _first_batch(shared: LoaderState, config: Config, checkpoint: Checkpoint) -> list[Any]:
    with closing(_Aside(shared)) as aside:
        aside.position.load(checkpoint, config, strict=True)
        iterator = LoaderIterator(aside, config, None)
        iterator.restart()
        for batch in iterator:
            return [copied(batch)]
        return []


class _Aside(LoaderState):
    """A position and totals of its own, with the Ray actors of a loader."""

    def __init__(self, shared: LoaderState) -> None:
        super().__init__()
        self._lender = shared

    def backend(self, config: Config) -> Backend:
        return self._lender.backend(config)

    def close(self, timeout: float | None = DROP_SECONDS) -> bool:
        return super().close(timeout)
