"""What a dataset, a sampler or a function holds that decides its batches, besides its data."""

from __future__ import annotations

import functools
import mmap
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stoker._compat import datasets as hugging_face
from stoker._compat import webdataset
from stoker.state import private_rng
from stoker.state.code_variables import attributes_used, is_dataset, shuffled_by
from stoker.state.serialize import is_stateful
from stoker.state.shuffled import ShuffledInPlace, ShuffledParts, has_parts
from stoker.state.walk import Place, Walk

_COUNTS_PASSES = re.compile(r"epoch|iter|seed|(?<![a-z])(pass|round|cycle)", re.IGNORECASE)
_SEEDING = {"seed", "manual_seed", "setstate", "set_state", "state", "set_random_seed", "set_random_state"}
_ARRAYS = (np.ndarray, np.memmap)
_SHARED = {
    "multiprocessing.sharedctypes": ("SynchronizedBase",),
    "multiprocessing.managers": ("BaseProxy",),
    "multiprocessing.shared_memory": ("SharedMemory", "ShareableList"),
    "ctypes": ("_SimpleCData", "Array", "Structure"),  # as RawValue and RawArray make them
}
_EVENTS = {"multiprocessing.synchronize": ("Event",)}
_QUEUES = {
    "queue": ("Queue", "SimpleQueue"),
    "multiprocessing.queues": ("Queue", "SimpleQueue"),
    "multiprocessing.connection": ("Connection",),
    "socket": ("socket",),
}


class Contents:
    """All that one walk found, by path.

    Args:
        roots: The user's objects by name.
        stream: The name of the one that is iterated, if any.
        apart: The name of one whose own `state_dict` the caller looks after.
        skip: Objects not to look into.
        is_read_here: False if only worker processes read them. They build a `LazyDataset` for themselves.
    """

    _walk = Walk

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        stream: str | None = None,
        apart: str | None = None,
        skip: Sequence[Any] = (),
        is_read_here: bool = True,
    ) -> None:
        self.generators: dict[str, Any] = {}
        self.stateful: dict[str, Any] = {}  # objects with a state_dict, modules apart
        self.modules: dict[str, Any] = {}  # torch modules that have more than parameters
        self.counters: dict[str, Place] = {}  # integers by which a stream may count its passes
        self.orders: dict[str, tuple[Any, Any]] = {}  # what a stream shuffles in place, with what saves it
        self.hugging_face: dict[str, Any] = {}  # its streams
        self.has_lazy_state = False  # a `LazyDataset` inside will have one, once it is built
        self.shared: list[str] = []  # values that the trainer can change under a worker
        self.takes_epoch = False  # something has a `set_epoch`
        self.has_queue = False  # or a pipe or a socket
        self.unrepeatable: list[str] = []  # why a stream will not give the same samples again
        self._roots, self._skip, self._is_read_here = roots, skip, is_read_here
        self._stream_name = stream
        self.stream, self._apart = stream and roots[stream], apart
        self._types = _classes(len(sys.modules))
        self._events: list[str] = []
        walk = self._walk(roots, self._notice, skip, is_read_here)
        self.is_outdated = walk.links.have_changed  # something of interest may have been added or replaced
        self.differs_by_process = walk.differs_by_process
        self.may_seed = not _SEEDING.isdisjoint(walk.names)  # its code may seed a generator in place
        if self._events and "is_set" in walk.names:  # one that is only waited for changes no batch
            self.shared += self._events

    def again(self) -> Contents:
        """A new look at the same objects."""
        options: dict[str, Any] = {"skip": self._skip, "is_read_here": self._is_read_here}
        return Contents(self._roots, stream=self._stream_name, apart=self._apart, **options)

    @property
    def hides_shuffle_buffer(self) -> bool:
        """The stream's own state would lose and repeat samples."""
        return any(map(hugging_face.has_shuffle_buffer, (self.stream, *self.hugging_face.values())))

    def _notice(self, value: Any, place: Place) -> bool:
        kind, path, torch = type(value), place.path, sys.modules.get("torch")
        is_in_stream = self.stream is not None and (*place.outer, value)[0] is self.stream
        if kind is int:
            is_counter = is_in_stream and _COUNTS_PASSES.search(place.key)
            if is_counter and not hasattr(type(place.outer[-1]), "load_state_dict"):
                self.counters[path] = place
            return False
        if is_in_stream and place.outer and type(place.key) is str and self._is_order(value, place):
            return True
        if kind in (list, dict, tuple) or (kind is np.ndarray and value.base is None):
            return False
        self.takes_epoch |= hasattr(kind, "set_epoch") and not hasattr(kind, "_built_here")
        self.has_queue |= issubclass(kind, self._types[1])
        if private_rng.is_generator(value):
            self.generators[path] = value
        elif torch and issubclass(kind, torch.Tensor):
            is_shared = _is_shared(value, torch) and not hugging_face.is_stream((None, *place.outer)[-1])
            self.shared += [path] * is_shared
            return is_shared
        elif issubclass(kind, self._types[0]) or (kind in _ARRAYS and self._views_shared_memory(value)):
            self.shared.append(path)
        elif issubclass(kind, self._types[2]):
            self._events.append(path)
        elif is_in_stream and place.outer and issubclass(kind, self._types[1]):
            owner = type(place.outer[-1])
            used = attributes_used(owner, getattr(owner, "__iter__", None))
            used |= attributes_used(owner, getattr(owner, "__next__", None))
            if place.key in used and used & {"get", "get_nowait"} and not used & {"put", "put_nowait"}:
                self.unrepeatable.append(f"it takes its samples from the queue {path}")
        elif is_in_stream and (reason := webdataset.unseeded_step(value)):
            self.unrepeatable.append(reason)
        elif hasattr(kind, "_built_here"):
            self.has_lazy_state |= value.keeps_state and path != self._apart
            return False
        elif hugging_face.is_stream(value):
            self.hugging_face[path] = value
        elif path == self._apart or not (hasattr(kind, "state_dict") and is_stateful(value)):
            return False
        elif torch and issubclass(kind, torch.nn.Module):
            is_inner = any(isinstance(outer, torch.nn.Module) for outer in place.outer)
            if is_inner or not _has_more_than_parameters(value, torch):
                return False
            self.modules[path] = value
        elif not (is_dataset(kind) and self._is_covered(place)):
            self.stateful[path] = value
        else:
            return False
        return True

    def _is_order(self, value: Any, place: Place) -> bool:
        if not issubclass(type(value), (list, tuple, dict, np.ndarray)):
            return False
        (whole, in_parts), known = shuffled_by(type(place.outer[-1])), len(self.orders)
        if place.key in whole and type(value) in (list, np.ndarray):
            self.orders[place.path] = ShuffledInPlace, value
        if place.key in in_parts and has_parts(value):
            self.orders[f"{place.path}[:]"] = ShuffledParts, value
        return len(self.orders) > known

    def _views_shared_memory(self, array: Any) -> bool:
        base, torch = array, sys.modules.get("torch")
        while isinstance(base, (np.ndarray, memoryview)):
            base = base.obj if isinstance(base, memoryview) else base.base
        if torch and isinstance(base, torch.Tensor):
            return _is_shared(base, torch)
        is_written_through = array.flags.writeable and getattr(array, "mode", None) != "c"
        return is_written_through and isinstance(base, (mmap.mmap, *self._types[0]))

    def _is_covered(self, place: Place) -> bool:
        """It is inside a stream with a state of its own, which decides how its sources are resumed."""
        if not place.outer or place.outer[0] is not self.stream:
            return False
        kinds = map(type, place.outer)
        return any(hasattr(kind, "load_state_dict") and is_dataset(kind) for kind in kinds)


@functools.lru_cache(maxsize=1)
def _classes(modules_loaded: int) -> list[tuple[type, ...]]:
    """The shared values, the queues and the events, as far as their modules have been imported."""
    return [
        tuple(
            getattr(sys.modules[module], name)
            for module, names in table.items()
            for name in names
            if hasattr(sys.modules.get(module), name)
        )
        for table in (_SHARED, _QUEUES, _EVENTS)
    ]


def _is_shared(tensor: Any, torch: Any) -> bool:
    with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 (documented)
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        return bool(is_plain and not torch.nn.parameter.is_lazy(tensor) and tensor.is_shared())


def _has_more_than_parameters(module: Any, torch: Any) -> bool:
    """A module on a GPU does not count, since a forked worker cannot read it."""
    buffers = list(module.buffers())
    if not all(tensor.is_cpu for tensor in (*buffers, *module.parameters())):
        return False
    return bool(buffers) or any(_overridden_state(module.modules(), torch.nn.Module))


def _overridden_state(layers: Iterable[Any], base: Any) -> Iterator[bool]:
    kinds: set[Any] = set(map(type, layers))
    for kind in kinds:
        yield kind.get_extra_state is not base.get_extra_state or kind.state_dict is not base.state_dict
