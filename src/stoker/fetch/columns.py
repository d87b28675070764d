"""Writing large samples into their batch as they are loaded.

The sample is still in cache then, and its memory is free again for the next one. In the sample,
the large leaf is replaced by its row of the batch, so if anything turns out not to match, the
samples are still ordinary samples and are collated as usual.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from stoker.fetch.collate import Collator, bytes_of, has_torch_strides, is_plain
from stoker.transport.flat import TORCH_DTYPES

_LEAST_BYTES = 48 << 10
_DEEPEST = 4


class _Column:
    def __init__(self, first: Any, count: int, collator: Collator) -> None:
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
    def __init__(self, kind: Any, parts: dict[Any, Columns]) -> None:
        self._kind, self._parts = kind, parts

    def write(self, sample: Any) -> Any:
        if type(sample) is not self._kind:
            return sample
        copy: Any = dict(sample) if self._kind is dict else list(sample)
        for key, part in self._parts.items():
            if key in copy if self._kind is dict else key < len(copy):
                copy[key] = part.write(copy[key])
        return tuple(copy) if self._kind is tuple else copy


Columns = _Column | _Container


def columns_for(sample: Any, count: int, collator: Collator, depth: int = _DEEPEST) -> Columns | None:
    """A writer for up to `count` samples like this one, or None if it has no large leaf."""
    kind = type(sample)
    if kind is torch.Tensor or kind is np.ndarray:
        is_large = _can_write(sample, collator) and sample.nbytes >= _LEAST_BYTES
        return _Column(sample, count, collator) if is_large else None
    if kind not in (dict, tuple, list) or not depth or len(sample) > 64:
        return None
    items = sample.items() if kind is dict else enumerate(sample)
    parts = {key: part for key, item in items if (part := columns_for(item, count, collator, depth - 1))}
    return _Container(kind, parts) if parts else None


def _can_write(leaf: Any, collator: Collator) -> bool:
    if type(leaf) is np.ndarray:
        if leaf.dtype not in TORCH_DTYPES or not has_torch_strides(leaf):
            return False
        contiguous = leaf.flags.c_contiguous
    elif is_plain(leaf) and not leaf.requires_grad:
        contiguous = leaf.is_contiguous()
    else:
        return False
    # Outside a worker, torch keeps the memory format of channels-last samples.
    return bool(contiguous or leaf.ndim < 4 or collator.in_worker)
