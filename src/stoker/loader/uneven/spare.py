"""The batch that a rank pads with: the first of its epoch, so that a resumed run pads as an unbroken one."""

from __future__ import annotations

import copy
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch

from stoker import global_rng
from stoker.device import rng
from stoker.device.containers import dense_tensors, mapped
from stoker.engine.backend import Backend
from stoker.interrupts import is_interrupt
from stoker.loader import reshard
from stoker.loader.config import Config
from stoker.loader.iterator import LoaderIterator
from stoker.loader.runs import EpochRun, MapStyleRun
from stoker.loader.shared import LoaderState
from stoker.resources import DROP_SECONDS
from stoker.state import loader_format
from stoker.state.progress import Checkpoint
from stoker.state.serialize import deserialize, serialize

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage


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
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def note_rng(run: EpochRun, stage: DeviceStage | None) -> None:
    """Before an epoch's first batch: save the trainer's RNG state, if that batch may draw from it."""
    config = run.config
    if config.kind.carries_generators and (not config.workers or config.device_transform is not None):
        _read_sampler(run)
        states = rng.capture(stage.device) if stage else global_rng.capture()
        run.start = run.start._replace(first_rng=serialize(states))


def _read_sampler(run: EpochRun) -> None:
    """A resume replays the sampler's draws apart from the trainer's, so they have to come first."""
    if isinstance(run, MapStyleRun) and not run.config.workers:
        run.upcoming(1)


def load_again(shared: LoaderState, run: EpochRun, present: Checkpoint) -> tuple[list[Any], Exception | None]:
    """The first batch of a resumed pass's epoch, in a list that may be empty, and what its loading raised.

    The pass must have given all of its own batches, and `present` is its checkpoint. Two resumes are made
    beside the loader's position: to the start of the epoch, and then to `present`, which puts the dataset,
    the samplers and the device transform back as they were.
    """
    config = copy.copy(run.config)
    config.prefetches_next_epoch, config.monitor = False, None
    stage = shared.stage(config)
    with rng.preserved(stage.device) if stage else global_rng.preserved():
        try:
            start = run.start_of_epoch()
            if not config.workers:  # a stream may draw as it is opened
                global_rng.restore(start.progress.workers[0].opening.generators)
            return _first_batch(shared, config, start), None
        except Exception as error:
            if is_interrupt(error):
                raise
            return [], error
        finally:
            _first_batch(shared, config, present)


def _first_batch(shared: LoaderState, config: Config, checkpoint: Checkpoint) -> list[Any]:
    # A resume starts from the stored form, which leaves out what only a running pass knows.
    state = loader_format.to_state(checkpoint, config.rank)
    stored = loader_format.from_state(state, config.rank, lambda _, text: Exception(text))
    with closing(_Aside(shared)) as aside:
        aside.position.load(reshard.fit(stored, config)[0], config, strict=True)
        iterator = _AsideIterator(aside, config, None)
        iterator.restart()
        for batch in iterator:
            return [copied(batch)]
        return []


class _AsideIterator(LoaderIterator):
    """An iterator whose first batch finds the RNG state that `note_rng` saved."""

    def _get_ready(self) -> EpochRun:
        run, stage = super()._get_ready(), self._pool.stage
        if run.start.first_rng and not run.progress.batches:
            _read_sampler(run)
            rng.restore(deserialize(run.start.first_rng), stage.device if stage else torch.device("cpu"))
        return run


class _Aside(LoaderState):
    """A position and totals of its own, with the Ray actors of a loader."""

    def __init__(self, shared: LoaderState) -> None:
        super().__init__()
        self._lender = shared

    def backend(self, config: Config) -> Backend:
        return self._lender.backend(config)

    def close(self, timeout: float | None = DROP_SECONDS) -> bool:
        return super().close(timeout)
