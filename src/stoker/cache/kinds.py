"""The kinds of value that a fingerprint does not simply describe as pickle would."""

from __future__ import annotations

import logging
import random
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from stoker.cache.definitions import release_of
from stoker.state import private_rng
from stoker.state.bytecode import names_in
from stoker.state.code_variables import attributes_of, package_of, unwrapped
from stoker.state.training_loop import TrainingLoop

MEMOS = "_stoker_memos"  # the attribute in which an instance keeps those of its cached methods
_STANDS_FOR_NOTHING = {"_thread", "threading", "multiprocessing.synchronize", "_abc", "_weakrefset"}


def function_of(member: Any) -> Any:
    """The function behind a member of a class, if there is one."""
    member = unwrapped(member)
    if type(member) is not FunctionType and hasattr(type(member), "__get__"):
        member = attributes_of(member).get("__wrapped__")  # as `lru_cache` and `Cache.function` leave it
    return member if type(member) is FunctionType else None


def methods_for_super(kind: type, code: CodeType) -> list[FunctionType] | None:
    """All that a method may reach through `super()`. None if one of them is not written in Python."""
    names = names_in(code) if "super" in names_in(code) else ()
    members = [vars(base)[name] for base in kind.__mro__[:-1] for name in names if name in vars(base)]
    functions = [function_of(member) for member in members if hasattr(type(member), "__get__")]
    return functions if all(functions) else None


def is_librarys_dispatch_table(table: dict[Any, Any]) -> bool:
    """Names for a library's methods. Their order may be that of a set, which differs between processes."""
    return all(
        type(name) is str and type(method) is MethodType and release_of(type(method.__self__).__module__)
        for name, method in table.items()
    )


def stands_for_nothing(value: Any) -> bool:
    """Locks and loggers decide no result. Nor does a generator's state, since a draw is refused."""
    kind = type(value)
    is_generator = private_rng.is_generator(value) or issubclass(kind, (random.Random, np.random.RandomState))
    return is_generator or kind.__module__ in _STANDS_FOR_NOTHING or issubclass(kind, logging.Logger)


def is_left_out(value: Any, loop: TrainingLoop) -> bool:
    """A trainer changes at each step, and a manager's proxy would be asked."""
    kind = type(value)
    is_module = any(base.__name__ == "Module" and package_of(base) == "torch" for base in kind.__mro__)
    is_part = not is_module and loop.is_part(kind)
    return is_part or any(base.__module__ == "multiprocessing.managers" for base in kind.__mro__)


def is_transparent(value: Any) -> bool:
    """Its attributes are what they seem, and it does not say for itself what there is to save of it."""
    kind: Any = type(value)
    if isinstance(value, type) or not kind.__dictoffset__ or hasattr(kind, "cache_identity"):
        return False
    own = ("__getstate__", "__reduce__", "__reduce_ex__", "__getattribute__")
    bases = [base for base in kind.__mro__ if base not in (object, SimpleNamespace)]
    return not any(name in vars(base) for base in bases for name in own)
