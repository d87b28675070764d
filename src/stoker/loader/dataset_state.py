"""The state of the dataset object in the trainer: the one that is read, or the one that new workers copy."""

from __future__ import annotations

from dataclasses import replace

from stoker.checks import warn_user
from stoker.fetch.lazy import LazyDataset
from stoker.loader.config import Config
from stoker.state.inner import InnerState
from stoker.state.progress import WorkerState
from stoker.state.serialize import Serialized, deserialize, serialize
from stoker.state.user_states import LoadedState, state_if_opened, without_epoch


def is_read_here(config: Config) -> bool:
    return config.is_stateful and config.shared_dataset is not None


def live(config: Config) -> Serialized | None:
    """Of a dataset that is read in this process."""
    if not config.saves_dataset:
        return None
    dataset = config.shared_dataset
    return state_if_opened(dataset) if config.is_iterable else serialize({"dataset": dataset.state_dict()})


def template(config: Config) -> Serialized | None:
    """Of a dataset that only worker processes read."""
    if not config.saves_dataset or is_read_here(config) or isinstance(config.dataset, LazyDataset):
        return None
    return state_if_opened(config.dataset)


def load(state: Serialized | None, config: Config) -> LoadedState | None:
    """Give a state to the dataset that is read here. None if that has to wait until it is iterated."""
    states = deserialize(state) if state else {}
    if "dataset" not in states or live(config) is None:
        return None
    given = serialize({"dataset": states["dataset"]})
    config.shared_dataset.load_state_dict(states["dataset"])
    return LoadedState(given, live(config))


def load_template(saved: Serialized | None, config: Config) -> None:
    """Only where needed: the dataset may open files as it loads, or keep the state for every new worker."""
    dataset, present = config.dataset, saved and template(config)
    if not saved or not present or without_epoch(saved, dataset) == without_epoch(present, dataset):
        return
    dataset.load_state_dict(deserialize(saved)["dataset"])
    if template(config) == present:
        warn_user(
            "The dataset's state in the trainer differs from the saved one, and load_state_dict did not "
            "change it, so new workers may not start as the saved run's did. Build the dataset as it was."
        )


def up_to_date(worker: WorkerState, config: Config, inner: InnerState) -> WorkerState:
    """With what the trainer has done to the dataset since the last batch was loaded."""
    latest, is_timed = worker.latest, config.snapshot_every == "auto"
    if not (latest and latest.state and config.saves_dataset):
        return worker
    others = deserialize(latest.state) if config.is_iterable else {}
    if latest.count != worker.batches and ("iterator" in others or not is_timed):
        return worker
    state = serialize({**others, "dataset": config.shared_dataset.state_dict()})
    generators = {} if is_timed else latest.generators  # nothing is replayed, and their age would show timing
    latest = replace(latest, generators=generators, state=state, count=worker.batches, digest=worker.digest)
    latest = replace(latest, inner=inner.without_trainers_states(inner.capture()))
    return worker._replace(latest=latest, draws=worker.draws if latest.has_drawn else ())
