"""Writes a state of each kind, with the batches that must follow it, for later releases to load.

    PYTHONPATH=tests python tests/resume/write_stored_states.py

It only adds files. One that exists stands for checkpoints that users hold, so it must never change.
"""

import json
import random
from pathlib import Path

import numpy as np

import stoker
from stoker.state.serialize import FORMAT_VERSION
from support.inner_state import GENERATORS, Counter, draw
from support.resuming import BATCH, Case, Noisy, RewindingStream, unbroken

STORED = Path(__file__).parent / "stored"
TWO = {"num_workers": 2}


class KeepsGenerators(Noisy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.generators = [make(0) for make in GENERATORS.values()]
        self.counter = Counter()

    def __getitem__(self, index):
        return np.array([index, *self.counter()]), np.array([*map(draw, self.generators)])


class ShufflesFirst(RewindingStream):
    def __iter__(self):
        order = random.sample(self.share(), len(self.share()))
        for index in order[self.position :]:
            self.position += 1
            yield self.samples.load(index)
        self.position = 0


class Holding(Case):
    """`data` is a class."""

    def loader(self, entropy=0):
        seed = 5 if self.randomness == "seed" else None
        return stoker.DataLoader(self.data(self.size), BATCH, seed=seed, **self.options)


class Changed(Case):
    """`data` makes the samplers' arguments from a number. It has loaded the state of another such loader."""

    def loader(self, entropy=0):
        earlier, loader = (stoker.DataLoader(Noisy(self.size), seed=5, **self.data(n)) for n in (1, 2))
        next(iter(earlier))
        loader.load_state_dict(earlier.state_dict())
        return loader


def buckets(world):
    lengths = [1 + index * 37 % 101 / 7 for index in range(300)]
    return {"batch_sampler": stoker.BucketSampler(lengths, 400 / world, num_replicas=world, rank=world - 1)}


def mixture(weight):
    return {"sampler": stoker.MixtureSampler([20, 7, 3], [weight, 1, 1]), "batch_size": 4}


# The loader, and the step among its checkpoints.
KINDS = {
    "seeded-shuffle": (Case("map", "shuffle", size=70, options={"batch_size": 24}), 2),
    "seeded-between-epochs": (Case("map", "shuffle"), 5),
    "distributed": (Case("map", "distributed", size=13), 7),
    "mixture": (Case("map", "mixture"), 7),
    "seeded-drawing-sampler": (Case("map", "drawing"), 2),
    "worker-streams": (Case("map", "sequential", "neither", {"num_workers": 1}), 2),
    "generator": (Case("map", "shuffle", "generator", TWO | {"executor": "thread"}), 2),
    "stateful-dataset-and-sampler": (Case("stateful map", "stateful sampler", options=TWO), 2),
    "replayed-stream": (Case("stream", options=TWO), 3),
    "stateful-stream": (Case("stateful stream", options=TWO | {"persistent_workers": True}), 8),
    "stateful-iterator": (Case("stateful iterator", options={"snapshot_every_n_steps": 2}), 3),
    "bad-samples": (Case(options={"on_error": "replace"}, bad=(1, 5)), 2),
    "seeded-stream-and-worker-init": (
        Case("stream", options={"num_workers": 1, "worker_init_fn": random.seed}),
        2,
    ),
    "private-generators": (Holding(KeepsGenerators, randomness="neither", options={"num_workers": 1}), 2),
    "seeded-private-generators": (Holding(KeepsGenerators), 2),
    "stream-that-shuffles-first": (Holding(ShufflesFirst, size=11), 4),
    "buckets-with-another-budget": (Changed(buckets, size=300), 3),
    "mixture-with-other-weights": (Changed(mixture, "mixture", size=30), 3),
}

if __name__ == "__main__":
    folder = STORED / f"v{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, (case, step) in KINDS.items():
        if not (path := folder / f"{name}.json").exists():
            expected, points = unbroken(case)
            epoch, done, state, _ = points[step]
            path.write_text(
                json.dumps({"epoch": epoch, "state": state, "rest": expected[epoch][done:]}) + "\n"
            )
