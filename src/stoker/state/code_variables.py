"""The variables that a class or a function can reach by name: its own, its module's and its closure's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from stoker.state.bytecode import global_names, names_in, shuffled_in, shuffles_parts

# Large packages whose code draws only from the global generators, or for names rather than for data.
_NOT_READ = sys.stdlib_module_names | {
    *("PIL", "av", "cv2", "h5py", "numpy", "pandas", "pyarrow", "scipy", "skimage", "sklearn"),
    *("datasets", "huggingface_hub", "tokenizers", "transformers"),
    *("stoker", "torch", "torchaudio", "torchdata", "torchvision"),
    *("boto3", "botocore", "fsspec", "matplotlib", "pydantic", "ray", "requests", "tqdm", "urllib3", "wandb"),
}
_MADE_BY_CALL = ("abc", "types")  # the modules that a class seems to be from, if no statement made it
_WRAPPED = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}
_WRAPPED[functools.cached_property] = "func"


class Variable(NamedTuple):
    """A variable, whose value is `holder[key]`."""

    path: str
    holder: Any
    key: Any


class Attributes:
    """An object's attributes as items, for those that are not in a `__dict__`."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self._owner, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)


def attributes_of(value: Any) -> dict[str, Any]:
    """Its `__dict__`, without running any of its code."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def is_dataset(kind: type) -> bool:
    """Datasets, samplers and iterators."""
    return hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")


def package_of(kind: Any) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def is_installed(code: Any) -> bool:
    """A class or function that belongs to an installed package, and lasts as long as that."""
    if package_of(code) in _NOT_READ or "<" in getattr(code, "__qualname__", "<"):
        return False
    module = sys.modules.get(code.__module__)
    return "-packages" in str(vars(module).get("__file__") if type(module) is ModuleType else "")


def variables_of(code: Any) -> Iterator[Variable]:
    """The values may be functions and classes, which have variables in turn."""
    if isinstance(code, type):
        return _of_class(code)
    return _of_function(code) if type(code) is FunctionType else iter(())


def shuffled_by(kind: type) -> tuple[set[str], set[str]]:
    """The attributes that the class's methods shuffle in place, and those whose items they may shuffle.

    The second kind is as in `for each in self.buckets: shuffle(each)`.
    """
    whole: set[str] = set()
    in_parts: set[str] = set()
    for name, method in _members_of(kind):
        if name != "__init__" and type(method) is FunctionType:
            whole |= shuffled_in(method.__code__)
            in_parts.update(names_in(method.__code__) if shuffles_parts(method.__code__) else ())
    return whole, in_parts


def _members_of(kind: type) -> list[tuple[str, Any]]:
    return [item for base in kind.__mro__ if package_of(base) not in _NOT_READ for item in vars(base).items()]


def integers_of(kind: type) -> list[str]:
    """The class's attributes that are integers, which an instance may go on to count from."""
    return [name for name, value in _members_of(kind) if type(value) is int]


def slots_of(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ if vars(base).get("__slots__") for item in vars(base).values()]
    return [item.__name__ for item in members if type(item) is MemberDescriptorType]


def attributes_used(kind: type, method: Any) -> set[str]:
    """The names in a method, and in the other methods of its class that it names."""
    names: set[str] = set()
    waiting = [method]
    while waiting:
        if type(function := unwrapped(waiting.pop())) is FunctionType:
            new = set(names_in(function.__code__)) - names
            names |= new
            waiting += [vars(base).get(name) for name in new for base in kind.__mro__]
    return names


def methods_reached(kind: type, start: str) -> list[CodeType]:
    """The class's method of this name, and those that it names."""
    reached = {start} | attributes_used(kind, getattr(kind, start))
    members = [unwrapped(member) for name, member in _members_of(kind) if name in reached]
    return [each.__code__ for each in members if type(each) is FunctionType]


def _of_class(kind: type) -> Iterator[Variable]:
    if package_of(kind) in _NOT_READ and package_of(kind) not in _MADE_BY_CALL:
        return
    prefix, attributes = f"{module_name(kind.__module__)}.{kind.__qualname__}", vars(kind)
    for name, value in list(attributes.items()):
        if type(value) in _WRAPPED:
            yield Variable(f"{prefix}.{name}", (unwrapped(value),), 0)
        elif name != "__init__" and (type(value) is FunctionType or not name.startswith("__")):
            yield Variable(f"{prefix}.{name}", attributes, name)
    for number, base in enumerate(kind.__bases__):
        if package_of(base) not in _NOT_READ or base.__module__ in _MADE_BY_CALL:
            yield Variable(prefix, kind.__bases__, number)


def _of_function(function: FunctionType) -> Iterator[Variable]:
    scope, prefix = function.__globals__, f"{module_name(function.__module__)}.{function.__qualname__}"
    if "__wrapped__" in vars(function):
        yield Variable(prefix, vars(function), "__wrapped__")
    if str(scope.get("__name__")).partition(".")[0] in _NOT_READ:
        return
    names = names_in(function.__code__)
    own = tuple(name for name in names if _may_matter(name, scope))
    # Telling `rng` from `self.rng` is slow, and matters where the training script's variables are near.
    if own and "-packages" not in function.__code__.co_filename:
        own = tuple(filter(own.__contains__, global_names(function.__code__)))
    yield from _of_module(scope, own, names, set())
    imported = [module for name in own if (module := sys.modules.get(name)) is not None]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Variable(f"{prefix}.{name}", Attributes(cell), "cell_contents")
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield Variable(f"{prefix}.{name}", Attributes(function), name)
    for module in imported:
        yield from _of_module(getattr(module, "__dict__", {}), names, names, set())


def _may_matter(name: str, scope: dict[str, Any]) -> bool:
    """It names a variable of the module, or another module, and nothing of a package that is never read."""
    if name in sys.modules and name.partition(".")[0] not in _NOT_READ:
        return True
    if type(value := scope.get(name)) is ModuleType:
        return str(vars(value).get("__name__")).partition(".")[0] not in _NOT_READ
    if type(value) in (FunctionType, type) and package_of(value) in _NOT_READ:
        return package_of(value) in _MADE_BY_CALL or "__wrapped__" in vars(value)
    return name in scope


def _of_module(
    scope: dict[str, Any], own: tuple[str, ...], names: tuple[str, ...], done: set[int]
) -> Iterator[Variable]:
    """Those in `own`. Also `utils.rng`, where `own` has the first word and `names` the second."""
    module = module_name(scope.get("__name__"))
    if id(scope) in done or module.partition(".")[0] in _NOT_READ:
        return
    done.add(id(scope))
    for name in own:
        if name in scope and issubclass(type(value := scope[name]), ModuleType):
            yield from _of_module(object.__getattribute__(value, "__dict__"), names, names, done)
        elif name in scope and not name.startswith("__"):
            yield Variable(f"{module}.{name}", scope, name)
            if issubclass(type(value), type) and "__init__" in vars(value):  # it may be called
                yield Variable(f"{module}.{name}", vars(value), "__init__")


def unwrapped(method: Any) -> Any:
    """The function inside a static method, a class method or a property. Anything else as it is."""
    return getattr(method, _WRAPPED[type(method)]) if type(method) in _WRAPPED else method


def module_name(name: object) -> str:
    """A spawned process has the main script under another name."""
    return "__main__" if name == "__mp_main__" else str(name)
