"""How one source of a `Stream` is cut into spans and chunks."""

from __future__ import annotations

from functools import cached_property

from stoker.call_context import derived_seed
from stoker.files.source import Source, Spans
from stoker.state.stream_position import SourceLayout
from stoker.stream.dataset_source import DatasetSource
from stoker.stream.dealing import Deal, Track

_CHUNK_BYTES = 1 << 20
_LEAST_CHUNKS = 8  # for each partition, by default
_LEAST_SPANS, _SPANS_A_PARTITION = 4096, 64
_DEALS_KEPT = 4  # a rank's partitions may be in different passes


def layout_of(source: Source, chunk_bytes: int | None, partitions: int) -> SourceLayout:
    size = chunk_bytes or _CHUNK_BYTES
    small = size if chunk_bytes else source.stored_bytes() // (partitions * _LEAST_CHUNKS)
    if isinstance(source, DatasetSource) and small > 1:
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
        self.name, self.source, self.chunk_size, self._partitions = name, source, chunk_size, partitions
        self.key = None if seed is None else derived_seed(seed, "order", name)
        self._deals: dict[int, Deal] = {}

    @cached_property
    def spans(self) -> Spans:
        return self.source.spans(self.chunk_size, max(_LEAST_SPANS, _SPANS_A_PARTITION * self._partitions))

    def chunks_in(self, tracks: list[Track]) -> int:
        """About how many, if nothing is compressed, and at least one."""
        counts = [
            -(-self.spans.size[pieces[:, 0]] // pieces[:, 2] // self.chunk_size) for pieces, _ in tracks
        ]
        return max(1, sum(int(each.sum()) for each in counts))

    def deal(self, source_pass: int) -> Deal:
        deal = self._deals.pop(source_pass, None) or Deal(self.spans, self._partitions, source_pass, self.key)
        self._deals[source_pass] = deal
        if len(self._deals) > _DEALS_KEPT:
            del self._deals[next(iter(self._deals))]
        return deal
