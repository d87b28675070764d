"""What a function's bytecode shows of the names that it uses, without running it."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any

Step = tuple[str, Any]  # an instruction's name and its argument

_remembered = functools.lru_cache(maxsize=4096)


@_remembered
def names_in(code: CodeType) -> tuple[str, ...]:
    """Of attributes and global variables, inner functions included."""
    inner = (name for each in code.co_consts if type(each) is CodeType for name in names_in(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@_remembered
def global_names(code: CodeType) -> tuple[str, ...]:
    kinds = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    return tuple(dict.fromkeys(value for name, value in _steps(code) if name in kinds))


@_remembered
def shuffled_in(code: CodeType) -> frozenset[str]:
    """Each `name` that the code shuffles in place, as in `rng.shuffle(self.name)`."""
    return frozenset(steps[1][1] for steps in _shuffled(code) if _is_attribute(steps))


@_remembered
def shuffles_parts(code: CodeType) -> bool:
    """Whether it shuffles something that is neither an attribute nor a new list."""
    arguments = [steps for steps in _shuffled(code) if steps and not _is_attribute(steps)]
    pairs = pairwise(_steps(code) if arguments else ())
    made = {value for (before, _), (name, value) in pairs if name == "STORE_FAST" and "CALL" in before}
    return any(len(steps) > 1 or steps[0][1] not in made for steps in arguments)


def assigned_by(method: Any) -> str | None:
    """The `name` in a method's `self.name = argument`, for its first argument."""
    code = getattr(getattr(method, "__func__", None), "__code__", None)
    return _assigned_in(code) if type(code) is CodeType and code.co_argcount > 1 else None


@_remembered
def _assigned_in(code: CodeType) -> str | None:
    steps, (owner, argument) = _steps(code), code.co_varnames[:2]
    for first, second, (name, attribute) in zip(steps, steps[1:], steps[2:], strict=False):
        if name == "STORE_ATTR" and [first, second] == [("LOAD_FAST", argument), ("LOAD_FAST", owner)]:
            return str(attribute)
    return None


def _shuffled(code: CodeType) -> Iterator[list[Step]]:
    """For each call of a `shuffle`, the steps that give its argument."""
    steps = _steps(code) if "shuffle" in names_in(code) else []
    for place, (name, value) in enumerate(steps):
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and value == "shuffle":
            argument = list(takewhile(lambda step: "CALL" not in step[0], steps[place + 1 :]))
            if not any("JUMP" in each for each, _ in argument):  # as in `if self.shuffle:`
                yield argument


def _is_attribute(steps: list[Step]) -> bool:
    return len(steps) == 2 and steps[1][0] == "LOAD_ATTR"


def _steps(code: CodeType) -> list[Step]:
    """With those of inner functions, and with one name for the ways in which versions load a local."""
    steps: list[Step] = []
    for each in dis.get_instructions(code):
        if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            names = each.argval if type(each.argval) is tuple else (each.argval,)
            steps += [("LOAD_FAST", name) for name in names]
        elif each.opname != "PUSH_NULL":
            steps.append((each.opname, each.argval))
    return steps + [step for each in code.co_consts if type(each) is CodeType for step in _steps(each)]
