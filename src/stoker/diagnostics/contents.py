"""A bounded look at what a user's object holds, which runs none of its code."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

_ITEMS = 16  # of one list or dict
_ATTRIBUTES = 100
_OPAQUE = (str, bytes, int, float, type(None), type, types.ModuleType)
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")


def walk(roots: Mapping[str, Any], limit: int) -> Iterator[tuple[str, Any]]:
    """Paths such as "dataset.transform.rng" with their values, nearest first. At most `limit` are opened."""
    waiting = deque(roots.items())
    opened: dict[int, Any] = {}
    while waiting:
        path, value = waiting.popleft()
        if id(value) in opened:
            continue
        yield path, value
        if len(opened) < limit and not issubclass(type(value), _OPAQUE):
            opened[id(value)] = value
            waiting.extend(_parts(path, value))


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple):
        return [(f"{path}[{number}]", item) for number, item in enumerate(value[:_ITEMS])]
    if issubclass(kind, dict):
        items = list(islice(dict.items(value), _ITEMS))
        return [(f"{path}[{key!r:.40}]", item) for key, item in items if type(key) in (str, int)]
    if kind is functools.partial:
        return [(path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords)]
    if kind is types.MethodType:
        return [(path, value.__self__)]
    if kind is types.FunctionType:
        return _named_by(value)
    try:
        attributes = dict(islice(object.__getattribute__(value, "__dict__").items(), _ATTRIBUTES))
    except Exception:
        return []
    parts = [(f"{path}.{name}", item) for name, item in attributes.items()]
    if not _is_torchs(kind):
        for name, item in vars(kind).items():
            if name in _METHODS and type(item) is types.FunctionType:
                parts += _named_by(item)
            elif name[0] != "_" and name not in attributes and not callable(item):
                parts.append((f"{path}.{name}", item))
    return parts


def _named_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The global and enclosed variables that a function uses."""
    if _is_torchs(function):
        return []
    code, scope = function.__code__, function.__globals__
    named = [(name, scope[name]) for name in code.co_names if name in scope]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            named.append((name, cell.cell_contents))
    return named


def _is_torchs(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in ("torch", "numpy", "stoker")
