"""Watching a new worker's generators, to learn whether it draws numbers that another has drawn too."""

from __future__ import annotations

import functools
import pickle
import random
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.diagnostics.clues import Mark
from stoker.state import private_rng

GLOBAL_GENERATORS = {
    "random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.random.__self__,  # type: ignore[attr-defined]
    "torch.default_generator": torch.default_generator,
}
_LOOK_AHEAD = (1 << 11, 1 << 16)  # draws: a quick look, and then a long one
_STREAM_BATCHES = (2, 3)


@dataclass
class _Track:
    """One generator so far."""

    last: Any  # its state at the latest look
    origin: Any  # its earliest state from which draws alone led there


class GeneratorWatch:
    """Gives marks of the generators that a worker draws from. Equal marks mean equal random numbers.

    A stream's workers may shuffle its shards alike on purpose, which takes draws only now and then. So there
    a generator counts only if it is drawn from for both the second batch and the third.

    Args:
        generators: Gives the worker's present ones, by path.
        is_stream: The dataset is iterable.
    """

    def __init__(self, generators: Callable[[], Mapping[str, Any]], *, is_stream: bool) -> None:
        self._generators, self._is_stream = generators, is_stream
        states = {path: _state(generator) for path, generator in generators().items()}
        self._tracks = {path: _Track(state, state) for path, state in states.items()}
        self._settled: set[str] = set()

    def marks(self, batches: int) -> tuple[Mark, ...]:
        """After that many batches."""
        marks = []
        for path, generator in self._generators().items():
            if path in self._settled:
                continue
            state = _state(generator)
            track = self._tracks.setdefault(path, _Track(state, state))
            if _checksum(state) == _checksum(track.last):
                if self._is_stream and batches in _STREAM_BATCHES:
                    self._settled.add(path)
                continue
            was_seeded = not _continues(track.last, state)
            track.last, track.origin = state, state if was_seeded else track.origin
            if self._is_stream and batches < _STREAM_BATCHES[-1]:
                continue
            # The first sample may seed it once for all, or by its index and so as it happened to be.
            is_origin = batches > 1 and not was_seeded
            marks.append(Mark(path, _checksum(track.origin if is_origin else state), is_origin))
            if batches > 1:
                self._settled.add(path)
        return tuple(marks)


def checksum_of(generators: Mapping[str, Any]) -> int:
    """Of their present states."""
    return _checksum([_checksum(_state(generators[path])) for path in sorted(generators)])


def _state(generator: Any) -> Any:
    """A torch generator's with its seed, and any other's as numpy would have it."""
    state = private_rng.get_state(generator)
    if isinstance(generator, torch.Generator):
        return generator.initial_seed(), state
    if isinstance(generator, random.Random):
        return {"bit_generator": "MT19937", "state": {"key": state[1][:-1], "pos": state[1][-1]}}
    return state


def _checksum(state: Any) -> int:
    return zlib.crc32(pickle.dumps(state))


def _continues(first: Any, later: Any) -> bool:
    """Whether draws alone led from one state to the other. False too if there were very many."""
    if isinstance(first, tuple) or isinstance(later, tuple):
        return type(first) is type(later) and first[0] == later[0]
    if first["bit_generator"] != later["bit_generator"] or not hasattr(np.random, first["bit_generator"]):
        return False
    if "inc" in first["state"]:  # PCG's increment depends on the seed alone
        return bool(first["state"]["inc"] == later["state"]["inc"])
    following = _draws(later, 2)
    sequences = (_draws(first, count) for count in _LOOK_AHEAD)
    return any(((each[:-1] == following[0]) & (each[1:] == following[1])).any() for each in sequences)


def _draws(state: dict[str, Any], count: int) -> Any:
    bits = _spare(state["bit_generator"])
    bits.state = state
    return bits.random_raw(count)


@functools.cache
def _spare(kind: str) -> Any:
    """A bit generator to reuse, since making one takes longer than the draws."""
    return getattr(np.random, kind)(0)
