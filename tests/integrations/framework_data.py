"""Tiny noisy data, a tiny noisy model, and the comparison of a resumed run with an unbroken one."""

import random
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import datasets
import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import stoker
from stoker.integrations.loaders import OPTIONS
from stoker.loader.next_epoch import NextEpoch

BATCH = 2


def sample(index, noise=None):
    noise = noise or [torch.rand(()).item(), np.random.rand(), random.random()]
    return {"x": torch.tensor([index / 10, *noise]), "index": index}


class Samples(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index)


class Logged(Samples):
    """Notes each load in a file, from any process."""

    def __init__(self, size, path):
        super().__init__(size)
        self.path = path
        path.touch()

    def __getitem__(self, index):
        with self.path.open("a") as file:
            file.write(f"{stoker.context().epoch}\n")
        return sample(index)

    def loads(self):
        """By epoch."""
        return Counter(map(int, self.path.read_text().split()))


class Stream(IterableDataset):
    """No length and no state, and another order in each epoch."""

    def __init__(self, size, shard=(0, 1)):
        self.size, self.shard, self.epoch = size, shard, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def indices(self):
        info = get_worker_info()
        indices = random.Random(self.epoch).sample(range(self.size), self.size)[
            self.shard[0] :: self.shard[1]
        ]
        return indices[info.id :: info.num_workers] if info else indices

    def __iter__(self):
        return (sample(index) for index in self.indices())


class StatefulStream(Stream):
    done = 0

    def __iter__(self):
        for index in self.indices()[self.done :]:
            self.done += 1
            yield sample(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def mark(batch):
    """A `batch_transform`, which only Stoker's engine would apply."""
    return {**batch, "x": batch["x"] + 100}


class Net(nn.Module):
    """Keeps the batches that it trains on."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.register_buffer("average", torch.zeros(()))  # as batch norm's, but also for one sample
        self.seen = []

    def forward(self, x, index):
        if self.training:
            assert x.min() >= 100, "this batch did not come through Stoker"
            self.seen.append((index.tolist(), x.tolist()))
            self.average.lerp_(x.mean(), 0.5)
        return {"loss": self.layers(x % 100).square().mean()}


@dataclass(frozen=True)
class Case:
    data: str = "sized"  # or "stream", "stateful" or "hugging face"
    randomness: str = "seed"  # or "generator" or "global"
    workers: int | str = 0
    accumulation: int = 1
    size: int = 12
    options: dict = field(default_factory=dict)  # for the loader
    settings: dict = field(default_factory=dict)  # for the framework

    def dataset(self, **stream_options):
        if self.data == "sized":
            return Samples(self.size)
        if self.data == "hugging face":
            rows = datasets.Dataset.from_dict({"index": range(self.size)}).to_iterable_dataset(num_shards=4)
            return rows.shuffle(seed=0, buffer_size=3).map(lambda row: sample(row["index"]))
        return {"stream": Stream, "stateful": StatefulStream}[self.data](self.size, **stream_options)

    def batches(self, loader):
        """Those of one epoch, for a loop that the user writes."""
        return loader

    def stoker_options(self):
        randomness = {"seed": {"seed": 5}, "generator": {"generator": torch.Generator().manual_seed(5)}}
        return {"batch_transform": mark, **randomness.get(self.randomness, {}), **self.options}

    def loader(self, kind=stoker.DataLoader, **stream_options):
        options = {"shuffle": self.data == "sized" or None, **self.stoker_options()}
        return kind(self.dataset(**stream_options), batch_size=BATCH, num_workers=self.workers, **options)


@dataclass
class Run:
    net: Net
    checkpoints: dict  # path to the number of batches before it
    loader: object = None

    @property
    def indices(self):
        return [index for indices, _ in self.net.seen for index in indices]


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def no_stoker_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings(
            "error", ".*(not exact|not restored|loaded state|second pass|resumed exactly)"
        )
        yield


@contextmanager
def early_work():
    """Whether it was kept, for each pass that found some."""
    verdicts, confirm = [], NextEpoch.confirm

    def note(*arguments):
        verdicts.append(confirm(*arguments))
        return verdicts[-1]

    with mock.patch.object(NextEpoch, "confirm", note):
        yield verdicts


def check_resumes(train, case, folder, stride=None):
    """`train(case, folder, checkpoint)` saves as it goes. Each resumed run has to end as the first did."""
    stride = stride or (3 if case.workers else 1)  # starting workers takes most of the time
    # All runs come before any assertion, so that a rank that fails does not leave the other one waiting.
    with no_stoker_warnings():
        unbroken = train(case, folder / "unbroken", None)
        paths = list(unbroken.checkpoints)[stride // 2 :: stride]
        runs = {path: train(case, folder / "resumed", path) for path in paths}
    assert runs
    for path, resumed in runs.items():
        owed, where = unbroken.net.seen[unbroken.checkpoints[path] :], f"{case}, from {path.name}"
        assert resumed.indices == [index for indices, _ in owed for index in indices], where
        assert resumed.net.seen == owed, where
        assert have_equal_weights(resumed.net, unbroken.net), where
    return unbroken


def have_equal_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


class Forwarding(stoker.DataLoader):
    """Lightning cannot see Stoker's options in this signature."""

    def __init__(self, dataset, **kwargs):
        super().__init__(dataset, **kwargs)


class Flawed(Samples):
    def __getitem__(self, index):
        if index == 3:
            raise OSError("a bad sample")
        return sample(index, noise=stoker.context().rng.random(3).tolist())  # it is read on threads


def negate_index(batch):
    return {**batch, "index": -batch["index"]}


def every_option(folder):
    """None has its default value, except `executor`, since `sample_timeout` needs processes."""
    options = {
        "seed": 9,
        "prefetch_next_epoch": True,
        "executor": "process",
        "concurrency": 2,
        "max_buffer_bytes": 10**6,
        "on_error": "replace",
        "max_errors": 7,
        "max_retries": 1,
        "sample_timeout": 100.0,
        "batch_transform": mark,
        "device": "cpu",
        "device_transform": negate_index,
        "device_prefetch": 3,
        "monitor": str(folder / "monitor"),
        "snapshot_every_n_steps": None,
        "uneven": "pad" if torch.distributed.is_initialized() else "keep",
        "process_group": torch.distributed.group.WORLD,
    }
    assert set(options) == set(OPTIONS)
    return options


@dataclass(frozen=True)
class CaseWithEveryOption(Case):
    def dataset(self, **stream_options):
        return Flawed(self.size)

    def loader(self, **stream_options):
        return super().loader(Forwarding)


def check_options_are_kept(train, folder, **settings):
    options = every_option(folder)
    run = train(CaseWithEveryOption(workers=1, size=8, options=options, settings=settings), folder, None)
    loader = getattr(run.loader, "base_dataloader", run.loader)
    assert {name: getattr(loader, name) for name in options} == options
    assert max(run.indices) <= 0 and -3 not in run.indices
    assert run.loader.stats().batches == len(run.net.seen)
    assert list((folder / "monitor").glob("*.csv"))
