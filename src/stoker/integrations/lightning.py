"""`StokerCallback`, for Lightning's Trainer."""

from __future__ import annotations

from stoker.device import rng
from stoker.integrations import require

require("lightning", extra="lightning")

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from stoker._compat import lightning as compat
from stoker._compat.torch import persistent_iterator
from stoker.checks import warn_user
from stoker.integrations import checkpoints, loaders
from stoker.integrations.checkpoints import ReadAheadRng
from stoker.integrations.fabric import repaired
from stoker.loader.data_loader import DataLoader
from stoker.loader.internals import draws_from_trainer, state_after_pass
from stoker.loader.iterator import LoaderIterator
from stoker.state.serialize import is_stateful

__all__ = ["StokerCallback"]

_KEY = "stoker"

compat.leave_out_of_pickles(LoaderIterator)


class StokerCallback(Callback):
    """A callback that makes `fit(ckpt_path=...)` exact, and keeps a loader's options when it is rebuilt.

    Each checkpoint gets the position and the global RNG state of every rank. The workers stop with the run.

    Args:
        It takes none.

    Example:
        trainer = lightning.Trainer(callbacks=[StokerCallback()])
        loader = stoker.DataLoader(dataset, batch_size=32, shuffle=True, seed=0)
        trainer.fit(module, loader, ckpt_path="last.ckpt")
    """

    def __init__(self) -> None:
        self._prepared: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._saved: dict[str, Any] | None = None  # from loading a checkpoint until training goes on
        self._has_foreign_checkpoint = False
        self._lag_at_end = 0
        self._read_ahead_rng = ReadAheadRng()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_prepared"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _prepared=weakref.WeakSet())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._saved, self._has_foreign_checkpoint = None, False
        compat.wrap_loader_preparation(trainer, self._prepare)

    def _prepare(self, given: Any, prepare: Callable[[], Any], is_predicting: bool) -> Any:
        if not isinstance(given, DataLoader):
            return prepare()
        is_ready = loaders.is_sharded(given.sampler) and not is_predicting
        loader = given if is_ready else repaired(prepare(), given)
        self._prepared.add(loader)
        return loader

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        ours = _our_loaders(trainer)
        if not ours:
            return
        is_over = compat.pass_is_over(trainer)
        lag = self._lag(trainer) + compat.unfinished_batches(trainer)
        states = {
            number: state_after_pass(loader) if is_over else loader.state_dict(lag)
            for number, loader in ours.items()
        }
        own = (states, rng.capture(pl_module.device), self._read_ahead_rng.states)
        all_states, rng_states, rng_states_ahead = zip(*checkpoints.from_all_ranks(own), strict=True)
        for number in ours:
            compat.loader_states(checkpoint)[number] = checkpoints.merged(each[number] for each in all_states)
        problems = [] if is_over else _problems(trainer, lag)
        for problem in problems:
            checkpoints.warn_at_saving(problem)
        checkpoint[_KEY] = {
            "loaders": list(ours),
            "moment": compat.moment(trainer),
            "is_over": is_over,
            "generators": list(rng_states),
            "generators_ahead": list(rng_states_ahead),
            "reload_epoch": compat.reload_epoch(trainer),
            "has_validation_workers": any(
                persistent_iterator(loader) is not None for loader in _persistent_validation_loaders(trainer)
            ),
            "problems": problems,
        }

    def _before_fetch(self, trainer: Trainer) -> None:
        if compat.reads_ahead(trainer) and any(map(draws_from_trainer, _our_loaders(trainer).values())):
            self._read_ahead_rng.record()

    def _lag(self, trainer: Trainer) -> int:
        lag = compat.batches_read_ahead(trainer)
        return self._lag_at_end if lag is None else lag

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if _KEY not in checkpoint:
            self._has_foreign_checkpoint = True
            compat.edit_loader_states(trainer, partial(_states_of_other_loaders, trainer))
            return
        # Lightning would load these too early, and not at all once estimated_stepping_batches has been read.
        saved = self._saved = {**checkpoint[_KEY], "states": compat.pop_loader_states(checkpoint)}
        scale = len(saved["generators"]) / trainer.world_size
        compat.rewrite_counters(checkpoint, saved["moment"], is_over=saved["is_over"], scale=scale)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved, self._saved, self._read_ahead_rng = self._saved, None, ReadAheadRng()
        compat.call_before_each_fetch(trainer, partial(self._before_fetch, trainer))
        if not _our_loaders(trainer):
            warn_user("StokerCallback found no stoker.DataLoader among the training loaders.")
        elif self._has_foreign_checkpoint:
            checkpoints.warn_of_no_state("StokerCallback")
        if saved is None:
            return
        for problem in saved["problems"]:
            checkpoints.warn_inexact(problem)
        ahead = checkpoints.of_rank(saved["generators_ahead"], trainer.global_rank, trainer.world_size)
        self._read_ahead_rng = ReadAheadRng(ahead)
        _restore_loaders(trainer, saved, self._read_ahead_rng)
        compat.set_reload_epoch(trainer, saved["reload_epoch"])
        compat.continue_from(trainer, saved["moment"])
        # Only once the other on_train_start hooks have made their draws.
        compat.call_before_next_epoch(trainer, partial(_restore_rng, trainer, saved))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # For a checkpoint after fit(), when Lightning has dropped what it read ahead.
        self._lag_at_end = self._lag(trainer)
        compat.remember_whether_pass_is_over(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._lag_at_end = self._lag(trainer)
        self.teardown(trainer, pl_module, "")  # Lightning does not after an exception

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        compat.remove_hooks(trainer)
        for loader in list(self._prepared):
            loader.close()


def _restore_loaders(trainer: Trainer, saved: dict[str, Any], read_ahead_rng: ReadAheadRng) -> None:
    """Load the states, and replace the iterator that Lightning has opened without them."""
    is_inside = not saved["is_over"] and saved["moment"] != "epoch"
    states = dict(enumerate(saved["states"]))
    for number, loader in enumerate(_stateful_loaders(trainer)):
        if number in saved["loaders"] and isinstance(loader, DataLoader):
            loader.load_state_dict(states[number])
        elif isinstance(loader, DataLoader):
            checkpoints.warn_of_no_state("these training loaders")
        elif is_inside and number in states and number not in saved["loaders"]:
            loader.load_state_dict(states[number])
    # At the start of any epoch but the first, Lightning opens another itself.
    if is_inside or (saved["moment"] == "epoch" and trainer.current_epoch == 0):
        for loader in compat.training_loaders(trainer):
            compat.set_sampler_epoch(loader, trainer.current_epoch)
        read_ahead_rng.swap_in()
        compat.reopen_training_loaders(trainer)
        read_ahead_rng.swap_out()


def _states_of_other_loaders(trainer: Trainer, states: list[Any]) -> list[Any]:
    """From a checkpoint that was written without the callback, whose states need not be Stoker's."""
    ours = _our_loaders(trainer)
    if ours and len(states) != len(_stateful_loaders(trainer)):
        return []
    return [{} if number in ours else state for number, state in enumerate(states)]


def _restore_rng(trainer: Trainer, saved: dict[str, Any]) -> None:
    if saved["has_validation_workers"]:
        # Persistent workers draw their seed from the trainer's RNG only when they start.
        compat.set_up_validation_loaders(trainer)
        for loader in _persistent_validation_loaders(trainer):
            next(iter(loader), None)
    states = checkpoints.of_rank(saved["generators"], trainer.global_rank, trainer.world_size)
    rng.restore(states, trainer.lightning_module.device)


def _persistent_validation_loaders(trainer: Trainer) -> list[Any]:
    return [each for each in compat.validation_loaders(trainer) if getattr(each, "persistent_workers", False)]


def _stateful_loaders(trainer: Trainer) -> list[Any]:
    """The training loaders whose state Lightning saves."""
    return list(filter(is_stateful, compat.training_loaders(trainer)))


def _our_loaders(trainer: Trainer) -> dict[int, DataLoader[Any]]:
    """Stoker's training loaders, by their number among the stateful ones."""
    numbered = enumerate(_stateful_loaders(trainer))
    return {number: loader for number, loader in numbered if isinstance(loader, DataLoader)}


def _problems(trainer: Trainer, lag: int) -> list[str]:
    """Why a checkpoint taken now, inside an epoch, would not resume exactly."""
    all_loaders, mode = compat.training_loaders(trainer), compat.combining_mode(trainer)
    problems = []
    if compat.unfinished_batches(trainer):
        problems.append(
            "the checkpoint was taken inside a training step, which is done again with other random numbers. "
            "Save from on_train_batch_end or later."
        )
    if compat.has_partial_gradients(trainer):
        problems.append(
            "the checkpoint was taken between two optimizer steps, and Lightning does not save accumulated "
            "gradients. Save after a multiple of accumulate_grad_batches."
        )
    if not all(map(is_stateful, all_loaders)):
        problems.append("one of the training loaders has no state. Make each a stoker.DataLoader.")
    if len(all_loaders) > 1 and (mode == "max_size" or (mode == "max_size_cycle" and lag)):
        problems.append(
            f'a CombinedLoader in mode "{mode}" does not save which of its loaders have ended. '
            'Use "min_size", or save at the end of an epoch.'
        )
    return problems
