"""Bad records, failing functions and dying workers under a `Stream`."""

import gzip
import os
import signal
import time
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

import stoker
from stoker.loader.shared import LoaderState
from support.matrix import sampled
from support.resizing import RandomAutoscaler
from support.streams import FORMATS, corpus, flat, ids, loader, noisy, uneven_ids
from support.torch_oracle import assert_same


class Once:
    """Calls `strike` the first time that any process meets one of `numbers`."""

    def __init__(self, folder, strike, numbers, function):
        self.folder, self.strike, self.numbers, self.function = folder, strike, numbers, function

    def __call__(self, value):
        for number in self.numbers & set(ids(value) if isinstance(value, list) else [value]):
            if not (self.folder / str(number)).exists():
                (self.folder / str(number)).touch()
                self.strike()
        return self.function(value)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(100)


@sampled(kind=FORMATS, place=["process", "transform"], strike=[die, hang])
def test_a_dead_or_stuck_worker_changes_no_batch(tmp_path, kind, place, strike):
    functions = {"process": ids, "transform": noisy}
    make = partial(stoker.Stream, corpus(tmp_path / "data", kind, [500, 100]), chunk_bytes=200)
    faulty = functions | {place: Once(tmp_path, strike, {20, 470}, functions[place])}
    batches = loader(make(**faulty), num_workers=2, sample_timeout=0.2 if strike is hang else None)
    assert list(batches) == list(loader(make(**functions)))
    assert batches.stats().restarts >= 2


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet"])
def test_workers_that_come_and_go_change_no_batch(tmp_path, monkeypatch, kind):
    make = partial(
        stoker.Stream, corpus(tmp_path, kind, [900, 300]), uneven_ids, transform=noisy, chunk_bytes=300
    )
    scaler = RandomAutoscaler(0)
    monkeypatch.setattr(LoaderState, "autoscaler", lambda *_: scaler)
    assert list(loader(make(), 16, num_workers="auto")) == list(loader(make(), 16))


def refuse_7(number):
    if number % 100 == 7:
        raise KeyError(number)
    return number


def die_at_7(number):
    return die() if number % 100 == 7 else number


@sampled(
    workers=[0, 2],
    transform=[refuse_7, die_at_7],
    on_error=["skip", "replace"],
    where=lambda workers, transform, **_: workers or transform is refuse_7,
)
def test_a_bad_sample_still_counts_in_the_position(workers, transform, on_error):
    options = {"num_workers": workers, "on_error": on_error, "max_retries": 0}
    whole = list(loader(stoker.Stream(range(200))))
    first, resumed = (loader(stoker.Stream(range(200), transform=transform), **options) for _ in range(2))
    found = list(islice(first, 30))
    resumed.load_state_dict(first.state_dict())
    found += resumed
    assert list(map(set, found)) == [set(batch) - {7, 107} for batch in whole]
    assert len(flat(found)) == (198 if on_error == "skip" else 200)
    assert [bad.index.startswith("a sample from indices") for bad in resumed.errors] == [True, True]


def large(number):
    return np.full(20_000, refuse_7(number)), number


@sampled(workers=[0, 1], on_error=["skip", "replace"], pairs=True)
def test_large_samples_are_collated_around_bad_ones(workers, on_error):
    stream = stoker.Stream(range(200), transform=large)
    expected = map(torch.utils.data.default_collate, loader(stream, on_error=on_error))
    assert_same(list(stoker.DataLoader(stream, 4, num_workers=workers, on_error=on_error)), list(expected))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_raised_is_still_owed(tmp_path, workers):
    source = corpus(tmp_path, "jsonl", [100])
    failing, found = loader(stoker.Stream(source, ids, transform=refuse_7), num_workers=workers), []
    with pytest.raises(KeyError, match="a sample from .*part-00000.jsonl"):
        found.extend(failing)
    mended = loader(stoker.Stream(source, ids))
    mended.load_state_dict(failing.state_dict())
    assert [*found, *mended] == list(loader(stoker.Stream(source, ids)))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_an_error_in_process_ends_the_pass_at_the_same_batch_with_any_workers(tmp_path, on_error):
    source, found = corpus(tmp_path, "jsonl.gz", [900]), [[], []]
    stream = stoker.Stream(
        source, lambda records: [1 // (number - 800) for number in ids(records)], chunk_bytes=400
    )
    for workers, batches in zip((0, 2), found, strict=True):
        with pytest.raises(ZeroDivisionError, match=r"chunk \d+ of .*part-00000.jsonl.gz"):
            batches.extend(loader(stream, num_workers=workers, on_error=on_error))
    assert found[0] == found[1] != []


@sampled(workers=[0, 2], suffix=["", ".gz"], pairs=True)
def test_a_bad_line_is_named_or_skipped(tmp_path, workers, suffix):
    data = b"".join(b"{oops\n" if number in (150, 299) else b"%d\n" % number for number in range(300))
    (tmp_path / f"a.jsonl{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    stream = stoker.Stream(stoker.Files(tmp_path))
    with pytest.raises(ValueError, match=r"a\.jsonl.*line (151|300)"):
        list(loader(stream, num_workers=workers))
    skipping = loader(stream, num_workers=workers, on_error="skip")
    assert sorted(flat(skipping)) == [number for number in range(299) if number != 150]
    assert sorted(bad.index[-3:] for bad in skipping.errors) == ["151", "300"]
    with pytest.raises(ValueError, match="more than max_errors=1"):
        list(loader(stream, num_workers=workers, on_error="skip", max_errors=1))


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet", "tar"])
def test_a_truncated_file_is_named_or_skipped(tmp_path, kind):
    corpus(tmp_path, kind, [300, 300])
    path = tmp_path / f"part-00001.{kind}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=path.name):
        list(loader(stoker.Stream(stoker.Files(tmp_path), ids)))
    skipping = loader(stoker.Stream(stoker.Files(tmp_path), ids), on_error="skip")
    found = sorted(flat(skipping))
    assert (found, len(skipping.errors)) == (list(range(len(found))), 1)
    assert 300 <= len(found) < 600


class Holey:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        return refuse_7(index)


def test_a_bad_record_of_a_dataset_is_named_or_skipped():
    with pytest.raises(KeyError, match="index (10)?7 of source 'data'"):
        list(loader(stoker.Stream(Holey())))
    assert len(flat(loader(stoker.Stream(Holey()), on_error="skip"))) == 118


def test_a_process_that_returns_one_sample_is_told_so():
    with pytest.raises(TypeError, match="use transform="):
        list(loader(stoker.Stream(range(9), lambda records: {"input_ids": records})))


class Stateful:
    def __call__(self, value):
        return value

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_options_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="keep nothing between calls"):
        loader(stoker.Stream(range(9), Stateful()))
    with pytest.raises(ValueError, match="concurrency"):
        loader(stoker.Stream(range(9)), concurrency=2)
