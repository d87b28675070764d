"""Generators that a dataset keeps for itself, of which every worker process gets an equal copy."""

from __future__ import annotations

import pickle
import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stoker.diagnostics.contents import walk

_OBJECTS = 200
_MOST = 8
_LOOK_AHEAD = 1 << 16  # draws
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]


def is_private_generator(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, _KINDS) or issubclass(kind, random.SystemRandom):
        return False
    return not any(value is shared for shared in _GLOBAL)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed(), generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        words = generator.getstate()[1]
        return {"bit_generator": "MT19937", "state": {"key": words[:-1], "pos": words[-1]}}
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def checksum(state: Any) -> int:
    return zlib.crc32(pickle.dumps(state))


class StoredGenerators:
    """The private generators found in one worker's objects, watched for draws."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        found = [(path, value) for path, value in walk(roots, _OBJECTS) if is_private_generator(value)]
        self._watched = {path: (generator, state_of(generator)) for path, generator in found[:_MOST]}
        self.overlook_draws()

    def overlook_draws(self) -> None:
        """What was drawn so far does not count as random augmentation."""
        self._resting = {path: checksum(state_of(pair[0])) for path, pair in self._watched.items()}

    def drawn(self) -> tuple[tuple[str, int], ...]:
        """Marks of the generators drawn from since. Workers with a mark in common draw the same numbers."""
        marks = []
        for path, (generator, first) in list(self._watched.items()):
            state = state_of(generator)
            if (mark := checksum(state)) != self._resting[path]:
                del self._watched[path]
                marks.append((path, mark))
                if _continues(first, state):  # two workers need not have drawn equally often
                    marks.append((path, checksum(first)))
        return tuple(marks)


def _continues(first: Any, later: Any) -> bool:
    """Whether draws alone led from one state to the other, with no seeding."""
    if isinstance(first, tuple):
        return bool(first[0] == later[0])
    if "inc" in first["state"]:  # PCG's increment depends on the seed alone
        return bool(first["state"]["inc"] == later["state"]["inc"])
    if not hasattr(np.random, first["bit_generator"]):
        return False
    sequence, following = _draws(first, _LOOK_AHEAD), _draws(later, 2)
    return bool(((sequence[:-1] == following[0]) & (sequence[1:] == following[1])).any())


def _draws(state: dict[str, Any], count: int) -> Any:
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return bits.random_raw(count)
