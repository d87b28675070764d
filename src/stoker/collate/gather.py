"""A batch of a `TensorDataset` as one gather a tensor."""

from __future__ import annotations

import struct
from operator import countOf
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from stoker.collate.collator import Collator
from stoker.transport.tensors import is_plain


def gather(dataset: Any, indices: Any, collator: Collator) -> list[torch.Tensor] | None:
    """The collated batch, or None if it has to be fetched by sample, which also gives torch's errors."""
    try:
        while type(dataset) is Subset:
            inner: Any = dataset.indices
            if _is_index_array(inner) and _are_ints(indices):
                indices = inner[indices].tolist()
            else:
                indices = [inner[index] for index in indices]
            dataset = dataset.dataset
        if not _are_ints(indices) or not all(map(_can_gather, dataset.tensors)):
            return None
        rows = torch.frombuffer(bytearray(struct.pack(f"{len(indices)}q", *indices)), dtype=torch.int64)
        if not collator.in_worker:
            return [tensor.index_select(0, rows) for tensor in dataset.tensors]
        return [
            torch.index_select(
                tensor, 0, rows, out=collator.empty((len(indices), *tensor.shape[1:]), tensor.dtype)
            )
            for tensor in dataset.tensors
        ]
    except (LookupError, RuntimeError, TypeError, struct.error):
        return None


def can_gather(dataset: Any) -> bool:
    """Only these exact types: a subclass may override `__getitem__`."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset


def _is_index_array(indices: Any) -> bool:
    """A tensor of bytes is a mask."""
    return type(indices) is np.ndarray or (type(indices) is torch.Tensor and indices.dtype is torch.int64)


def _are_ints(indices: Any) -> bool:
    if type(indices) is not list or not indices or (kind := type(indices[0])) not in (int, np.int64):
        return False
    return countOf(map(type, indices), kind) == len(indices)


def _can_gather(tensor: Any) -> bool:
    # torch would keep the memory format of channels-last samples, which have four dimensions.
    return is_plain(tensor) and not tensor.requires_grad and (tensor.ndim < 5 or tensor.is_contiguous())
