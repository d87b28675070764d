"""Spans and chunks: each record comes once, wherever a reader starts and whatever it passes over."""

import os
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards import (
    KINDS,
    chunks_of,
    plain,
    records_of,
    span_chunks,
    spans_of,
    write,
    write_corpus,
    write_shard,
)

import stoker
from stoker.files import parquet, parquet_reader
from stoker.files.background import no_tick
from stoker.files.errors import refuse


@pytest.mark.parametrize("kind", KINDS)
def test_each_record_comes_once_and_in_order(tmp_path, kind):
    expected = write_corpus(tmp_path, kind)
    (tmp_path / f"part-001b.{kind}").touch()
    files = stoker.Files(tmp_path)
    assert plain(list(files)) == expected
    for chunk_bytes, wanted in [(1, 4096), (1, 3), (100, 7), (777, 1), (5000, 4096), (1 << 40, 4096)]:
        assert records_of(files, chunk_bytes, wanted) == expected
    assert records_of(pickle.loads(pickle.dumps(files))) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_reader_may_start_anywhere_and_pass_over_chunks(tmp_path, kind):
    write_shard(tmp_path / f"a.{kind}", 70)
    source = stoker.Files(tmp_path).source
    (span,) = spans_of(source, 900, wanted=1)
    every = span_chunks(source, span, 900)
    assert len(every) > 8
    for first in range(len(every) + 2):
        for step in (1, 2, 7):
            assert span_chunks(source, span, 900, first=first, step=step) == every[first::step]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chunk_bytes", [1, 900])
def test_a_reader_knows_its_end_and_holds_no_descriptor(tmp_path, kind, chunk_bytes):
    write_shard(tmp_path / f"a.{kind}", 40)
    source = stoker.Files(tmp_path).source
    (span,) = spans_of(source, chunk_bytes, wanted=1)
    count = len(span_chunks(source, span, chunk_bytes))
    before = len(os.listdir("/dev/fd"))
    reader = source.open(span, chunk_bytes, 0, no_tick)
    for number in range(count):
        assert not reader.is_past_end(number)
        assert reader.read(number) is not None
        assert len(os.listdir("/dev/fd")) == before
    assert reader.is_past_end(count)
    assert "a." + kind in source.describe(span)


@pytest.mark.parametrize("kind", ["jsonl", "txt", "tar", "parquet"])
def test_records_do_not_refer_to_their_chunk(tmp_path, kind):
    expected = write_shard(tmp_path / f"a.{kind}", 10)
    source = stoker.Files(tmp_path).source
    chunk = source.open(spans_of(source, 1 << 20)[0], 1 << 20, 0, no_tick).read(0)
    memory = np.zeros(len(chunk.data) + 1, np.uint8)
    memory[1:] = chunk.data
    view = memory[1:]  # not aligned
    view.flags.writeable = False
    records = source.parse(chunk._replace(data=view, place=pickle.loads(pickle.dumps(chunk.place))), refuse)
    memory[:] = 255
    assert plain(records) == expected


@pytest.mark.parametrize("seed", range(20))
def test_lines_of_any_length_across_any_boundary(tmp_path, seed):
    rng = random.Random(seed)
    lines = [
        "x" * rng.choice([0, 0, 1, 62, 63, 64, 65, 127, 400, 20_000]) for _ in range(rng.randrange(1, 30))
    ]
    data = rng.choice(["\n", "\r\n"]).join([*lines, "end", *[""] * rng.randrange(2)]).encode()
    for name in "a.txt", "a.txt.gz", "a.txt.zst":
        files = stoker.Files(write(tmp_path / name, data))
        found = records_of(files, rng.choice([1, 64, 65, 300, 9000]), rng.choice([1, 5, 4096]))
        assert [record["text"] for record in found] == [*lines, "end"]


def test_plain_lines_have_known_chunks_of_equal_size(tmp_path):
    write(tmp_path / "a.txt", b"123456789\n" * 1001)
    write(tmp_path / "b.txt.gz", b"1\n")
    source = stoker.Files(tmp_path).source
    spans = source.spans(1000, 4096)
    assert spans.chunks.tolist() == [1] * 11 + [-1]
    assert set(spans.size[:11].tolist()) == {910}
    assert source.spans(1000, 4).chunks.tolist() == [2, 3, 3, 3, -1]
    assert source.spans(1, 4096).chunks.sum() < 200


def test_the_boundaries_of_chunks_are_stored_format(tmp_path):
    """A saved state counts chunks, so these may change only with a new version of the format."""
    sizes = {}
    for kind in "jsonl", "jsonl.gz", "tar":
        write_shard(tmp_path / f"a.{kind}", 30)
        sizes[kind] = list(
            map(len, chunks_of(stoker.Files(tmp_path / f"a.{kind}"), 9000 if kind == "tar" else 900))
        )
    stored = stoker.Files(os.path.join(os.path.dirname(__file__), "stored.parquet"))
    sizes["parquet"] = list(map(len, chunks_of(stored, 1500)))
    assert sizes == {
        "jsonl": [5, 4, 4, 4, 4, 4, 5],
        "jsonl.gz": [6, 4, 5, 4, 6, 5],
        "tar": [5, 5, 5, 5, 5, 5],
        "parquet": [4, 4, 4, 4, 4, 4, 4, 2],
    }
    assert stored.source.identity() == {
        "format": "parquet",
        "columns": None,
        "files": 1,
        "bytes": 8751,
        "names": "b6cbc358a7757ad5",
        "contents": "6ebec61c2ef55d8f",
    }


def test_row_groups_are_spans_unless_there_are_many_files(tmp_path):
    write_shard(tmp_path / "big.parquet", 1600, row_group_size=400)
    source = stoker.Files(tmp_path).source
    assert [tuple(span) for span in spans_of(source, 1000)] == [(0, n, n + 1) for n in range(4)]
    assert [tuple(span) for span in spans_of(source, 1000, 2)] == [(0, 0, 2), (0, 2, 4)]
    assert source.describe(spans_of(source, 1000)[3]).endswith("big.parquet, row group 3")
    write_shard(tmp_path / "small.parquet", 4, row_group_size=2)
    for number in range(300):
        os.link(tmp_path / "small.parquet", tmp_path / f"small-{number}.parquet")
    files = stoker.Files(tmp_path)
    assert np.bincount(files.source.spans(1000, 4096).file).tolist() == [4] + [1] * 301
    assert len(records_of(files, 1 << 20)) == 1600 + 4 * 301


@pytest.mark.parametrize(
    "value", ["x" * 1000, "x" * 10_000, [7] * 250], ids=["string", "long string", "list"]
)
def test_a_dictionary_does_not_make_chunks_huge(tmp_path, value):
    pq.write_table(pa.table({"value": [value] * 2000}), tmp_path / "a.parquet")
    assert max(map(len, chunks_of(stoker.Files(tmp_path), 100_000))) <= 100


def test_footers_too_large_to_keep_make_larger_spans(tmp_path, monkeypatch):
    expected = write_corpus(tmp_path, "parquet", [200, 200], row_group_size=1)
    assert len(spans_of(stoker.Files(tmp_path).source, 1000)) == 400
    monkeypatch.setattr(parquet, "_HEAVY_FOOTERS", 1000)
    monkeypatch.setattr(parquet_reader, "_MOST_CACHED_BYTES", 1000)
    files = stoker.Files(tmp_path)
    assert len(spans_of(files.source, 1000)) == 128
    assert len(files.source.format._footers._cached) == 1
    assert records_of(files) == expected


def test_a_large_row_group_is_never_held_whole(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 1 << 30, 8_000_000, np.int32)
    rows = pa.ListArray.from_arrays(np.arange(0, len(tokens) + 1, 8, dtype=np.int32), tokens)
    pq.write_table(pa.table({"ids": rows}), tmp_path / "a.parquet", row_group_size=1 << 20, compression=None)
    source = stoker.Files(tmp_path).source
    (span,) = spans_of(source, 1 << 20)
    before, reader = pa.total_allocated_bytes(), source.open(span, 1 << 20, 0, no_tick)
    for number in range(0, 30, 5):
        assert 0.5 < len(reader.read(number).data) / (1 << 20) < 1.5
        assert pa.total_allocated_bytes() - before < 8 << 20
    reader.close()
