"""Telling a draw that decides nothing, as in `rng.random() < p` with `p=1`, from one that does.

albumentations asks that of a private `random.Random` in every call, also where it only resizes. So inside a
cached call such a generator does not move. It gives a stand-in, which can only be compared with a bound that
every draw is on the same side of. Any other use of it counts as a draw.

Only a library's code gets one. A user's generator usually serves the augmentation too, whose numbers a draw
that is left out would change.
"""

from __future__ import annotations

import functools
import numbers
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from stoker.cache.definitions import release_of


class _Calls(threading.local):
    draws: list[UnknownDraw] | None = None  # those of this thread's innermost cached call


_calls = _Calls()


class UnknownDraw:
    """Stands for any number from 0 up to, but not including, 1."""

    def __init__(self, generator_name: str) -> None:
        self.generator_name = generator_name
        self._is_compared = self._is_needed = False

    @property
    def decides_nothing(self) -> bool:
        return self._is_compared and not self._is_needed

    def __lt__(self, bound: Any) -> bool:
        if not isinstance(bound, numbers.Real) or 0 < float(bound) < 1:
            self._need()
        self._is_compared = True
        return float(bound) >= 1

    def __ge__(self, bound: Any) -> bool:
        return not self < bound

    def __gt__(self, bound: Any) -> bool:
        if bound == 0:
            self._need()
        return not self < bound

    def __le__(self, bound: Any) -> bool:
        return not self > bound

    def _need(self, *_: Any) -> NoReturn:
        self._is_needed = True
        raise TypeError("A cached function cannot use a random number.")

    __bool__ = __float__ = __int__ = __round__ = __eq__ = __format__ = __reduce_ex__ = __hash__ = _need
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = (
        _need
    )


@contextmanager
def standing_in(generators: dict[str, Any]) -> Iterator[list[UnknownDraw]]:
    """The stand-ins that the generators give this thread meanwhile. Other threads get numbers."""
    for name, generator in generators.items():
        if type(generator) is random.Random and "random" not in vars(generator):
            # It stays, since other threads may be in a call too. A pickle or a copy leaves it out.
            vars(generator)["random"] = functools.partial(_draw, generator, name)
    outer, draws = _calls.draws, list[UnknownDraw]()
    _calls.draws = draws
    try:
        yield draws
    finally:
        _calls.draws = outer


def _draw(generator: random.Random, name: str) -> Any:
    caller = sys._getframe(1).f_globals.get("__name__")  # noqa: SLF001 (documented)
    if _calls.draws is None or release_of(caller) is None:
        return random.Random.random(generator)
    _calls.draws.append(draw := UnknownDraw(name))
    return draw
