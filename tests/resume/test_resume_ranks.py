"""Real gloo ranks under torchrun, on loopback, saving through torch.distributed.checkpoint."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support.resuming import indices
from support.torchrun import torchrun

pytestmark = pytest.mark.timeout(300)
PORTABLE = ["seeded", "mixture", "auto", "buckets", "peers"]
PER_RANK = ["unseeded", "skipping", "torch's", "own shuffle", "own draws", "stream"]
launch = partial(torchrun, Path(__file__).with_name("ranks_script.py"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def saved(folder):
    return launch("save", folder, 2)


@pytest.mark.parametrize("name", PORTABLE + PER_RANK)
def test_each_rank_resumes_with_its_own_bits(saved, name):
    for report in saved:
        assert report[name]["resumed"] == report[name]["after"] != []


def test_only_what_differs_between_ranks_names_a_rank(saved):
    for rank, report in enumerate(saved):
        for name in PORTABLE:
            assert report[name]["keys"] == ["format_version", "position"]
        for name in PER_RANK:
            assert f"rank{rank}" in report[name]["keys"]


def test_peers_get_equal_batches_and_data_parallel_ranks_other_noise(saved):
    assert saved[0]["peers"] == saved[1]["peers"]
    noise = [noise for report in saved for _, noise in report["seeded"]["after"]]
    assert len(np.unique(noise)) == np.size(noise)


@pytest.mark.parametrize("name", ["own shuffle", "own draws"])
def test_ranks_that_share_out_no_order_keep_their_own_drawn_seed(saved, name):
    assert indices(saved[0][name]["resumed"]) != indices(saved[1][name]["resumed"])


def test_one_ranks_drawn_seed_does_not_give_all_the_same_batches(saved):
    assert saved[0]["seed from one rank"] != saved[1]["seed from one rank"]


def test_another_ranks_stream_is_refused(saved):
    assert "rank differs (saved: 1, present: 0)" in saved[0]["stream"]["refusal"]


@pytest.mark.parametrize("world", [3, pytest.param(1, marks=pytest.mark.full)])
def test_another_world_size(saved, folder, world):
    reports = launch("resume", folder, world)
    for name in ("seeded", "mixture", "auto", "buckets"):
        owed = [index for report in saved for index in indices(report[name]["after"])]
        assert sorted(index for report in reports for index in indices(report[name])) == sorted(owed)
    assert all(report["peers"] == saved[0]["peers"]["after"] for report in reports)
