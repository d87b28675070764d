"""The usual batch, a flat container of contiguous tensors, encoded without pickling each tensor.

For cheap batches pickle would cost more than loading does. Imported only once torch is.
"""

from __future__ import annotations

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch

from stoker.transport.arena import block_at
from stoker.transport.segments import LARGE_BYTES, Bytes, Span

Layout = tuple[Any, ...]  # the container, its keys, and each tensor's dtype, shape and strides
_last_layout: Layout = ()
_Tensor, _strided, _frombuffer = torch.Tensor, torch.strided, torch.frombuffer
_from_numpy, _ndarray = torch.from_numpy, np.ndarray
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64")
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in (*_NAMES, "complex128", "uint16", "uint32")}
_NUMPY_DTYPES = {theirs: numpys for numpys, theirs in TORCH_DTYPES.items()}


def layout_of(container: type, keys: tuple[str, ...] | None, forms: list[Any]) -> Layout:
    return container.__name__, keys, forms


def flatten(value: Any, place: Callable[[Bytes], Bytes]) -> tuple[Layout, list[Any], int] | None:
    """The layout, a buffer for each tensor, and their size. None for any other kind of value."""
    global _last_layout
    kind, keys = type(value), None
    if kind is dict:
        keys, tensors = tuple(value), value.values()
    else:
        tensors = value if kind is list or kind is tuple else (value,)
    forms, extents = [], {}
    for tensor in tensors:
        if (
            type(tensor) is not _Tensor
            or tensor.layout is not _strided
            or tensor.is_nested
            or tensor.__dict__
        ):
            return None
        if tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return None
        size = tensor.nbytes
        if not (
            size and tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == size
        ):
            return None
        extents[tensor.data_ptr()] = size
        forms.append((tensor.dtype, tuple(tensor.shape), tensor.stride()))
    layout = layout_of(kind, keys, forms)
    if not forms or len(extents) < len(forms) or (keys and not {str}.issuperset(map(type, keys))):
        return None
    # The same object each time, so that a message of several batches holds it once.
    layout = _last_layout = last if (last := _last_layout) == layout else layout
    buffers: list[Any] = []
    for address, size in extents.items():
        data = block_at(address, size)
        data = Span(address, size, value).array() if data is None else data
        buffers.append(PickleBuffer(place(data)) if size >= LARGE_BYTES else bytearray(data))  # type: ignore[arg-type]
    return layout, buffers, sum(extents.values())


def unflatten(layout: Layout, buffers: list[Any]) -> Any:
    kind, keys, forms = layout
    tensors = []
    for (dtype, shape, strides), buffer in zip(forms, buffers, strict=True):
        if (
            1 not in shape and dtype in _NUMPY_DTYPES
        ):  # the strides follow from the shape, and this is quicker
            tensor = _from_numpy(_ndarray(shape, _NUMPY_DTYPES[dtype], buffer))
        else:
            tensor = _frombuffer(buffer, dtype=dtype).as_strided_(shape, strides)
        # A small buffer is copied to memory aligned as torch's is: BLAS rounding can depend on that.
        tensors.append(tensor.clone() if type(buffer) is bytearray else tensor)
    if kind == "dict":
        return dict(zip(keys, tensors, strict=True))
    return tensors if kind == "list" else tuple(tensors) if kind == "tuple" else tensors[0]
