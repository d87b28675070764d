"""Files as people have them give the records of clean ones."""

import datetime
import gzip
import json
import random
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards import compressed, jsonl, members_of, plain, records_of, tar, write, write_shard

import stoker

BOM = b"\xef\xbb\xbf"
VALUES = [{"text": "é\u2028\x85\r\n", "n": n} for n in range(30)] + [None, 3, "", [1.5]]
LINE_VARIANTS = {
    "mark": lambda data: BOM + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "no final newline": lambda data: data[:-1],
    "all": lambda data: BOM + data[:-1].replace(b"\n", b"\r\n"),
}
JSON_VARIANTS = {
    **LINE_VARIANTS,
    "blank lines": lambda data: BOM + b"\n" + data.replace(b"\n", b"\n\n \t\r\n"),
}


def check(path, expected):
    files = stoker.Files(path)
    assert records_of(files, 1) == records_of(files, 200) == list(files) == expected
    if path.suffix.lower() in (".jsonl", ".txt", ".tar"):
        assert [files[number] for number in range(len(files))] == expected


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.json.gz", "A.NDJSON.ZST"])
@pytest.mark.parametrize("variant", JSON_VARIANTS)
def test_json_lines(tmp_path, name, variant):
    check(write(tmp_path / name, JSON_VARIANTS[variant](jsonl(VALUES))), VALUES)


@pytest.mark.parametrize("name", ["a.txt", "A.TXT.GZ"])
@pytest.mark.parametrize("variant", LINE_VARIANTS)
def test_text(tmp_path, name, variant):
    lines = ["", " a ", "", "b\rc\u2028d\x0ce\x85", "\ufeffkept", "z"] * 9
    data = "".join(line + "\n" for line in lines).encode()
    check(write(tmp_path / name, LINE_VARIANTS[variant](data)), [{"text": line} for line in lines])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.txt.gz", "a.txt.zst", "a.tar", "a.tgz"])
def test_a_shard_of_nothing(tmp_path, name):
    check(write(tmp_path / name, b""), [])
    check(write(tmp_path / name, tar([]) if name in ("a.tar", "a.tgz") else BOM), [])


def test_whatever_pythons_json_writes_is_read_as_it_reads_it(tmp_path):
    values = [
        2**64,
        -(2**63) - 1,
        10**40,
        float("nan"),
        [float("inf"), -float("inf")],
        "\ud800",
        -0.0,
        5e-324,
    ]
    values += [random.Random(seed).uniform(-1e30, 1e30) for seed in range(200)]
    lines = [*map(json.dumps, values), "1e999", '{"a": 1, "a": 2}', "1.0", "-0"]
    found = list(stoker.Files(write(tmp_path / "a.jsonl", "\n".join(lines).encode())))
    assert repr(found) == repr([json.loads(line) for line in lines])


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst"])
def test_concatenated_frames(tmp_path, name):
    data = jsonl(VALUES * 300)
    frames = [compressed(part, name) for part in (data[:7], b"", data[7:200_001], data[200_001:])]
    # Padding, and the frame that pzstd puts before each of its own.
    filler = bytes(70_000) if name.endswith("gz") else b"\x50\x2a\x4d\x18\x04\0\0\0abcd"
    (tmp_path / name).write_bytes(filler.join(frames) + filler)
    assert list(stoker.Files(tmp_path)) == VALUES * 300


def test_compressions_may_be_mixed_and_a_format_may_be_given(tmp_path):
    write(tmp_path / "a", b"1\n")
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"2\n"))
    assert list(stoker.Files(tmp_path, "jsonl")) == [1, 2]
    assert list(stoker.Files(tmp_path, "text")) == [{"text": "1"}, {"text": "2"}]


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type = kind
    return info


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("name", ["a.tar", "A.TAR.GZ"])
def test_tar_with_folders_long_names_and_additions(tmp_path, format, name):
    long = "d" * 90 + "/v1.2/é" + "e" * 80
    members = [
        special("v1.2", tarfile.DIRTYPE),
        ("__meta__/a.json", b"{}"),
        ("README", b"no dot"),
        ("v1.2/._a.JPG", b"fork"),
        ("v1.2/a.JPG", b"image"),
        ("v1.2/._a.seg.png", b"fork"),
        ("v1.2/.DS_Store", b"store"),
        ("v1.2/a.seg.png", b""),
        special("latest", tarfile.SYMTYPE),
        ("__MACOSX/v1.2/a.jpg", b"fork"),
        (long + ".txt", b"x" * 512),
        ("v1.2/a.jpg", b"again"),
    ]
    expected = [
        {"__key__": "v1.2/a", "jpg": b"image", "seg.png": b""},
        {"__key__": long, "txt": b"x" * 512},
        {"__key__": "v1.2/a", "jpg": b"again"},
    ]
    check(write(tmp_path / name, tar(members, format)), expected)


def test_concatenated_tars(tmp_path):
    records = [{"__key__": str(n), "bin": bytes(n * 512)} for n in range(22)]
    check(write(tmp_path / "a.tar", b"".join(tar(members_of([record])) for record in records)), records)


@pytest.mark.foreign_resources
def test_tar_as_webdataset_writes_and_reads_it(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    path = str(tmp_path / "a.tar")
    with webdataset.TarWriter(path) as writer:
        for n in range(20):
            writer.write({"__key__": f"./x/{n}", "cls": n, "Left.txt": "é" * n, "json": {"n": n}})
    theirs = webdataset.WebDataset(path, shardshuffle=False)
    expected = [
        {k: v for k, v in record.items() if k not in ("__url__", "__local_path__")} for record in theirs
    ]
    check(tmp_path / "a.tar", expected)


NUMBER_LISTS = [[1, 2], None, [], [3, None], [4]]
COLUMNS = {
    "int": pa.array([1, None, 2**62, 0, -1]),
    "text": pa.array(["é", None, "", "b", "b"]),
    "category": pa.array(["a", "b", "a", None, "a"]).dictionary_encode(),
    "time": pa.array([datetime.datetime(2020, 1, 2)] * 5),
    "image": pa.array([{"bytes": b"\0", "path": None}, None] * 2 + [None]),
    "words": pa.array([["a"], None, [], [None], ["b", "c"]]),
    "flags": pa.array([[True], None, [], [None], [False]]),
    "map": pa.array([[("a", 1)], None, [], [], [("b", 2)]], pa.map_(pa.string(), pa.int8())),
    "ids": pa.array(NUMBER_LISTS, pa.list_(pa.uint16())),
    "ids.large": pa.array(NUMBER_LISTS, pa.large_list(pa.float32())),
    "fixed": pa.array([[1, 2], [3, None], [5, 6], [7, 8], [9, 0]], pa.list_(pa.int8(), 2)),
    "nested": pa.array([NUMBER_LISTS, None, [], [[5]], [None]], pa.list_(pa.list_(pa.int64()))),
    "struct": pa.array([{"ids": ids, "n": 1} for ids in NUMBER_LISTS[:4]] + [None]),
}


@pytest.mark.parametrize("chunk_bytes", [1, 500, 1 << 20])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "data_page_version": "2.0"}])
def test_parquet_values_are_pyarrows(tmp_path, chunk_bytes, options):
    pq.write_table(
        pa.concat_tables([pa.table(COLUMNS)] * 7), tmp_path / "A.PARQUET", row_group_size=13, **options
    )
    expected = pq.read_table(tmp_path / "A.PARQUET").to_pylist()
    assert records_of(stoker.Files(tmp_path), chunk_bytes) == expected
    picked = records_of(stoker.Files(tmp_path, columns=("struct", "ids", "int")), chunk_bytes)
    assert [list(row.items()) for row in picked] == [
        [(name, row[name]) for name in ("struct", "ids", "int")] for row in expected
    ]


def test_a_list_of_numbers_is_a_writable_array(tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "a.parquet")
    first, null, empty, holds_null, last = stoker.Files(tmp_path)
    arrays = [first["ids"], empty["ids"], first["ids.large"], first["fixed"], first["nested"][0]]
    assert [array.dtype for array in arrays] == [np.uint16, np.uint16, np.float32, np.int8, np.int64]
    assert null["ids"] is None
    assert holds_null["ids"] == [3, None]
    assert type(first["flags"]) is type(first["words"]) is list
    for array in [*arrays, first["struct"]["ids"]]:
        array[:] = 9
    assert last["ids"].tolist() == [4]


def test_a_folder_as_spark_or_the_hub_leaves_it(tmp_path):
    expected = write_shard(tmp_path / "lang=en" / "part-0.snappy.parquet", 5)
    expected += write_shard(tmp_path / "lang=fr" / "part-0.parquet.gzip", 5)
    pq.write_table(pa.table({}), tmp_path / "no-columns.parquet")
    for name in "_SUCCESS", "_metadata", ".part-0.parquet.crc", "README.md", "dataset_info.json":
        (tmp_path / name).write_text("{}")
    assert plain(list(stoker.Files(tmp_path, columns=["text", "ids"]))) == expected
