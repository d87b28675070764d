"""torch's default collate, with faster leaves that write straight into shared blocks.

Whatever is in any way unexpected goes to torch's own functions, so results and errors are torch's. It
differs in that it takes reversed arrays and ignores torch's default device, and in that a worker, like the
trainer, promotes mixed dtypes and takes tensors that require grad.
"""

from __future__ import annotations

import functools
import math
import pickle
import struct
from collections.abc import Mapping, Sequence
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np
import torch

from stoker._compat.torch import STOCK_COLLATE, collate, default_collate_fn_map, replace_collate_tensor_fn
from stoker.default_device import CPU, may_be_set, on_cpu
from stoker.transport.arena import Arena, Block
from stoker.transport.codec import BUFFER_OVERHEAD, Packed, decode
from stoker.transport.segments import LARGE_BYTES, UINT8, Form, TensorBytes
from stoker.transport.tensors import TORCH_DTYPES, bytes_of, form_of, is_plain, tensor_over

_STOCK = {
    torch.Tensor: STOCK_COLLATE["tensor"],
    np.ndarray: STOCK_COLLATE["array"],
    int: STOCK_COLLATE["int"],
    float: STOCK_COLLATE["float"],
}
_STRIDED = torch.strided
# The widest dtype of each kind. `stack(out=)` raises if a later sample would promote it, so none is checked.
_WIDEST = {torch.bool, torch.int64, torch.float64}
_JOINED_BYTES = 8 << 10  # larger arrays are worth a call each
_FEW_NUMBERS = 24
_NUMBERS = {int: ("q", torch.int64), float: ("d", torch.float64)}
_ARRAYS, _KEYS = {np.ndarray, np.memmap}, {str, int}
_Buffer: Any = pickle.PickleBuffer
_default_convert: Any = torch.utils.data.default_convert
_dtype, _shape, _ndim, _form = map(attrgetter, ("dtype", "shape", "ndim", "form"))


class Collator:
    """`default_collate` for one worker, or for the trainer's own thread. Call it with a list of samples.

    With an arena, the batch's large tensors are made in shared memory.
    """

    def __init__(self, arena: Arena | None, *, in_worker: bool) -> None:
        self._arena = arena
        self.in_worker = in_worker  # where torch stacks with `out=`, so the result is contiguous
        # Columns that were written as their samples came: the result and its rows, by the first row's id.
        self.written: dict[int, tuple[torch.Tensor, list[Any]]] = {}
        self._stack = self._stack_in_worker if in_worker else self._stack_in_trainer
        self._registered: dict[Any, Any] = {}  # torch's handlers, as they were last seen
        self._handlers: dict[Any, Any] = {}  # the same, with ours in place of the stock ones
        self._leaves: dict[type, Any] = {}  # ours alone
        self._has_stock_containers = False
        self._bare: list[TensorBytes] = []  # during `encoded`: the bare leaves so far
        self._is_all_bare = False  # and whether there is nothing else but plain containers

    def __call__(self, samples: Any, to_send: bool = False) -> Any:
        if default_collate_fn_map != self._registered:
            self._read_handlers()
        try:
            if may_be_set():
                with CPU:
                    return self._walk(samples, to_send)
            return self._walk(samples, to_send)
        finally:
            self.written.clear()

    def encoded(self, samples: Any) -> Any:
        """The batch, only for sending: it is `Packed`, or has bare buffers in it that `encode` understands.

        For a small batch, making tensors and taking them apart again would cost more than filling them.
        """
        bare: list[TensorBytes] = []
        self._bare, self._is_all_bare = bare, True
        try:
            batch = self(samples, True)
        finally:
            self._bare = []
        if not self._is_all_bare:
            return batch
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(batch, 5, buffer_callback=buffers.append)
        nbytes = len(body) + sum(map(len, bare)) + BUFFER_OVERHEAD * len(bare)
        return Packed(body, list(map(_form, bare)), buffers, nbytes)

    def peek(self, encoded: Any) -> Any:
        """The batch that `encoded` stands for, over the same memory. Only Stoker's own code may see it."""
        kind = type(encoded)
        if kind is Packed:
            return decode(encoded)
        if kind is _Buffer:
            return tensor_over(encoded, _form(memoryview(encoded).obj))
        if kind is dict:
            return {key: self.peek(part) for key, part in encoded.items()}
        return list(map(self.peek, encoded)) if kind is list else encoded

    def convert(self, sample: Any) -> Any:
        """`default_convert`, which also takes reversed arrays."""
        with on_cpu():
            try:
                return _default_convert(sample)
            except ValueError:
                return collate([sample], collate_fn_map=_ConvertLeaves())

    def discard(self) -> None:
        """Forget what a writer has written for a batch that failed."""
        self.written.clear()

    def install(self) -> None:
        """Serve every call of `default_collate` in this process, a user's `collate_fn` included."""
        self._read_handlers()
        default_collate_fn_map.update(self._leaves)
        replace_collate_tensor_fn(self._stack)

    @property
    def is_stock(self) -> bool:
        """The user has changed nothing about how tensors, arrays and plain containers are collated."""
        self._read_handlers()
        return self._has_stock_containers and {torch.Tensor, np.ndarray} <= self._leaves.keys()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor for a batch."""
        if self._arena is not None:
            form, nbytes = _batch_form(shape[0], shape[1:], dtype)
            if nbytes >= LARGE_BYTES and (view := self._arena.view(nbytes)) is not None:
                return tensor_over(view, form)
        return torch.empty(shape, dtype=dtype, device=CPU)

    def _read_handlers(self) -> None:
        self._registered = dict(default_collate_fn_map)
        ours: dict[type, Any] = {torch.Tensor: self._stack, np.ndarray: self._arrays}
        ours |= dict.fromkeys(_NUMBERS, self._numbers)
        self._leaves = {kind: fast for kind, fast in ours.items() if _is_stock(kind, self._registered)}
        self._handlers = self._registered | self._leaves
        kinds = tuple(self._registered)
        self._has_stock_containers = not any(issubclass(each, kinds) for each in (tuple, list, dict))

    def _walk(self, batch: Any, to_send: bool) -> Any:
        """torch's walk, without its search for a handler where the type is one of the commonest."""
        if leaf := self._leaves.get(type(batch[0])):
            if not self.written or (result := self._already_written(batch)) is None:
                result = leaf(batch, self._handlers, to_send)
            if to_send and type(result) is not _Buffer:
                self._is_all_bare = False
            return result
        if self._has_stock_containers:
            first = batch[0]
            if type(first) is dict:
                self._is_all_bare = self._is_all_bare and _KEYS.issuperset(map(type, first))
                columns = {}
                for key in first:
                    columns[key] = self._walk([*map(itemgetter(key), batch)], to_send)
                return columns
            if type(first) in (tuple, list) and list(map(len, batch)).count(len(first)) == len(batch):
                return [self._walk(column, to_send) for column in zip(*batch, strict=False)]
        self._is_all_bare = False
        return collate(batch, collate_fn_map=self._handlers)

    def _already_written(self, batch: Sequence[Any]) -> torch.Tensor | None:
        result, rows = self.written.get(id(batch[0]), (None, []))
        if result is not None and len(batch) == len(result) and list(map(id, batch)) == list(map(id, rows)):
            return result
        return None

    def _stack_in_trainer(self, batch: Any, collate_fn_map: Any = None, to_send: bool = False) -> Any:
        if (first := batch[0]).layout is not _STRIDED or first.is_nested:  # torch has errors for these
            return _STOCK[torch.Tensor](batch, collate_fn_map=collate_fn_map)
        return torch.stack(batch)

    def _stack_in_worker(self, batch: Any, collate_fn_map: Any = None, to_send: bool = False) -> Any:
        first = batch[0]
        if not is_plain(first):
            if type(first) is not torch.Tensor and _are_dense(batch):
                return torch.stack(batch)  # a subclass; torch would use /dev/shm
            return _STOCK[torch.Tensor](batch, collate_fn_map=collate_fn_map)
        if first.dtype in _WIDEST:
            try:
                return self._stack_as(first.dtype, batch, to_send)
            except (RuntimeError, TypeError):
                pass
        try:
            dtypes = list(map(_dtype, batch))
            is_mixed = dtypes.count(first.dtype) < len(batch)
            dtype = functools.reduce(torch.promote_types, dtypes) if is_mixed else first.dtype
        except (AttributeError, TypeError):  # one is no tensor
            return _STOCK[torch.Tensor](batch, collate_fn_map=collate_fn_map)
        try:
            return self._stack_as(dtype, batch, to_send)
        except RuntimeError:
            if not any(getattr(sample, "requires_grad", False) for sample in batch):
                raise
        return torch.stack(batch)  # autograd refuses `out=`

    def _stack_as(self, dtype: torch.dtype, batch: Any, to_send: bool) -> Any:
        count, shape = len(batch), batch[0].shape
        if to_send and (target := self._target(count, shape, dtype)) is not None:
            out = target.tensor if type(target) is Block else tensor_over(target, target.form)
            if torch.stack(batch, out=out) is out:  # or else a later sample is of a subclass
                self._bare.append(target)
                return _Buffer(target)
        return torch.stack(batch, out=self.empty((count, *shape), dtype))

    def _arrays(self, batch: Any, collate_fn_map: Any = None, to_send: bool = False) -> Any:
        first = batch[0]
        if _is_stock(torch.Tensor, collate_fn_map):
            if joined := _join(batch):
                return self._from_bytes(joined, len(batch), first.shape, TORCH_DTYPES[first.dtype], to_send)
            if first.dtype in TORCH_DTYPES:
                tensors = [torch.as_tensor(_with_torch_strides(sample), device=CPU) for sample in batch]
                return self._stack(tensors, collate_fn_map, to_send)
        return _STOCK[np.ndarray](list(map(_with_torch_strides, batch)), collate_fn_map=collate_fn_map)

    def _numbers(self, batch: Any, collate_fn_map: Any = None, to_send: bool = False) -> Any:
        kind = int if isinstance(batch[0], int) else float
        count, (code, dtype) = len(batch), _NUMBERS[kind]
        if (to_send or count > _FEW_NUMBERS) and countOf(map(type, batch), kind) == count:
            try:
                return self._from_bytes(struct.pack(f"{count}{code}", *batch), count, (), dtype, to_send)
            except struct.error:  # too large for the dtype
                pass
        return _STOCK[kind](batch, collate_fn_map=collate_fn_map)

    def _from_bytes(self, data: bytes, count: int, shape: Any, dtype: torch.dtype, to_send: bool) -> Any:
        if to_send and (target := self._target(count, shape, dtype)) is not None:
            target.data[:] = data
            self._bare.append(target)
            return _Buffer(target)
        result = self.empty((count, *shape), dtype)
        bytes_of(result).data[:] = data
        return result

    def _target(self, count: int, shape: Any, dtype: torch.dtype) -> TensorBytes | None:
        """The memory for a bare leaf, unless that is empty. A block keeps its tensor for its next use."""
        form, nbytes = _batch_form(count, shape, dtype)
        block = self._arena.take(nbytes) if nbytes >= LARGE_BYTES and self._arena is not None else None
        if block is None:
            target = TensorBytes(nbytes, UINT8)
            target.form = form
            return target if nbytes else None
        if block.form is not form:
            # Over the segment, since a tensor over the block would keep that from ever being dropped.
            block.form, block.tensor = form, tensor_over(block.base, form, block.ref[1])
        return block


class _ConvertLeaves(dict[type, Any]):
    """Handlers under which torch's collate of one sample is its `default_convert`: one for every leaf."""

    def __contains__(self, kind: Any) -> bool:
        return issubclass(kind, (str, bytes)) or not issubclass(kind, (Mapping, Sequence))

    def __missing__(self, kind: type) -> Any:
        return lambda batch, **_: _default_convert(_with_torch_strides(batch[0]))


@functools.lru_cache(maxsize=256)
def _batch_form(count: int, shape: Any, dtype: torch.dtype) -> tuple[Form, int]:
    """The form and size of a batch. It is the same object each time, so a message holds it once."""
    return form_of((count, *shape), dtype), count * math.prod(shape) * dtype.itemsize


def _is_stock(kind: type, handlers: Any) -> bool:
    """The handler is torch's own, or one of ours, which are all methods of a `Collator`."""
    handler = (handlers or {}).get(kind)
    return handler is _STOCK[kind] or isinstance(getattr(handler, "__self__", None), Collator)


def _join(arrays: Sequence[Any]) -> bytes | None:
    """The stacked bytes of small arrays, or None unless they are all alike and contiguous."""
    first, count = arrays[0], len(arrays)
    if (
        type(first) in _ARRAYS
        and first.nbytes <= _JOINED_BYTES
        and first.dtype in TORCH_DTYPES
        and countOf(map(type, arrays), type(first)) == count
        and countOf(map(_dtype, arrays), first.dtype) == count
        and _have_one_shape(arrays)
    ):
        try:
            return b"".join(arrays)
        except (TypeError, ValueError, BufferError):
            pass
    return None


def _have_one_shape(arrays: Sequence[Any]) -> bool:
    first, count = arrays[0], len(arrays)
    if first.ndim == 1:  # asking for a shape makes a tuple, which takes longer than these two
        return countOf(map(_ndim, arrays), 1) == count == countOf(map(len, arrays), len(first))
    return countOf(map(_shape, arrays), first.shape) == count


def _with_torch_strides(value: Any) -> Any:
    """A copy of an array whose strides torch refuses: negative, or not whole elements."""
    if isinstance(value, np.ndarray) and any(
        step < 0 or step % (value.itemsize or 1) for step in value.strides
    ):
        return value.copy()
    return value


def _are_dense(batch: Sequence[Any]) -> bool:
    first = batch[0]
    return (first.is_cpu and first.layout is torch.strided and not first.is_nested) and all(
        isinstance(item, torch.Tensor) for item in batch
    )
