"""Pickling CPU tensors as raw buffers. Imported only once torch is."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from stoker import torch_private
from stoker.transport.segments import Span

_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}


class _Memory:
    """A storage's bytes. Pickle's memo keeps it shared between the tensors that view it."""

    __slots__ = ("storage",)

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        data: Any = Span(self.storage.data_ptr(), self.storage.nbytes(), self.storage).array()
        return _storage, (pickle.PickleBuffer(data),)


class TensorReducer:
    """Reduces the tensors of one pickle."""

    def __init__(self, *, compact: bool) -> None:
        self._compact = compact  # send a small view without the large storage behind it
        self._memories: dict[tuple[int, int], _Memory] = {}

    def reduce(self, tensor: torch.Tensor) -> Any:
        """A reduction, or NotImplemented for a tensor that torch has to pickle itself."""
        if type(tensor) is torch.Tensor and tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "Cowardly refusing to serialize non-leaf tensor which requires_grad, since autograd "
                "does not support crossing process boundaries. Call detach() on it first."
            )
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
        if self._compact and storage.nbytes() > 2 * tensor.nbytes:
            tensor = tensor.detach().clone()
            storage = tensor.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes())
        memory = self._memories.setdefault(key, _Memory(storage)) if key[1] else None
        layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        return _tensor, (memory, tensor.dtype, layout, requires_grad)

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


def _storage(data: Any) -> torch.UntypedStorage:
    flat = torch.frombuffer(data, dtype=torch.uint8)
    # A small buffer is copied to memory aligned as torch's is: BLAS rounding can depend on that.
    return (flat.clone() if type(data) is bytearray else flat).untyped_storage()


def _tensor(storage: Any, dtype: torch.dtype, layout: tuple[Any, ...], requires_grad: bool) -> torch.Tensor:
    if storage is None:
        tensor = torch.empty_strided(*layout[1:], dtype=dtype, device="cpu")
    else:
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    return tensor.requires_grad_() if requires_grad else tensor
