"""Datasets that keep generators and states inside them, and a check of their resume at every step."""

import os
import random
import signal

import numpy as np
import torch

from support.resuming import seed_trainer, set_trainer_generators, through_json, trainer_generators

CREWS = {
    "none": {},
    "thread": {"num_workers": 1, "executor": "thread"},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
GENERATORS = {
    "python": random.Random,
    "numpy": np.random.default_rng,
    "legacy numpy": np.random.RandomState,
    "twister": lambda seed: np.random.Generator(np.random.MT19937(seed)),
    "philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}


def draw(generator):
    """A Gaussian, which leaves a second one cached."""
    if isinstance(generator, torch.Generator):
        return torch.randn((), generator=generator).item()
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.standard_normal()


class Applying:
    """A map-style dataset whose samples are its indices, each with the result of a transform."""

    def __init__(self, transform, size=8):
        self.transform, self.size = transform, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, self.transform()


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        return draw(self.generator)


class Counter:
    """A stateful transform, collator or dataset, by subclass."""

    count = 0

    def __call__(self, *samples):
        self.count += 1
        return [*samples, self.count]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class KillsOnce:
    """A collator that kills its worker at the first batch for which `is_due` holds, unless `flag` exists."""

    def __init__(self, flag, is_due):
        self.flag, self.is_due = flag, is_due

    def __call__(self, samples):
        if self.is_due(samples) and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return samples


def epochs_of(loader, count=3):
    with loader:
        return [list(loader) for _ in range(count)]


def check_resumes(build, *, epochs=3, stride=1, between_steps=None, sets_epoch=False):
    """`build(entropy)` makes a loader. A resumed one gets other entropy, which its state must make up for."""

    def train(loader, first, points=None):
        seen = []
        with loader:
            for epoch in range(first, epochs):
                if sets_epoch:
                    loader.set_epoch(epoch)
                for batch in loader:
                    seen.append(batch)
                    if between_steps:
                        between_steps(loader)
                    if points is not None:
                        points.append(
                            (epoch, len(seen), through_json(loader.state_dict()), trainer_generators())
                        )
                if points is not None:
                    points.append(
                        (epoch + 1, len(seen), through_json(loader.state_dict()), trainer_generators())
                    )
        return seen

    seed_trainer(0)
    expected = train(build(0), 0, points := [])
    for epoch, done, state, generators in [point for point in points if point[0] < epochs][::stride]:
        loader = build(99)
        set_trainer_generators(generators)
        loader.load_state_dict(state)
        assert train(loader, epoch) == expected[done:], f"from batch {done}, in epoch {epoch}"
    return expected
