"""Datasets with and without each fault. Also the file that the commands' tests give as FILE.py."""

import glob
import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import stoker


class Numbers:
    def __init__(self, size=32):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class Sleeps(Numbers):
    def __init__(self, size, usual=0.0, slow=None):
        self.size, self.usual, self.slow = size, usual, slow or {}

    def __getitem__(self, index):
        if seconds := self.slow.get(index, self.usual):
            time.sleep(seconds)  # the slow line
        return index


class Computes(Numbers):
    def __getitem__(self, index):
        end = time.thread_time() + 0.003
        while time.thread_time() < end:
            pass
        return index


GENERATORS = {
    "Generator": (np.random.default_rng, lambda rng: rng.random()),
    "Philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda rng: rng.random()),
    "RandomState": (np.random.RandomState, lambda rng: rng.rand()),
    "Random": (random.Random, lambda rng: rng.random()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(1, generator=g).item()),
}


class Noise:
    def __init__(self, kind, seed=0):
        self.kind = kind
        self.rng = GENERATORS[kind][0](seed)

    def reseed(self, seed):
        if self.kind == "torch":
            self.rng.manual_seed(seed)
        elif hasattr(self.rng, "seed"):
            self.rng.seed(seed)
        else:
            self.rng.bit_generator.state = GENERATORS[self.kind][0](seed).bit_generator.state

    def __call__(self):
        return GENERATORS[self.kind][1](self.rng)


class Noisy(Numbers):
    """Workers draw unequally often, so their generators are never in the same state."""

    def __init__(self, kind="Generator", use="draw", seed=0):
        self.size, self.use, self.transforms = 32, use, [Noise(kind, seed)]

    def __getitem__(self, index):
        (noise,) = self.transforms
        if self.use == "reseed for each sample":
            noise.reseed(index)
        draws = 0 if self.use == "never" else index + 1
        return {"index": index, "noise": float(sum(noise() for _ in range(draws)))}


def reseed_worker(worker):
    get_worker_info().dataset.transforms[0].reseed(get_worker_info().seed % 2**32)


class Stream(IterableDataset):
    def __init__(self, sample=int, *, is_sharded, size=64, shuffles=False):
        self.sample, self.is_sharded, self.size = sample, is_sharded, size
        self.rng = random.Random(0) if shuffles else None

    def __iter__(self):
        order, info = list(range(self.size)), get_worker_info()
        if self.rng:
            self.rng.shuffle(order)
        return map(self.sample, order[info.id :: info.num_workers] if info and self.is_sharded else order)


class Generated(IterableDataset):
    """Each worker gives `make(count)`."""

    def __init__(self, make, count=100):
        self.make, self.count = make, count

    def __iter__(self):
        return iter(self.make(self.count))


def with_noise(index):
    return index, random.random()


class GlobalNoise(Numbers):
    def __getitem__(self, index):
        return {"index": index, "noise": torch.rand(2) + np.random.rand() + random.random()}


class Counts(Numbers):
    def __init__(self):
        self.size, self.calls = 32, 0

    def __getitem__(self, index):
        self.calls += 1
        return index, self.calls


class Mutates(Numbers):
    def __init__(self):
        self.size, self.rows = 32, torch.zeros(32, 2)

    def __getitem__(self, index):
        return self.rows[index].add_(1)


class Reuses(Numbers):
    def __init__(self):
        self.size, self.buffer = 8, torch.zeros(2)

    def __getitem__(self, index):
        return self.buffer.fill_(index)


class Unseeded(Numbers):
    def __getitem__(self, index):
        return {"index": index, "noise": np.random.default_rng().random()}


class Leaks(Numbers):
    kept = []

    def __getitem__(self, index):
        if self.leaks:
            self.kept.append(np.ones(1 << 20, np.uint8))
        time.sleep(0.01)
        return index


class Touches(Numbers):
    """Reading a Python object writes to its page; reading an array does not."""

    def __init__(self, *, as_objects):
        self.size = 100
        pages = 50_000
        self.items = (
            [os.urandom(4000) for _ in range(pages)] if as_objects else np.ones((pages, 4000), np.uint8)
        )

    def __getitem__(self, index):
        time.sleep(0.01)
        return sum(int(item[0]) for item in self.items[index * 500 : (index + 1) * 500])


class Fails(Numbers):
    def __getitem__(self, index):
        raise OSError("[bold]no\x1b[31m disk")


class Crashes(Numbers):
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGKILL)


def loader(dataset, **options):
    return stoker.DataLoader(
        dataset, **{"batch_size": 4, "shuffle": True, "num_workers": 2, "seed": 0, **options}
    )


def sound():
    print("noise on standard output")
    print("and on standard error", file=sys.stderr)
    return loader(GlobalNoise())


def torchs():
    return torch.utils.data.DataLoader(GlobalNoise(), 4, shuffle=True, num_workers=2, drop_last=True)


def without_workers():
    return loader(GlobalNoise(), seed=None, num_workers=0)


def unordered():
    return loader(GlobalNoise(), in_order=False)


def sharded():
    return Stream(with_noise, is_sharded=True)


def unsharded():
    return Stream(with_noise, is_sharded=False)


def pipeline():
    return stoker.Pipeline(range(20), seed=0).map(lambda x: x + stoker.context().rng.random()).batch(4)


def private_generator():
    return loader(Noisy())


def private_generator_without_workers():
    return loader(Noisy(), seed=None, num_workers=0)


def unseeded_generator():
    return loader(Noisy(seed=None), seed=None, num_workers=0)


def copied_generator():
    return loader(Noisy(), seed=None)


def restarted_generator():
    return loader(Noisy(), seed=None, num_workers=1)


def shuffled_whole():
    return Generated(lambda count: random.sample(range(count), count), 2000)


def synthetic():
    return Generated(lambda count: [(torch.rand(2), number % 10) for number in range(count)])


def remote_and_noisy():
    class Remote(Noisy):
        def __getitem__(self, index):
            time.sleep(0.01)
            return super().__getitem__(index)

    return Remote()


def counter():
    return loader(Counts(), seed=None)


def mutation():
    return loader(Mutates(), num_workers=0)


def reused_buffer():
    return loader(Reuses(), batch_size=None, num_workers=0)


def threads():
    return loader(GlobalNoise(), executor="thread")


def set_order():
    return list({f"file{number}" for number in range(32)})


def own_sampler():
    return loader(Numbers(), shuffle=None, sampler=np.random.default_rng().permutation(32).tolist())


class ReadOnce(IterableDataset):
    def __init__(self):
        self.items = iter(range(8))

    def __iter__(self):
        return self.items


def read_once():
    return stoker.DataLoader(ReadOnce(), 4)


def hugging_face_stream():
    import datasets

    files = sorted(glob.glob(os.path.join(os.environ["HF_HOME"], "*.jsonl")))
    stream = datasets.IterableDataset.from_generator(_rows, gen_kwargs={"files": files})
    return stream.shuffle(seed=1, buffer_size=16)


def _rows(files):
    for file in files:
        with open(file) as lines:
            yield from map(json.loads, lines)


def remote():
    print("noise on standard output")
    return torch.utils.data.DataLoader(Sleeps(4096, 0.01), 8, shuffle=True, collate_fn=torch.tensor)


def hangs():
    return Sleeps(64, 1000)


def never_returns():
    time.sleep(1000)


def raises():
    raise ValueError("[red]two\nlines\x1b[0m")


def exits():
    sys.exit(0)


def dies():
    os._exit(3)


def nothing():
    return None


def empty():
    return Stream(is_sharded=True, size=0)
