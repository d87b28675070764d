"""Resuming a `Stream`: at any step, on any world size, and with other weights or sources."""

import json
import shutil
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

import stoker
from support.matrix import sampled
from support.streams import FORMATS, corpus, flat, ids, loader, noisy, ranks, steps, uneven_ids


def maker(folder, kind, weights=None, **options):
    sources = {"a": corpus(folder / "a", kind, [130, 40]), "b": corpus(folder / "b", kind, [9] * 8, 1000)}
    options |= {"weights": {"a": 1, "b": 2}, "num_samples": 250} if weights else {}
    return partial(stoker.Stream, sources, uneven_ids, transform=noisy, **options)


def two_epochs(batches):
    """Each batch, with the state after it."""
    for epoch in range(batches.epoch, 2):
        batches.set_epoch(epoch)
        for batch in batches:
            yield batch, batches.state_dict()
        yield None, batches.state_dict()


@sampled(kind=FORMATS, weights=[False, True], shard=[(0, 1), (1, 2), (2, 3)], drop_last=[False, True])
def test_a_resume_at_any_step_gives_the_rest(tmp_path, kind, weights, shard, drop_last):
    make = maker(tmp_path, kind, weights, rank=shard[0], num_replicas=shard[1], partitions=4)
    points = list(two_epochs(loader(make(), 12, drop_last=drop_last)))
    for step, (_, state) in enumerate(points):
        resumed = loader(make(), 12, drop_last=drop_last)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        later = list(two_epochs(resumed))
        assert [batch for batch, _ in later if batch] == [batch for batch, _ in points[step + 1 :] if batch]
        assert later[-1:] == points[step + 1 :][-1:]


@pytest.mark.parametrize("weights", [False, True])
def test_the_state_does_not_show_the_workers(tmp_path, weights):
    make = maker(tmp_path, "jsonl.gz", weights)
    points = list(two_epochs(loader(make())))
    assert list(two_epochs(loader(make(), num_workers=2))) == points
    ahead = loader(make(), num_workers=2)
    ahead.set_epoch(0)
    list(islice(ahead, 30))
    assert ahead.state_dict(lag=9) == points[20][1]
    assert {tuple(state) for _, state in points} == {tuple(loader(make()).state_dict())}


@sampled(kind=FORMATS, weights=[False, True], worlds=[(1, 4), (2, 8), (4, 1), (2, 2)])
def test_dividing_world_sizes_go_on_with_the_same_global_batches(tmp_path, kind, weights, worlds):
    source = corpus(tmp_path, kind, [500, 500, 700])
    make = partial(stoker.Stream, source, uneven_ids, transform=noisy, num_samples=5000 if weights else None)
    before, after = worlds
    expected, first = steps(ranks(make, before, 16 // before), 60), ranks(make, before, 16 // before)
    for done in (0, 25):
        steps(first, done)
        assert steps(ranks(make, after, 16 // after, first[-1].state_dict()), 60 - done) == expected[done:]


@sampled(kind=FORMATS, worlds=[(2, 3, 5), (1, 11, 2), (3, 7, 7), (5, 1, 3)], shuffle=[True, False])
def test_on_any_world_size_each_sample_comes_once(tmp_path, kind, worlds, shuffle):
    make = partial(stoker.Stream, corpus(tmp_path, kind, [500, 300, 100]), uneven_ids, shuffle=shuffle)
    seen, state = [], None
    for world, size, count in zip(worlds, (5, 3, 4), (9, 7, None), strict=True):
        loaders = ranks(make, world, size, state)
        seen, state = seen + flat(steps(loaders, count)), loaders[world // 2].state_dict()
    assert sorted(seen) == uneven_ids([{"id": number} for number in range(900)])


@sampled(world=[1, 2, 3, 4], later=[1, 3, 8], kind=["jsonl.gz", "dataset"])
def test_after_partitions_have_run_out_only_shared_ones_refuse_another_world(tmp_path, world, later, kind):
    def process(records):
        return [
            4 * number + part for number in ids(records) for part in range(4 if number < 40 else number >= 70)
        ]

    make = partial(stoker.Stream, corpus(tmp_path, kind, [35] * 4), process, partitions=4, chunk_bytes=1000)
    expected = steps(ranks(make, world, 7))
    for done in range(1, len(expected), 2):
        first = ranks(make, world, 7)
        steps(first, done)
        for state in [each.state_dict() for each in first if each.batches_done == done]:
            assert steps(ranks(make, world, 7, state)) == expected[done:]
            try:
                second = ranks(make, later, 2, state, num_workers=int(done == 5))
                found = flat(steps(second, 1))
                if (last := max(second, key=lambda each: each.batches_done)).batches_done:
                    found += flat(steps(ranks(make, later, 5, last.state_dict())))
            except stoker.StateMismatch as error:
                assert "only on 3 ranks" in str(error)
            else:
                assert sorted(found) == sorted(flat(expected[done:]))


class Counted:
    def __init__(self):
        self.calls = 0

    def __call__(self, records):
        self.calls += 1
        return ids(records)


@sampled(kind=FORMATS, sizes=[[6000], [100] * 60], weights=[False, True])
def test_a_resume_redoes_only_the_open_chunks(tmp_path, kind, sizes, weights):
    options = {"chunk_bytes": 8000 if kind == "tar" else 500, "num_samples": 10**6 if weights else None}
    make = partial(stoker.Stream, corpus(tmp_path, kind, sizes), **options)
    first, process = loader(make(ids), 50), Counted()
    batches = iter(first)
    list(islice(batches, 300 if weights else 100))
    resumed = loader(make(process), 8)
    resumed.load_state_dict(first.state_dict())
    assert next(iter(resumed)) == next(batches)[:8]
    assert process.calls <= 8 * 4 * 2  # a partition may be at the end of its window


def test_each_source_goes_on_when_weights_and_sources_change():
    sources = {"a": range(1000), "b": range(1000, 2000), "c": range(2000, 3000)}
    seen, state = [], None
    for world, weights in [(2, {"a": 1, "b": 1}), (3, {"c": 3, "b": 1}), (1, {"a": 1, "b": 2, "c": 1})]:
        make = partial(stoker.Stream, {name: sources[name] for name in weights}, weights=weights)
        loaders = ranks(make, world, 24 // world, state)
        samples, state = flat(steps(loaders, 20)), loaders[0].state_dict()
        found, total = Counter("abc"[sample // 1000] for sample in samples), sum(weights.values())
        assert found == pytest.approx({name: 480 * each / total for name, each in weights.items()}, abs=12)
        seen += samples
    assert len(set(seen)) == len(seen)


def saved(stream, count=10):
    batches = loader(stream)
    iterator = iter(batches)
    list(islice(iterator, count))
    return batches.state_dict(), list(iterator)


def test_a_corpus_that_was_moved_is_the_same(tmp_path):
    state, rest = saved(stoker.Stream(corpus(tmp_path / "old", "jsonl", [90, 90]), ids))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    resumed = loader(stoker.Stream(stoker.Files(tmp_path / "new"), ids))
    resumed.load_state_dict(state)
    assert list(resumed) == rest


@pytest.mark.parametrize("change", ["added", "longer", "edited"])
def test_changed_files_are_refused(tmp_path, change):
    state, _ = saved(stoker.Stream(corpus(tmp_path, "jsonl", [90, 90]), ids))
    data = (tmp_path / "part-00001.jsonl").read_bytes()
    edits = {"added": data, "longer": data + data, "edited": data.replace(b"x", b"y")}
    (tmp_path / f"part-0000{2 if change == 'added' else 1}.jsonl").write_bytes(edits[change])
    resumed = loader(stoker.Stream(stoker.Files(tmp_path), ids))
    with pytest.raises(stoker.StateMismatch, match="source 'data' differs"):
        resumed.load_state_dict(state)
    with pytest.warns(UserWarning, match="not be exact"):
        resumed.load_state_dict(state, strict=False)
    assert len(flat(resumed)) == (180 if change == "edited" else 270)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"shuffle": False},
        {"chunk_bytes": 99},
        {"partitions": 3},
        {"num_samples": 50},
        {"sources": {"other": range(200)}},
        {"sources": range(201)},
        {"sources": range(200)[::-1]},
    ],
)
def test_other_arguments_are_refused(change):
    state, _ = saved(stoker.Stream(range(200)))
    with pytest.raises(stoker.StateMismatch):
        loader(stoker.Stream(**{"sources": range(200), **change})).load_state_dict(state)


def test_a_load_adopts_the_partitions():
    state, rest = saved(stoker.Stream(range(200), partitions=5))
    resumed = loader(stoker.Stream(range(200)))
    resumed.load_state_dict(state)
    assert (resumed.dataset.partitions, resumed.epoch, resumed.batches_done) == (5, 0, 10)
    assert list(resumed) == rest


@pytest.mark.parametrize("workers", [0, 1])
def test_a_process_that_gives_other_samples_is_noticed(workers):
    state, _ = saved(stoker.Stream(range(400)))
    resumed = loader(stoker.Stream(range(400), lambda records: records[1:]), num_workers=workers)
    resumed.load_state_dict(state)
    with pytest.raises(stoker.StateMismatch, match="`process` have changed"):
        next(iter(resumed))


def test_a_state_of_another_kind_of_dataset_is_refused():
    plain, stream = stoker.DataLoader(range(9)), loader(stoker.Stream(range(9)))
    for one, other in [(plain, stream), (stream, plain)]:
        with pytest.raises(stoker.StateMismatch, match="dataset kind"):
            one.load_state_dict(other.state_dict())


@pytest.mark.full
def test_the_state_of_many_ranks_and_sources_is_small():
    sources = {str(number): range(10**9) for number in range(10)}
    make = partial(stoker.Stream, sources, weights=dict.fromkeys(sources, 1), partitions=512, chunk_bytes=64)
    first, resumed = loader(make(), 5120), loader(make(), 5120)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(state := first.state_dict())
    assert len(json.dumps(state)) < 50_000
    assert next(iter(resumed)) == next(batches)


STORED = Path(__file__).with_name("states_v2.json")


def stored_streams(folder):
    for kind in ("jsonl", "tar", "dataset"):
        for weights in (False, True):
            yield (
                f"{kind}, weights={weights}",
                maker(folder / kind, kind, weights, rank=1, num_replicas=3, partitions=4),
            )


def test_stored_states_go_on_with_the_stored_batches(tmp_path):
    stored = json.loads(STORED.read_text())
    for name, make in stored_streams(tmp_path):
        resumed = loader(make())
        resumed.load_state_dict(stored[name]["state"])
        assert flat(resumed) == pytest.approx(flat(stored[name]["rest"]), abs=1e-9)  # `sum` rounds by version


def write_stored_states(folder):
    """Only for a new version of the format, and under a new name: the stored states must go on loading."""
    stored = {}
    for name, make in stored_streams(folder):
        first = loader(make())
        batches = iter(first)
        list(islice(batches, 7))
        stored[name] = {"state": first.state_dict(), "rest": list(batches)}
    STORED.write_text(json.dumps(stored) + "\n")
