"""`StokerCallback`, for Lightning's Trainer."""

from __future__ import annotations

from stoker.integrations.versions import require

require("lightning", extra="lightning")

import copyreg
import warnings
import weakref
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES

from stoker.integrations import checkpoints, lightning_loops, loaders
from stoker.integrations.lightning_rebuild import mended
from stoker.loader.data_loader import DataLoader
from stoker.loader.iterator import LoaderIterator
from stoker.order import generators
from stoker.order.generators import GeneratorStates
from stoker.order.stored import is_stateful

__all__ = ["StokerCallback"]

_KEY = "stoker"


class StokerCallback(Callback):
    """Keeps a Stoker loader's options through Lightning's rebuild, and makes `fit(ckpt_path=...)` exact.

    Each checkpoint gets the position and the global generators of every rank.
    """

    def __init__(self) -> None:
        self._prepared: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._saved: dict[str, Any] | None = None  # from loading a checkpoint until training goes on
        self._has_foreign_checkpoint = False
        self._lag_at_end = 0
        self._generators_ahead: GeneratorStates = {}  # as the batch that was read ahead found them

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_prepared"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _prepared=weakref.WeakSet())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._saved, self._has_foreign_checkpoint = None, False
        connector = trainer._data_connector
        vars(connector)["_prepare_dataloader"] = partial(self._prepare, connector)

    def _prepare(self, connector: Any, dataloader: Any, shuffle: bool, mode: RunningStage) -> Any:
        prepare = partial(type(connector)._prepare_dataloader, connector, dataloader, shuffle, mode)
        if not isinstance(dataloader, DataLoader):
            return prepare()
        is_ready = loaders.is_dealt(dataloader.sampler) and mode != RunningStage.PREDICTING
        loader = dataloader if is_ready else mended(prepare(), dataloader)
        self._prepared.add(loader)
        return loader

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        ours = _training_loaders(trainer)
        if not ours:
            return
        is_over = lightning_loops.pass_is_over(trainer)
        unfinished = lightning_loops.unfinished_batches(trainer)
        lag = self._lag(trainer) + unfinished
        states = {
            number: loaders.state_after_pass(loader) if is_over else loader.state_dict(lag)
            for number, loader in ours.items()
        }
        own = (states, checkpoints.capture_generators(pl_module.device), self._generators_ahead)
        all_states, all_generators, all_ahead = zip(*checkpoints.from_all_ranks(own), strict=True)
        for number in ours:
            _loader_states(checkpoint)[number] = checkpoints.merged(each[number] for each in all_states)
        problems = [] if is_over else _problems(trainer, lag)
        for problem in problems:
            checkpoints.warn_at_saving(problem)
        checkpoint[_KEY] = {
            "loaders": list(ours),
            "moment": lightning_loops.moment(trainer),
            "is_over": is_over,
            "generators": list(all_generators),
            "generators_ahead": list(all_ahead),
            "reload_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
            "has_validation_workers": lightning_loops.has_validation_workers(trainer),
            "problems": problems,
        }

    def _before_fetch(self, trainer: Trainer) -> None:
        epoch_loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
        type(epoch_loop)._on_before_fetch(epoch_loop)
        reads_ahead = fetcher is not None and fetcher.length is None
        if reads_ahead and any(map(loaders.draws_from_trainer, _training_loaders(trainer).values())):
            self._generators_ahead = generators.capture()

    def _lag(self, trainer: Trainer) -> int:
        """Lightning reads a loader without a length one batch ahead."""
        fetcher = trainer.fit_loop._data_fetcher
        return self._lag_at_end if fetcher is None else len(getattr(fetcher, "batches", ()))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if _KEY not in checkpoint:
            self._has_foreign_checkpoint = True
            load = partial(_load_only_other_loaders, trainer)
            lightning_loops.replace_once(trainer.fit_loop, "_load_combined_loader_states", load)
            return
        # Lightning would load these too early, and not at all once estimated_stepping_batches has been read.
        fit_loop = checkpoint["loops"]["fit_loop"]
        saved = self._saved = {**checkpoint[_KEY], "states": fit_loop["state_dict"].pop("combined_loader")}
        scale = len(saved["generators"]) / trainer.world_size
        lightning_loops.settle_counters(fit_loop, saved["moment"], is_over=saved["is_over"], scale=scale)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved, self._saved, self._generators_ahead = self._saved, None, {}
        fit_loop = trainer.fit_loop
        fit_loop.epoch_loop.__dict__["_on_before_fetch"] = partial(self._before_fetch, trainer)
        if not _training_loaders(trainer):
            warnings.warn(
                "StokerCallback found no stoker.DataLoader among the training loaders.", stacklevel=2
            )
        elif self._has_foreign_checkpoint:
            checkpoints.warn_of_no_state("StokerCallback")
        if saved is None:
            return
        for problem in saved["problems"]:
            checkpoints.warn_inexact(problem)
        if len(saved["generators_ahead"]) == trainer.world_size:
            self._generators_ahead = saved["generators_ahead"][trainer.global_rank]
        _restore_loaders(trainer, saved, self._generators_ahead)
        fit_loop._last_train_dl_reload_epoch = saved["reload_epoch"]
        lightning_loops.go_on_from(trainer, saved["moment"])
        # Only once the other on_train_start hooks have made their draws.
        lightning_loops.replace_once(fit_loop, "on_advance_start", partial(_first_epoch, trainer, saved))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # For a checkpoint after fit(), when the fetcher is gone.
        self._lag_at_end = self._lag(trainer)
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = lightning_loops.pass_is_over(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._lag_at_end = self._lag(trainer)
        self._stop(trainer)  # Lightning calls no teardown hook after an exception

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop(trainer)

    def _stop(self, trainer: Trainer) -> None:
        vars(trainer._data_connector).pop("_prepare_dataloader", None)
        lightning_loops.undo_replacements(trainer)
        for loader in list(self._prepared):
            loader.close()


def _restore_loaders(trainer: Trainer, saved: dict[str, Any], generators_ahead: GeneratorStates) -> None:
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
        combined, fetcher = trainer.fit_loop._combined_loader, trainer.fit_loop._data_fetcher
        assert combined is not None and fetcher is not None
        for loader in combined.flattened:
            _set_sampler_epoch(loader, trainer.current_epoch)
        generators.restore(generators_ahead)
        iter(fetcher)


def _load_only_other_loaders(trainer: Trainer) -> None:
    """From a checkpoint that was written without the callback, whose states need not be Stoker's."""
    fit_loop, ours = trainer.fit_loop, _training_loaders(trainer)
    states = fit_loop._combined_loader_states_to_load
    if ours and len(states) != len(_stateful_loaders(trainer)):
        states = []
    fit_loop._combined_loader_states_to_load = [{} if n in ours else state for n, state in enumerate(states)]
    fit_loop._load_combined_loader_states()


def _first_epoch(trainer: Trainer, saved: dict[str, Any]) -> None:
    if saved["has_validation_workers"]:
        lightning_loops.start_validation_workers(trainer)
    device = trainer.lightning_module.device
    checkpoints.restore_generators(saved["generators"], trainer.global_rank, trainer.world_size, device)
    trainer.fit_loop.on_advance_start()


def _stateful_loaders(trainer: Trainer) -> list[Any]:
    """The training loaders whose state Lightning saves."""
    combined = trainer.fit_loop._combined_loader
    return [loader for loader in ([] if combined is None else combined.flattened) if is_stateful(loader)]


def _training_loaders(trainer: Trainer) -> dict[int, DataLoader[Any]]:
    """Stoker's, by their number among the stateful ones."""
    numbered = enumerate(_stateful_loaders(trainer))
    return {number: loader for number, loader in numbered if isinstance(loader, DataLoader)}


def _loader_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    states: list[dict[str, Any]] = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    return states


def _problems(trainer: Trainer, lag: int) -> list[str]:
    """Why a checkpoint taken now, inside an epoch, would not resume exactly."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    problems = []
    if lightning_loops.unfinished_batches(trainer):
        problems.append(
            "the checkpoint was taken inside a training step, which is done again with other noise. "
            "Save from on_train_batch_end or later."
        )
    if lightning_loops.has_partial_gradients(trainer):
        problems.append(
            "the checkpoint was taken between two optimizer steps, and Lightning does not save accumulated "
            "gradients. Save after a multiple of accumulate_grad_batches."
        )
    if not all(map(is_stateful, combined.flattened)):
        problems.append("one of the training loaders has no state. Make each a stoker.DataLoader.")
    forgets_ends = combined._mode == "max_size" or (combined._mode == "max_size_cycle" and lag)
    if len(combined.flattened) > 1 and forgets_ends:
        problems.append(
            f'a CombinedLoader in mode "{combined._mode}" does not save which of its loaders have ended. '
            'Use "min_size", or save at the end of an epoch.'
        )
    return problems


def _without_stokers_iterators(combined_iterator: Any) -> tuple[Any, ...]:
    """Lightning leaves only torch's iterators out when a running trainer is pickled."""
    state = combined_iterator.__getstate__()
    state["iterators"] = [None if isinstance(each, LoaderIterator) else each for each in state["iterators"]]
    return type(combined_iterator), (state["iterables"],), state


for _mode in _SUPPORTED_MODES.values():
    copyreg.pickle(_mode["iterator"], _without_stokers_iterators)
