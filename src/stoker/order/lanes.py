"""The position of a lane: a sequence of work that is bound to one worker."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from stoker.order.generators import GeneratorStates
from stoker.order.stored import Frozen, freeze

Digest = tuple[int, int]  # of everything but floats, and of floats
NO_DIGEST = (0, 0)


@dataclass(frozen=True)
class Snapshot:
    """All that a worker needs to go on from some point of its lane."""

    generators: GeneratorStates = field(default_factory=dict)  # those that moved since the worker's start
    state: Frozen | None = None  # the dataset's and its iterator's
    count: int = 0  # a stream's batches before this point
    digest: Digest = NO_DIGEST
    drained: bool = False  # the stream's iterator has ended

    @cached_property
    def frozen_generators(self) -> Frozen | None:
        return freeze(self.generators) if self.generators else None


class Lane(NamedTuple):
    """A snapshot, and for a stream the batches since, which are replayed."""

    opening: Snapshot = Snapshot()  # before the epoch's first batch, and before `iter(dataset)`
    latest: Snapshot | None = None
    count: int = 0
    digest: Digest = NO_DIGEST
    ended: bool = False

    @property
    def snapshot(self) -> Snapshot:
        return self.latest or self.opening

    def with_snapshot(self, taken: Snapshot) -> Lane:
        """Workers send only the generators that moved since their last snapshot."""
        return self._replace(
            latest=replace(taken, generators={**self.snapshot.generators, **taken.generators})
        )

    def carried_over(self, *, keeps_state: bool = True) -> Lane:
        """The start of the next epoch on a persistent worker."""
        return Lane(Snapshot(self.snapshot.generators, self.snapshot.state if keeps_state else None))
