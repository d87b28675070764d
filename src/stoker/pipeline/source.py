"""A pipeline's source: what kind it is, and its state from one pass to the next."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stoker.engine.background import Deadline
from stoker.errors import StokerError
from stoker.fetch import hugging_face
from stoker.order.stored import Frozen, freeze, is_stateful, thaw

_FRONT_DOORS = ("stoker.loader.data_loader", "stoker.pipeline.api")


class Unsaved(NamedTuple):
    """Stands where a state would, had saving it not raised. Only `state_dict()` has to fail for that."""

    reason: str


def snapshot(owner: Any) -> Frozen | Unsaved:
    try:
        return freeze(owner.state_dict())
    except Exception as error:
        return Unsaved(f"saving the state of {type(owner).__name__} raised {type(error).__name__}: {error}")


def is_front_door(value: object) -> bool:
    """A Stoker loader or pipeline, which take `strict` and `timeout` and may be closed from any thread."""
    return any(kind.__module__.startswith(_FRONT_DOORS) for kind in type(value).__mro__)


class Source:
    """Shared by all pipelines that are built on one `Pipeline(source)`."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
            advice = " Call it to get its items." if callable(value) else ""
            raise TypeError(f"A pipeline's source must be iterable, got {value!r:.80}.{advice}")
        self.value = value
        self.is_sequence = _is_sequence(value)
        # A shuffle buffer is missing from such a dataset's state, so only a replay is exact.
        self.is_stateful = is_stateful(value) and not hugging_face.has_shuffle_buffer(value)
        self.may_be_own_iterator = isinstance(value, Iterator) and not is_front_door(value)
        self.is_touched = False  # read or closed since it was new, or since a state was loaded
        self.has_ended = False  # the latest pass read it to its end
        self.needs_closing = False  # when the last pipeline on it is dropped
        self.close_when_idle: Callable[[], bool] = bool  # True if a reader has taken that on
        self.epoch: int | None = None  # what it was last told through a pipeline

    @property
    def kind(self) -> str:
        return "stateful" if self.is_stateful else "sequence" if self.is_sequence else "stream"

    @property
    def is_unordered(self) -> bool:
        value = self.value
        return getattr(value, "in_order", True) is False and getattr(value, "num_workers", 1) > 0

    @property
    def is_one_shot(self) -> bool:
        return self.may_be_own_iterator and not self.is_stateful

    def present_epoch(self) -> int | None:
        return int(self.value.epoch) if hugging_face.is_stream(self.value) else self.epoch

    def set_epoch(self, epoch: int) -> None:
        if callable(getattr(self.value, "set_epoch", None)):
            self.value.set_epoch(epoch)
            self.epoch = epoch

    def snapshot_at_start(self) -> Frozen | Unsaved | None:
        # Until its first item, a Hugging Face stream reports the state of the pass before.
        return snapshot(self.value) if self.is_stateful and not hugging_face.is_stream(self.value) else None

    def load(self, state: Frozen | Unsaved | None, strict: bool) -> None:
        if isinstance(state, Unsaved):
            raise StokerError(f"The source cannot be restarted: {state.reason}")
        if state is not None and self.is_stateful:
            options = {} if strict or not is_front_door(self.value) else {"strict": False}
            self.value.load_state_dict(thaw(state), **options)
            self.is_touched = False

    def may_rewind(self) -> bool:
        """Whether an iterator has an `__iter__` of its own, which could start it again."""
        method = type(self.value).__iter__
        return inspect.isfunction(method) and method is not Iterator.__iter__

    def close(self, deadline: Deadline) -> bool:
        self.needs_closing, self.is_touched = False, True
        if is_front_door(self.value):
            return bool(self.value.close(deadline.left()))
        if callable(getattr(self.value, "close", None)):
            self.value.close()
        return True

    def dropped(self, timeout: float) -> None:
        if self.needs_closing and (is_front_door(self.value) or not self.close_when_idle()):
            self.close(Deadline(timeout))


def second_pass_error(source: object) -> StokerError:
    return StokerError(
        f"The source ({type(source).__name__}) is a one-shot iterator that has already been read, so there "
        "can be no second pass over it. Build a new pipeline, or use a source whose __iter__ starts afresh."
    )


def _is_sequence(value: Any) -> bool:
    """Whether indexing gives what iterating would. An unknown `__iter__` may do anything, such as shuffle."""
    kind = type(value)
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")) or isinstance(value, Mapping):
        return False
    if not hasattr(kind, "__iter__"):
        return True
    if is_stateful(value):
        return False
    is_array = hasattr(kind, "__array__") and not hasattr(kind, "keys")
    is_table = isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))
    return isinstance(value, Sequence) or is_array or is_table
