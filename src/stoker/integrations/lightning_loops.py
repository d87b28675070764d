"""Making Lightning's loops go on from exactly where a checkpoint was taken.

Left alone, they work that place out from their counters. They then skip a validation that was due, run an
empty epoch or a stray batch after an epoch's last one, and count an epoch that `max_steps` cut short as done.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from lightning.pytorch import Trainer

# What had last happened: a training step, the validation after it, all that belongs to a batch, an epoch.
Moment = Literal["step", "validation", "batch", "epoch"]

_COUNTERS = ("ready", "started", "processed", "completed")


def unfinished_batches(trainer: Trainer) -> int:
    """1 inside a training step, which a resume does again."""
    counts: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return int(counts.ready - counts.processed)


def pass_is_over(trainer: Trainer) -> bool:
    """The data may also end before the length or the limit that Lightning counts to."""
    fetcher = trainer.fit_loop._data_fetcher
    has_ended = trainer.fit_loop.epoch_loop._num_ready_batches_reached() or bool(fetcher and fetcher.done)
    return has_ended and not unfinished_batches(trainer)


def has_partial_gradients(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def moment(trainer: Trainer) -> Moment:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    if epochs.started == epochs.processed and (pass_is_over(trainer) or not batches.ready):
        return "epoch"
    if batches.completed < batches.processed and not pass_was_skipped(trainer):
        return "step"
    return "validation" if trainer.validating else "batch"


def pass_was_skipped(trainer: Trainer) -> bool:
    """`on_train_batch_start` returned -1."""
    counts: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(counts.started < counts.processed) and pass_is_over(trainer)


def settle_counters(fit_loop: dict[str, Any], at: Moment, *, is_over: bool, scale: float) -> None:
    """Rewrite saved counters to one of two plain cases: between epochs, or between two batches of one.

    `scale` is the saved world size over the present one.
    """
    for epochs in fit_loop["epoch_progress"].values():
        begun = epochs["started"]
        ended = begun if at == "epoch" else begun - 1
        epochs.update(ready=begun, started=begun, processed=ended, completed=ended)
    batches = fit_loop["epoch_loop.batch_progress"]
    done = 0 if at == "epoch" else int(batches["current"]["processed"] * scale)
    batches["current"] = dict.fromkeys(_COUNTERS, done)
    batches["total"] = dict.fromkeys(_COUNTERS, batches["total"]["processed"])
    batches["is_last_batch"] = is_over and at != "epoch"


def go_on_from(trainer: Trainer, at: Moment) -> None:
    """After `settle_counters`, and before the first epoch of the resumed run."""
    fit_loop = trainer.fit_loop
    epoch_loop, val_loop = fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop
    val_loop.on_iteration_done()  # no longer restarting: an interrupted validation is done again whole
    if at == "epoch":
        fit_loop.on_iteration_done()
        epoch_loop.on_iteration_done()
        return
    # The first turn of the batch loop is what remained of the saved one.
    val_loop._has_run = False
    replace_once(epoch_loop, "advance", _nothing)
    if at == "batch":
        replace_once(epoch_loop, "on_advance_end", _nothing)
    epoch_loop._skip_next_val = at == "validation"


def start_validation_workers(trainer: Trainer) -> None:
    """Persistent workers draw their seed from the trainer's generator only when they start."""
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating = True
    val_loop.setup_data()
    trainer.training = True
    for loader in _persistent_validation_loaders(trainer):
        next(iter(loader), None)


def has_validation_workers(trainer: Trainer) -> bool:
    return any(loader._iterator is not None for loader in _persistent_validation_loaders(trainer))


def _persistent_validation_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    loaders = [] if combined is None else combined.flattened
    return [loader for loader in loaders if getattr(loader, "persistent_workers", False)]


def replace_once(loop: object, method: str, stand_in: Callable[..., None]) -> None:
    def call(*args: Any) -> None:
        del vars(loop)[method]
        stand_in(*args)

    vars(loop)[method] = call


def undo_replacements(trainer: Trainer) -> None:
    for method in ("on_advance_start", "_load_combined_loader_states"):
        trainer.fit_loop.__dict__.pop(method, None)
    for method in ("advance", "on_advance_end", "_on_before_fetch"):
        trainer.fit_loop.epoch_loop.__dict__.pop(method, None)


def _nothing(*args: Any) -> None:
    pass
