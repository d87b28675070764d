"""The generators' memory changes exactly when their state does."""

import random

import numpy as np
import pytest
import torch

from stoker import global_rng
from stoker._compat.rng import generator_memory

DRAWS = [
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.seed(1),
    np.random.random,
    np.random.standard_normal,
    lambda: torch.rand(()),
    lambda: torch.randn(()),
    lambda: torch.randn((), dtype=torch.float64),
    int,
]


@pytest.mark.parametrize(("name", "draw"), [("python", DRAWS[0]), ("numpy", DRAWS[3]), ("torch", DRAWS[5])])
def test_a_draw_shows_in_that_generators_memory_alone(name, draw):
    memory = generator_memory()
    before = {each: bytes(view) for each, view in memory.items()}
    draw()
    assert [each for each, view in memory.items() if bytes(view) != before[each]] == [name]


def test_a_watch_agrees_with_asking_the_generators():
    choices, watch, earlier = random.Random(0), global_rng.Watch(), []
    for _ in range(500):
        earlier.append(before := global_rng.capture())
        choices.choice(DRAWS)()
        after = global_rng.capture()
        assert watch.changes() == {name: state for name, state in after.items() if state != before[name]}
        if choices.random() < 0.1:
            watch.move_to(wanted := choices.choice(earlier[-3:]))
            assert global_rng.capture() == watch.states == wanted


def test_a_watch_follows_numpy_to_another_bit_generator():
    usual, watch = np.random.get_bit_generator(), global_rng.Watch()
    try:
        np.random.set_bit_generator(np.random.PCG64(0))
        assert list(watch.changes()) == ["numpy"]
        assert watch.changes() == {}
        np.random.random()
        assert list(watch.changes()) == ["numpy"]
    finally:
        np.random.set_bit_generator(usual)


@pytest.mark.parametrize("gaussians", [0, 1, 2, 499])
def test_capturing_leaves_numpys_generator_as_it_was(gaussians):
    np.random.seed(gaussians)
    twin = np.random.RandomState(gaussians)
    assert np.random.standard_normal(gaussians).tolist() == twin.standard_normal(gaussians).tolist()
    saved = global_rng.capture()
    expected = twin.standard_normal(3).tolist()
    assert np.random.standard_normal(3).tolist() == expected
    global_rng.restore(saved)
    assert np.random.standard_normal(3).tolist() == expected
