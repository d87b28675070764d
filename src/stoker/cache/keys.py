"""The key of a call's arguments, and whether two results are the same."""

from __future__ import annotations

import pickle
import weakref
from pathlib import PosixPath
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from stoker.cache.data_digests import file_stamp
from stoker.cache.fingerprint import SCALARS, Fingerprint
from stoker.errors import NotCacheable
from stoker.state import private_rng
from stoker.state.code_variables import attributes_of

_QUICK = {int, np.int64, str, np.str_, PosixPath}  # the usual arguments, which need no `Fingerprint`
_classes: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()


class _Value(Fingerprint):
    """Of a result. It does not depend on which of its strings are one object, as a pickle does."""

    is_of_data = True

    def _is_one_part(self, container: Any) -> bool:
        return type(container) is not dict and SCALARS.issuperset(map(type, container))

    def _add_class(self, kind: type, path: str) -> None:
        if kind not in _classes:
            whole = Fingerprint()
            whole.add(kind, "")
            _classes[kind] = whole.digest()
        self.parts[path] = _classes[kind]


class _Arguments(_Value):
    """Of a call's arguments, with the files that any of their strings name."""

    def _is_one_part(self, container: Any) -> bool:
        return super()._is_one_part(container) and {str, bytes}.isdisjoint(map(type, container))

    def _of_scalar(self, value: Any) -> bytes:
        stamp = file_stamp(value) if type(value) in (str, bytes) else ()
        return super()._of_scalar(value) + ascii(stamp).encode()

    def _add_new(self, value: Any, path: str) -> None:
        if private_rng.is_generator(value):
            self.generators.append(value)
        if hasattr(type(value), "__fspath__"):
            self.add((type(value), value.__fspath__()), f"{path}path/")
        elif isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "SU":
            self.add((type(value), value.dtype.str, value.tolist()), f"{path}text/")
        elif isinstance(value, str):
            self.add((type(value), str.__str__(value), attributes_of(value)), f"{path}text/")
        else:
            super()._add_new(value, path)

    def __init__(self) -> None:
        super().__init__()
        self.generators: list[Any] = []


def key_of(identity: bytes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, list[Any]]:
    """The key of a call, and the generators among its arguments."""
    if not kwargs and _QUICK.issuperset(map(type, args)):
        return xxh3_128_digest(identity + b"".join(map(_quick_part, args))), []
    arguments = _Arguments()
    arguments.add((args, dict(sorted(kwargs.items()))), "")
    for kind_name in arguments.opaque.values():
        raise NotCacheable(
            f"An argument holds a {kind_name}, which cannot be part of a key, since it cannot be pickled. "
            "Pass what identifies the sample, such as its path or its index."
        )
    return xxh3_128_digest(identity + arguments.digest()), arguments.generators


def _quick_part(argument: Any) -> bytes:
    if (kind := type(argument)) in (int, np.int64):
        return b"%c%x," % (kind is int, argument)
    return pickle.dumps((kind.__name__, str(argument), file_stamp(argument)), 4)


def are_same(first: Any, second: Any) -> bool:
    """Bit for bit, and in their types. So NaN is the same as NaN."""
    one, other = _Value(), _Value()
    one.add(first, "")
    other.add(second, "")
    return one.parts == other.parts
