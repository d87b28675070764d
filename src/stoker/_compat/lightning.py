"""What Stoker needs of Lightning's loops beyond their documented names.

Left alone, the loops work out from their counters where a checkpoint was taken. They then skip a validation
that was due, run an empty epoch or a stray batch after an epoch's last one, and count an epoch that
`max_steps` cut short as done. `moment`, `rewrite_counters` and `continue_from` prevent that.

It imports neither `lightning` nor `pytorch_lightning`, and serves both.
"""

from __future__ import annotations

import copyreg
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from stoker._compat.names import require_names

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# What had last happened: a training step, the validation after it, all that belongs to a batch, an epoch.
Moment = Literal["step", "validation", "batch", "epoch"]

_COUNTERS = ("ready", "started", "processed", "completed")
_NAMES = {
    "trainer.trainer:Trainer": "_active_loop fit_loop",
    "trainer.connectors.data_connector:_DataConnector": "_prepare_dataloader",
    "loops.fit_loop:_FitLoop": "_combined_loader _combined_loader_states_to_load _data_fetcher "
    "_last_train_dl_reload_epoch _load_combined_loader_states epoch_loop epoch_progress on_advance_start "
    "on_iteration_done reset restarting run setup_data",
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector": "_callback_metrics",
    "loops.training_epoch_loop:_TrainingEpochLoop": "_num_ready_batches_reached _should_accumulate "
    "_should_check_val_fx _skip_next_val advance batch_progress on_advance_end on_run_start "
    "update_lr_schedulers val_loop",
    "loops.evaluation_loop:_EvaluationLoop": "_combined_loader _has_run _last_val_dl_reload_epoch run "
    "setup_data",
    "loops.fetchers:_PrefetchDataFetcher": "batches done fetched length reset",
    "utilities.combined_loader": "_SUPPORTED_MODES",
    "utilities.combined_loader:CombinedLoader": "_iterator _mode",
    "utilities.combined_loader:_MaxSizeCycle": "_consumed",
}


def check_names(package: str) -> None:
    require_names(package, _NAMES)


# Loaders


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def validation_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else combined.flattened


def set_up_training_loaders(trainer: Trainer, reload_epoch: float | None) -> None:
    with _in_reload_epoch(trainer, reload_epoch):
        trainer.fit_loop.setup_data()


def set_up_validation_loaders(trainer: Trainer, reload_epoch: float | None = None) -> None:
    trainer.validating = True
    with _in_reload_epoch(trainer, reload_epoch):
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def drop_validation_loaders(trainer: Trainer) -> None:
    """The next validation asks for them again."""
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


def _in_reload_epoch(trainer: Trainer, epoch: float | None) -> AbstractContextManager[None]:
    """Between two reloads, a hook that reads `current_epoch` has to give the loader of the last one."""
    every = vars(trainer)["reload_dataloaders_every_n_epochs"]
    if epoch is None or trainer.current_epoch - epoch >= every:
        return nullcontext()
    return _in_epoch(trainer, int(epoch))


@contextmanager
def _in_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    counts = trainer.fit_loop.epoch_progress.current
    present, counts.completed = counts.completed, epoch
    try:
        yield
    finally:
        counts.completed = present


def combining_mode(trainer: Trainer) -> str:
    """The mode of the `CombinedLoader` around the training loaders."""
    combined: Any = trainer.fit_loop._combined_loader
    return str(combined._mode)


def cycled_loaders(trainer: Trainer) -> list[bool]:
    """In mode "max_size_cycle", whether each training loader has reached its end in this epoch."""
    combined: Any = trainer.fit_loop._combined_loader
    return list(getattr(combined._iterator, "_consumed", ()))


def reload_epochs(trainer: Trainer) -> tuple[float, float]:
    """From which `reload_dataloaders_every_n_epochs` counts, for training and for validation."""
    fit_loop = trainer.fit_loop
    return fit_loop._last_train_dl_reload_epoch, fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def set_reload_epochs(trainer: Trainer, training: float, validation: float | None) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = training
    if validation is not None:
        trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch = validation


def reads_ahead(trainer: Trainer) -> bool:
    """Lightning reads one batch ahead where an epoch has no length."""
    combined: Any = trainer.fit_loop._combined_loader
    return bool((min if combined._mode == "min_size" else max)(combined.limits) == math.inf)


def holds_batch_ahead(trainer: Trainer) -> bool:
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def fetches(trainer: Trainer) -> tuple[int, int] | None:
    """Of the running loop, if any: the batches that it has fetched, and those that it holds ahead."""
    fetcher = getattr(trainer._active_loop, "_data_fetcher", None)
    return None if fetcher is None else (fetcher.fetched, len(getattr(fetcher, "batches", ())))


def will_open_loaders(trainer: Trainer) -> bool:
    """At the start of an epoch. The first one uses the iterators that were opened with the loaders."""
    return trainer.current_epoch > 0 and not trainer.fit_loop.epoch_loop.restarting


def reopen_training_loaders(trainer: Trainer, ended: list[bool]) -> None:
    """`ended` says which have reached their end in this epoch: those start again, or else give None."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    combined = fetcher.combined_loader
    loaders = list(combined.flattened)
    if any(ended) and combined._mode == "max_size":
        combined.flattened[:] = [
            () if has_ended else each for each, has_ended in zip(loaders, ended, strict=True)
        ]

    def put_back() -> None:
        combined.flattened[:] = loaders
        if any(ended) and combined._mode == "max_size_cycle":
            combined._iterator._consumed = list(ended)

    _Hook(fetcher, "reset", before=put_back, once=True)  # between opening and reading ahead
    iter(fetcher)


def drop_loader_states(trainer: Trainer) -> None:
    """Those that Lightning has taken from a checkpoint, and would load."""
    trainer.fit_loop._combined_loader_states_to_load = []


def leave_out_of_pickles(package: str, iterator_class: tuple[type, ...]) -> None:
    """When a running trainer is pickled, Lightning leaves out only torch's iterators."""

    def reduce(combined_iterator: Any) -> tuple[Any, ...]:
        state = combined_iterator.__getstate__()
        state["iterators"] = [
            None if isinstance(each, iterator_class) else each for each in state["iterators"]
        ]
        return type(combined_iterator), (state["iterables"],), state

    for mode in import_module(f"{package}.utilities.combined_loader")._SUPPORTED_MODES.values():
        copyreg.pickle(mode["iterator"], reduce)


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal at which Lightning saves a checkpoint and has Slurm queue the job again."""
    environment: Any = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


# Where the training loop is


def batches_done(trainer: Trainer) -> int:
    """The finished training steps of this epoch."""
    counts: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return int(counts.processed)


def set_batches_done(trainer: Trainer, done: int) -> None:
    vars(trainer.fit_loop.epoch_loop.batch_progress.current).update(dict.fromkeys(_COUNTERS, done))


def is_in_epoch(trainer: Trainer) -> bool:
    """The loop over an epoch's batches has begun, and has not ended but by an exception."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return bool(epochs.started > epochs.processed)


def pass_is_over(trainer: Trainer) -> bool:
    """Between steps. The data may also end before the length or the limit that Lightning counts to."""
    fetcher = trainer.fit_loop._data_fetcher
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached() or bool(fetcher and fetcher.done)


def has_partial_gradients(trainer: Trainer) -> bool:
    """Between steps, and under automatic optimization."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def validates_only_to_stop(trainer: Trainer) -> bool:
    """As a validation begins: it is not due, and comes only since someone has set `should_stop`."""
    if not trainer.should_stop:
        return False
    fetcher: Any = trainer.fit_loop._data_fetcher
    trainer.should_stop = False
    is_due = trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)
    trainer.should_stop = True
    return not is_due


def logged_metrics(trainer: Trainer) -> dict[str, Any]:
    """The trainer's own `callback_metrics`. That property may first reduce them over all ranks."""
    return trainer._logger_connector._callback_metrics


def owes_plateau_step(trainer: Trainer) -> bool:
    """In `on_train_epoch_end`, after which Lightning steps the schedulers that follow a metric."""
    epochs: Any = trainer.fit_loop.epoch_progress.total
    return epochs.completed < epochs.processed and trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def step_plateau_schedulers(trainer: Trainer) -> None:
    """For the epoch before the current one."""
    with _in_epoch(trainer, trainer.current_epoch - 1):
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def moment(trainer: Trainer) -> Moment:
    """Between steps."""
    batches = vars(trainer.fit_loop.epoch_loop.batch_progress.current)
    return _moment(is_in_epoch(trainer), batches, pass_is_over(trainer), trainer.validating)


def _moment(is_inside: bool, batches: dict[str, int], is_over: bool, is_validating: bool) -> Moment:
    if not is_inside and (is_over or not batches["ready"]):
        return "epoch"
    was_skipped = batches["started"] < batches["processed"] and is_over  # on_train_batch_start returned -1
    if batches["completed"] < batches["processed"] and not was_skipped:
        return "step"
    return "validation" if is_validating else "batch"


# A checkpoint's counters


def counters_in(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's own dict, which Lightning loads. None if it is from before any epoch."""
    counters: dict[str, Any] | None = checkpoint.get("loops", {}).get("fit_loop")
    return counters if counters and counters["epoch_progress"]["total"]["ready"] else None


def set_loader_states(checkpoint: dict[str, Any], states: list[dict[str, Any]]) -> None:
    """One for each training loader that has one."""
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


def pop_loader_states(counters: dict[str, Any]) -> list[dict[str, Any]]:
    states: list[dict[str, Any]] = counters["state_dict"].pop("combined_loader", [])
    return states


def saved_moment(trainer: Trainer, counters: dict[str, Any]) -> tuple[Moment, bool, int]:
    """From Lightning's counters alone: the moment, whether the pass is over, and the steps to do again."""
    epochs, progress = counters["epoch_progress"]["current"], counters["epoch_loop.batch_progress"]
    batches, is_inside = progress["current"], epochs["started"] > epochs["processed"]
    is_last = progress["is_last_batch"] or batches["ready"] >= trainer.num_training_batches
    is_over = (is_last and batches["ready"] == batches["processed"]) or epochs["ready"] > epochs["started"]
    redone = 0 if is_over else batches["processed"] % trainer.accumulate_grad_batches
    return "batch" if redone else _moment(is_inside, batches, is_over, False), is_over, redone


def rewrite_counters(counters: dict[str, Any], at: Moment, *, is_over: bool, redone: int) -> None:
    """Rewrite them to one of two plain cases: between epochs, or between two batches of one."""
    for epochs in counters["epoch_progress"].values():
        begun = epochs["started"]
        ended = begun if at == "epoch" else begun - 1
        epochs.update(ready=begun, started=begun, processed=ended, completed=ended)
    batches = counters["epoch_loop.batch_progress"]
    done = 0 if at == "epoch" else batches["current"]["processed"] - redone
    batches["current"] = dict.fromkeys(_COUNTERS, done)
    batches["total"] = dict.fromkeys(_COUNTERS, batches["total"]["processed"] - redone)
    batches["is_last_batch"] = is_over and at != "epoch"


def load_counters(trainer: Trainer, counters: dict[str, Any]) -> None:
    trainer.fit_loop.load_state_dict(counters)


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
    # While it is restarting, the fit loop would not step those schedulers at this epoch's end.
    _Hook(epoch_loop, "advance", before=fit_loop.on_iteration_done, once=True, skips=True)
    if at == "batch":
        _Hook(epoch_loop, "on_advance_end", once=True, skips=True)
    # With larger batches the count may have been fitted to 0, which Lightning takes for a full interval.
    epoch_loop._skip_next_val = at == "validation" or (at == "step" and not batches_done(trainer))


# Hooks, where a callback has none. Each hides a method of one object until `remove_hooks`.

Event = Literal[
    "fitting",
    "first opening",  # the training loaders are new, and would get their states and be opened
    "reading counters",  # they are open
    "epoch start hooks",  # after every `on_train_start`
    "batch loop",  # at whose start the loaders are opened again
    "step",  # which begins with its fetch
    "validation",  # which begins by opening its loaders
]


def call_before(trainer: Trainer, event: Event, hook: Callable[[], None], *, once: bool = False) -> None:
    _Hook(*_methods(trainer)[event], before=hook, once=once)


def wrap_loader_preparation(trainer: Trainer, hook: Callable[[Any, Callable[[], Any], Any], Any]) -> None:
    """`hook(loader, prepare, stage)` gives the loader to run. `prepare()` gives Lightning's own.

    In a version that lacks the method this does nothing, as the run may have no loader of Stoker's.
    """
    connector = getattr(trainer, "_data_connector", None)
    if hasattr(connector, "_prepare_dataloader"):
        _Preparation(connector, hook)


def remove_hooks(trainer: Trainer) -> None:
    fit_loop = trainer.fit_loop
    for owner in (trainer._data_connector, fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        for name in [name for name, value in vars(owner).items() if isinstance(value, _Hook)]:
            delattr(owner, name)


def _methods(trainer: Trainer) -> dict[Event, tuple[object, str]]:
    fit_loop = trainer.fit_loop
    return {
        "fitting": (fit_loop, "run"),
        "first opening": (fit_loop, "_load_combined_loader_states"),
        "reading counters": (fit_loop, "reset"),
        "epoch start hooks": (fit_loop, "on_advance_start"),
        "batch loop": (fit_loop.epoch_loop, "on_run_start"),
        "step": (fit_loop.epoch_loop, "advance"),
        "validation": (fit_loop.epoch_loop.val_loop, "run"),
    }


class _Hook:
    """Stands in for a method on one object. A pickled trainer gets the method back."""

    def __init__(
        self,
        owner: object,
        name: str,
        *,
        before: Callable[[], None] | None = None,
        once: bool = False,
        skips: bool = False,
    ) -> None:
        self._owner, self._name, self._method = owner, name, getattr(owner, name)
        self._before, self._once, self._skips = before, once, skips
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._once and isinstance(self._method, _Hook):
            setattr(self._owner, self._name, self._method)
        elif self._once:
            delattr(self._owner, self._name)
        if self._before:
            self._before()
        return None if self._skips else self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)


class _Preparation(_Hook):
    """Stands in for the method with which Lightning prepares a loader, and hands the call to a hook."""

    def __init__(self, connector: object, hook: Callable[[Any, Callable[[], Any], Any], Any]) -> None:
        vars(connector).pop("_prepare_dataloader", None)  # of a run that Ctrl-C or an error cut short
        super().__init__(connector, "_prepare_dataloader")
        self._hook = hook

    def __call__(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        return self._hook(loader, partial(self._method, loader, *args, **kwargs), kwargs.get("mode"))
