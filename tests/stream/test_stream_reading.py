"""How much a `Stream` reads, measured by an S3 server on loopback, which is also slow and fails."""

import shutil
from functools import partial
from itertools import islice

import pytest

import stoker
from stoker.files import remote
from stoker.stream import reading
from support.matrix import sampled
from support.s3_server import ENVIRONMENT, S3Server
from support.streams import FORMATS, corpus, flat, ids, loader, noisy, ranks, uneven_ids

pytest.importorskip("s3fs")
pytestmark = [pytest.mark.foreign_resources, pytest.mark.fork]  # fsspec keeps its event loop


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0.001,) * 3)
    running.latency = 0
    running.heal()
    return running


@pytest.fixture
def bucket(server):
    folder = server.folder / f"bucket-{len(list(server.folder.iterdir()))}"
    yield folder
    for file in folder.iterdir():
        shutil.rmtree(file) if file.is_dir() else file.unlink()


def on_s3(server, bucket):
    return stoker.Files(f"s3://{bucket.name}/", storage_options=server.storage_options)


@sampled(kind=FORMATS[:-1], options=[{}, {"num_workers": 2}, {"num_workers": 2, "executor": "thread"}])
def test_slow_and_failing_replies_change_no_batch(server, bucket, kind, options):
    make = partial(stoker.Stream, process=uneven_ids, transform=None if "executor" in options else noisy)
    expected = list(loader(make(corpus(bucket, kind, [300, 20, 0, 100]))))
    batches = loader(make(on_s3(server, bucket)), **options)
    batches.state_dict()
    server.latency = 0.005
    server.fail(503, None, None, "reset", None, None, "cut", None, None, 500)
    assert list(batches) == expected


def test_a_state_from_local_files_goes_on_from_s3(server, bucket):
    local = loader(stoker.Stream(corpus(bucket, "parquet", [300, 200]), ids))
    batches = iter(local)
    list(islice(batches, 50))
    resumed = loader(stoker.Stream(on_s3(server, bucket), ids), num_workers=1)
    resumed.load_state_dict(local.state_dict())
    assert list(resumed) == list(batches)


def test_a_server_that_stays_down_is_an_error_and_no_skipped_record(server, bucket):
    expected = list(loader(stoker.Stream(corpus(bucket, "tar", [200]), ids)))
    batches = loader(stoker.Stream(on_s3(server, bucket), ids), on_error="skip", num_workers=1)
    batches.state_dict()
    server.fail(*[503] * 1000)
    with pytest.raises(OSError, match="part-00000.tar"):
        list(batches)
    server.heal()
    batches.load_state_dict(batches.state_dict())
    assert list(batches) == expected


@sampled(
    kind=["jsonl.gz", "tar"], sizes=[[3000], [500] * 5, [50] * 40], world=[1, 2], workers=[0, 3], pairs=True
)
def test_a_rank_reads_each_file_once_in_a_pass(server, bucket, kind, sizes, world, workers):
    corpus(bucket, kind, sizes)
    size = sum(file.stat().st_size for file in bucket.iterdir())
    make, found = partial(stoker.Stream, on_s3(server, bucket), ids, chunk_bytes=3000), []
    for batches in ranks(make, world, 50, num_workers=workers):
        batches.state_dict()
        server.requests.clear()
        found += flat(batches)
        assert server.bytes_sent <= size * (0.6 if world == 2 and len(sizes) == 40 else 1)
    assert sorted(found) == list(range(sum(sizes)))


def test_a_partition_that_falls_far_behind_gets_its_own_reader(server, bucket, monkeypatch):
    def process(records):
        return ids(records) * (400 if records[0]["id"] == 0 else 1)

    expected = list(loader(stoker.Stream(corpus(bucket, "jsonl.gz", [3000]), process, chunk_bytes=300), 50))
    monkeypatch.setattr(reading, "_BEHIND_BYTES", 1)
    batches = loader(stoker.Stream(on_s3(server, bucket), process, chunk_bytes=300), 50, num_workers=2)
    batches.state_dict()
    server.requests.clear()
    assert list(batches) == expected
    assert server.bytes_sent == 2 * (bucket / "part-00000.jsonl.gz").stat().st_size
