"""What objects of each kind held at one moment, and how to put that back. `undo.py` finds the objects.

A record covers many objects of one type, so that a million samples are compared at the speed of C.
"""

from __future__ import annotations

import bisect
import ctypes
import io
import operator
import pickle
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, Protocol
from zlib import crc32

import numpy as np

from stoker.state import private_rng
from stoker.state.code_variables import Attributes

COPY_BYTES = 64 << 20  # of one dataset's arrays. The rest have only a checksum.
_ABSENT = object()
_flat = chain.from_iterable


class Record(Protocol):
    def restore(self, let_go: list[Any]) -> bool:
        """False if a change cannot be undone. Adds to `let_go` what it puts back that had been removed."""


class Form(NamedTuple):
    """How one kind of holder is read and written, past any methods that a subclass overrides."""

    size: Callable[[Any], int]
    read: Callable[[list[Any]], Iterable[Any]]  # the items of all these holders
    write: Callable[[Any, list[Any]], object]
    width: int = 1  # items for each unit of size


def _mapping(base: Any) -> Form:
    def write(holder: Any, items: list[Any]) -> None:
        base.clear(holder)
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(holder, key, value)

    return Form(base.__len__, lambda holders: _flat(_flat(map(base.items, holders))), write, 2)


def _collection(base: Any, add: Callable[[Any, Any], object]) -> Form:
    def write(holder: Any, items: list[Any]) -> None:
        base.clear(holder)
        add(holder, items)

    return Form(base.__len__, lambda holders: _flat(map(base.__iter__, holders)), write)


def _write_objects(array: Any, items: list[Any]) -> None:
    for index, item in zip(np.ndindex(array.shape), items, strict=True):
        np.ndarray.__setitem__(array, index, item)


def _class_items(kind: type) -> dict[str, Any]:
    """Sorted, since the order cannot be put back. Python and its libraries cache under dunder names."""
    return {name: value for name, value in sorted(vars(kind).items()) if not name.startswith(("__", "_abc_"))}


def _write_class(kind: type, items: list[Any]) -> None:
    saved = dict(zip(items[::2], items[1::2], strict=True))
    for name in _class_items(kind).keys() - saved.keys():
        type.__delattr__(kind, name)
    for name, value in saved.items():
        type.__setattr__(kind, name, value)


def member(name: str) -> Form:
    """An attribute that is not in a `__dict__`, such as a slot."""

    def read_one(holder: Any) -> Any:
        try:
            return Attributes(holder)[name]
        except KeyError:
            return _ABSENT

    def read(holders: list[Any]) -> list[Any]:
        try:
            return list(map(object.__getattribute__, holders, repeat(name)))
        except (AttributeError, ValueError):  # an empty slot or cell
            return list(map(read_one, holders))

    def write(holder: Any, items: list[Any]) -> None:
        if items[0] is _ABSENT:
            object.__delattr__(holder, name)
        else:
            object.__setattr__(holder, name, items[0])

    return Form(lambda _: 1, read, write)


CONTAINERS = {
    OrderedDict: _mapping(OrderedDict),  # before its base
    dict: _mapping(dict),
    list: _collection(list, list.extend),
    deque: _collection(deque, deque.extend),
    set: _collection(set, set.update),
}
OBJECT_ARRAY = Form(np.size, lambda arrays: _flat(array.flat for array in arrays), _write_objects)
CLASS = Form(
    lambda kind: len(_class_items(kind)),
    lambda kinds: _flat(_flat(_class_items(kind).items() for kind in kinds)),
    _write_class,
    2,
)


class Holders:
    """Containers or attributes, and the very objects that they held."""

    def __init__(self, holders: list[Any], form: Form) -> None:
        self._holders, self._form = holders, form
        self._sizes, self.items = list(map(form.size, holders)), list(form.read(holders))

    def restore(self, let_go: list[Any]) -> bool:
        if self._is_unchanged():
            return True
        form, items = self._form, iter(self.items)
        for holder, size in zip(self._holders, self._sizes, strict=True):
            saved, now = list(islice(items, size * form.width)), list(form.read([holder]))
            if len(saved) != len(now) or any(map(operator.is_not, saved, now)):
                kept = set(map(id, now))
                let_go += [item for item in saved if id(item) not in kept]
                form.write(holder, saved)
        return self._is_unchanged()  # a set may come back in another order

    def _is_unchanged(self) -> bool:
        if list(map(self._form.size, self._holders)) != self._sizes:
            return False
        return all(map(operator.is_, self._form.read(self._holders), self.items))


class Layouts:
    """The shapes of arrays or tensors, which can be changed in place too."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values
        self._layouts = self._checksum()

    def restore(self, let_go: list[Any]) -> bool:
        return self._checksum() == self._layouts

    def _checksum(self) -> int:
        if isinstance(self._values[0], np.ndarray):
            return hash(tuple(map(operator.attrgetter("shape", "strides", "dtype"), self._values)))
        return hash(tuple((each.data_ptr(), each.shape, each.stride(), each.dtype) for each in self._values))


class Memory:
    """The bytes of a dataset's arrays and tensors, except where they are a mapped file or shared."""

    def __init__(self) -> None:
        self._mapped = _mapped_ranges()
        self._blocks: dict[tuple[int, int], tuple[Any, int, bytes | None]] = {}  # owner, checksum and copy
        self._room = COPY_BYTES

    def add(self, owner: Any, address: int, size: int) -> None:
        """`owner` is the array, or the tensor's storage."""
        if size and (address, size) not in self._blocks and not bisect.bisect(self._mapped, address) % 2:
            view, copy = _PROCESS[address : address + size], None
            if size <= self._room:
                copy, self._room = bytes(view), self._room - size
            self._blocks[address, size] = owner, crc32(view), copy

    def restore(self, let_go: list[Any]) -> bool:
        for (address, size), (owner, checksum, copy) in self._blocks.items():
            if not isinstance(owner, np.ndarray) and (owner.data_ptr(), owner.nbytes()) != (address, size):
                return False  # resized. numpy refuses that while we hold the array.
            if crc32(view := _PROCESS[address : address + size]) != checksum:
                if copy is None:
                    return False
                view[:] = copy
        return True


# Indexed by address. `Tensor.numpy()` would keep a tensor from ever being resized.
_PROCESS = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


def _mapped_ranges() -> list[int]:
    """The start and the end of each mapping that has a file, in order. A checksum would read all of it."""
    with suppress(OSError):
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        return [int(edge, 16) for row in rows if row[4] != b"0" for edge in row[0].split(b"-")]
    return []


class FilePosition:
    """Where a file that is open for reading stood."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, file.tell()

    def restore(self, let_go: list[Any]) -> bool:
        self._file.seek(self._position)
        return True


class GeneratorState:
    """A private random generator."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._state = generator, private_rng.get_state(generator)

    def restore(self, let_go: list[Any]) -> bool:
        private_rng.set_state(self._generator, self._state)
        return True


class Sealed:
    """Objects whose insides cannot be written. A checksum of their pickle tells whether they have changed.

    Those that cannot be pickled are handles, of which it is only known whether they are open.
    """

    def __init__(self, values: list[Any]) -> None:
        self._values = values
        self._checksum = _PickleChecksum.of(values)
        self.are_handles = self._checksum is None
        self._open = self._which_are_open()

    def restore(self, let_go: list[Any]) -> bool:
        if self.are_handles:
            return self._which_are_open() == self._open
        return _PickleChecksum.of(self._values) == self._checksum

    def _which_are_open(self) -> list[bool]:
        return list(map(_is_open, self._values)) if self.are_handles else []


def _is_open(handle: Any) -> bool:
    try:
        return bool(handle) and getattr(handle, "closed", False) is not True
    except Exception:
        return False


class _PickleChecksum(io.RawIOBase):
    """A file that keeps only a checksum of what is written to it."""

    value = 0

    @classmethod
    def of(cls, value: Any) -> int | None:
        file = cls()
        pickler = _StablePickler(file, 5)
        pickler.fast = True  # without the memo, which depends on what else refers to an object
        try:
            pickler.dump(value)
        except Exception:
            return None
        return file.value

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        self.value = crc32(view, self.value)
        return len(view)


class _StablePickler(pickle.Pickler):
    """Gives the same bytes for an object that has not changed. They are never loaded."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # torch's own pickle holds addresses
            dense = value.detach().to_dense().cpu().contiguous()
            return tuple, ([tuple(dense.shape), dense.view(-1).view(torch.uint8).numpy()],)
        if isinstance(value, (type, FunctionType)) and value is not tuple:  # it may have no importable name
            return tuple, ([id(value)],)
        return NotImplemented
