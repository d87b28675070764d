"""A description of a function or a value, part by part, that is equal in every process that has an equal one.

Each part has a path, such as "self/transform/size/". Of a function the parts are its code, its defaults, and
what it reads of its closure, its module and its `self`. An object's parts are what pickle would save of it.
Unlike `state.walk`, this leaves out no record, since any of them may decide a result.
"""

from __future__ import annotations

import copyreg
import ctypes
import functools
import inspect
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from stoker.cache import data_digests, kinds
from stoker.cache.definitions import code_digest, name_of, release_of, surroundings_of
from stoker.cache.records import records_digest
from stoker.cache.shared_list import SharedList
from stoker.cache.uses import uses_in
from stoker.interrupts import is_interrupt
from stoker.state.code_variables import Attributes, attributes_of
from stoker.state.training_loop import TrainingLoop

SCALARS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_CONTAINERS = (list, tuple, dict, set, frozenset)
_MOST_ITEMS, _MOST_PARTS, _CHUNK = 32, 20_000, 4096  # past either of the first two, a container is one part
_ONLY_TAKES = {".append", ".appendleft", ".add", ".extend"}
_CTYPES = ctypes.c_int.__mro__[-2]
_ABSENT = object()


class Fingerprint:
    """The parts of some values, and where they were found.

    Args:
        token: Stands for each part that cannot be described, such as a connection.
        skipped: Paths not to look at.
        known: An earlier fingerprint's `large`, whose parts are taken to be unchanged inside.
    """

    is_of_data = False  # of arguments or a result, which are compared in full

    def __init__(
        self, token: bytes = b"", skipped: Iterable[str] = (), known: dict[int, Any] | None = None
    ) -> None:
        self.parts: dict[str, bytes] = {}
        self.places: list[tuple[str, Any, Any, Any]] = []  # a path, a holder, a key and the value there
        self.sized: list[Any] = []
        self.large: dict[int, tuple[Any, int, bytes]] = {}  # arrays and long containers, with their lengths
        self.opaque: dict[str, str] = {}  # the type of each part that `token` stands for
        self.shared: list[str] = []  # the numbers that other processes may change at any time
        self._token, self._skipped, self._known = token, frozenset(skipped), known or {}
        self._seen: dict[Any, tuple[Any, str]] = {}
        self._loop = TrainingLoop()

    def digest(self) -> bytes:
        return digest_of(self.parts)

    def add_call(self, function: Any, path: str = "") -> None:
        """Add all that a call of `function` depends on, besides its arguments."""
        if type(function) is functools.partial:
            self.add((function.args, function.keywords), f"{path}arguments/")
            self.add_call(function.func, path)
        elif type(function) is MethodType:
            self._add_method(function.__self__, function.__func__, f"{path}self/")
        elif type(method := inspect.getattr_static(type(function), "__call__", None)) is FunctionType:
            self._add_method(function, method, f"{path}self/")
        else:
            self.add(function, path)

    def add(self, value: Any, path: str) -> None:
        """Add the whole of a value."""
        kind = type(value)
        if path in self._skipped:
            return
        if kind in SCALARS:
            self.parts[path] = self._of_scalar(value)
            return
        if kind not in (tuple, frozenset, MethodType):  # which of those are shared is chance
            if id(value) in self._seen:
                self.parts[f"{path}is/"] = self._seen[id(value)][1].encode(errors="replace")
                return
            self._seen[id(value)] = (value, path)
        try:
            self._add_new(value, path)
        except Exception as error:
            if is_interrupt(error):
                raise
            self._add_opaque(value, path)

    def _of_scalar(self, value: Any) -> bytes:
        data = pickle.dumps(value, 4)
        return data if len(data) < 64 else xxh3_128_digest(data)

    def _add_new(self, value: Any, path: str) -> None:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in _CONTAINERS:
            self._add_container(value, path)
        elif kind is FunctionType:
            self._add_function(value, path)
        elif kind is MethodType:
            self._add_method(value.__self__, value.__func__, f"{path}self/")
        elif isinstance(value, type):
            self._add_class(value, path)
        elif isinstance(value, ModuleType):
            self._note(path, value.__name__, release_of(value.__name__))
        elif hasattr(kind, "cache_identity"):  # one of Stoker's own
            self.add(value.cache_identity(), f"{path}identity/")
        elif kind is SharedList:
            self.parts[path] = value.digest
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._add_large(value, path, data_digests.array_digest)
        elif isinstance(value, (np.memmap, bytearray, memoryview, pickle.PickleBuffer)):
            self._add_large(value, path, _of_buffer)
        elif torch and isinstance(value, torch.Tensor):
            self.add((kind, attributes_of(value)), f"{path}tensor/")
            self._add_large(value, path, data_digests.tensor_digest)
        elif isinstance(value, _CTYPES):
            self.shared.append(path)
            self._add_large(value, path, _of_buffer)
        elif isinstance(value, PurePath):
            self.add(str(value), f"{path}path/")
        elif kinds.stands_for_nothing(value):
            self._note(path, kind.__name__)
        elif (file := data_digests.opened_file(value)) is not None and not self.is_of_data:
            self._note(path, file)
        elif kinds.is_left_out(value, self._loop):
            self._add_opaque(value, path)
        else:
            self._add_object(value, path)

    def _note(self, path: str, *facts: object) -> None:
        self.parts[path] = xxh3_128_digest(ascii(facts).encode())

    def _add_opaque(self, value: Any, path: str) -> None:
        self.opaque[path], self.parts[path] = name_of(type(value)), self._token

    def _add_held(self, holder: Any, key: Any, value: Any, path: str) -> None:
        self.places.append((path, holder, key, value))
        self.add(value, path)

    def _add_large(self, value: Any, path: str, describe: Callable[..., bytes]) -> None:
        length = len(value) if type(value) in _CONTAINERS else 0
        known = self._known.get(id(value))
        if known is None or known[1] != length:
            known = (value, length, describe(value, may_be_mapped=not self.is_of_data))
        self.large[id(value)], self.parts[path] = known, known[2]

    def _add_container(self, container: Any, path: str) -> None:
        kind = type(container)
        if kind not in (tuple, frozenset):
            self.sized.append(container)
        is_long = len(container) > _MOST_ITEMS or len(self.parts) > _MOST_PARTS
        if kind in (set, frozenset) or (is_long and self._is_one_part(container)):
            self._add_large(container, path, self._of_container)
            return
        self._note(path, kind.__name__, len(container))
        items = list(container.items() if kind is dict else enumerate(container))
        if kind is dict and kinds.is_librarys_dispatch_table(container):
            items.sort(key=lambda item: item[0])
        for number, (key, item) in enumerate(items):
            if kind is dict:
                self.add(key, f"{path}key {number}/")
            if kind is tuple:
                self.add(item, f"{path}{number}/")
            else:
                name = f"{number} {key:.40}" if type(key) is str else number
                self._add_held(container, key, item, f"{path}{name}/")

    def _is_one_part(self, container: Any) -> bool:
        return True

    def _of_container(self, container: Any, **_: object) -> bytes:
        """By pickle, which is twenty times as fast as going part by part."""
        kind = type(container)
        digest = xxh3_128(kind.__name__.encode())
        if kind in (set, frozenset):
            digest.update(b"".join(sorted(map(self._of_item, container))))
            return digest.digest()
        items = iter(container.items() if kind is dict else container)
        while chunk := list(islice(items, _CHUNK)):
            are_scalars = SCALARS.issuperset(map(type, chunk))
            try:
                digest.update(records_digest(chunk, self._of_item, are_scalars=are_scalars))
            except Exception as error:
                if is_interrupt(error):
                    raise
                digest.update(b"".join(map(self._of_item, chunk)))
        return digest.digest()

    def _of_item(self, item: Any) -> bytes:
        """The digest of a value inside a long container, whose parts are not kept."""
        if type(item) in SCALARS:
            return self._of_scalar(item)
        outer = self.parts, self.places, self.sized, self.large, self.shared
        self.parts, self.places, self.sized, self.large, self.shared = {}, [], [], {}, []
        try:
            self.add(item, "an item/")
            return self.digest()
        finally:
            self.parts, self.places, self.sized, self.large, self.shared = outer

    def _add_object(self, value: Any, path: str) -> None:
        if attributes := attributes_of(value):
            self.sized.append(attributes)
            self.places += [
                (f"{path}{name}/", attributes, name, item) for name, item in [*attributes.items()]
            ]
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        if type(reduced) is str:  # a name in a module, as of a built-in or a decorated function
            module = getattr(value, "__module__", None)
            self._note(path, reduced, release_of(module))
            self.add(attributes.get("__wrapped__"), f"{path}wrapped/")
            return
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(value) is BuiltinFunctionType:  # a method, as in `self.table.get`
            make = None
        self.add((make, arguments, list(items or ()), list(pairs or ())), f"{path}made by/")
        state = data_digests.json_fields(state) or state
        if type(state) is dict and all(type(name) is str for name in state):
            for name in sorted(state.keys() - {kinds.MEMOS}):
                self.add(state[name], f"{path}{name}/")
        else:
            self.add(state, f"{path}state/")

    def _add_class(self, kind: type, path: str) -> None:
        self._note(path, name_of(kind), release := release_of(kind.__module__))
        if release is None:
            self.add(kind.__bases__, f"{path}bases/")
            for name, member in sorted(vars(kind).items()):
                function = kinds.function_of(member)
                if function and not name.startswith("__annotate"):
                    self.add(function, f"{path}{name}/")
                elif not (name.startswith("__") or inspect.isdatadescriptor(member)):
                    self._add_held(vars(kind), name, member, f"{path}{name}/")

    def _add_function(self, function: FunctionType, path: str) -> None:
        code, scope = function.__code__, function.__globals__
        release = release_of(scope.get("__name__"))
        if release is not None and "<" not in function.__qualname__ and "__wrapped__" not in vars(function):
            self._note(path, name_of(function), release)
            return
        self._note(path, code_digest(code), release, release is None and surroundings_of(function))
        for name in ("__defaults__", "__kwdefaults__"):
            self.add(getattr(function, name), f"{path}{name}/")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for variable, is_global, chain in uses_in(code):
            if is_global and release is None and variable in scope:
                self._add_read(scope, variable, chain, f"{path}{variable}/")
            elif not is_global and variable in cells and variable != "__class__":
                self._add_read(Attributes(cells[variable]), "cell_contents", chain, f"{path}{variable}/")

    def _add_method(self, owner: Any, function: Any, path: str) -> None:
        """What a method reads of its owner, at the owner's `path`."""
        if (key := (id(owner), id(function))) in self._seen:
            return
        self._seen[key] = ((owner, function), path)
        self.add(function, f"{path}{getattr(function, '__qualname__', '')}()/")
        code = getattr(function, "__code__", None)
        inherited = kinds.methods_for_super(type(owner), code) if code and code.co_argcount else None
        if code is None or inherited is None or not kinds.is_transparent(owner):
            self.add(owner, path)
            return
        for method in inherited:
            self._add_method(owner, method, path)
        for variable, is_global, chain in uses_in(code):
            if variable == code.co_varnames[0] and not is_global:
                self._add_chain(owner, chain, path)

    def _add_read(self, holder: Any, key: Any, chain: tuple[str, ...], path: str) -> None:
        try:
            value = holder[key]
        except KeyError:  # an empty cell
            return
        self.places.append((path, holder, key, value))
        if path not in self._skipped:
            self._add_chain(value, chain, path)

    def _add_chain(self, value: Any, chain: tuple[str, ...], path: str) -> None:
        """The part of a value that `chain` leads to, or the whole if it cannot be followed without a call."""
        kind = type(value)
        if not chain:
            self.add(value, path)
            return
        name, rest = chain[0][1:], chain[1:]
        if kind in (list, set, deque) and chain[0] in _ONLY_TAKES:
            return
        if chain[0].startswith("["):
            holder = value if kind is dict and name in value else None
        elif isinstance(value, ModuleType):
            holder = vars(value) if name in vars(value) and release_of(value.__name__) is None else None
        elif kinds.is_transparent(value):
            attributes = attributes_of(value)
            defined: Any = next((vars(base) for base in kind.__mro__ if name in vars(base)), {})
            member = defined.get(name, _ABSENT)
            self.sized.append(attributes)
            if (function := kinds.function_of(member)) and (
                name not in attributes or type(member) is property
            ):
                self.places.append((f"{path}{name}/", defined, name, member))
                if type(member) in (staticmethod, classmethod):
                    self.add(function if type(member) is staticmethod else kind, f"{path}{name}/")
                else:
                    self._add_method(value, function, path)
                return
            if member is _ABSENT and name not in attributes and not hasattr(kind, "__getattr__"):
                return  # it is set later
            holder = attributes if name in attributes else defined
            holder = None if name not in holder or hasattr(type(member), "__get__") else holder
        else:
            holder = None
        if holder is None:
            self.add(value, path)
        else:
            self._add_read(holder, name, rest, f"{path}{name}/")


def digest_of(parts: dict[str, bytes]) -> bytes:
    return xxh3_128_digest(ascii(sorted(parts.items())).encode())


def _of_buffer(value: Any, *, may_be_mapped: bool) -> bytes:
    array = np.asarray(value) if isinstance(value, np.memmap) else np.frombuffer(value, np.uint8)
    return data_digests.array_digest(array, may_be_mapped=may_be_mapped)
