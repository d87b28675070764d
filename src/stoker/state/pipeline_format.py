"""A pipeline's positions, and their stored form (see docs/format.md).

A position says where a new pass must start to go on just after one item. Each stage with something to
remember wraps the position that it got from upstream, so the source's is the innermost. Once made, a position
is never changed. The fields of the classes here are stored under their own names, but for `_RENAMED`.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from stoker.checks import group_rank
from stoker.errors import StateMismatch, StokerError
from stoker.interrupts import is_interrupt
from stoker.state import serialize as stored
from stoker.state.digest import Digest
from stoker.state.serialize import Serialized

_KEY = "pipeline_rank_"
_RENAMED = {"base_seed": "noise"}  # a field's name here, and in a stored state
_OPTIONAL = ("inner", "opening", "previous", "first")  # stored only if they hold something


class Unsaved(NamedTuple):
    """What stands in for a user's state that could not be saved. Only `state_dict()` has to fail for that."""

    reason: str


# A dict is the state of a Stoker loader or pipeline, which needs no copy and is serialized only if stored.
UserState = Serialized | Unsaved | dict[str, Any] | None


class DeliveryLog:
    """The order in which an unordered `map` gave its items, from one position on.

    A later stage, such as `window`, may resume from before items that it has already read, and they must
    then come in the same order. So this is a link of a list that grows at its far end. Links that no
    position reaches any more are freed.
    """

    __slots__ = ("input_index", "rest")

    def __init__(self, input_indices: Iterable[int] = ()) -> None:
        self.input_index = -1  # of the next item, if `rest` is set
        self.rest: DeliveryLog | None = None
        link = self
        for input_index in input_indices:
            link = link.advance(input_index)

    def advance(self, input_index: int) -> DeliveryLog:
        if self.rest is None:
            self.input_index, self.rest = input_index, DeliveryLog()
        return self.rest

    def __iter__(self) -> Iterator[int]:
        link = self
        while link.rest is not None:
            yield link.input_index
            link = link.rest


@dataclass(slots=True)
class SourceSnapshot:
    """The state of a source and of its iterator after `count` items of a pass."""

    count: int = 0
    state: UserState = None
    inner: dict[str, Serialized] = field(default_factory=dict)  # what it keeps elsewhere: see `state.inner`


@dataclass(slots=True)
class Opening:
    """How the source began its pass, if it drew random numbers then."""

    start: SourceSnapshot
    draws: Serialized | None  # the states of the global generators that `iter()` and the first `next()` moved
    is_lazy: bool  # it drew in that `next()`
    checks: tuple[int, ...] = ()  # where that was on a thread: digests of the item, and of the RNG states


@dataclass(slots=True)
class SourcePosition:
    """The source's position: restore `snapshot`, then replay up to `count` items, or seek in a sequence."""

    count: int
    snapshot: SourceSnapshot
    digest: Digest | None = 0  # of the items since the snapshot; None is not checked
    earlier: SourceSnapshot | None = None  # one from before the last item, to rewind the source with
    previous_pass: SourcePosition | None = None  # at the start: where the pass before was left
    opening: Opening | None = None
    previous: SourceSnapshot | None = None  # with a lazy opening, the one before `snapshot`
    first: Digest = 0  # of a replayed source's first item, so that a replay that differs stops there


@dataclass(slots=True)
class FunctionPosition:
    """What a stage's function held after an item. It wraps that stage's position, and is no layer itself."""

    upstream: Position
    stage: int  # its number in the key of `context().rng`
    inner: dict[str, Serialized]


@dataclass(slots=True)
class CountPosition:
    """The position of `filter` and `batch`, which count what they gave, and of the gaps of a `window`."""

    upstream: Position
    count: int = 0


@dataclass(slots=True)
class DevicePosition:
    """The position of `to`."""

    upstream: Position
    state: Serialized | None = None  # the transform's


@dataclass(slots=True)
class ReplayPosition(CountPosition):
    """The position of `unbatch`, `window` and `map_batches`, which make some items again on a resume."""

    repeats: int = 0  # items that are made again
    digest: int | None = 0  # of those; None is not checked
    reached: Position | None = None  # upstream's position after all that was used; not stored


@dataclass(slots=True)
class StageSnapshot:
    """The state of an `apply` stage: what its `state_dict()` gave, and the items pushed since."""

    state: UserState = None
    pushes: tuple[Serialized, ...] = ()  # each is a list of an item's number and the item
    digest: int = 0  # of what those pushes gave
    inner: dict[str, Serialized] = field(default_factory=dict)  # what it kept elsewhere, beside `state`


@dataclass(slots=True)
class ApplyPosition(ReplayPosition):
    """The position of `apply`, with the stage's state before the repeated items."""

    snapshot: StageSnapshot = field(kw_only=True)
    is_flushed: bool = False


@dataclass(slots=True)
class UnorderedPosition:
    """The position of an unordered `map`. `upstream` is before the oldest item that is still owed."""

    upstream: Position
    log: DeliveryLog
    input_index: int = 0  # of that item
    high: int = 0  # one past the highest input index given
    holes: tuple[int, ...] = ()  # those below `high` that are still owed


Position = SourcePosition | FunctionPosition | CountPosition | DevicePosition | UnorderedPosition


@dataclass(slots=True)
class SavedPipeline:
    """All that a pipeline's state holds."""

    source: str  # its kind
    length: int | None  # of a sequence
    layout: dict[str, Any] | None  # the source's shard; None in version 1
    steps: list[str]
    seed: int | None
    base_seed: int  # the user's seed, or the random number that stood in for one
    epoch: int
    source_epoch: int | None
    received: int
    position: Position
    first_draws: dict[str, Serialized]  # by stage number: see `PassContext`
    world_size: int
    rng_seeds: tuple[int, ...] = ()  # likewise


_TYPES: dict[str, Any] = {
    "source": SourcePosition,
    "source_snapshot": SourceSnapshot,
    "opening": Opening,
    "function": FunctionPosition,
    "count": CountPosition,
    "device": DevicePosition,
    "replay": ReplayPosition,
    "apply": ApplyPosition,
    "stage_snapshot": StageSnapshot,
    "unordered": UnorderedPosition,
    "pipeline": SavedPipeline,
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}


def nested(position: Position) -> list[Any]:
    """The position and all those upstream of it, the source's first."""
    return [position] if isinstance(position, SourcePosition) else [*nested(position.upstream), position]


def layers(position: Position) -> list[Any]:
    """Those of the source and of the stages that have a `position_type`."""
    return [each for each in nested(position) if not isinstance(each, FunctionPosition)]


def function_states(position: Position) -> dict[int, dict[str, Serialized]]:
    """By stage number."""
    return {each.stage: each.inner for each in nested(position) if isinstance(each, FunctionPosition)}


def reached_in_source(position: Position) -> SourcePosition:
    """How far the source had to be read for the items up to this position."""
    while not isinstance(position, SourcePosition):
        position = getattr(position, "reached", None) or position.upstream
    return position


def cannot_resume(reason: str) -> StokerError:
    return StokerError(f"This pipeline cannot resume exactly: {reason}.")


def as_serialized(state: UserState) -> Serialized | None:
    if isinstance(state, Unsaved):
        raise cannot_resume(state.reason)
    return stored.serialize(state) if isinstance(state, dict) else state


def rank_and_world_size() -> tuple[int, int]:
    return group_rank() or (0, 1)


def to_state(saved: SavedPipeline) -> dict[str, Any]:
    parts: dict[Serialized, int] = {}

    def plain(value: Any, name: str = "") -> Any:
        value = as_serialized(value) if name == "state" else value
        if isinstance(value, Serialized):
            return {"part": parts.setdefault(value, len(parts) + 1)}
        if type(value) in _TYPE_NAMES:
            own = {key: plain(getattr(value, name), key) for name, key in _stored_fields(type(value))}
            own = {key: item for key, item in own.items() if item or key not in _OPTIONAL}
            return {"type": _TYPE_NAMES[type(value)], **own}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, (tuple, DeliveryLog)) else value

    head = stored.serialize_plain(plain(saved) | {"parts": _checksum(parts)})
    leaf = stored.to_leaf([head, *parts])
    return {stored.VERSION_KEY: stored.FORMAT_VERSION, f"{_KEY}{rank_and_world_size()[0]}": leaf}


def from_state(state: Mapping[str, Any], is_own_iterator: bool) -> tuple[str, SavedPipeline]:
    """The rank that saved a state, and what it holds. Whatever is wrong with it is a `StateMismatch`."""
    version, key = stored.check_version(state), f"{_KEY}{rank_and_world_size()[0]}"
    keys = [key] if key in state else [name for name in state if str(name).startswith(_KEY)]
    if not keys:
        raise StateMismatch(
            f"This is not a pipeline's state, or it is damaged (saved keys: {list(state)[:8]}, "
            f"present code expects: {key!r})."
        )
    key = keys[0]
    try:
        parts = stored.from_leaf(state[key], key)
        head, *_ = map(stored.deserialize, parts)
        if version == 1:
            saved = _from_version_1(head, parts, is_own_iterator)
        elif head["parts"] != _checksum(parts[1:]):
            raise stored.damaged(f"the checksum of the parts of {key!r}", head["parts"], _checksum(parts[1:]))
        else:
            saved = _rich(head, parts)
        counts = [saved.received, *(getattr(layer, "count", 0) for layer in layers(saved.position))]
        if min(counts) < 0 or {type(number) for number in (*counts, saved.epoch, saved.base_seed)} != {int}:
            raise stored.damaged(f"a count in {key!r}", counts, "integers")
    except Exception as error:
        if isinstance(error, StateMismatch) or is_interrupt(error):
            raise
        raise stored.damaged(f"the value of {key!r}", state[key], "a pipeline's position") from error
    return key.removeprefix(_KEY), saved


def _stored_fields(kind: Any) -> list[tuple[str, str]]:
    """The name of each field that is stored, and its key there."""
    return [(f.name, _RENAMED.get(f.name, f.name)) for f in fields(kind) if f.name != "reached"]


def _checksum(parts: Iterable[Serialized]) -> int:
    return zlib.crc32("".join(part.text[:8] for part in parts).encode())


def _rich(value: Any, parts: list[Serialized], name: str = "") -> Any:
    if isinstance(value, list) and name != "steps":
        return DeliveryLog(value) if name == "log" else tuple(_rich(item, parts) for item in value)
    if not isinstance(value, dict):
        return value
    if "part" in value:
        return parts[value["part"]]
    if "type" not in value:
        return {key: _rich(item, parts) for key, item in value.items()}
    kind = _TYPES[value["type"]]
    return kind(**{name: _rich(value[key], parts, key) for name, key in _stored_fields(kind) if key in value})


def _from_version_1(head: dict[str, Any], parts: list[Serialized], is_own_iterator: bool) -> SavedPipeline:
    """There, a position is a list with the fields of each layer, unnamed."""
    kind, steps = head["source"], head["steps"]
    (count, check, own, iterators), *later = _rich(head["position"], parts)
    states = {"source": stored.deserialize(own), "is_iterator": is_own_iterator} if own else {}
    states |= {"iterator": stored.deserialize(iterators)} if iterators else {}
    snapshot = SourceSnapshot(count, stored.serialize(states)) if states else SourceSnapshot()
    digest = (check,) if count and kind == "stream" and not states else 0
    position: Position = SourcePosition(count, snapshot, digest)
    for step, layer in zip([step for step in steps if step != "map"], later, strict=True):
        match step.partition("(")[0], *layer:
            case "filter" | "batch" | "gaps", count:
                position = CountPosition(position, count)
            case "to", state:
                position = DevicePosition(position, state)
            case "window", count:
                position = ReplayPosition(position, count, 0, None)
            case "unbatch", count, repeats:
                position = ReplayPosition(position, count, repeats, None)
            case "map_batches", repeats:
                position = ReplayPosition(position, 0, repeats, None)
            case "apply", count, state, repeats, flushed:
                own = StageSnapshot(state)
                position = ApplyPosition(position, count, repeats, None, snapshot=own, is_flushed=flushed > 0)
            case "map", input_index, high, holes, log:
                position = UnorderedPosition(position, DeliveryLog(log["trail"]), input_index, high, holes)
            case _:
                raise ValueError(step)
    same = ("source", "steps", "seed", "base_seed", "epoch", "source_epoch", "received", "world_size")
    return SavedPipeline(
        length=check if kind == "sequence" else None,
        layout=None,
        position=position,
        first_draws={},
        **{name: head[_RENAMED.get(name, name)] for name in same},
    )
