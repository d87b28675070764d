"""Bad data is an error that names the file and the place, and skipping it keeps the good records."""

import gzip
import os
import pickle
import random
import re
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards import compressed, records_of, skipping, span_chunks, spans_of, tar, write, write_shard

import stoker
from stoker.files import errors, lines


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(errors, "MAX_RECORD_BYTES", 1 << 20)
    monkeypatch.setattr(errors, "MAX_DISCARD_BYTES", 8 << 20)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("bad", [b'{"a": 1', b"1 2", b'"\xff"', b"\0\0", b"[" * 100_000], ids=range(5))
def test_a_bad_line(tmp_path, name, bad):
    files = stoker.Files(write(tmp_path / name, b"1\n\n" * 200 + bad + b"\n2\n"))
    records, (message,) = skipping(files, 100)
    assert records == [1] * 200 + [2]
    assert message.startswith(f"{tmp_path / name}, line 401: ")
    with pytest.raises(ValueError, match="line 401") as caught:
        list(files)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, stoker.StokerError)
    assert str(copy) == message


def test_lines_are_counted_only_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_MOST_COUNTED_LOCAL", 3 << 20)
    half = (b"x" * 999 + b"\n") * 2500 + b"\xff\n"
    records, messages = skipping(stoker.Files(write(tmp_path / "a.txt", half * 2)), 100_000)
    assert len(records) == 5000
    assert "line 2501: it is not UTF-8" in messages[0]
    assert "the line at byte 5000002: " in messages[1]


def test_utf16_is_named(tmp_path):
    with pytest.raises(ValueError, match="line 1: the file is UTF-16"):
        list(stoker.Files(write(tmp_path / "a.jsonl", "1\n".encode("utf-16"))))


@pytest.mark.parametrize("kind", ["jsonl.gz", "txt.gz", "txt.zst", "tar", "tgz", "tar.zst", "parquet"])
def test_a_cut_anywhere_is_reported_once(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    expected = write_shard(path, 40, longest=20_000)
    data = path.read_bytes()
    size = len(data.rstrip(b"\0")) if kind == "tar" else len(data)
    rng, kept = random.Random(0), []
    for cut in [1, size - 1, *(rng.randrange(1, size) for _ in range(8)), *range(512, 30 * 512, 512)]:
        path.write_bytes(data[:cut])
        records, (message,) = skipping(stoker.Files(path), rng.choice([1, 30_000]))
        assert records == expected[: len(records)]
        assert re.match(rf"{re.escape(str(path))}, (line|record|byte|its footer).*truncated", message)
        kept.append(len(records))
    assert kind == "parquet" or max(kept) > 20


def test_a_tar_with_no_end_blocks_is_truncated(tmp_path):
    files = stoker.Files(write(tmp_path / "a.tar", tar([("a.txt", b"1"), ("b.txt", b"2")])[:2048]))
    records, (message,) = skipping(files)
    assert [record["__key__"] for record in records] == ["a"]  # "b" may have had another member
    assert "record 'b', byte 2048: the file is truncated" in message
    with pytest.raises(ValueError, match="a.tar, record 'b', byte 2048"):
        len(files)


@pytest.mark.parametrize("damage", [b"garbage", bytes(512), bytes(2048)], ids=["header", "zeros", "members"])
def test_a_damaged_tar_header_is_not_the_end(tmp_path, damage):
    data = bytearray(tar([(f"{n}.txt", b"x") for n in range(9)]))
    data[4096 : 4096 + len(damage)] = damage
    records, (message,) = skipping(stoker.Files(write(tmp_path / "a.tar", data)))
    assert len(records) == 3
    assert "byte 4096: a tar header is damaged" in message


def test_tar_records_that_cannot_be_given(tmp_path):
    link = tarfile.TarInfo("c.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "a.jpg"
    members = [("a.jpg", b"1"), ("b.jpg", b"1"), ("b.JPG", b"2"), link, ("c.cls", b"1"), ("d.jpg", b"1")]
    files = stoker.Files(write(tmp_path / "a.tar", tar(members)))
    records, (twice, linked) = skipping(files)
    assert [record["__key__"] for record in records] == ["a", "d"]
    assert "record 'b' at byte 1024: it has two members" in twice
    assert "c.jpg is a link" in linked
    with pytest.raises(ValueError, match="two members"):
        files[1]


@pytest.mark.parametrize("kind", ["jsonl.gz", "jsonl.zst", "tar", "tgz", "parquet"])
def test_random_damage_raises_nothing_else_and_moves_no_chunk(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    write_shard(path, 60)
    data = path.read_bytes()
    for seed in range(40):
        rng, damaged = random.Random(seed), bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        source = stoker.Files(path).source
        for span in spans_of(source, 2000, 1):
            every = span_chunks(source, span, 2000, lambda place, error: None)
            assert span_chunks(source, span, 2000, lambda place, error: None, 3, 4) == every[3::4]


def test_gzip_with_a_wrong_checksum_or_garbage_after_it(tmp_path):
    data = gzip.compress(b"1\n")
    for damaged in data[:-8] + bytes(4) + data[-4:], data + b"garbage", bytes(100):
        (tmp_path / "a.jsonl.gz").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"a.jsonl.gz, line \d: the gzip data is damaged"):
            list(stoker.Files(tmp_path))


def test_a_damaged_row_group_loses_no_other(tmp_path):
    path = tmp_path / "a.parquet"
    expected = write_shard(path, 48)
    with open(path, "r+b") as file:
        file.seek(pq.read_metadata(path).row_group(1).column(0).data_page_offset)
        file.write(b"\xff" * 30)
    records, (message,) = skipping(stoker.Files(path))
    assert records == expected[:16] + expected[32:]
    assert "a.parquet, row group 1, rows 16 to 31: the data is damaged" in message


def test_bad_utf8_in_parquet(tmp_path):
    pq.write_table(
        pa.table({"text": pa.array([b"a", b"\xff", b"c"]).view(pa.string())}), tmp_path / "a.parquet"
    )
    records, (message,) = skipping(stoker.Files(tmp_path))
    assert records == [{"text": "a"}, {"text": "c"}]
    assert "a.parquet, row 1: " in message


@pytest.mark.parametrize("others", [1, 300])
def test_a_missing_column_is_never_skipped(tmp_path, others):
    write_shard(tmp_path / "a.parquet", 1)
    for number in range(1, others):
        os.link(tmp_path / "a.parquet", tmp_path / f"c{number}.parquet")
    pq.write_table(pa.table({"txt": ["a"]}), tmp_path / "b.parquet")
    files = stoker.Files(tmp_path, columns=["text"])
    with pytest.raises(ValueError, match=r"b.parquet has no column 'text'. Its columns are \['txt'\]"):
        files.source.spans(1000, 4096) if others == 1 else skipping(files)


@pytest.mark.parametrize("kind", ["txt", "txt.gz", "tar", "tgz", "parquet"])
@pytest.mark.parametrize("chunk_bytes", [100_000, 1 << 30])
def test_a_record_over_the_limit_is_refused_alone(tmp_path, small_limits, kind, chunk_bytes):
    path, texts = tmp_path / f"a.{kind}", ["a", "x" * (3 << 19), "c"]
    if kind == "parquet":
        pq.write_table(pa.table({"text": texts}), path)
    elif "txt" in kind:
        write(path, "\n".join(texts).encode())
    else:
        write(path, tar([(f"{text[0]}.text", text.encode()) for text in texts]))
    records, (message,) = skipping(stoker.Files(path), chunk_bytes)
    assert [record["text"] for record in records] in (["a", "c"], [b"a", b"c"])
    assert re.search("(line 2|record 'x' at byte 1024|row 1): the .* limit of 1 MiB", message)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl.zst", "a.tgz", "header.tgz"])
def test_a_bomb_is_refused_within_bounded_memory(tmp_path, small_limits, name):
    path = tmp_path / name
    if name == "a.txt":
        path.touch()
        os.truncate(path, 1 << 30)
    else:
        info = tarfile.TarInfo("a.bin")
        info.size, info.type = 4 << 30, tarfile.XHDTYPE if "header" in name else tarfile.REGTYPE
        header = compressed(info.tobuf(tarfile.GNU_FORMAT), name) if name.endswith("tgz") else b""
        path.write_bytes(header + compressed(bytes(8 << 20), name) * 512)
    files = stoker.Files(path)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}, .*(limit of 1 MiB|too large)"):
            records_of(files, 100_000)
        assert name == "a.txt" or skipping(files)[0] == []
        assert tracemalloc.get_traced_memory()[1] < (20 if "header" in name else 6) << 20
    finally:
        tracemalloc.stop()
