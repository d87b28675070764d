"""How one source of a `Stream` is cut into spans and chunks."""

from __future__ import annotations

from functools import cached_property

from stoker.call_context import derived_seed
from stoker.files.source import Source, Spans
from stoker.state.stream_position import SourceLayout
from stoker.stream.dataset_source import DatasetSource
from stoker.stream.dealing import Deal, Track

_CHUNK_BYTES = 1 << 20
# For each partition, by default. More end the ranks more evenly, but each may end in a padded row.
_LEAST_CHUNKS = 4
_LEAST_SPANS, _SPANS_A_PARTITION = 4096, 64
_DEALS_KEPT = 4  # a rank's partitions may be in different passes


def layout_of(source: Source, chunk_bytes: int | None, partitions: int) -> SourceLayout:
    size = chunk_bytes or _CHUNK_BYTES
    small = size if chunk_bytes else source.stored_bytes() // (partitions * _LEAST_CHUNKS)
    if isinstance(source, DatasetSource):
        size //= source.record_bytes()
    return SourceLayout(source.identity(), max(1, min(size, small)))


class CutSource:
    """A source with its spans, and the deals of its latest passes.

    Args:
        name: Its name in the stream.
        source: What is read.
        chunk_size: See `SourceLayout`.
        partitions: Their number.
        seed: Of the shuffle; None for the order of the files.
    """

    def __init__(self, name: str, source: Source, chunk_size: int, partitions: int, seed: int | None) -> None:
        self.name, self.source, self.chunk_size, self.partitions = name, source, chunk_size, partitions
        self.key = None if seed is None else derived_seed(seed, "order", name)
        self._deals: dict[int, Deal] = {}
        self.past_end: dict[int, int] = {}  # by shared span: a chunk that reading has shown it not to have

    @cached_property
    def spans(self) -> Spans:
        return self.source.spans(self.chunk_size, max(_LEAST_SPANS, _SPANS_A_PARTITION * self.partitions))

    def chunks_in(self, track: Track) -> int:
        """About how many, if nothing is compressed."""
        spans, steps = track.pieces[:, 0], track.pieces[:, 2]
        return int((-(-self.spans.size[spans] // steps // self.chunk_size)).sum()) if len(spans) else 0

    def tracks(self, source_pass: int, partition: int) -> list[Track]:
        """The deal moves on by a partition in each pass, so that the same ones are not always short."""
        number = source_pass
        if (
            2 * len(self.spans.size) <= self.partitions
        ):  # most passes give a partition nothing, and must be cheap
            number -= source_pass % self.partitions
        deal = self._deals.pop(number, None) or Deal(self.spans, self.partitions, number, self.key)
        self._deals[number] = deal
        if len(self._deals) > _DEALS_KEPT:
            del self._deals[next(iter(self._deals))]
        return deal.tracks((partition + source_pass + (self.key or 0)) % self.partitions)
