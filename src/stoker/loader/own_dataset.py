"""The state of the dataset object in the trainer: the one that is read, or the one that new workers copy."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stoker.fetch import hugging_face
from stoker.fetch.lazy import LazyDataset
from stoker.loader.config import Config
from stoker.order import spent
from stoker.order.checkpoint import Checkpoint
from stoker.order.dataset_epoch import put_at, takes_epoch
from stoker.order.lanes import Lane
from stoker.order.stored import Frozen, freeze, thaw
from stoker.order.warn import warn_user


def is_read_here(config: Config) -> bool:
    return config.is_stateful and config.shared_dataset is not None


def live_state(config: Config) -> Frozen | None:
    """Of a dataset that is read in this process."""
    return _state(config.shared_dataset, config)


def template_state(config: Config) -> Frozen | None:
    """Of a dataset that only worker processes read."""
    if not config.is_stateful or is_read_here(config) or isinstance(config.dataset, LazyDataset):
        return None
    try:
        return _state(config.dataset, config)
    except Exception:
        return None  # torchdata asks only inside workers, and some datasets can answer only there


def restore(saved: Checkpoint, config: Config) -> bool:
    """Load now, so that what the trainer does to the dataset before its next epoch is not overwritten.

    True if the dataset shows the state from now on. Some do so only once they are iterated.
    """
    if not is_read_here(config):
        _restore_template(saved.template, config)
        return False
    if not saved.mark.lanes:
        return _load(saved.template, config)
    snapshot = saved.mark.lanes[0].snapshot
    is_midway = config.is_stream and saved.is_open and not snapshot.drained
    return not is_midway and _load(snapshot.state, config)


def at_epoch(lane: Lane, config: Config, epoch: int | None) -> Lane:
    """A lane carried over from inside a saved epoch, with the epoch that the trainer has set since."""
    if epoch is None or not takes_epoch(config.shared_dataset):
        return lane
    shows_load = _load(lane.opening.state, config)
    put_at(config.shared_dataset, epoch)
    return Lane(replace(lane.opening, state=live_state(config))) if shows_load else lane


def up_to_date(lane: Lane, config: Config) -> Lane:
    """With what the trainer has done to the dataset since the last batch was loaded."""
    latest = lane.latest
    if not (latest and latest.state) or hugging_face.is_stream(config.dataset):
        return lane
    others = thaw(latest.state) if config.is_stream else {}
    if latest.count != lane.count and ("iterator" in others or config.snapshot_every != "auto"):
        return lane
    state = freeze({**others, "dataset": config.shared_dataset.state_dict()})
    if config.snapshot_every == "auto":  # nothing is replayed from here, and their age would show the timing
        latest = replace(latest, generators={})
    return lane._replace(latest=replace(latest, state=state, count=lane.count, digest=lane.digest))


def _load(state: Frozen | None, config: Config) -> bool:
    if state is None or hugging_face.is_stream(config.dataset) or "dataset" not in (states := thaw(state)):
        return False
    loaded, before = freeze({"dataset": states["dataset"]}), live_state(config)
    config.shared_dataset.load_state_dict(states["dataset"])
    shown = live_state(config)
    return shown is not None and (shown == loaded or shown != before or not config.is_stream)


def _restore_template(saved: Frozen | None, config: Config) -> None:
    """Only where needed: the dataset may open files as it loads, or keep the state for every new worker."""
    dataset, present = config.dataset, saved and template_state(config)
    if not saved or not present or _essence(saved, dataset) == _essence(present, dataset):
        return
    dataset.load_state_dict(thaw(saved)["dataset"])
    if template_state(config) == present:
        warn_user(
            "The dataset's state in the trainer differs from the saved one, and load_state_dict did not "
            "change it, so new workers may not start as the saved run's did. Build the dataset as it was."
        )


def _essence(state: Frozen, dataset: Any) -> object:
    """Without the epoch, if `set_epoch` looks after that."""
    has_epoch = takes_epoch(dataset)
    return state.objects, [field for field in spent.fields(state) if not (has_epoch and _is_epoch(field[0]))]


def _is_epoch(name: str) -> bool:
    return name.lstrip("_").removeprefix("current_") == "epoch"


def _state(dataset: Any, config: Config) -> Frozen | None:
    if hugging_face.is_stream(dataset) or (config.is_stream and config.snapshot_every is None):
        return None
    return freeze({"dataset": dataset.state_dict()})
