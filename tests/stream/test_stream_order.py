"""Which samples a `Stream` gives, and in which order."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.files.source import Spans
from stoker.stream.dealing import Deal, Piece
from stoker.stream.turns import Turns
from support.matrix import sampled
from support.streams import FORMATS, corpus, flat, ids, loader, noisy, ranks, record_of, steps, uneven_ids
from support.torch_oracle import assert_same

SHAPES = {"one file": [900], "few": [400, 0, 17, 300], "many": [9] * 70, "tiny": [1, 2]}


@sampled(kind=FORMATS, shape=SHAPES, world=[1, 2, 3], shuffle=[True, False], pairs=True)
def test_each_record_comes_once_in_full_batches(tmp_path, kind, shape, world, shuffle):
    source = corpus(tmp_path, kind, SHAPES[shape])
    by_rank = list(map(list, ranks(partial(stoker.Stream, source, ids, shuffle=shuffle), world)))
    assert sorted(flat(flat(by_rank))) == list(range(sum(SHAPES[shape])))
    assert all(len(batch) == 4 for batches in by_rank for batch in batches[:-1])
    if shape != "tiny":
        assert min(map(len, by_rank)) > 0.7 * max(map(len, by_rank))


@sampled(
    kind=FORMATS,
    options=[
        {"num_workers": 1},
        {"num_workers": 3},
        {"num_workers": "auto"},
        {"num_workers": 2, "persistent_workers": True, "prefetch_next_epoch": True},
        {"num_workers": 2, "max_buffer_bytes": 1, "prefetch_factor": 1},
        {"num_workers": 2, "seed": 5, "in_order": False},
        {"num_workers": 2, "device": "cpu", "device_transform": lambda batch: batch},
        {"device": "cpu"},
    ],
    weights=[None, {"a": 1, "b": 3}],
)
def test_the_batches_depend_on_no_option_of_the_loader(tmp_path, kind, options, weights):
    sources = {
        "a": corpus(tmp_path / "a", kind, [150, 60]),
        "b": corpus(tmp_path / "b", kind, [20] * 9, 1000),
    }
    make = partial(
        stoker.Stream, sources, uneven_ids, transform=noisy, weights=weights, num_samples=weights and 600
    )
    plain = loader(make())
    with loader(make(), **options) as other:
        first = list(other)
        assert [first, list(other)] == [list(plain), list(plain)]
    assert first != list(plain)


@pytest.mark.parametrize("kind", FORMATS)
def test_threads_give_the_same_batches(tmp_path, kind):
    make = partial(stoker.Stream, corpus(tmp_path, kind, [200, 100]), uneven_ids, transform=keyed)
    assert list(loader(make(), num_workers=3, executor="thread")) == list(loader(make()))


def keyed(number):
    return number + stoker.context().rng.random()


def test_threads_that_draw_from_a_global_generator_are_refused():
    with pytest.raises(ValueError, match="several threads share"):
        next(iter(loader(stoker.Stream(range(100), transform=noisy), num_workers=2, executor="thread")))


def test_spawned_workers_give_the_same_batches(tmp_path):
    make = partial(stoker.Stream, corpus(tmp_path, "parquet", [200, 100]), uneven_ids, transform=noisy)
    assert list(loader(make(), num_workers=1, multiprocessing_context="spawn")) == list(loader(make()))


class Subsample:
    """Draws from a private generator, from one that it makes late, and from a global one."""

    def __init__(self):
        self.rng, self.late = np.random.default_rng(), None

    def __call__(self, records):
        self.late = self.late or random.Random()
        return [each for each in records if self.rng.random() + self.late.random() + random.random() < 1.5]


def test_process_runs_under_generators_seeded_for_its_chunk():
    random.seed(0)
    before = random.getstate()
    first = list(loader(stoker.Stream(range(500), Subsample())))
    assert random.getstate() == before
    assert first == list(loader(stoker.Stream(range(500), Subsample()), num_workers=2))
    assert sorted(flat(first)) != sorted(flat(loader(stoker.Stream(range(500), Subsample(), seed=1))))


@pytest.mark.parametrize("kind", FORMATS)
def test_one_partition_without_shuffle_is_in_the_order_of_the_files(tmp_path, kind):
    stream = stoker.Stream(corpus(tmp_path, kind, [50, 200, 3]), ids, shuffle=False, partitions=1)
    assert flat(loader(stream)) == list(range(253))


@pytest.mark.filterwarnings("ignore:This is a second pass")
def test_set_epoch_chooses_the_order():
    counted, stream = loader(stoker.Stream(range(200))), stoker.Stream(range(200))
    epochs, chosen = [list(counted) for _ in range(3)], loader(stream)
    for epoch, set_epoch in [(2, chosen.set_epoch), (2, chosen.set_epoch), (1, stream.set_epoch)]:
        set_epoch(epoch)
        assert list(chosen) == epochs[epoch]


def test_a_stream_can_be_read_without_a_stoker_loader(tmp_path):
    stream = stoker.Stream(corpus(tmp_path, "jsonl.gz", [200, 100]), ids, transform=noisy)
    expected = flat(loader(stream))
    assert list(stream) == expected
    assert sorted(torch.utils.data.DataLoader(stream, None, num_workers=2)) == sorted(expected)


@sampled(kind=FORMATS, records=[30, 200], chunk_bytes=[None, 2000], pairs=True)
def test_1024_samples_in_a_row_hold_25_of_100_files(tmp_path, kind, records, chunk_bytes):
    def files(chunk):
        return [record_of(record)["file"] for record in chunk]

    order = flat(
        loader(stoker.Stream(corpus(tmp_path, kind, [records] * 100), files, chunk_bytes=chunk_bytes), 256)
    )
    classes = [len(set(order[start : start + 1024])) for start in range(0, len(order) - 1023, 256)]
    assert (np.percentile(classes, 10) if chunk_bytes else min(classes)) >= 25


SAMPLES = [
    lambda n: {
        "input_ids": np.full(700, n),
        "mask": np.full((2, 3), n % 2 == 0),
        "x": np.full(1, n, np.float16),
    },
    lambda n: {"input_ids": np.full(4, n, np.int32), "label": n},
    lambda n: (torch.arange(100)[n % 7 :: 7][:9], str(n), torch.tensor(n, dtype=torch.bfloat16)),
    lambda n: np.arange(6.0)[::-1].copy() + n,
]


@sampled(make=SAMPLES, workers=[0, 2], transform=[None, lambda sample: sample], pairs=True)
@pytest.mark.fork
def test_batches_are_what_default_collate_makes(make, workers, transform):
    stream = stoker.Stream(range(150), partial(map, make), transform=transform)
    expected = [
        torch.utils.data.default_collate(list(map(make, each))) for each in loader(stoker.Stream(range(150)))
    ]
    assert_same(list(stoker.DataLoader(stream, 4, num_workers=workers)), expected)


def test_batch_size_none_and_drop_last():
    stream = stoker.Stream(range(30))
    assert sorted(stoker.DataLoader(stream, None, num_workers=1)) == list(range(30))
    assert list(map(len, loader(stream, drop_last=True))) == [4] * 7


def test_world_sizes_that_divide_the_partitions_give_the_same_global_batches(tmp_path):
    source = corpus(tmp_path, "parquet", [300] * 5)
    make = partial(stoker.Stream, source, uneven_ids, transform=noisy, partitions=12)
    first, *others = (steps(ranks(make, world, 24 // world), 40) for world in (1, 2, 3, 12))
    assert all(other == first for other in others)


@given(st.integers(1, 24), st.integers(1, 30), st.integers(0, 99), st.integers(0, 60))
@settings(derandomize=True, deadline=None)
def test_after_any_turn_each_partition_has_been_read_with_no_gap(partitions, world, slot, count):
    turns = Turns([5] * partitions, slot, world)
    taken = [pair for rank in range(world) for pair in zip(*turns.take(rank, 0, count), strict=True)]
    totals = turns.totals(count)
    assert sorted(taken) == [(at, index) for at in range(partitions) for index in range(5, totals[at])]
    assert len(turns.partitions_of(0)) <= partitions / world + 2
    later = Turns(totals, slot + count * world, world).take(0, 0, 9)
    assert np.array_equal(later, turns.take(0, count, count + 9))


@given(st.lists(st.integers(1, 10**9), max_size=80), st.integers(1, 24), st.none() | st.integers(0, 9))
@settings(derandomize=True, deadline=None)
def test_a_deal_gives_out_each_chunk_once_and_evenly(sizes, partitions, key):
    numbers = np.arange(len(sizes))
    deal = Deal(
        Spans(numbers, numbers, numbers, np.array(sizes, np.int64), numbers * 0 - 1), partitions, 3, key
    )
    dealt = [
        [Piece(*row) for track in deal.tracks(at) for row in track.pieces.tolist()]
        for at in range(partitions)
    ]
    chunks = [(piece.span, piece.chunk(n)) for piece in flat(dealt) for n in range(piece.length(50))]
    assert sorted(chunks) == list(itertools.product(range(len(sizes)), range(50)))
    for at, pieces in enumerate(dealt):
        assert sum(sizes[span] / step for span, _, step in pieces) <= 1.25 * sum(sizes) / partitions
        assert all(
            theirs in dealt[other] for piece in pieces for other, theirs in piece.sharers(at, partitions)
        )


@pytest.mark.parametrize(("records", "world"), [(8, 2), (16, 4), (48, 8), (96, 8), (100, 3)])
def test_few_records_are_shared_out_evenly(records, world):
    counts = [len(flat(each)) for each in ranks(partial(stoker.Stream, range(records)), world)]
    assert max(counts) - min(counts) <= 1


@pytest.mark.fork
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "thread"}])
def test_a_change_in_place_reaches_no_other_sample(options):
    def mark(record):
        record["marks"].append(0)
        return record

    def process(records):
        return [each for record in records for each in [mark(record)] * 2]

    stream = stoker.Stream([{"marks": []} for _ in range(30)], process, transform=mark, num_samples=200)
    assert flat(loader(stream, **options)) == [{"marks": [0, 0]}] * 200


@sampled(
    dtype=[np.uint16, np.int32, np.int64],
    largest=[30_000, 60_000, 2**40],
    options=[{"separator": 1}, {"pad": 0, "split": False}, {"drop_last": True}],
    transform=[None, dict],
    where=lambda dtype, largest, **_: largest <= np.iinfo(dtype).max,
)
@pytest.mark.fork
def test_workers_give_the_rows_that_pack_gives(dtype, largest, options, transform):
    def process(records):
        tokens = [np.full(number % 50, largest - number, dtype) for number in records]
        examples = [
            {"input_ids": each, "labels": [-100] * len(each)} if len(each) % 3 else each for each in tokens
        ]
        return stoker.pack(examples, 64, **options)

    stream = stoker.Stream(range(600), process, transform=transform)
    assert_same(list(stoker.DataLoader(stream, 4, num_workers=1)), list(stoker.DataLoader(stream, 4)))


def test_chunks_that_are_too_small_for_their_rows_are_pointed_out(caplog):
    list(loader(stoker.Stream(range(64), lambda records: stoker.pack([records], 512, pad=0))))
    assert [record.message for record in caplog.records if "larger chunk_bytes" in record.message] != []


def test_a_spawned_worker_of_another_loader_keeps_the_rank(monkeypatch):
    monkeypatch.setattr("stoker.stream.api.group_rank", lambda: (1, 2))
    expected = torch.utils.data.DataLoader(stoker.Stream(range(99), num_replicas=2, rank=1), None)
    found = torch.utils.data.DataLoader(
        stoker.Stream(range(99)), None, num_workers=1, multiprocessing_context="spawn"
    )
    assert list(found) == list(expected)
