"""Datasets, samplers and checks for exact resume. The oracle is always an unbroken run.

Every `check_*` function passes its extra keywords to the loader, so it runs on any executor.
"""

import json
import random
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import stoker

SIZE, BATCH = 7, 2


def sample(index, trace=0, *, uses_globals=True):
    """An index, what a stateful dataset remembers, and noise from each source."""
    noise = [stoker.context().rng.random()]
    if uses_globals:
        # One Gaussian leaves a second one cached, which a restored generator must have too.
        noise += [random.gauss(0, 1), np.random.standard_normal(), torch.rand(()).item()]
    return np.array([index, trace]), np.array(noise)


class Noisy(Dataset):
    def __init__(self, size=SIZE, *, uses_globals=True, bad=()):
        self.size, self.uses_globals, self.bad = size, uses_globals, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(index)

    def load(self, index, trace=0):
        loaded = sample(index, trace, uses_globals=self.uses_globals)
        if index in self.bad:
            raise KeyError(index)
        return loaded


class Counting(Noisy):
    """Map-style, with a state that it goes on changing after handing it out."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.state = {"calls": 0}

    def __getitem__(self, index):
        self.state["calls"] += 1
        return self.load(index, self.state["calls"])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Stream(IterableDataset):
    """Stateless. Worker 0 has most of it, so the others end early."""

    def __init__(self, size=SIZE, **kwargs):
        self.samples = Noisy(size, **kwargs)

    def share(self):
        info, everything = get_worker_info(), range(len(self.samples))
        if info is None or info.num_workers == 1:
            return list(everything)
        owners = [0, 0, *range(1, info.num_workers)]
        return [index for index in everything if owners[index % len(owners)] == info.id]

    def __iter__(self):
        return map(self.samples.load, self.share())


class RewindingStream(Stream):
    """Keeps its position itself, and resets it at the end."""

    position = passes = 0

    def __iter__(self):
        for index in self.share()[self.position :]:
            self.position += 1
            yield self.samples.load(index, self.passes)
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


class SavesAt:
    """The state of a source whose position is the number `at`."""

    at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Cursor:
    """A stateful iterator."""

    def __init__(self, items, convert=int):
        self.items, self.convert, self.position = items, convert, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.items):
            raise StopIteration
        self.position += 1
        return self.convert(self.items[self.position - 1])

    def state_dict(self):
        return {"items": self.items, "position": self.position}

    def load_state_dict(self, state):
        self.items, self.position = state["items"], state["position"]


class CursorStream(Stream):
    """Only its iterator has a state."""

    def __iter__(self):
        return Cursor(self.share(), self.samples.load)


class OwnIteratorStream(Stream, Cursor):
    """Is its own iterator, and rewinds in `__iter__`."""

    items, position = (), 0

    def __iter__(self):
        Cursor.__init__(self, self.share(), self.samples.load)
        return self


class RewindingSampler:
    """Keeps its position itself, and has another order in each pass."""

    def __init__(self, size):
        self.size, self.position, self.passes = size, 0, 0

    def __len__(self):
        return self.size

    def items(self):
        return random.Random(self.passes).sample(range(self.size), self.size)

    def __iter__(self):
        for item in self.items()[self.position :]:
            self.position += 1
            yield item
        self.position, self.passes = 0, self.passes + 1

    state_dict, load_state_dict = RewindingStream.state_dict, RewindingStream.load_state_dict


class RewindingBatchSampler(RewindingSampler):
    def items(self):
        order = super().items()
        return [order[start : start + BATCH] for start in range(0, self.size, BATCH)]


class CursorSampler:
    """Draws from `random` when it is opened; only its iterator has a state."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return Cursor(random.sample(range(self.size), self.size))


class DrawingSampler(CursorSampler):
    """Stateless, and draws from numpy at its first step."""

    def __iter__(self):
        yield from np.random.permutation(self.size).tolist()


MAPS = {"map": Noisy, "stateful map": Counting}
STREAMS = {
    "stream": Stream,
    "stateful stream": RewindingStream,
    "stateful iterator": CursorStream,
    "own iterator": OwnIteratorStream,
}
DATASETS = MAPS | STREAMS

# From the dataset and the loader's generator, if it has one, to the loader's arguments.
ORDERS = {
    "sequential": lambda data, g: {},
    "shuffle": lambda data, g: {"shuffle": True},
    "unbatched": lambda data, g: {"shuffle": True, "batch_size": None},
    "list": lambda data, g: {"sampler": list(reversed(range(len(data))))},
    "random": lambda data, g: {"sampler": torch_data.RandomSampler(data, generator=g)},
    "replacement": lambda data, g: {"sampler": torch_data.RandomSampler(data, True, generator=g)},
    "subset": lambda data, g: {"sampler": torch_data.SubsetRandomSampler(range(1, len(data)), g)},
    "weighted": lambda data, g: {
        "sampler": torch_data.WeightedRandomSampler(range(1, len(data) + 1), len(data), generator=g)
    },
    "batch sampler": lambda data, g: {
        "batch_sampler": torch_data.BatchSampler(torch_data.RandomSampler(data, generator=g), BATCH, True)
    },
    "torch distributed": lambda data, g: {"sampler": torch_data.DistributedSampler(data, 2, 1)},
    "distributed": lambda data, g: {"sampler": stoker.DistributedSampler(data, 2, 1)},
    "mixture": lambda data, g: {"sampler": stoker.MixtureSampler([3, len(data) - 3], [2, 1])},
    "stateful sampler": lambda data, g: {"sampler": RewindingSampler(len(data))},
    "stateful batch sampler": lambda data, g: {"batch_sampler": RewindingBatchSampler(len(data))},
    "sampler iterator": lambda data, g: {"sampler": CursorSampler(len(data))},
    "drawing": lambda data, g: {"sampler": DrawingSampler(len(data))},
}
NEED_SET_EPOCH = ("torch distributed", "distributed", "mixture")
DRAW_FROM_GLOBALS = ("sampler iterator", "drawing")
RANDOMNESS = ("seed", "generator", "neither")


@dataclass(frozen=True)
class Case:
    """How to build a loader, again and again."""

    data: str = "map"
    order: str = "sequential"
    randomness: str = "seed"
    options: dict = field(default_factory=dict)
    size: int = SIZE
    bad: tuple = ()

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    @property
    def uses_globals(self):
        """Whether the global generators repeat where the dataset runs."""
        get = self.options.get
        is_threaded = get("executor") == "thread" and get("num_workers")
        return not is_threaded and get("concurrency", 1) == 1

    @property
    def needs_trainers_generators(self):
        if self.randomness == "generator":
            return not self.options.get("num_workers") or self.order in DRAW_FROM_GLOBALS
        return self.randomness == "neither"

    def loader(self, entropy=0):
        """`entropy` seeds what a checkpoint has to bring back."""
        dataset = DATASETS[self.data](self.size, uses_globals=self.uses_globals, bad=self.bad)
        generator = torch.Generator().manual_seed(entropy) if self.randomness == "generator" else None
        arguments = ORDERS[self.order](dataset, generator)
        if "batch_sampler" not in arguments:
            arguments.setdefault("batch_size", BATCH)
        seed = 5 if self.randomness == "seed" else None
        return stoker.DataLoader(dataset, generator=generator, **({"seed": seed} | arguments | self.options))


def seed_trainer(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def trainer_generators():
    kind, words, *rest = np.random.get_state()
    return random.getstate(), (kind, words.tolist(), *rest), torch.get_rng_state().numpy().tobytes()


def set_trainer_generators(states):
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(torch.frombuffer(bytearray(states[2]), dtype=torch.uint8))


def plain(batch):
    return [part.tolist() for part in batch]


def steps(loader):
    """One pass as plain lists, with "raised" for a batch that did."""
    iterator = iter(loader)
    for _ in range(2000):  # callers keep a checkpoint of each step, so an endless pass would fill the memory
        try:
            yield plain(next(iterator))
        except StopIteration:
            return
        except KeyError:
            yield "raised"
    raise AssertionError("the pass does not end")


def indices(batches):
    return [index for marks, _ in batches for index, _ in marks]


def through_json(state):
    return json.loads(json.dumps(state))


class Point(NamedTuple):
    """A checkpoint, with what a trainer would save beside it."""

    epoch: int  # the one that the resumed loop starts with
    done: int  # batches of it
    state: dict
    generators: tuple


def train(case, loader, epochs, points=None, done=0):
    """The batches of each epoch. `points` gets a checkpoint from before, inside and after each loop."""

    def save(epoch, done):
        if points is not None:
            points.append(Point(epoch, done, through_json(loader.state_dict()), trainer_generators()))

    seen = []
    with loader:
        for epoch in epochs:
            save(epoch, done)
            if case.order in NEED_SET_EPOCH:
                loader.set_epoch(epoch)
            seen.append([])
            for batch in steps(loader):
                seen[-1].append(batch)
                random.random(), np.random.random(), torch.rand(())  # as dropout would
                save(epoch, done + len(seen[-1]))
                if batch == "raised" and points:  # it is still owed, so the step is done again
                    points[-1] = points[-2]._replace(state=points[-1].state)
            done = 0
    return seen


def unbroken(case, epochs=3):
    """The batches of each epoch, and the checkpoints of all but the last."""
    seed_trainer(0)
    points = []
    expected = train(case, case.loader(), range(epochs), points)
    assert all(expected)
    return expected, [point for point in points if point.epoch < epochs - 1 or not point.done]


def resumed(case, point):
    """A new loader, in a trainer whose generators are elsewhere unless the guarantee needs them."""
    seed_trainer(99)
    loader = case.loader(entropy=99)
    if case.needs_trainers_generators:
        set_trainer_generators(point.generators)
    before = trainer_generators()
    loader.load_state_dict(point.state)
    assert trainer_generators() == before, "loading touched the trainer's generators"
    return loader


def check_point(case, point, expected, points=None):
    """The rest of the epoch, and the whole of the next."""
    epochs = range(point.epoch, min(point.epoch + 2, len(expected)))
    seen = train(case, resumed(case, point), epochs, points, point.done)
    wanted = [expected[point.epoch][point.done :], *expected[point.epoch + 1 : epochs.stop]]
    assert seen == wanted, f"after {point.done} batches of epoch {point.epoch}:\n{seen}\nis not\n{wanted}"


def check_every_step(case, *, epochs=3, stride=1, **options):
    """Restore at every step (or every `stride`-th) and compare the rest with the unbroken run."""
    case = case.with_options(**options)
    expected, points = unbroken(case, epochs)
    for point in points[::stride]:
        check_point(case, point, expected)


def check_second_checkpoint(case, **options):
    """States taken at once after a load, and at each step after that, are as good as the first."""
    case = case.with_options(**options)
    expected, points = unbroken(case)
    for first in (points[1], next(point for point in points if point.epoch == 1)):
        later = []
        check_point(case, first, expected, later)
        assert later[0].state == first.state
        for point in later[1:3]:
            check_point(case, point, expected)


def check_lag(case, **options):
    """`state_dict(lag)` resumes from where the trainer was that many batches ago."""
    case = case.with_options(**options)
    expected, points = unbroken(case, 2)
    seed_trainer(0)
    with case.loader() as loader:
        batches = steps(loader)
        for _ in range(3):
            next(batches)
            random.random(), np.random.random(), torch.rand(())
        states = {lag: through_json(loader.state_dict(lag)) for lag in (1, 2)}
    for lag, state in states.items():
        seen = train(case, resumed(case, points[3 - lag]._replace(state=state)), [0])
        assert seen == [expected[0][3 - lag :]], f"lag={lag}"


def check_same_bits_as_no_workers(order="shuffle", **options):
    """With `seed`, the workers do not show, and the trainer's generators are left alone."""
    case = Case("map", order, "seed", options, size=23)
    dataset = Noisy(case.size, uses_globals=case.uses_globals)
    inline = stoker.DataLoader(dataset, seed=5, **({"batch_size": BATCH} | ORDERS[order](dataset, None)))
    before = trainer_generators()
    with case.loader() as loader:
        for epoch in range(2):
            loader.set_epoch(epoch)
            inline.set_epoch(epoch)
            seen, wanted = list(steps(loader)), list(steps(inline))
            assert seen == wanted if options.get("in_order", True) else sorted(seen) == sorted(wanted)
    assert trainer_generators() == before


def check_free_order(case, **options):
    """With `in_order=False`, each sample of a sampler without repeats arrives once across a resume."""
    case = case.with_options(in_order=False, **options)
    expected, points = unbroken(case, 2)
    for point in points[:-1]:
        (rest,) = train(case, resumed(case, point), [0])
        assert sorted(indices(expected[0][: point.done] + rest)) == sorted(indices(expected[0]))
        if case.randomness == "seed" and case.data == "map":
            assert sorted(rest) == sorted(expected[0][point.done :])
