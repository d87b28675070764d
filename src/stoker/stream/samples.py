"""The samples of a chunk as the trainer holds them, and a batch's choice from several chunks.

Between processes a chunk's samples are one buffer, with each sample's bytes apart from the others'. So the
trainer copies those that a batch needs, and never unpickles one.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.transport import codec
from stoker.transport.arena import Arena
from stoker.transport.names import Peer
from stoker.transport.segments import Bytes, Form
from stoker.transport.tensors import TORCH_DTYPES, bytes_of, form_of, is_plain, tensor_over

Columns = tuple[tuple[str, str, tuple[int, ...]], ...]  # the key, dtype and shape of each array of a sample


class EncodedSamples(NamedTuple):
    """Samples end to end: pickles, or with `columns`, dicts of arrays as the rows of a structured array."""

    data: Bytes
    ends: Any  # an array: 0, and then where each sample ends
    columns: Columns | None

    def rows(self) -> np.ndarray[Any, Any]:
        assert self.columns is not None
        return self.data.view(_row_type(self.columns))


Samples = list[Any] | EncodedSamples


class Selection(NamedTuple):
    """The encoded samples of one batch, on their way to a worker."""

    data: Bytes
    sizes: list[int]
    columns: list[Columns | None]


def encode(samples: list[Any], peer: Peer, arena: Arena | None) -> EncodedSamples:
    if samples and (columns := _columns(samples)):
        row = _row_type(columns)
        size = row.itemsize * len(samples)
        data = arena.view(size) if arena else None
        data = np.empty(size, np.uint8) if data is None else data
        for key, _, _ in columns:
            column = data.view(row)[key]
            for number, sample in enumerate(samples):
                column[number] = sample[key]
        return EncodedSamples(data, np.arange(len(samples) + 1) * row.itemsize, columns)
    file, ends = io.BytesIO(), [0]
    pickler = _Pickler(file, 5)
    pickler.peer = peer
    for sample in samples:
        pickler.dump(sample)
        pickler.clear_memo()
        ends.append(file.tell())
    return EncodedSamples(np.frombuffer(file.getbuffer(), np.uint8), np.array(ends), None)


def select(chunks: Sequence[Any], numbers: Sequence[int]) -> list[Any] | Selection:
    """Sample `numbers[i]` of the `Samples` `chunks[i]`."""
    pairs = zip(chunks, numbers, strict=True)
    if type(chunks[0]) is list:
        return [chunk[number] for chunk, number in pairs]
    parts = [data[ends[number] : ends[number + 1]] for (data, ends, _), number in pairs]
    return Selection(np.concatenate(parts), list(map(len, parts)), [chunk.columns for chunk in chunks])


def decode(selection: list[Any] | Selection, slot: int, start: int) -> Any:
    """One sample, whose bytes begin at `start`."""
    if isinstance(selection, list):
        return selection[slot]
    data, columns = selection.data[start : start + selection.sizes[slot]], selection.columns[slot]
    if columns is None:
        return pickle.loads(data)  # type: ignore[arg-type,unused-ignore]
    row = data.view(_row_type(columns))
    return {key: row[key][0].copy() for key, _, _ in columns}


def stacked(chunks: Sequence[EncodedSamples], numbers: Sequence[int]) -> dict[str, torch.Tensor]:
    """What `default_collate` makes of a choice of samples that all have the same columns."""
    assert chunks[0].columns is not None
    rows, batch = {id(chunk): chunk for chunk in chunks}, {}
    tables = {key: chunk.rows() for key, chunk in rows.items()}
    for key, dtype, shape in chunks[0].columns:
        columns = {chunk: table[key] for chunk, table in tables.items()}
        batch[key] = torch.empty((len(chunks), *shape), dtype=TORCH_DTYPES[np.dtype(dtype)], device="cpu")
        target = bytes_of(batch[key]).view(dtype).reshape(len(chunks), *shape)
        for slot, (chunk, number) in enumerate(zip(chunks, numbers, strict=True)):
            target[slot] = columns[id(chunk)][number]
    return batch


def _columns(samples: list[Any]) -> Columns | None:
    """If all are plain dicts of numeric arrays that differ only in their values, as `pack` makes them."""
    first = samples[0]
    if type(first) is not dict or not all(type(key) is str and key for key in first):
        return None
    keys = list(first)
    if not all(type(sample) is dict and list(sample) == keys for sample in samples):
        return None
    for key, like in first.items():
        if type(like) is not np.ndarray or like.dtype not in TORCH_DTYPES or not (like.ndim and like.size):
            return None
        form = like.shape, like.dtype
        if not all(
            type(each := sample[key]) is np.ndarray and (each.shape, each.dtype) == form for sample in samples
        ):
            return None
    return tuple((key, like.dtype.name, like.shape) for key, like in first.items())


@functools.lru_cache(maxsize=64)
def _row_type(columns: Columns) -> np.dtype[Any]:
    return np.dtype(list(columns), align=True)


class _Pickler(codec.Pickler):
    """Writes a tensor's values in the pickle, without the storage that it may be a small view of."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        if not is_plain(value) or value.requires_grad or not value.numel():
            return NotImplemented
        dense = value.resolve_conj().resolve_neg().contiguous()
        return _tensor, (bytes_of(dense).tobytes(), form_of(tuple(dense.shape), dense.dtype))


def _tensor(data: bytes, form: Form) -> torch.Tensor:
    return tensor_over(bytearray(data), form).clone()  # aligned and resizable, as the original was
