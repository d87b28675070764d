"""What Stoker adds to a checkpoint of Lightning's Trainer.

A checkpoint may come at any moment: inside a step, between two optimizer steps, or in a validation. It has
neither gradients nor half a step, so it then describes the latest `Mark`, and the resume does the work since
then again. The weights are still those of the mark.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Sized
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import torch

from stoker._compat import lightning as compat
from stoker._compat.torch import persistent_iterator, version_of
from stoker.device.rng import TrainersGenerators
from stoker.global_rng import RngStates
from stoker.integrations import checkpoints, gradients
from stoker.integrations.buffers import BufferCopier, BufferCopy
from stoker.integrations.lightning_callback import is_pipeline
from stoker.integrations.ranks import Exchange
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader
from stoker.loader.iterator import LoaderIterator
from stoker.state.serialize import is_stateful

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

NO_STATE = "one of the training loaders has no state. Make each a stoker.DataLoader, or save between epochs."
_UNKNOWN_END = (
    'a loader in a CombinedLoader of mode "max_size" has no length, and does not tell whether it has ended. '
    "Make it a stoker.DataLoader, or save between epochs."
)
_HALF_STEP = (
    "it was saved inside a training step that had already changed the weights. "
    "Save from on_train_batch_end or later."
)
_MOMENTS = get_args(compat.Moment)


class LoaderMark(NamedTuple):
    """The training loaders before a fetch."""

    states: list[internals.Bookmark]  # of those that have one
    ended: list[bool]  # see `compat.reopen_training_loaders`
    rng_states: RngStates  # as that fetch found them


@dataclass
class Mark:
    """A point of the run from which a resume can go on."""

    epoch: int
    batches: int
    moment: compat.Moment
    updates: tuple[int, int]  # see `Recorder._updates`
    loaders: LoaderMark
    rng_states: RngStates
    buffers: BufferCopy | None = None
    validation: dict[int, dict[str, Any]] | None = None  # those loaders' states, once they move on

    @property
    def point(self) -> str:
        return f"{self.epoch}-{0 if self.moment == 'epoch' else self.batches}-{self.moment}"


class Recorder:
    """Follows one `fit`, and says at any moment where a resume has to go on."""

    def __init__(self, trainer: Trainer, package: str) -> None:
        self._trainer, self.has_started = trainer, False
        self._generators = TrainersGenerators(trainer.strategy.root_device)
        self._exchange = Exchange()
        self._buffers: BufferCopier | None = None
        self._step: Mark | None = None  # before the first batch of the latest optimizer step
        self._validation: Mark | None = None  # before the validation that is under way
        self._recent: deque[Mark] = deque(maxlen=3)  # for a first rank that is a little behind
        self._fetch: LoaderMark | None = None  # before the latest fetch
        self._held_batch = False  # Lightning had read one ahead when the run stopped
        self._batches_before_step: int | None = None
        self._weight: tuple[torch.Tensor, int] | None = None  # during an update: one, and its version before
        self._put_off: Callable[[], object] | None = None  # a signal handler, until that update is over
        self._is_signalled = False
        compat.leave_out_of_pickles(package, LoaderIterator)
        compat.call_before(trainer, "first open", self._before_first_open)

    @property
    def has_training_loader(self) -> bool:
        found = compat.training_loaders(self._trainer)
        return any(isinstance(each, DataLoader) or is_pipeline(each) for each in found)

    def start(self) -> None:
        trainer, self.has_started = self._trainer, True
        if not self.has_training_loader:
            return
        self._buffers = BufferCopier(trainer.lightning_module)
        if not trainer.lightning_module.automatic_optimization:
            gradients.follow_optimizers()
        compat.call_before(trainer, "epoch", self._before_epoch)
        compat.call_before(trainer, "step", self._before_step)
        compat.call_before(trainer, "validation", self._before_validation)
        self._exchange.start_answering(self._part_at)
        number = compat.requeue_signal(trainer)
        is_main = threading.current_thread() is threading.main_thread()
        if number and is_main and callable(handler := signal.getsignal(number)):
            signal.signal(number, partial(self._on_requeue, handler))  # Lightning takes it off with its own

    def training_ends(self) -> None:
        compat.remember_whether_pass_is_over(self._trainer)
        self.stop()

    def stop(self) -> None:
        """A checkpoint may still follow, when Lightning has dropped what it read ahead."""
        self._held_batch = self._holds_batch()
        self._exchange.stop_answering()

    def epoch_starts(self) -> None:
        self._step = self._batches_before_step = None
        self._buffers = BufferCopier(self._trainer.lightning_module)

    def update_starts(self, optimizer: Any) -> None:
        if self._weight is None and (found := gradients.first_with_gradient(optimizer)):
            self._weight = found[0], version_of(found[0])

    def step_ends(self) -> None:
        self._weight, handler, self._put_off = None, self._put_off, None
        if handler:
            handler()

    def validation_ends(self) -> None:
        self._validation = None

    def mark_resumed(self, ended: list[bool]) -> None:
        """The loaders have their states, and are about to be opened."""
        self._fetch = self._mark_loaders(self._generators.capture())._replace(ended=ended)

    def _mark_before_opening(self) -> None:
        """For the batch that Lightning reads ahead as it opens the loaders."""
        if compat.reads_ahead(self._trainer):
            self._fetch = self._mark_loaders(self._generators.capture(), is_over=True)

    def _on_requeue(self, handler: Callable[..., object], *args: Any) -> None:
        """Lightning's handler saves at once, which must not find half of the weights updated."""
        if self._weight:
            self._put_off = partial(self._on_requeue, handler, *args)
            return
        self._is_signalled = True
        handler(*args)

    def _before_first_open(self) -> None:
        if self.has_training_loader:
            compat.drop_loader_states(self._trainer)  # it would load them too early, or not at all
            self._mark_before_opening()

    def _before_epoch(self) -> None:
        if compat.will_open_loaders(self._trainer):
            for loader in compat.training_loaders(self._trainer):
                if isinstance(loader, DataLoader):
                    internals.leave_loaded_pass(loader)
            self._mark_before_opening()

    def _before_step(self) -> None:
        trainer, rng_states = self._trainer, self._generators.capture()
        is_new, holds_batch = not self._is_accumulating(), self._holds_batch()
        if is_new or holds_batch:
            is_brief = (
                trainer.accumulate_grad_batches == 1 and trainer.lightning_module.automatic_optimization
            )
            now = self._mark_loaders(rng_states, is_brief=is_brief)
            if is_new:
                loaders = self._fetch if holds_batch and self._fetch else now._replace(rng_states={})
                self._step = self._mark("batch", loaders, rng_states)
                self._step.buffers = self._buffers.copy() if self._buffers else None
                self._recent.append(self._step)
        self._batches_before_step, self._weight = compat.batches_done(trainer), None
        if holds_batch:
            self._fetch = now

    def _before_validation(self) -> None:
        self._validation = mark = self._mark_present("step")
        mark.validation = self._validation_states()
        for earlier in self._recent:
            earlier.validation = mark.validation if earlier.validation is None else earlier.validation
        if self._step and self._step.validation is None:
            self._step.validation = mark.validation
        if not self._is_accumulating():
            self._recent.append(mark)

    def _holds_batch(self) -> bool:
        holds = compat.holds_batch_ahead(self._trainer)
        return self._held_batch if holds is None else holds

    def _is_in_step(self) -> bool:
        trainer = self._trainer
        return compat.is_in_epoch(trainer) and self._batches_before_step == compat.batches_done(trainer)

    def _is_accumulating(self) -> bool:
        """Between steps: the batches since `_step` have given gradients that no optimizer has used yet."""
        trainer = self._trainer
        if self._step is None or self._step.updates != self._updates() or compat.pass_is_over(trainer):
            return False
        if trainer.lightning_module.automatic_optimization:
            return compat.has_partial_gradients(trainer)
        return any(map(gradients.first_with_gradient, trainer.optimizers))

    def _updates(self) -> tuple[int, int]:
        """It changes with the weights. A module that steps by hand may bypass Lightning's count."""
        trainer = self._trainer
        return (
            trainer.global_step,
            0 if trainer.lightning_module.automatic_optimization else gradients.steps(),
        )

    def _mark(self, moment: compat.Moment, loaders: LoaderMark, rng_states: RngStates) -> Mark:
        trainer = self._trainer
        done = compat.batches_done(trainer)
        return Mark(trainer.current_epoch, done, moment, self._updates(), loaders, rng_states)

    def _mark_present(self, moment: compat.Moment) -> Mark:
        if self._holds_batch() and self._fetch:
            loaders = self._fetch
        else:
            loaders = self._mark_loaders({}, is_over=compat.pass_is_over(self._trainer))
        return self._mark(moment, loaders, self._generators.capture())

    def _mark_loaders(
        self, rng_states: RngStates, *, is_over: bool = False, is_brief: bool = False
    ) -> LoaderMark:
        found, states = compat.training_loaders(self._trainer), []
        for loader in found:
            if isinstance(loader, DataLoader) and not is_over:
                states.append(internals.bookmark(loader, is_brief=is_brief and len(found) == 1))
            elif isinstance(loader, DataLoader):
                states.append(internals.bookmark_after_pass(loader))
            elif is_stateful(loader):
                states.append(partial(deepcopy, deepcopy(loader.state_dict())))
        return LoaderMark(states, [] if is_over or len(found) == 1 else self._ended(found), rng_states)

    def _ended(self, found: list[Any]) -> list[bool]:
        trainer = self._trainer
        if compat.combining_mode(trainer) != "max_size":
            return compat.cycled_loaders(trainer)
        fetched = compat.batches_done(trainer) + self._holds_batch()
        return [
            fetched > 0 and internals.has_ended(each)
            if isinstance(each, DataLoader)
            else isinstance(each, Sized) and fetched > len(each)
            for each in found
        ]

    def _validation_states(self) -> dict[int, dict[str, Any]]:
        found = enumerate(compat.validation_loaders(self._trainer))
        return {n: internals.bookmark_after_pass(each)() for n, each in found if isinstance(each, DataLoader)}

    def _part(self, mark: Mark) -> dict[str, Any]:
        """What is this rank's own."""
        return {
            "states": [state() for state in mark.loaders.states],
            "ended": mark.loaders.ended,
            "generators": mark.rng_states,
            "generators_ahead": mark.loaders.rng_states,
            "validation": self._validation_states() if mark.validation is None else mark.validation,
        }

    def _part_at(self, point: str) -> dict[str, Any] | None:
        """For a first rank that saves alone. A later moment of that batch stands in for an earlier one."""
        place, _, moment = point.rpartition("-")
        for mark in self._recent.copy():
            if mark.point.startswith(f"{place}-") and _MOMENTS.index(mark.moment) >= _MOMENTS.index(moment):
                return self._part(mark)
        return None

    def save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Put all ranks' states in the place of the first one's, and return the rest."""
        trainer = self._trainer
        is_in_step = self._is_in_step()
        earlier = self._step if is_in_step or self._is_accumulating() else self._validation
        mark = earlier or self._mark_present(compat.moment(trainer))
        is_over = mark is not self._step and compat.pass_is_over(trainer)
        is_urgent = trainer.interrupted or self._is_signalled or sys.exc_info()[1] is not None
        parts = self._exchange.gather(mark.point, self._part(mark), is_urgent=is_urgent)
        present = [part for part in parts if part]
        stateful = list(filter(is_stateful, compat.training_loaders(trainer)))
        ours = [number for number, loader in enumerate(stateful) if isinstance(loader, DataLoader)]
        for number in ours:
            states = (part["states"][number] for part in present)
            compat.loader_states(checkpoint)[number] = checkpoints.merged(states)
        for part in present:
            part["other_states"] = {n: state for n, state in enumerate(part["states"]) if n not in ours}
        problems = [] if is_over or mark.moment == "epoch" else self._problems(mark, is_in_step=is_in_step)
        for problem in problems:
            checkpoints.warn_at_saving(problem)
        by_rank = ("generators", "generators_ahead", "ended", "other_states")
        persistent = filter(persistent_iterator, persistent_validation_loaders(trainer))
        return {
            **{name: [part and part[name] for part in parts] for name in by_rank},
            **dict(
                zip(("reload_epoch", "validation_reload_epoch"), compat.reload_epochs(trainer), strict=True)
            ),
            "loaders": ours,
            "moment": mark.moment,
            "is_over": is_over,
            "redone": compat.batches_done(trainer) - mark.batches,
            "buffers": mark.buffers.state() if mark.buffers else {},
            "validation": {
                number: checkpoints.merged(part["validation"].get(number, {}) for part in present)
                for number in present[0]["validation"]
            },
            "has_validation_workers": any(True for _ in persistent),
            "problems": problems,
        }

    def _problems(self, mark: Mark, *, is_in_step: bool) -> list[str]:
        """Why a resume from that mark, inside an epoch, would not be exact."""
        trainer, problems = self._trainer, []
        found = compat.training_loaders(trainer)
        if not self.has_training_loader:
            return []
        has_moved = self._weight is not None and version_of(self._weight[0]) != self._weight[1]
        if is_in_step and (has_moved or self._updates() != mark.updates):
            problems.append(_HALF_STEP)
        problems += mark.buffers.problems() if mark.buffers else []
        if mark.batches and not all(map(is_stateful, found)):
            problems.append(NO_STATE)
        has_unknown_end = not all(isinstance(each, Sized) for each in found)  # Stoker's loaders count as such
        if (
            mark.batches
            and has_unknown_end
            and len(found) > 1
            and compat.combining_mode(trainer) == "max_size"
        ):
            problems.append(_UNKNOWN_END)
        return problems


def persistent_validation_loaders(trainer: Trainer) -> list[Any]:
    return [each for each in compat.validation_loaders(trainer) if getattr(each, "persistent_workers", False)]
