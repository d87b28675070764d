"""`SharedList`: a read-only list that costs a worker no memory.

    | pickle of item 0 | pickle of item 1 | ... | padding | where each pickle starts, and the last one ends |

Reading an item writes nothing to the buffer, so unlike a list's pages, its pages are never copied.
"""

from __future__ import annotations

import io
import operator
import pickle
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from types import FunctionType
from typing import Any, NoReturn, SupportsIndex, TypeVar, overload

import xxhash

from stoker.interrupts import is_interrupt
from stoker.transport.names import Peer, can_import
from stoker.transport.shared_bytes import SharedBytes, share

T = TypeVar("T")

_CHUNK_BYTES = 1 << 18
_OFFSET_BYTES = 8
_SHOWN_ITEMS, _SHOWN_CHARACTERS = 3, 60
_WRITES = frozenset({"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"})
_READ_ONLY = "A SharedList is read-only. Change list(shared) instead, and make a new SharedList of that."


class SharedList(Sequence[T]):
    """A read-only list in shared memory, for a dataset's millions of paths or annotations.

    Reading an ordinary list's item writes its reference count, so in time every forked worker has its own
    copy of the list (copy-on-write). This one keeps its items pickled in one buffer, which all workers on the
    host read, under any start method and under torch's loader too.

    Each read unpickles the item, which takes about a microsecond for a small one. So it is the caller's own
    copy, and a change to it is not kept. A slice is an ordinary list.

    Args:
        items: Any iterable of things that can be pickled. With a generator, they never exist all at once.

    Example:
        >>> class Photos(torch.utils.data.Dataset):
        ...     def __init__(self, file):
        ...         self.records = stoker.SharedList(map(json.loads, open(file)))
        ...
        ...     def __getitem__(self, index):
        ...         record = self.records[index]
        ...         return read_image(record["path"]), record["label"]
    """

    __slots__ = ("__weakref__", "_bytes", "_definitions", "_digest", "_ends", "_starts", "_tables", "_view")
    _bytes: SharedBytes
    _definitions: tuple[Any, ...]
    _digest: bytes

    def __init__(self, items: Iterable[T] = ()) -> None:
        writer = _Writer()
        data = share(writer.chunks(iter(items)))
        # Read through the mapping, which keeps the pages from counting as one worker's private memory.
        digest = xxhash.xxh3_128(data.view)
        for each in writer.definitions:
            digest.update(
                f"{each.__module__.replace('__mp_main__', '__main__')}:{each.__qualname__};".encode()
            )
        self.__setstate__((data, len(writer.offsets) - 1, tuple(writer.definitions), digest.digest(), {}))

    @property
    def digest(self) -> bytes:
        """16 bytes that identify the contents. Equal lists may differ in it, if their pickles do."""
        return self._digest

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            if type(index) is slice:
                return list(self._read(self._starts[index], self._ends[index]))
            index = _integer(index)
        try:
            pickled = self._view[self._starts[index] : self._ends[index]]
        except IndexError:
            raise IndexError(f"index {index} is out of range for a SharedList of {len(self)} items") from None
        return pickle.loads(pickled, buffers=self._tables)

    def __iter__(self) -> Iterator[T]:
        return self._read(self._starts, self._ends)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, SharedList)):
            return NotImplemented
        if isinstance(other, SharedList) and self._digest == other.digest:
            return self._definitions == other._definitions
        return len(self) == len(other) and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        shown = [_shortened(repr(item)) for item in self[:_SHOWN_ITEMS]]
        if len(self) > _SHOWN_ITEMS:
            shown.append(f"... and {len(self) - _SHOWN_ITEMS:,} more")
        return f"{type(self).__name__}([{', '.join(shown)}])"

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(_READ_ONLY)

    def __delitem__(self, index: Any) -> NoReturn:
        raise TypeError(_READ_ONLY)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._bytes, len(self), self._definitions, self._digest, getattr(self, "__dict__", {})

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._bytes, length, self._definitions, self._digest, attributes = state
        if attributes:  # a subclass's
            vars(self).update(attributes)
        self._view = self._bytes.view
        offsets = self._view[-_OFFSET_BYTES * (length + 1) :].cast("Q")
        self._starts, self._ends = offsets[:-1], offsets[1:]
        self._tables = repeat(self._definitions)  # see `_Pickler`

    def _read(self, starts: Iterable[int], ends: Iterable[int]) -> Iterator[T]:
        for start, end in zip(starts, ends, strict=True):
            yield pickle.loads(self._view[start:end], buffers=self._tables)


def _refuse(self: Any) -> NoReturn:
    raise AttributeError(_READ_ONLY)


for _name in _WRITES:  # not by `__getattr__`, which would slow every read
    setattr(SharedList, _name, property(_refuse))


class _Writer:
    """Lays out the buffer of one list."""

    def __init__(self) -> None:
        self.offsets = array("Q", [0])
        self.definitions: dict[Any, int] = {}

    def chunks(self, items: Iterator[Any]) -> Iterator[Any]:
        file, written = io.BytesIO(), 0
        for item in items:
            try:
                # A new one each time, since clearing a memo takes as long as the largest item has made it.
                pickler = _Pickler(file, 5, buffer_callback=_is_data)
                pickler.definitions = self.definitions
                pickler.dump(item)
            except Exception as error:
                if is_interrupt(error) or isinstance(error, MemoryError):
                    raise
                raise TypeError(
                    f"SharedList keeps its items pickled, and item {len(self.offsets) - 1}, "
                    f"of type {type(item).__name__}, cannot be pickled: {error}"
                ) from error
            self.offsets.append(written + (size := file.tell()))
            if size >= _CHUNK_BYTES:
                yield file.getvalue()
                file, written = io.BytesIO(), written + size
        yield file.getvalue() + bytes(-self.offsets[-1] % _OFFSET_BYTES)
        yield memoryview(self.offsets).cast("B")


_TABLE = pickle.PickleBuffer(bytearray(1))


def _is_data(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _TABLE


class _Pickler(pickle.Pickler):
    """Pickles one item.

    A local class, or one from the main script, is written as its number in the list's table of definitions.
    The table travels with the job, which knows how to get such classes to a worker. Here it is written as an
    out-of-band buffer, since unpickling puts whatever it is given in the place of one.
    """

    definitions: dict[Any, int]
    _tensors: Any = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, type) or (kind is FunctionType and can_import(value, Peer.FORKED)):
            if can_import(value, Peer.REMOTE):
                return NotImplemented
            return operator.getitem, (_TABLE, self.definitions.setdefault(value, len(self.definitions)))
        torch = sys.modules.get("torch")
        if not (torch and issubclass(kind, torch.Tensor)):
            return NotImplemented
        # torch's own pickle is slow to read, and holds an address, which would change the digest.
        from stoker.transport.tensors import TensorReducer, is_plain

        if is_plain(value) and not vars(value) and value.untyped_storage().nbytes() > value.nbytes:
            value = value.detach().clone().requires_grad_(value.requires_grad)  # a row without its matrix
        self._tensors = self._tensors or TensorReducer(for_decode=False)
        return self._tensors.reduce(value)


def _integer(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        raise TypeError(f"SharedList indices must be integers or slices, not {index!r:.60}") from None


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
