"""The real `datasets` library, on local files."""

import asyncio
import itertools
import json
import logging
import os
import random
import signal
import threading

import pytest
import torch

import stoker
from support.matrix import sampled
from support.resuming import through_json

pytestmark = pytest.mark.foreign_resources
SHARDS, ROWS = 3, 4
CREWS = {"none": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(SHARDS):
        rows = [json.dumps({"id": shard * ROWS + row}) for row in range(ROWS)]
        (folder / f"{shard}.jsonl").write_text("\n".join(rows))
    files = sorted(map(str, folder.iterdir()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        datasets = pytest.importorskip("datasets")
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield lambda streaming=True: datasets.load_dataset(
            "json", data_files=files, split="train", streaming=streaming, cache_dir=str(folder / "cache")
        )


def ids(batches, count=None):
    return [batch["id"].tolist() for batch in itertools.islice(batches, count)]


def check_resumes(build, stride=1):
    """From steps of epoch 1, through a second checkpoint at once and one a batch later, into epoch 2."""
    with build() as loader:
        loader.set_epoch(1)
        states, expected = [through_json(loader.state_dict())], []
        for batch in loader:
            expected += ids([batch])
            states.append(through_json(loader.state_dict()))
        loader.set_epoch(2)
        following = ids(loader)
    for done in range(1, len(states), stride):
        with build() as loader:
            loader.load_state_dict(states[done])
            loader.load_state_dict(loader.state_dict())
            iterator = iter(loader)
            seen = ids(iterator, 1)
            if seen:
                loader.load_state_dict(through_json(loader.state_dict()))
                seen += ids(loader)
            assert seen == expected[done:]
            loader.set_epoch(2)
            assert ids(loader) == following
    return expected, following


@sampled(crew=CREWS)
def test_a_map_style_dataset(load, crew):
    dataset = load(streaming=False).with_format("torch")
    check_resumes(lambda: stoker.DataLoader(dataset, 3, shuffle=True, seed=0, **CREWS[crew]), stride=2)


SHAPES = {
    "plain": lambda stream: stream,
    "filtered": lambda stream: stream.filter(lambda row: row["id"] % 5),
    "mapped": lambda stream: stream.map(lambda rows: rows, batched=True, batch_size=3),
}


@sampled(shape=SHAPES, crew=CREWS)
def test_a_stream_resumes_from_its_own_state(load, shape, crew, caplog):
    expected, _ = check_resumes(lambda: stoker.DataLoader(SHAPES[shape](load()), 2, **CREWS[crew]), stride=2)
    kept = [row for row in range(SHARDS * ROWS) if shape != "filtered" or row % 5]
    assert sorted(itertools.chain(*expected)) == kept


@pytest.mark.parametrize("crew", ["none", "persistent"])
def test_a_loaded_state_does_not_stick_to_later_passes(load, crew):
    with stoker.DataLoader(load(), 2, **CREWS[crew]) as loader:
        whole = ids(loader)
        ids(loader, 2)
        loader.load_state_dict(loader.state_dict())
        assert [ids(loader) for _ in range(3)] == [whole[2:], whole, whole]


def test_surplus_workers_yield_nothing(load):
    expected, _ = check_resumes(lambda: stoker.DataLoader(load(), 4, num_workers=SHARDS + 1), stride=3)
    assert len(expected) == SHARDS


@sampled(crew=CREWS, every=["auto", None])
def test_a_shuffled_stream_is_replayed(load, crew, every, recwarn):
    def build():
        stream = load().shuffle(seed=0, buffer_size=3)
        return stoker.DataLoader(stream, 2, snapshot_every_n_steps=every, **CREWS[crew])

    expected, following = check_resumes(build, stride=3)
    assert expected != following
    assert any("snapshot_every_n_steps=None" in str(each.message) for each in recwarn) == (every == "auto")


def test_snapshots_of_a_shuffled_stream_are_refused(load):
    with pytest.raises(ValueError, match="snapshot_every_n_steps=None"):
        stoker.DataLoader(load().shuffle(seed=0).map(dict), snapshot_every_n_steps=1)


def test_the_streams_own_set_epoch_reaches_persistent_workers_and_is_saved(load):
    def build(crew):
        return stoker.DataLoader(load().shuffle(seed=0), 2, snapshot_every_n_steps=None, **CREWS[crew])

    with build("persistent") as loader, build("two") as fresh:
        first = ids(loader)
        loader.dataset.set_epoch(1)
        fresh.dataset.set_epoch(1)
        expected = ids(fresh)
        assert ids(loader, 2) == expected[:2] != first[:2]
        state = loader.state_dict()
    with build("persistent") as loader:
        loader.load_state_dict(state)
        assert ids(loader) == expected[2:]


def rows(first, count, shards=4, column="id"):
    import datasets

    return datasets.Dataset.from_dict({column: range(first, first + count)}).to_iterable_dataset(shards)


def concatenated(*streams, axis=0):
    import datasets

    return datasets.concatenate_datasets(list(streams or (rows(0, 6, 3), rows(100, 14))), axis=axis)


def interleaved(*streams, **options):
    import datasets

    return datasets.interleave_datasets(list(streams), **options)


class OneAfterAnother(torch.utils.data.IterableDataset):
    """Its state holds that of a stream that has not been read yet."""

    def __init__(self, *streams):
        self.streams, self.at, self.start = streams, 0, 0

    def set_epoch(self, epoch):
        for stream in self.streams:
            stream.set_epoch(epoch)

    def __iter__(self):
        start, self.start = self.start, 0
        for at in range(start, len(self.streams)):
            self.at = at
            yield from self.streams[at]

    def state_dict(self):
        return {"at": self.at, "streams": [stream.state_dict() for stream in self.streams]}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]
        for stream, saved in zip(self.streams, state["streams"], strict=True):
            stream.load_state_dict(saved)


JOINED = {
    "rows": concatenated,
    "columns": lambda: concatenated(concatenated(), rows(0, 20, column="other"), axis=1),
    "interleaved": lambda: interleaved(concatenated(), concatenated(rows(200, 8), rows(300, 8))),
    "wrapped": lambda: OneAfterAnother(concatenated(), concatenated(rows(200, 4), rows(300, 8))),
}


def rests(build, epoch=0):
    """Pairs of what an unbroken run and a resumed one give after each batch."""
    with build() as loader:
        loader.set_epoch(epoch)
        batches, states = [], []
        for batch in loader:
            batches.append(batch)
            states.append((through_json(loader.state_dict()), random.getstate()))
    with build() as loader:
        for done, (state, trainers) in enumerate(states, 1):
            loader.load_state_dict(state)
            random.setstate(trainers)
            yield batches[done:], list(loader)


@pytest.mark.parametrize("shape", JOINED)
@pytest.mark.parametrize("epoch", [0, 1])
def test_joined_streams_are_sought_on_workers(shape, epoch, caplog):
    def build():
        return stoker.DataLoader(JOINED[shape](), 4, num_workers=2, collate_fn=list, snapshot_every_n_steps=1)

    with caplog.at_level(logging.INFO, "stoker"):
        for unbroken, resumed in rests(build, epoch):
            assert resumed == unbroken
    assert "batches again" not in caplog.text


def test_a_killed_worker_goes_on_in_a_concatenation(tmp_path):
    def die_once(batch):
        if 112 in batch["id"] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    expected = ids(torch.utils.data.DataLoader(concatenated(), 2, num_workers=2))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "batch_transform": die_once}
    with stoker.DataLoader(concatenated(), 2, **options) as loader:
        assert ids(loader) == expected
    assert (tmp_path / "died").exists()


def jitter(row):
    return {"id": row["id"] + random.random()}


def jitter_all(batch):
    return {"id": [each + random.random() for each in batch["id"]]}


class PrivateJitter:
    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, row):
        return {"id": row["id"] + self.rng.random()}


def jittered_rows(shards):
    for shard in shards:
        yield from (jitter({"id": shard * 10 + row}) for row in range(3))


def generated():
    import datasets

    return datasets.IterableDataset.from_generator(jittered_rows, gen_kwargs={"shards": list(range(6))})


def mostly_the_first(make):
    import datasets

    features = datasets.Features({"id": datasets.Value("float64")})
    streams = (each.map(make(), features=features) for each in (rows(0, 20), rows(100, 8)))
    return interleaved(*streams, probabilities=[0.85, 0.15], seed=0)


SHUFFLED = {
    "map": lambda: rows(0, 24, 8).map(jitter),
    "formatted": lambda: rows(0, 24, 8).with_format("numpy").map(jitter),
    "filter": lambda: rows(0, 32, 8).filter(lambda _: random.random() < 0.7).map(jitter),
    "private": lambda: rows(0, 24, 8).map(PrivateJitter()),
    "generator": generated,
}
AHEAD = {
    "interleaved": lambda: mostly_the_first(lambda: jitter),
    "private": lambda: mostly_the_first(PrivateJitter),
    "batched": lambda: rows(0, 24).map(jitter_all, batched=True, batch_size=7),
}


@sampled(shape=SHUFFLED, crew=["none", "two"], seed=[None, 0])
def test_draws_before_a_shuffle_resume(shape, crew, seed):
    def build():
        stream = SHUFFLED[shape]().shuffle(seed=0, buffer_size=4)
        options = {"collate_fn": list, "seed": seed, "snapshot_every_n_steps": None}
        return stoker.DataLoader(stream, 4, **options, **CREWS[crew])

    for unbroken, resumed in rests(build):
        assert resumed == unbroken


@sampled(shape=AHEAD, reader=["none", "two", "pipeline"], seed=[None, 0])
def test_random_samples_that_were_made_ahead_resume(shape, reader, seed):
    def build():
        if reader == "pipeline":
            return stoker.Pipeline(AHEAD[shape](), seed=seed).batch(3)
        return stoker.DataLoader(AHEAD[shape](), 3, collate_fn=list, seed=seed, **CREWS[reader])

    for unbroken, resumed in rests(build):
        assert resumed == unbroken


def test_a_random_collator_does_not_cost_the_seek():
    mapped = []

    def build():
        stream = rows(0, 40).map(lambda batch: mapped.extend(batch["id"]) or {}, batched=True, batch_size=2)
        options = {"seed": 0, "snapshot_every_n_steps": 1}
        return stoker.DataLoader(stream, 2, collate_fn=lambda batch: list(map(jitter, batch)), **options)

    with build() as loader, build() as resumed:
        batches = iter(loader)
        list(itertools.islice(batches, 15))
        state, expected = loader.state_dict(), list(batches)
        mapped.clear()
        resumed.load_state_dict(state)
        assert list(resumed) == expected
    assert 10 not in mapped


def test_reading_in_turn_keeps_torchs_order_and_leaves_other_readers_their_threads():
    threads = set()
    stream = rows(0, 24, 8).map(lambda _: threads.add((threading.get_ident(), random.random())[0]) or {})
    stream = stream.shuffle(seed=0, buffer_size=4)
    with stoker.DataLoader(stream, 4) as loader:
        batches = ids(loader)
    assert threads == {threading.get_ident()}
    threads.clear()
    assert batches == ids(torch.utils.data.DataLoader(stream, 4))
    assert threading.get_ident() not in threads


def test_a_map_that_does_not_draw_keeps_the_librarys_threads():
    threads = []
    stream = rows(0, 24, 8).map(lambda _: threads.append(threading.get_ident()) or {})
    with stoker.DataLoader(stream.shuffle(seed=0, buffer_size=4), 4) as loader:
        assert len(ids(loader)) == 6
    assert threads.count(threading.get_ident()) == 1


def test_an_async_map_before_a_shuffle_runs_under_an_event_loop():
    async def same(row):
        return row

    async def read():
        with stoker.DataLoader(stream, 4) as loader:
            return ids(loader)

    stream = rows(0, 16).map(same).shuffle(seed=0, buffer_size=4)
    assert asyncio.run(read()) == ids(torch.utils.data.DataLoader(stream, 4))
