"""`stoker.pack`: token sequences into rows of equal length.

    sequences --_checked--> arrays --_cut or _fit--> Block --rows()--> dicts of views

Positions restart with each row, so a block of whole rows depends on no other block.
"""

from __future__ import annotations

import functools
import struct
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checks import checked_int

IGNORED = -100  # the label that torch's cross entropy leaves out
BLOCK_TOKENS = 1 << 15  # 768 KB of output, which stays in the CPU's cache while it is written
WINDOW_TOKENS = 1 << 21  # how far `split=False` reads ahead, within WINDOW_ROWS
WINDOW_ROWS = (32, 1024)
LARGEST = np.iinfo(np.int64).max
KEYS = ("input_ids", "position_ids", "labels")
_dtype = attrgetter("dtype")

Tokens = NDArray[np.integer[Any]]
Example = tuple[Tokens, Tokens | None]  # a sequence's tokens, and its own labels if it has any
Row = dict[str, NDArray[np.int64]]


def pack(
    sequences: Iterable[Any],
    length: int,
    *,
    separator: int | None = None,
    pad: int | None = None,
    drop_last: bool = False,
    split: bool = True,
) -> Iterator[Row]:
    """Pack token sequences into rows of equal length, as transformers expects packed data.

    A row is a dict of three int64 arrays: `input_ids`, `position_ids` and `labels`. Positions restart with
    each sequence, each row and the padding. Labels are not shifted, and are -100 at those starts and on
    padding. There is no `attention_mask`, which would make transformers attend across documents. Call the
    model with `use_cache=False`, since with a cache it does not look for documents in the positions.

    Args:
        sequences: Any iterable, even an endless one, of lists, arrays or tensors of integers. For
            fine-tuning, a sequence may be a dict of `input_ids` and its own `labels`.
        length: The tokens in a row.
        separator: A token to end each sequence with, an empty one too. Its label is itself, or -100 after
            a token whose own label is -100.
        pad: The token that fills a row up. The default is the separator.
        drop_last: Leave out the last row if it is not full.
        split: Let a sequence go on in the next row. With False, whole sequences are fitted together, out
            of order, any row may be padded, and a sequence that does not fit in a row is a ValueError.

    Example:
        >>> first, last = stoker.pack([[5, 6], [7, 8]], 4, separator=0)
        >>> {name: values.tolist() for name, values in first.items()}
        {'input_ids': [5, 6, 0, 7], 'position_ids': [0, 1, 2, 0], 'labels': [-100, 6, 0, -100]}
    """
    length = checked_int("length", length, least=1)
    separator, pad = _checked_token("separator", separator), _checked_token("pad", pad)
    if pad is None:
        pad = separator
    if pad is None and not split:
        raise ValueError("pack with split=False needs a token to fill its rows up. Give pad or separator.")
    if pad is None and not drop_last:
        raise ValueError(
            "pack needs a token to fill its last row up. Give pad or separator, or drop_last=True to lose "
            "that row's tokens."
        )
    if isinstance(sequences, Mapping):
        raise TypeError(
            "pack takes an iterable of sequences, got a dict. Of a tokenizer's output, pass ['input_ids']."
        )
    if isinstance(sequences, str | bytes):
        raise TypeError(f"pack takes an iterable of sequences of token ids, got {sequences!r:.80}")
    # A generator may fill the same array again while a block still refers to it.
    examples = _checked(iter(sequences), copy=not isinstance(sequences, list | tuple | np.ndarray))
    blocks = (_cut if split else _fit)(examples, length, separator, pad or 0, drop_last)
    return PackedRows(blocks)


class Block:
    """Some whole rows. It refers to its sequences until `tokens` copies them all at once."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.capacity = max(1, BLOCK_TOKENS // length) * length
        self.size = 0
        self._pieces: list[Tokens] = []
        self._starts: list[int] = []
        self._labels: list[tuple[int, int, Tokens | int]] = []  # where labels differ from the tokens

    def add(self, tokens: Tokens, labels: Tokens | None, ending: Tokens | None) -> None:
        start = self.size
        self.size = stop = start + len(tokens)
        if stop > start:
            self._pieces.append(tokens)
        if ending is not None:
            self._pieces.append(ending)
            self.size += 1
        if self.size > start:
            self._starts.append(start)
        if labels is not None and stop > start:
            self._labels.append((start, stop, labels))
            if labels[-1] == IGNORED:
                self._labels.append((stop, self.size, IGNORED))

    def fill_row(self, pad: int) -> None:
        """The padding is one sequence, not one for each token, which would slow FlashAttention down."""
        if missing := -self.size % self.length:
            self._labels.append((self.size, self.size + missing, IGNORED))
            self.add(np.full(missing, pad, np.int64), None, None)

    @property
    def count(self) -> int:
        """Of the full rows."""
        return self.size // self.length

    def tokens(self) -> Tokens:
        """As they came, if all came in one type."""
        is_mixed = len(set(map(_dtype, self._pieces))) > 1
        return np.concatenate(self._pieces, dtype=np.int64 if is_mixed else None, casting="unsafe")

    def extremes(self, tokens: Tokens) -> list[int]:
        """Of its tokens and labels."""
        own = [values for _, _, values in self._labels if not isinstance(values, int)]
        return [int(pick(values)) for values in [tokens, *own] for pick in (np.min, np.max)]

    def write(self, tokens: Tokens, input_ids: Tokens, positions: Tokens, labels: Tokens) -> None:
        """Fill three arrays of `count` rows, of any type that holds the values. It may change `tokens`."""
        size, full = self.size, self.count * self.length
        flat = tokens.astype(labels.dtype, copy=False)
        input_ids[:] = flat[:full].reshape(input_ids.shape)

        bounds = np.array([*self._starts, *range(0, size, self.length), size])
        bounds.sort()
        starts, ramp = bounds[:-1], _ramp(self.length, positions.dtype)
        runs = [ramp[:count] for count in (bounds[1:] - starts).tolist()]
        positions[:] = np.concatenate(runs)[:full].reshape(positions.shape)

        for start, stop, values in self._labels:
            flat[start:stop] = values
        flat[starts] = IGNORED
        labels[:] = flat[:full].reshape(labels.shape)

    def rows(self) -> Iterator[Row]:
        if self.count:
            columns = np.empty((3, self.count, self.length), np.int64)
            self.write(self.tokens(), *columns)
            for row_ids, row_positions, row_labels in zip(*columns, strict=True):
                yield {"input_ids": row_ids, "position_ids": row_positions, "labels": row_labels}


@functools.lru_cache(maxsize=4)
def _ramp(length: int, dtype: np.dtype[Any]) -> Tokens:
    return np.arange(length, dtype=dtype)


class PackedRows(Iterator[Row]):
    """What `pack` returns: an iterator of rows. A worker takes its blocks instead, and never makes a row."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks, self._is_begun = blocks, False
        self._rows = (row for block in blocks for row in block.rows())

    def __next__(self) -> Row:
        self._is_begun = True
        return next(self._rows)

    def blocks(self) -> list[Block] | None:
        """Those with rows, or None if a row has been taken."""
        return None if self._is_begun else [block for block in self._blocks if block.count]


def _cut(
    examples: Iterator[Example], length: int, separator: int | None, pad: int, drop_last: bool
) -> Iterator[Block]:
    """The sequences end to end, cut wherever a row is full."""
    ending = _ending(separator)
    block = Block(length)
    for tokens, labels in examples:
        while len(tokens) >= (room := block.capacity - block.size):
            block.add(tokens[:room], None if labels is None else labels[:room], None)
            tokens, labels = tokens[room:], None if labels is None else labels[room:]
            yield block
            block = Block(length)
        block.add(tokens, labels, ending)
    if not drop_last:
        block.fill_row(pad)
    yield block


def _fit(
    examples: Iterator[Example], length: int, separator: int | None, pad: int, drop_last: bool
) -> Iterator[Block]:
    """Whole sequences, fitted together one window at a time."""
    ending = _ending(separator)
    block = Block(length)
    for window, sizes in _windows(examples, length, extra=int(separator is not None)):
        for members in _best_fit(sizes, length):
            block.fill_row(pad)  # not before there is a next row, so that the last can be dropped
            if block.size == block.capacity:
                yield block
                block = Block(length)
            for member in members:
                block.add(*window[member], ending)
    if not drop_last:
        block.fill_row(pad)
    yield block


def _ending(separator: int | None) -> Tokens | None:
    return None if separator is None else np.array([separator], np.int64)


def _windows(
    examples: Iterator[Example], length: int, extra: int
) -> Iterator[tuple[list[Example], list[int]]]:
    """Runs of sequences, with the room that each needs."""
    fewest, most = WINDOW_ROWS
    capacity = min(max(WINDOW_TOKENS // length, fewest), most) * length
    window: list[Example] = []
    sizes: list[int] = []
    total = 0
    for number, example in enumerate(examples):
        size = len(example[0]) + extra
        if size > length:
            raise ValueError(
                f"pack: sequence {number} has {size} tokens{' with its separator' * extra}, and a row holds "
                f"{length}. With split=False, truncate or leave out such sequences, or raise length."
            )
        if total + size > capacity:
            yield window, sizes
            window, sizes, total = [], [], 0
        if size:
            window.append(example)
            sizes.append(size)
            total += size
    if window:
        yield window, sizes


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The members of each row, by best-fit decreasing: the longest first, each into the tightest gap."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for member in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        place = bisect_left(gaps, (sizes[member], 0))
        if place < len(gaps):
            free, row = gaps.pop(place)
        else:
            free, row = length, len(rows)
            rows.append([])
        rows[row].append(member)
        if free > sizes[member]:
            insort(gaps, (free - sizes[member], row))
    # Near the order of the input again, or training would go from long sequences to short ones. The
    # emptiest row is last, so that `drop_last` loses the least.
    last = [rows.pop(gaps[-1][1])] if gaps else []
    return [*sorted(map(sorted, rows)), *map(sorted, last)]


def _checked_token(name: str, value: Any) -> int | None:
    if value is None:
        return None
    token = checked_int(name, value)
    if abs(token) > LARGEST:
        raise ValueError(f"{name} must fit in 64 bits, got {token}")
    return token


def _checked(sequences: Iterator[Any], copy: bool) -> Iterator[Example]:
    for number, sequence in enumerate(sequences):
        if type(sequence) in (np.ndarray, list) or not isinstance(sequence, Mapping):  # the first is faster
            yield _as_tokens(sequence, copy, "sequence", number), None
            continue
        if "input_ids" not in sequence:
            raise ValueError(f"pack: sequence {number} has no 'input_ids', only {list(sequence)!r:.80}")
        tokens = _as_tokens(sequence["input_ids"], copy, "the input_ids of sequence", number)
        if "labels" not in sequence:
            yield tokens, None
            continue
        labels = _as_tokens(sequence["labels"], copy, "the labels of sequence", number)
        if len(labels) != len(tokens):
            raise ValueError(f"pack: sequence {number} has {len(tokens)} input_ids but {len(labels)} labels")
        yield tokens, labels


def _as_tokens(values: Any, copy: bool, name: str, number: int) -> Tokens:
    """A flat array of integers, of any width."""
    if isinstance(values, (list, tuple, range)):
        try:  # faster than numpy, which would also round floats in silence
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
        except (struct.error, TypeError):
            raise _not_tokens(name, number, f"{values!r:.80}") from None
    array = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
    if array.ndim != 1:
        raise _not_tokens(name, number, f"shape {array.shape}" if array.ndim else f"{values!r:.80}")
    kind = array.dtype.kind
    if kind not in "iu" and len(array):  # an empty array is of floats by default
        raise _not_tokens(name, number, f"an array of {array.dtype}")
    if kind == "u" and array.itemsize == 8 and int(array.max(initial=0)) > LARGEST:
        raise _not_tokens(name, number, f"the value {array.max()}")
    return array.copy() if copy else array


def _not_tokens(name: str, number: int, got: str) -> TypeError:
    return TypeError(
        f"pack: {name} {number} must be a flat list, array or tensor of integers that fit in int64, got {got}"
    )
