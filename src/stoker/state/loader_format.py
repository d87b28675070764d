"""The stored form of a loader's `Checkpoint`. docs/format.md describes it.

The position within the epoch and a rank's own things are separate, so that a position that is the same on
all ranks can sit under a key that names none.
"""

from __future__ import annotations

import base64
import builtins
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from stoker.errors import StateMismatch
from stoker.state import serialize as stored
from stoker.state.digest import Digest
from stoker.state.progress import (
    Checkpoint,
    EpochState,
    InnerStates,
    MixtureState,
    Origin,
    Progress,
    SampleError,
    SamplerCursor,
    SamplerState,
    Seeds,
    Snapshot,
    WorkerState,
)
from stoker.state.serialize import Serialized, damaged, deserialize, serialize, serialize_plain
from stoker.state.stream_position import StreamPosition

_SHARED_KEY = "position"
_RANK_KEY = re.compile(r"rank(\d+)")
_EPOCH_FIELDS: tuple[str, ...] = (
    "epoch",
    "following_epoch",
    "last_epoch",
    "asked_epoch",
    "dataset_epoch",
    "pinned",
)
_EPOCH_FIELDS += ("repeat", "repeats", "visited")

ErrorBuilder = Callable[[type[BaseException], str], BaseException]


class _Leaf:
    """The value of one key: a head, and the larger parts that the head refers to by number."""

    def __init__(self, parts: list[Serialized] | None = None) -> None:
        self.parts = parts or []
        self._numbers: dict[Serialized, int | None] = {}

    def add(self, part: Serialized | None) -> int | None:
        if part is None:
            return None
        self.parts.append(part)
        return len(self.parts) - 1

    def get(self, number: int | None) -> Any:
        return None if number is None else self.parts[number]

    def add_inner(self, states: InnerStates | None) -> dict[str, int | None] | None:
        """Equal states, of which several workers and snapshots have many, are stored once."""
        for state in (states or {}).values():
            if state not in self._numbers:
                self._numbers[state] = self.add(state)
        return None if states is None else {name: self._numbers[state] for name, state in states.items()}

    def get_inner(self, numbers: dict[str, int] | None) -> Any:
        return None if numbers is None else {name: self.parts[number] for name, number in numbers.items()}

    def checksum(self) -> int:
        return zlib.crc32("".join([part.text[:8] for part in self.parts]).encode())

    def close(self, head: dict[str, Any]) -> Any:
        head["parts"] = self.checksum()
        return stored.to_leaf([serialize_plain(head), *self.parts])

    @classmethod
    def open(cls, state: Mapping[str, Any], key: str) -> tuple[dict[str, Any], _Leaf]:
        first, *parts = stored.from_leaf(state[key], key)
        head, leaf = deserialize(first), cls(parts)
        saved = head.get("parts") if isinstance(head, dict) else None
        if saved != leaf.checksum():
            raise damaged(f"the checksum of the entries of {key!r}", saved, leaf.checksum())
        return head, leaf


def to_state(checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
    progress, leaf = checkpoint.progress, _Leaf()
    head: dict[str, Any] = dict(zip(_EPOCH_FIELDS, checkpoint.epochs, strict=True))
    head.update(
        data=checkpoint.identity,
        dealt=checkpoint.batching,
        is_open=checkpoint.is_open,
        origin=[field for field in checkpoint.origin[:3] if field is not None],
        high=progress.high,
        batches=progress.batches,
        has_own=checkpoint.location is not None,
    )
    if progress.padded:
        head["padded"] = progress.padded
    if checkpoint.origin.taken:
        head["taken"] = _packed(checkpoint.origin.taken)
    if checkpoint.mixture:
        head["mixture"] = list(checkpoint.mixture)
    if checkpoint.landmarks:
        head["landmarks"] = checkpoint.landmarks
    if checkpoint.stream:
        head["stream"] = leaf.add(checkpoint.stream.serialized())
        head["skipped"] = (
            [rank, *(leaf.add(error.serialized) for error in progress.errors)] if progress.errors else None
        )
    state: dict[str, Any] = {stored.VERSION_KEY: stored.FORMAT_VERSION}
    if checkpoint.location is None:
        head["transform"] = leaf.add(progress.transform)
    if checkpoint.is_portable:
        state[_SHARED_KEY] = leaf.close(head)
        head, leaf = {"epoch": checkpoint.epochs.epoch, "high": progress.high}, _Leaf()
    if checkpoint.location is not None:
        cursor, sampler = checkpoint.cursor, progress.sampler
        head.update(
            place=checkpoint.location,
            base_seed=checkpoint.seeds.base,
            shared_seed=checkpoint.seeds.shared,
            holes=progress.holes,
            anchor=sampler.state and [*sampler[:3], leaf.add(sampler.state)],
            reading=cursor
            and [*map(leaf.add, cursor[:2]), cursor.reads, cursor.digest, leaf.add(cursor.owed)],
            lanes=[_worker_entry(worker, leaf) for worker in progress.workers],
            errors=[leaf.add(error.serialized) for error in progress.errors],
            transform=leaf.add(progress.transform),
            sampler_states=leaf.add(checkpoint.sampler_states),
            template=leaf.add(checkpoint.template),
            generators=leaf.add(serialize(checkpoint.generators) if checkpoint.generators else None),
            inner=leaf.add_inner(checkpoint.inner),
            copied=leaf.add_inner(checkpoint.copied),
        )
        if checkpoint.first_rng:
            head["first_rng"] = leaf.add(checkpoint.first_rng)
        state[f"rank{rank}"] = leaf.close(head)
    return state


def from_state(state: Mapping[str, Any], rank: int, build_error: ErrorBuilder) -> Checkpoint:
    """Reads this rank's part, or failing that another's; `location` says whose it is."""
    version = stored.check_version(state)
    ranks = sorted(int(match[1]) for key in state if (match := _RANK_KEY.fullmatch(str(key))))
    own_key = f"rank{rank if rank in ranks else ranks[0]}" if ranks else None
    first_key = _SHARED_KEY if _SHARED_KEY in state else own_key
    if first_key is None:
        raise damaged("its set of keys", list(state), f"{_SHARED_KEY!r} or 'rank{rank}'")
    try:
        head, leaf = _Leaf.open(state, first_key)
        if head["has_own"] and own_key is None:
            raise damaged("its set of keys", list(state), f"'rank{rank}' too")
        own = _Leaf.open(state, own_key) if head["has_own"] and own_key else None
        if version == 1:
            head |= _added_since_version_1(head, own[0] if own else {})
        transform = leaf.get(head.get("transform"))
        checkpoint = Checkpoint(
            dict(head["data"]),
            dict(head["dealt"]),
            None,
            first_key == _SHARED_KEY,
            _epochs(head),
            head["is_open"],
            Origin(*head["origin"])._replace(taken=_unpacked(*head.get("taken", (1, "")))),
            Progress(head["batches"], head["high"], transform=transform, padded=head.get("padded", 0)),
            landmarks=head.get("landmarks"),
            mixture=MixtureState(*map(tuple, head["mixture"])) if "mixture" in head else None,
        )
        if "stream" in head:
            saver, *skipped = head["skipped"] or [rank]
            progress = checkpoint.progress._replace(
                errors=_errors(skipped if saver == rank else [], leaf, build_error)
            )
            checkpoint = checkpoint._replace(
                stream=StreamPosition.parse(leaf.get(head["stream"])), progress=progress
            )
        return _with_own(checkpoint, *own, build_error) if own else checkpoint
    except StateMismatch:
        raise
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise damaged("its content", f"no loader's: {error!r}", "the state of a stoker.DataLoader") from error


def _packed(counts: tuple[int, ...]) -> list[Any]:
    """The bytes of each count, and their base64. That is a third shorter than digits."""
    width = max(counts).bit_length() // 8 + 1
    return [width, base64.b64encode(b"".join(count.to_bytes(width, "little") for count in counts)).decode()]


def _unpacked(width: int, text: str) -> tuple[int, ...]:
    data = base64.b64decode(text)
    return tuple(int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width))


def _epochs(head: dict[str, Any]) -> EpochState:
    latest = head["epoch"] if head["is_open"] else head["last_epoch"]
    head = {"repeat": 0, "repeats": 0, "visited": [] if latest is None else [[latest, latest]], **head}
    head["visited"] = tuple((first, last) for first, last in head["visited"])
    return EpochState(*(head[name] for name in _EPOCH_FIELDS))


def _added_since_version_1(head: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    of_streams = sum(entry[2] for entry in own.get("lanes", ()))
    return {
        "batches": head["high"] - len(own.get("holes", ())) + of_streams,
        "following_epoch": head["epoch"] + 1 if head["is_open"] else None,
    }


def _with_own(checkpoint: Checkpoint, head: dict[str, Any], leaf: _Leaf, build: ErrorBuilder) -> Checkpoint:
    # If the ranks saved at different steps, these workers' positions do not go with the shared one.
    is_same_step = (head["epoch"], head["high"]) == (checkpoint.epochs.epoch, checkpoint.progress.high)
    sampler, cursor = head["anchor"], head["reading"]
    progress = checkpoint.progress._replace(
        holes=tuple(head["holes"]),
        sampler=SamplerState(sampler[0], sampler[1], sampler[2], leaf.get(sampler[3]))
        if sampler
        else SamplerState(),
        workers=tuple(_worker(entry, leaf) for entry in head["lanes"]),
        errors=_errors(head["errors"], leaf, build),
        transform=leaf.get(head["transform"]),
    )
    return checkpoint._replace(
        location=dict(head["place"]) if is_same_step else {},
        progress=progress,
        seeds=Seeds(head["base_seed"], head["shared_seed"]),
        cursor=cursor
        and SamplerCursor(
            leaf.get(cursor[0]), leaf.get(cursor[1]), cursor[2], cursor[3], leaf.get(cursor[4])
        ),
        sampler_states=leaf.get(head["sampler_states"]),
        template=leaf.get(head["template"]),
        generators=[] if head["generators"] is None else deserialize(leaf.get(head["generators"])),
        inner=leaf.get_inner(head.get("inner")),
        copied=leaf.get_inner(head.get("copied")),
        first_rng=leaf.get(head.get("first_rng")),
    )


def _errors(numbers: list[int], leaf: _Leaf, build: ErrorBuilder) -> tuple[SampleError, ...]:
    return tuple(
        SampleError(index, build(_exception_class(kinds), message), epoch, batch)
        for index, kinds, message, epoch, batch in map(deserialize, map(leaf.get, numbers))
    )


def _worker_entry(worker: WorkerState, leaf: _Leaf) -> list[Any]:
    def entry(s: Snapshot) -> list[Any]:
        generators, state, inner = (
            leaf.add(s.serialized_generators),
            leaf.add(s.state),
            leaf.add_inner(s.inner),
        )
        return [generators, state, s.count, s.digest, s.ended, s.is_cut, inner, s.has_drawn]

    snapshots = entry(worker.opening), worker.latest and entry(worker.latest)
    draws = worker.draws and [[number, leaf.add(states)] for number, states in worker.draws]
    earlier = list(map(entry, worker.earlier)) if worker.snapshot.has_drawn else None
    return [*snapshots, worker.batches, worker.digest, worker.ended, draws, worker.first_digest, earlier]


def _worker(entry: list[Any], leaf: _Leaf) -> WorkerState:
    def snapshot(fields: list[Any]) -> Snapshot:
        moved, state, count, digest, ended, is_cut, inner, has_drawn = _padded(fields, 5, False, {}, False)
        generators = {} if moved is None else deserialize(leaf.get(moved))
        flags = ended, is_cut, leaf.get_inner(inner), has_drawn
        return Snapshot(generators, leaf.get(state), count, _digest(digest), *flags)

    opening, latest, count, digest, ended, draws, first, earlier = _padded(entry, 5, [], None, None)
    draws = None if draws is None else tuple((number, leaf.get(part)) for number, part in draws)
    latest = latest and snapshot(latest)
    earlier = tuple(map(snapshot, earlier)) if earlier is not None else (latest,) if latest else ()
    first = None if first is None else _digest(first)
    return WorkerState(snapshot(opening), latest, count, _digest(digest), ended, earlier, draws, first)


def _padded(fields: list[Any], least: int, *defaults: Any) -> list[Any]:
    """The fields of version 1, and then those that came later."""
    return [*fields, *defaults[len(fields) - least :]]


def _digest(saved: Any) -> Digest:
    return saved if isinstance(saved, int) else tuple(saved)


def _exception_class(kinds: list[list[str]]) -> type[BaseException]:
    """The nearest of a saved error's classes that this process has. A state never causes an import."""
    for module, name in kinds:
        found: Any = sys.modules.get(module, builtins)
        for part in name.split("."):
            found = getattr(found, part, None)
        if isinstance(found, type) and issubclass(found, BaseException):
            return found
    return Exception
