"""Inside an actor: the datasets that `cluster.dataset` has built there, which outlive its jobs.

A job that is not the first must find a dataset as a new local worker would, but for its caches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.state.serialize import deserialize, is_stateful, serialize

_BUILD_KEY = bytes(32)
_ABSENT = object()
_datasets: dict[str, _Built] = {}  # by token


class _Built:
    """One dataset, with what is needed to undo a job's changes to it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        has_state = is_stateful(dataset) and not hugging_face.is_stream(dataset)
        self._state = serialize({"dataset": dataset.state_dict()}) if has_state else None
        self._before_start: dict[str, Any] | None = dict(self._attributes())
        self._replaced: dict[str, Any] = {}  # the attributes that the last job's start assigned, as they were

    def rewind(self) -> None:
        attributes = self._attributes()
        for name, value in self._replaced.items():
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value
        self._replaced = {}
        if self._state is not None:
            self.dataset.load_state_dict(deserialize(self._state)["dataset"])
        self._before_start = dict(self._attributes())

    def job_has_started(self) -> None:
        before, self._before_start = self._before_start, None
        if before is not None:
            now = self._attributes()
            self._replaced = {
                name: before.get(name, _ABSENT)
                for name in {*before, *now}
                if before.get(name, _ABSENT) is not now.get(name, _ABSENT)
            }

    def _attributes(self) -> dict[str, Any]:
        return getattr(self.dataset, "__dict__", {})


def find(token: str) -> Any:
    """The dataset, or None outside the actors that have built it."""
    return _datasets[token].dataset if token in _datasets else None


def prepare(token: str, load_factory: Callable[[], Callable[[], Any]]) -> Any:
    """For each job: build the dataset, or undo what the last job did to it."""
    if token in _datasets:
        _datasets[token].rewind()
    else:
        factory = load_factory()
        global_rng.seed_all(_BUILD_KEY)  # so that every worker, and every replacement, builds the same
        dataset = factory()
        if not hasattr(dataset, "__getitem__"):  # torch's IterableDataset inherits one
            raise TypeError(
                "The factory must return a map-style dataset or an IterableDataset, "
                f"not {type(dataset).__name__}."
            )
        _datasets[token] = _Built(dataset)
    return _datasets[token].dataset


def job_has_started() -> None:
    """Note what `worker_init_fn` has assigned. One that narrows a range would narrow it again each epoch."""
    for entry in _datasets.values():
        entry.job_has_started()
