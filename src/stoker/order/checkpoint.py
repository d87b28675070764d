"""A loader's checkpoint, and its stored form (docs/format.md).

The position within the epoch and a rank's own things are separate, so that a position that is the
same on all ranks can sit under a key that names none.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.order import stored
from stoker.order.batches import Origin
from stoker.order.lanes import Lane, Snapshot
from stoker.order.ledger import Anchor, Mark, SampleError, exception_class
from stoker.order.sampled import Reading
from stoker.order.stored import Frozen, damaged, freeze, freeze_plain, thaw

SHARED_KEY = "position"
_RANK_KEY = re.compile(r"rank(\d+)")
_POSITION = ("data", "epoch", "pinned", "asked_epoch", "dataset_epoch", "last_epoch", "is_open", "dealt")
_OWN = ("place", "base_seed", "shared_seed")
ErrorBuilder = Callable[[type[BaseException], str], BaseException]


@dataclass
class Checkpoint:
    data: dict[str, Any]  # what must be equal wherever the state is loaded
    dealt: dict[str, Any]  # how the order was cut up: batch size and ranks
    place: dict[str, Any] | None  # whose streams these are; None if the state has none
    epoch: int  # the one under way, or else the next
    pinned: bool  # someone has called the seeded shuffle's set_epoch
    asked_epoch: int | None  # of loader.set_epoch
    dataset_epoch: int | None
    last_epoch: int | None  # of the latest pass
    is_open: bool = False  # inside the epoch
    origin: Origin = field(default_factory=Origin)
    mark: Mark = field(default_factory=Mark)
    base_seed: int | None = None
    shared_seed: int | None = None
    reading: Reading | None = None  # inside an epoch of an iterated sampler
    sampler_states: Frozen | None = None  # between epochs
    template: Frozen | None = None  # the state of the trainer's dataset, which new workers copy
    generators: list[bytes] = field(default_factory=list)
    is_portable: bool = False


class _Leaf:
    """A head, and the larger parts that it refers to by number. Parts are encoded once and reused."""

    def __init__(self, parts: list[Frozen] | None = None) -> None:
        self.parts = parts or []

    def add(self, part: Frozen | None) -> int | None:
        if part is None:
            return None
        self.parts.append(part)
        return len(self.parts) - 1

    def get(self, number: int | None) -> Any:
        return None if number is None else self.parts[number]

    def checksum(self) -> int:
        return zlib.crc32("".join([part.text[:8] for part in self.parts]).encode())

    def close(self, head: dict[str, Any]) -> Any:
        head["parts"] = self.checksum()
        return stored.to_leaf([freeze_plain(head), *self.parts])

    @classmethod
    def open(cls, state: Mapping[str, Any], key: str) -> tuple[dict[str, Any], _Leaf]:
        first, *parts = stored.from_leaf(state[key], key)
        head, leaf = thaw(first), cls(parts)
        saved = head.get("parts") if isinstance(head, dict) else None
        if saved != leaf.checksum():
            raise damaged(f"the checksum of the entries of {key!r}", saved, leaf.checksum())
        return head, leaf


def to_state(checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
    mark, leaf = checkpoint.mark, _Leaf()
    head = {name: getattr(checkpoint, name) for name in _POSITION}
    head.update(origin=checkpoint.origin, high=mark.high, has_own=checkpoint.place is not None)
    state: dict[str, Any] = {stored.VERSION_KEY: stored.FORMAT_VERSION}
    if checkpoint.place is None:
        head["transform"] = leaf.add(mark.transform)
    if checkpoint.is_portable:
        state[SHARED_KEY] = leaf.close(head)
        head, leaf = {"epoch": checkpoint.epoch, "high": mark.high}, _Leaf()
    if checkpoint.place is not None:
        reading, anchor = checkpoint.reading, mark.anchor
        head.update({name: getattr(checkpoint, name) for name in _OWN})
        head.update(
            holes=mark.holes,
            anchor=anchor and [*anchor[:3], leaf.add(anchor.state)],
            reading=reading
            and [*map(leaf.add, reading.opening), reading.reads, reading.digest, leaf.add(reading.owed)],
            lanes=[_lane_entry(lane, leaf) for lane in mark.lanes],
            errors=[leaf.add(error.frozen) for error in mark.errors],
            transform=leaf.add(mark.transform),
            sampler_states=leaf.add(checkpoint.sampler_states),
            template=leaf.add(checkpoint.template),
            generators=leaf.add(freeze(checkpoint.generators) if checkpoint.generators else None),
        )
        state[f"rank{rank}"] = leaf.close(head)
    return state


def from_state(state: Mapping[str, Any], rank: int, build_error: ErrorBuilder) -> Checkpoint:
    """Reads this rank's part, or failing that another's; `place` says whose it is."""
    stored.check_version(state)
    ranks = sorted(int(match[1]) for key in state if (match := _RANK_KEY.fullmatch(str(key))))
    own_key = f"rank{rank if rank in ranks else ranks[0]}" if ranks else None
    first_key = SHARED_KEY if SHARED_KEY in state else own_key
    if first_key is None:
        raise damaged("its set of keys", list(state), f"{SHARED_KEY!r} or 'rank{rank}'")
    try:
        head, leaf = _Leaf.open(state, first_key)
        checkpoint = Checkpoint(
            **{name: head[name] for name in _POSITION},
            place=None,
            origin=Origin(*head["origin"]),
            mark=Mark(head["high"], transform=leaf.get(head.get("transform"))),
            is_portable=first_key == SHARED_KEY,
        )
        if head["has_own"]:
            if own_key is None:
                raise damaged("its set of keys", list(state), f"'rank{rank}' too")
            _read_own(checkpoint, *_Leaf.open(state, own_key), build_error)
    except (LookupError, TypeError) as error:
        raise damaged("its content", f"no loader's: {error!r}", "the state of a stoker.DataLoader") from error
    return checkpoint


def _read_own(checkpoint: Checkpoint, head: dict[str, Any], leaf: _Leaf, build_error: ErrorBuilder) -> None:
    for name in _OWN:
        setattr(checkpoint, name, head[name])
    if (head["epoch"], head["high"]) != (checkpoint.epoch, checkpoint.mark.high):
        checkpoint.place = {}  # the ranks saved at different steps, so these streams are not the position's
    anchor, reading = head["anchor"], head["reading"]
    errors = (thaw(leaf.get(number)) for number in head["errors"])
    checkpoint.mark = Mark(
        checkpoint.mark.high,
        tuple(head["holes"]),
        anchor and Anchor(anchor[0], anchor[1], anchor[2], leaf.get(anchor[3])),
        tuple(_lane(entry, leaf) for entry in head["lanes"]),
        tuple(
            SampleError(index, build_error(exception_class(kinds), message), epoch, batch)
            for index, kinds, message, epoch, batch in errors
        ),
        leaf.get(head["transform"]),
    )
    checkpoint.reading = reading and Reading(
        (leaf.get(reading[0]), leaf.get(reading[1])), reading[2], reading[3], leaf.get(reading[4])
    )
    checkpoint.sampler_states = leaf.get(head["sampler_states"])
    checkpoint.template = leaf.get(head["template"])
    checkpoint.generators = thaw(leaf.get(head["generators"])) if head["generators"] is not None else []


def _lane_entry(lane: Lane, leaf: _Leaf) -> list[Any]:
    snapshots = [
        s and [leaf.add(s.frozen_generators), leaf.add(s.state), s.count, s.digest, s.drained, s.is_cut]
        for s in (lane.opening, lane.latest)
    ]
    return [*snapshots, lane.count, lane.digest, lane.ended]


def _lane(entry: list[Any], leaf: _Leaf) -> Lane:
    def snapshot(fields: list[Any]) -> Snapshot:
        moved, state, count, digest, *flags = fields
        return Snapshot(
            {} if moved is None else thaw(leaf.get(moved)), leaf.get(state), count, tuple(digest), *flags
        )

    opening, latest, count, digest, ended = entry
    return Lane(snapshot(opening), latest and snapshot(latest), count, tuple(digest), ended)
