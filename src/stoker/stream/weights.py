"""Which source each sample of a partition comes from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from stoker.checks import checked_int
from stoker.sampling.permutation import Indices

Schedule = dict[int, dict[str, float]]  # from how many samples on, which weights

_BITS = 28
_GOLDEN = 165_902_235  # 2**28 over the golden ratio, whose multiples are evenly spread


def checked_schedule(weights: Any, names: Sequence[str]) -> Schedule:
    if not isinstance(weights, Mapping) or not weights:
        raise ValueError(
            f"weights must be a dict with a weight for each of {list(names)}, got {weights!r:.80}"
        )
    if not all(isinstance(each, Mapping) for each in weights.values()):
        return {0: _checked_weights(weights, names)}
    schedule = {
        checked_int("each key of a schedule of weights", start, 0): _checked_weights(each, names)
        for start, each in weights.items()
    }
    if 0 not in schedule:
        raise ValueError(f"a schedule of weights must start at sample 0, but it starts at {min(schedule)}")
    return dict(sorted(schedule.items()))


def _checked_weights(weights: Mapping[Any, Any], names: Sequence[str]) -> dict[str, float]:
    if set(weights) != set(names):
        raise ValueError(
            f"weights names {list(weights)}, but the sources are {list(names)}. "
            "Give each source a weight, which may be 0."
        )
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"the weight of {name!r} must be a finite number of at least 0, got {weight!r:.80}"
            )
    if not any(weights.values()):
        raise ValueError("at least one weight must be above 0")
    return {name: float(weights[name]) for name in names}


class Mixture:
    """The sources' shares of each partition's samples, exact to a few samples in any stretch.

    The sources are halved again and again, and each half gets its share of a count, rounded. Partitions round
    at different points, so that a global batch has the shares too.
    """

    def __init__(self, schedule: Schedule, names: Sequence[str], partitions: int) -> None:
        self._partitions, self._sources = partitions, len(names)
        starts = list(schedule)
        self._stages = [
            (start, stop, [schedule[start][name] for name in names])
            for start, stop in zip(starts, [*starts[1:], 1 << 62], strict=True)
        ]

    def between(self, partitions: Indices, start: Indices, stop: Indices) -> Indices:
        """A row for each source, with its samples among those from `start` to `stop` of each partition."""
        counts = np.zeros((self._sources, len(partitions)), np.int64)
        for first, end, weights in self._stages:
            low, high = (-((partitions - sample) // self._partitions) for sample in (first, end))
            begin, finish = np.clip(start, low, high), np.clip(stop, low, high)
            if (begin < finish).any():
                counts += np.subtract(_split(finish, weights, partitions), _split(begin, weights, partitions))
        return counts


def _split(counts: Indices, weights: list[float], partitions: Indices) -> list[Indices]:
    if len(weights) == 1:
        return [counts]
    half, total = len(weights) // 2, math.fsum(weights)
    share = round(math.fsum(weights[:half]) / total * (1 << _BITS)) if total else 0
    phase = (partitions + len(weights)) * _GOLDEN % (1 << _BITS)
    whole, rest = np.divmod(counts, 1 << _BITS)  # so that no product overflows
    left = whole * share + ((rest * share + phase) >> _BITS)
    return _split(left, weights[:half], partitions) + _split(counts - left, weights[half:], partitions)
