"""`on_error`, `max_errors` and `loader.errors`."""

import itertools
import json

import pytest
import torch
from torch.utils.data import BatchSampler, Dataset, Subset, SubsetRandomSampler

import stoker
from support import faults
from support.faults import BAD, BATCH, LENGTH, indices_of, outcomes
from support.matrix import sampled

WORKERS = {
    "none": {"num_workers": 0},
    "threads": {"num_workers": 2, "executor": "thread"},
    "processes": {"num_workers": 2},
}
everywhere = pytest.mark.parametrize("workers", WORKERS)
SOME = (0, 3, BAD, 22, 39)


class Corrupt(Dataset):
    def __init__(self, bad=SOME, width=2, length=LENGTH):
        self.bad, self.width, self.length, self.calls = set(bad), width, length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"file {index} is corrupt")
        noise = torch.from_numpy(stoker.context().rng.random(self.width))
        return {"index": index, "data": index + noise}


class CorruptBatches(Corrupt):
    def __getitems__(self, indices):
        self.calls.append(list(indices))
        return [self[index] for index in indices]


class CorruptColumns(Corrupt):
    def __getitems__(self, indices):
        return torch.utils.data.default_collate([self[index] for index in indices])


@sampled(workers=WORKERS, make=[Corrupt, CorruptBatches], width=[2, 20_000], concurrency=[1, 4], pairs=True)
def test_skip_leaves_the_sample_out_logs_it_and_lists_it(workers, make, width, concurrency):
    options = {"on_error": "skip", "concurrency": concurrency, **WORKERS[workers]}
    with faults.loader(make(width=width), **options) as loader, faults.logged_warnings() as warnings:
        batches = list(loader)
        listed = [(bad.index, type(bad.error), str(bad.error)) for bad in loader.errors]
    good = [[i for i in range(begin, begin + BATCH) if i not in SOME] for begin in range(0, LENGTH, BATCH)]
    assert [batch["index"].tolist() for batch in batches] == good
    assert all((batch["data"].floor() == batch["index"][:, None]).all() for batch in batches)
    assert listed == [(index, OSError, f"file {index} is corrupt") for index in SOME]
    assert warnings == [f"Skipped index {index}: OSError: file {index} is corrupt" for index in SOME]


@everywhere
@pytest.mark.parametrize("batching", ["loader", "batch sampler"])
def test_with_drop_last_skip_fills_the_batch_as_replace_does(workers, batching):
    def make(on_error):
        options = {"drop_last": True, "shuffle": True}
        if batching == "batch sampler":
            batches = BatchSampler(SubsetRandomSampler(range(LENGTH)), BATCH, drop_last=True)
            options = {"batch_size": 1, "batch_sampler": batches}
        return faults.loader(Corrupt(), on_error=on_error, seed=0, **options, **WORKERS[workers])

    with make("replace") as replacing, make("skip") as first, make("skip") as resumed:
        expected = outcomes(replacing)
        with faults.logged_warnings() as warnings:
            found = [faults.plain(batch) for batch in itertools.islice(first, 4)]
            resumed.load_state_dict(first.state_dict())
            found += outcomes(resumed)
        assert sorted(bad.index for bad in resumed.errors) == list(SOME)
    assert found == expected
    assert {len(indices) for indices, _ in found} == {BATCH}
    assert [text.split()[0] for text in warnings] == ["Replaced"] * len(SOME)


@everywhere
def test_a_wholly_bad_batch_is_dropped_on_one_rank(workers):
    found = faults.run(Corrupt(range(4, 8)), on_error="skip", **WORKERS[workers])
    assert len(found) == LENGTH // BATCH - 1
    assert indices_of(found) == [*range(4), *range(8, LENGTH)]


@everywhere
def test_a_wholly_bad_batch_raises_on_several_ranks(workers):
    dataset = Corrupt(range(8, 16))
    sampler = stoker.DistributedSampler(dataset, num_replicas=2, rank=0, shuffle=False)
    with faults.logged_warnings() as warnings:
        found = faults.run(dataset, sampler=sampler, on_error="skip", **WORKERS[workers])
    assert list(faults.errors_in(found)) == [1]
    assert type(found[1]) is OSError
    assert 'use on_error="replace"' in str(found[1])
    assert not any("Skipped" in text for text in warnings)


@pytest.mark.parametrize(("on_error", "count"), [("skip", LENGTH - len(SOME)), ("replace", LENGTH)])
def test_without_batches(on_error, count):
    found = [sample["index"] for sample in faults.loader(Corrupt(), batch_size=None, on_error=on_error)]
    assert len(found) == count
    assert set(found) == set(range(LENGTH)) - set(SOME)


@pytest.mark.parametrize("make", [Corrupt, CorruptBatches])
def test_replace_keeps_the_sizes_and_chooses_alike_on_any_workers(make):
    runs = [faults.run(make(), on_error="replace", seed=1, shuffle=True, **each) for each in WORKERS.values()]
    assert runs[0] == runs[1] == runs[2]
    assert [len(batch[0]) for batch in runs[0]] == [BATCH] * (LENGTH // BATCH)
    assert set(indices_of(runs[0])) == set(range(LENGTH)) - set(SOME)


def own_order():
    yield from range(1, LENGTH, 2)


SAMPLERS = {
    "stoker's": lambda dataset: stoker.DistributedSampler(dataset, num_replicas=2, rank=1),
    "torch's": lambda dataset: torch.utils.data.DistributedSampler(dataset, num_replicas=2, rank=1),
    "subset": lambda _: SubsetRandomSampler(range(1, LENGTH, 2)),
    "list": lambda _: list(own_order()),
    "generator": lambda _: own_order(),
}


@sampled(sampler=SAMPLERS, workers=WORKERS)
def test_a_substitute_is_of_this_ranks_epoch(sampler, workers):
    share = sorted(SAMPLERS[sampler](Corrupt()))
    dataset = Corrupt(share[1::7])
    found = faults.run(dataset, sampler=SAMPLERS[sampler](dataset), on_error="replace", **WORKERS[workers])
    assert len(indices_of(found)) == len(share)
    assert set(indices_of(found)) == set(share) - dataset.bad


def test_an_order_that_can_be_indexed_offers_the_whole_epoch():
    found = faults.run(Corrupt(range(LENGTH - 1)), on_error="replace", num_workers=0)
    assert indices_of(found) == [LENGTH - 1] * LENGTH


def test_any_other_order_offers_this_batch_and_earlier_ones():
    dataset = Corrupt([1, 3, 5, 7, 17, 19, 21, 23])
    found = faults.run(dataset, sampler=own_order(), on_error="replace", num_workers=0)
    assert list(faults.errors_in(found)) == [0]
    assert set(found[2][0]) <= {9, 11, 13, 15}


@everywhere
def test_replace_raises_if_no_sample_is_good(workers):
    found = faults.run(Corrupt(range(8), length=8), on_error="replace", **WORKERS[workers])
    assert [type(error) for error in found] == [OSError, OSError]
    assert "found no good sample" in str(found[0])


@sampled(workers=WORKERS, on_error=["skip", "replace"])
def test_max_errors_counts_each_epoch_afresh(workers, on_error):
    options = {"on_error": on_error, **WORKERS[workers]}
    with faults.loader(Corrupt(), max_errors=len(SOME), **options) as loader:
        for _ in range(2):
            assert not faults.errors_in(outcomes(loader))
            assert len(loader.errors) == len(SOME)
    found = faults.run(Corrupt(), max_errors=len(SOME) - 1, **options)
    assert list(faults.errors_in(found)) == [len(found) - 1]
    assert type(found[-1]) is OSError
    assert "index 39 makes 5 bad samples in this epoch, more than max_errors=4" in str(found[-1])


def test_max_errors_none_is_no_cap():
    dataset = Corrupt(range(0, 400, 2), length=400)
    assert len(indices_of(faults.run(dataset, on_error="skip", max_errors=None, num_workers=0))) == 200


def test_errors_lists_only_what_the_trainer_has_received():
    with faults.loader(Corrupt(), on_error="skip", num_workers=2) as loader:
        for number, _ in enumerate(loader):
            assert [bad.index for bad in loader.errors] == [i for i in SOME if i // BATCH <= number]


def test_on_error_covers_only_the_fetch():
    found = faults.run(Corrupt(()), on_error="skip", collate_fn=lambda _: faults.strike("raise"))
    assert [type(error) for error in found] == [faults.Injected] * (LENGTH // BATCH)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_an_iterable_dataset_is_refused(on_error):
    with pytest.raises(ValueError, match="needs a map-style dataset"):
        faults.loader(faults.FaultyStream(), on_error=on_error)


def test_a_subset_is_unwrapped():
    class Counted(Corrupt):
        def __getitem__(self, index):
            self.calls.append(index)
            return super().__getitem__(index)

    dataset = Counted([11])
    with faults.loader(
        Subset(Subset(dataset, range(5, 20)), range(5, 9)), on_error="skip", num_workers=0
    ) as loader:
        assert indices_of(outcomes(loader)) == [10, 12, 13]
        assert [bad.index for bad in loader.errors] == [1]
    assert dataset.calls == [10, 11, 12, 13]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(8))])
def test_getitems_is_called_once_a_batch_and_after_a_failure_once_an_index(wrap):
    dataset = CorruptBatches([5], length=8)
    faults.run(wrap(dataset), on_error="skip", num_workers=0)
    assert dataset.calls == [[0, 1, 2, 3], [4, 5, 6, 7], [4], [5], [6], [7]]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_getitems_that_returns_columns(on_error):
    found = faults.run(CorruptColumns(), on_error=on_error, collate_fn=lambda columns: columns, num_workers=0)
    assert set(indices_of(found)) == set(range(LENGTH)) - set(SOME)
    assert len(indices_of(found)) == LENGTH - len(SOME) * (on_error == "skip")


class Unindexed:
    def __iter__(self):
        return iter(range(LENGTH))


ORDERS = {
    "seeded": lambda: {"seed": 1, "shuffle": True},
    "torch's shuffle": lambda: {"shuffle": True},
    "sampler": lambda: {"sampler": Unindexed()},
}


@sampled(workers=WORKERS, on_error=["skip", "replace"], order=ORDERS, pairs=True)
def test_exact_across_a_resume(workers, on_error, order):
    def new_loader():
        options = {"on_error": on_error, "max_errors": 8, **ORDERS[order](), **WORKERS[workers]}
        return faults.loader(Corrupt([*SOME, 12, 13, 14, 15]), **options)

    def comparable(found):
        return [type(batch) if isinstance(batch, Exception) else batch for batch in found]

    def listed(loader):
        return [(bad.index, type(bad.error), str(bad.error)) for bad in loader.errors]

    with new_loader() as loader:
        expected, errors = comparable(outcomes(loader)), listed(loader)
    assert OSError in expected  # the ninth bad sample, so the count has to be exact too
    for steps in range(1, expected.index(OSError) + 1, 2):
        with new_loader() as loader:
            batches = iter(loader)
            head = [faults.plain(next(batches)) for _ in range(steps)]
            state = json.loads(json.dumps(loader.state_dict()))
        with new_loader() as loader:
            loader.load_state_dict(state)
            assert head + comparable(outcomes(loader)) == expected
            assert listed(loader) == errors
