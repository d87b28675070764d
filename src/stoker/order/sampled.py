"""An epoch's batches of indices, where a sampler has to be iterated.

A sampler may draw random numbers or react to training, so it is read when torch would read it, on
the trainer's thread: `depth` batches beyond those received. Only what is known to be pure is read
earlier. To resume, the same reads are made again under the generator states that they first saw,
and a digest of the indices shows whether they came out the same. A stateful sampler that the trainer
changes cannot be read again, so its present state is saved with the indices that are still owed.
"""

from __future__ import annotations

import copy
import math
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import RandomSampler

from stoker.call_context import canonical, derive, this_thread
from stoker.errors import StateMismatch, mismatch
from stoker.order import generators, spent
from stoker.order.batches import IndexBatch
from stoker.order.generators import GeneratorStates
from stoker.order.index_source import DRAWS_AT_START, IndexSource
from stoker.order.ledger import MOST_LAG, Anchor, Mark
from stoker.order.stored import Frozen, freeze, is_stateful, thaw
from stoker.order.warn import warn_user

_MOST_EARLIER = 64
_END = object()


@dataclass
class Opening:
    """What the sampler's first steps depended on. None stands for a step that has not happened."""

    states: Frozen | None = None  # of stateful samplers
    private: list[bytes] = field(default_factory=list)  # of torch generators that the user gave
    call_draws: GeneratorStates = field(default_factory=dict)  # global generators that __iter__ used
    read_private: list[bytes] | None = None
    read_draws: GeneratorStates | None = None  # and those that the first reads used
    shuffle_seed: int | None = None  # what RandomSampler drew
    earlier: list[tuple[int, Any]] = field(default_factory=list)  # batch number and index

    def parts(self) -> tuple[Frozen, Frozen | None]:
        return freeze({name: value for name, value in vars(self).items() if name != "states"}), self.states

    @classmethod
    def from_parts(cls, rest: Frozen, states: Frozen | None) -> Opening:
        return cls(states, **thaw(rest))


@dataclass(frozen=True)
class Reading:
    """How far a sampler had been read."""

    opening: tuple[Frozen, Frozen | None]
    reads: int
    digest: int | None  # None: not to be checked
    owed: Frozen | None = (
        None  # numbers and indices from before the anchor, if the trainer changes the sampler
    )


class Loaded(NamedTuple):
    """States that the samplers were given, and that may stand at the end of a pass: see `spent`."""

    states: tuple[Frozen, ...]
    epoch: int | None  # what the samplers were set to since
    strict: bool


class SampledBatches:
    def __init__(
        self,
        source: IndexSource,
        depth: int,
        key: tuple[int, int] | None,
        loaded: Loaded,
        *,
        keeps_earlier: bool,
    ) -> None:
        """`key` is the seed and the epoch, under `seed`. With a `depth` of 0, batches are read on demand."""
        self._source, self._depth, self._key, self._keeps_earlier = source, depth, key, keeps_earlier
        self._sampler, self._loaded = source.iterable, loaded
        self._free = source.free_batches
        self.is_free = self._free == math.inf or not depth
        self._iterator: Iterator[Any] | None = None
        self._is_stateful = False
        self._opening = Opening()
        self._opening_parts: tuple[Frozen, Frozen | None] | None = None
        self._backlog: deque[IndexBatch] = deque()
        self._mark = Mark()  # what an earlier run received
        self._number = self._digest = 0  # of the next batch, and of all before it
        self._paced = (0, 0)  # the reads that torch would have made, and the digest then
        self._unpaced: deque[int] = deque()  # the digest after each read beyond those
        self._ended = False
        self._lock = threading.RLock()
        self._anchor_to_load: dict[str, Any] = {}
        self._latest: Anchor | None = None  # a stateful sampler's state after the last read
        self._is_at_latest = False  # it has been read in this process, and is not being read
        self._is_steered = False  # the trainer has changed its state between two reads
        self._unreceived: dict[int, Any] = {}  # its indices, by batch number
        self._received: deque[tuple[int, Any]] = deque(maxlen=MOST_LAG)
        self.error: BaseException | None = None

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._backlog

    def open(self, states: Frozen | None) -> None:
        """As `iter(batch_sampler)`, with the stateful samplers at `states`."""
        self._opening = Opening(states, self._private_states())
        if self._source.batch_size is None:  # BatchSampler opens its sampler only when it is read
            with self._recording_draws() as draws:
                self._open_iterator()
            self._opening.call_draws = draws

    def reopen(self, reading: Reading, mark: Mark) -> StateMismatch | None:
        """Read again as far as the saved run had, leaving all generators as they are."""
        source, opening = self._source, Opening.from_parts(*reading.opening)
        self._opening, self._mark = opening, mark
        present = self._private_states()
        with self._lock, generators.preserved():
            self._set_private_states(opening.private)
            source.load_states(opening.states)
            if mark.anchor:
                self._number, self._digest, self._ended = mark.anchor[:3]
                self._paced = (self._number, self._digest)
                self._anchor_to_load, self._latest = thaw(mark.anchor.state), mark.anchor
            if reading.owed:
                self._is_steered, self._unreceived = True, dict(thaw(reading.owed))
                self._backlog.extend(
                    IndexBatch(number, indices, None, self._earlier(number, indices))
                    for number, indices in self._unreceived.items()
                )
            generators.restore(opening.call_draws)
            if self._ended:
                self._load_anchor("sampler", self._sampler)
            elif source.batch_size is None:
                self._open_iterator()
            if opening.read_draws is not None:
                self._set_private_states(opening.read_private or [])
                generators.restore(opening.read_draws)
                if mark.anchor and self._iterator is None and not self._ended:
                    self._open_iterator()  # now, even if nothing is to be read again: opening may draw
                self._read_to(reading.reads)
            self._set_private_states(present)
            if mark.anchor and not self._is_at_latest and not self.error:
                self._trust_if_shown(mark.anchor)
        if reading.digest in (None, self._paced[1]) or self.error:
            return None
        advice = (
            "The sampler did not give the same indices again. Give it state_dict and load_state_dict, "
            "or use seed= if it draws from the global generators as it goes."
        )
        return mismatch("the digest of the sampler's indices", reading.digest, self._paced[1], advice)

    def reading(self, mark: Mark) -> tuple[Reading, Mark]:
        """What to save for a trainer that has received `mark`."""
        # No lock, so that a signal handler can save: each of these is replaced whole.
        parts = self._opening_parts = self._opening_parts or self._opening.parts()
        anchor = self._present_anchor()
        if anchor is None or not self._is_steered:
            return Reading(parts, *self._paced), mark
        known = {**self._unreceived, **dict(self._received.copy())}
        owed = [[number, known[number]] for number in (*mark.holes, *range(mark.high, anchor.number))]
        return Reading(parts, anchor.number, anchor.digest, freeze(owed)), mark._replace(anchor=anchor)

    def take(self) -> IndexBatch | None:
        with self._lock:
            while not self._backlog and not self._ended:
                if not self._depth:
                    self._pace_to(self._paced[0] + 1)
                elif self._number < self._free and self._opening.read_draws is not None:
                    self._read()
                else:
                    return None
            return self._backlog.popleft() if self._backlog else None

    def pace(self, mark: Mark) -> None:
        for number in [number for number in self._unreceived if not mark.owes(number)]:
            self._received.append((number, self._unreceived[number]))
            del self._unreceived[number]
        if self._depth:
            with self._lock:
                self._pace_to(mark.received + self._depth)

    def _pace_to(self, reads: int) -> None:
        opening = self._opening
        if opening.read_draws is not None:
            self._read_to(reads)
            return
        opening.read_private = self._private_states()
        with self._recording_draws() as draws:
            self._read_to(reads)
        opening.read_draws, self._opening_parts = draws, None

    def _read_to(self, reads: int) -> None:
        done, digest = self._paced
        while done < reads and (self._unpaced or not self._ended):
            if not self._unpaced:
                self._read()
            done, digest = done + 1, self._unpaced.popleft()
        self._paced = (done, digest)

    def _read(self) -> None:
        number = self._number
        try:
            if not self._is_steered:
                self._present_anchor()
            self._is_at_latest = False
            read = self._first_after_load if self._loaded.states and not number else self._next_indices
            if self._key is None or self._free:
                indices = read()
            else:
                with self._seeded(number):
                    indices = read()
            if indices is _END:
                self._latest = self._anchor()
            else:
                self._number += 1
                self._digest = zlib.crc32(_digestible(indices), self._digest)
                batch = IndexBatch(number, indices, self._anchor(), self._earlier(number, indices))
                if self._mark.owes(number):
                    self._backlog.append(batch)
                    if batch.anchor:
                        self._unreceived[number] = indices
                self._latest = batch.anchor
            self._is_at_latest = True
        except Exception as error:
            self.error, self._ended = error, True
        self._unpaced.append(self._digest)

    def _first_after_load(self) -> Any:
        source, (loaded, epoch, strict) = self._source, self._loaded
        before, private, draws = source.states(), self._private_states(), generators.capture()
        if (indices := self._next_indices()) is not _END:
            return indices
        self._iterator = None
        self._set_private_states(private)
        if not this_thread.background:
            generators.restore(draws)
        source.put_at(epoch)
        problem = spent.trace_of_empty_pass("the sampler", [*loaded, before], source.states())
        if (indices := self._next_indices()) is not _END and problem:
            if strict:
                raise problem
            warn_user(f"{problem} The resume will not be exact.")
        return indices

    def _next_indices(self) -> Any:
        iterator = self._open_iterator() if self._iterator is None else self._iterator
        size = self._source.batch_size
        if size is None:
            indices: Any = next(iterator, _END)
            self._ended = indices is _END
            # A batch sampler may go on to change the list that it gave, or give a one-shot iterator.
            is_fleeting = type(indices) is list or (self._source.is_batched and isinstance(indices, Iterator))
            return list(indices) if is_fleeting else indices
        batch = list(islice(iterator, size))
        self._ended = len(batch) < size
        return _END if not batch or (self._ended and self._source.drop_last) else batch

    def _open_iterator(self) -> Iterator[Any]:
        self._load_anchor("sampler", self._sampler)
        with self._seeded(-1):
            iterator = self._iterator = self._iterate()
        self._load_anchor("iterator", iterator)
        self._is_stateful = is_stateful(self._sampler) or is_stateful(iterator)
        return iterator

    def _iterate(self) -> Iterator[Any]:
        sampler = self._sampler
        if type(sampler) not in DRAWS_AT_START or sampler.generator is not None:
            return cast(Iterator[Any], iter(sampler))
        if self._key is not None:
            return _with_seed(sampler, int.from_bytes(derive(*self._key, "sampler")[:8], "little"))
        return self._shuffle() if type(sampler) is RandomSampler else iter(sampler)

    def _shuffle(self) -> Iterator[Any]:
        """RandomSampler's own draw, made here so that the state holds one number for it."""

        def first() -> Iterator[Iterator[Any]]:
            if self._opening.shuffle_seed is None:
                self._opening.shuffle_seed = int(torch.empty((), dtype=torch.int64).random_().item())
            yield _with_seed(self._sampler, self._opening.shuffle_seed)

        return chain.from_iterable(first())

    def _load_anchor(self, name: str, target: Any) -> None:
        if name in self._anchor_to_load:
            target.load_state_dict(self._anchor_to_load.pop(name))

    def _trust_if_shown(self, loaded: Anchor) -> None:
        """Some samplers show a loaded state only once they are iterated."""
        self._is_stateful, states = True, thaw(loaded.state)
        shown = self._anchor()
        if shown and shown.state == freeze({name: states.get(name) for name in thaw(shown.state)}):
            self._latest, self._is_at_latest = shown, True

    def _present_anchor(self) -> Anchor | None:
        """Notes whether the trainer has changed the sampler since the last read."""
        if not (self._is_at_latest and self._latest):
            return self._latest
        anchor = self._anchor()
        self._is_steered |= anchor != self._latest
        return anchor

    def _anchor(self) -> Anchor | None:
        if not self._is_stateful:
            return None
        holders: dict[str, Any] = {"sampler": self._sampler, "iterator": self._iterator}
        states = {name: holder.state_dict() for name, holder in holders.items() if is_stateful(holder)}
        return Anchor(self._number, self._digest, self._ended, freeze(states))

    def _earlier(self, number: int, indices: Any) -> tuple[Any, ...]:
        if not self._keeps_earlier:
            return ()
        earlier = self._opening.earlier
        if len(earlier) < _MOST_EARLIER and not (earlier and earlier[-1][0] >= number):
            batch = indices if self._source.is_batched else [indices]
            earlier += [(number, index) for index in islice(batch, _MOST_EARLIER - len(earlier))]
            self._opening_parts = None
        return tuple(index for source, index in earlier if source < number)

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        if self._key is None or self._free or this_thread.background:
            yield
            return
        with generators.preserved():
            generators.seed_all(derive(*self._key, "sampler", step))
            yield

    @contextmanager
    def _recording_draws(self) -> Iterator[GeneratorStates]:
        draws: GeneratorStates = {}
        sampler = self._sampler
        keeps_its_own = type(sampler) is RandomSampler and sampler.generator is not torch.default_generator
        watch = None if self._key is not None or keeps_its_own else generators.Watch()
        yield draws
        draws.update(watch.used() if watch else {})

    def _private_states(self) -> list[bytes]:
        return [generators.torch_state(generator) for generator in self._source.generators]

    def _set_private_states(self, states: list[bytes]) -> None:
        for generator, state in zip(self._source.generators, states, strict=False):
            generators.set_torch_state(generator, state)


def _digestible(indices: Any) -> bytes:
    try:
        return canonical(indices)
    except Exception:
        return b"?"  # without workers, an index need not even be picklable


def _with_seed(sampler: Any, seed: int) -> Iterator[Any]:
    generator = torch.Generator().manual_seed(seed)
    if (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return iter(torch.randperm(len(sampler), generator=generator).tolist())  # quicker to step through
    seeded = copy.copy(sampler)
    seeded.generator = generator
    return islice(seeded, len(seeded))  # run to its end, it would shuffle once more for nothing
