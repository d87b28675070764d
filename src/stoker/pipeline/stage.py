"""What all stages share.

A `StageSpec` is a stage as the user described it. For each pass, its `run` turns the iterator of the items
upstream into the iterator of its own. Each item carries its position: see `state/pipeline_format.py`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, cast

from stoker import global_rng
from stoker.call_context import Context, derive, this_thread
from stoker.checks import raise_or_warn
from stoker.diagnostics.counters import Slow, Slowest, WorkerCounters
from stoker.errors import mismatch
from stoker.interrupts import is_interrupt
from stoker.pipeline.function_state import FunctionState, RngPolicy
from stoker.pipeline.torch_modes import TorchModes
from stoker.resources import Closable
from stoker.state import digest as digests
from stoker.state.inner import RNG, InnerState, only
from stoker.state.pipeline_format import FunctionPosition, Position
from stoker.state.progress import InnerStates
from stoker.state.serialize import Serialized, deserialize, serialize

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage

Item = tuple[Any, int, Position]  # the value, its number in the key of `context().rng`, and its position
Items = Iterator[Item]  # read by one thread at a time, and not again once it has raised
add_to_digest = cast(Callable[[int, Any], int], digests.extend)


class Stopped(Exception):
    """What a stage raises once its pass is closed. Unlike the end of the items, it flushes nothing."""


class RunningPart(Closable, Protocol):
    """A stage's thread or workers, in one pass."""

    def start(self) -> None:
        """Start its threads. Whatever has to fork has done so by now."""

    def interrupt(self) -> None:
        """From any thread: stop working and drop what is buffered, without waiting."""


@dataclass
class StageCounters:
    """One stage's totals over all passes."""

    name: str
    items: int = 0
    busy_seconds: float = 0.0  # inside the source or the user's function, summed over workers
    put_seconds: float = 0.0  # its thread waited for room
    get_seconds: float = 0.0  # the next stage waited for its thread or workers
    num_workers: int = 0
    workers: WorkerCounters = field(default_factory=WorkerCounters)
    slowest: Slowest = field(default_factory=Slowest)

    def worked(self, number: int, seconds: float) -> None:
        self.busy_seconds += seconds
        if seconds > self.slowest.floor and number >= 0:
            self.slowest.add(Slow(number, seconds))


@dataclass
class PassContext:
    """What the stages of one pass have in common."""

    base_seed: int  # the user's seed, or the random number that stands in for one
    epoch: int
    strict: bool
    rng_seeds: tuple[int, ...]  # without a seed, what stands in for it in `random`, numpy and torch
    first_draws: dict[str, Serialized]  # by stage: that item's number, and the RNG states that it began with
    limits_read_ahead: bool  # to torch's: see `Chain.limits_read_ahead`
    modes: TorchModes = field(default_factory=TorchModes.current)  # of the thread that starts the pass
    parts: list[RunningPart] = field(default_factory=list)


class StageContext:
    """One stage's place in one pipeline: it calls the user's functions, and keeps what outlasts a pass.

    A resume may run a stage again on a few items, which must give the same values even if it draws from the
    global generators. So on the consumer's thread such a stage gets them seeded for each item, and the
    consumer gets its own back. That is slow, so after one trial call it starts only at the first draw.
    """

    current: PassContext

    def __init__(self, name: str, number: int, is_replayed: bool, items_per_output: int = 1) -> None:
        self.counters = StageCounters(name)
        self.number = number  # among the stages that are `is_keyed`
        self.is_replayed = is_replayed
        self.items_per_output = items_per_output  # how many of its items make one of the last stage's
        self.device: DeviceStage | None = None  # its own
        self.upstream_device: DeviceStage | None = None
        self.kept: Any = None  # a `Closable` that lasts from pass to pass, and can start again once closed
        self.function: FunctionState | None = None  # where this process calls a user's function
        self.inner: InnerState | None = None  # of an `apply` stage
        self.feeds_threads = False  # it runs ahead, on the consumer's thread: see `relay`
        self._has_run_ahead = False

    @property
    def busy_seconds(self) -> float:
        """On the host or on its device, whichever worked longer."""
        return max(self.counters.busy_seconds, self.device.counters.seconds if self.device else 0.0)

    def noted(self, position: Position, inner: InnerStates | None = None) -> Position:
        """The position, with what the function holds now, or held when it had `inner`."""
        if inner is None:
            inner = self.function.capture() if self.function and self.function.is_needed else None
        if not inner:
            return position
        self._has_run_ahead |= this_thread.background or self.feeds_threads or self.counters.num_workers > 0
        return FunctionPosition(position, self.number, inner)

    def restore(self, inner: InnerStates | None, *, is_left: bool) -> None:
        """After a pass that was left, only the draws for items that were read ahead are taken back."""
        if self.function and inner and (self._has_run_ahead or not is_left):
            self.function.restore(self.function.capture() | only(inner, RNG) if is_left else inner)
        self._has_run_ahead = False

    def begin(self, current: PassContext) -> None:
        saved = current.first_draws.get(str(self.number))
        self.current, self._first_draw = current, deserialize(saved) if saved else None
        self._watch: global_rng.Watch | None = None  # from the trial call on

    def call(self, number: int, function: Callable[[Any], Any], argument: Any, is_timed: bool = True) -> Any:
        """Call the user's function for an item."""
        current, started = self.current, perf_counter()
        context = Context((current.base_seed, current.epoch, self.number, number), current.epoch, number)
        had_drawn = self._first_draw
        if self.function and self.function.is_needed:
            function = partial(self.function.call, context, function)
        try:
            if not self.is_replayed or this_thread.background:
                return call_in(context, function, argument)
            if self._watch and not had_drawn:
                return self._call_watched(context, function, argument)
            return self._call_seeded(context, function, argument)
        finally:
            if self._first_draw and not had_drawn and current.rng_seeds:
                # Otherwise the next pipeline would get the same seeds.
                global_rng.advance(self._first_draw["states"])
            if is_timed:
                self.counters.worked(number, perf_counter() - started)

    def _call_seeded(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        seeds = self.current.rng_seeds or (self.current.base_seed,) * 3
        python, numpy, torch = (derive(seed, *context.key[1:]) for seed in seeds)
        with global_rng.preserved():
            global_rng.seed_all(python[:12] + numpy[12:24] + torch[24:])
            if not self._first_draw:
                return self._call_watched(context, function, argument)
            if context.batch == self._first_draw["number"]:
                global_rng.restore(self._first_draw["states"])
            return call_in(context, function, argument)

    def _call_watched(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        watch = self._watch = self._watch or global_rng.Watch()
        watch.changes()
        try:
            return call_in(context, function, argument)
        finally:
            if states := watch.used():
                global_rng.restore(states)
                self._first_draw = {"number": context.batch, "states": states}
                self.current.first_draws[str(self.number)] = serialize(self._first_draw)

    def confirm(self, saved: int | None, present: int) -> None:
        """Compare the digests of the items that a resume has made again."""
        if saved is not None and saved != present:
            what = f"the digest of the items that {self.counters.name} made again"
            advice = "It and the stages before it must be repeatable: draw from stoker.context().rng."
            raise_or_warn(mismatch(what, saved, present, advice), self.current.strict)

    def device_stage(self, device: Any, transform: Callable[[Any], Any] | None = None) -> DeviceStage:
        from stoker.device.stage import DeviceStage

        self.device = self.device or DeviceStage(device, transform, follows_modes=True)
        return self.device


def call_in(context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
    outer = this_thread.context
    try:
        this_thread.context = context
        return function(argument)
    except StopIteration as error:
        raise RuntimeError("A function in a pipeline raised StopIteration.") from error
    finally:
        this_thread.context = outer


def attempt(function: Callable[..., Any], *args: Any) -> tuple[Any, Exception | None]:
    """The result of a call into the user's code, or its error. An interrupt is raised."""
    try:
        return function(*args), None
    except Exception as error:
        if is_interrupt(error):
            raise
        return None, error


def holds_items(value: object) -> bool:
    """Whether a function's result is an iterable of items, and not one item that happens to be iterable."""
    return isinstance(value, Iterable) and not isinstance(value, (Mapping, str, bytes))


class StageSpec(ABC):
    """A stage as the user described it. It has no state, so pipelines may share it."""

    name: str
    position_type: Any = None  # with None, it passes on the positions from upstream
    is_one_to_one = False
    is_keyed = True  # it has a number in the key of `context().rng`
    in_order = True
    has_thread = False  # it reads upstream on one
    is_tied = False  # it must run on the consumer's thread
    replays = False  # a resume may start upstream before items that it has already read
    replays_itself = False  # and may then run its own part in them again
    obstacle: str | None = None  # why it cannot resume exactly

    @abstractmethod
    def run(self, upstream: Items, start: Any, context: StageContext) -> Items:
        """Its items from the position `start` on. It may fork, and must not read upstream yet."""

    @cached_property
    def signature(self) -> str:
        """What a saved position depends on."""
        return self.name

    def length(self, upstream: int) -> int:
        if not self.is_one_to_one:
            raise TypeError(f"A pipeline with {self.name} has no len(): it depends on the items.")
        return upstream

    def function_state(self, policy: RngPolicy) -> FunctionState | None:
        """For its user's function, if this process calls one."""
        return None

    def inputs_for(self, outputs: int) -> int:
        """How many items it takes, as far as that is known, to give this many."""
        return outputs

    def first_position(self, upstream: Position, context: StageContext) -> Position:
        """Its position at the start of a pass."""
        return self.position_type(upstream) if self.position_type else upstream

    def restore(self, position: Any, context: StageContext, abandon: bool) -> None:  # noqa: B027
        """Put the user's objects back as they were at this position. With `abandon`, the pass ends there."""
