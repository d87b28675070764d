"""Without `seed`, batches and every draw from the trainer's generators are torch's."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from loader_datasets import Calls, Noisy, NoisyStream, identity, take, worker_id
from torch.utils import data

import stoker
from support.matrix import sampled
from support.torch_oracle import assert_same, drain, draws, same_as_torch, seed_all

MODES = {
    "inline": {},
    "one": {"num_workers": 1, "prefetch_factor": 1},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


class DrawsWhenOpened:
    def __iter__(self):
        return iter(np.random.permutation(23).tolist())


class DrawsAsItGoes:
    def __iter__(self):
        for _ in range(23):
            yield (random.randrange(23) + int(torch.randint(23, ()))) % 23


class CountsOpenings:
    openings = 0

    def __iter__(self):
        self.openings += 1
        return iter(range(self.openings, 23))


class Reacts:
    step = 0

    def __iter__(self):
        return (self.step % 23 for _ in range(23))


class DrawnBatches:
    def __iter__(self):
        sizes = torch.randint(1, 4, (9,)).tolist()
        return (random.sample(range(23), size) for size in sizes)


class OwnRandomSampler(data.RandomSampler):
    def __iter__(self):
        for index in super().__iter__():
            yield (index + random.randrange(2)) % 23


class OwnBatchSampler(data.BatchSampler):
    def __iter__(self):
        for batch in super().__iter__():
            yield random.sample(batch, len(batch))


ITEMS = range(23)
ORDERS = {
    "sequential": lambda g: {},
    "shuffle": lambda g: {"shuffle": True},
    "drop_last": lambda g: {"shuffle": True, "drop_last": True},
    "unbatched": lambda g: {"shuffle": True, "batch_size": None},
    "whole_batches": lambda g: {"sampler": data.RandomSampler(ITEMS, num_samples=12, generator=g)},
    "oversampled": lambda g: {"sampler": data.RandomSampler(ITEMS, num_samples=50, generator=g)},
    "replacement": lambda g: {"sampler": data.RandomSampler(ITEMS, True, 70, generator=g)},
    "default_generator": lambda g: {"sampler": data.RandomSampler(ITEMS, generator=torch.default_generator)},
    "subset": lambda g: {"sampler": data.SubsetRandomSampler(range(3, 20), generator=g)},
    "weighted": lambda g: {"sampler": data.WeightedRandomSampler(range(1, 24), 30, generator=g)},
    "distributed": lambda g: {"sampler": data.DistributedSampler(ITEMS, 2, 1, seed=3)},
    "list": lambda g: {"sampler": [4, 4, 0, 22, 7]},
    "tensor": lambda g: {"sampler": torch.arange(8)},
    "empty": lambda g: {"sampler": []},
    "one_shot": lambda g: {"sampler": iter(range(20))},
    "draws_when_opened": lambda g: {"sampler": DrawsWhenOpened()},
    "draws_when_opened_unbatched": lambda g: {"sampler": DrawsWhenOpened(), "batch_size": None},
    "draws_as_it_goes": lambda g: {"sampler": DrawsAsItGoes()},
    "counts": lambda g: {"sampler": CountsOpenings()},
    "counts_unbatched": lambda g: {"sampler": CountsOpenings(), "batch_size": None},
    "reacts": lambda g: {"sampler": Reacts()},
    "subclass": lambda g: {"sampler": OwnRandomSampler(ITEMS, generator=g)},
    "batch_list": lambda g: {"batch_size": 1, "batch_sampler": [[1, 2], (3,), np.array([5, 4, 3])]},
    "batch_drawn": lambda g: {"batch_size": 1, "batch_sampler": DrawnBatches()},
    "batch_stock": lambda g: {
        "batch_size": 1,
        "batch_sampler": data.BatchSampler(data.RandomSampler(ITEMS, generator=g), 4, True),
    },
    "batch_subclass": lambda g: {
        "batch_size": 1,
        "batch_sampler": OwnBatchSampler(data.RandomSampler(ITEMS, generator=g), 4, False),
    },
}


def train(loader, limits):
    """Epochs of at most so many steps, by a trainer that draws between steps as dropout does."""
    seen = []
    for epoch, limit in enumerate(limits):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        iterator = iter(loader)
        seen.append(draws())
        for step, batch in zip(range(limit), iterator, strict=False):
            if isinstance(loader.sampler, Reacts):
                loader.sampler.step = step + 1
            seen.append((batch, draws()))
    return seen


def compare_order(order, mode, has_generator):
    def run(loader_class):
        generator = torch.Generator().manual_seed(5) if has_generator else None
        options = {"batch_size": 3, "generator": generator, **MODES[mode], **ORDERS[order](generator)}
        # Persistent workers are reseeded after an unfinished epoch, so theirs comes last.
        seen = train(loader_class(Noisy(), **options), (99, 99, 2) if mode == "persistent" else (2, 99, 99))
        return seen, generator and generator.get_state()

    same_as_torch(run)


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_orders_without_workers(order, has_generator):
    compare_order(order, "inline", has_generator)


@sampled(order=ORDERS, mode=["one", "two", "persistent"], has_generator=[False, True])
def test_orders_with_workers(order, mode, has_generator):
    compare_order(order, mode, has_generator)


@sampled(order=["shuffle", "weighted", "draws_as_it_goes", "batch_drawn"], steps=[0, 1, 5])
def test_after_an_unfinished_epoch_persistent_workers_get_torchs_indices_and_repeatable_noise(order, steps):
    def epochs(loader_class):
        options = {"batch_size": 3, **MODES["persistent"], **ORDERS[order](None)}
        loader = loader_class(Noisy(), **options)
        return take(loader, steps) + list(loader)

    same_as_torch(lambda loader_class: [batch[:2] for batch in epochs(loader_class)])
    runs = []
    for _ in range(2):
        seed_all()
        runs.append(epochs(stoker.DataLoader))
    assert_same(*runs)


@sampled(
    mode=MODES,
    batch_size=[None, 2],
    drop_last=[False, True],
    where=lambda batch_size, drop_last, **_: batch_size or not drop_last,
)
def test_streams(mode, batch_size, drop_last):
    def run(loader_class):
        loader = loader_class(NoisyStream(), batch_size, drop_last=drop_last, **MODES[mode])
        return train(loader, (99, 99, 1))

    same_as_torch(run)


def test_a_worker_with_an_empty_stream_is_skipped():
    batches = same_as_torch(lambda loader_class: list(loader_class(NoisyStream(), 2, num_workers=3)))
    assert [batch[1].tolist() for batch in batches] == [[0, 0], [1, 1], [0], [1, 1], [1, 1], [1]]


class Endless(data.IterableDataset):
    """It goes on where the last pass left it, so its batches show how far it was read."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield worker_id(), self.position


@sampled(workers=[1, 2], prefetch_factor=[None, 1, 3])
def test_a_stream_on_persistent_workers_is_read_as_far_as_torch_reads_it(workers, prefetch_factor):
    def run(loader_class):
        options = {"num_workers": workers, "prefetch_factor": prefetch_factor, "persistent_workers": True}
        loader = loader_class(Endless(), 2, **options)
        return [take(loader, steps) for steps in (3, 0, 20, 1, 4)]

    same_as_torch(run)


@sampled(mode=MODES, batch_size=[None, 3])
def test_an_unknown_sampler_is_read_as_far_as_torch_reads_it(mode, batch_size):
    class Counting:
        reads = 0

        def __iter__(self):
            for index in range(60):
                self.reads += 1
                yield index

    def run(loader_class):
        sampler = Counting()
        iterator = iter(loader_class(range(60), batch_size, sampler=sampler, **MODES[mode]))
        return [sampler.reads, *(sampler.reads for _ in iterator)]

    same_as_torch(run)


@pytest.mark.parametrize("mode", ["inline", "two"])
@pytest.mark.parametrize("dataset", [Noisy(9), NoisyStream()], ids=["map", "stream"])
def test_two_iterators_of_one_loader_are_independent(mode, dataset):
    def run(loader_class):
        loader = loader_class(dataset, 2, shuffle=isinstance(dataset, Noisy), **MODES[mode])
        return list(zip(loader, loader, strict=True))

    same_as_torch(run)


class Columnar(Noisy):
    def __getitem__(self, index):
        return "single", index

    def __getitems__(self, indices):
        return {"indices": list(indices), "noise": draws()}


class OptsOut(Noisy):
    __getitems__ = None


FETCHES = {
    "getitems": lambda: {"dataset": Columnar(), "collate_fn": identity},
    "getitems_in_subset": lambda: {"dataset": data.Subset(Columnar(), [9, 3, 5, 1]), "collate_fn": identity},
    "getitems_unbatched": lambda: {"dataset": Columnar(4), "batch_size": None},
    "getitems_none": lambda: {"dataset": OptsOut()},
    "stack": lambda: {"dataset": data.StackDataset(a=Noisy(), b=range(23))},
    "concat": lambda: {"dataset": Noisy(4) + Noisy(5), "shuffle": True},
    "split": lambda: {"dataset": data.random_split(Noisy(), [20, 3])[0], "shuffle": True},
    "chain": lambda: {"dataset": NoisyStream() + NoisyStream()},
    "keys": lambda: {"dataset": {"a": 1, ("b", 2): 2, None: 3}, "sampler": ["a", ("b", 2), None]},
    "list_as_index": lambda: {"dataset": np.arange(9), "batch_size": None, "sampler": [[1, 2], [8]]},
    "drawing_collate": lambda: {"dataset": Noisy(), "collate_fn": lambda samples: (samples, draws())},
    "unbatched_collate": lambda: {"dataset": Noisy(5), "batch_size": None, "collate_fn": repr},
    "none_as_batch": lambda: {"dataset": Noisy(5), "collate_fn": lambda samples: None},
    "empty_batch": lambda: {"dataset": Noisy(), "batch_size": 1, "batch_sampler": [[1], [], [2]]},
    "failing": lambda: {"dataset": Calls(lambda index: (draws(), 1 / (index - 4)), 20)},
}


@pytest.mark.parametrize("mode", ["inline", "two"])
@pytest.mark.parametrize("fetch", FETCHES)
@pytest.mark.fork
def test_ways_to_fetch(fetch, mode):
    same_as_torch(
        lambda loader_class: drain(loader_class(**{"batch_size": 3, **FETCHES[fetch](), **MODES[mode]}))
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.fork
def test_worker_info_and_init_function(mode):
    class Marked(Noisy):
        mark = None

        def __getitem__(self, index):
            info = data.get_worker_info()
            return self.mark, info and (info.id, info.num_workers, info.seed, info.dataset is self), draws()

    def init(number):
        info = data.get_worker_info()
        info.dataset.mark = (number, torch.initial_seed() == info.seed, draws(), torch.get_num_threads())
        np.random.seed(torch.initial_seed() % 2**32)

    def run(loader_class):
        return train(loader_class(Marked(4), None, worker_init_fn=init, **MODES[mode]), (9, 9))

    same_as_torch(run)
    assert data.get_worker_info() is None


@pytest.mark.parametrize("mode", ["two", "persistent"])
def test_only_fresh_workers_see_a_changed_dataset(mode):
    def run(loader_class):
        values = [1, 2, 3]
        loader = loader_class(values, **MODES[mode])
        first = list(loader)
        values[0] = 9
        return first, list(loader)

    same_as_torch(run)


@sampled(mode=MODES, kind=["shuffled", "unshuffled", "map"])
def test_datapipes(mode, kind):
    def run(loader_class):
        if kind == "map":
            pipe = data.datapipes.map.SequenceWrapper(range(14))
        else:
            pipe = data.datapipes.iter.IterableWrapper(range(14)).shuffle().sharding_filter()
        return train(loader_class(pipe, 3, shuffle=kind != "unshuffled", **MODES[mode]), (99, 99))

    same_as_torch(run)


def test_out_of_order_delivers_around_a_stuck_batch():
    release = multiprocessing.Event()

    def stuck_at_zero(index):
        assert index or release.wait(60)
        return index

    iterator = iter(stoker.DataLoader(Calls(stuck_at_zero, 30), None, num_workers=2, in_order=False))
    early = take(iterator, 10)
    release.set()
    assert 0 not in early
    assert sorted([*early, *iterator]) == list(range(30))


@pytest.mark.parametrize("dataset", [Noisy(), NoisyStream()], ids=["map", "stream"])
def test_out_of_order_gives_torchs_batches_in_some_order(dataset):
    def run(loader_class):
        loader = loader_class(dataset, 2, shuffle=isinstance(dataset, Noisy), num_workers=2, in_order=False)
        return [sorted(batch[0].tolist() for batch in loader) for _ in range(2)]

    same_as_torch(run)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Noisy(), NoisyStream(), data.TensorDataset(torch.arange(9))])
@pytest.mark.fork
def test_batch_transform_equals_the_end_of_a_collate_function(workers, dataset):
    def transform(batch):
        return batch, worker_id(), draws()

    def run(loader_class):
        options = {"collate_fn": lambda samples: transform(data.default_collate(samples))}
        if loader_class is stoker.DataLoader:
            options = {"batch_transform": transform}
        return list(loader_class(dataset, 2, num_workers=workers, **options))

    same_as_torch(run)
