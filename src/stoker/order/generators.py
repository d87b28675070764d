"""Saving, restoring and seeding the three global generators: `random`, numpy and torch.

These run once a batch, so they avoid the slow calls (`np.random.get_state`, `torch.manual_seed`).
torch is never imported here: a process that has not imported it has no torch generator.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

GeneratorStates = dict[str, Any]  # by generator name; a missing name means "as it is"

_TWISTER = struct.Struct("=625I")  # 624 words and the position among them
_PYTHON_RANDOM: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_RANDOM_BODY = (
    id(_PYTHON_RANDOM) + object.__basicsize__,
    random.Random.__mro__[1].__basicsize__ - object.__basicsize__,
)
_numpy_bit_generator = np.random.get_bit_generator  # type: ignore[attr-defined,unused-ignore]


def seed_all(key: bytes) -> None:
    """Seed the three generators from 32 bytes. This is part of the stored format."""
    random.seed(int.from_bytes(key[:12], "little"))
    words: Any = np.frombuffer(key, "<u4", 3, 12)
    np.random.seed(words)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(key[24:], "little"))


def capture() -> GeneratorStates:
    states = {"python": _python_state(), "numpy": _numpy_state()}
    if "torch" in sys.modules:
        states["torch"] = _torch_state()
    return states


def restore(states: GeneratorStates) -> None:
    if "python" in states:
        words, gaussian = states["python"]
        random.setstate((3, _TWISTER.unpack(words), gaussian))
    if "numpy" in states:
        _set_numpy_state(states["numpy"])
    if "torch" in states:
        set_torch_state(sys.modules["torch"].default_generator, states["torch"])


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws."""
    before = capture()
    try:
        yield
    finally:
        restore(before)


def torch_state(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())


def set_torch_state(generator: Any, state: bytes) -> None:
    torch = sys.modules["torch"]
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Watch:
    """Tells which generators were used, in a few microseconds when none was."""

    def __init__(self) -> None:
        self.states = capture()
        self._python_memory = _python_memory()
        self._memory = _GeneratorMemory()

    def changes(self) -> GeneratorStates:
        """The present state of each generator that moved since the last call."""
        if self._memory.is_unchanged():
            return {}
        known = self.states
        present: GeneratorStates = {}
        memory = _python_memory()
        if memory != self._python_memory:
            self._python_memory, present["python"] = memory, _python_state()
        # Only using up a cached Gaussian changes numpy's state without changing its words.
        if known["numpy"] != (_numpy_words(), None):
            present["numpy"] = _numpy_state()
        if "torch" in known:
            present["torch"] = _torch_state()
        changed = {name: state for name, state in present.items() if state != known[name]}
        if changed:
            self.states = {**known, **changed}
        self._memory.remember(self.states)
        return changed

    def move_to(self, states: GeneratorStates) -> None:
        self.changes()
        restore({name: state for name, state in states.items() if state != self.states.get(name)})
        self.changes()

    def used(self) -> GeneratorStates:
        """The earlier state of each generator that moved since the last call."""
        before = self.states
        return {name: before[name] for name in self.changes()}


class _GeneratorMemory:
    """The generators' own bytes, which are compared in a fraction of the time that asking them takes."""

    def __init__(self) -> None:
        self._places: list[Any] = []
        self._bytes: list[bytes] | None = None
        self._numpy_bits: object = None

    def remember(self, states: GeneratorStates) -> None:
        bits: Any = _numpy_bit_generator()
        if bits is not self._numpy_bits:
            self._numpy_bits, self._places = bits, _generator_places(bits, "torch" in states)
        # Gaussians that Python and numpy have cached lie elsewhere.
        is_whole = self._places and states["numpy"][1] is None and _PYTHON_RANDOM.gauss_next is None
        self._bytes = list(map(bytes, self._places)) if is_whole else None

    def is_unchanged(self) -> bool:
        return (
            self._bytes is not None
            and _numpy_bit_generator() is self._numpy_bits
            and all(map(bytes.startswith, self._bytes, self._places))  # compares without a copy
        )


def _generator_places(numpy_bits: Any, with_torch: bool) -> list[Any]:
    """Empty unless all of them are known."""
    if sys.implementation.name != "cpython" or type(numpy_bits) is not np.random.MT19937:
        return []
    places: list[Any] = [_PYTHON_RANDOM_BODY, (numpy_bits.ctypes.state_address, _TWISTER.size)]
    if with_torch:
        from stoker import torch_private

        places.append(torch_private.default_generator_memory())
    return [] if None in places else [(ctypes.c_char * size).from_address(start) for start, size in places]


def _python_state() -> tuple[bytes, float | None]:
    _, words, gaussian = random.getstate()
    return _TWISTER.pack(*words), gaussian


def _python_memory() -> object:
    if sys.implementation.name != "cpython":
        return random.getstate()
    return ctypes.string_at(*_PYTHON_RANDOM_BODY), _PYTHON_RANDOM.gauss_next


def _torch_state() -> bytes:
    return torch_state(sys.modules["torch"].default_generator)


def _numpy_words() -> bytes | None:
    bits: Any = _numpy_bit_generator()
    if type(bits) is not np.random.MT19937:
        return None
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER.size)


def _numpy_state() -> Any:
    words = _numpy_words()
    if words is None:
        return _comparable(np.random.get_state(legacy=False))
    # A cached Gaussian shows itself by being returned without moving the words.
    drawn = np.random.standard_normal()
    state = (words, drawn if _numpy_words() == words else None)
    _set_numpy_state(state)
    return state


def _comparable(state: Any) -> Any:
    """Another bit generator's state, with lists for arrays so that states can be compared."""
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _set_numpy_state(state: Any) -> None:
    if not isinstance(state, dict):
        words, gaussian = _TWISTER.unpack(state[0]), state[1]
        state = ("MT19937", words[:624], words[624], int(gaussian is not None), gaussian or 0.0)
    np.random.set_state(state)
