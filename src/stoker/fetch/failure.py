"""Carrying an exception from a worker to the trainer, as the same type."""

from __future__ import annotations

import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from stoker.transport.codec import Packed, decode, encode

_MOST_ATTRIBUTE_BYTES = 16 << 10
_FORK_ADVICE = (
    "\nThe trainer used the accelerator before this worker was forked. Pass "
    'multiprocessing_context="spawn", or move that work to device_transform.'
)


class _Text(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """An exception in a form that can always be pickled."""

    kinds: list[Packed]  # its class and then the bases, since the trainer may not have the first
    message: str
    attributes: Packed | None

    @classmethod
    def of(cls, error: BaseException, worker: str, where: str = "") -> Failure:
        trace = "".join(traceback.format_exception(error))
        place = f"{worker}, at {where}" if where else worker
        message = f"Caught {type(error).__name__} in {place}.\nOriginal {trace}"
        if "in forked subprocess" in trace:
            message += _FORK_ADVICE
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        packed_kinds = [packed for kind in kinds if (packed := _try_encode(kind))]
        attributes = {name: value for name, value in vars(error).items() if not name.startswith("__")}
        if isinstance(error, OSError):
            attributes["errno"] = error.errno
        return cls(packed_kinds, message, _try_encode(attributes))

    def rebuild(self) -> BaseException:
        attributes = _try_decode(self.attributes) or {}
        for packed in self.kinds:
            with suppress(Exception):
                return with_message(decode(packed), self.message, attributes)
        return RuntimeError(self.message)


def with_message(kind: type[BaseException], message: str, attributes: dict[str, Any]) -> BaseException:
    """An exception of this class that shows `message`, whatever its constructor takes."""

    def build(kind: type[BaseException]) -> BaseException:
        error = kind.__new__(kind)
        error.args = (_Text(message) if issubclass(kind, KeyError) else message,)
        if isinstance(error, (SyntaxError, ImportError)):
            error.msg = message
        for name, value in attributes.items():
            with suppress(AttributeError):
                setattr(error, name, value)
        return error

    with suppress(Exception):
        if message in str(error := build(kind)):
            return error
    # The class builds its text from attributes, so a subclass of the same name shows ours.
    namespace = {"__str__": lambda _: message, "__module__": kind.__module__}
    return build(type(kind.__name__, (kind,), namespace))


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
    error.__notes__ = [*getattr(error, "__notes__", ()), remark]  # type: ignore[attr-defined,unused-ignore]
    return error


def _try_encode(value: object) -> Packed | None:
    try:
        packed = encode(value)
    except Exception:
        return None
    return packed if packed.nbytes <= _MOST_ATTRIBUTE_BYTES else None


def _try_decode(packed: Packed | None) -> Any:
    with suppress(Exception):
        return packed and decode(packed)
    return None
