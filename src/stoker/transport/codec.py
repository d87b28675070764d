"""Values to bytes and back, with each large array in a buffer of its own."""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from stoker.transport import names
from stoker.transport.names import Peer
from stoker.transport.segments import LARGE_BYTES, Bytes

_UINT8 = np.dtype(np.uint8)
Place = Callable[[Bytes], Bytes]


class Packed(NamedTuple):
    """An encoded value. Later changes to the value do not reach it, unless it was built in a block."""

    body: Any  # a pickle, or the layout of a flat container of tensors
    buffers: list[Any]
    nbytes: int


def encode(value: object, place: Place = np.copy, peer: Peer = Peer.FORKED) -> Packed:
    """Pickle a value; `place` gives each large buffer a lasting home."""
    if "torch" in sys.modules and (flat := _flat().flatten(value, place)):
        return Packed(*flat)
    buffers: list[pickle.PickleBuffer] = []
    nbytes = 0

    def keep_in_body(buffer: pickle.PickleBuffer) -> bool:
        nonlocal nbytes
        raw = buffer.raw()
        if raw.nbytes < LARGE_BYTES:
            return True
        nbytes += raw.nbytes
        buffers.append(pickle.PickleBuffer(place(as_bytes(raw))))  # type: ignore[arg-type]
        return False

    file = io.BytesIO()
    pickler = _Pickler(file, 5, buffer_callback=keep_in_body)
    pickler.peer = peer
    pickler.dump(value)
    body = file.getvalue()
    return Packed(body, buffers, nbytes + len(body))


def decode(packed: Packed) -> Any:
    """The value, whose large arrays are views of the packed buffers."""
    body, buffers, _ = packed
    return _flat().unflatten(body, buffers) if type(body) is tuple else pickle.loads(body, buffers=buffers)


@functools.cache
def _flat() -> Any:
    return importlib.import_module("stoker.transport.flat")


def as_bytes(raw: memoryview) -> Bytes:
    source: Any = raw.obj
    if type(source) is np.ndarray and source.dtype is _UINT8 and source.ndim == 1:
        return source
    return np.frombuffer(raw, np.uint8)


class _Pickler(pickle.Pickler):
    peer = Peer.FORKED
    _tensors: Any = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            if value.__module__ in _OWN_MODULES or names.can_import(value, self.peer):
                return NotImplemented
            return names.reduce_function(value)
        if kind is np.ndarray:
            return _reduce_array(value)
        if isinstance(value, type):
            return NotImplemented if names.can_import(value, self.peer) else names.reduce_class(value)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return self._reduce_tensor(value, torch)
        return NotImplemented

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        if not tensor.is_cpu and self.peer is not Peer.REMOTE:
            return torch.multiprocessing.reductions.reduce_tensor(tensor)  # a handle to device memory
        if self._tensors is None:
            from stoker.transport.tensors import TensorReducer

            self._tensors = TensorReducer(compact=True)
        return self._tensors.reduce(tensor)


_OWN_MODULES = {"stoker.transport.tensors", "stoker.transport.names"}


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """numpy would keep a read-only array read-only, and put a strided one in the body."""
    flags = array.flags
    if flags.writeable and flags.forc:
        return NotImplemented
    return array.copy("A").__reduce_ex__(5)
