"""Undoing, in place, all that has been done to a dataset since some moment.

A local worker gets a fresh copy of the dataset for each epoch. An actor has only the one that it built, which
may be slow to build and impossible to copy. So everything that the dataset reaches is recorded, and put back.
Unlike `state.walk`, this looks at every item.
"""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import io
import mmap
import pathlib
import random
import re
import socket
import struct
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from stoker.engine.ray import undo_records as records
from stoker.state import private_rng
from stoker.state.code_variables import package_of, slots_of

_CHUNK = 2048  # objects in one record, all of which are looked at again if one has changed
_POINTER = struct.calcsize("P")
_CONSTANT = (
    *(str, bytes, int, float, complex, type(None), range, slice, enum.Enum, np.generic, np.dtype),
    *(pathlib.PurePath, datetime.date, datetime.timedelta, decimal.Decimal, re.Pattern, uuid.UUID),
    *(ModuleType, CodeType, property, staticmethod, classmethod),
)
# What these hold is a connection, a cache or shared with other processes. It is left as it is.
_SERVICES = {
    *("_thread", "asyncio", "concurrent", "ctypes", "logging", "multiprocessing", "threading", "weakref"),
    *("aiobotocore", "aiohttp", "azure", "boto3", "botocore", "fsspec", "gcsfs", "google", "grpc", "httpx"),
    *("pymongo", "ray", "redis", "requests", "s3fs", "sqlalchemy", "urllib3"),
    *("polars", "pyarrow", "tokenizers"),
}
_NOT_USERS = sys.stdlib_module_names | {"stoker"}
_CACHED_FUNCTION = type(functools.cache(id))


class Undo:
    """A record of all that an object reaches through attributes, items, closures and users' classes."""

    def __init__(self, root: Any) -> None:
        self._records: list[records.Record] = []
        self._memory = records.Memory()
        self.has_handles = False  # such as a database's, which may be closed when it is let go
        self._is_live = False  # it has a thread or a socket, whose other end would not go back with it
        self._is_lost = False  # it has something that may change unseen, such as a running generator
        self._seen: dict[int, Any] = {}
        self._next: list[Any] = [root]
        while self._next:
            self._visit_level()
        self._seen.clear()

    def run(self) -> bool:
        """Put everything back. False if that cannot be done, and the object must not be used again."""
        let_go: list[Any] = []
        is_restored = not self._is_lost
        # It goes on after a failure, for the sake of what a new object would share with this one.
        for record in (*self._records, self._memory):
            try:
                is_restored &= record.restore(let_go)
            except Exception:  # such as a file that has been closed
                is_restored = False
        if is_restored and let_go:
            return not self._is_live and not (self.has_handles and Undo(let_go).has_handles)
        return is_restored

    def _visit_level(self) -> None:
        level, self._next = self._next, []
        kinds = {kind for kind in set(map(type, level)) if not _is_left_alone(kind)}
        by_kind: defaultdict[type, list[Any]] = defaultdict(list)
        for value in level if kinds else ():
            if type(value) is tuple:  # often millions, and any cycle also leads through something else
                self._next += value
            elif type(value) in kinds and id(value) not in self._seen:
                self._seen[id(value)] = value
                by_kind[type(value)].append(value)
        for kind, values in by_kind.items():
            for start in range(0, len(values), _CHUNK):
                try:
                    self._visit(kind, values[start : start + _CHUNK])
                except Exception:  # such as a dict that a thread is changing
                    self._is_lost = True

    def _visit(self, kind: type, values: list[Any]) -> None:
        torch = sys.modules.get("torch")
        if issubclass(kind, type):
            own = list(filter(_is_users, values))
            self._hold(own, records.CLASS)
            self._next += [base for each in own for base in each.__bases__]
        elif kind is FunctionType:
            for each in filter(_is_users, values):
                self._next += [each.__closure__, each.__defaults__, each.__kwdefaults__]
        elif kind is CellType:
            self._hold(values, records.member("cell_contents"))
        elif kind in (MethodType, BuiltinMethodType):
            self._next += [getattr(each, name, None) for each in values for name in ("__self__", "__func__")]
        elif kind is functools.partial:
            self._next += [part for each in values for part in (each.func, each.args, each.keywords)]
        elif issubclass(kind, threading.local):
            self._next += map(vars, values)
        elif issubclass(kind, (threading.Thread, socket.socket)):
            self._is_live = True
        elif issubclass(kind, (io.IOBase, mmap.mmap)):
            self._visit_files(values)
        elif issubclass(kind, np.ndarray):
            self._visit_arrays(values)
        elif torch and issubclass(kind, torch.Tensor):
            self._visit_tensors(values, torch)
        elif any(map(private_rng.is_generator, values)):
            self._visit_generators(list(filter(private_rng.is_generator, values)))
        elif issubclass(kind, (random.Random, np.random.RandomState, torch.Generator if torch else ())):
            pass  # a global generator, which each job seeds
        elif package_of(kind) == "pandas":  # reading one changes its insides
            self._seal(values)
        else:
            self._visit_objects(kind, values)

    def _visit_objects(self, kind: type, values: list[Any]) -> None:
        if base := next((base for base in records.CONTAINERS if issubclass(kind, base)), None):
            self._hold(values, records.CONTAINERS[base])
        elif issubclass(kind, (tuple, frozenset)):
            items: Any = tuple.__iter__ if issubclass(kind, tuple) else frozenset.__iter__
            self._next += chain.from_iterable(map(items, values))
        elif _is_native(kind):
            self._is_lost |= hasattr(kind, "__next__")
            self._seal(values)
        self._visit_attributes(kind, values)

    def _visit_attributes(self, kind: type, values: list[Any]) -> None:
        names = slots_of(kind) + ["__dict__"] * bool(kind.__dictoffset__) + ["__class__"] * _is_users(kind)
        for name in names:
            self._hold(values, records.member(name))

    def _visit_files(self, files: list[Any]) -> None:
        for file in files:
            if isinstance(file, (io.BytesIO, io.StringIO)):
                self._records.append(records.FilePosition(file))
                self._seal([file])
            elif file.closed:
                continue
            elif isinstance(file, mmap.mmap) or not file.writable():  # a log is not written over
                self._records.append(records.FilePosition(file))

    def _visit_generators(self, generators: list[Any]) -> None:
        self._records += map(records.GeneratorState, generators)
        self._seal(generators)  # for what is not in the state, such as numpy's count of spawns

    def _visit_arrays(self, arrays: list[Any]) -> None:
        self._records.append(records.Layouts(arrays))
        if type(arrays[0]) is np.memmap:
            return
        objects, odd = [], []
        for array in arrays:
            if isinstance(array.base, np.ndarray):
                self._next.append(array.base)
            elif array.dtype == object:
                objects.append(array)
            elif array.dtype.hasobject or not array.flags.forc:
                odd.append(array)
            elif array.flags.writeable:
                self._memory.add(array, array.ctypes.data, array.nbytes)
        self._hold(objects, records.OBJECT_ARRAY)
        self._seal(odd)
        self._visit_attributes(type(arrays[0]), arrays)

    def _visit_tensors(self, tensors: list[Any], torch: Any) -> None:
        plain: list[Any] = []
        odd: list[Any] = []
        for tensor in tensors:
            is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
            (plain if is_plain else odd).append(tensor)
            if is_plain and not (storage := tensor.untyped_storage()).is_shared():
                self._memory.add(storage, storage.data_ptr(), storage.nbytes())
        self._records += [records.Layouts(plain)] if plain else []
        self._seal(odd)

    def _hold(self, holders: list[Any], form: records.Form) -> None:
        record = records.Holders(holders, form)
        self._records.append(record)
        self._next += record.items

    def _seal(self, values: Iterable[Any]) -> None:
        if values := list(values):
            record = records.Sealed(values)
            self._records.append(record)
            self.has_handles |= record.are_handles


def _is_left_alone(kind: type) -> bool:
    if issubclass(kind, (*_CONSTANT, _CACHED_FUNCTION)):
        return True
    is_looked_at = issubclass(kind, (threading.Thread, threading.local)) or hasattr(kind, "__next__")
    return package_of(kind) in _SERVICES and not is_looked_at


def _is_users(code: Any) -> bool:
    """A class or function that is not from the standard library or an installed package."""
    file = getattr(sys.modules.get(code.__module__), "__file__", "")
    return package_of(code) not in _NOT_USERS and "-packages" not in str(file)


def _is_native(kind: type) -> bool:
    """Its instances hold more than their attributes."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return bool(kind.__itemsize__) or kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER
