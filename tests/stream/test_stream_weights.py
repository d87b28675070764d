"""Endless streams: weights, schedules and epochs."""

from collections import Counter
from functools import partial
from itertools import islice

import pytest

import stoker
from stoker.loader import internals
from support.matrix import sampled
from support.streams import FORMATS, corpus, flat, ids, loader, ranks, steps

SOURCES = {"a": range(1000), "b": range(1000, 1300), "c": range(2000, 2005)}


def shares(samples):
    return Counter("abc"[sample // 1000] for sample in samples)


@pytest.mark.parametrize("world", [1, 3])
def test_weights_are_shares_of_the_samples_that_come_out(world):
    process = {"a": lambda records: records[::10], "b": lambda records: records * 3}
    make = partial(stoker.Stream, SOURCES, process, weights={"a": 7, "b": 2.5, "c": 0.5}, partitions=8)
    order = flat(steps(ranks(make, world, 24 // world), 100))
    for start in range(0, 2400, 240):
        found = shares(order[start : start + 240])
        assert [found[name] for name in "abc"] == pytest.approx([168, 60, 12], abs=8)


def test_a_schedule_counts_samples_over_all_ranks():
    weights = {0: {"a": 1, "b": 0, "c": 0}, 200: {"a": 0, "b": 1, "c": 0}, 400: {"a": 1, "b": 0, "c": 1}}
    order = flat(steps(ranks(partial(stoker.Stream, SOURCES, weights=weights), 2), 90))
    assert [shares(order[:200]), shares(order[200:400])] == [{"a": 200}, {"b": 200}]
    assert shares(order[400:]) == {"a": 160, "c": 160}


@sampled(kind=FORMATS, sizes=[[3], [250], [11] * 20])
def test_a_source_is_reshuffled_when_it_runs_out(tmp_path, kind, sizes):
    size = sum(sizes)
    batches = loader(stoker.Stream({"only": corpus(tmp_path, kind, sizes)}, ids, weights={"only": 1}))
    order = flat(islice(batches, 5 * size))
    counts = Counter(order)
    assert len(counts) == size
    assert 16 <= min(counts.values()) <= max(counts.values()) <= 24
    assert size < 8 or order[:size] != order[size : 2 * size]
    stats = batches.stats()
    assert (stats.sources["only"].samples, stats.as_dict()["source_only_samples"]) == (20 * size, 20 * size)
    assert 12 <= stats.sources["only"].passes <= 20
    assert f"only: {20 * size:,} samples" in str(stats)


def test_a_finite_stream_counts_its_sources_too():
    batches = loader(stoker.Stream(SOURCES))
    order = flat(batches)
    assert shares(order[:650])["b"] == pytest.approx(150, abs=60)
    assert {name: (each.samples, each.passes) for name, each in batches.stats().sources.items()} == {
        name: (len(source), 1) for name, source in SOURCES.items()
    }


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_epochs_are_stretches_of_the_endless_stream(options):
    make = partial(stoker.Stream, SOURCES, weights={"a": 2, "b": 1, "c": 1})
    order = flat(islice(loader(make()), 100))
    with loader(make(num_samples=50), **options) as epochs:
        assert len(epochs) == 13
        assert [flat(epochs), flat(epochs)] == [order[:50], order[50:100]]
        for epoch in (1, 4, 4, 0):
            epochs.set_epoch(epoch)
            assert flat(epochs) == order[50 * epoch : 50 * epoch + 50]


def test_a_pass_that_was_left_goes_on_where_the_trainer_was():
    make = partial(stoker.Stream, SOURCES, weights={"a": 2, "b": 1, "c": 1})
    with loader(make(), num_workers=2, persistent_workers=True) as left:
        left.set_epoch(0)
        first = list(islice(left, 5))
        left.close()
        assert [*first, *islice(left, 7), *islice(left, 3)] == list(islice(loader(make()), 15))


def test_all_ranks_have_equally_long_epochs():
    loaders = ranks(partial(stoker.Stream, range(1000), num_samples=100), 3)
    order = [flat(each) for each in loaders for _ in range(2)]
    assert list(map(len, order)) == [34] * 6
    assert len(set(flat(order))) == 204


@pytest.mark.parametrize(("source", "process"), [([], None), (range(50), lambda records: [])])
def test_a_source_without_samples_is_an_error(source, process):
    stream = stoker.Stream({"a": range(9), "b": source}, {"b": process}, weights={"a": 1, "b": 1})
    with pytest.raises(stoker.StokerError, match="Source 'b' gives no samples"):
        list(islice(loader(stream), 5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": {"a": 1, "b": 1}}, "Give each source a weight"),
        ({"weights": {"a": 1, "b": -1, "c": 1}}, "weight of 'b'"),
        ({"weights": {"a": 1, "b": float("nan"), "c": 1}}, "weight of 'b'"),
        ({"weights": dict.fromkeys("abc", 0)}, "above 0"),
        ({"weights": [1, 2, 3]}, "must be a dict"),
        ({"weights": {5: dict.fromkeys("abc", 1)}}, "start at sample 0"),
        ({"num_samples": 10}, "needs weights"),
        ({"process": {"d": list}}, r"process names \['d'\]"),
        ({"transform": 3}, "callable"),
        ({"partitions": 0}, "partitions"),
        ({"rank": 2, "num_replicas": 2}, "rank"),
        ({"sources": "data/*.parquet"}, "use stoker.Files"),
        ({"sources": iter([])}, "map-style dataset"),
        ({"sources": {}}, "empty"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        stoker.Stream(**{"sources": SOURCES, **arguments})


class Logged:
    def __init__(self, path):
        self.path = path

    def __call__(self, records):
        with self.path.open("a") as file:
            file.write(".")
        return ids(records)


@sampled(
    kind=["jsonl.gz", "parquet", "dataset"],
    options=[
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "device": "cpu"},
    ],
)
def test_an_epoch_goes_on_with_the_chunks_of_the_one_before(tmp_path, kind, options):
    make = partial(stoker.Stream, corpus(tmp_path / "data", kind, [3000, 500]), chunk_bytes=500)
    with loader(make(Logged(tmp_path / "calls"), num_samples=100), **options) as epochs:
        found = [flat(epochs) for _ in range(12)]
    once = loader(make(Logged(tmp_path / "once"), num_samples=1200))
    assert flat(found) == flat(once)
    assert (tmp_path / "calls").stat().st_size < (tmp_path / "once").stat().st_size + 12 * 16


def test_a_batch_that_a_framework_gives_back_after_leaving_comes_again():
    make = partial(stoker.Stream, range(400), num_samples=10**6, chunk_bytes=64)
    left, found = loader(make(), 24), []
    for _ in range(12):
        found += list(islice(left, 3))[:2]
        assert internals.give_back(left, 1)
    assert found == list(islice(loader(make(), 24), 24))
