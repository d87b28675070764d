"""Saving, restoring and seeding the three global generators: `random`, numpy and torch.

These run once a batch, so they avoid the slow calls (`np.random.get_state`, `torch.manual_seed`).
torch is never imported here: a process that has not imported it has no torch generator.
"""

from __future__ import annotations

import random
import struct
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from stoker._compat.rng import generator_memory, numpy_bits, numpy_words, set_numpy_words
from stoker.call_context import this_thread

RngStates = dict[str, Any]  # by generator name; a missing name means "as it is"

_TWISTER = struct.Struct("=625I")  # 624 words and the position among them


def seed_all(key: bytes, apart_from: Container[str] = ()) -> None:
    """Seed the three generators from 32 bytes. This is part of the stored format."""
    if "python" not in apart_from:
        random.seed(int.from_bytes(key[:12], "little"))
    if "numpy" not in apart_from:
        words: Any = np.frombuffer(key, "<u4", 3, 12)
        np.random.seed(words)
    if "torch" not in apart_from and (torch := sys.modules.get("torch")):
        torch.default_generator.manual_seed(int.from_bytes(key[24:], "little"))


def capture() -> RngStates:
    return {name: read() for name, read in _READERS.items() if name != "torch" or name in sys.modules}


def marks() -> list[bytes]:
    """Bytes that change when anyone draws. Unlike `capture`, this is safe while another thread does."""
    return list(map(bytes, generator_memory().values()))


def peek() -> RngStates:
    """Slower than `capture`, but it only reads, so any thread may call it."""
    states = {"python": _python_state(), "numpy": _comparable(np.random.get_state(legacy=False))}
    return states | ({"torch": _torch_state()} if "torch" in sys.modules else {})


def restore(states: RngStates) -> None:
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


def preserved_if_own() -> AbstractContextManager[None]:
    """As `preserved`, but not on Stoker's threads, where it would undo the trainer's draws too."""
    return nullcontext() if this_thread.background else preserved()


def torch_state(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())


def set_torch_state(generator: Any, state: bytes) -> None:
    torch = sys.modules["torch"]
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Watch:
    """Tells which generators have been used, in about a microsecond when none has."""

    def __init__(self) -> None:
        self.states = capture()
        self._numpy_bits = None
        self._copies: dict[str, bytes] = {}
        self._remember()

    def changes(self) -> RngStates:
        """The present state of each generator that moved since the last call."""
        if numpy_bits() is not self._numpy_bits:
            self._copies = {}
        elif self._is_whole and all(map(bytes.startswith, self._copies.values(), self._views)):  # no copy
            return {}
        changed = {}
        for name, before in self.states.items():
            is_untouched = name in self._copies and self._copies[name].startswith(self._memory[name])
            if not is_untouched and (now := _READERS[name]()) != before:
                changed[name] = now
        self.states = {**self.states, **changed}
        self._remember()
        return changed

    def move_to(self, states: RngStates) -> None:
        self.changes()
        restore({name: state for name, state in states.items() if state != self.states.get(name)})
        self._numpy_bits = None  # a cached Gaussian may be all that has changed
        self.changes()

    def used(self) -> RngStates:
        """The earlier state of each generator that moved since the last call."""
        before, changed = self.states, self.changes()
        return changed and {name: before[name] for name in changed}

    def _remember(self) -> None:
        if numpy_bits() is not self._numpy_bits:
            self._numpy_bits, self._memory = numpy_bits(), generator_memory()
        # Using up a cached Gaussian changes the state of these two, and not their memory.
        known = [name for name in self._memory if name == "torch" or self.states[name][1] is None]
        self._copies = {name: bytes(self._memory[name]) for name in known}
        self._views = [self._memory[name] for name in known]
        self._is_whole = len(known) == len(self.states)


def _python_state() -> tuple[bytes, float | None]:
    _, words, gaussian = random.getstate()
    return _TWISTER.pack(*words), gaussian


def _torch_state() -> bytes:
    return torch_state(sys.modules["torch"].default_generator)


def _numpy_state() -> Any:
    words = numpy_words()
    if words is None:
        return _comparable(np.random.get_state(legacy=False))
    state = (words, _take_gaussian(words))
    if state[1] is None:
        set_numpy_words(words)
    else:
        _set_numpy_state(state)
    return state


def _take_gaussian(words: bytes) -> float | None:
    """The cached one, if any, which is returned without moving the words. None is left in the cache."""
    drawn = np.random.standard_normal()
    if numpy_words() == words:
        return drawn
    np.random.standard_normal()  # they are made in pairs
    return None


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


_READERS: dict[str, Callable[[], Any]] = {
    "python": _python_state,
    "numpy": _numpy_state,
    "torch": _torch_state,
}


def advance(names: Iterable[str]) -> None:
    """Draw one number from each of these generators."""
    draws: dict[str, Callable[[], object]] = {
        "python": random.random,
        "numpy": np.random.random,
        "torch": lambda: sys.modules["torch"].rand(()),
    }
    for name in names:
        draws[name]()
