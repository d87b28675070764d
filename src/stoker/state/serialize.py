"""The stored form of a state: checksummed JSON strings.

A string is immutable, so freezing a user's state also protects it from later changes; it survives
JSON and `weights_only` loading unchanged; and a list of strings is one leaf to
`torch.distributed.checkpoint`. Values with no tagged form travel beside their string, as they are.
"""

from __future__ import annotations

import base64
import json
import reprlib
import sys
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from stoker.errors import StateMismatch

FORMAT_VERSION = 2
VERSION_KEY = "format_version"
_TAG = "$"
_PLAIN = {int, float, str, bool, type(None)}
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Serialized(NamedTuple):
    """An immutable copy of a value."""

    text: str
    objects: bytes | None = None  # the pickled list of the values that `text` only points to


def is_stateful(value: object) -> bool:
    save = getattr(value, "state_dict", None)
    return callable(save) and callable(getattr(value, "load_state_dict", None)) and not _needs_arguments(save)


def _needs_arguments(method: object) -> bool:
    """Then it is another protocol than torchdata's. `inspect.signature` is too slow for each batch."""
    function = getattr(method, "__func__", method)
    if not isinstance(function, FunctionType):
        return False
    return function.__code__.co_argcount - len(function.__defaults__ or ()) > 1


def serialize(value: object) -> Serialized:
    objects: list[object] = []
    frozen = serialize_plain(_tagged(value, objects))
    return Serialized(frozen.text, cloudpickle.dumps(objects)) if objects else frozen


def serialize_plain(value: object) -> Serialized:
    """Faster, for a value that is plain JSON. Tuples come back as lists."""
    body = _to_json(value)
    return Serialized(f"{zlib.crc32(body.encode()):08x} {body}")


def deserialize(frozen: Serialized) -> Any:
    """A fresh copy of the value that was frozen."""
    objects = cloudpickle.loads(frozen.objects) if frozen.objects else []
    return json.loads(frozen.text[9:], object_hook=lambda entry: _untagged(entry, objects))


def to_leaf(parts: Iterable[Serialized]) -> list[str] | tuple[Any, ...]:
    """The value of one key of a state dict."""
    entries: list[Any] = [(text, cloudpickle.loads(objects)) if objects else text for text, objects in parts]
    # torch.distributed.checkpoint looks inside a list that holds dicts, but never inside a tuple.
    return tuple(entries) if tuple in map(type, entries) else entries


def from_leaf(leaf: object, key: str) -> list[Serialized]:
    """The parts that `to_leaf` stored under `key`, checked for damage."""
    if not isinstance(leaf, (list, tuple)) or not leaf:
        raise damaged(f"the value of {key!r}", leaf, "a list of strings")
    parts = []
    for entry in leaf:
        text, objects = entry if isinstance(entry, (list, tuple)) and len(entry) == 2 else (entry, None)
        if not isinstance(text, str):
            raise damaged(f"an entry of {key!r}", text, "a string")
        checksum = f"{zlib.crc32(text[9:].encode(errors='replace')):08x} "
        if text[:9] != checksum:
            raise damaged(f"a checksum in {key!r}", text[:8], checksum[:8])
        if objects is not None and not isinstance(objects, (list, tuple)):
            raise damaged(f"the objects beside an entry of {key!r}", objects, "a list")
        parts.append(Serialized(text, cloudpickle.dumps(list(objects)) if objects else None))
    return parts


def check_version(state: object) -> int:
    """The version of a state that this release can read."""
    if not isinstance(state, Mapping):
        raise damaged("its type", type(state).__name__, "dict")
    if VERSION_KEY not in state:
        raise StateMismatch(
            f"This is not a Stoker state, or it is damaged: it has no {VERSION_KEY!r} "
            f"(saved keys: {list(state)[:8]}, present format: {FORMAT_VERSION})."
        )
    version = state[VERSION_KEY]
    if type(version) is not int or version < 1:
        raise damaged("the format version", version, FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise StateMismatch(
            f"The state has a newer format (saved: {version}, present: {FORMAT_VERSION}). Upgrade Stoker."
        )
    return version


def damaged(what: str, saved: object, expected: object) -> StateMismatch:
    shown = reprlib.repr(saved)  # it may be nested without end
    return StateMismatch(
        f"The state is damaged: {what} is wrong (saved: {shown}, present code expects: {expected})."
    )


def _tagged(value: Any, objects: list[object]) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return value if _PLAIN.issuperset(map(type, value)) else [_tagged(item, objects) for item in value]
    if kind is dict and _TAG not in value and {str}.issuperset(map(type, value)):
        return {key: item if type(item) in _PLAIN else _tagged(item, objects) for key, item in value.items()}
    if kind in (dict, OrderedDict):
        return {_TAG: [kind.__name__, [[_tagged(k, objects), _tagged(v, objects)] for k, v in value.items()]]}
    if kind in (tuple, set):
        return {_TAG: [kind.__name__, _tagged(list(value), objects)]}
    if kind is bytes:
        return {_TAG: ["bytes", _base64(value)]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        shape = value.shape if kind is np.ndarray else None
        return {_TAG: ["numpy", value.dtype.str, shape, _base64(value.tobytes())]}
    torch = sys.modules.get("torch")
    if torch and kind is torch.Tensor and _is_dense_on_cpu(value, torch):
        data = value.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).reshape(-1)
        raw = data.view(torch.uint8).numpy().tobytes() if data.numel() else b""
        return {_TAG: ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), _base64(raw)]}
    objects.append(value)
    return {_TAG: ["object", len(objects) - 1]}


def _is_dense_on_cpu(tensor: Any, torch: Any) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return bool(tensor.is_cpu and tensor.layout is torch.strided and not special)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


_CONTAINERS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "tuple": tuple, "set": set}


def _untagged(entry: dict[str, Any], objects: list[object]) -> Any:
    if _TAG not in entry:
        return entry
    kind, *fields = entry[_TAG]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](fields[0])
    if kind == "object":
        if fields[0] >= len(objects):
            raise damaged("the number of objects beside an entry", len(objects), f"over {fields[0]}")
        return objects[fields[0]]
    raw = base64.b64decode(fields[-1])
    if kind == "bytes":
        return raw
    dtype, shape = fields[:2]
    if kind == "numpy":
        array = np.frombuffer(raw, dtype)
        return array[0] if shape is None else array.reshape(shape).copy()
    import torch

    if not raw:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(bytearray(raw), dtype=getattr(torch, dtype)).reshape(shape).clone()
