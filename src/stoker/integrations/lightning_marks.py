"""Following Lightning's training loop, to say at any moment where a resume has to go on.

A checkpoint may come inside a step, between two optimizer steps, or in a validation. It holds neither
gradients nor half a step. So it then describes an earlier `Mark`, at which the weights were the same, and the
resume does the work since then again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sized
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from stoker._compat import lightning as compat
from stoker._compat.torch import persistent_iterator, version_of
from stoker.device.rng import TrainersGenerators
from stoker.global_rng import RngStates
from stoker.integrations import gradients
from stoker.integrations.buffers import BufferCopier, BufferCopy
from stoker.integrations.lightning_callback import is_pipeline
from stoker.integrations.lightning_streams import Streams
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader
from stoker.sampling.source import IndexSource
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


class LoaderMark(NamedTuple):
    """The training loaders before a fetch."""

    states: list[internals.Bookmark]  # of those that have one
    ours: list[int]  # which of these are a `stoker.DataLoader`'s
    ended: list[bool]  # see `compat.reopen_training_loaders`
    rng_states: RngStates  # as that fetch found them, if Lightning has read ahead since


class ValidationMark(NamedTuple):
    """The validation loaders between two validations. The next may replace them, or start their workers."""

    states: dict[int, internals.Bookmark]  # of each `stoker.DataLoader`, by number
    reload_epoch: float
    has_workers: bool  # persistent ones


class Mark(NamedTuple):
    """A point of the run from which a resume can go on."""

    epoch: int
    batches: int
    moment: compat.Moment
    is_over: bool  # the epoch's pass
    updates: tuple[int, int]  # see `Marks._updates`
    loaders: LoaderMark
    validation: ValidationMark
    rng_states: RngStates
    buffers: BufferCopy | None = None
    carried: gradients.Gradients | None = (
        None  # gradients that the module carries from one epoch into the next
    )
    problems: tuple[str, ...] = ()  # why the resume would not be exact


def has_training_loader(trainer: Trainer) -> bool:
    """One of Stoker's, or a pipeline."""
    return any(isinstance(each, DataLoader) or is_pipeline(each) for each in compat.training_loaders(trainer))


def persistent_validation_loaders(trainer: Trainer) -> list[Any]:
    return [each for each in compat.validation_loaders(trainer) if getattr(each, "persistent_workers", False)]


class Marks:
    """The marks of one `fit`.

    Attributes:
        recent: The latest marks before a step or a validation. Any thread may read it.
        streams: Keeps the place of each `Stream` when Lightning leaves a pass or replaces a loader.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.recent: deque[Mark] = deque(maxlen=3)
        self.streams = Streams(trainer)
        self._loaders = list(compat.training_loaders(trainer))  # until the next reload
        self._generators = TrainersGenerators(trainer.strategy.root_device)
        self._buffers: BufferCopier | None = None
        self._validation_loaders = ValidationMark({}, compat.reload_epochs(trainer)[1], False)
        self._step: Mark | None = None  # before the first batch of the latest optimizer step
        self._validation: Mark | None = None  # before the validation that is under way
        self._fetch: LoaderMark | None = None  # before the fetch of the batch that Lightning holds ahead
        self._is_stopping = False  # that validation came only for that, so an unbroken run does not have it
        self._carried: gradients.Gradients | None = None  # into this epoch, until its first step
        self._batches_before_step: int | None = None
        self._weight: tuple[torch.Tensor, int] | None = None  # during an update: one, and its version before
        compat.call_before(trainer, "first opening", self._before_first_open)

    def start(self) -> None:
        """At `on_train_start`, before a checkpoint is restored."""
        trainer = self._trainer
        if not has_training_loader(trainer):
            return
        if not trainer.lightning_module.automatic_optimization:
            gradients.follow_optimizers()
        compat.call_before(trainer, "batch loop", self._before_epoch)
        compat.call_before(trainer, "step", self._before_step)
        compat.call_before(trainer, "validation", self._before_validation)

    def before_reopening(self, ended: list[bool]) -> None:
        """The training loaders have got a checkpoint's states."""
        self.streams.keep_pass()
        self._fetch = self._mark_loaders(self._generators.capture())._replace(ended=ended)

    def update_starts(self, optimizer: Any) -> None:
        if self._weight is None and (found := gradients.first_with_gradient(optimizer)):
            self._weight = found[0], version_of(found[0])

    def step_ends(self) -> None:
        self._weight = None

    def validation_ends(self) -> None:
        if self._validation and not self._is_stopping:
            self._validation, self._validation_loaders = None, self._mark_validation_loaders()

    @property
    def is_updating(self) -> bool:
        """From the start of an optimizer's update to the end of its training step."""
        return self._weight is not None

    def current(self) -> Mark:
        """The mark for a checkpoint that is taken now."""
        trainer = self._trainer
        is_in_epoch = compat.is_in_epoch(trainer)
        is_in_step = is_in_epoch and self._batches_before_step == compat.batches_done(trainer)
        if self._step and (is_in_step or self._is_accumulating()):
            mark = self._step
        elif self._validation and (is_in_epoch or self._is_stopping):
            mark = self._validation
        else:
            mark = self._mark_present(compat.moment(trainer))
        return mark._replace(problems=self._problems(mark, is_in_step=is_in_step))

    def _before_first_open(self) -> None:
        if has_training_loader(self._trainer):
            compat.drop_loader_states(self._trainer)  # it would load them too early, or not at all
            if self._trainer.current_epoch == 0:
                self._set_first_epoch()
            self.streams.before_first_open()
            self._continue_mixtures()
            self._mark_before_opening()

    def _continue_mixtures(self) -> None:
        """A reload may change a mixture's weights, and must then give what a resume there would."""
        earlier, self._loaders = self._loaders, list(compat.training_loaders(self._trainer))
        for loader, replaced in zip(self._loaders, earlier, strict=False):
            if isinstance(loader, DataLoader) and isinstance(replaced, DataLoader):
                internals.mix_on_from(loader, replaced, self._trainer.current_epoch)

    def _set_first_epoch(self) -> None:
        """Lightning does so only after it has opened the loaders, which would then load their start again."""
        for loader in compat.training_loaders(self._trainer):
            if isinstance(loader, DataLoader):
                for shuffle in IndexSource(loader.sampler, loader.batch_sampler, None).counting:
                    shuffle.set_epoch(0)

    def _before_epoch(self) -> None:
        trainer = self._trainer
        self._carried = self._gradients_between_epochs()
        self._step = self._batches_before_step = self._validation = None
        self._buffers = BufferCopier(trainer.lightning_module)
        self._validation_loaders = self._mark_validation_loaders()
        if compat.will_open_loaders(trainer):
            self.streams.before_reopening()
            for loader in compat.training_loaders(trainer):
                if isinstance(loader, DataLoader):
                    internals.leave_loaded_pass(loader)
            self._mark_before_opening()
        self.streams.keep_pass()

    def _mark_before_opening(self) -> None:
        if compat.reads_ahead(self._trainer):
            self._fetch = self._mark_loaders(self._generators.capture(), is_over=True)

    def _before_step(self) -> None:
        trainer, rng_states = self._trainer, self._generators.capture()
        is_first = not self._is_accumulating()
        earlier = self._fetch if compat.holds_batch_ahead(trainer) else None
        if is_first or earlier:
            is_brief = (
                trainer.accumulate_grad_batches == 1 and trainer.lightning_module.automatic_optimization
            )
            self._fetch = self._mark_loaders(rng_states if earlier else {}, is_brief=is_brief)
        if is_first and self._fetch:
            copied = self._buffers.copy() if self._buffers else None
            self._step = self._mark("batch", False, earlier or self._fetch, rng_states, copied, self._carried)
            self._carried = None
            self.recent.append(self._step)
        self._batches_before_step, self._weight, self._validation = compat.batches_done(trainer), None, None

    def _before_validation(self) -> None:
        self._is_stopping = compat.validates_only_to_stop(self._trainer)
        self._validation = self._mark_present("batch" if self._is_stopping else "step")
        if not self._is_accumulating():
            self.recent.append(self._validation)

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
        is_automatic = self._trainer.lightning_module.automatic_optimization
        return self._trainer.global_step, 0 if is_automatic else gradients.steps()

    def _mark(
        self,
        moment: compat.Moment,
        is_over: bool,
        loaders: LoaderMark,
        rng_states: RngStates,
        buffers: BufferCopy | None,
        carried: gradients.Gradients | None,
    ) -> Mark:
        place = self._trainer.current_epoch, compat.batches_done(self._trainer), moment, is_over
        return Mark(*place, self._updates(), loaders, self._validation_loaders, rng_states, buffers, carried)

    def _mark_present(self, moment: compat.Moment) -> Mark:
        is_over = compat.pass_is_over(self._trainer)
        earlier = self._fetch if compat.holds_batch_ahead(self._trainer) else None
        loaders = earlier or self._mark_loaders({}, is_over=is_over)
        self._validation_loaders = self._mark_validation_loaders()
        carried = self._gradients_between_epochs() if is_over else None
        return self._mark(moment, is_over, loaders, self._generators.capture(), None, carried)

    def _gradients_between_epochs(self) -> gradients.Gradients | None:
        """A module that steps by hand may end an epoch with some. Those batches cannot be done again."""
        trainer = self._trainer
        has_stepped = self._step is not None and self._step.updates != self._updates()
        if (
            trainer.lightning_module.automatic_optimization
            or has_stepped
            or gradients.is_sharding(trainer.strategy)
        ):
            return None
        parameters = gradients.parameters_of(trainer.optimizers)
        return gradients.capture(parameters) if gradients.are_pending(parameters) else None

    def _mark_loaders(
        self, rng_states: RngStates, *, is_over: bool = False, is_brief: bool = False
    ) -> LoaderMark:
        found = compat.training_loaders(self._trainer)
        mark = LoaderMark([], [], [] if is_over or len(found) < 2 else self._ended(found), rng_states)
        for loader in found:
            if isinstance(loader, DataLoader):
                mark.ours.append(len(mark.states))
                mark.states.append(
                    internals.bookmark_after_pass(loader)
                    if is_over
                    else internals.bookmark(loader, is_brief=is_brief and len(found) == 1)
                )
            elif is_stateful(loader):
                mark.states.append(partial(deepcopy, deepcopy(loader.state_dict())))
        return mark

    def _mark_validation_loaders(self) -> ValidationMark:
        trainer = self._trainer
        found = enumerate(compat.validation_loaders(trainer))
        return ValidationMark(
            {n: internals.bookmark_after_pass(each) for n, each in found if isinstance(each, DataLoader)},
            compat.reload_epochs(trainer)[1],
            any(persistent_iterator(each) is not None for each in persistent_validation_loaders(trainer)),
        )

    def _ended(self, found: list[Any]) -> list[bool]:
        trainer = self._trainer
        if compat.combining_mode(trainer) != "max_size":
            return compat.cycled_loaders(trainer)
        fetched = compat.batches_done(trainer) + compat.holds_batch_ahead(trainer)
        return [
            fetched > 0 and internals.has_ended(each)
            if isinstance(each, DataLoader)
            else isinstance(each, Sized) and fetched > len(each)
            for each in found
        ]

    def _problems(self, mark: Mark, *, is_in_step: bool) -> tuple[str, ...]:
        trainer, found = self._trainer, compat.training_loaders(self._trainer)
        problems = mark.buffers.problems() if mark.buffers else []
        has_moved = self._weight is not None and version_of(self._weight[0]) != self._weight[1]
        if is_in_step and (has_moved or self._updates() != mark.updates):
            problems.append(_HALF_STEP)
        if mark.batches and not mark.is_over and len(found) > 1 and has_training_loader(trainer):
            if not all(map(is_stateful, found)):
                problems.append(NO_STATE)
            are_sized = all(isinstance(each, Sized) for each in found)  # each of Stoker's counts as such
            if not are_sized and compat.combining_mode(trainer) == "max_size":
                problems.append(_UNKNOWN_END)
        return tuple(problems)
