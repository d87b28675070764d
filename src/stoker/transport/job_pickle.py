"""A job pickled once, for any number of spawned workers.

The pickle and its arrays go in one anonymous file, which each worker maps privately: the arrays are
shared until written to, as after a fork. What only multiprocessing can hand to a child (locks,
queues, shared tensors, `SharedBytes`) is left out, and goes with each worker's own arguments. A class whose
pickle depends on where the worker runs has a method `reduce_for(peer)`, used in place of `__reduce__`.

Pickling `random.random` or `np.random.rand` copies the global generator behind it. If a job's
`names_global_generators` is true, they stand for the worker's own instead, as they do after a fork.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import io
import os
import pickle
import pkgutil
import sys
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from stoker.transport import names
from stoker.transport.names import Peer
from stoker.transport.segments import LARGE_BYTES, Segment, create_file
from stoker.transport.shared_bytes import SharedBytes

_ALIGNMENT = 64
_GLOBAL_GENERATORS = ("random:random.__self__", "numpy.random:random.__self__", "torch:default_generator")
_inherited: list[Any] = []  # while a job is being unpickled


class Contents(NamedTuple):
    """What a worker needs besides the file."""

    extents: list[tuple[int, int]]  # offset and size: the pickle, then its buffers
    inherited: list[Any]
    parts: list[bytearray] | None = None  # the same themselves, if `ulimit -f` allows no such file


def pickle_job(job: object, peer: Peer) -> tuple[bytes, list[memoryview], list[Any]]:
    """The pickle, its large buffers, and the objects that a child has to inherit."""
    buffers: list[memoryview] = []

    def keep_in_body(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE_BYTES:
            buffers.append(raw)
        return raw.nbytes < LARGE_BYTES

    file = io.BytesIO()
    pickler = _JobPickler(file, peer, keep_in_body)
    if getattr(job, "names_global_generators", False):
        pickler.by_name = {id(pkgutil.resolve_name(name)): name for name in _GLOBAL_GENERATORS}
    pickler.dump((job, pickler.by_value))  # the list fills while the job is pickled
    return file.getvalue(), buffers, pickler.inherited


def unpickle_job(body: Any, buffers: list[Any], inherited: list[Any]) -> Any:
    _inherited[:] = inherited
    try:
        job, by_value = pickle.loads(body, buffers=buffers)
    finally:
        _inherited.clear()
    for kind, identity, qualified_name in by_value:
        names.trainer_ids[kind] = identity
        kind.__qualname__ = qualified_name  # cloudpickle drops it, and a generator's seed depends on its path
    return job


def write(job: object) -> tuple[int, Contents]:
    """The descriptor of a file that holds the job."""
    body, buffers, inherited = pickle_job(job, Peer.SPAWNED)
    descriptor, extents = create_file(0), []
    try:
        with open(descriptor, "wb", closefd=False) as file:
            for data in (memoryview(body), *buffers):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                extents.append((file.tell(), data.nbytes))
                file.write(data)
            file.seek(0)  # at its end, `inherited_files` would look for who writes to it
    except BaseException as error:
        if isinstance(error, OSError) and error.errno == errno.EFBIG:
            os.lseek(descriptor, 0, os.SEEK_SET)
            return descriptor, Contents([], inherited, [bytearray(body), *map(bytearray, buffers)])
        os.close(descriptor)
        raise
    return descriptor, Contents(extents, inherited)


def read(descriptor: int, contents: Contents) -> Any:
    if contents.parts:
        return unpickle_job(contents.parts[0], contents.parts[1:], contents.inherited)
    segment = Segment(descriptor, private=True)
    body, *buffers = (segment.view(*extent) for extent in contents.extents)
    return unpickle_job(body, buffers, contents.inherited)


def _inherit(number: int) -> Any:
    return _inherited[number]


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickler that leaves out what a child has to inherit, and sends tensors as raw buffers."""

    def __init__(self, file: io.BytesIO, peer: Peer, buffer_callback: Any) -> None:
        super().__init__(file, 5, buffer_callback=buffer_callback)
        self.inherited: list[Any] = []
        self.by_value: list[tuple[type, int, str]] = []
        self.by_name: dict[int, str] = {}  # by id
        self._peer = peer
        self._tensors: Any = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)):
            importable = names.can_import(value, self._peer)
            if importable and value.__module__ == "__main__":
                return NotImplemented  # by name, as torch does, so that it sees the script's globals
            if not importable and isinstance(value, type):
                self.by_value.append((value, id(value), value.__qualname__))
            return super().reducer_override(value)
        if id(value) in self.by_name:
            return pkgutil.resolve_name, (self.by_name[id(value)],)
        if reduce_for := getattr(type(value), "reduce_for", None):
            return reduce_for(value, self._peer)
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and isinstance(value, torch.Tensor)
        if self._peer is Peer.SPAWNED and (_is_shared_tensor(value) if is_tensor else _is_handle(value)):
            self.inherited.append(value)
            return _inherit, (len(self.inherited) - 1,)
        if is_tensor:
            if self._tensors is None:
                from stoker.transport.tensors import TensorReducer

                self._tensors = TensorReducer(for_decode=False)
            return self._tensors.reduce(value)
        return super().reducer_override(value)


def _is_shared_tensor(tensor: Any) -> bool:
    return not tensor.is_cpu or (str(tensor.layout) == "torch.strided" and bool(tensor.is_shared()))


def _is_handle(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (ctypes.Array, ctypes.Structure)) or isinstance(kind, type(ctypes.c_int)):
        return hasattr(value, "_wrapper")  # made by multiprocessing.sharedctypes
    if kind is SharedBytes:
        return value.file is not None
    return _is_handle_class(kind)  # type: ignore[arg-type,unused-ignore]


@functools.lru_cache(maxsize=256)
def _is_handle_class(kind: type) -> bool:
    return any(str(base.__module__).split(".")[0] in ("multiprocessing", "socket") for base in kind.__mro__)
