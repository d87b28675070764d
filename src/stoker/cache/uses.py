"""Which parts of its variables a function reads, as its bytecode shows.

`self.config.size` reads one attribute of `self.config`. So the rank or the learning rate beside it is no part
of the function's identity. Wherever a value is passed on whole, all of it counts.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from stoker.state.bytecode import Step, steps_of

_VARIABLES = {"LOAD_FAST": False, "LOAD_GLOBAL": True, "LOAD_NAME": True}  # with whether it is global
_SUBSCRIPT, _IN_PLACE = 26, range(13, 26)  # arguments of BINARY_OP
_COPIES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")


class Use(NamedTuple):
    """One reading of a variable, down to the part that is then used whole."""

    variable: str
    is_global: bool
    chain: tuple[str, ...]  # ".size" is an attribute, and "[size" a key


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """Of inner functions too. A variable that is only assigned to or counted up is not read."""
    steps = _steps(code)
    counted = set(_counted(steps))
    places = {place for place, step in enumerate(steps) if step[0] in _VARIABLES} - counted
    return tuple(sorted({use for place in places if (use := _use(steps, place))}))


def _steps(code: CodeType) -> list[Step]:
    return [step for step in steps_of(code) if step[0] not in ("NOP", "NOT_TAKEN", "EXTENDED_ARG")]


def _use(steps: list[Step], place: int) -> Use | None:
    (kind, variable), chain = steps[place], []
    while True:
        (name, value), after = steps[place + 1], steps[min(place + 2, len(steps) - 1)]
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(f".{value}")
            place += 1
        elif name == "LOAD_CONST" and type(value) is str and _is_subscript(after):
            chain.append(f"[{value}")
            place += 2
        else:
            is_read = name not in ("STORE_ATTR", "LOAD_SUPER_ATTR")  # the second is a call of a method
            return Use(variable, _VARIABLES[kind], tuple(chain)) if is_read else None


def _is_subscript(step: Step) -> bool:
    return step[0] == "BINARY_SUBSCR" or step == ("BINARY_OP", _SUBSCRIPT)


def _counted(steps: list[Step]) -> Iterator[int]:
    """The first step of each statement like `self.calls += 1`, `calls[index] += 1` or a global's `+=`."""
    start = 0
    for place, (name, target) in enumerate(steps):
        if name.startswith(("STORE_", "DELETE_", "POP_", "RETURN_", "JUMP_", "FOR_", "RESUME")):
            statement = steps[start:place]
            if any(map(_is_in_place, statement)):
                is_part = name in ("STORE_ATTR", "STORE_SUBSCR") and any(s[0] in _COPIES for s in statement)
                if is_part or (name in ("STORE_GLOBAL", "STORE_DEREF") and steps[start][1] == target):
                    yield start
            start = place + 1


def _is_in_place(step: Step) -> bool:
    return step[0].startswith("INPLACE_") or (step[0] == "BINARY_OP" and step[1] in _IN_PLACE)


@functools.lru_cache(maxsize=4096)
def imports_in(code: CodeType) -> tuple[str, ...]:
    """The top-level packages that it imports as it runs. "" stands for its own."""
    steps = _steps(code)
    found = ((steps[place - 2][1], name) for place, (kind, name) in enumerate(steps) if kind == "IMPORT_NAME")
    return tuple(sorted({"" if level else name.partition(".")[0] for level, name in found}))
