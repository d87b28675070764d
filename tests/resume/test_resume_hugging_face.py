"""The real `datasets` library, on local files."""

import itertools
import json

import pytest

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
