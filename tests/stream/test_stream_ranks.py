"""A `Stream` on real gloo ranks: saved on two, and resumed on others."""

from functools import partial
from pathlib import Path

import pytest

import stoker
from support.streams import corpus, flat
from support.torchrun import torchrun

pytestmark = pytest.mark.timeout(300)
launch = partial(torchrun, Path(__file__).with_name("stream_ranks_script.py"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    corpus(folder / "data", "jsonl.gz", [700] * 10)
    return folder


@pytest.fixture(scope="module")
def saved(folder):
    return launch("save", folder, 2)


def global_batches(reports, name, part):
    return [sorted(flat(step)) for step in zip(*(report[name][part] for report in reports), strict=True)]


@pytest.mark.parametrize("world", [pytest.param(1, marks=pytest.mark.full), 3, 4])
def test_another_world_size_goes_on_from_the_other_ranks_hints(saved, folder, world):
    resumed = launch("resume", folder, world)
    before, after = global_batches(saved, "finite", "before"), global_batches(resumed, "finite", "after")
    assert sorted(map(int, flat(before + after))) == list(range(7000))
    for name in ("finite", "endless"):
        if world != 3:
            assert global_batches(resumed, name, "after")[:20] == global_batches(saved, name, "after")
        # From the start of the pass it would be 30 chunks for each of the 16 partitions.
        assert sum(report[name]["redone"] for report in resumed) <= 16 * 12


def test_a_finite_stream_on_several_ranks_needs_uneven():
    with pytest.raises(ValueError, match="uneven="):
        stoker.DataLoader(stoker.Stream(range(9), num_replicas=2, rank=0))
