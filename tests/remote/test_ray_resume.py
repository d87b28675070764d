"""The local resume checks, on Ray."""

import pytest

import stoker
from remote.parts import ON_RAY
from support import resuming
from support.matrix import sampled
from support.other_rank import beside_a_rank_with
from support.resuming import DATASETS, MAPS, RANDOMNESS, Case

pytestmark = ON_RAY


def case_for(data, randomness, executor, persistent=False, **fields):
    options = {"num_workers": 2, "executor": executor, "persistent_workers": persistent}
    return Case(data, "shuffle" if data in MAPS else "sequential", randomness, options, **fields)


@sampled(data=DATASETS, randomness=RANDOMNESS, persistent=[False, True])
def test_every_step(warm, data, randomness, persistent):
    resuming.check_every_step(case_for(data, randomness, warm, persistent))


@sampled(order=["distributed", "stateful sampler"], randomness=["seed", "neither"])
def test_samplers(warm, order, randomness):
    resuming.check_every_step(Case("map", order, randomness), num_workers=2, executor=warm)


@sampled(data=["map", "stateful stream"], check=[resuming.check_second_checkpoint, resuming.check_lag])
def test_second_checkpoints_and_lag(warm, data, check):
    check(case_for(data, "neither", warm))


def test_free_order(warm):
    resuming.check_free_order(case_for("map", "seed", warm))


@sampled(on_error=["raise", "skip", "replace"])
def test_bad_samples(warm, on_error):
    resuming.check_every_step(case_for("map", "seed", warm, bad=(3,)), on_error=on_error, stride=3)


@pytest.mark.parametrize("saved_on_ray", [False, True])
@sampled(data=["map", "stateful map", "stream", "stateful stream"], randomness=["seed", "neither"])
def test_a_checkpoint_moves_between_local_and_remote_workers(warm, data, randomness, saved_on_ray):
    cases = [case_for(data, randomness, executor) for executor in ("process", warm)]
    expected, points = resuming.unbroken(cases[saved_on_ray])
    for point in points[2::4]:
        resuming.check_point(cases[not saved_on_ray], point, expected)


@pytest.mark.full
def test_on_new_actors(cluster):
    resuming.check_every_step(case_for("stateful stream", "neither", cluster), epochs=2, stride=3)


def test_a_resumed_rank_loads_its_padding_on_ray(warm):
    def make():
        return stoker.DataLoader(range(3), shuffle=True, seed=0, num_workers=2, executor=warm, uneven="pad")

    with beside_a_rank_with(5), make() as loader:
        seen, states = zip(*[(batch.item(), loader.state_dict()) for batch in loader], strict=True)
    assert seen[3:] == (seen[0], seen[0])
    with beside_a_rank_with(1), make() as loader:
        loader.load_state_dict(states[3])
        assert [(batch.item(), loader.is_padding) for batch in loader] == [(seen[0], True)]
