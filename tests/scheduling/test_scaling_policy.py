"""The choice of a worker count, in simulated loops with seeded noise."""

import math
import random
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import pytest

from stoker.engine.scaling_policy import ScalingPolicy
from stoker.engine.window import Window


@dataclass(frozen=True)
class World:
    cost: float  # of a batch, in a worker
    step: float
    computing: float = 1.0  # the share of the cost
    cores: float = 16
    readers: float = math.inf  # that the storage serves at once
    most: int = 256

    def rate(self, count):
        at_work = min(count, self.readers, self.cores / self.computing)
        return min(1 / self.step, at_work / self.cost)

    @property
    def needed(self):
        return next(n for n in range(1, self.most + 1) if self.rate(n) >= 0.999 * self.rate(self.most))

    def window(self, count, batches, draws, noise):
        batches = max(batches, math.ceil(0.2 * self.rate(count)))
        slowed = replace(self, cost=self.cost * math.exp(draws.gauss(0, noise)))
        seconds = batches / slowed.rate(count)
        waited = max(0.0, seconds - batches * self.step)
        busy = count * seconds if waited > 1e-9 else batches * slowed.cost
        queued = 1 - min(1, self.cores / self.computing / count) if waited > 1e-9 else 0.0
        blocked = 1 - queued - batches * slowed.cost * self.computing / busy
        return Window(seconds, waited, batches, batches, busy, busy**2 / batches, 1.0, blocked, queued)


WORLDS = {
    "a slow trainer": World(0.01, 0.1),
    "nearly one worker's worth": World(0.09, 0.1),
    "three workers' worth": World(0.13, 0.05),
    "eleven workers' worth": World(0.53, 0.05),
    "bound by the cores": World(0.1, 1e-4),
    "two cores": World(0.1, 1e-4, cores=2),
    "half a core": World(0.1, 1e-4, cores=0.5),
    "waiting on I/O": World(0.4, 0.01, computing=0.02, cores=2),
    "half I/O": World(0.1, 1e-4, computing=0.5, cores=4),
    "behind a lock": World(0.05, 1e-3, computing=0.01, readers=1),
    "storage for six": World(0.05, 1e-3, computing=0.01, readers=6),
    "memory for five": World(0.4, 0.01, computing=0.02, most=5),
}


def run(policy, world, seconds, seed=0, noise=0.05):
    """The count in each window, with the batches until then."""
    draws, counts, batches = random.Random(seed), [], 0
    while seconds > 0:
        window = world.window(policy.count, policy.least_batches(), draws, noise)
        policy.observe(window, world.cores, world.most)
        seconds, batches = seconds - window.seconds, batches + window.batches
        counts.append((policy.count, batches))
    return counts


def is_fitting(count, world):
    return world.rate(count) >= 0.9 * world.rate(world.most) and count <= 1.5 * world.needed


@pytest.mark.parametrize("name", WORLDS)
def test_it_settles_on_a_fitting_count(name):
    world = WORLDS[name]
    counts = run(ScalingPolicy(), world, 50, noise=0)
    assert is_fitting(counts[-1][0], world)
    assert {count for count, batches in counts if batches > 500} <= {counts[-1][0]}
    assert max(count for count, _ in counts) <= min(world.most, max(1, world.cores / world.computing + 0.2))


@pytest.mark.parametrize("name", WORLDS)
def test_noise_does_not_make_it_oscillate(name):
    world, fitting = WORLDS[name], 0
    for seed in range(30):
        counts = [count for count, _ in groupby(count for count, _ in run(ScalingPolicy(), world, 55, seed))]
        turns = len(list(groupby(after > before for before, after in pairwise(counts))))
        assert turns <= 5, (seed, counts)
        assert world.rate(counts[-1]) >= 0.9 * world.rate(world.most), (seed, counts)
        fitting += counts[-1] <= max(1.5 * world.needed, 2)
    assert fitting >= 28  # noise can make a count look better than it is


@pytest.mark.parametrize("factor", [5, 1 / 5])
@pytest.mark.parametrize("part", ["cost", "step"])
def test_it_follows_a_change(part, factor):
    for seed in range(20):
        policy, world = ScalingPolicy(), World(0.13, 0.02, computing=0.1)
        run(policy, world, 10, seed)
        world = replace(world, **{part: getattr(world, part) * factor})
        run(policy, world, 10, seed)
        assert is_fitting(policy.count, world), (seed, policy.count)


@pytest.mark.parametrize("windows", range(1, 8))
@pytest.mark.parametrize("change", [{"cost": 0.01}, {"cost": 2.0}, {"step": 0.2}, {"step": 0.004}], ids=str)
def test_it_follows_a_change_that_comes_while_it_searches(change, windows):
    policy, world = ScalingPolicy(), World(0.13, 0.02, computing=0.01)
    for _ in range(windows):
        run(policy, world, 1e-9)
    run(policy, world := replace(world, **change), 55)
    assert is_fitting(policy.count, world)


def test_workers_whose_waiting_is_no_longer_measured_are_not_taken_to_compute():
    policy, world = ScalingPolicy(), WORLDS["waiting on I/O"]
    settled = run(policy, world, 20, noise=0)[-1][0]
    for _ in range(40):
        window = world.window(settled, 100, random.Random(0), 0)
        policy.observe(window._replace(measured=0, blocked=0, queued=0), world.cores, world.most)
    assert policy.count == settled


def test_a_pause_of_the_trainer_costs_no_worker():
    policy, world, draws = ScalingPolicy(), WORLDS["eleven workers' worth"], random.Random(0)
    settled = run(policy, world, 20)[-1][0]
    for _ in range(10):
        window = world.window(settled, 30, draws, 0)
        policy.observe(window._replace(seconds=window.seconds + 30), world.cores, world.most)
        assert {count for count, _ in run(policy, world, 4, noise=0)} == {settled}


def test_a_step_that_did_not_help_is_tried_again_ever_more_rarely():
    policy, world = ScalingPolicy(), WORLDS["behind a lock"]
    counts = [count for count, _ in groupby(count for count, _ in run(policy, world, 1000))]
    assert 3 <= sum(count > 1 for count in counts) <= 5
    run(policy, world := replace(world, readers=4), 1100)
    assert is_fitting(policy.count, world)
