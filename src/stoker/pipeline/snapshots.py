"""When the state of a source or of an `apply` stage is copied."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import cast

import numpy as np

from stoker.pipeline.stage import attempt
from stoker.state.pipeline_format import Unsaved, UserState
from stoker.state.serialize import Serialized

_LARGE_BYTES = 32 << 10  # a smaller state is copied after every item
_BYTES_AN_ITEM = 8 << 10  # of a large state, copied on average


class SnapshotSchedule:
    """Spaces out the copies of a large state, such as a shuffle buffer's. A resume replays the items since.

    It goes by bytes and never by the clock. A step that drew from the global generators could not be
    replayed, so a copy follows it at once.
    """

    def __init__(self) -> None:
        self.room = 0  # bytes until the next copy; 0 while the state is small
        self._rng_states: object = None

    def take(self, owner: object, snapshot: Callable[[], UserState]) -> UserState:
        state = try_snapshot(owner, snapshot)
        size = size_of(state) if isinstance(state, Serialized) else 0
        self.room = size if size > _LARGE_BYTES else 0
        return state

    def before_step(self) -> None:
        """Call only while there is `room`."""
        self._rng_states = peek_rng_states()

    def may_skip(self, nbytes: int = 0) -> bool:
        """After that step, which is kept in `nbytes`: whether a copy can wait."""
        self.room -= max(nbytes, _BYTES_AN_ITEM)
        return self.room > 0 and self._rng_states == peek_rng_states()


def try_snapshot(owner: object, snapshot: Callable[[], UserState]) -> UserState:
    state, error = attempt(snapshot)
    if error is not None:
        return Unsaved(f"saving the state of {type(owner).__name__} raised {type(error).__name__}: {error}")
    return cast(UserState, state)


def size_of(state: Serialized) -> int:
    return len(state.text) + len(state.objects or b"")


def peek_rng_states() -> tuple[object, object, object]:
    """For comparing. Unlike `global_rng.capture` it only reads, so any thread may call it."""
    numpy_state = np.random.get_state(legacy=False)["state"].values()
    torch = sys.modules.get("torch")
    torch_state = torch and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), [np.asarray(part).tolist() for part in numpy_state], torch_state
