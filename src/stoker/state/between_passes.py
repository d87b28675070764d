"""Giving an iterable a state from between two passes.

Many iterables start each pass from the top unless a state was loaded just before. Their state still shows
where the last pass stopped, so loading it would make the next pass start there, as it did not in the saved
run. Others really do go on from there. Which kind one is shows only by reading it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from stoker import global_rng
from stoker.errors import StateMismatch, mismatch
from stoker.state.serialize import Serialized, serialize
from stoker.state.user_states import fields, items_of


def consume_load(source: Any, load: Callable[[], object]) -> bool:
    """Call it after `load`. True if the source will start from the top; otherwise it is loaded again."""
    with global_rng.preserved_if_own():
        after_one, after_next_pass = _read(source, 1), _read(source, 1)
        load()
        after_two = _read(source, 2)
        load()
        if after_one is None or after_next_pass is None:
            return False
        if after_two is not None and not _went_back(after_one, after_two, after_next_pass):
            return False
        _read(source, 1)
        return True


def _went_back(after_one: Serialized, after_two: Serialized, after_next_pass: Serialized) -> bool:
    """A number that reading raises, such as a position, is lower in the next pass."""
    for (_, first), (_, second), (_, again) in zip(
        *map(fields, (after_one, after_two, after_next_pass)), strict=False
    ):
        if type(first) is type(second) is type(again) is int and again < first < second:
            return True
    return False


def is_exhausted(source: Any) -> bool:
    """Whether a pass is empty, which uses up a load. If it is not, one item has been read."""
    with global_rng.preserved_if_own():
        return _read(source, 1) is None


def _read(source: Any, count: int) -> Serialized | None:
    """Leave a pass after that many items. The state then, or None if there were fewer."""
    iterator = iter(source)
    is_enough = len(list(islice(items_of(iterator), count))) == count
    state = serialize(source.state_dict()) if is_enough else None
    if iterator is not source and hasattr(iterator, "close"):
        iterator.close()
    return state


def trace_of_empty_pass(
    name: str, earlier: Iterable[Serialized | None], now: Serialized | None
) -> StateMismatch | None:
    """The problem, if the empty pass left a value that is in none of the earlier states."""
    known = [field for state in earlier for field in fields(state)]
    seen = set(known)
    for key, value in fields(now):
        if (key, value) not in seen:
            advice = (
                "Its state stands at the end of a pass, and reaching that end again changed it. "
                "Reset the position at the end of __iter__."
            )
            return mismatch(f"{key!r} in the state of {name}", dict(known).get(key), value, advice)
    return None
