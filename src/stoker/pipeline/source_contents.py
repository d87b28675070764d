"""What a pipeline's source holds: epochs, private generators, nested states, and ties to a thread."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from types import CellType, FunctionType, GeneratorType
from typing import Any

from stoker._compat import datasets as hugging_face
from stoker.pipeline.stage import attempt
from stoker.resources import start_thread
from stoker.sampling.counted import CountedEpochs
from stoker.state.code_variables import is_dataset, package_of
from stoker.state.contents import Contents
from stoker.state.inner import COUNT, EPOCH, InnerState, only
from stoker.state.progress import InnerStates
from stoker.state.resumable import StokerSource
from stoker.state.serialize import deserialize, is_stateful, serialize
from stoker.state.user_states import takes_epoch
from stoker.state.walk import Place, Walk

_ROOT = "source"
_EPOCH_NAMES = ("epoch", "_epoch")
_WORKERS = "workers "  # the entry of a torch loader whose persistent workers had been started


def is_loader(value: Any) -> bool:
    return hasattr(value, "dataset") and hasattr(value, "num_workers")


def _has_tied_device_work(source: Any) -> bool:
    """Of Stoker's loader or pipeline: the trainer has to wait while it works on its device."""
    if not is_loader(source):
        return any(spec.is_tied for spec in getattr(source, "_specs", ()))
    from stoker.device.overlap import must_not_overlap

    return must_not_overlap(source.device, source.device_transform)


class SourceWalk(Walk):
    """A walk that also enters loaders, and the generators that a one-shot source is made of."""

    def _is_left_out(self, value: Any, place: Place) -> bool:
        if place.outer and _is_torchs_loader(place.outer[-1]) and issubclass(type(value), Iterator):
            return True  # that of its persistent workers
        is_source = _is_torchs_loader(value) or issubclass(type(value), StokerSource)
        return not is_source and super()._is_left_out(value, place)

    def _visit_parts(self, value: Any, place: Place) -> bool:
        kind, root = type(value), (*place.outer, value)[0]
        if issubclass(kind, StokerSource):
            names = ("dataset", "sampler", "batch_sampler") if is_loader(value) else ("_source",)
            parts = {name: getattr(value, name, None) for name in names}
        elif package_of(kind) not in ("builtins", "itertools") or not issubclass(kind, Iterator):
            return super()._visit_parts(value, place)
        elif place.is_variable or not issubclass(type(root), Iterator) or is_stateful(root):
            return False
        elif kind is not GeneratorType:
            parts = {str(number): part for number, part in enumerate(gc.get_referents(value))}
        elif frame := value.gi_frame:
            parts, cells = dict(frame.f_locals), tuple(CellType() for _ in frame.f_code.co_freevars)
            self._code[FunctionType(frame.f_code, frame.f_globals, closure=cells)] = None  # for its globals
        else:
            return False
        return self._visit_attributes(value, place, parts, list(parts))


class SourceContents(Contents):
    """All that one walk through a source found."""

    _walk = SourceWalk

    def __init__(self, source: Any) -> None:
        self._source = source
        self.epoch_holders: dict[str, Any] = {}  # samplers, datasets and loaders that have `set_epoch`
        self.watched: dict[str, Any] = {}  # those inside Stoker's loaders, which restore them
        self.torch_loaders: dict[str, Any] = {}
        self._told: list[tuple[int, Any]] = []  # some of the holders, each with its depth
        self._connections: list[Any] = []
        self._needs_this_thread = False
        super().__init__({_ROOT: source}, stream=_ROOT, apart=_ROOT)

    def again(self) -> SourceContents:
        return SourceContents(self._source)

    @property
    def is_tied(self) -> bool:
        """Whether only the thread that made this walk may read the source."""
        return self._needs_this_thread or any(map(_refuses_other_threads, self._connections))

    def set_epoch(self, epoch: int) -> bool:
        """Tell the source, or else what it wraps. False if none of that takes an epoch."""
        inner = [holder for _, holder in sorted(self._told, key=lambda entry: -entry[0])]  # outer ones win
        holders = [self._source] if takes_epoch(self._source) else inner
        for holder in holders:
            holder.set_epoch(epoch)
        return bool(holders)

    def _notice(self, value: Any, place: Place) -> bool:
        kind = type(value)
        if self._is_tie(value, place):
            return True
        if issubclass(kind, StokerSource) and is_loader(value) and value.seed is not None:
            # Only on the consumer's thread can it seed the global generators, or check its threads' draws.
            is_loaded_here = not value.num_workers or value.executor == "thread"
            self._needs_this_thread |= is_loaded_here or value.device_transform is not None
        if issubclass(kind, StokerSource):
            self._needs_this_thread |= _has_tied_device_work(value)
        is_holder = is_dataset(kind) and takes_epoch(kind)
        if any(issubclass(type(outer), StokerSource) for outer in place.outer):
            self.watched |= {place.path: value} if is_holder else {}
            return is_holder
        if is_holder:
            self.epoch_holders[place.path] = value
            if not _is_inside_dataset(place):
                self._told.append((len(place.outer), value))
        if is_torchs := _is_torchs_loader(value):
            self.torch_loaders[place.path] = value
        if kind is int and place.key in _EPOCH_NAMES and takes_epoch(type(place.outer[-1])):
            return False  # not a counter: it is restored through `set_epoch`
        return super()._notice(value, place) or is_holder or is_torchs

    def _is_tie(self, value: Any, place: Place) -> bool:
        """A connection of sqlite3, or an object with its thread in an attribute, as Django's have."""
        kind, sqlite = type(value), sys.modules.get("sqlite3")
        is_this_thread = (
            value == threading.get_ident() if kind is int else value is threading.current_thread()
        )
        is_this_thread &= bool(place.outer) and package_of(type(place.outer[-1])) != "builtins"
        is_sqlites = sqlite is not None and issubclass(kind, (sqlite.Connection, sqlite.Cursor))
        if not (is_this_thread or is_sqlites):
            return False
        if any(is_loader(outer) and outer.num_workers for outer in place.outer):
            return False  # only the workers use it
        if is_sqlites:
            self._connections.append(getattr(value, "connection", value))
        else:
            self._needs_this_thread = True
        return True


class SourceState:
    """Saves and restores what a source keeps outside its own `state_dict`.

    Args:
        source: The user's iterable.
        epochs_only: Only its epochs are to be saved, since something else looks after the rest.
    """

    def __init__(self, source: Any, *, epochs_only: bool) -> None:
        self._source, self.contents = source, SourceContents(source)
        self._inner = None if epochs_only else InnerState(self.contents)

    def look(self) -> None:
        """Take a new look."""
        self.contents = self.contents.again()
        if self._inner:
            self._inner.look(self.contents)

    @property
    def can_move(self) -> bool:
        """Whether reading the source may change what is saved here."""
        return self._inner is not None and not self._inner.is_empty

    def was_read(self) -> None:
        if self._inner:
            self._inner.was_read()

    def follow(self) -> None:
        """Look again if something has been added or replaced."""
        if self.contents.is_outdated():
            self.look()

    def epochs(self) -> InnerStates:
        """The epoch of each holder that shows one, unless its own state has that."""
        shown = {}
        for path, holder in (self.contents.epoch_holders | self.contents.watched).items():
            if hugging_face.is_stream(holder) or not is_stateful(holder):
                found = (getattr(holder, name, None) for name in _EPOCH_NAMES)
                if (epoch := next((each for each in found if hasattr(each, "__index__")), None)) is not None:
                    shown[EPOCH + path] = serialize(int(epoch))
        return shown

    def capture(self) -> InnerStates:
        states = self.epochs()
        if self._inner is None:
            return states
        # A pipeline may be built for each epoch, so these count even if they have not moved since.
        for path, place in self.contents.counters.items():
            if place.key in _EPOCH_NAMES:
                states[COUNT + path] = serialize(place.holder[place.key])
        for path, loader in self.contents.torch_loaders.items():
            if _has_kept_workers(loader):
                states[_WORKERS + path] = serialize(True)
        return states | self._inner.capture()

    def after_item(self, before: InnerStates) -> InnerStates:
        """`capture`, at almost no cost where nothing can have changed."""
        if self._inner is None or (self._inner.is_empty and not before):
            return before
        self.was_read()
        self.follow()
        return self.capture()

    def restore(self, states: InnerStates, *, is_between_passes: bool = False) -> None:
        self.follow()
        holders = self.contents.epoch_holders
        self.restore_epochs({name: state for name, state in states.items() if name[len(EPOCH) :] in holders})
        if self._inner is None:
            return
        for path, loader in self.contents.torch_loaders.items():
            if _WORKERS + path in states and loader.persistent_workers and not _has_kept_workers(loader):
                iter(loader)  # starting them draws a seed, which the saved pass did not
        self._inner.restore(states, is_between_passes=is_between_passes)

    def restore_epochs(self, states: InnerStates) -> None:
        holders = self.contents.epoch_holders | self.contents.watched
        for name, epoch in only(states, EPOCH).items():
            if self.epochs().get(name, epoch) == epoch:
                continue
            holder = holders[name.removeprefix(EPOCH)]
            if isinstance(holder, CountedEpochs):  # `set_epoch` would stop its count
                holder.epoch = deserialize(epoch)
            else:
                holder.set_epoch(deserialize(epoch))


def _is_torchs_loader(value: Any) -> bool:
    kind = type(value)
    loader = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
    return issubclass(kind, loader) and not issubclass(kind, StokerSource)


def _has_kept_workers(loader: Any) -> bool:
    from stoker._compat.torch import persistent_iterator

    return bool(getattr(loader, "persistent_workers", False)) and persistent_iterator(loader) is not None


def _is_inside_dataset(place: Place) -> bool:
    """As under a loader, a dataset decides the epochs of its parts. It may wrap a loader, though."""
    dataset = getattr(sys.modules.get("torch.utils.data"), "Dataset", ())
    for outer in reversed(place.outer):
        if _is_torchs_loader(outer) or issubclass(type(outer), dataset):
            return not _is_torchs_loader(outer)
    return False


def _refuses_other_threads(connection: Any) -> bool:
    """Making a cursor checks the thread, and touches no data."""
    errors: list[Exception | None] = []
    start_thread("probe", lambda: errors.append(attempt(connection.cursor)[1])).join()
    return errors[0] is not None and attempt(connection.cursor)[1] is None
