"""States that were saved by each format version go on with the same items, and damaged ones are refused."""

import json

import numpy as np
import pytest
from pipeline_parts import Cursor, Packer, noisy, resumed, run_with_states, with_group
from stored_chains import CHAINS, FOLDER, SINCE_VERSION_2

from stoker import Pipeline, StateMismatch
from stoker.state.serialize import serialize_plain

SAMPLES = {version: json.loads((FOLDER / f"version-{version}.json").read_text()) for version in (1, 2)}
KEY = "pipeline_rank_0"


@pytest.mark.parametrize(("version", "name"), [(v, name) for v, found in SAMPLES.items() for name in found])
def test_a_stored_state_goes_on_and_can_be_saved_again(version, name):
    build, order = (CHAINS | SINCE_VERSION_2)[name], sorted if "unordered" in name else list
    for sample in SAMPLES[version][name]:
        assert sample["state"]["format_version"] == version
        items, states = run_with_states(resumed(build, sample["state"]))
        assert order(items) == order(sample["rest"])
        for received, state in enumerate(states[:2]):
            assert state["format_version"] == 2
            assert order(resumed(build, state)) == order(items[received:])


def test_every_chain_has_its_samples():
    assert (list(SAMPLES[1]), list(SAMPLES[2])) == (list(CHAINS), [*CHAINS, *SINCE_VERSION_2])


def test_a_long_chain_of_version_1():
    def build():
        return Pipeline(Cursor(20), 3).map(noisy).apply(Packer()).map_batches(with_group, 3).window(2, 3)

    sample = json.loads((FOLDER / "version-1-long-chain.json").read_text())
    assert list(resumed(build, sample["state"])) == sample["rest"]


def test_a_replay_is_checked_against_a_digest_of_version_1():
    pipeline = Pipeline(iter(range(1, 10)), seed=1).map(noisy)
    pipeline.load_state_dict(SAMPLES[1]["replayed"][1]["state"])
    with pytest.raises(StateMismatch, match="digest"):
        list(pipeline)


def damaged_states(state):
    head, *parts = state[KEY]
    fields, deep = json.loads(head[9:]), []
    for _ in range(5000):
        deep = [deep]
    leaves = [[deep], [[head, 5], *parts], [[head, np.zeros(3)], *parts], [head], [head, *parts[::-1]], parts]
    changes = [
        {"position": None},
        {"position": fields["position"]["upstream"]},
        {"received": "1"},
        {"epoch": []},
    ]
    leaves += [[serialize_plain(fields | change).text, *parts] for change in changes]
    return [None, {}, {"format_version": 2}, *({**state, KEY: leaf} for leaf in [*leaves, 5, "text", []])]


def test_a_damaged_state_is_a_mismatch_or_a_warning():
    build = CHAINS["apply"]
    items, states = run_with_states(build())
    for state in damaged_states(states[3]):
        pipeline = build()
        with pytest.raises(StateMismatch):
            pipeline.load_state_dict(state)
        with pytest.warns(UserWarning, match="strict=False"):
            pipeline.load_state_dict(state, strict=False)
        assert list(pipeline) == items
