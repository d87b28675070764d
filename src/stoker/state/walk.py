"""A bounded look at what a user's objects hold, and at the variables that their code uses.

It runs none of their code. Each value gets a path that is the same in every process, such as
"dataset.transform.rng" or, for a variable of a class or a module, "monai.transforms.Randomizable.R". Paths
are part of the stored format.

Records are not walked through: the items of a container are given up once several of their type have held
nothing of interest.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from stoker.interrupts import is_interrupt
from stoker.state import code_variables as code
from stoker.state import private_rng
from stoker.state.bytecode import names_in
from stoker.state.code_variables import Attributes, Variable, attributes_of, is_dataset, package_of
from stoker.state.links import Links
from stoker.state.training_loop import TrainingLoop

_SCALARS = frozenset({str, bytes, int, float, bool, complex, type(None), range})
_SEQUENCES = (list, tuple, deque)
_CACHED_FUNCTION = type(functools.cache(id))
_CHUNK = 256  # items of a container
_DEEPEST, _MOST_VISITS = 40, 50_000
# Pairs of items and visits. Once the barren items of one type have reached either, the rest are skipped.
_RECORDS = ((8, 48), (2, 1000))
_DATASETS = ((8, 5000), (2, 20_000))
_OPEN_STANDARD = {"abc", "argparse", "collections", "functools", "types"}
_CLOSED = (sys.stdlib_module_names - _OPEN_STANDARD) | {"h5py", "numpy", "pandas", "PIL", "pyarrow", "ray"}


class Place(NamedTuple):
    """Where the walk met a value: `holder[key]`."""

    path: str
    holder: Any
    key: Any
    outer: tuple[Any, ...]  # the objects through which it was reached, outermost first
    is_variable: bool  # it is, or is inside, a variable that code names


Notice = Callable[[Any, Place], bool]  # True if the value is of interest


class Walk:
    """One walk from some named objects. `notice` sees each object once, and each integer attribute.

    It remembers the way to what was of interest, so that its `links` can tell when to walk again.
    """

    def __init__(
        self, roots: Mapping[str, Any], notice: Notice, skip: Iterable[Any] = (), is_read_here: bool = True
    ) -> None:
        self._notice, self._is_read_here = notice, is_read_here
        self._seen: dict[int, tuple[Any, bool]] = {id(value): (value, False) for value in skip}
        self._visits = self._found = 0
        self._links: list[tuple[Any, Any, Any]] = []  # holder, key and value
        self._sized: list[Any] = [sys.modules]  # a function may import what it needs
        self._owners: dict[int, Any] = {}  # see `Links`
        self.names: set[str] = set()  # all that the user's own code mentions
        self.differs_by_process = False  # the same walk in a forked child would find something else
        self._loop = TrainingLoop()
        self._code: dict[Any, None] = {}  # the classes and functions met, in order
        for name, root in roots.items():
            try:
                self._visit(root, Place(name, None, None, (), False))
            except Exception as error:
                _pass_over(error)
        self._visit_code()
        self.links = Links(self._sized, self._links, self._owners)

    @property
    def code(self) -> list[Any]:
        """The classes and functions that it met."""
        return list(self._code)

    def _visit(self, value: Any, place: Place) -> bool:
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if len(place.outer) > _DEEPEST or self._visits > _MOST_VISITS:
            return False
        self._seen[id(value)], self._visits = (value, False), self._visits + 1
        kind = type(value)
        if kind is FunctionType or issubclass(kind, type):
            self._code[value] = None
            return False
        is_of_interest = False
        if not self._is_left_out(value, place):
            is_of_interest = self._notice(value, place)
            self._found += is_of_interest
            if issubclass(kind, (dict, *_SEQUENCES)):
                is_of_interest |= self._visit_items(value, place)
            if kind not in (dict, *_SEQUENCES):
                is_of_interest |= self._visit_parts(value, place)
        self._seen[id(value)] = (value, is_of_interest)
        return is_of_interest

    def _is_left_out(self, value: Any, place: Place) -> bool:
        return bool(place.outer or place.is_variable) and self._loop.includes(value)

    def _visit_parts(self, value: Any, place: Place) -> bool:
        kind = type(value)
        if kind in (MethodType, BuiltinMethodType):
            return self._visit_method(value, place)
        if kind is _CACHED_FUNCTION:
            return self._visit_cache(value, place)
        if package_of(kind) == "stoker" and "__wrapped__" in attributes_of(value):
            return self._visit_cached(value, place)
        if issubclass(kind, functools.partial):
            return self._visit_attributes(value, place, Attributes(value), ("func", "args", "keywords"))
        if issubclass(kind, ModuleType) or package_of(kind) in _CLOSED or private_rng.is_generator(value):
            return False
        if package_of(kind) == "stoker" and not is_dataset(kind):
            return False
        self._code[kind] = None
        attributes = attributes_of(value)
        self._sized.append(attributes)
        if place.outer or place.is_variable:
            self._owners[id(attributes)] = value
        names, is_of_interest = list(attributes), False
        if hasattr(kind, "_built_here"):  # a LazyDataset: its copy has the same paths as in a worker
            names, self.differs_by_process = ["factory", "args", "kwargs"], True
            if self._is_read_here:
                self._links.append(
                    (Attributes(value), "_built_here", built := Attributes(value)["_built_here"])
                )
                is_of_interest = built is not None and self._visit(built, place)
        is_of_interest |= self._visit_attributes(value, place, attributes, names)
        if numbers := [name for name in code.integers_of(kind) if name not in attributes]:
            self._visit_attributes(value, place, Attributes(value), numbers)
        if slots := code.slots_of(kind):
            is_of_interest |= self._visit_attributes(value, place, Attributes(value), slots)
        return is_of_interest

    def _visit_cache(self, function: Any, place: Place) -> bool:
        """A function may make a generator once, and return it from then on."""
        self._code[function.__wrapped__] = None
        self._sized.append(_CacheSize(function))
        if not 0 < function.cache_info().currsize <= _RECORDS[0][0]:
            return False
        held = [
            item
            for part in gc.get_referents(function)
            for item in (part.values() if type(part) is dict else [part])
        ]
        return self._visit_items(list(filter(private_rng.is_generator, held)), place)

    def _visit_cached(self, wrapper: Any, place: Place) -> bool:
        """What a `Cache` wraps keeps its path, so that adding the cache changes no seed and no state."""
        attributes = attributes_of(wrapper)
        is_of_interest = self._visit(attributes["__wrapped__"], place)
        return self._visit_attributes(wrapper, place, attributes, attributes.keys() & {"transform"}) or (
            is_of_interest
        )

    def _visit_method(self, method: Any, place: Place) -> bool:
        owner, function = method.__self__, getattr(method, "__func__", None)
        if not self._loop.includes(owner):
            return self._visit(owner, place)
        self._code[function] = None
        attributes, used = attributes_of(owner), code.attributes_used(type(owner), function)
        return self._visit_attributes(owner, place, attributes, [name for name in attributes if name in used])

    def _visit_attributes(self, owner: Any, place: Place, holder: Any, names: Iterable[str]) -> bool:
        outer, is_of_interest = (*place.outer, owner), False
        for name in names:
            try:
                if (value := holder[name]) is None:
                    self._links.append((holder, name, None))
                elif type(value) is int or type(value) not in _SCALARS:
                    inner = Place(f"{place.path}.{name}", holder, name, outer, place.is_variable)
                    is_of_interest |= self._visit_held(value, inner)
            except Exception as error:
                _pass_over(error)
        return is_of_interest

    def _visit_held(self, value: Any, place: Place) -> bool:
        if type(value) is int:
            return self._notice(value, place)
        is_of_interest = self._visit(value, place)
        if place.holder is not None and (is_of_interest or callable(value)):
            self._links.append((place.holder, place.key, value))
        return is_of_interest

    def _visit_items(self, container: Any, place: Place) -> bool:
        is_plain, outer = type(container) in (list, dict, OrderedDict), (*place.outer, container)
        holder = container if is_plain else None
        barren: dict[type, tuple[int, int]] = {}
        is_of_interest, is_empty = False, True
        for chunk in _chunks(container):
            open_kinds, goes_on, is_empty = {type(item) for _, item in chunk} - _SCALARS, False, False
            for position, (key, item) in enumerate(chunk):
                if not open_kinds:
                    break
                if (kind := type(item)) not in open_kinds:
                    continue
                name = self._name_of_key(key, position) if issubclass(type(container), dict) else key
                before = self._found, self._visits, len(self._links), len(self._sized)
                holds = self._visit_held(item, Place(f"{place.path}[{name}]", holder, key, outer, place[4]))
                is_of_interest |= holds
                is_record = not (callable(item) or _is_torch_dataset(kind))
                if is_record and not holds:
                    del self._links[before[2] :], self._sized[before[3] :]
                if self._found == before[0]:
                    items, visits = barren.get(kind, (0, 0))
                    items, visits = barren[kind] = items + 1, visits + max(1, self._visits - before[1])
                    if any(items >= a and visits >= b for a, b in (_RECORDS if is_record else _DATASETS)):
                        open_kinds.remove(kind)
                        continue
                goes_on |= self._found > before[0] or not is_record
            if not (goes_on and open_kinds):
                break
        if is_plain and (is_of_interest or is_empty):
            self._sized.append(container)
        return is_of_interest

    def _name_of_key(self, key: Any, position: int) -> str:
        if type(key) is int and key > _CHUNK and key in (os.getpid(), threading.get_ident()):
            self.differs_by_process = True
            return "own"  # as in `self.generators[os.getpid()]`
        return repr(key) if type(key) in (str, int) else f"#{position}"

    def _visit_code(self) -> None:
        """The variables of the user's own code are followed each time, and a library's once in a process."""
        done, paths = 0, set[str]()
        while waiting := list(self._code)[done:]:
            done += len(waiting)
            installed = tuple(filter(self._is_remembered, waiting))
            variables = [*_library_variables(installed)] if installed else []
            for each in waiting:
                variables += () if each in installed else code.variables_of(each)
                self.names.update(names_in(each.__code__) if type(each) is FunctionType else ())
            for variable in variables:
                try:
                    self._visit_variable(variable, paths)
                except Exception as error:
                    _pass_over(error)

    def _is_remembered(self, each: Any) -> bool:
        return code.is_installed(each)

    def _visit_variable(self, variable: Variable, paths: set[str]) -> bool:
        path, holder, key = variable
        if (value := holder[key]) is None:
            self._links.append((holder, key, None))
        if type(value) in _SCALARS:
            return False
        if type(value) is FunctionType:  # most are, and they need no path
            self._code[value] = None
            return False
        if id(value) not in self._seen:
            while path in paths:  # two functions from one factory
                path += "'"
            paths.add(path)
        place = Place(path, holder, key, (), True)
        if key == "cell_contents" and not is_dataset(type(value)) and self._loop.includes(value):
            attributes = attributes_of(value)  # as in `lambda: self.rng.random()`, in a trainer's method
            return self._visit_attributes(
                value, place, attributes, [*filter(self.names.__contains__, attributes)]
            )
        is_of_interest = self._visit(value, place)
        if is_of_interest:
            self._links.append((holder, key, value))
        return is_of_interest


class _LibraryWalk(Walk):
    """A walk from installed classes and functions, which lists their variables that hold a generator."""

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.variables: list[Variable] = []
        super().__init__(
            {str(number): root for number, root in enumerate(roots)},
            lambda value, _: private_rng.is_generator(value),
        )

    def _is_remembered(self, each: Any) -> bool:
        return False

    def _visit_variable(self, variable: Variable, paths: set[str]) -> bool:
        found = self._found
        super()._visit_variable(variable, paths)
        if self._found > found:
            self.variables.append(variable)
        return self._found > found


@functools.lru_cache(maxsize=64)
def _library_variables(roots: tuple[Any, ...]) -> list[Variable]:
    return _LibraryWalk(roots).variables


def _pass_over(error: Exception) -> None:
    """An empty slot, or an object too odd to look into, such as one whose class has no hash."""
    if is_interrupt(error):
        raise error


class _CacheSize:
    """The size of a `functools.cache`, for as long as it is empty."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __len__(self) -> int:
        return int(self._function.cache_info().currsize > 0)


def _chunks(container: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Keys and items, read past any methods that a subclass overrides."""
    base: Any = next(base for base in (dict, *_SEQUENCES) if issubclass(type(container), base))
    pairs = iter(dict.items(container)) if base is dict else enumerate(base.__iter__(container))
    try:
        while chunk := list(islice(pairs, _CHUNK)):
            yield chunk
    except RuntimeError:  # another thread is changing it
        return


def _is_torch_dataset(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.utils.data"), "Dataset", ()))
