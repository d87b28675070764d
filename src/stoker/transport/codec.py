"""Values to bytes and back: a pickle, and beside it a buffer for each tensor and each large array.

Unpickling puts whatever it is given in the place of an out-of-band buffer. So `decode` makes the tensors
itself, straight from their buffers and forms, and the pickle only arranges them.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from stoker.transport import names
from stoker.transport.arena import Block
from stoker.transport.names import Peer
from stoker.transport.segments import LARGE_BYTES, Bytes, Form, TensorBytes

BUFFER_OVERHEAD = 256  # the objects that hold and describe a buffer
_OWN_MODULES = {"stoker.transport.tensors", "stoker.transport.names"}
Place = Callable[[memoryview], Bytes]


class Packed(NamedTuple):
    """An encoded value. `decode` also takes it as a plain tuple, which is cheaper to pickle."""

    body: bytes
    forms: list[Form | None]  # None for a buffer that is no tensor
    buffers: list[Any]
    nbytes: int


def encode(
    value: object,
    place: Place = np.copy,
    peer: Peer = Peer.FORKED,
    make_pickler: Callable[..., Pickler] | None = None,
) -> Packed:
    """Pickle a value; `place` gives each large buffer a lasting home, which later changes do not reach."""
    forms: list[Form | None] = []
    buffers: list[Any] = []
    nbytes = 0

    def keep_in_body(buffer: pickle.PickleBuffer) -> bool:
        nonlocal nbytes
        raw = buffer.raw()
        source: Any = raw.obj
        form = source.form if isinstance(source, TensorBytes) else None
        if type(source) is Block:
            buffers.append(buffer)
        elif raw.nbytes >= LARGE_BYTES:
            buffers.append(pickle.PickleBuffer(place(raw)))  # type: ignore[arg-type]
        elif form:
            buffers.append(bytearray(raw))
        else:
            return True
        forms.append(form)
        nbytes += raw.nbytes + BUFFER_OVERHEAD
        return False

    file = io.BytesIO()
    pickler = (make_pickler or Pickler)(file, 5, buffer_callback=keep_in_body)
    pickler.peer = peer
    pickler.dump(value)
    body = file.getvalue()
    return Packed(body, forms, buffers, nbytes + len(body))


def decode(packed: Packed, borrows: bool = False) -> Any:
    """The value. Its large tensors are views of the packed buffers.

    With `borrows` its arrays are too, which is only for a value that no user code will see.
    """
    body, forms, buffers, _ = packed
    if any(forms):
        import torch
    parts = []
    for form, buffer in zip(forms, buffers, strict=True):
        if type(buffer) is tuple:  # a block, from `Channel.receive`
            buffer, use = buffer
            if form:
                use.forks = ()
            elif not borrows:  # unlike a tensor from a worker, an array is private to a process that forks
                buffer = buffer.copy()
        if form:
            shape, code, dtype = form
            part = torch.from_numpy(np.ndarray(shape, code, buffer))
            if dtype:
                part = part.view(dtype)
            # A small buffer is copied to memory aligned as torch's is: BLAS rounding can depend on that.
            buffer = part.clone() if type(buffer) is bytearray else part
        parts.append(buffer)
    return pickle.loads(body, buffers=parts)


class Pickler(pickle.Pickler):
    """A pickler for batches: it also takes local classes and lambdas, and sends tensors as raw buffers."""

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
        if not (torch and issubclass(kind, torch.Tensor)):
            return NotImplemented
        if not value.is_cpu and self.peer is not Peer.REMOTE:
            return torch.multiprocessing.reductions.reduce_tensor(value)  # a handle to device memory
        if self._tensors is None:
            from stoker.transport.tensors import TensorReducer

            self._tensors = TensorReducer(for_decode=True)
        return self._tensors.reduce(value)


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """numpy would keep a read-only array read-only, and put a strided one in the body."""
    flags = array.flags
    if flags.writeable and flags.forc:
        return NotImplemented
    return array.copy("A").__reduce_ex__(5)
