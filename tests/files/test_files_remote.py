"""Remote files, against an S3 server on loopback with slow and failing replies."""

import gc
import multiprocessing
import os
import pickle
import random
import time
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards import (
    KINDS,
    chunks_of,
    plain,
    records_of,
    skipping,
    span_chunks,
    spans_of,
    write_corpus,
    write_shard,
)

import stoker
from stoker.files import remote
from stoker.files.background import no_tick
from support.s3_server import ENVIRONMENT, S3Server

pytest.importorskip("s3fs")
pytestmark = pytest.mark.foreign_resources  # fsspec keeps its event loop and its connections


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3"), page_size=100) as server:
        yield server


@pytest.fixture
def server(running_server, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0.001,) * 5)
    running_server.latency = 0
    running_server.heal()
    return running_server


@pytest.fixture
def bucket(server):
    folder = server.folder / f"bucket-{len(os.listdir(server.folder))}"
    folder.mkdir()
    return folder


@pytest.fixture
def on_s3(server, bucket):
    def files(pattern="", **options):
        made = stoker.Files(
            f"s3://{bucket.name}/{pattern}", storage_options=server.storage_options, **options
        )
        server.requests.clear()
        return made

    return files


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_on_s3_has_the_same_identity_and_chunks(bucket, on_s3, kind):
    expected = write_corpus(bucket / "my data", kind)
    (bucket / "my data" / "_SUCCESS").touch()
    local = stoker.Files(bucket)
    for pattern in (
        "",
        "my data",
        "my data/*",
        f"*/part-{{000..003}}.{kind}",
        f"my data/part-{{000..003}}.{kind}",
    ):
        assert on_s3(pattern).source.identity() == local.source.identity()
    files = on_s3()
    assert files.source.is_remote
    assert chunks_of(files, 3000) == chunks_of(local, 3000)
    assert plain(list(files)) == expected
    if kind in ("jsonl", "tar"):
        assert [files[number] for number in (0, 40, -1)] == [expected[number] for number in (0, 40, -1)]


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "tar", "parquet"])
def test_each_byte_is_fetched_once_in_few_requests(server, bucket, on_s3, kind):
    expected = write_shard(bucket / f"a.{kind}", 500, longest=40_000, row_group_size=300)
    size, files = (bucket / f"a.{kind}").stat().st_size, on_s3()
    assert records_of(files, 1 << 20, wanted=1) == expected
    assert size <= server.bytes_sent < 1.02 * size
    assert len(server.requests) <= 5 + size / (1 << 20)
    (span,) = spans_of(files.source, 300_000, 1)
    local = span_chunks(stoker.Files(bucket).source, span, 300_000)
    assert span_chunks(files.source, span, 300_000, first=25, step=3) == local[25::3]


@pytest.mark.parametrize("rows", [500, 1 << 20])
def test_only_the_wanted_columns_are_fetched(server, bucket, on_s3, rows):
    rng = np.random.default_rng(0)
    table = pa.table({name: rng.integers(0, 1 << 62, 400_000 if rows > 500 else 40_000) for name in "abcde"})
    pq.write_table(table, bucket / "a.parquet", row_group_size=rows * 8)
    files = on_s3(columns=["d", "b"])
    assert list(files) == table.select(["d", "b"]).to_pylist()
    assert server.bytes_sent < 0.45 * (bucket / "a.parquet").stat().st_size


def test_many_small_files_take_one_request_each(server, bucket, on_s3):
    write_shard(bucket / "000.parquet", 2, longest=200_000, row_group_size=1)
    for number in range(1, 260):
        os.link(bucket / "000.parquet", bucket / f"{number:03}.parquet")
    server.requests.clear()
    stoker.Files(f"s3://{bucket.name}/{{000..259}}.parquet", storage_options=server.storage_options)
    assert [request.method for request in server.requests] == ["LIST"] * 3
    source = on_s3().source
    for span in spans_of(source, 1000)[:10]:
        assert len(span_chunks(source, span, 1000)) == 2
    assert len(server.requests) == 10


def test_requests_are_concurrent(server, bucket, on_s3):
    write_corpus(bucket, "parquet", [3] * 30)
    server.latency, start = 0.2, time.monotonic()
    source = on_s3("part-{000..029}.parquet").source
    source.identity()
    source.spans(1000, 4096)
    assert time.monotonic() - start < 4  # one after another, each of the three would take six seconds


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "tar", "parquet"])
def test_a_reader_fetches_when_it_is_opened_and_keeps_ahead(server, bucket, on_s3, kind):
    def wait_for(count):
        deadline = time.monotonic() + 10
        while server.bytes_sent < count:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    write_shard(bucket / f"a.{kind}", 1000, longest=40_000, row_group_size=10)
    source = on_s3().source
    (span,) = spans_of(source, 1 << 20, 1)
    reader = source.open(span, 1 << 20, 0, no_tick)
    wait_for(1 << 20)
    time.sleep(0.1)
    assert server.bytes_sent < 5 << 20
    opening = server.bytes_sent
    reader.read(0)
    wait_for(opening + (1 << 20))
    reader.close()
    source.open(span, 1 << 20, 0, no_tick).close()


@pytest.mark.parametrize("kind", ["jsonl", "txt.zst", "tar", "parquet"])
def test_failures_that_pass_change_nothing(server, bucket, on_s3, kind):
    expected = write_corpus(bucket, kind)
    server.fail(500, "reset", method="LIST")
    files = on_s3()
    faults = [500, 503, "reset", "cut", "short"]
    random.Random(kind).shuffle(faults)
    server.fail(*faults[:2], None, None, *faults[2:])
    assert skipping(files, 3000) == (expected, [])


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "tar", "parquet"])
def test_failures_that_last_are_raised_and_never_skipped(server, bucket, on_s3, kind):
    write_shard(bucket / f"a.{kind}", 50)
    source = on_s3().source
    (span,) = spans_of(source, 1000, 1)
    expected = span_chunks(source, span, 1000)[2]
    server.fail(*[500] * 6)
    reader = source.open(span, 1000, 2, no_tick)
    with pytest.raises(OSError, match=f"Cannot read s3://{bucket.name}/a.{kind} in 6 attempts"):
        reader.read(2)
    assert plain(source.parse(reader.read(2), None)) == expected
    reader.close()


def test_a_reply_that_never_comes(server, bucket, on_s3, monkeypatch):
    expected = write_corpus(bucket, "tar")
    files = on_s3()
    monkeypatch.setattr(remote, "REQUEST_SECONDS", 0.5)
    server.fail("stall")
    assert list(files) == expected


def test_lasting_refusals_are_not_tried_again(server, bucket, on_s3):
    write_shard(bucket / "a.parquet", 5)
    files = on_s3()
    server.fail(403)
    with pytest.raises(PermissionError, match="a.parquet"):
        skipping(files)
    (bucket / "a.parquet").unlink()
    with pytest.raises(FileNotFoundError, match="a.parquet"):
        skipping(files)
    assert len(server.requests) == 2
    for pattern in "*.tar", "a.tar", "folder/":
        with pytest.raises(FileNotFoundError, match=bucket.name):
            on_s3(pattern)


@pytest.mark.parametrize("change", [1, -1, -3000])
def test_a_file_that_changes_after_the_listing(bucket, on_s3, change):
    write_shard(bucket / "a.txt", 50)
    files = on_s3()
    os.truncate(bucket / "a.txt", (bucket / "a.txt").stat().st_size + change)
    with pytest.raises(OSError, match="a.txt has changed"):
        span_chunks(files.source, spans_of(files.source, 1000)[-1], 1000)


def test_an_index_follows_a_rewrite(bucket, on_s3):
    for middle, count in (b"y", 1), (b"\n", 2):
        (bucket / "a.txt").write_bytes(b"x" * 10_000 + middle + b"x" * 10_000)
        assert len(on_s3()) == count


def test_http_and_secrets(server, bucket):
    expected = write_corpus(bucket, "tar")
    host = server.endpoint.removeprefix("http://")
    files = stoker.Files(f"http://user:hunter2@{host}/{bucket.name}/part-{{000..003}}.tar?signature=hunter2")
    assert list(files) == expected
    assert files.source.identity() == stoker.Files(bucket).source.identity()
    shown = repr(files) + files.source.describe(spans_of(files.source, 1000)[0])
    for status, count in (403, 1), (500, 6):
        server.fail(*[status] * count)
        with pytest.raises(OSError, match="part-000.tar") as caught:
            records_of(files)
        shown += "".join(traceback.format_exception(caught.value))
    with pytest.raises(FileNotFoundError) as caught:
        stoker.Files(files._files[0].path.replace("part", "none"))
    assert "hunter2" not in shown + "".join(traceback.format_exception(caught.value))
    assert remote.Remote("s3://a", {"nested": {"token": "hunter2"}})._redacted("bad hunter2") == "bad ***"


def read_in_child(files, expected):
    gc.collect()
    assert records_of(files, 3000) == expected


@pytest.mark.parametrize("kind", ["jsonl.zst", "parquet"])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_children_read_while_their_parent_does(server, bucket, on_s3, kind):
    expected = write_corpus(bucket, kind)
    files = on_s3()
    assert records_of(files) == expected
    children = [
        multiprocessing.get_context("fork").Process(target=read_in_child, args=(copy, expected))
        for copy in (files, pickle.loads(pickle.dumps(files)))
    ]
    for child in children:
        child.start()
    assert records_of(files) == expected
    for child in children:
        child.join(30)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0]
    assert records_of(files) == expected
