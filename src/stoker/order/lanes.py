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
    is_cut: bool = False  # the state is from inside an earlier pass, which never saw its end

    @cached_property
    def frozen_generators(self) -> Frozen | None:
        return freeze(self.generators) if self.generators else None


class Lane(NamedTuple):
    """A snapshot, and for a stream the batches since, which are replayed."""

    opening: Snapshot = Snapshot()  # before the epoch's first batch, and before `iter(dataset)`
    latest: Snapshot | None = None
    count: int = 0  # type: ignore[assignment]  # it hides tuple.count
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

    def without_state(self) -> Lane:
        """For a dataset that cannot load one, so that a stream is replayed."""
        return self._replace(opening=replace(self.opening, state=None), latest=None)

    def carried_over(self, *, keeps_state: bool = True) -> Lane:
        """The start of the next epoch on a persistent worker."""
        last = self.snapshot
        is_cut = last.is_cut or (last.count > 0 and not last.drained)
        return Lane(Snapshot(last.generators, last.state if keeps_state else None, is_cut=is_cut))
