"""What a Parquet footer says of chunks, and of the bytes that they need. Chunks are stored format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from stoker.files.access import BLOCK_BYTES, Block, blocks_of
from stoker.files.errors import MissingColumn

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_SHARING_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}
_LEAST_STRING_BYTES = 16
_LONG_STRING_BYTES = 4096  # writers leave longer values out of the statistics
_LEAST_BLOCK_BYTES = 256 << 10
_MOST_GAP_BYTES = 8 << 10  # of unwanted columns inside one request


class RowGroup(NamedTuple):
    """One row group, as it is cut into chunks."""

    number: int
    rows: int
    decoded_bytes: int  # an estimate
    chunk_rows: int
    ranges: list[tuple[int, int]]  # of the wanted columns, in the file's order

    @property
    def chunks(self) -> int:
        return -(-self.rows // self.chunk_rows)


class Footer:
    """A file's metadata, seen through the wanted columns."""

    def __init__(self, metadata: Any, name: str, columns: Sequence[str] | None) -> None:
        self.metadata = metadata
        self.stored_bytes = int(metadata.serialized_size)
        self.memory = self.stored_bytes + 1024 * (metadata.num_row_groups + 1) * int(metadata.num_columns)
        schema = metadata.schema
        self._leaves = {number: schema.column(number) for number in range(metadata.num_columns)}
        self.rows = [int(metadata.row_group(number).num_rows) for number in range(metadata.num_row_groups)]
        if columns is not None and any(self.rows):
            present = schema.to_arrow_schema().names
            if missing := [column for column in columns if column not in present]:
                raise MissingColumn(f"{name} has no column {missing[0]!r}. Its columns are {present!s:.500}")
            prefixes = tuple(f"{column}." for column in columns)
            self._leaves = {
                n: leaf for n, leaf in self._leaves.items() if f"{leaf.path}.".startswith(prefixes)
            }

    def row_group(self, number: int, chunk_bytes: int) -> RowGroup:
        group, rows = self.metadata.row_group(number), max(0, self.rows[number])
        decoded, ranges = 0, []
        for leaf, described in self._leaves.items() if rows else ():
            column = group.column(leaf)
            decoded += _decoded_bytes(column, described)
            start = column.data_page_offset
            if column.has_dictionary_page and 0 < column.dictionary_page_offset < start:
                start = column.dictionary_page_offset
            ranges.append((start, start + column.total_compressed_size))
        chunks = max(1, -(-decoded // chunk_bytes))
        return RowGroup(number, rows, decoded, max(1, -(-rows // chunks)), sorted(ranges))


def _decoded_bytes(column: Any, described: Any) -> int:
    """A dictionary can make the size in the metadata a thousandth of the decoded one."""
    stored, values = int(column.total_uncompressed_size), int(column.num_values)
    if described.physical_type != "BYTE_ARRAY" or column.physical_type != "BYTE_ARRAY":
        return values * _WIDTHS.get(described.physical_type, int(described.length))
    if not _SHARING_ENCODINGS.isdisjoint(column.encodings) and (statistics := column.statistics) is not None:
        # The least and the greatest value are the only samples of a length that a footer has.
        if statistics.has_min_max:
            length = (len(statistics.min_raw) + len(statistics.max_raw)) // 2
        else:
            length = min(stored, _LONG_STRING_BYTES)
        guess = length * (values - (statistics.null_count or 0))
        if guess > 4 * stored:
            stored = guess
    return max(stored, values * _LEAST_STRING_BYTES)


def plan_of(groups: Iterable[RowGroup], size: int) -> Iterator[Block]:
    """The requests for some row groups, in the order of need.

    The columns of a row group are read side by side, so each large one is fetched in blocks that are in
    proportion to its size. Small neighbours share a request, across row groups too.
    """
    shared: Block | None = None
    for group in groups:
        ranges = [(start, stop) for start, stop in group.ranges if 0 <= start < stop <= size]
        total = sum(stop - start for start, stop in ranges)
        paced: list[tuple[float, Block]] = []
        for start, stop in ranges:
            most = max(_LEAST_BLOCK_BYTES, BLOCK_BYTES * (stop - start) // total)
            if total > BLOCK_BYTES and stop - start > most:
                blocks = blocks_of(start, stop, start, most)
                paced += [((block.start - start) / (stop - start), block) for block in blocks]
            elif (
                shared and 0 <= start - shared.stop <= _MOST_GAP_BYTES and stop - shared.start <= BLOCK_BYTES
            ):
                shared.stop = stop
            else:
                if shared:
                    yield shared
                shared = Block(start, stop)
        if paced and shared:
            yield shared
            shared = None
        yield from (block for _, block in sorted(paced, key=lambda pair: pair[0]))
    if shared:
        yield shared
