"""Saving, restoring and seeding a generator that a user's object keeps for itself.

torch is never imported here: a process that has not imported it has no torch generator.
"""

from __future__ import annotations

import pickle
import random
import struct
import sys
from typing import Any

import numpy as np

from stoker import global_rng
from stoker._compat.rng import bit_generator_of, python_words, twister_words
from stoker.state.serialize import Serialized, deserialize, serialize

_TWISTER = struct.Struct("=625I")  # 624 words and the position among them
_KINDS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_GLOBAL = {id(random.random.__self__), id(np.random.random.__self__)}  # type: ignore[attr-defined]


def is_generator(value: Any) -> bool:
    """A private one. A generator on a GPU does not count, since a forked worker cannot read its state."""
    kind = type(value)
    if issubclass(kind, _KINDS):
        return id(value) not in _GLOBAL and not issubclass(kind, random.SystemRandom)
    torch = sys.modules.get("torch")
    if torch is None or not type.__subclasscheck__(torch.Generator, kind):
        return False
    return value is not torch.default_generator and value.device.type == "cpu"


def get_state(generator: Any) -> Any:
    """In the generator's own form, which is the quickest to set again."""
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, _KINDS):
        return _bits(generator).state
    return global_rng.torch_state(generator)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, _KINDS):
        _bits(generator).state = state
    else:
        global_rng.set_torch_state(generator, state)


def save(generator: Any) -> Serialized:
    """Its kind and its state. Equal states give equal results."""
    state = get_state(generator)
    if isinstance(generator, random.Random):
        state = [_TWISTER.pack(*state[1]), state[2]]
    return serialize([_kind(generator), state])


def mark(generator: Any) -> object:
    """A value that changes with each draw, and is far quicker to get than the state."""
    if isinstance(generator, random.Random):
        return python_words(generator), vars(generator).get("gauss_next")
    if not isinstance(generator, _KINDS):
        return get_state(generator)
    bits = _bits(generator)
    children = getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)
    return twister_words(bits) or pickle.dumps(bits.state), children  # less a cached Gaussian


class Saver:
    """Gives `save(generator)`, and quickly while the generator has not moved."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._latest: tuple[object, Serialized] | None = None

    def __call__(self) -> Serialized:
        generator, latest = self._generator, self._latest
        if isinstance(generator, np.random.RandomState):  # its mark misses a cached Gaussian
            return save(generator)
        now = mark(generator)
        if latest is None or latest[0] != now:
            latest = self._latest = now, save(generator)
        return latest[1]


def load(generator: Any, saved: Serialized) -> None:
    """Nothing happens if the program now keeps another kind of generator there."""
    kind, state = deserialize(saved)
    if kind != _kind(generator):
        return
    if isinstance(generator, random.Random):
        state = (3, _TWISTER.unpack(state[0]), state[1])
    set_state(generator, state)


def seed(generator: Any, key: bytes) -> None:
    """Seed it from 32 bytes. This is part of the stored format."""
    if isinstance(generator, random.Random):
        random.Random.seed(generator, int.from_bytes(key, "little"))
    elif not isinstance(generator, _KINDS):
        generator.manual_seed(int.from_bytes(key[:8], "little"))
    elif type(bits := _bits(generator)) is np.random.MT19937:
        # The older way of seeding a twister takes a tenth of the time.
        legacy = generator if isinstance(generator, np.random.RandomState) else np.random.RandomState(bits)
        words: Any = np.frombuffer(key, "<u4")
        legacy.seed(words)
    else:
        set_state(generator, type(bits)(int.from_bytes(key, "little")).state)


def _bits(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return bit_generator_of(generator)
    return getattr(generator, "bit_generator", generator)


def _kind(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return "python"
    return type(_bits(generator)).__name__ if isinstance(generator, _KINDS) else "torch"
