"""The state that a user's objects keep outside the `state_dict` of the dataset itself.

That is their private generators and the stateful objects inside them. Of a stream or a sampler it is also the
integers by which it counts its passes, and the lists that it shuffles in place. Each is an entry, named by
its kind and its path, as in "rng dataset.transform.R".

An object may make or seed its generator only when it is first used, which would undo a restore. So a reader
first uses it once for nothing, to warm it up. The state of a generator that is still missing waits: the
reader asks `follow_changes` after each batch, and if so loads the batch again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from stoker.call_context import derive
from stoker.interrupts import is_interrupt
from stoker.state import private_rng
from stoker.state.between_passes import consume_load, is_exhausted, trace_of_empty_pass
from stoker.state.contents import Contents
from stoker.state.module_state import ModuleState
from stoker.state.progress import InnerStates
from stoker.state.serialize import Serialized, deserialize, serialize
from stoker.state.user_states import LoadedState, takes_epoch
from stoker.state.walk import Place

STATE, MODULE, COUNT, ORDER, EPOCH, RNG = "state ", "module ", "count ", "order ", "epoch ", "rng "
_SMALL_BYTES = 64 << 10  # a larger state that never changes is taken for weights


def only(states: InnerStates, *kinds: str) -> InnerStates:
    return {name: state for name, state in states.items() if name.startswith(kinds)}


class _Entry(NamedTuple):
    """One thing that has a state. `save` gives None while it cannot tell."""

    owner: Any
    save: Callable[[], Serialized | None]
    load: Callable[[Serialized], None]


class InnerState:
    """Saves, restores and seeds what some `Contents` hold, and follows what is replaced or added later.

    Args:
        contents: A look at the user's objects.
        is_copy: They are a worker's copies. So only what changes from now on is saved, and not the epoch of
            a Hugging Face stream, which the copy shares with the trainer.
        seeds: The generators are seeded for each batch, and so are not saved.
    """

    def __init__(
        self,
        contents: Contents,
        *,
        is_copy: bool = False,
        seeds: bool = False,
    ) -> None:
        self._is_copy, self.seeds = is_copy, seeds
        self.is_warm = False  # the objects have been used in this process
        self.has_loaded_generators = False
        self._entries: dict[str, _Entry] = {}
        self._first: InnerStates = {}  # left out of what is saved, while they are unchanged
        self._loaded: dict[str, LoadedState] = {}  # some objects apply a load only when they are read
        self._waiting: InnerStates = {}  # for generators and objects that do not exist yet
        self._groups: dict[str, str] = {}  # for each generator, the path that its seed is derived from
        self._unseeded: list[tuple[Any, Any]] = []  # generators with their states from before any seeding
        self.changed_by_loading: set[str] = set()  # the other states of the trainer's objects are its own
        self.replaced: set[str] = set()  # the paths of the generators that the latest batch replaced
        self.contents = contents
        self.look(contents)
        if is_copy:
            self._first |= self.capture()

    @property
    def is_empty(self) -> bool:
        """There is nothing to save."""
        return not (self._entries or self._waiting)

    @property
    def is_needed(self) -> bool:
        """There is something to save or to seed."""
        return bool(self.contents.generators) or not self.is_empty

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def look(self, contents: Contents | None = None) -> None:
        """Take a new look, as at the start of a pass."""
        self._groups = {}
        self._adopt(contents or self.contents.again())

    def follow_changes(self) -> bool:
        """Look again if need be. True if something new ought to have been restored or seeded."""
        before, entries = self.contents, self._entries
        if not before.is_outdated():
            return False
        self._adopt(before.again())
        is_unseeded = self.seeds and self.contents.generators.keys() - before.generators.keys()
        return bool(is_unseeded or self._waiting.keys() & (self._entries.keys() - entries.keys()))

    def capture(self, *kinds: str) -> InnerStates:
        """Of the entries of these kinds, or of all."""
        self.follow_changes()
        states = {name: state for name, state in self._waiting.items() if name not in self._entries}
        names = [name for name in self._entries if name.startswith(kinds or "")]
        return only(states, *(kinds or [""])) | self._save(names)

    def trainers_states(self) -> InnerStates:
        """Those of the trainer's own objects that loading has never changed. Any thread may call it."""
        if self._is_copy or not (self.contents.stateful or self.contents.modules):
            return {}
        names = self._entries.keys() - self.changed_by_loading
        return self._save([name for name in names if name.startswith((STATE, MODULE))])

    def note_loading(self, before: InnerStates) -> None:
        """After a batch, with the `trainers_states` from before it."""
        after = self.trainers_states()
        self.changed_by_loading |= {
            name for name in after.keys() | before if after.get(name) != before.get(name)
        }

    def without_trainers_states(self, states: InnerStates) -> InnerStates:
        """Without those that only the trainer changes, which no position in the data may set back."""
        if self._is_copy:
            return states
        own = {
            name for name in only(states, STATE, MODULE) if name in self._entries
        } - self.changed_by_loading
        return {name: state for name, state in states.items() if name not in own}

    def _save(self, names: list[str]) -> InnerStates:
        states = {}
        for name in names:
            state = self._entries[name].save()
            if name in self._loaded:
                state = self._loaded[name].updated(state)
            if state is not None and state != self._first.get(name):
                states[name] = state
        return states

    def restore(self, states: InnerStates, *, is_between_passes: bool = False) -> None:
        """Only what differs is loaded. Generators come last, since loading an object may move them."""
        self.follow_changes()
        first = {
            name: state
            for name, state in self.without_trainers_states(self._first).items()
            if name in self._entries
        }
        self._waiting = {}
        self.update(first | states, is_between_passes=is_between_passes)

    def update(self, states: InnerStates, *, is_between_passes: bool = False) -> None:
        """As `restore`, but the other entries stay as they are."""
        self.follow_changes()
        for name, entry in self._entries.items():
            if (wanted := states.get(name)) is None:
                continue
            earlier = self._loaded.get(name)
            if wanted == entry.save() and not (earlier and earlier.given != wanted):
                continue
            entry.load(wanted)
            self.has_loaded_generators |= name.startswith(RNG)
            if name.startswith(STATE):
                if (
                    is_between_passes
                    and self._is_source(entry.owner)
                    and _starts_from_top(name, entry, wanted)
                ):
                    self._loaded.pop(name, None)
                else:
                    self._loaded[name] = LoadedState(wanted, entry.save())
        absent = only(states, STATE) if self.seeds else only(states, STATE, RNG)
        waiting = self._waiting | absent
        self._waiting = {
            name: state for name, state in waiting.items() if name not in self._entries or name not in states
        }
        self.has_loaded_generators |= bool(self._waiting)
        self.restore_waiting()

    def restore_waiting(self) -> None:
        """After objects were made otherwise than by reading, give them the states that waited for them."""
        self.follow_changes()
        if self._waiting.keys() & self._entries.keys():
            self.update(self._waiting)

    def was_read(self) -> None:
        """The objects have applied what they were given, so what they show is true again."""
        self._loaded = {}

    def seed(self, key: bytes) -> None:
        """Seed each generator for one batch. Those that started in equal states get equal seeds."""
        generators = self.contents.generators
        known = {id(generator) for generator, _ in self._unseeded}
        if not known.issuperset(map(id, generators.values())):
            earlier = {id(generator): state for generator, state in self._unseeded}
            self._unseeded = [
                (each, earlier[id(each)] if id(each) in known else private_rng.get_state(each))
                for each in generators.values()
            ]
        for path, generator in generators.items():
            private_rng.seed(generator, derive(key, self._groups[path]))

    def unseed(self) -> None:
        """Put the generators back as they were before `seed`."""
        for generator, state in self._unseeded:
            private_rng.set_state(generator, state)
        self._unseeded = []

    @contextmanager
    def set_to(self, states: InnerStates) -> Iterator[None]:
        """Other states for the length of the block."""
        present = self.capture()
        if states.items() <= present.items():
            yield
            return
        self.restore(states)
        try:
            yield
        finally:
            self.restore(present)

    def _adopt(self, contents: Contents) -> None:
        before, self.contents, earlier = self.contents.generators, contents, self._entries
        entries: dict[str, _Entry] = {}
        for path, value in contents.stateful.items():
            entry = entries[STATE + path] = _stateful_entry(value, value)
            first = None if self._is_copy or STATE + path in earlier else entry.save()
            if first and (first.objects or len(first.text) > _SMALL_BYTES):
                self._first[STATE + path] = first
        for path, module in contents.modules.items():
            known = earlier.get(MODULE + path)
            if known is None or known.owner is not module:
                known = _stateful_entry(module, ModuleState(module, path))
            entries[MODULE + path] = known
            self._first.setdefault(MODULE + path, _NO_STATE)
        for path, place in contents.counters.items():
            if takes_epoch(place.outer[-1]) and not self._is_copy:  # the trainer sets these
                continue
            entries[COUNT + path] = _Entry(None, partial(_save_count, place), partial(_load_count, place))
            if COUNT + path not in self._first and (count := _save_count(place)):
                self._first[COUNT + path] = count
        for path, (saver, items) in contents.orders.items():
            known = earlier.get(ORDER + path)
            if known is None or known.owner is not items:
                order = saver(items)
                known = _Entry(items, order.save, order.load)
            entries[ORDER + path] = known
        for path, stream in {} if self._is_copy else contents.hugging_face.items():
            if stream is not contents.stream:
                entries[EPOCH + path] = _epoch_entry(stream)
        for path, generator in {} if self.seeds else contents.generators.items():
            known = earlier.get(RNG + path)
            if known is None or known.owner is not generator:
                known = _Entry(generator, private_rng.Saver(generator), partial(private_rng.load, generator))
            entries[RNG + path] = known
        self._entries = entries
        if self.seeds:
            leaders: dict[Serialized, str] = {}
            for path, generator in sorted(contents.generators.items()):
                if path not in self._groups or before.get(path) is not generator:
                    self._groups[path] = leaders.setdefault(private_rng.save(generator), path)

    def _is_source(self, value: Any) -> bool:
        return self.contents.stream is not None and hasattr(type(value), "__iter__")


_NO_STATE = serialize({})


def _stateful_entry(owner: Any, stateful: Any) -> _Entry:
    def save() -> Serialized | None:
        try:
            return serialize(stateful.state_dict())
        except Exception as error:  # it has a state only once it is iterated, or only inside a worker
            if is_interrupt(error):
                raise
            return None

    return _Entry(owner, save, lambda state: stateful.load_state_dict(deserialize(state)))


def _epoch_entry(stream: Any) -> _Entry:
    return _Entry(stream, lambda: serialize(stream.epoch), lambda state: stream.set_epoch(deserialize(state)))


def _save_count(place: Place) -> Serialized | None:
    try:
        count = place.holder[place.key]
    except LookupError:
        return None
    return serialize(count) if type(count) is int else None


def _load_count(place: Place, state: Serialized) -> None:
    place.holder[place.key] = deserialize(state)


def _starts_from_top(name: str, entry: _Entry, loaded: Serialized) -> bool:
    """For a source that was just given a state from between passes: see `between_passes`."""
    before = entry.save()
    if not is_exhausted(entry.owner):
        entry.load(loaded)
        return consume_load(entry.owner, partial(entry.load, loaded))
    if problem := trace_of_empty_pass(name.removeprefix(STATE), [loaded, before], entry.save()):
        raise problem
    return True
