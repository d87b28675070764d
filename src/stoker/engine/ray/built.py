"""Inside an actor: the datasets that `cluster.dataset` has built there, which outlive its jobs.

A job that is not the first must find a dataset as a new local worker would, but for its caches. Its state,
its generators and what `worker_init_fn` assigned to it are put back. If that function changed anything
deeper, or reading used something up, the dataset is built anew.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.call_context import derive
from stoker.engine.ray.interior import Holdings, Interior
from stoker.state import private_rng
from stoker.state.serialize import deserialize, is_stateful, serialize
from stoker.state.walk import Place, Walk

_BUILD_KEY = bytes(32)
_ABSENT = object()
_datasets: dict[str, _Built] = {}  # by token


class _Built:
    """One dataset as a job finds it, with what is needed to undo that job's changes."""

    def __init__(self, dataset: Any, epochs: Sequence[int]) -> None:
        self.dataset, self.epochs = dataset, tuple(epochs)
        self.is_changed = False  # by `worker_init_fn`, in a way that `rewind` cannot undo
        has_state = is_stateful(dataset) and not hugging_face.is_stream(dataset)
        self._state = serialize({"dataset": dataset.state_dict()}) if has_state else None
        self._generators: list[tuple[Any, Any]] = []
        Walk({"dataset": dataset}, self._notice)
        self._before_start: dict[str, Any] | None = dict(self._attributes())
        self._replaced: dict[str, Any] = {}  # the attributes that the job's start assigned, as they were
        self._before_reading: Holdings | None = None

    def rewind(self) -> bool:
        """False if it has to be built anew."""
        if self.is_changed or (self._before_reading and self._before_reading.are_used_up()):
            return False
        attributes = self._attributes()
        for name, value in self._replaced.items():
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value
        for generator, state in self._generators:
            private_rng.set_state(generator, state)
        if self._state is not None:
            self.dataset.load_state_dict(deserialize(self._state)["dataset"])
        return True

    def job_has_started(self) -> None:
        before, self._before_start = self._before_start, None
        if before is not None:
            now = self._attributes()
            self._replaced = {
                name: before.get(name, _ABSENT)
                for name in {*before, *now}
                if before.get(name, _ABSENT) is not now.get(name, _ABSENT)
            }
            self._before_reading = None if is_stateful(self.dataset) else Holdings(self.dataset)

    def _attributes(self) -> dict[str, Any]:
        return getattr(self.dataset, "__dict__", {})

    def _notice(self, value: Any, place: Place) -> bool:
        if is_generator := private_rng.is_generator(value):
            self._generators.append((value, private_rng.get_state(value)))
        return is_generator


def find(token: str) -> Any:
    """The dataset, or None if this process has not built it."""
    return _datasets[token].dataset if token in _datasets else None


def prepare(token: str, load_factory: Callable[[], Callable[[], Any]], epochs: Sequence[int] = ()) -> Any:
    """For each job. `epochs` are the arguments of all the trainer's calls of `set_epoch`."""
    entry = _datasets.pop(token, None)  # so that none is kept that an exception has left half done
    if entry and not (entry.epochs == tuple(epochs[: len(entry.epochs)]) and entry.rewind()):
        entry = None
        gc.collect()  # it may hold a handle that opens only once
    dataset, given = (entry.dataset, len(entry.epochs)) if entry else (_build(load_factory()), 0)
    for number in range(given, len(epochs)):
        global_rng.seed_all(derive("set_epoch", number))  # alike in every worker
        dataset.set_epoch(epochs[number])
    _datasets[token] = _Built(dataset, epochs)
    return dataset


def _build(factory: Callable[[], Any]) -> Any:
    global_rng.seed_all(_BUILD_KEY)  # so that every worker, and every replacement, builds the same
    dataset = factory()
    if not hasattr(dataset, "__getitem__"):  # torch's IterableDataset inherits one
        raise TypeError(
            f"The factory must return a map-style dataset or an IterableDataset, "
            f"not {type(dataset).__name__}."
        )
    return dataset


@contextmanager
def noting_changes() -> Iterator[None]:
    """Around `worker_init_fn`. One that shortens a list in place would shorten it again each epoch."""
    watched = [(entry, Interior(entry.dataset)) for entry in _datasets.values() if not entry.is_changed]
    try:
        yield
    finally:
        for entry, interior in watched:
            entry.is_changed = interior.has_changed()


def job_has_started() -> None:
    """Note what `worker_init_fn` has assigned. One that narrows a range would narrow it again each epoch."""
    for entry in _datasets.values():
        entry.job_has_started()
