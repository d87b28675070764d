"""What Stoker needs of Lightning's loops and of Fabric beyond their documented names.

Left alone, the loops work out from their counters where a checkpoint was taken. They then skip a validation
that was due, run an empty epoch or a stray batch after an epoch's last one, and count an epoch that
`max_steps` cut short as done. `moment`, `rewrite_counters` and `continue_from` prevent that.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from lightning.fabric import Fabric
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES

# What had last happened: a training step, the validation after it, all that belongs to a batch, an epoch.
Moment = Literal["step", "validation", "batch", "epoch"]

_COUNTERS = ("ready", "started", "processed", "completed")

# Loaders


def set_sampler_epoch(loader: object, epoch: int) -> None:
    """As Lightning does before each epoch, which leaves the dataset alone."""
    _set_sampler_epoch(loader, epoch)


def loader_inside(fabric_wrapper: Any) -> Any:
    return fabric_wrapper._dataloader


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def validation_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else combined.flattened


def set_up_validation_loaders(trainer: Trainer) -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def combining_mode(trainer: Trainer) -> str | None:
    """The mode of the `CombinedLoader` around the training loaders."""
    combined = trainer.fit_loop._combined_loader
    return None if combined is None else combined._mode


def reload_epoch(trainer: Trainer) -> float:
    """The epoch from which `reload_dataloaders_every_n_epochs` counts."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_reload_epoch(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def reads_ahead(trainer: Trainer) -> bool:
    """Lightning reads a loader without a length one batch ahead."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and fetcher.length is None


def batches_read_ahead(trainer: Trainer) -> int | None:
    """None once `fit` has ended."""
    fetcher = trainer.fit_loop._data_fetcher
    return None if fetcher is None else len(getattr(fetcher, "batches", ()))


def reopen_training_loaders(trainer: Trainer) -> None:
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    iter(fetcher)


def leave_out_of_pickles(iterator_class: type) -> None:
    """When a running trainer is pickled, Lightning leaves out only torch's iterators."""

    def reduce(combined_iterator: Any) -> tuple[Any, ...]:
        state = combined_iterator.__getstate__()
        state["iterators"] = [
            None if isinstance(each, iterator_class) else each for each in state["iterators"]
        ]
        return type(combined_iterator), (state["iterables"],), state

    for mode in _SUPPORTED_MODES.values():
        copyreg.pickle(mode["iterator"], reduce)


# Where the training loop is


def unfinished_batches(trainer: Trainer) -> int:
    """1 inside a training step, which a resume does again."""
    counts: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return int(counts.ready - counts.processed)


def pass_is_over(trainer: Trainer) -> bool:
    """The data may also end before the length or the limit that Lightning counts to."""
    fetcher = trainer.fit_loop._data_fetcher
    has_ended = trainer.fit_loop.epoch_loop._num_ready_batches_reached() or bool(fetcher and fetcher.done)
    return has_ended and not unfinished_batches(trainer)


def remember_whether_pass_is_over(trainer: Trainer) -> None:
    """So that `pass_is_over` stays right once `fit` has ended."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = pass_is_over(trainer)


def has_partial_gradients(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def moment(trainer: Trainer) -> Moment:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    if epochs.started == epochs.processed and (pass_is_over(trainer) or not batches.ready):
        return "epoch"
    # on_train_batch_start has returned -1
    was_skipped = batches.started < batches.processed and pass_is_over(trainer)
    if batches.completed < batches.processed and not was_skipped:
        return "step"
    return "validation" if trainer.validating else "batch"


# Checkpoints


def loader_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """The checkpoint's own list, with a state for each training loader that has one."""
    states: list[dict[str, Any]] = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    return states


def pop_loader_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    states: list[dict[str, Any]] = checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader")
    return states


def rewrite_counters(checkpoint: dict[str, Any], at: Moment, *, is_over: bool, scale: float) -> None:
    """Rewrite saved counters to one of two plain cases: between epochs, or between two batches of one.

    `scale` is the saved world size over the present one.
    """
    fit_loop = checkpoint["loops"]["fit_loop"]
    for epochs in fit_loop["epoch_progress"].values():
        begun = epochs["started"]
        ended = begun if at == "epoch" else begun - 1
        epochs.update(ready=begun, started=begun, processed=ended, completed=ended)
    batches = fit_loop["epoch_loop.batch_progress"]
    done = 0 if at == "epoch" else int(batches["current"]["processed"] * scale)
    batches["current"] = dict.fromkeys(_COUNTERS, done)
    batches["total"] = dict.fromkeys(_COUNTERS, batches["total"]["processed"])
    batches["is_last_batch"] = is_over and at != "epoch"


def continue_from(trainer: Trainer, at: Moment) -> None:
    """After `rewrite_counters`, and before the first epoch of the resumed run."""
    fit_loop = trainer.fit_loop
    epoch_loop, val_loop = fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop
    val_loop.on_iteration_done()  # no longer restarting: an interrupted validation is done again whole
    if at == "epoch":
        fit_loop.on_iteration_done()
        epoch_loop.on_iteration_done()
        return
    # The first turn of the batch loop is what remained of the saved one.
    val_loop._has_run = False
    _skip_once(epoch_loop, "advance")
    if at == "batch":
        _skip_once(epoch_loop, "on_advance_end")
    epoch_loop._skip_next_val = at == "validation"


# Hooks. Each replaces a method on one object, and `remove_hooks` puts back those of a Trainer.


def wrap_loader_preparation(trainer: Trainer, hook: Callable[[Any, Callable[[], Any], bool], Any]) -> None:
    """`hook(loader, prepare, is_predicting)` gives the loader to run. `prepare()` gives Lightning's own."""
    connector = trainer._data_connector
    vars(connector)["_prepare_dataloader"] = partial(_prepare_with_hook, connector, hook)


def _prepare_with_hook(connector: Any, hook: Any, dataloader: Any, shuffle: bool, mode: RunningStage) -> Any:
    prepare = partial(type(connector)._prepare_dataloader, connector, dataloader, shuffle, mode)
    return hook(dataloader, prepare, mode == RunningStage.PREDICTING)


def call_before_each_fetch(trainer: Trainer, hook: Callable[[], None]) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop.__dict__["_on_before_fetch"] = partial(_before_fetch, epoch_loop, hook)


def _before_fetch(epoch_loop: Any, hook: Callable[[], None]) -> None:
    type(epoch_loop)._on_before_fetch(epoch_loop)
    hook()


def call_before_next_epoch(trainer: Trainer, hook: Callable[[], None]) -> None:
    """Once: after every `on_train_start`, and before any `on_train_epoch_start`."""
    _call_once_before(trainer.fit_loop, "on_advance_start", hook)


def edit_loader_states(trainer: Trainer, edit: Callable[[list[Any]], list[Any]]) -> None:
    """Once, just before Lightning loads a checkpoint's states into the training loaders."""
    fit_loop = trainer.fit_loop

    def hook() -> None:
        fit_loop._combined_loader_states_to_load = edit(fit_loop._combined_loader_states_to_load)

    _call_once_before(fit_loop, "_load_combined_loader_states", hook)


def remove_hooks(trainer: Trainer) -> None:
    vars(trainer._data_connector).pop("_prepare_dataloader", None)
    for method in ("on_advance_start", "_load_combined_loader_states"):
        vars(trainer.fit_loop).pop(method, None)
    for method in ("advance", "on_advance_end", "_on_before_fetch"):
        trainer.fit_loop.epoch_loop.__dict__.pop(method, None)


def wrap_fabric_load(fabric: Fabric, hook: Callable[..., dict[str, Any]]) -> None:
    """`fabric.load(...)` then calls `hook(load, ...)`, where `load` is Fabric's own."""
    vars(fabric)["load"] = partial(hook, partial(type(fabric).load, fabric))


def _call_once_before(loop: object, method: str, hook: Callable[[], None]) -> None:
    def call() -> None:
        del vars(loop)[method]
        hook()
        getattr(loop, method)()

    vars(loop)[method] = call


def _skip_once(loop: object, method: str) -> None:
    vars(loop)[method] = lambda *_: delattr(loop, method)
