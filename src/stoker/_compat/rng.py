"""The memory of the three global generators, which is compared far faster than they can be asked.

A torch-compatible worker has to know after every batch whether any of them has moved. Asking takes about
60 µs, which is half of all that Stoker spends on a batch of the tokens benchmark, and this takes 1 µs.
"""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from typing import Any

import numpy as np

_TWISTER_BYTES = 2500  # 624 words and the position among them
_TORCH_BYTES = 2624  # a header, the Mersenne twister and two cached Gaussians
_PYTHON_RANDOM: Any = random.random.__self__  # type: ignore[attr-defined]

numpy_bits: Any = np.random.get_bit_generator  # type: ignore[attr-defined,unused-ignore]


def bit_generator_of(legacy: np.random.RandomState) -> Any:
    return legacy._bit_generator


def numpy_words() -> bytes | None:
    """The state of numpy's global generator less a cached Gaussian; None if it is not the usual kind."""
    return twister_words(numpy_bits())


def twister_words(bits: Any) -> bytes | None:
    return (
        ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        if type(bits) is np.random.MT19937
        else None
    )


def set_numpy_words(words: bytes) -> None:
    """Put back what `numpy_words` has just given, far quicker than `set_state` does."""
    ctypes.memmove(numpy_bits().ctypes.state_address, words, _TWISTER_BYTES)


def python_words(generator: random.Random) -> object:
    """A value that changes with its state, less a cached Gaussian. Far quicker than `getstate`."""
    is_known = sys.implementation.name == "cpython"
    return ctypes.string_at(*_place_of(generator)) if is_known else random.Random.getstate(generator)


def _place_of(generator: random.Random) -> tuple[int, int]:
    return id(generator) + object.__basicsize__, random.Random.__mro__[1].__basicsize__ - object.__basicsize__


def generator_memory() -> dict[str, Any]:
    """A live view of each generator whose memory is known, less the Gaussians of `random` and numpy."""
    return _memory(numpy_bits(), sys.modules.get("torch"))


@functools.lru_cache(maxsize=1)
def _memory(bits: Any, torch: Any) -> dict[str, Any]:
    places = {}
    if sys.implementation.name == "cpython":
        places["python"] = _place_of(_PYTHON_RANDOM)
    if type(bits) is np.random.MT19937:
        places["numpy"] = (bits.ctypes.state_address, _TWISTER_BYTES)
    if torch and _torch_layout_is_known(torch):
        places["torch"] = (torch.default_generator._cdata, _TORCH_BYTES)
    return {name: (ctypes.c_char * size).from_address(start) for name, (start, size) in places.items()}


@functools.cache
def _torch_layout_is_known(torch: Any) -> bool:
    trial = torch.Generator().manual_seed(0)
    if not isinstance(getattr(trial, "_cdata", None), int):
        return False
    memory = (ctypes.c_char * _TORCH_BYTES).from_address(trial._cdata)
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):  # every second is cached
        before = bytes(memory)
        torch.empty(1, dtype=dtype, device="cpu").normal_(generator=trial)
        if bytes(memory) == before:
            return False
    return True
