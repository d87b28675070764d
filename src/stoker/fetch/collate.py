"""torch's default collate, with faster leaves that write straight into shared blocks.

Whatever is in any way unexpected goes to torch's own functions, so results and errors are torch's.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from stoker import torch_private
from stoker.torch_private import STOCK_COLLATE, default_collate_fn_map
from stoker.transport.flat import TORCH_DTYPES
from stoker.transport.segments import LARGE_BYTES, Bytes, Span

_JOINED_BYTES = 8 << 10  # larger arrays are worth a call each
_FEW_NUMBERS = 24
_ARRAYS = {np.ndarray, np.memmap}
_CPU = torch.device("cpu")
_dtype, _shape, _strides = attrgetter("dtype"), attrgetter("shape"), attrgetter("strides")


def is_plain(value: Any) -> bool:
    """An ordinary dense tensor on the CPU."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def has_torch_strides(array: np.ndarray[Any, Any]) -> bool:
    """torch refuses strides that are negative or not whole elements."""
    size = array.itemsize
    return not any(step < 0 or step % size for step in array.strides)


def is_small_array(value: Any) -> bool:
    return type(value) in _ARRAYS and 0 < value.nbytes <= _JOINED_BYTES and value.dtype in TORCH_DTYPES


def join(arrays: Sequence[Any]) -> bytes | None:
    """The stacked bytes of small arrays, or None unless they are all alike and contiguous."""
    first, count = arrays[0], len(arrays)
    if (
        is_small_array(first)
        and _ARRAYS.issuperset(map(type, arrays))
        and list(map(_dtype, arrays)).count(first.dtype) == count
        and list(map(_shape, arrays)).count(first.shape) == count
        # numpy calls an array contiguous whatever the stride of an axis of length one.
        and (1 not in first.shape or _all_have_torch_strides(arrays))
    ):
        with suppress(TypeError, ValueError, BufferError):
            return b"".join(arrays)
    return None


class Collator:
    def __init__(self, allocate: Callable[[int], Bytes] | None, *, in_worker: bool) -> None:
        self._allocate = allocate
        self.in_worker = in_worker  # where torch stacks into the first sample's dtype
        # Columns that were written as their samples came: the result and its rows, by the first row's id.
        self.written: dict[int, tuple[torch.Tensor, list[Any]]] = {}
        self._registered: dict[Any, Any] | None = None  # torch's handlers, as they were last seen
        self._handlers: dict[Any, Any] = {}
        self._has_stock_containers = False
        self._leaves = {
            torch.Tensor: (STOCK_COLLATE["tensor"], self._tensors),
            np.ndarray: (STOCK_COLLATE["array"], self._arrays),
            int: (STOCK_COLLATE["int"], self._ints),
            float: (STOCK_COLLATE["float"], self._floats),
        }

    def __call__(self, samples: Any) -> Any:
        if default_collate_fn_map != self._registered:
            self._registered = dict(default_collate_fn_map)
            self._handlers = default_collate_fn_map if self.in_worker else self._registered | self._ours()
            self._has_stock_containers = not _claims_containers()
        try:
            return self._walk(samples, self._handlers)
        finally:
            self.written.clear()

    def _walk(self, batch: Any, handlers: dict[Any, Any]) -> Any:
        """torch's walk, without its search for a handler where the type is one of the commonest."""
        first = batch[0]
        kind = type(first)
        if kind in handlers:
            return handlers[kind](batch, collate_fn_map=handlers)
        if kind is dict and self._has_stock_containers:
            return {key: self._walk([sample[key] for sample in batch], handlers) for key in first}
        if (
            kind is tuple
            and self._has_stock_containers
            and list(map(len, batch)).count(len(first)) == len(batch)
        ):
            return [self._walk(column, handlers) for column in zip(*batch, strict=False)]
        return torch_private.collate(batch, collate_fn_map=handlers)

    def install(self) -> None:
        """Serve every call of `default_collate` in this process, a user's `collate_fn` included."""
        default_collate_fn_map.update(self._ours())

    @property
    def is_stock(self) -> bool:
        """The user has changed nothing about how tensors, arrays and plain containers are collated."""
        ours = self._ours()
        return torch.Tensor in ours and np.ndarray in ours and not _claims_containers()

    @property
    def has_stock_ints(self) -> bool:
        return int in self._ours()

    @property
    def has_blocks(self) -> bool:
        return self._allocate is not None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if self._allocate is None or nbytes < LARGE_BYTES:
            return torch.empty(shape, dtype=dtype, device=_CPU)
        return torch.frombuffer(self._allocate(nbytes), dtype=dtype).resize_(shape)

    def _ours(self) -> dict[Any, Any]:
        return {kind: fast for kind, (stock, fast) in self._leaves.items() if _is_default(kind, stock)}

    def _already_written(self, batch: Sequence[Any]) -> torch.Tensor | None:
        result, rows = self.written.get(id(batch[0]), (None, []))
        if result is not None and len(batch) == len(result) and list(map(id, batch)) == list(map(id, rows)):
            return result
        return None

    def _tensors(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        if self.written and (result := self._already_written(batch)) is not None:
            return result
        first = batch[0]
        if self.in_worker and is_plain(first):
            try:
                return torch.stack(batch, out=self.empty((len(batch), *first.shape), first.dtype))  # type: ignore[arg-type]
            except TypeError:  # one is no tensor, which torch notices at an earlier step
                pass
        if self.in_worker and type(first) is not torch.Tensor and _are_dense_and_alike(batch):
            return torch.stack(batch)  # type: ignore[arg-type]  # a subclass; torch would use /dev/shm
        return STOCK_COLLATE["tensor"](batch, collate_fn_map=collate_fn_map)

    def _arrays(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        if self.written and (result := self._already_written(batch)) is not None:
            return result
        if _is_default(torch.Tensor, STOCK_COLLATE["tensor"], collate_fn_map) and (joined := join(batch)):
            return self._from_bytes(joined, (len(batch), *batch[0].shape), TORCH_DTYPES[batch[0].dtype])
        return STOCK_COLLATE["array"](batch, collate_fn_map=collate_fn_map)

    def _ints(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        return self._numbers(batch, int, "q", torch.int64, collate_fn_map)

    def _floats(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        return self._numbers(batch, float, "d", torch.float64, collate_fn_map)

    def _numbers(self, batch: Sequence[Any], kind: type, code: str, dtype: torch.dtype, handlers: Any) -> Any:
        count = len(batch)
        if count > _FEW_NUMBERS and list(map(type, batch)).count(kind) == count:
            try:
                return self._from_bytes(struct.pack(f"{count}{code}", *batch), (count,), dtype)
            except struct.error:  # too large for the dtype
                pass
        return STOCK_COLLATE[kind.__name__](batch, collate_fn_map=handlers)

    def _from_bytes(self, data: bytes, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        result = self.empty(shape, dtype)
        bytes_of(result).data[:] = data
        return result


def bytes_of(tensor: torch.Tensor) -> Bytes:
    """A contiguous tensor's memory. Unlike `.numpy()`, this leaves the tensor resizable."""
    return Span(tensor.data_ptr(), tensor.nbytes, tensor).array()


def _is_default(kind: type, stock: Any, handlers: Any = default_collate_fn_map) -> bool:
    handler = (handlers or {}).get(kind)
    return handler is stock or isinstance(getattr(handler, "__self__", None), Collator)


def _all_have_torch_strides(arrays: Sequence[Any]) -> bool:
    return all(map(has_torch_strides, dict(zip(map(_strides, arrays), arrays, strict=True)).values()))


def _claims_containers() -> bool:
    return any(
        issubclass(container, kind) for kind in default_collate_fn_map for container in (tuple, list, dict)
    )


def _are_dense_and_alike(batch: Sequence[Any]) -> bool:
    first = batch[0]
    return (first.is_cpu and first.layout is torch.strided and not first.is_nested) and all(
        isinstance(item, torch.Tensor) and item.dtype == first.dtype and not item.requires_grad
        for item in batch
    )
