"""Dealing a source's spans to the partitions, for one pass, from their sizes alone.

Each partition gets an equal share of the bytes. A large span goes whole to one partition if it fits, and
otherwise a few partitions take its chunks in turn. Those are evenly spaced, and so mostly on one rank. Small
spans fill the room that is left. A partition reads its pieces on a few tracks at once, to mix them.
"""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.files.source import Spans
from stoker.sampling.permutation import Indices, draw, fold_key

TRACKS = 4
_SMALL = 32  # a span is small if a partition's share holds this many
_TOLERANCE = 1.02  # of a share, which a partition may get so that a span need not be split
_PHASES = 8
_GOLDEN = 0.6180339887498949


class Piece(NamedTuple):
    """One chunk of every `step` in a span. The pieces of a span differ in `first`."""

    span: int
    first: int
    step: int

    def chunk(self, number: int) -> int:
        """Its place in the span. The offset varies, so that no piece follows a period in the data."""
        return number * self.step + (self.first + (number * 0x9E3779B1 >> 16)) % self.step

    def length(self, chunks: int) -> int:
        """In a span of that many."""
        return chunks // self.step + (self.chunk(chunks // self.step) < chunks)

    def sharers(self, partition: int, partitions: int) -> list[tuple[int, Piece]]:
        """If it is this partition's: the others that have a piece of the span, each with its piece."""
        span, first, step = self
        return [
            ((partition + place * partitions // step) % partitions, Piece(span, (first + place) % step, step))
            for place in range(1, step)
        ]


class Track(NamedTuple):
    """Pieces that are read one after another."""

    pieces: Indices  # a row for each `Piece`
    rate: float  # its chunks in each window, so that a partition's tracks end together


_NO_TRACK = Track(np.empty((0, 3), np.int64), 1.0)


def uniform(count: int, *key: int) -> NDArray[np.float64]:
    """Random numbers from 0 to 1, which are the same on every platform and version of numpy."""
    words = draw(np.array([fold_key(*key)], np.uint64), np.arange(count, dtype=np.uint64))
    numbers: NDArray[np.float64] = (words >> np.uint64(11)).astype(np.float64) / (1 << 53)
    return numbers


class Deal:
    """The pieces of all partitions in one pass over one source.

    Args:
        spans: The source's.
        partitions: Their number.
        source_pass: The number of the pass.
        key: Of the shuffle; None for the order of the files.
    """

    def __init__(self, spans: Spans, partitions: int, source_pass: int, key: int | None) -> None:
        self._partitions, self._key = partitions, None if key is None else fold_key(key, source_pass)
        self._sizes = sizes = spans.size.astype(np.float64)
        self._share = int(spans.size.sum()) / partitions
        is_large = (sizes * _SMALL > self._share) & (spans.chunks != 1)
        self._loads = np.zeros(partitions)
        self._large: list[list[Piece]] = [[] for _ in range(partitions)]
        self._deal_large(np.flatnonzero(is_large))
        self._deal_small(np.flatnonzero(~is_large), spans.file)

    def tracks(self, at: int) -> list[Track]:
        if not (len(self._small[at]) or self._large[at] or self._left[at]):
            return [_NO_TRACK] * (1 if self._key is None else TRACKS)
        small = np.concatenate([self._small[at], np.array(self._left[at], np.int64)])
        large = np.array(sorted(self._large[at], key=lambda piece: -piece.step), np.int64).reshape(-1, 3)
        pieces = np.concatenate([large, np.stack([small, small * 0, small * 0 + 1], axis=1)])
        if self._key is None:
            return [Track(pieces[pieces[:, 0].argsort(kind="stable")], 1.0)]
        sizes = self._sizes[pieces[:, 0]] / pieces[:, 2]
        total = float(sizes.cumsum()[-1]) if len(sizes) else 0.0
        numbers = np.minimum((sizes.cumsum() - sizes / 2) * TRACKS // (total or 1), TRACKS - 1)
        # Shared pieces come first, so that their partitions want the same chunks at the same time.
        order = np.where(pieces[:, 2] > 1, -1.0, self._order[pieces[:, 0]]).argsort(kind="stable")
        loads = np.bincount(numbers.astype(np.int64), sizes, TRACKS).tolist()
        # A track that is nearly as long as the others still has a chunk in every window.
        unit = min(total / TRACKS, *(load for load in loads if load >= 0.75 * total / TRACKS))
        return [
            Track(pieces[order][numbers[order] == number], max(load / unit if unit else 1.0, 1 / _SMALL))
            for number, load in enumerate(loads)
        ]

    def _random(self, count: int, purpose: int) -> NDArray[np.float64]:
        return np.zeros(count) if self._key is None else uniform(count, self._key, purpose)

    def _deal_large(self, spans: Indices) -> None:
        """The largest first, roughly, each to the fewest partitions that have room for it."""
        loads, count, limit = self._loads, self._partitions, self._share * _TOLERANCE
        steps = _nested_divisors(count)
        rough = self._sizes[spans] * (1 + self._random(len(spans), 0) / 4)
        for span in spans[(-rough).argsort(kind="stable")].tolist():
            for step in steps:
                fullest = loads.reshape(step, -1).max(axis=0)
                group, size = int(fullest.argmin()), self._sizes[span] / step
                if fullest[group] + size <= limit:
                    break
            for place, partition in enumerate(range(group, count, count // step)):
                loads[partition] += size
                self._large[partition].append(Piece(span, (place + span) % step, step))

    def _deal_small(self, spans: Indices, files: Indices) -> None:
        """The files are laid end to end, and each track gets a stretch, so that each is in other files.

        The stretches move in each phase of the pass, so that each partition gets some of all the data.
        """
        self._order = self._random(len(self._sizes), 1) * _PHASES  # its whole part is a span's phase
        if self._key is not None and len(spans):
            spans = spans[self._random(int(files[-1]) + 1, 2)[files[spans]].argsort(kind="stable")]
            ends = self._sizes[spans].cumsum()
            places = ends / (ends[-1] or 1) + self._order[spans] // 1 * _GOLDEN + self._random(1, 3)
            spans = spans[(places % 1).argsort(kind="stable")]
        ends, room = self._sizes[spans].cumsum(), np.maximum(0, self._share - self._loads)
        room *= ends[-1] / room.cumsum()[-1] if len(ends) and room.any() else 0
        self._small, start, gaps = [], 0, []
        for space in room.tolist():
            before = ends[start - 1] if start else 0.0
            stop = max(start, int(ends.searchsorted(before + space, "right")))
            self._small.append(spans[start:stop])
            gaps.append(space - (ends[stop - 1] - before if stop > start else 0))
            start = stop
        self._deal_rest(spans[start:], gaps)

    def _deal_rest(self, spans: Indices, gaps: list[float]) -> None:
        """Each goes where most room is left. Ties go to neighbours, which are on different ranks."""
        self._left: list[list[int]] = [[] for _ in gaps]
        sizes = self._sizes[spans].tolist()
        unit = max(sizes, default=0.0) / 2 or 1.0
        emptiest = sorted((-round(gap / unit), at, gap) for at, gap in enumerate(gaps))
        for size, span in sorted(zip(sizes, spans.tolist(), strict=True), key=lambda pair: -pair[0]):
            _, at, gap = emptiest[0]
            self._left[at].append(span)
            heapq.heapreplace(emptiest, (-round((gap - size) / unit), at, gap - size))


def _nested_divisors(number: int) -> list[int]:
    """From 1 to the number, each a multiple of the one before."""
    divisors, factor = [1], 2
    while divisors[-1] < number:
        if number // divisors[-1] % factor:
            factor += 1
        else:
            divisors.append(divisors[-1] * factor)
    return divisors
