"""`prefetch_next_epoch`: guessing the next pass, and checking the guess.

The guess is made from copies, so no sampler, dataset or epoch counter is touched. The next pass opens as it
always does. Only if it asks for the very same tasks does it get the results that were loaded early.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from stoker.call_context import canonical
from stoker.engine.protocol import Plan
from stoker.fetch.lazy import LazyDataset
from stoker.loader.config import Config
from stoker.loader.runs import MapStyleRun
from stoker.sampling.indexed import Batches
from stoker.sampling.iterated import IteratedBatches
from stoker.state.cursors import unsaved_cursor
from stoker.state.progress import EpochState, Origin, Progress, Seeds, WorkerState


class NextEpoch:
    """The `NextPass` of one set of persistent workers."""

    def __init__(self, config: Config) -> None:
        self._is_ruled_out = unsaved_cursor(config.dataset) is not None
        self._passes: list[tuple[int, int]] = []  # the epoch and the repeat of the latest three
        self._before: MapStyleRun | None = None  # the pass that the guess follows

    def note(self, epochs: EpochState) -> None:
        """A pass has been asked for its first batch."""
        self._passes = [*self._passes[-2:], (epochs.epoch, epochs.repeat)]

    def guess(self, plan: Plan) -> Plan | None:
        if not isinstance(plan, MapStyleRun) or self._is_ruled_out or not plan.config.can_load_early:
            return None
        # A worker may have found a `set_epoch` or a state that the trainer cannot see.
        if (
            plan.error is not None
            or plan.dataset_takes_epoch
            or any(worker.latest for worker in plan.workers)
        ):
            return None
        config, epochs = plan.config, self._following(plan.start.epochs)
        seeds, epoch = config.kind.seeds(Seeds(), epochs), epochs.epoch
        self._before = plan
        try:
            batches = _batches(config, epochs)
            substitutes = config.substitutes(epoch)
        except Exception:  # a user's sampler need have no such epoch
            return None
        progress = Progress(workers=(WorkerState(),) * len(plan.workers))
        start = plan.start._replace(epochs=epochs, seeds=seeds, progress=progress)
        epoch_config = plan.epoch_config._replace(
            epoch=epoch,
            seeds=seeds,
            root=config.kind.root(seeds, epochs),
            is_resumed=False,
            substitutes=substitutes,
            follows_batches=False,
        )
        return MapStyleRun(config, start, epoch_config, batches)

    def confirm(self, guessed: Plan, plan: Plan) -> bool:
        assert isinstance(guessed, MapStyleRun)
        if not isinstance(plan, MapStyleRun) or not plan.config.can_load_early:
            return False
        before, self._before = self._before, None
        self._is_ruled_out |= bool(before and before.dataset_takes_epoch)
        is_known = before is not None and before.dataset_takes_epoch is False
        may_take_epoch = isinstance(plan.config.dataset, LazyDataset) and not is_known
        if may_take_epoch and guessed.epoch_config.dataset_epoch != plan.epoch_config.dataset_epoch:
            return False
        if _basis(guessed) != _basis(plan):
            return False
        begun = guessed.issued()
        if canonical(begun) != canonical(plan.upcoming(len(begun))):  # arrays have no plain equality
            return False
        plan.take(len(begun))
        return True

    def _following(self, epochs: EpochState) -> EpochState:
        """The next epoch, unless the loop has taken another step twice running, as for validation."""
        steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(self._passes)]
        if len(steps) == 2 and steps[0] == steps[1]:
            return epochs._replace(epoch=epochs.epoch + steps[0][0], repeat=epochs.repeat + steps[0][1])
        return epochs._replace(epoch=epochs.epoch + 1, repeat=0)


def _batches(config: Config, epochs: EpochState) -> Batches:
    if config.source.is_indexed:
        return config.indexed_batches(epochs.epoch, Origin(), Progress())
    source = config.source.copy_at(epochs.epoch)
    keeps_earlier = config.keeps_earlier(epochs.epoch)
    batches = IteratedBatches(config.kind.reader(source, None, epochs, True), 1, keeps_earlier=keeps_earlier)
    batches.open(None)
    batches.pace(Progress())
    return batches


def _basis(run: MapStyleRun) -> tuple[Any, ...]:
    """All that a batch depends on besides its task."""
    start, told = run.start, run.epoch_config
    return told.epoch, told.root, told.seeds, start.identity, start.batching, run.sampler_rank
