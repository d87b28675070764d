"""Where a `Stream` stands, over all ranks, and the stored form of that. docs/format.md describes it."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.state.serialize import Serialized, deserialize, serialize_plain

ALL_SOURCES = ""  # without weights, the name under which the sources are counted together
_COMPRESSED_FROM = 32 << 10  # characters


class Hint(NamedTuple):
    """A point from which a partition can be read: the start of a shuffle window."""

    start: int  # the partition's samples before it
    size: int  # the window's samples, to confirm a resume by; 0 at the end of a finite pass
    source_pass: int
    window: int  # its number in that pass
    tracks: tuple[tuple[int, int], ...]  # for each: the number of a piece, and the chunks taken from that


class SourceLayout(NamedTuple):
    """What one source was, and how it was cut."""

    identity: dict[str, Any]
    chunk_size: int  # in bytes for files, and in records for a dataset


class SourceProgress(NamedTuple):
    """How far each partition of one source has been read."""

    counts: tuple[int, ...]
    hints: tuple[Hint | None, ...]  # never ahead of the counts; None for the very start


class StreamPosition(NamedTuple):
    """All that any rank needs to go on with a `Stream`."""

    layouts: dict[str, SourceLayout]
    progress: dict[str, SourceProgress]  # a source that has been removed keeps its entry
    totals: tuple[int, ...]  # the samples of each partition, over all sources
    slot: int  # the turns of all ranks so far, which says whose turn it is
    epoch: int
    epoch_slot: int  # at which that epoch began
    # In a finite pass, a rank skips the turns of a partition that has ended, and the others cannot know.
    # So there the fields above stay behind, and each of `world` ranks has taken `taken` samples since.
    world: int = 1
    taken: int = 0

    @property
    def partitions(self) -> int:
        return len(self.totals)

    def serialized(self) -> Serialized:
        plain = serialize_plain(self)
        if len(plain.text) < _COMPRESSED_FROM:
            return plain
        return serialize_plain(base64.b64encode(zlib.compress(plain.text[9:].encode())).decode())

    @classmethod
    def parse(cls, stored: Serialized) -> StreamPosition:
        if isinstance(fields := deserialize(stored), str):
            fields = json.loads(zlib.decompress(base64.b64decode(fields)))
        layouts, progress, totals, *numbers = fields
        return cls(
            {name: SourceLayout(*entry) for name, entry in layouts.items()},
            {
                name: SourceProgress(tuple(counts), tuple(hint and parse_hint(hint) for hint in hints))
                for name, (counts, hints) in progress.items()
            },
            tuple(totals),
            *numbers,
        )


def ends_in(hints: Sequence[Hint | None]) -> dict[int, int]:
    """The lengths of the partitions that have ended."""
    return {partition: hint.start for partition, hint in enumerate(hints) if hint and not hint.size}


def parse_hint(fields: list[Any]) -> Hint:
    start, size, source_pass, window, tracks = fields
    return Hint(start, size, source_pass, window, tuple((piece, taken) for piece, taken in tracks))
