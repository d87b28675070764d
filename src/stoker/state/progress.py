"""What the trainer has received of a pass, and the checkpoint that holds it.

These values are immutable, so saving a state only refers to them. Every pass starts from a `Checkpoint`,
whether or not it is a resume.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from stoker.global_rng import RngStates
from stoker.state.digest import Digest
from stoker.state.serialize import Serialized, serialize
from stoker.state.stream_position import StreamPosition

MOST_LAG = 256

InnerStates = dict[str, Serialized]  # see `state.inner`; a missing entry is as it first was, or else as it is


@dataclass(frozen=True)
class Snapshot:
    """All that one worker needs to go on from some point of a pass."""

    generators: RngStates = field(default_factory=dict)  # the global ones that moved since the worker started
    state: Serialized | None = None  # the dataset's and its iterator's
    count: int = 0  # a stream's batches before this point
    digest: Digest = 0
    ended: bool = False  # the stream's iterator has ended
    is_cut: bool = False  # the state is from inside an earlier pass, which never saw its end
    inner: InnerStates = field(default_factory=dict)
    has_drawn: bool = False  # the stream drew for its first batch, so it may draw again when it is opened

    @cached_property
    def serialized_generators(self) -> Serialized | None:
        return serialize(self.generators) if self.generators else None


class WorkerState(NamedTuple):
    """One worker's position: a snapshot, and for a stream the batches since, which a resume replays."""

    opening: Snapshot = Snapshot()  # before the epoch's first batch, and before `iter(dataset)`
    latest: Snapshot | None = None
    batches: int = 0  # of a stream
    digest: Digest = 0
    ended: bool = False
    earlier: tuple[Snapshot, ...] = ()  # up to two before `latest`; stored only if that `has_drawn`
    # With no workers a stream shares the trainer's generators. These are the RNG states that its batches
    # found after the trainer had drawn, by number, for those that may be replayed. None after too many.
    draws: tuple[tuple[int, Serialized], ...] | None = ()
    first_digest: Digest | None = None  # after the first batch, by which a replay that differs ends early

    @property
    def snapshot(self) -> Snapshot:
        return self.latest or self.opening

    def without_state(self) -> WorkerState:
        """For a dataset that cannot load one, so that a stream is replayed."""
        return self._replace(opening=replace(self.opening, state=None, is_cut=False), latest=None)

    def before_last_batch(self) -> WorkerState:
        """The same position, reached by replaying at least one batch.

        A dataset that goes there is as if it had read no further, even if it treats a load specially.
        """
        is_newest = self.latest is not None and self.latest.count == self.batches > 0
        if not is_newest:
            return self
        return self._replace(latest=self.earlier[-1] if self.earlier else None, earlier=self.earlier[:-1])

    def carried_over(self, *, keeps_state: bool = True) -> WorkerState:
        """The start of the next epoch on a persistent worker."""
        last = self.snapshot
        is_cut = last.is_cut or (last.count > 0 and not last.ended)
        state = last.state if keeps_state else None
        return WorkerState(Snapshot(last.generators, state, is_cut=is_cut, inner=last.inner))


class SamplerState(NamedTuple):
    """An iterated sampler's position between two batches."""

    number: int = 0  # of the batch that comes next
    digest: int = 0  # of the indices so far
    ended: bool = False  # it ran to its end for the batch before, and may have rewound itself
    state: Serialized | None = None  # its own, if it has one


@dataclass(frozen=True)
class SampleError:
    """A sample that `on_error` skipped or replaced, as `loader.errors` lists it."""

    index: Any
    error: BaseException
    epoch: int
    batch: int
    trace: str = field(default="", repr=False, compare=False)  # not kept in a checkpoint

    @cached_property
    def serialized(self) -> Serialized:
        kinds = [[kind.__module__, kind.__qualname__] for kind in type(self.error).__mro__[:-1]]
        message = re.sub(r" \(pid \d+\)| Its last memory reading.*", "", str(self.error), flags=re.DOTALL)
        return serialize([self.index, kinds, message[:500], self.epoch, self.batch])


class Progress(NamedTuple):
    """All that the trainer had received of a pass at one moment."""

    batches: int = 0
    high: int = 0  # map-style: one past the highest batch number
    holes: tuple[int, ...] = ()  # lower numbers that are still owed: at most the work in flight
    sampler: SamplerState = SamplerState()  # at or before the first batch that is owed
    workers: tuple[WorkerState, ...] = ()
    errors: tuple[SampleError, ...] = ()
    transform: Serialized | None = None  # the device transform's state
    state_bytes: int = 0  # of all the users' states that the pass has taken so far
    padded: int = 0  # of `batches`, the repeats that uneven="pad" added

    @property
    def numbers_done(self) -> int:
        """Unlike `batches`, this counts a map-style batch that was dropped for having no good sample."""
        return self.high - len(self.holes)

    def owes(self, number: int) -> bool:
        return number >= self.high or number in self.holes


def advance(high: int, holes: tuple[int, ...], number: int) -> tuple[int, tuple[int, ...]]:
    """`high` and `holes` once the item `number` has been received too."""
    if number < high:
        return high, tuple(filter(number.__ne__, holes))
    return number + 1, (*holes, *range(high, number))


class Seeds(NamedTuple):
    """The seeds of one pass. None stands for one that is still to be drawn."""

    base: int | None = None  # of the workers
    shared: int | None = None  # of an IterDataPipe, equal on all ranks


class Origin(NamedTuple):
    """From where the present batch size or budget and number of ranks apply. It moves if they change."""

    number: int = 0  # of a batch
    position: int = 0  # in the order of all ranks
    torch_seed: int | None = None  # the epoch was begun under torch's loader, in the order that this gave
    taken: tuple[int, ...] = ()  # of a `BucketSampler`: that position, by bucket


class MixtureState(NamedTuple):
    """A `MixtureSampler`'s weights, and what earlier ones have left behind."""

    weights: tuple[float, ...]
    offsets: tuple[int, ...]  # each source's draws, less those that it would have had under these weights


class SamplerCursor(NamedTuple):
    """How far an iterated sampler had been read, and what it started from."""

    start: Serialized  # a `SamplerStart`
    start_states: Serialized | None  # of the stateful samplers
    reads: int
    digest: int | None  # None: not to be checked
    owed: Serialized | None = None  # numbers and indices, if the trainer changes a stateful sampler


class EpochState(NamedTuple):
    """Which epoch the loader, its samplers and its dataset were in."""

    epoch: int  # that of the pass under way, or else the one that a new pass would have
    following: int | None  # see `EpochCounter`; a state of version 1 may lack it
    last: int | None  # between passes, the latest one's
    asked: int | None  # the latest argument of loader.set_epoch
    of_dataset: int | None
    shuffle_is_set: bool  # someone has called the seeded shuffle's set_epoch
    repeat: int = 0  # see `EpochCounter.repeat_of`, for `epoch`
    repeats: int = 0
    visited: tuple[tuple[int, int], ...] = ()

    @property
    def upcoming(self) -> int:
        """Between passes: past an epoch that has ended although its sampler still shows it."""
        return self.epoch + (self.epoch == self.last)


class Checkpoint(NamedTuple):
    """All that a loader needs to go on from some point."""

    identity: dict[str, Any]  # what must be equal wherever it is loaded
    batching: dict[str, Any]  # how the order was cut up: the batch size and the ranks
    location: dict[str, Any] | None  # the rank and its workers; None if nothing here is their own
    is_portable: bool  # any rank can go on from it
    epochs: EpochState
    is_open: bool = False  # inside the epoch
    origin: Origin = Origin()
    progress: Progress = Progress()
    seeds: Seeds = Seeds()
    cursor: SamplerCursor | None = None  # inside an epoch of an iterated sampler
    sampler_states: Serialized | None = None  # between epochs
    template: Serialized | None = None  # the state of the trainer's dataset, which new workers copy
    generators: Sequence[Any] = ()  # see `IndexSource.generator_states`
    inner: InnerStates | None = None  # of the trainer's own objects
    copied: InnerStates | None = None  # as those were when the worker processes copied them
    landmarks: dict[str, list[int]] | None = None  # inside an epoch: see `loader.records`
    stream: StreamPosition | None = None  # of a `Stream`
    mixture: MixtureState | None = None
    first_rng: Serialized | None = None  # inside an epoch: see `loader.uneven.spare.note_rng`
