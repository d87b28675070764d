"""The samples of a chunk as the trainer holds them, and a batch's choice from several chunks.

Between processes a chunk's samples are one buffer, with each sample's bytes apart from the others'. So the
trainer copies those that a batch needs, and never unpickles one.
"""

from __future__ import annotations

import functools
import io
import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.interrupts import is_interrupt
from stoker.stream.packing import KEYS, Block, PackedRows
from stoker.transport import codec
from stoker.transport.arena import Arena
from stoker.transport.names import Peer
from stoker.transport.segments import Bytes, Form
from stoker.transport.tensors import TORCH_DTYPES, bytes_of, form_of, is_plain, tensor_over

Arrays = tuple[tuple[str, str, tuple[int, ...]], ...]  # the key, dtype and shape of each array of a sample


class Columns(NamedTuple):
    """The form of samples that are dicts of arrays."""

    arrays: Arrays
    stored: tuple[str, ...]  # the dtypes that they are kept in, which may be narrower


class EncodedSamples(NamedTuple):
    """Samples end to end: pickles, or with `columns`, dicts of arrays as the rows of a structured array."""

    data: Bytes
    ends: Any  # an array: 0, and then where each sample ends
    columns: Columns | None

    def tables(self) -> list[Any]:
        """For each of the columns, an array with a row for each sample."""
        assert self.columns is not None
        rows = self.data.view(_row_type(self.columns))
        return [rows[key] for key, _, _ in self.columns.arrays]


_IMMUTABLE = {int, float, str, bytes}

Samples = list[Any] | EncodedSamples


class Selection(NamedTuple):
    """The encoded samples of one batch, on their way to a worker."""

    data: Bytes
    sizes: list[int]
    columns: list[Columns | None]


def encode(made: Iterable[Any], peer: Peer, arena: Arena | None) -> EncodedSamples:
    if type(made) is PackedRows and (blocks := made.blocks()):
        return _encode_packed(blocks, arena)
    samples = list(made)
    if samples and (columns := _columns(samples)):
        encoded = _empty(len(samples), columns, arena)
        for key, table in zip(samples[0], encoded.tables(), strict=True):
            for number, sample in enumerate(samples):
                table[number] = sample[key]
        return encoded
    file, ends = io.BytesIO(), [0]
    pickler = _Pickler(file, 5)
    pickler.peer = peer
    for sample in samples:
        pickler.dump(sample)
        pickler.clear_memo()
        ends.append(file.tell())
    return EncodedSamples(np.frombuffer(file.getbuffer(), np.uint8), np.array(ends), None)


def _encode_packed(blocks: list[Block], arena: Arena | None) -> EncodedSamples:
    """Packed rows in the narrowest types that hold them, which is under half of their size."""
    length, tokens = blocks[0].length, [block.tokens() for block in blocks]
    widest = max(
        abs(each) for block, part in zip(blocks, tokens, strict=True) for each in block.extremes(part)
    )
    stored = (_type_for(widest), _type_for(length), _type_for(widest))
    columns = Columns(tuple((key, "int64", (length,)) for key in KEYS), stored)
    encoded, start = _empty(sum(block.count for block in blocks), columns, arena), 0
    tables = encoded.tables()
    for block, part in zip(blocks, tokens, strict=True):
        block.write(part, *(table[start : start + block.count] for table in tables))
        start += block.count
    return encoded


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
    return {key: row[key][0].astype(dtype) for key, dtype, _ in columns.arrays}


def copied(value: Any) -> Any:
    """As a worker process would get it, so that a change in place reaches no other sample and no dataset."""
    if type(value) in _IMMUTABLE:
        return value
    try:
        _Pickler(file := io.BytesIO(), 5).dump(value)
        return pickle.loads(file.getvalue())
    except Exception as error:
        if is_interrupt(error):
            raise
        return value  # without workers it need not be picklable


def stacked(arrays: Arrays, tables: Sequence[list[Any]], numbers: Sequence[int]) -> dict[str, torch.Tensor]:
    """What `default_collate` makes of sample `numbers[i]` of each chunk's `tables[i]`."""
    parts, total = _parts(arrays, len(numbers))
    # One allocation, since glibc would give several smaller ones back to the system after each batch.
    memory, batch = torch.empty(total, dtype=torch.uint8, device="cpu").numpy(), {}
    for place, (key, dtype, shape, offset) in enumerate(parts):
        target = np.ndarray(shape, dtype, memory, offset)
        np.concatenate(
            [table[place][n : n + 1] for table, n in zip(tables, numbers, strict=True)], out=target
        )
        batch[key] = torch.from_numpy(target)
    return batch


@functools.lru_cache(maxsize=64)
def _parts(arrays: Arrays, count: int) -> tuple[list[tuple[str, Any, tuple[int, ...], int]], int]:
    """Each array of a batch with its offset, aligned as torch aligns a tensor, and the bytes of all."""
    parts, total = [], 0
    for key, dtype, shape in arrays:
        parts.append((key, np.dtype(dtype), (count, *shape), total))
        total += -(-count * math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
    return parts, total


def _empty(count: int, columns: Columns, arena: Arena | None) -> EncodedSamples:
    size = _row_type(columns).itemsize
    data = arena.view(count * size) if arena else None
    data = np.empty(count * size, np.uint8) if data is None else data
    return EncodedSamples(data, np.arange(count + 1) * size, columns)


def _type_for(largest: int) -> str:
    return "int16" if largest < 1 << 15 else "int32" if largest < 1 << 31 else "int64"


def _columns(samples: list[Any]) -> Columns | None:
    """If all are plain dicts of numeric arrays that differ only in their values."""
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
    arrays = tuple((key, like.dtype.name, like.shape) for key, like in first.items())
    return Columns(arrays, tuple(dtype for _, dtype, _ in arrays))


@functools.lru_cache(maxsize=64)
def _row_type(columns: Columns) -> np.dtype[Any]:
    pairs = zip(columns.arrays, columns.stored, strict=True)
    return np.dtype([(key, stored, shape) for (key, _, shape), stored in pairs], align=True)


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
