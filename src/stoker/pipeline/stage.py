"""What all stages share.

A `Step` is a stage as the user described it, and a `Stage` is that step running in one pass. Each item
carries a position: where a new pass must start to go on just after that item. A position is the tuple
`(the position upstream, *the stage's own fields)`; a stage with nothing to remember passes it on as it is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from stoker.call_context import Context, this_thread
from stoker.engine.background import Deadline
from stoker.observe.counters import Slow, Slowest

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage
    from stoker.pipeline.equipment import Equipment

Position = tuple[Any, ...]
Item = tuple[Any, int, Position]  # the value, the number that keys its noise, and its position


class Stopped(Exception):
    """The pass was closed. Unlike the end of the items, this flushes nothing."""


@dataclass
class StageCounters:
    """One stage's totals over all passes."""

    name: str
    items: int = 0
    busy_seconds: float = 0.0  # inside the source or the user's function, summed over workers
    put_seconds: float = 0.0  # its thread waited for room
    get_seconds: float = 0.0  # the next stage waited for its thread or workers
    workers: int = 0
    slowest: Slowest = field(default_factory=Slowest)

    def worked(self, number: int, seconds: float) -> None:
        self.busy_seconds += seconds
        if seconds > self.slowest.floor and number >= 0:
            self.slowest.add(Slow(number, seconds))


@dataclass
class Site:
    """Where a step runs in one pass."""

    key: tuple[int, int, int]  # seed, epoch, and the step's number among those that count for noise
    counters: StageCounters
    equipment: Equipment
    is_replayed: bool  # a resume may read its items a second time
    device: DeviceStage | None  # the latest device stage before it

    def call(self, number: int, function: Callable[..., Any], *args: Any) -> Any:
        started = perf_counter()
        try:
            return call_in(Context((*self.key, number), self.key[1], number), function, args)
        finally:
            self.counters.worked(number, perf_counter() - started)


def call_in(context: Context, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    outer, this_thread.context = this_thread.context, context
    try:
        return function(*args)
    except StopIteration as error:
        raise RuntimeError("A function in a pipeline raised StopIteration.") from error
    finally:
        this_thread.context = outer


class Stage:
    """`next` is called by one thread at a time, and not again once it has raised."""

    upstream: Stage | None = None

    def next(self) -> Item:
        """Raises StopIteration at the end."""
        raise NotImplementedError

    def skip(self, count: int) -> None:
        for _ in range(count):
            self.next()

    def interrupt(self) -> None:
        """From any thread: stop working and drop what is buffered, without waiting."""

    def join(self, deadline: Deadline) -> bool:
        """After `interrupt`: True once nothing of this stage runs. It may be called again."""
        return True


class Step:
    name = ""
    is_one_to_one = False
    is_keyed = True  # it has a number in the key of the noise and a place in the saved chain

    @property
    def signature(self) -> str:
        """What a saved position depends on."""
        return self.name

    @property
    def replays(self) -> bool:
        """Whether a resume may start upstream before items that this step has already read."""
        return False

    @property
    def obstacle(self) -> str | None:
        """Why this step cannot resume exactly."""
        return None

    @property
    def width(self) -> int:
        """The number of its fields in a position; with none, it adds no layer."""
        return 0

    def length(self, upstream: int) -> int:
        if not self.is_one_to_one:
            raise TypeError(f"A pipeline with {self.name} has no len(): it depends on the items.")
        return upstream

    def fresh(self, site: Site) -> tuple[Any, ...]:
        """Its fields at the start of a pass."""
        return (0,) * self.width

    def restore(self, position: Position, site: Site) -> None:
        """Put the user's objects back as they were at this position."""

    def abandon(self, site: Site) -> None:
        """After `restore`: the pass ends here, and a new one follows."""

    def prepare(self, site: Site) -> None:
        """Called before the source is opened and any thread is started, so it may fork."""

    def open(self, upstream: Stage, start: Position, site: Site) -> Stage:
        raise NotImplementedError


def checked_int(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r:.80}")
    number: int = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {value!r:.80}")
