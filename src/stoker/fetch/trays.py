"""Collating small batches of one layout into tensors that are made once and sent again and again.

For such a batch, making its tensors and describing them to the trainer costs more than filling
them. No user code may see the batch in the worker: a tray is reused as soon as the trainer lets go.
"""

from __future__ import annotations

import struct
from collections import deque
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch

from stoker.fetch.collate import bytes_of, is_plain, is_small_array, join
from stoker.transport.arena import Arena
from stoker.transport.codec import Packed
from stoker.transport.flat import TORCH_DTYPES, layout_of
from stoker.transport.segments import LARGE_BYTES

_MOST_BYTES = 512 << 10  # of a batch
_SPARE_TRAYS = 128
_MOST_TRAYS = 256
_COLLATED: dict[type, type] = {dict: dict, tuple: list}


class _Tray:
    __slots__ = ("arrays", "buffers", "has_come_back", "tensors", "uses")

    def __init__(self, forms: list[tuple[Any, ...]], arena: Arena) -> None:
        self.arrays: list[Any] = []
        self.tensors, self.buffers, lent = [], [], []
        for dtype, shape, _ in forms:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            is_large = tensor.nbytes >= LARGE_BYTES
            array = arena.allocate(tensor.nbytes) if is_large else bytes_of(tensor)
            self.tensors.append(torch.frombuffer(array, dtype=dtype).view(shape))
            self.arrays.append(array)
            self.buffers.append(PickleBuffer(array) if is_large else None)  # type: ignore[arg-type]
            lent += [array] if is_large else []
        self.has_come_back = arena.watch_loans(lent)
        self.uses = 0


class Trays:
    """For samples that are one leaf, or a dict or tuple of them: tensors, small arrays and ints."""

    def __init__(self, sample: Any, count: int, arena: Arena) -> None:
        self._kind: Any = type(sample)
        self._count, self._arena = count, arena
        self._keys = tuple(sample) if self._kind is dict else None
        self._expected = list(map(_form, _leaves(sample)))
        batches = [
            torch.empty(count, *shape, dtype=TORCH_DTYPES.get(dtype, dtype), device="cpu")
            for _, dtype, shape in self._expected
        ]
        self._forms = [(batch.dtype, tuple(batch.shape), batch.stride()) for batch in batches]
        self._layout = layout_of(_COLLATED.get(self._kind, torch.Tensor), self._keys, self._forms)
        self._nbytes = sum(batch.nbytes for batch in batches)
        self._pack_ints = struct.Struct(f"{count}q").pack_into
        self._sent: deque[_Tray] = deque()

    @classmethod
    def suited_to(cls, samples: list[Any], arena: Arena) -> Trays | None:
        first = samples[0]
        leaves = _leaves(first)
        if not all(
            type(leaf) is int or is_small_array(leaf) or (is_plain(leaf) and leaf.numel()) for leaf in leaves
        ):
            return None
        if type(first) is dict and not all(type(key) is str for key in first):
            return None
        nbytes = len(samples) * sum(getattr(leaf, "nbytes", 8) for leaf in leaves)
        return cls(first, len(samples), arena) if 0 < nbytes <= _MOST_BYTES else None

    def collate(self, samples: list[Any]) -> Packed | None:
        """The encoded batch, or None if it is for the ordinary collate, which also gives torch's errors."""
        kind, keys = self._kind, self._keys
        if len(samples) != self._count or (keys and type(samples[0]) is kind and tuple(samples[0]) != keys):
            return None
        tray = self._take()
        try:
            if keys:
                columns: Any = [[sample[key] for sample in samples] for key in keys]
            else:
                columns = zip(*samples, strict=True) if kind is tuple else (samples,)
            if type(samples[0]) is not kind:
                return None
            for column, out, array, form in zip(
                columns, tray.tensors, tray.arrays, self._expected, strict=True
            ):
                first = column[0]
                if form[0] is int and {int}.issuperset(map(type, column)):
                    self._pack_ints(array, 0, *column)
                elif (
                    form[0] is type(first) is torch.Tensor
                    and first.dtype is form[1]
                    and first.shape == form[2]
                ):
                    if torch.stack(column, out=out) is not out:  # a later sample is of a subclass
                        return None
                elif form[1:] == _array_form(first) and (joined := join(column)):
                    array.data[:] = joined
                else:
                    return None
        except Exception:
            return None
        tray.uses += 1
        self._sent.rotate(-1)
        buffers = [
            buffer or bytearray(array) for buffer, array in zip(tray.buffers, tray.arrays, strict=True)
        ]
        return Packed(self._layout, buffers, self._nbytes)

    def _take(self) -> _Tray:
        """A free tray, which it leaves at the front. One that is dropped gives its blocks to the arena."""
        sent = self._sent
        if len(sent) > _SPARE_TRAYS and _is_free(sent[_SPARE_TRAYS]):
            sent.popleft()
        if sent and _is_free(sent[0]):
            return sent[0]
        if len(sent) > 1 and (_is_free(sent[1]) or len(sent) >= _MOST_TRAYS):
            sent.popleft()  # the trainer is keeping this one
        if not (sent and _is_free(sent[0])):
            sent.appendleft(_Tray(self._forms, self._arena))
        return sent[0]


def _is_free(tray: _Tray) -> bool:
    return tray.has_come_back(tray.uses)


def _leaves(sample: Any) -> list[Any]:
    if type(sample) is dict:
        return list(sample.values())
    return list(sample) if type(sample) is tuple else [sample]


def _form(leaf: Any) -> tuple[type, Any, tuple[int, ...]]:
    return (int, torch.int64, ()) if type(leaf) is int else (type(leaf), leaf.dtype, leaf.shape)


def _array_form(leaf: Any) -> tuple[Any, ...] | None:
    return (leaf.dtype, leaf.shape) if isinstance(leaf, np.ndarray) else None
