"""Walks over a batch: one that rebuilds its containers, and one that finds every tensor in it."""

from __future__ import annotations

import copy
import dataclasses
import gc
import operator
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from stoker.transport.tensors import sparse_parts

_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
# Long-lived things that a batch may point to, and through which a search would reach the whole program.
_NOT_DATA = (type, types.ModuleType, types.FrameType, types.CodeType, torch.nn.Module)
# A shallow copy of these can be filled without changing the original.
_COPIED_MAPPINGS = (dict, UserDict)
_COPIED_SEQUENCES = (list, deque, UserList)


def mapped(value: Any, convert: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """`value` with its parts converted. Where `convert` returns NotImplemented, a container is entered.

    Containers keep their types and are never changed; one in which nothing differs is not even copied.
    """
    if type(value) in _ATOMS:
        return value
    converted = convert(value)
    if converted is not NotImplemented:
        return converted
    old = _contents(value)
    if _ATOMS.issuperset(map(type, old.values())):
        return value
    if id(value) in within:
        raise ValueError(
            f"A {type(value).__name__} that contains itself cannot be moved to a device part by part. "
            "Hold it in an object with a `to(device)` method."
        )
    within = (*within, id(value))
    new = {name: mapped(part, convert, within) for name, part in old.items()}
    return value if all(map(operator.is_, old.values(), new.values())) else _rebuilt(value, new)


def _contents(value: Any) -> dict[Any, Any]:
    """What a container holds, by key, position or attribute name. Any other object has no parts."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (tuple, *_COPIED_SEQUENCES)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in [*fields, *getattr(value, "__dict__", ())]}
    return vars(value) if isinstance(value, types.SimpleNamespace) else {}


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    if isinstance(value, tuple):
        return getattr(kind, "_make", kind)(list(parts.values()))
    has_items = isinstance(value, (Mapping, *_COPIED_SEQUENCES))
    assign: Any = operator.setitem if has_items else object.__setattr__
    try:
        if isinstance(value, Mapping) and not isinstance(value, _COPIED_MAPPINGS):
            return kind(parts)
        clone = copy.copy(value)  # not dataclasses.replace, which would run __post_init__ again
        for name, part in parts.items():
            assign(clone, name, part)
    except TypeError:
        if isinstance(value, Mapping):  # as in torch's collate, one that cannot be made again becomes a dict
            return parts
        raise
    return clone


def dense_tensors(value: object) -> Iterator[torch.Tensor]:
    """The dense tensors that hold the memory of all tensors within `value`, whatever objects hold them."""
    seen: dict[int, object] = {}  # holds the objects, so that no id is used twice
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) in _ATOMS or id(item) in seen or isinstance(item, _NOT_DATA):
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            if parts := _parts(item):
                pending += parts
            else:
                yield item
        elif isinstance(item, types.FunctionType):
            pending += [item.__closure__, item.__defaults__]
        else:
            pending += gc.get_referents(item)


def _parts(tensor: torch.Tensor) -> list[object]:
    """The tensors in which a compound tensor keeps its data; none for a dense one."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return [getattr(tensor, name) for name in flatten()[0]]
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.is_quantized:
        return [torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())]
    return [*sparse_parts(tensor)]
