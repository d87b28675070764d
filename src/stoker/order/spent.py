"""A loaded state that stands at the end of the pass before.

Many datasets and samplers start each pass from the top unless a state was loaded just before, and so
never rewind their position. Their state between epochs would make the next epoch empty. So a pass that
follows a load and gives nothing is taken for the end of the earlier one, and is opened once more.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.errors import StateMismatch, mismatch
from stoker.order.stored import Frozen


def trace_of_empty_pass(
    what: str, earlier: Iterable[Frozen | None], now: Frozen | None
) -> StateMismatch | None:
    """The problem, if the empty pass left a value that is in none of the earlier states."""
    known = [field for state in earlier for field in fields(state)]
    seen = set(known)
    for name, value in fields(now):
        if (name, value) not in seen:
            advice = (
                "Its state stands at the end of a pass, and reaching that end again changed it. "
                "Reset the position at the end of __iter__."
            )
            return mismatch(f"{name!r} in the state of {what}", dict(known).get(name), value, advice)
    return None


def fields(state: Frozen | None) -> Iterator[tuple[str, Any]]:
    """Each plain value in a state, with the innermost key that it is under."""
    return _walk("", json.loads(state.text[9:])) if state else iter(())


def _walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(name if key == "$" else key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _walk(name, item)
    else:
        yield name, value
