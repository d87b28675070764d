"""Pieces of a checkpoint that several frameworks leave out: other ranks, and the global RNG state."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from stoker import global_rng
from stoker.checks import group_rank, warn_user
from stoker.global_rng import RngStates

T = TypeVar("T")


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


def from_all_ranks(value: T) -> list[T]:
    """Every rank has to call this."""
    if group_rank() is None:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def merged(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from which each rank reads its own part. The shared part is the first rank's."""
    return dict(ChainMap(*map(dict, states)))


def of_rank(by_rank: list[RngStates], rank: int, world: int) -> RngStates:
    """On another world size no saved RNG state is this rank's."""
    return by_rank[rank] if len(by_rank) == world else {}


def warn_of_no_state(writer: str) -> None:
    warn_user(
        f"The checkpoint was not written with {writer}, so it holds no Stoker state for this loader: "
        "the data's position was not restored."
    )


def warn_at_saving(problem: str) -> None:
    """While there is still time to change the set-up. The resume warns again."""
    warn_user(f"A resume from this checkpoint will not be exact: {problem}")


def warn_inexact(problem: str) -> None:
    warn_user(f"The resume is not exact: {problem}")
