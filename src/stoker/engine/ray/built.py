"""Inside an actor: the datasets that `cluster.dataset` has built there, which outlive its jobs.

Each job must find a dataset as a new local worker would: as the factory made it, with the trainer's calls of
`set_epoch`. What the last job did to it is undone. Where that is impossible, it is built again.
"""

from __future__ import annotations

import gc
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.engine.ray.undo import Undo
from stoker.state.serialize import deserialize, is_stateful, serialize

_BUILD_KEY = bytes(32)
_datasets: dict[str, _Built] = {}  # by token


class _Built:
    """One dataset as a job is to find it, with what is needed to bring it back there."""

    def __init__(self, dataset: Any, epochs: Sequence[int]) -> None:
        self.dataset, self.epochs = dataset, list(epochs)
        has_state = is_stateful(dataset) and not hugging_face.is_stream(dataset)
        self._state = serialize({"dataset": dataset.state_dict()}) if has_state else None
        self._undo = Undo(dataset)

    def rewind(self) -> bool:
        if self._state is not None:  # for what `Undo` cannot see, such as a position inside a decoder
            self.dataset.load_state_dict(deserialize(self._state)["dataset"])
        return self._undo.run()


def find(token: str) -> Any:
    """The dataset, or None outside the actors that have built it."""
    return _datasets[token].dataset if token in _datasets else None


def prepare(token: str, load_factory: Callable[[], Callable[[], Any]], epochs: Sequence[int] = ()) -> Any:
    """For each job. `epochs` are the arguments of all the trainer's calls of `set_epoch`."""
    entry = _datasets.pop(token, None)  # so that none is kept that an exception has left half done
    if entry and not (entry.rewind() and entry.epochs == list(epochs[: len(entry.epochs)])):
        entry = None
        gc.collect()  # it may hold a handle that opens only once
    dataset, given = (entry.dataset, len(entry.epochs)) if entry else (_build(load_factory()), 0)
    for number in range(given, len(epochs)):
        global_rng.seed_all(hashlib.sha256(b"%d" % number).digest())  # alike in every worker
        dataset.set_epoch(epochs[number])
    _datasets[token] = entry if entry and given == len(epochs) else _Built(dataset, epochs)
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
