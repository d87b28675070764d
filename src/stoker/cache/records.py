"""The digest of many records at once, by pickle. What pickle would misrepresent is described part by part."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_128

from stoker.cache import kinds

_SET, _FROZENSET = pickle.EMPTY_SET + pickle.MEMOIZE, pickle.FROZENSET + pickle.MEMOIZE


def records_digest(records: list[Any], describe: Callable[[Any], bytes], *, are_scalars: bool) -> bytes:
    """`describe` gives the digest of a value that pickle would misrepresent, once for each."""
    described: dict[int, tuple[Any, bytes]] = {}

    def describe_once(value: Any) -> bytes:
        if id(value) not in described:
            described[id(value)] = (value, describe(value))
        return described[id(value)][1]

    pickler = _Pickler(describe_once)
    pickler.fast = are_scalars  # then it does not matter which strings are shared
    pickler.dump(records)
    if pickler.may_have_sets and not are_scalars:
        pickler = _SetsPickler(describe_once)
        pickler.dump(records)
    return pickler.digest.digest()


class _Pickler(pickle.Pickler):
    """Pickles into a digest."""

    def __init__(self, describe: Callable[[Any], bytes]) -> None:
        digest, signs_of_sets = xxh3_128(), list[bool]()

        def write(data: Any) -> None:
            digest.update(data)
            signs_of_sets.append(type(data) is bytes and (_SET in data or _FROZENSET in data))

        super().__init__(SimpleNamespace(write=write), 5)
        self.digest, self._signs_of_sets, self._describe = digest, signs_of_sets, describe
        self._is_plain: dict[type, bool] = {}

    @property
    def may_have_sets(self) -> bool:
        return any(self._signs_of_sets)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind not in self._is_plain:
            torch = sys.modules.get("torch")
            special = (type, FunctionType, MethodType, np.memmap, *([torch.Tensor] if torch else []))
            is_special = issubclass(kind, special) or hasattr(kind, "cache_identity")
            self._is_plain[kind] = not (is_special or kinds.stands_for_nothing(value))
        if value is bytes or self._is_plain[kind]:
            return NotImplemented
        return bytes, (self._describe(value),)


class _SetsPickler(_Pickler):
    """A set's order differs between processes. Only this hook sees a set, and it costs a call an object."""

    def persistent_id(self, value: Any) -> bytes | None:
        return self._describe(value) if type(value) in (set, frozenset) else None
