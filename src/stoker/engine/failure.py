"""Carrying an exception from a worker to the trainer, as the same type."""

from __future__ import annotations

import builtins
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from stoker.transport.codec import Packed, decode, encode

_MOST_ATTRIBUTE_BYTES = 16 << 10
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # new in Python 3.11
_BUILT_IN_ATTRIBUTES = {
    OSError: ("errno",),  # the others would take the place of our message
    ImportError: ("name", "path"),
    UnicodeError: ("encoding", "start", "end", "reason"),
}
_FORK_ADVICE = (
    "\nThe trainer used the accelerator before this worker was forked. Pass "
    'multiprocessing_context="spawn", or move that work to device_transform.'
)


class _Text(str):
    """A string that is its own repr. KeyError shows a repr, which would put a traceback on one line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """An exception in a form that can always be pickled."""

    kinds: list[Packed]  # its class and then the bases, since the trainer may not have the first
    message: str
    attributes: dict[str, Packed]  # those that can be pickled
    members: tuple[Failure, ...] = ()  # of an exception group

    @classmethod
    def of(cls, error: BaseException, worker: str, where: str = "") -> Failure:
        trace = "".join(traceback.format_exception(error))
        place = f"{worker}, at {where}" if where else worker
        message = f"Caught {type(error).__name__} in {place}.\nOriginal {trace}"
        if "in forked subprocess" in trace:
            message += _FORK_ADVICE
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        packed_kinds = [packed for kind in kinds if (packed := _try_encode(kind))]
        attributes = attributes_of(error)
        members = attributes.pop("exceptions") if isinstance(error, _GROUP) else ()
        packed_attributes = {
            name: packed for name, value in attributes.items() if (packed := _try_encode(value))
        }
        failures = tuple(cls.of(member, "")._replace(message=text_of(member)) for member in members)
        return cls(packed_kinds, message, packed_attributes, failures)

    def rebuild(self) -> BaseException:
        attributes: dict[str, Any] = {}
        for name, packed in self.attributes.items():
            with suppress(Exception):
                attributes[name] = decode(packed)
        if self.members:
            attributes["exceptions"] = [member.rebuild() for member in self.members]
        for packed in self.kinds:
            with suppress(Exception):
                return with_message(decode(packed), self.message, attributes)
        return RuntimeError(self.message)


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<{type(error).__name__} that cannot be printed>"


def attributes_of(error: BaseException) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(error).items() if not name.startswith("__")}
    for kind, names in [*_BUILT_IN_ATTRIBUTES.items(), (_GROUP, ("exceptions",))]:
        if isinstance(error, kind):
            attributes.update({name: getattr(error, name) for name in names if hasattr(error, name)})
    return attributes


def with_message(kind: type[BaseException], message: str, attributes: dict[str, Any]) -> BaseException:
    """An exception that shows `message`: of this class whatever its constructor takes, else of a base."""
    for base in kind.__mro__:
        if not issubclass(base, BaseException):
            continue
        with suppress(Exception):
            if message in str(error := _build(base, message, attributes)):
                return error
        with suppress(Exception):
            # The class builds its text from attributes, so a subclass of the same name shows ours.
            namespace = {"__str__": lambda _: message, "__module__": base.__module__}
            return _build(type(base.__name__, (base,), namespace), message, attributes)
    return RuntimeError(message)


def _build(kind: type[BaseException], message: str, attributes: dict[str, Any]) -> BaseException:
    """Runs none of the class's own code, which may want other arguments or forbid assignment."""
    built_in: Any = kind
    while built_in.__module__ != "builtins":
        built_in = built_in.__base__
    members = attributes.get("exceptions") or [Exception(message)]
    error: BaseException = built_in.__new__(kind, *((message, members) if issubclass(kind, _GROUP) else ()))
    fields = {**attributes, "args": (_Text(message) if issubclass(kind, KeyError) else message,)}
    if isinstance(error, (SyntaxError, ImportError)):
        fields["msg"] = message
    for name, value in fields.items():
        with suppress(AttributeError):
            BaseException.__setattr__(error, name, value)
    return error


def annotate(error: BaseException, where: str) -> BaseException:
    """Say where an exception from this very process came from, keeping the object."""
    remark = f"(while loading {where})"
    if not where or remark in getattr(error, "__notes__", ()):
        return error
    with suppress(Exception):
        if error.args == (str(error),):
            error.args = (f"{str(error).split(' (while loading ')[0]} {remark}",)
            if remark in str(error):
                return error
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), remark]  # the class may be frozen
    return error


def _try_encode(value: object) -> Packed | None:
    try:
        packed = encode(value)
    except Exception:
        return None
    return packed if packed.nbytes <= _MOST_ATTRIBUTE_BYTES else None
