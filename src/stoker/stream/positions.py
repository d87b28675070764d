"""Moving a `StreamPosition`: on by some turns, to a new epoch, and to another run of the stream."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.errors import StateMismatch, mismatch
from stoker.state.stream_position import ALL_SOURCES, SourceProgress, StreamPosition
from stoker.stream.settling import settled
from stoker.stream.turns import Turns
from stoker.stream.weights import Mixture

if TYPE_CHECKING:
    from stoker.stream.api import Stream


def unread(stream: Stream, like: StreamPosition | None = None) -> StreamPosition:
    """The position before the first epoch, with the partitions and the chunk sizes of another."""
    partitions = like.partitions if like else stream.partitions
    nothing = SourceProgress((0,) * partitions, (None,) * partitions)
    progress = dict.fromkeys(stream.names if stream.schedule else [ALL_SOURCES], nothing)
    layouts = {name: like.layouts[name] for name in stream.names} if like else stream.layouts(partitions)
    return StreamPosition(layouts, progress, nothing.counts, 0, -1, 0)


def advanced(
    stream: Stream, position: StreamPosition, turns: Turns, count: int, world: int
) -> StreamPosition:
    """After `count` turns of each rank, with the same hints."""
    totals, progress = turns.totals(count), dict(position.progress)
    if stream.schedule:
        mixture = Mixture(stream.schedule, stream.names, position.partitions)
        added = mixture.between(np.arange(position.partitions), np.array(position.totals), totals)
        for name, more in zip(stream.names, added, strict=True):
            progress[name] = progress[name]._replace(counts=tuple((more + progress[name].counts).tolist()))
    else:
        progress[ALL_SOURCES] = progress[ALL_SOURCES]._replace(counts=tuple(totals.tolist()))
    slot = position.slot + count * world
    return position._replace(progress=progress, totals=tuple(totals.tolist()), slot=slot, taken=0)


def within_ends(position: StreamPosition) -> StreamPosition:
    """Without the turns of the partitions that had ended. With one rank, the hints show them all."""
    counts, hints = position.progress[ALL_SOURCES]
    pairs = zip(counts, hints, strict=True)
    counts = tuple(hint.start if hint and not hint.size else count for count, hint in pairs)
    return position._replace(progress={ALL_SOURCES: SourceProgress(counts, hints)}, totals=counts)


def of_epoch(
    stream: Stream,
    last: StreamPosition | None,
    epoch: int,
    world: int,
    multiple: int,
    *,
    goes_on: bool = False,
) -> StreamPosition:
    """The start of an epoch. An endless stream goes on from `last`, past any epochs that were left out.

    Its epochs hold a `multiple` of samples on each rank. With `goes_on`, the same epoch again is no repeat.
    """
    epoch_turns = int(stream.epoch_turns(0, world, multiple)) if stream.num_samples else 0
    start, skipped = unread(stream, last), epoch * epoch_turns
    if last and stream.schedule and (last.epoch < epoch or goes_on):
        start, skipped = last, (epoch - last.epoch - 1) * epoch_turns
    elif last and last.epoch == epoch:
        skipped = last.epoch_slot // world
    if stream.schedule and skipped > 0:
        start = advanced(stream, start, Turns(start.totals, start.slot, world), skipped, world)
    return start._replace(epoch=epoch, epoch_slot=start.slot)


def has_more(stream: Stream, position: StreamPosition | None) -> bool:
    """Whether another epoch would pass over samples of this one. An endless stream gives them later."""
    if position is None or stream.schedule:
        return False
    return not all(hint and not hint.size for hint in position.progress[ALL_SOURCES].hints)


def fitted(stream: Stream, saved: StreamPosition, world: int) -> tuple[StreamPosition, list[StateMismatch]]:
    """A saved position as this stream can use it, and each way in which that is not exact."""
    problems, partitions = [], saved.partitions
    if stream.given_partitions not in (None, partitions):
        advice = "Leave it out, and the saved number is used."
        problems.append(mismatch("partitions", partitions, stream.given_partitions, advice))
    layouts = dict(saved.layouts)
    for name, source in stream.sources.items():
        if name in layouts and not _is_same(layouts[name].identity, identity := source.identity()):
            advice = "Its files or records have changed since the state was saved."
            problems.append(mismatch(f"source {name!r}", layouts.pop(name).identity, identity, advice))
    changed = [name for name in stream.names if name not in layouts]
    layouts |= stream.layouts(partitions, changed)
    fresh = unread(stream, saved._replace(layouts=layouts))._replace(epoch=saved.epoch)
    if bool(stream.schedule) == (ALL_SOURCES in saved.progress):
        return fresh, problems  # the checkpoint's identity differs, and says so
    if stream.schedule:
        progress = saved.progress | {name: fresh.progress[name] for name in changed}
        return saved._replace(layouts=layouts, progress=progress), problems
    if not (saved.slot or saved.taken):
        return fresh, problems
    if sorted(saved.layouts) != stream.names:
        advice = "Inside an epoch, only a stream with weights can change its sources."
        problems.append(mismatch("the list of sources", sorted(saved.layouts), stream.names, advice))
    if changed or sorted(saved.layouts) != stream.names:
        return fresh, problems
    if saved.world == world or not saved.taken:
        return saved, problems
    moved, unsure, problem = settled(saved)
    return saved if unsure else moved, [*problems, problem] if problem else problems


def _is_same(saved: dict[str, Any], present: dict[str, Any]) -> bool:
    """A dataset's record has no checksum where it could not be fetched twice alike."""
    pairs = zip(saved.get("records", ()), present.get("records", ()), strict=False)
    is_alike = all(was == now or None in (was, now) for was, now in pairs)
    return is_alike and {**saved, "records": None} == {**present, "records": None}
