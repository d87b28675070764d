"""`DataLoader.from_torch` gives the loader that the same arguments would have built."""

import inspect

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import stoker
from support.torch_oracle import assert_same, draws, seed_all

from_torch = stoker.DataLoader.from_torch


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(())


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(10))


class Pairs:
    """A batch sampler that is not torch's."""

    def __iter__(self):
        return iter([[1, 0], [3, 2]])


def generator(seed=3):
    return torch.Generator().manual_seed(seed)


def two_epochs(build):
    seed_all()
    loader = build()
    return [list(loader), list(loader), draws()]


DATA = Noisy()
# Each gives new arguments, since generators and DataPipes change as they are read.
ARGUMENTS = {
    "defaults": dict,
    "shuffled": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": generator()},
    "sampler": lambda: {"batch_size": 3, "sampler": WeightedRandomSampler([1, 2, 3], 7)},
    "replacement": lambda: {"sampler": RandomSampler(DATA, replacement=True)},
    "batch sampler": lambda: {"batch_sampler": BatchSampler(RandomSampler(DATA), 4, False)},
    "own batch sampler": lambda: {"batch_sampler": Pairs(), "collate_fn": list},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "workers": lambda: {"num_workers": 2, "persistent_workers": True, "worker_init_fn": torch.manual_seed},
    "stream": lambda: {"dataset": Counting(), "batch_size": 3, "drop_last": True},
    "unbatched stream": lambda: {"dataset": Counting(), "batch_size": None},
    "iterable DataPipe": lambda: {
        "dataset": IterableWrapper(range(10)).shuffle().sharding_filter(),
        "num_workers": 2,
    },
    "unshuffled DataPipe": lambda: {"dataset": IterableWrapper(range(10)).shuffle(), "shuffle": False},
    "map DataPipe": lambda: {"dataset": SequenceWrapper(range(10)), "batch_size": 3, "shuffle": True},
}


def arguments(name):
    return {"dataset": DATA} | ARGUMENTS[name]()


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_batches_are_torchs(name):
    ours = two_epochs(lambda: from_torch(DataLoader(**arguments(name))))
    assert_same(ours, two_epochs(lambda: DataLoader(**arguments(name))))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_seed_acts_as_in_the_constructor_and_replaces_a_generator(name):
    ours = two_epochs(lambda: from_torch(DataLoader(**arguments(name)), seed=0))
    assert_same(ours, two_epochs(lambda: stoker.DataLoader(**arguments(name) | {"generator": None}, seed=0)))


@pytest.mark.parametrize(
    ("name", "options", "dropped"),
    [
        ("shuffled", lambda: {"batch_size": 4}, []),
        ("shuffled", lambda: {"batch_size": None}, ["drop_last"]),
        ("shuffled", lambda: {"shuffle": False}, []),
        ("shuffled", lambda: {"generator": generator(5)}, []),
        ("shuffled", lambda: {"dataset": range(5)}, []),
        ("shuffled", lambda: {"dataset": Counting(), "shuffle": False}, []),
        ("shuffled", lambda: {"sampler": [4, 2, 0]}, ["shuffle"]),
        ("shuffled", lambda: {"batch_sampler": Pairs()}, ["batch_size", "shuffle", "drop_last"]),
        ("defaults", lambda: {"shuffle": True}, []),
        ("sampler", lambda: {"batch_size": 2, "drop_last": True}, []),
        ("unbatched", lambda: {"batch_size": 4}, []),
        ("stream", lambda: {"batch_size": 4, "num_workers": 1}, []),
        ("workers", lambda: {"num_workers": 0}, ["persistent_workers"]),
    ],
)
def test_options_replace_the_loaders_arguments(name, options, dropped):
    def direct():
        kept = {key: value for key, value in arguments(name).items() if key not in dropped}
        return DataLoader(**kept | options())

    assert_same(
        two_epochs(lambda: from_torch(DataLoader(**arguments(name)), **options())), two_epochs(direct)
    )


def test_every_argument_is_passed_on():
    theirs = DataLoader(
        DATA,
        3,
        sampler=[1, 2],
        num_workers=2,
        collate_fn=list,
        pin_memory=True,
        drop_last=True,
        timeout=9,
        worker_init_fn=print,
        multiprocessing_context="spawn",
        generator=generator(),
        prefetch_factor=5,
        persistent_workers=True,
        pin_memory_device="cpu",
        in_order=False,
    )
    ours = from_torch(theirs)
    for name in inspect.signature(DataLoader).parameters.keys() - {"shuffle", "batch_sampler"}:
        assert getattr(ours, name) is getattr(theirs, name), name
    alone = from_torch(theirs, num_workers=0)
    assert (alone.prefetch_factor, alone.timeout, alone.multiprocessing_context) == (None, 0, None)
    assert from_torch(theirs, executor="thread", num_workers=1).multiprocessing_context is None


def test_torchs_default_prefetch_factor_does_not_cap_reading_ahead():
    ours, direct = from_torch(DataLoader(DATA, num_workers=1)), stoker.DataLoader(DATA, num_workers=1)
    assert type(ours.prefetch_factor) is type(direct.prefetch_factor)


def test_a_state_fits_the_loader_that_the_constructor_builds():
    first = from_torch(DataLoader(DATA, 2, shuffle=True), seed=0)
    next(batches := iter(first))
    second = stoker.DataLoader(DATA, 2, shuffle=True, seed=0)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


def test_only_torchs_batch_sampler_can_be_given_another_size():
    theirs = DataLoader(range(6), batch_sampler=BatchSampler(SequentialSampler(range(5)), 4, True))
    assert [batch.tolist() for batch in from_torch(theirs, batch_size=2)] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="Pairs decides its batches, so batch_size"):
        from_torch(DataLoader(DATA, batch_sampler=Pairs()), batch_size=1)


def test_shuffle_does_not_replace_a_users_sampler():
    with pytest.raises(ValueError, match="mutually exclusive with shuffle"):
        from_torch(DataLoader(DATA, sampler=[1, 2]), shuffle=True)


def test_a_stoker_loader_passes_on_its_own_options_and_not_its_position():
    def build(**options):
        return stoker.DataLoader(DATA, 3, True, **{"seed": 1, "batch_transform": torch.neg} | options)

    used = build(num_workers=1, sample_timeout=30)
    used.set_epoch(4)
    for options in ({}, {"seed": 2}, {"seed": None}, {"num_workers": 0}):
        ours = two_epochs(lambda: from_torch(used, **options))  # noqa: B023
        assert_same(ours, two_epochs(lambda: build(**{"num_workers": 1} | options)))  # noqa: B023
    assert from_torch(used, generator=generator()).seed is None


@pytest.mark.parametrize("name", ["defaults", "shuffled", "sampler"])
def test_auto_acts_as_in_the_constructor(name):
    ours = two_epochs(lambda: from_torch(DataLoader(**arguments(name)), num_workers="auto"))
    assert_same(ours, two_epochs(lambda: stoker.DataLoader(**arguments(name), num_workers="auto")))


@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, {"num_workers": 1}])
def test_a_drawn_seed_is_passed_on(options):
    used = stoker.DataLoader(
        DATA, 3, True, num_workers="auto", generator=generator(), prefetch_next_epoch=True
    )
    with used, from_torch(used, **options) as copied:
        assert_same(list(copied), list(used))


def test_a_subclass_of_stokers_builds_itself():
    class Mine(stoker.DataLoader):
        pass

    assert type(Mine.from_torch(DataLoader(DATA))) is Mine


@pytest.mark.parametrize("hook", ["__iter__", "_get_iterator", "_index_sampler", "_auto_collation"])
def test_a_class_that_changes_iteration_is_refused(hook):
    base = type("Changed", (DataLoader,), {hook: getattr(DataLoader, hook)})
    with pytest.raises(TypeError, match=f"Changed changes how a loader iterates, in {hook}.*stoker.prefetch"):
        from_torch(type("Child", (base,), {})(DATA))


def test_a_patched_instance_is_refused():
    theirs = DataLoader(DATA)
    theirs._get_iterator = lambda: iter([])
    with pytest.raises(TypeError, match="_get_iterator"):
        from_torch(theirs)


def test_a_length_of_its_own_is_refused_only_if_it_differs():
    class Ten(DataLoader):
        def __len__(self):
            return 10

    assert len(from_torch(Ten(DATA))) == 10
    with pytest.raises(TypeError, match="length of its own"):
        from_torch(Ten(DATA, 2))


def test_torchdatas_loader_is_refused_with_the_way_out():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with pytest.raises(TypeError, match="same arguments"):
        from_torch(StatefulDataLoader(DATA))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="builtins.list is not one"):
        from_torch([1, 2])
    with pytest.raises(TypeError, match="sede"):
        from_torch(DataLoader(DATA), sede=0)
    with pytest.raises(ValueError, match="only one of them"):
        from_torch(DataLoader(DATA), seed=0, generator=generator())
