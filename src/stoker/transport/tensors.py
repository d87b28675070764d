"""Pickling CPU tensors as raw buffers. Imported only once torch is."""

from __future__ import annotations

import math
import operator
import pickle
from typing import Any

import numpy as np
import torch

from stoker._compat import torch as torch_private
from stoker.transport.segments import Bytes, Form, bytes_at

_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64")
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in (*_NAMES, "complex128", "uint16", "uint32")}
_CODES = {theirs: numpys.char for numpys, theirs in TORCH_DTYPES.items()}
_MOST_AXES = 32  # of a numpy array
_Tensor, _strided = torch.Tensor, torch.strided


def is_plain(value: Any) -> bool:
    """An ordinary dense tensor on the CPU."""
    return (
        type(value) is _Tensor
        and value.is_cpu
        and value.layout is _strided
        and not (value.is_nested or value.is_quantized)
    )


def form_of(shape: tuple[int, ...], dtype: torch.dtype) -> Form:
    return (shape, _CODES[dtype], None) if dtype in _CODES else (shape, f"i{dtype.itemsize}", dtype)


def tensor_over(memory: Any, form: Form, offset: int = 0) -> torch.Tensor:
    shape, code, dtype = form
    tensor = torch.from_numpy(np.ndarray(shape, code, memory, offset))
    return tensor.view(dtype) if dtype else tensor


def bytes_of(tensor: torch.Tensor) -> Bytes:
    """A contiguous tensor's memory. Unlike `.numpy()`, this leaves the tensor resizable."""
    return np.asarray(bytes_at(tensor.data_ptr(), tensor.nbytes, tensor))


class TensorReducer:
    """Reduces the tensors of one pickle. Those that share a storage still do afterwards.

    `for_decode` is for batches: a small view travels without the large storage behind it, and `decode`
    makes each tensor that fills its storage. One that requires grad arrives as a leaf, without its graph.
    """

    def __init__(self, *, for_decode: bool) -> None:
        self._for_decode = for_decode
        # Each storage's buffer, by address and size. It is in a list, which pickle writes only once.
        self._storages: dict[tuple[int, int], list[Any]] = {}

    def reduce(self, tensor: torch.Tensor) -> Any:
        """A reduction, or NotImplemented for a tensor that torch has to pickle itself."""
        if is_plain(tensor) and not (tensor.requires_grad or tensor.__dict__):
            return self._reduce_plain(tensor)
        if tensor.layout in _SPARSE and type(tensor) is torch.Tensor and tensor.is_cpu:
            return _reduce_sparse(tensor)
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return NotImplemented
        if type(tensor) is torch.Tensor and not tensor.__dict__:
            return self._reduce_plain(tensor)
        return self._reduce_subclass(tensor)

    def _reduce_plain(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        requires_grad = tensor.requires_grad
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        size, nbytes = storage.nbytes(), tensor.nbytes
        if self._for_decode and size > 2 * nbytes:
            return self._reduce_plain(tensor.detach().clone().requires_grad_(requires_grad))
        key = (storage.data_ptr(), size)
        shape = tuple(tensor.shape)
        if size and key not in self._storages:
            data: Any = bytes_at(*key, storage)
            holder = self._storages[key] = [pickle.PickleBuffer(data)]
            if self._for_decode and not requires_grad and size == nbytes and _has_c_strides(tensor, shape):
                data.form = form_of(shape, tensor.dtype)
                return operator.getitem, (holder, 0)
            data.form = form_of((size,), torch.uint8)
        layout = (tensor.storage_offset(), shape, tensor.stride())
        return _tensor, (self._storages.get(key), tensor.dtype, layout, requires_grad)

    def _reduce_subclass(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or (
            kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            return NotImplemented
        # torch rebuilds a plain tensor and then its class and attributes; only the first step changes.
        rebuild, arguments = tensor.__reduce_ex__(5)[:2]  # type: ignore[no-untyped-call]
        if len(arguments) != 4 or arguments[1] is not kind:
            return NotImplemented
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach().requires_grad_(tensor.requires_grad)
        function, plain_arguments = self._reduce_plain(plain)
        return rebuild, (function, kind, plain_arguments, arguments[3])


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a sparse tensor; none for another."""
    if tensor.layout is torch.sparse_coo:
        return torch_private.sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def _has_c_strides(tensor: torch.Tensor, shape: tuple[int, ...]) -> bool:
    if not tensor.is_contiguous() or len(shape) > _MOST_AXES:
        return False
    # The stride of an axis of length one is free, and tells torch the memory format.
    return 1 not in shape or tensor.stride() == tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))


def _reduce_sparse(tensor: torch.Tensor) -> tuple[Any, ...]:
    """torch's own unpickling keeps every sparse tensor alive until the next `torch.load`."""
    plain = tensor.detach()
    parts = sparse_parts(plain)
    options = {"is_coalesced": plain.is_coalesced()} if plain.is_sparse else {"layout": plain.layout}
    return _sparse, (parts, tuple(plain.shape), options, tensor.requires_grad, tensor.__dict__)


def _sparse(
    parts: list[Any], shape: Any, options: dict[str, Any], requires_grad: bool, attributes: dict[str, Any]
) -> torch.Tensor:
    make: Any = torch.sparse_compressed_tensor if "layout" in options else torch.sparse_coo_tensor
    tensor: torch.Tensor = make(*parts, shape, device="cpu", check_invariants=False, **options)
    tensor.__dict__.update(attributes)
    return tensor.requires_grad_(requires_grad)


def _tensor(holder: Any, dtype: torch.dtype, layout: tuple[Any, ...], requires_grad: bool) -> torch.Tensor:
    if holder is None:
        return torch.empty_strided(*layout[1:], dtype=dtype, device="cpu").requires_grad_(requires_grad)
    if not isinstance(holder[0], torch.Tensor):  # a job's, which has not been through `decode`
        flat = torch.frombuffer(holder[0], dtype=torch.uint8)
        holder[0] = flat.clone() if type(holder[0]) is bytearray else flat
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(holder[0].untyped_storage(), *layout)
    return tensor.requires_grad_(requires_grad)
