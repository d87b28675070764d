"""All that Stoker assumes about the states, the epochs and the iterators of users' objects."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, islice, repeat
from types import GeneratorType
from typing import Any, NamedTuple

from stoker.interrupts import is_interrupt
from stoker.state.bytecode import assigned_by
from stoker.state.serialize import Serialized, serialize, serialize_plain

# Iterators whose `__iter__` is known to change nothing, so they can be read directly.
_NEVER_REWOUND: tuple[type, ...] = (GeneratorType, chain, islice, type(iter([])))


def items_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """The rest of a user's iterator. `for` and `islice` would call its `__iter__`, which may rewind it."""
    return iterator if type(iterator) in _NEVER_REWOUND else map(next, repeat(iterator))


def takes_epoch(value: Any) -> bool:
    return callable(getattr(value, "set_epoch", None))


def shown_epoch(dataset: Any) -> int | None:
    """Its `epoch`, or else the attribute to which its `set_epoch` assigns the argument."""
    if not takes_epoch(dataset):
        return None
    name = "epoch" if hasattr(dataset, "epoch") else assigned_by(dataset.set_epoch)
    epoch = getattr(dataset, name, None) if name else None
    return epoch if type(epoch) is int else None


def restore_epoch(dataset: Any, epoch: int | None) -> None:
    """Give the dataset back an epoch that it has had."""
    if epoch is not None and takes_epoch(dataset) and shown_epoch(dataset) != epoch:
        dataset.set_epoch(epoch)


def state_if_opened(dataset: Any) -> Serialized | None:
    """None for a dataset that has a state only once it is iterated, or only inside a worker."""
    try:
        return serialize({"dataset": dataset.state_dict()})
    except Exception as error:
        if is_interrupt(error):
            raise
        return None


class LoadedState(NamedTuple):
    """A state that an object was given, and what its `state_dict()` showed straight after.

    The two differ where an object applies a loaded state only when it is next iterated.
    """

    given: Serialized
    shown: Serialized | None

    def updated(self, live: Serialized | None) -> Serialized:
        """The state that the object stands for now: the given one, with the values changed since."""
        given, shown = self
        if live is None or live == shown:
            return given
        if shown is None or shown == given or given.objects or live.objects:
            return live
        return serialize_plain(_merged(*(json.loads(state.text[9:]) for state in (given, shown, live))))


def _merged(given: Any, shown: Any, live: Any) -> Any:
    if live == shown:
        return given
    kinds = {type(given), type(shown), type(live)}
    if kinds == {dict} and "$" not in live and given.keys() == shown.keys() == live.keys():
        return {key: _merged(given[key], shown[key], live[key]) for key in live}
    if kinds == {list} and len(given) == len(shown) == len(live):
        return list(map(_merged, given, shown, live))
    return live


def fields(state: Serialized | None) -> Iterator[tuple[str, Any]]:
    """Each plain value in a state, with the innermost key that it is under."""
    return _walk("", json.loads(state.text[9:])) if state else iter(())


def without_epoch(state: Serialized, owner: Any) -> object:
    """A state for comparing, less the epoch if `set_epoch` looks after that."""
    epochs = ("epoch", "current_epoch") if takes_epoch(owner) else ()
    return state.objects, [field for field in fields(state) if field[0].lstrip("_") not in epochs]


def _walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(name if key == "$" else key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _walk(name, item)
    else:
        yield name, value
