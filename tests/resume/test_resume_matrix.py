"""Restore at every step, and compare the rest with the unbroken run."""

import pytest

from support.matrix import sampled
from support.resuming import (
    DATASETS,
    MAPS,
    ORDERS,
    RANDOMNESS,
    STREAMS,
    Case,
    check_every_step,
    check_lag,
    check_second_checkpoint,
    unbroken,
)

CREWS = {
    "none": {},
    "one": {"num_workers": 1},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "thread": {"num_workers": 1, "executor": "thread"},
    "threads": {"num_workers": 3, "executor": "thread", "persistent_workers": True},
}


def case_for(data, randomness, crew, **fields):
    return Case(data, "shuffle" if data in MAPS else "sequential", randomness, CREWS[crew], **fields)


def can_share(data, crew, **_):
    return crew != "threads" or data == "map"


@pytest.mark.parametrize("randomness", RANDOMNESS)
@pytest.mark.parametrize("order", ORDERS)
def test_every_sampler_without_workers(order, randomness):
    check_every_step(Case("map", order, randomness))


@sampled(order=ORDERS, randomness=RANDOMNESS, size=[7, 8])
def test_every_sampler_when_it_is_read_ahead(order, randomness, size):
    check_every_step(Case("map", order, randomness, CREWS["threads"], size), prefetch_factor=1)


@sampled(
    order=["weighted", "distributed", "stateful sampler"], randomness=RANDOMNESS, crew=["two", "persistent"]
)
def test_samplers_with_processes(order, randomness, crew):
    check_every_step(Case("map", order, randomness, CREWS[crew]))


@pytest.mark.parametrize("randomness", RANDOMNESS)
@pytest.mark.parametrize("crew", ["none", "thread"])
@pytest.mark.parametrize("data", DATASETS)
def test_every_dataset_in_the_trainers_process(data, randomness, crew):
    check_every_step(case_for(data, randomness, crew))


@sampled(data=DATASETS, randomness=RANDOMNESS, crew=["two", "persistent"])
def test_every_dataset_with_processes(data, randomness, crew):
    check_every_step(case_for(data, randomness, crew))


@sampled(
    data=list(STREAMS)[1:],
    every=[1, 2, None],
    crew=["none", "persistent"],
    # What that dataset carries from one pass to the next is in its state alone.
    where=lambda data, every, **_: every or data != "stateful stream",
)
def test_snapshot_every_n_steps(data, every, crew):
    check_every_step(case_for(data, "neither", crew), snapshot_every_n_steps=every)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [2, 5, 6])
@pytest.mark.parametrize("data", ["stateful map", "stateful stream", "own iterator"])
def test_the_last_batch_may_be_full_short_or_dropped(data, size, drop_last):
    check_every_step(case_for(data, "neither", "none", size=size), drop_last=drop_last)


@sampled(randomness=RANDOMNESS, crew=["none", "persistent", "threads"])
def test_concurrency(randomness, crew):
    check_every_step(case_for("map", randomness, crew), concurrency=3)


@sampled(
    data=["map", "stateful map", "stream", "stateful stream"],
    randomness=["seed", "neither"],
    crew=["none", "persistent"],
)
def test_behind_a_device(data, randomness, crew):
    check_every_step(case_for(data, randomness, crew), device="cpu")


@sampled(data=["map", "stateful map", "stream", "stateful iterator"], crew=["none", "persistent"])
def test_a_batch_that_raised_is_owed_until_the_next_is_asked_for(data, crew):
    case = case_for(data, "neither", crew, bad=(3,))
    assert "raised" in unbroken(case, 1)[0][0]
    check_every_step(case)


@sampled(on_error=["skip", "replace"], order=["shuffle", "unbatched", "drawing"], randomness=RANDOMNESS)
def test_bad_samples_are_handled_alike_after_a_resume(on_error, order, randomness):
    check_every_step(Case("map", order, randomness, bad=(3,)), on_error=on_error)


@sampled(data=DATASETS, crew=["none", "persistent"])
def test_a_second_checkpoint_right_after_a_resume(data, crew):
    check_second_checkpoint(case_for(data, "neither", crew))


@pytest.mark.parametrize("order", ORDERS)
def test_a_second_checkpoint_with_every_sampler(order):
    check_second_checkpoint(Case("map", order, "generator"))


@sampled(data=DATASETS, randomness=["seed", "neither"], crew=["none", "two", "threads"], where=can_share)
def test_lag(data, randomness, crew):
    check_lag(case_for(data, randomness, crew))


@pytest.mark.parametrize("order", ["weighted", "mixture", "stateful batch sampler", "sampler iterator"])
def test_lag_with_samplers(order):
    check_lag(Case("map", order, "generator"))
