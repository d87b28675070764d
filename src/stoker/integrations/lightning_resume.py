"""Going on from a checkpoint of Lightning's Trainer, whether or not Stoker's callback wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from stoker._compat import lightning as compat
from stoker.checks import length_of
from stoker.device import rng
from stoker.errors import StateMismatch
from stoker.integrations import buffers, checkpoints, gradients, loaders
from stoker.integrations.checkpoints import ReadAheadRng
from stoker.integrations.lightning_callback import is_pipeline
from stoker.integrations.lightning_marks import NO_STATE, Marks, persistent_validation_loaders
from stoker.loader import drawn_seed, internals
from stoker.loader.data_loader import DataLoader
from stoker.state.resumable import END
from stoker.state.serialize import VERSION_KEY, is_stateful

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_CUT_PIPELINE = "it is from the end of an epoch that left a pipeline unfinished. Save inside the epoch."

# What `Saver.save` returns, for a checkpoint that lacks some or all of it.
_NOTHING: dict[str, Any] = {
    **dict.fromkeys(
        ("generators", "generators_ahead", "ended", "other_states", "gradients", "metrics", "problems"), ()
    ),
    **dict.fromkeys(
        ("reload_epoch", "validation_reload_epoch", "has_validation_workers", "owes_plateau_step")
    ),
    "redone": 0,
    "buffers": {},
    "validation": {},
}


class Resume:
    """One checkpoint, from when Lightning has read it until training goes on."""

    def __init__(
        self, trainer: Trainer, counters: dict[str, Any], saved: dict[str, Any] | None, *, strict: bool
    ) -> None:
        """`saved` is from `Saver.save`. Without it, the training loaders must have been set up."""
        self._trainer, self._strict, self._is_foreign = trainer, strict, saved is None
        if saved is None:
            moment, is_over, redone = compat.saved_moment(trainer, counters)
            saved = {"moment": moment, "is_over": is_over, "redone": redone}
        self._saved = saved = _NOTHING | saved
        self._is_inside = not saved["is_over"] and saved["moment"] != "epoch"
        self._states = compat.pop_loader_states(counters)
        compat.rewrite_counters(counters, saved["moment"], is_over=saved["is_over"], redone=saved["redone"])
        if self._is_foreign:
            compat.load_counters(trainer, counters)
        else:
            set_up = partial(compat.set_up_training_loaders, trainer, saved["reload_epoch"])
            compat.call_before(trainer, "fitting", set_up, once=True)

    def restore(self, marks: Marks, given: Mapping[Any, Any]) -> None:
        """At `on_train_start`. `given` has the user's loader for each that Lightning has rebuilt."""
        trainer, saved = self._trainer, self._saved
        for problem in saved["problems"]:
            self._refuse(problem)
        self._restore_training_loaders(marks)
        self._restore_validation_loaders()
        for rebuilt, original in given.items():  # a reload rebuilds it from that again
            if isinstance(rebuilt.seed, drawn_seed.DrawnSeed):
                drawn_seed.replace(original, rebuilt.seed, is_shared=rebuilt.seed.is_shared)
        if saved["reload_epoch"] is not None:
            compat.set_reload_epochs(trainer, saved["reload_epoch"], saved["validation_reload_epoch"])
        self._restore_training()
        compat.continue_from(trainer, saved["moment"])
        # Only once the other on_train_start hooks have made their draws.
        compat.call_before(trainer, "epoch start hooks", self._restore_rng, once=True)

    def _restore_validation_loaders(self) -> None:
        """Making one may draw its seed, so they have to exist now only if they did in the saved run."""
        trainer, saved = self._trainer, self._saved
        if saved["validation"] or saved["has_validation_workers"]:
            compat.set_up_validation_loaders(trainer, saved["validation_reload_epoch"])
        elif any(isinstance(each, DataLoader) for each in compat.validation_loaders(trainer)):
            compat.drop_validation_loaders(trainer)
        for number, loader in enumerate(compat.validation_loaders(trainer)):
            if number in saved["validation"] and isinstance(loader, DataLoader):
                loader.load_state_dict(saved["validation"][number], strict=False)

    def _restore_training(self) -> None:
        """What Lightning leaves out of a checkpoint, besides the data."""
        trainer, saved = self._trainer, self._saved
        buffers.restore(trainer.lightning_module, saved["buffers"])
        if saved["gradients"] and all(saved["gradients"]):
            carried = gradients.of_rank(saved["gradients"], trainer.global_rank, trainer.world_size)
            gradients.Loaded(gradients.parameters_of(trainer.optimizers), carried)
        metrics = self._own("metrics") or next(iter(saved["metrics"]), None) or {}
        compat.logged_metrics(trainer).update(
            {name: value.to(trainer.strategy.root_device) for name, value in metrics.items()}
        )
        monitors = {each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
        if saved["owes_plateau_step"] and monitors <= set(metrics):
            compat.step_plateau_schedulers(trainer)

    def _own(self, name: str) -> Any:
        return checkpoints.of_rank(self._saved[name], self._trainer.global_rank, self._trainer.world_size)

    def _refuse(self, reason: str) -> None:
        checkpoints.refuse(reason, "add StokerCallback(strict=False) to the callbacks", strict=self._strict)

    def _restore_training_loaders(self, marks: Marks) -> None:
        """Load the states, and replace the iterator that Lightning has opened without them."""
        trainer, found = self._trainer, compat.training_loaders(self._trainer)
        states, ended = self._state_of_each(found), self._own("ended") or []
        if self._is_foreign and self._is_inside and not all(map(is_stateful, found)):
            self._refuse(NO_STATE)
        for loader, state in zip(found, states, strict=True):
            self._restore_loader(loader, state)
        self._fit_batches_done(found)
        ahead = ReadAheadRng(self._own("generators_ahead"))
        # At the start of any epoch but the first, Lightning opens another itself.
        reopens = self._is_inside or (self._saved["moment"] == "epoch" and trainer.current_epoch == 0)
        for loader in found if reopens else ():
            loaders.set_sampler_epoch(loader, trainer.current_epoch)
        ahead.swap_in()
        marks.before_reopening(ended)
        if reopens:
            compat.reopen_training_loaders(trainer, ended)
        ahead.swap_out()

    def _state_of_each(self, found: list[Any]) -> list[Any]:
        """The checkpoint has one for each loader that had a state then. Stoker's may have been torch's."""
        stateful = list(filter(is_stateful, found))
        if len(stateful) != len(self._states):
            stateful = [each for each in stateful if not isinstance(each, DataLoader)]
        own = self._own("other_states") or {}
        states = [own.get(number, state) for number, state in enumerate(self._states)]
        by_id = dict(zip(map(id, stateful), states, strict=True)) if len(stateful) == len(states) else {}
        return [by_id.get(id(each)) for each in found]

    def _restore_loader(self, loader: Any, state: Any) -> None:
        if isinstance(loader, DataLoader):
            is_stokers = isinstance(state, dict) and VERSION_KEY in state
            if not (is_stokers and self._load(loader, state)):
                self._seek(loader, had_state=state is not None, was_torchs=not is_stokers)
        elif is_pipeline(loader) and state is not None:
            loader.load_state_dict(state, self._strict)
            # Lightning counts a sized one's batches, and never asks for its end.
            is_unfinished = self._saved["is_over"] and not compat.reads_ahead(self._trainer)
            if is_unfinished and next(iter(loader), END) is not END:
                self._refuse(_CUT_PIPELINE)
        elif self._is_inside and is_stateful(loader) and state is not None and VERSION_KEY not in state:
            loader.load_state_dict(state)

    def _load(self, loader: DataLoader[Any], state: dict[str, Any]) -> bool:
        """False if the state is only another rank's, or is not that of the checkpoint's step."""
        trainer = self._trainer
        if checkpoints.is_absent(self._saved["generators"], trainer.global_rank, trainer.world_size):
            return checkpoints.follow_first_rank(loader, state)
        if not self._is_foreign:
            checkpoints.load(loader, state, strict=self._strict)
            return True
        try:
            loader.load_state_dict(state)
        except StateMismatch:
            return False
        if not self._is_inside:
            loader.load_state_dict(internals.bookmark_after_pass(loader)())
        return not self._is_inside or loader.batches_done == self._batches_of(loader)

    def _seek(self, loader: DataLoader[Any], *, had_state: bool, was_torchs: bool) -> None:
        epoch, batches = self._next_epoch(), self._batches_of(loader) if self._is_inside else 0
        is_lost = had_state and internals.carries_state(loader)
        if is_lost or not internals.seek(loader, epoch, batches, was_torchs=was_torchs):
            self._refuse(checkpoints.UNKNOWN_ORDER)

    def _next_epoch(self) -> int:
        """That of the next batch."""
        return self._trainer.current_epoch + (not self._is_inside and self._saved["moment"] != "epoch")

    def _batches_of(self, loader: DataLoader[Any]) -> int:
        """Those that it had given in its latest pass."""
        trainer = self._trainer
        done = compat.batches_done(trainer)
        if not done or compat.combining_mode(trainer) != "max_size_cycle" or compat.reads_ahead(trainer):
            return done
        return (done - 1) % _length(loader, done) + 1

    def _fit_batches_done(self, found: list[Any]) -> None:
        """With another batch size or number of ranks, the same samples are another count of batches."""
        trainer = self._trainer
        if (total := trainer.num_training_batches) == float("inf"):
            return
        if self._saved["is_over"] and self._saved["moment"] == "step":
            compat.set_batches_done(trainer, int(total))
        pick = min if compat.combining_mode(trainer) == "min_size" else max
        leader = pick(found, key=lambda each: _length(each, int(total)))
        if self._is_inside and isinstance(leader, DataLoader) and internals.is_recut(leader):
            done = len(leader) - (internals.batches_left(leader) or 0)
            compat.set_batches_done(trainer, min(done, int(total)))

    def _restore_rng(self) -> None:
        trainer, saved = self._trainer, self._saved
        # Persistent workers draw their seed from the trainer's RNG only when they start.
        for loader in persistent_validation_loaders(trainer) if saved["has_validation_workers"] else ():
            if not (saved["validation"] and isinstance(loader, DataLoader)):
                next(iter(loader), None)
        rng.restore(self._own("generators") or {}, trainer.strategy.root_device)


def _length(loader: Any, default: int) -> int:
    return default if (length := length_of(loader)) is None else length
