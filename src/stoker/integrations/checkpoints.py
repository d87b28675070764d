"""What the integrations share in saving and loading a checkpoint."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from stoker import global_rng
from stoker.checks import warn_user
from stoker.errors import StateMismatch
from stoker.global_rng import RngStates
from stoker.integrations import gradients
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader

T = TypeVar("T")

NO_POSITION = "it does not say how far this loader had come, so samples would be repeated."
UNKNOWN_ORDER = (
    "it holds no state for this loader, and the order of its unfinished epoch cannot be made again, so "
    "samples would be repeated and lost. Resume from the end of an epoch."
)


class ReadAheadRng:
    """The global RNG state as it was when a framework fetched the batch that it holds read ahead.

    That batch is fetched again after a resume. It has to draw what it drew then, although the training step
    before the checkpoint has drawn since.
    """

    def __init__(self, states: RngStates | None = None) -> None:
        self.states = states or {}
        self._trainers_states: RngStates = {}

    def record(self) -> None:
        """Just before a fetch that may draw."""
        self.states = global_rng.capture()

    def swap_in(self) -> None:
        """Before the first fetch after a resume."""
        self._trainers_states = global_rng.capture()
        global_rng.restore(self.states)

    def swap_out(self) -> None:
        """Put back the state that `swap_in` found, unless that has been done."""
        global_rng.restore(self._trainers_states)
        self._trainers_states = {}


class Passes:
    """Tells a wrapper whether a pass that the loop has left is over, or is one that a resume has to finish.

    A loop leaves a training pass in order to stop, and an evaluation because it has seen enough. In a run
    that trains, a loader is for evaluation if no optimizer has ever stepped during one of its passes.
    """

    def __init__(self) -> None:
        self._has_trained = self._was_left = False

    @property
    def left_evaluation(self) -> bool:
        return self._was_left and not self._has_trained and gradients.steps() > 0

    @contextmanager
    def following(self) -> Iterator[None]:
        """Inside the generator of one pass."""
        steps, self._was_left = gradients.steps(), False
        try:
            yield
        except GeneratorExit:
            self._was_left = True
            raise
        finally:
            self._has_trained |= gradients.steps() > steps


def merged(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from which each rank reads its own part. The shared part is the first rank's."""
    return dict(ChainMap(*map(dict, states)))


def of_rank(by_rank: list[T | None], rank: int, world: int) -> T | None:
    """On another world size nothing that was saved is this rank's."""
    return by_rank[rank] if len(by_rank) == world else None


def is_absent(by_rank: list[Any], rank: int, world: int) -> bool:
    """The checkpoint was written without this rank, which did not answer."""
    return len(by_rank) == world and by_rank[rank] is None


def load(loader: DataLoader[Any], state: Mapping[str, Any], *, strict: bool) -> None:
    """As `load_state_dict`. But a finished epoch owes nothing, so the next may have other data or ranks."""
    try:
        loader.load_state_dict(state, strict)
    except StateMismatch:
        if internals.carries_state(loader) or internals.place_in(state)[1] is not None:
            raise
        loader.load_state_dict(state, strict=False)


def follow_first_rank(loader: DataLoader[Any], state: Mapping[str, Any]) -> bool:
    """For a rank that `is_absent`: go to the same batch of its own shard. False if that cannot be found."""
    warn_user("The checkpoint was written without this rank, so its random numbers are not restored.")
    try:
        loader.load_state_dict(state)
    except StateMismatch:
        internals.adopt_seed(loader, state)
        epoch, batches = internals.place_in(state)
        is_lost = internals.carries_state(loader)
        return not is_lost and internals.seek(loader, epoch, batches or 0, was_torchs=False)
    return True


def refuse(reason: str, way_out: str, *, strict: bool) -> None:
    """For a checkpoint from which no exact resume is possible."""
    if strict:
        raise StateMismatch(
            f"This checkpoint cannot be resumed exactly: {reason} To go on all the same, {way_out}."
        )
    warn_user(f"The resume is not exact: {reason}")


def warn_at_saving(reason: str) -> None:
    """While there is still time to change the set-up."""
    warn_user(f"This checkpoint cannot be resumed exactly: {reason}")
