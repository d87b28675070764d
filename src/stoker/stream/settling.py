"""Finding how far each partition had been read, when a finite pass goes on with another world size.

A rank skips the turns of a partition that has ended, and takes more from its others. So the counts follow
from the step and from the partitions' ends. Where the hints do not show whether a partition had ended, it is
replayed from its hint. Every rank does that alike, and comes to the same position.
"""

from __future__ import annotations

from itertools import islice

import numpy as np

from stoker.errors import StateMismatch
from stoker.state.stream_position import ALL_SOURCES, Hint, SourceProgress, StreamPosition, ends_in
from stoker.stream.layout import CutSource
from stoker.stream.partition import OpenChunks, PartitionReader
from stoker.stream.turns import Turns

_AT_ONCE = 16  # partitions, which bounds the memory
_REPLAYED = "replayed"  # the name of their readers


def settled(position: StreamPosition) -> tuple[StreamPosition, dict[int, int], StateMismatch | None]:
    """The position with `taken` worked into its counts, as far as its hints tell.

    Also returns the samples that must exist for that to be right, by partition, and why it is not exact.
    """
    hints, turns = position.progress[ALL_SOURCES].hints, Turns(position.totals, position.slot, position.world)
    ends = ends_in(hints)
    low, high = turns.frontier(turns.needed(position.taken, ends))
    for partition, length in ends.items():
        low[partition], high[partition] = min(low[partition], length), min(high[partition], length)
    known = np.maximum(position.totals, [hint.start + hint.size if hint else 0 for hint in hints])
    unsure = {partition: int(high[partition]) - 1 for partition in np.flatnonzero(known < high).tolist()}
    problem = None
    if not unsure and (low < high).any():
        problem = StateMismatch(
            f"The state can go on only on {position.world} ranks. That number does not divide the stream's "
            f"{position.partitions} partitions, so its ranks shared some, and they moved apart in those once "
            "others had run out. Use an earlier state, or one from after that epoch."
        )
    counts, slot = tuple(low.tolist()), position.slot + position.taken * position.world
    progress = {ALL_SOURCES: SourceProgress(counts, hints)}
    return position._replace(progress=progress, totals=counts, slot=slot, taken=0), unsure, problem


class Settling:
    """Replays the partitions that `settled` is not sure of, until there are none."""

    def __init__(self, position: StreamPosition, sources: list[CutSource], open_chunks: OpenChunks) -> None:
        self._position, self._sources, self._open = position, sources, open_chunks
        self._replaying: dict[PartitionReader, int] = {}
        self.problem: StateMismatch | None = None

    def advance(self) -> StreamPosition | None:
        """None while it waits for a chunk."""
        while True:
            has_ended = [
                reader.reach(index) or reader.length is not None for reader, index in self._replaying.items()
            ]
            if not all(has_ended):
                return None
            counts, saved = self._position.progress[ALL_SOURCES]
            hints: list[Hint | None] = list(saved)
            for reader in self._replaying:
                hints[reader.partition], self.problem = reader.hint, self.problem or reader.mismatch
                self._open.readers.pop((_REPLAYED, reader.partition)).close()
            self._position = self._position._replace(
                progress={ALL_SOURCES: SourceProgress(counts, tuple(hints))}
            )
            position, unsure, problem = settled(self._position)
            if not unsure:
                self.problem = self.problem or problem
                return position
            self._replaying = {}
            for partition, index in islice(unsure.items(), _AT_ONCE):
                hint, epoch = hints[partition], position.epoch
                reader = PartitionReader(_REPLAYED, self._sources, partition, hint, epoch, self._open)
                self._open.readers[_REPLAYED, partition], self._replaying[reader] = reader, index
                reader.prepare(reads_ahead=False)
