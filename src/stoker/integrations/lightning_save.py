"""What Stoker adds to a checkpoint of Lightning's Trainer, from all ranks."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import torch

from stoker._compat import lightning as compat
from stoker.integrations import checkpoints
from stoker.integrations.lightning_marks import Mark, Marks
from stoker.integrations.ranks import Exchange
from stoker.loader.iterator import LoaderIterator
from stoker.loader.uneven.iterator import EvenPass

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MOMENTS = get_args(compat.Moment)


class Saver:
    """Stoker's part in the checkpoints of one `fit`, and in those that follow it."""

    def __init__(self, trainer: Trainer, package: str) -> None:
        self._trainer, self.marks, self.has_started = trainer, Marks(trainer), False
        self._exchange = Exchange(trainer.global_rank, trainer.world_size)
        self._last: Mark | Exception | None = None  # as training stopped; Lightning then drops its iterators
        self._put_off: Callable[[], object] | None = None  # a signal handler, until an update is over
        self._is_signalled = False
        compat.leave_out_of_pickles(package, (LoaderIterator, EvenPass))

    def start(self) -> None:
        self.has_started = True
        self.marks.start()
        self._exchange.start_answering(self._part_at)
        number = compat.requeue_signal(self._trainer)
        is_main = threading.current_thread() is threading.main_thread()
        if number and is_main and callable(handler := signal.getsignal(number)):
            signal.signal(number, partial(self._on_requeue, handler))  # Lightning takes it off with its own

    def step_ends(self) -> None:
        self.marks.step_ends()
        handler, self._put_off = self._put_off, None
        if handler:
            handler()

    def stop(self) -> None:
        self._exchange.stop_answering()
        if self.has_started and self._last is None:
            try:
                self._last = self.marks.current()
            except Exception as error:  # which matters only if a checkpoint follows
                self._last = error
            self.marks.streams.give_back()

    def save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Put all ranks' states in the place of the first one's, and return the rest."""
        trainer, mark = self._trainer, self._last or self.marks.current()
        if isinstance(mark, Exception):
            raise mark
        for problem in mark.problems:
            checkpoints.warn_at_saving(problem)
        is_urgent = trainer.interrupted or self._is_signalled or sys.exc_info()[1] is not None
        own = _part(mark) | {"metrics": _scalars(compat.logged_metrics(trainer))}
        parts = self._exchange.gather(_point(mark), own, is_urgent=is_urgent)
        present, ours = [part for part in parts if part], mark.loaders.ours
        states = [
            checkpoints.merged(part["states"][number] for part in present) if number in ours else state
            for number, state in enumerate(present[0]["states"])
        ]
        compat.set_loader_states(checkpoint, states)
        for part in present:
            part["other_states"] = {n: state for n, state in enumerate(part["states"]) if n not in ours}
        by_rank = ("generators", "generators_ahead", "ended", "other_states", "gradients", "metrics")
        return {
            **{name: [part and part.get(name) for part in parts] for name in by_rank},
            "loaders": ours,
            "moment": mark.moment,
            "is_over": mark.is_over,
            "owes_plateau_step": mark.moment == "epoch" and compat.owes_plateau_step(trainer),
            "redone": compat.batches_done(trainer) - mark.batches,
            "buffers": mark.buffers.state() if mark.buffers else {},
            "validation": {
                number: checkpoints.merged(part["validation"].get(number, {}) for part in present)
                for number in mark.validation.states
            },
            "reload_epoch": compat.reload_epochs(trainer)[0],
            "validation_reload_epoch": mark.validation.reload_epoch,
            "has_validation_workers": mark.validation.has_workers,
            "problems": list(mark.problems),
        }

    def _on_requeue(self, handler: Callable[..., object], *args: Any) -> None:
        """Lightning's handler saves at once, which must not find half of the weights updated."""
        if self.marks.is_updating:
            self._put_off = partial(self._on_requeue, handler, *args)
            return
        self._is_signalled = True
        handler(*args)

    def _part_at(self, point: str) -> dict[str, Any] | None:
        """For a first rank that saves alone. A later moment of that batch stands in for an earlier one."""
        place, _, moment = point.rpartition("-")
        for mark in self.marks.recent.copy():
            if _point(mark).startswith(f"{place}-") and _MOMENTS.index(mark.moment) >= _MOMENTS.index(moment):
                return _part(mark)
        return None


def _scalars(metrics: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Schedulers and callbacks read them at the epoch's end, and Lightning does not save them."""
    tensors = {name: value for name, value in metrics.items() if type(value) is torch.Tensor}
    return {name: value.detach().cpu() for name, value in tensors.items() if value.numel() == 1}


def _point(mark: Mark) -> str:
    """Ranks that read streams may end an epoch after different numbers of batches."""
    return f"{mark.epoch}-{0 if mark.moment == 'epoch' else mark.batches}-{mark.moment}"


def _part(mark: Mark) -> dict[str, Any]:
    """What is this rank's own."""
    return {
        "states": [state() for state in mark.loaders.states],
        "gradients": mark.carried,
        "ended": mark.loaders.ended,
        "generators": mark.rng_states,
        "generators_ahead": mark.loaders.rng_states,
        "validation": {number: state() for number, state in mark.validation.states.items()},
    }
