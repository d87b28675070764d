"""What a function's bytecode shows of the names that it uses, without running it."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[str, Any]  # an instruction's name and its argument

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_TAKES = ("pop", "popleft", "__next__")

_remembered = functools.lru_cache(maxsize=4096)


class Cursors(NamedTuple):
    """What a method does with the attributes of `self`."""

    counted: frozenset[str]  # as in `self.position += 1`
    taken: frozenset[str]  # as in `next(self.items)` or `self.items.pop()`
    returned: frozenset[str]  # its result is computed from them


@_remembered
def names_in(code: CodeType) -> tuple[str, ...]:
    """Of attributes and global variables, inner functions included."""
    inner = (name for each in code.co_consts if type(each) is CodeType for name in names_in(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@_remembered
def global_names(code: CodeType) -> tuple[str, ...]:
    kinds = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    return tuple(dict.fromkeys(value for name, value in steps_of(code) if name in kinds))


@_remembered
def shuffled_in(code: CodeType) -> frozenset[str]:
    """Each `name` that the code shuffles in place, as in `rng.shuffle(self.name)`."""
    return frozenset(steps[1][1] for steps in _shuffled(code) if _is_attribute(steps))


@_remembered
def shuffles_parts(code: CodeType) -> bool:
    """Whether it shuffles something that is neither an attribute nor a new list."""
    arguments = [steps for steps in _shuffled(code) if steps and not _is_attribute(steps)]
    pairs = pairwise(steps_of(code) if arguments else ())
    made = {value for (before, _), (name, value) in pairs if name == "STORE_FAST" and "CALL" in before}
    return any(len(steps) > 1 or steps[0][1] not in made for steps in arguments)


@_remembered
def ignores_argument(code: CodeType) -> bool:
    """Whether a method has one argument besides `self`, and never uses it."""
    return code.co_argcount == 2 and ("LOAD_FAST", code.co_varnames[1]) not in steps_of(code)


@_remembered
def cursors_in(code: CodeType) -> Cursors:
    counted, taken, returned = set[str](), set[str](), set[str]()
    sources: dict[str, set[str]] = {}  # by local variable, the attributes that it was computed from
    for steps in _statements(code) if code.co_argcount else ():
        names = [None, *(value if name in _LOADS else None for name, value in steps), None]
        used = {each for name, value in steps if name == "LOAD_FAST" for each in sources.get(value, ())}
        for place, (owner, (name, attribute)) in enumerate(pairwise(steps)):
            if owner == ("LOAD_FAST", code.co_varnames[0]) and name == "LOAD_ATTR":
                used.add(attribute)
                function, method = names[place], names[place + 3]  # around `self.attribute`
                if method in _TAKES or (function == "next" and not method):
                    taken.add(attribute)
        last, target = steps[-1]
        if last == "STORE_FAST":
            sources[target] = used | sources.get(target, set())
        elif last == "STORE_ATTR" and target in used:
            counted.add(target)
        elif last == "RETURN_VALUE":
            returned |= used
    return Cursors(frozenset(counted), frozenset(taken), frozenset(returned))


def assigned_by(method: Any) -> str | None:
    """The `name` in a method's `self.name = argument`, for its first argument."""
    code = getattr(getattr(method, "__func__", None), "__code__", None)
    return _assigned_in(code) if type(code) is CodeType and code.co_argcount > 1 else None


@_remembered
def _assigned_in(code: CodeType) -> str | None:
    steps, (owner, argument) = steps_of(code), code.co_varnames[:2]
    for first, second, (name, attribute) in zip(steps, steps[1:], steps[2:], strict=False):
        if name == "STORE_ATTR" and [first, second] == [("LOAD_FAST", argument), ("LOAD_FAST", owner)]:
            return str(attribute)
    return None


def _shuffled(code: CodeType) -> Iterator[list[Step]]:
    """For each call of a `shuffle`, the steps that give its argument."""
    steps = steps_of(code) if "shuffle" in names_in(code) else []
    for place, (name, value) in enumerate(steps):
        if name in _LOADS and value == "shuffle":
            argument = list(takewhile(lambda step: "CALL" not in step[0], steps[place + 1 :]))
            if not any("JUMP" in each for each, _ in argument):  # as in `if self.shuffle:`
                yield argument


def _statements(code: CodeType) -> Iterator[list[Step]]:
    """Roughly: each ends where a value is stored, dropped, tested or returned."""
    steps: list[Step] = []
    for step in steps_of(code):
        if step[0] not in ("COPY", "DUP_TOP"):  # of `self`, in `self.count += 1`
            steps.append(step)
        if step[0].startswith(("STORE_", "DELETE_", "POP_", "RETURN_", "JUMP_")):
            yield steps
            steps = []


def _is_attribute(steps: list[Step]) -> bool:
    return len(steps) == 2 and steps[1][0] == "LOAD_ATTR"


def steps_of(code: CodeType) -> list[Step]:
    """With those of inner functions, and with one name for the ways in which versions load a local."""
    steps: list[Step] = []
    for each in dis.get_instructions(code):
        if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            names = each.argval if type(each.argval) is tuple else (each.argval,)
            steps += [("LOAD_FAST", name) for name in names]
        elif each.opname.startswith("STORE_FAST_"):  # two in one, from Python 3.13 on
            kinds = "STORE_FAST", each.opname.removeprefix("STORE_FAST_")
            steps += zip(kinds, each.argval, strict=True)
        elif each.opname != "PUSH_NULL":
            steps.append((each.opname, each.argval))
    return steps + [step for each in code.co_consts if type(each) is CodeType for step in steps_of(each)]
