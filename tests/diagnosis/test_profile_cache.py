"""What `stoker profile` says about a cache."""

import dataclasses
import itertools
import json
import random

import cache_datasets
import numpy as np
import pytest
import torch
from cache_datasets import DRAWS, NO_GAIN, SIDE, Crop, Decoded, Shrunk
from typer.testing import CliRunner

import stoker
from stoker.call_context import this_thread
from stoker.cli.host import Host
from stoker.cli.main import app
from stoker.cli.profile.cache_advice import CacheAdvice
from stoker.cli.profile.cache_trial import estimates


@pytest.fixture(autouse=True)
def as_in_a_job():
    """A job has its process to itself, and tidies nothing up."""
    yield
    this_thread.context = None


def advice_for(dataset, **options):
    *_, last = (
        None,
        *itertools.islice(estimates(stoker.DataLoader(dataset, **{"batch_size": 4} | options)), 3),
    )
    return last if last and last.is_worthwhile else None


def run(command, factory, *options):
    result = CliRunner().invoke(app, [command, f"{cache_datasets.__file__}:{factory}", *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def seeded_by_index(index):
    return cache_datasets.decode(index) + np.random.default_rng(index).integers(9, dtype=np.uint8)


@pytest.mark.parametrize("read", [cache_datasets.decode, seeded_by_index])
def test_a_sample_that_repeats_is_cached_whole(read):
    dataset = Decoded(read=read)
    dataset.names = stoker.SharedList("ab")
    advice = advice_for(dataset)
    assert advice.as_dict()["use"] == "cache.dataset(dataset)"
    assert advice.bytes == pytest.approx(64 * SIDE**2, rel=0.1)
    assert "cache.dataset(dataset)" in advice.as_finding().remedy


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_work_before_the_first_draw_is_found(draw):
    advice = advice_for(Decoded(Crop(draw())))
    assert (advice.as_dict()["use"], advice.first_draw["step"]) == ("cache.function(...)", "Crop")
    assert advice.first_draw["file"] == cache_datasets.__file__
    assert advice.bytes == pytest.approx(64 * SIDE**2, rel=0.1)  # before the crop


def test_only_what_is_used_after_the_draw_is_counted():
    advice = advice_for(Shrunk())
    assert advice.first_draw["code"] == "shift = random.randrange(SIDE)"
    assert advice.bytes == pytest.approx(64 * SIDE**2, rel=0.1)


def test_a_dataset_with_a_random_end_is_not_cached_whole():
    parts = [Decoded(size=200), Decoded(lambda image: image + random.randrange(9), size=200)]
    assert advice_for(torch.utils.data.ConcatDataset(parts)).first_draw


@pytest.mark.parametrize("make", NO_GAIN.values(), ids=NO_GAIN)
def test_no_advice_where_a_cache_would_not_help(make):
    assert advice_for(make()) is None


def test_no_advice_where_indices_may_not_recur():
    dataset = Decoded(read=lambda pair: cache_datasets.decode(pair[0]))
    assert advice_for(dataset, sampler=[(index, "epoch 0") for index in range(64)]) is None


def test_the_gain_counts_hits_and_the_share_that_fits():
    whole = CacheAdvice(1000, 0.010, 0.009, 0.001, bytes=1 << 30, max_bytes=2 << 30, first_draw=None)
    half = dataclasses.replace(whole, bytes=4 << 30)
    assert (whole.gain, half.gain) == pytest.approx((10 / 2, 10 / 6))
    assert "4.0 GiB, of which 50% fit the default bound of 2.0 GiB" in half.as_finding().evidence
    assert not dataclasses.replace(whole, hit_seconds=0.008).is_worthwhile


def test_the_command_gives_the_advice_as_json():
    found = json.loads(run("profile", "augmented", "--budget", "4", "--json"))["cache"]
    assert (found["use"], found["first_draw"]["step"]) == ("cache.function(...)", "Crop")
    assert found["gain"] > 2


@pytest.mark.full
def test_the_command_prints_the_advice():
    output = " ".join(run("profile", "Decoded", "--budget", "4").split())
    assert "A cache would load about" in output
    assert "cache.dataset(dataset)" in output


@pytest.mark.parametrize("factory", ["cached", pytest.param("cached_decoding", marks=pytest.mark.full)])
def test_both_commands_take_a_cached_dataset(factory):
    found = json.loads(run("profile", factory, "--budget", "3", "--json"))
    assert (found["cache"], bool(found["best"])) == (None, True)
    assert json.loads(run("verify", factory, "--batches", "12", "--json"))["ok"]


def test_no_trial_gets_hits_from_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODED_LOG", str(log := tmp_path / "log"))
    with Host(f"{cache_datasets.__file__}:cached_and_logged", builds=True) as host:
        host.wait_until_ready(60, "")
        for _ in range(2):
            log.write_text("")
            assert not host.run("profile.jobs.draws", 60, 4).error
            assert len(set(log.read_text().split())) == 32  # two of each batch
