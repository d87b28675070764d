"""An epoch's batches of indices, where a sampler has to be iterated.

A sampler may draw random numbers or react to training, so it is read when torch would read it, on the
trainer's thread: `depth` batches beyond those received. Only what is known to be pure is read earlier. A
resume makes the same reads again, under the RNG states that they first saw. A stateful sampler that the
trainer changes cannot be read again, so its present state is saved with the indices that are still owed. One
whose state leaves out what it has drawn is read again from the start.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from stoker import global_rng
from stoker.errors import StateMismatch
from stoker.interrupts import is_interrupt
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.indexed import Batches
from stoker.sampling.reader import SamplerReader, SamplerStart
from stoker.state.progress import MOST_LAG, Progress, SamplerCursor, SamplerState
from stoker.state.resumable import END
from stoker.state.serialize import Serialized, deserialize, serialize
from stoker.state.user_states import items_of

_MOST_EARLIER = 64


class IteratedBatches(Batches):
    """The batches of a sampler that is iterated. With a `depth` of 0 they are read on demand."""

    def __init__(self, reader: SamplerReader, depth: int, *, keeps_earlier: bool) -> None:
        super().__init__(reader.samplers)
        self._reader, self._depth, self._keeps_earlier = reader, depth, keeps_earlier
        self._free = self.source.free_batches
        self.paced_from = self._free - depth
        self._lock = threading.RLock()  # a device's thread reads the pure batches
        self._resumed = Progress()  # what an earlier run received
        self._start_states: Serialized | None = None
        self._serialized_start: Serialized | None = None
        self._reads = (0, 0)  # how many, the one that met the end included, and the digest then
        self._generators_before_read: list[Any] | None = None  # while one is under way
        # Of a stateful sampler:
        self._latest = SamplerState()  # after the last read
        self._is_at_latest = False  # it shows that state, unless the trainer has changed it
        self._was_changed = False  # by the trainer, between two reads
        self._unreceived: dict[int, Any] = {}  # its indices, by batch number
        self._received: deque[tuple[int, Any]] = deque(maxlen=MOST_LAG)

    def open(self, states: Serialized | None) -> None:
        """As `iter(batch_sampler)`, with the stateful samplers at `states`."""
        start, self._start_states = self._reader.start, states
        start.private = self.source.generator_states()
        if self.size is None:
            with self._reader.recording_draws() as start.call_draws:
                self._reader.open()

    def reopen(self, cursor: SamplerCursor, progress: Progress) -> None:
        """Read again as far as the saved run had, and leave all generators as they are."""
        reader, sampler, present = self._reader, progress.sampler, self.source.generator_states()
        reader.start = SamplerStart(**deserialize(cursor.start))
        self._start_states, self._resumed = cursor.start_states, progress
        can_replay = cursor.digest is not None and not (cursor.owed or sampler.ended)
        if sampler.state and can_replay and self._draws_outside(sampler.state, present):
            strict, reader.strict = reader.strict, True
            with suppress(StateMismatch):  # it draws between the trainer's draws, or reacts to training
                self._reopen_at(SamplerState(), cursor, present)
                sampler = sampler if self.error else SamplerState()
            reader.strict = strict
            if sampler.state is None:
                return
            reader.iterator, self.error, self._unreceived, self._is_at_latest = None, None, {}, False
            self.backlog.clear()
        self._reopen_at(sampler, cursor, present)

    def _reopen_at(self, sampler: SamplerState, cursor: SamplerCursor, present: list[Any]) -> None:
        source, reader, start, self._latest = self.source, self._reader, self._reader.start, sampler
        reader.count, reader.digest, reader.ended = sampler[:3]
        self._reads, self.ended = (sampler.number, sampler.digest), sampler.ended
        if cursor.owed:
            self._was_changed, self._unreceived = True, dict(deserialize(cursor.owed))
            for number, indices in self._unreceived.items():
                self.backlog.append((number, indices, None, self._substitutes(number, indices)))
        if sampler.number:
            reader.maybe_exhausted = ()
        with global_rng.preserved():
            source.set_generator_states(start.private, may_iterate=True)
            source.load_states(cursor.start_states)
            global_rng.restore(start.call_draws)
            if self.size is None:
                reader.open(sampler.state, is_midway=not sampler.ended)
            if start.read_draws is not None:
                if self.size is not None or not sampler.state:  # or it would undo what the state has set
                    source.set_generator_states(start.read_private or [])
                global_rng.restore(start.read_draws)
                if self.size is not None and sampler.state:
                    reader.open(sampler.state, is_midway=not sampler.ended)
                self._read_to(cursor.reads)
                if cursor.digest is not None and not self.error:
                    reader.confirm(reader.count, cursor.digest)
                self._read_to(min(1, self._free))  # a pure sampler makes all of its draws there
            source.set_generator_states(present)
        if sampler.state and not self._is_at_latest and not self.error:
            self._trust_if_shown(sampler.state)

    def _draws_outside(self, state: Serialized, present: list[Any]) -> bool:
        """A stateful sampler has drawn from a generator that its state leaves out, as for a shuffle."""
        source, start, states = self.source, self._reader.start, deserialize(state)
        if start.has_drawn or start.read_draws or start.private == present:
            return start.has_drawn or bool(start.read_draws)
        if "sampler" not in states:
            return True
        with global_rng.preserved():
            source.set_generator_states(start.private)
            source.iterable.load_state_dict(states["sampler"])
        first, loaded, last = map(_flattened, (start.private, source.generator_states(), present))
        return any(loaded.get(name) == first.get(name) != last[name] for name in last)

    def fill(self, wanted: int) -> None:
        with self._lock:
            if self._reader.start.read_draws is not None and self._reader.count < self._free:
                first_owed = max(self._reader.count, self._resumed.high)
                self._read_pure(int(min(self._free, first_owed + max(wanted, self.chunk))))
            while not (self._depth or self.backlog or self.ended):
                self._pace_to(self._reads[0] + 1)

    def pace(self, progress: Progress) -> None:
        for number in [number for number in self._unreceived if not progress.owes(number)]:
            self._received.append((number, self._unreceived[number]))
            del self._unreceived[number]
        if self._depth:
            with self._lock:
                self._pace_to(progress.numbers_done + self._depth)

    def recut(self, number: int, size: int, before: SamplerState | None, taken_back: list[Any]) -> None:
        reader = self._reader
        reader.size = self.size = size
        if self._free < math.inf:  # where the sampler's end comes is no longer known
            self._free = self.paced_from = 0
        if taken_back and before:
            reader.iterator = chain(taken_back, items_of(reader.iterator))
            reader.count, reader.digest = self._reads = (number, before.digest)
            reader.ended = self.ended = False

    def saved(self, progress: Progress) -> tuple[Progress, SamplerCursor | None, list[Any]]:
        # No lock, so that a signal handler can save: each of these is replaced whole.
        start = self._serialized_start = self._serialized_start or serialize(self._start_to_save())
        generators = self._generators_before_read or self.source.generator_states()
        reads, digest = self._reads
        if reads <= self._free:  # how far a pure sampler has been read depends on timing
            reads, digest = progress.sampler[:2]
        present = self._present_state()
        if not self._was_changed:
            return progress, SamplerCursor(start, self._start_states, reads, digest), generators
        known = {**self._unreceived, **dict(self._received.copy())}
        owed = [
            [number, known[number]] for number in (*progress.holes, *range(progress.high, present.number))
        ]
        cursor = SamplerCursor(start, self._start_states, present.number, present.digest, serialize(owed))
        return progress._replace(sampler=present), cursor, generators

    def _start_to_save(self) -> dict[str, Any]:
        """A pure sampler's substitutes show how far it has been read, and a resume finds them again."""
        return vars(self._reader.start) | ({"earlier": []} if self._free == math.inf else {})

    def _pace_to(self, reads: int) -> None:
        start = self._reader.start
        self._generators_before_read = self.source.generator_states(with_orders=False)
        if start.read_draws is None:
            with self._reader.recording_draws() as draws:
                self._read_to(reads)
            start.read_private, start.read_draws, self._serialized_start = (
                self._generators_before_read,
                draws,
                None,
            )
        else:
            self._read_to(reads)
        self._generators_before_read = None

    def _read_to(self, reads: float) -> None:
        reader, done = self._reader, self._reads[0]
        try:
            while done < reads and not reader.ended:
                if not self._was_changed:
                    self._present_state()
                self._is_at_latest, number = False, reader.count
                indices = reader.next()
                after = SamplerState(reader.count, reader.digest, reader.ended, reader.snapshot())
                if indices is not END:
                    self._add(number, indices, after)
                done, self._latest, self._is_at_latest = done + 1, after, after.state is not None
        except Exception as error:
            if is_interrupt(error):
                raise
            self.error, reader.ended, done = error, True, done + 1
        self._reads, self.ended = (done, reader.digest), reader.ended

    def _add(self, number: int, indices: Any, after: SamplerState) -> None:
        substitutes = self._substitutes(number, indices)
        if self._resumed.owes(number):
            self.backlog.append((number, indices, after, substitutes))
            if after.state:
                self._unreceived[number] = indices

    def _read_pure(self, reads: int) -> None:
        """As `_read_to`, for batches that nobody can tell are read early."""
        reader, new = self._reader, tuple.__new__  # quicker than a named tuple's own constructor
        if reader.size and not (self._keeps_earlier or reader.ended) and reader.count >= self._resumed.high:
            for indices in reader.read_ahead(reads - reader.count, reader.size):
                after = new(SamplerState, (reader.count, reader.digest, False, None))
                self.backlog.append((reader.count - 1, indices, after, ()))
            self._reads = (reader.count, reader.digest)
        self._read_to(reads)

    def _present_state(self) -> SamplerState:
        """It also notes whether the trainer has changed a stateful sampler since the last read."""
        if not self._is_at_latest:
            return self._latest
        present = self._latest._replace(state=self._reader.snapshot())
        self._was_changed |= present != self._latest
        return present

    def _trust_if_shown(self, loaded: Serialized) -> None:
        """Some samplers show a loaded state only once they are iterated."""
        shown, states = self._reader.snapshot(), deserialize(loaded)
        now = deserialize(shown) if shown else {}
        if now and all(
            serialize(now[key]) == serialize(states.get(key)) for key in now.keys() - {"is_iterator"}
        ):
            self._latest, self._is_at_latest = self._latest._replace(state=shown), True

    def _substitutes(self, number: int, indices: Any) -> tuple[Any, ...]:
        """For bad samples: the batch's own indices, and some of the batches before it."""
        if not self._keeps_earlier:
            return ()
        earlier, batch = self._reader.start.earlier, indices if self.source.is_batched else [indices]
        if self.source.find(BucketSampler) is not None:  # an earlier sample might not fit in its budget
            return tuple(batch)
        if len(earlier) < _MOST_EARLIER and not (earlier and earlier[-1][0] >= number):
            earlier += [(number, index) for index in islice(batch, _MOST_EARLIER - len(earlier))]
            self._serialized_start = None
        return (*batch, *(index for source, index in earlier if source < number))


def _flattened(states: list[Any]) -> dict[Any, Any]:
    """Generator states by place or by entry."""
    by_place = {place: state for place, state in enumerate(states) if isinstance(state, bytes)}
    return by_place | next((state for state in states if isinstance(state, dict)), {})
