"""Writing large samples into their batch as they are loaded.

The sample is still in cache then, and its memory is free again for the next one. In the sample,
the large leaf is replaced by its row of the batch, so if anything turns out not to match, the
samples are still ordinary samples and are collated as usual.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from stoker.collate.collator import Collator
from stoker.transport.tensors import TORCH_DTYPES, bytes_of, is_plain

_LEAST_BYTES = 48 << 10
_KEPT_BYTES = 32 << 20
_DEEPEST, _WIDEST = 4, 64
_LEAVES, _CONTAINERS = {torch.Tensor, np.ndarray}, {dict, tuple, list}


class _Column:
    """One tensor of a batch, filled a row at a time."""

    def __init__(self, first: Any, count: int, collator: Collator) -> None:
        _keep_freed_memory()
        self._collator = collator
        self._kind = (type(first), first.dtype, first.shape)
        is_array = type(first) is np.ndarray
        shape = (count, *first.shape)
        self._result = collator.empty(shape, TORCH_DTYPES[first.dtype] if is_array else first.dtype)
        self._target: Any = (
            bytes_of(self._result).view(first.dtype).reshape(shape) if is_array else self._result
        )
        self._rows: list[Any] = []

    def write(self, leaf: Any) -> Any:
        if not _can_write(leaf, self._collator) or (type(leaf), leaf.dtype, leaf.shape) != self._kind:
            return leaf
        row = self._target[len(self._rows)]
        if type(row) is np.ndarray:
            np.copyto(row, leaf)
        else:
            row.copy_(leaf)
        if not self._rows:
            self._collator.written[id(row)] = (self._result, self._rows)
        self._rows.append(row)
        return row


class _Container:
    """The writers for the large parts of a dict, tuple or list."""

    def __init__(self, kind: Any, parts: dict[Any, Writer]) -> None:
        self._kind, self._parts = kind, parts

    def write(self, sample: Any) -> Any:
        if type(sample) is not self._kind:
            return sample
        copy: Any = dict(sample) if self._kind is dict else list(sample)
        for key, part in self._parts.items():
            if key in copy if self._kind is dict else key < len(copy):
                copy[key] = part.write(copy[key])
        return tuple(copy) if self._kind is tuple else copy


Writer = _Column | _Container


def writer_for(sample: Any, count: int, collator: Collator, depth: int = _DEEPEST) -> Writer | None:
    """A writer for up to `count` samples like this one, or None if it has no large leaf."""
    kind = type(sample)
    if kind in _LEAVES:
        is_large = _can_write(sample, collator) and sample.nbytes >= _LEAST_BYTES
        return _Column(sample, count, collator) if is_large else None
    if kind not in _CONTAINERS or not depth or len(sample) > _WIDEST:
        return None
    parts = {}
    for key, item in sample.items() if kind is dict else enumerate(sample):
        try:
            if type(item) in _LEAVES and item.nbytes < _LEAST_BYTES:  # the usual case, without a call
                continue
        except RuntimeError:  # a sparse tensor
            continue
        if part := writer_for(item, count, collator, depth - 1):
            parts[key] = part
    return _Container(kind, parts) if parts else None


@functools.cache
def _keep_freed_memory() -> None:
    """Have glibc keep a sample's freed memory for the next, rather than return it and fault it in again.

    It keeps up to twice the largest block that has been freed, so freeing one does it, with no `mallopt`.
    """
    np.empty(_KEPT_BYTES // 2, np.uint8)


def _can_write(leaf: Any, collator: Collator) -> bool:
    if type(leaf) is np.ndarray and leaf.dtype in TORCH_DTYPES:
        contiguous = leaf.flags.c_contiguous
    elif is_plain(leaf) and not leaf.requires_grad:
        contiguous = leaf.is_contiguous()
    else:
        return False
    # Outside a worker, torch keeps the memory format of channels-last samples.
    return bool(contiguous or leaf.ndim < 4 or collator.in_worker)
