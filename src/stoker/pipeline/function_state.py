"""The private generators of a stage's function, and the stateful objects inside it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any

from stoker.call_context import Context
from stoker.state import digest as digests
from stoker.state import private_rng
from stoker.state.contents import Contents
from stoker.state.inner import InnerState
from stoker.state.progress import InnerStates
from stoker.state.serialize import Serialized

_ROOT = "function"


class RngPolicy(Enum):
    """What is done with a function's private generators."""

    SAVED = auto()  # without a seed, they go on from item to item
    SEEDED = auto()  # for each item, and put back afterwards, since the trainer may share them
    SEEDED_COPIES = auto()  # in a worker process
    REFUSED = auto()  # with a seed on several threads, where no draw could be repeated


class FunctionState:
    """Calls one user's function, and seeds or saves what it holds.

    Args:
        owner: The function, or the object whose methods are called.
        policy: What to do with its private generators.
        skip_own_state: The stage saves the owner's own `state_dict`.
    """

    def __init__(self, owner: Any, policy: RngPolicy, *, skip_own_state: bool = False) -> None:
        self._policy = policy
        self.inner = InnerState(
            Contents({_ROOT: owner}, apart=_ROOT if skip_own_state else None),
            is_copy=policy is RngPolicy.SEEDED_COPIES,
            seeds=policy is not RngPolicy.SAVED,
        )
        self._lock = threading.RLock()  # for the threads of one stage
        self._begin()

    def look(self) -> None:
        """Take a new look, at the start of a pass."""
        self.inner.look()
        self._begin()

    def _begin(self) -> None:
        self._is_first = True
        self.is_needed = True  # False once it has turned out to hold nothing
        self.turn: AbstractContextManager[object] = nullcontext()
        self._undrawn: dict[str, Serialized] = {}
        if self._policy is RngPolicy.REFUSED:
            self._undrawn = {path: private_rng.save(each) for path, each in self.generators.items()}

    @property
    def generators(self) -> dict[str, Any]:
        return self.inner.contents.generators

    def capture(self) -> InnerStates:
        with self._lock:
            return self.inner.capture()

    def restore(self, states: InnerStates) -> None:
        self.inner.restore(states)
        self.is_needed = True

    def call(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        """A generator that the call itself makes was not seeded or restored, so the call is made again."""
        inner, is_first, self._is_first = self.inner, self._is_first, False
        may_repeat = (is_first or inner.is_waiting) and self._policy is not RngPolicy.REFUSED
        before = (digests.extend(0, argument), self.capture()) if may_repeat else None
        held, value = self.generators, self._call_once(context, function, argument)
        with self._lock:
            inner.was_read()
            is_late = inner.follow_changes() or any(
                held.get(path, each) is not each for path, each in self.generators.items()
            )
            self.is_needed = bool(self.generators) or not inner.is_empty
        if self._policy is RngPolicy.REFUSED:
            self._refuse_draws()
        elif is_late and before and before[0] == digests.extend(0, argument):  # it may work in place
            inner.restore(before[1])
            value = self._call_once(context, function, argument)
        return value

    def _call_once(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        if self._policy in (RngPolicy.SAVED, RngPolicy.REFUSED) or not self.generators:
            return function(argument)
        with self.turn:
            try:
                self.inner.seed(context.digest)
                return function(argument)
            finally:
                if self._policy is RngPolicy.SEEDED:
                    self.inner.unseed()

    def _refuse_draws(self) -> None:
        for path, generator in self.generators.items():
            if self._undrawn.get(path) != private_rng.save(generator):
                raise ValueError(
                    f"The threads of a map share the random generator {path}, so seed cannot make their "
                    'draws repeat. Use executor="process" or num_workers=1, draw from '
                    "stoker.context().rng, or leave out seed."
                )


def take_turns(states: Sequence[FunctionState]) -> None:
    """Stages that seed the same generator, such as one on a class, must not run at the same time."""
    users = Counter(id(each) for state in states for each in state.generators.values())
    turn = threading.RLock()
    for state in states:
        if any(users[id(each)] > 1 for each in state.generators.values()):
            state.turn = turn
