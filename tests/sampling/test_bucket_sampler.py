"""`BucketSampler` alone and under a loader. Its resumes are in tests/resume/test_resume_buckets.py."""

import copy
import math
import pickle
import random
from itertools import chain, combinations, islice

import datasets
import numpy as np
import pyarrow
import pytest
import torch

import stoker
from stoker import BucketSampler
from support.buckets import check_steps, loader_of, random_lengths, utterances

LENGTHS = utterances(600)


def of_all_ranks(lengths, budget, world, **options):
    return [BucketSampler(lengths, budget, num_replicas=world, rank=rank, **options) for rank in range(world)]


def padded(lengths, batches):
    return np.array([len(batch) * lengths[batch].max() for batch in batches])


@pytest.mark.parametrize("seed", range(150))
def test_each_sample_comes_once_in_equally_many_batches_that_fit(seed):
    rng = random.Random(seed)
    lengths = random_lengths(rng)
    world = rng.randint(1, min(len(lengths), 9))
    budget = (max(lengths) or 1) * rng.choice([2, 2.5, 7, 40, 1e6])
    most = rng.choice([None, None, 2, 5]) if len(lengths) > 2 * world else None
    samplers = of_all_ranks(
        lengths, budget, world, max_batch_size=most, shuffle=rng.random() < 0.8, seed=seed
    )
    for _ in range(2):
        shares = list(map(list, samplers))
        assert sorted(check_steps(shares, lengths, budget, most)) == list(range(len(lengths)))
        assert {len(sampler) for sampler in samplers} == {len(shares[0])}


@pytest.mark.parametrize("seed", range(100))
def test_a_tight_budget_is_refused_only_where_no_equal_shares_exist(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(20, 100) for _ in range(rng.randint(1, 30))]
    world, rest, fewest = rng.randint(1, 8), sorted(lengths, reverse=True), 0
    while rest:
        rest, fewest = rest[100 // rest[0] :], fewest + 1
    if math.ceil(fewest / world) * world > len(lengths):
        with pytest.raises(ValueError, match="without repeating or dropping"):
            BucketSampler(lengths, 100, num_replicas=world, rank=0)
    else:
        shares = list(map(list, of_all_ranks(lengths, 100, world)))
        assert sorted(check_steps(shares, lengths, 100)) == list(range(len(lengths)))


def test_padding_fill_balance_and_variety_on_utterances():
    lengths, budget = utterances(100_000), 230
    samplers = of_all_ranks(lengths, budget, 8)
    shares = list(map(list, samplers))
    sizes = np.array([padded(lengths, share) for share in shares])
    assert 1 - lengths.sum() / sizes.sum() < 0.02
    assert sizes.mean() > 0.95 * budget
    assert (sizes.max(axis=0) < 1.1 * sizes.mean(axis=0)).all()
    longest = np.array([[lengths[batch].max() for batch in share] for share in shares])
    assert np.median(longest.max(axis=0) / longest.min(axis=0)) < 1.02
    assert abs(np.corrcoef(longest[0], np.arange(len(longest[0])))[0, 1]) < 0.15

    later = {index: n for n, batch in enumerate(chain(*samplers)) for index in batch}
    again = [later[one] == later[other] for batch in shares[0] for one, other in combinations(batch, 2)]
    assert np.mean(again) < 0.1


def test_one_huge_sample_does_not_coarsen_the_buckets():
    lengths = np.append(utterances(20_000), 2e4)
    batches = [batch for batch in BucketSampler(lengths, 2e4, max_batch_size=30) if len(batch) > 1]
    assert 1 - lengths[:-1].sum() / padded(lengths, batches).sum() < 0.03


def test_equal_lengths_are_shuffled_freely_and_fill_the_budget_exactly():
    sampler = BucketSampler([0.1] * 1000, 1)
    first, second = list(sampler), list(sampler)
    assert {len(batch) for batch in first} == {10}
    assert max(len(set(one) & set(other)) for one in first for other in second) < 5


def test_without_shuffle_the_longest_come_first_in_every_epoch():
    sampler = BucketSampler([1, 6, 2, 3, 3, 1], 6, shuffle=False)
    assert list(sampler) == list(sampler) == [[1], [3, 4], [2, 0, 5]]


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        iter,
        np.array,
        lambda values: np.array(values, dtype=">u2"),
        lambda values: np.array(values[::-1], dtype=np.float32)[::-1],
        torch.tensor,
        lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
        lambda values: dict(enumerate(values)).values(),
        lambda values: pyarrow.chunked_array([values[:7], values[7:]]),
        lambda values: datasets.Dataset.from_dict({"n": values})["n"],
        lambda values: datasets.Dataset.from_dict({"n": values}).with_format("torch")["n"],
        lambda values: datasets.Dataset.from_dict({"n": values[::-1]}).select(range(199, -1, -1))["n"],
    ],
)
def test_any_column_gives_the_batches_of_a_list(convert):
    values = [number * 7 % 90 for number in range(200)]
    sampler, plain = BucketSampler(convert(values), torch.tensor(400)), BucketSampler(values, 400)
    assert list(sampler) == list(plain)
    assert sampler.identity() == plain.identity()


def test_the_users_lengths_are_neither_changed_nor_followed():
    lengths = LENGTHS.copy()
    sampler = BucketSampler(lengths, 100)
    assert (lengths == LENGTHS).all()
    lengths[:] = 1
    assert list(sampler) == list(BucketSampler(LENGTHS, 100))


@pytest.mark.parametrize(
    ("lengths", "options", "kind", "message"),
    [
        ([1, -2, 3], {}, ValueError, r"lengths\[1\] is negative \(-2\)"),
        ([1] * 70_000 + [math.nan], {}, ValueError, r"lengths\[70000\] is NaN"),
        ([1, None], {}, ValueError, r"lengths\[1\] is NaN or missing"),
        ([1, 11, 30], {}, ValueError, r"lengths\[1\] is 11.0, which is over the budget of 10\b.*30"),
        ([math.inf], {}, ValueError, "over the budget"),
        ([], {}, ValueError, "empty"),
        ([1, 2], {"num_replicas": 3, "rank": 0}, ValueError, "fewer samples than ranks"),
        ([1] * 3, {"num_replicas": 2, "rank": 0, "max_batch_size": 1}, ValueError, "larger budget or max_b"),
        ([[1, 2], [3]], {}, TypeError, "one number for each sample"),
        ([[1, 2], [3, 4]], {}, TypeError, "one number for each sample"),
        (["1", "2"], {}, TypeError, "one number for each sample"),
        ({0: 5}, {}, TypeError, "of type dict"),
        (7, {}, TypeError, "of type int"),
        (np.array(7), {}, TypeError, "of type ndarray"),
        ([1], {"budget": 0}, ValueError, "above 0"),
        ([1], {"budget": math.nan}, ValueError, "above 0"),
        ([1], {"budget": "10"}, TypeError, "budget must be a number"),
        ([1], {"max_batch_size": 0}, ValueError, "max_batch_size must be"),
        ([1], {"shuffle": 1}, TypeError, "True or False"),
        ([1, 2], {"num_replicas": 2, "rank": 2}, ValueError, "Invalid rank 2"),
    ],
)
def test_bad_arguments_are_refused_at_construction(lengths, options, kind, message):
    with pytest.raises(kind, match=message):
        BucketSampler(lengths, **{"budget": 10, **options})


def test_a_loader_refuses_another_count_and_a_second_batching():
    sampler = BucketSampler(LENGTHS, 100)
    with pytest.raises(ValueError, match="has 600 lengths, but the dataset has 601 samples"):
        stoker.DataLoader(range(601), batch_sampler=sampler)
    with pytest.raises(ValueError, match="pass it as batch_sampler"):
        stoker.DataLoader(range(600), sampler=sampler)


def test_it_may_be_made_before_the_process_group_but_not_read(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = stoker.DataLoader(range(600), batch_sampler=BucketSampler(LENGTHS, 100))
    with pytest.raises(ValueError, match="there is no process group"):
        iter(loader)


def epochs(count, **options):
    sampler = BucketSampler(LENGTHS, 100, **options)
    return [list(sampler) for _ in range(count)]


def test_epochs_and_seeds_differ_in_their_members():
    first, second, other = (set(map(frozenset, each)) for each in (*epochs(2), *epochs(1, seed=1)))
    assert len(first & second) < len(first) / 4 > len(first & other)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.utils.data.DataLoader, {}),
        (torch.utils.data.DataLoader, {"num_workers": 1}),
        (torch.utils.data.DataLoader, {"num_workers": 1, "persistent_workers": True}),
        (stoker.DataLoader, {}),
        (stoker.DataLoader, {"num_workers": 2}),
        (stoker.DataLoader, {"num_workers": 2, "executor": "thread", "seed": 3}),
        (stoker.DataLoader, {"num_workers": "auto", "prefetch_next_epoch": True}),
    ],
)
@pytest.mark.foreign_resources
def test_it_moves_on_by_itself_until_set_epoch(kind, options):
    sampler, expected = BucketSampler(LENGTHS, 100), epochs(6)
    loader = kind(range(600), batch_sampler=sampler, collate_fn=list, **options)
    assert list(loader) == expected[0]
    assert list(islice(loader, 2)) == expected[1][:2]
    assert list(loader) == expected[2]
    for epoch in (5, 0):
        sampler.set_epoch(epoch)
        assert list(loader) == expected[epoch]
    assert len(loader) == len(expected[0])
    if kind is stoker.DataLoader:
        with loader, pytest.warns(UserWarning, match="repeats the same order"):
            assert list(loader) == expected[0]


def test_a_new_loader_goes_on_with_the_next_epoch_whoever_has_looked_at_the_sampler():
    sampler = BucketSampler(LENGTHS, 100)
    for expected in epochs(3):
        next(iter(sampler))  # on one rank alone, perhaps
        assert list(stoker.DataLoader(range(600), batch_sampler=sampler, collate_fn=list)) == expected


def test_from_torch_goes_on_with_the_next_epoch():
    theirs = torch.utils.data.DataLoader(
        range(600), batch_sampler=BucketSampler(LENGTHS, 100), collate_fn=list
    )
    assert [list(theirs), list(stoker.DataLoader.from_torch(theirs))] == epochs(2)


def test_copies_give_the_same_batches():
    sampler = BucketSampler(LENGTHS, 100)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(copy.deepcopy(sampler)) == list(sampler)


def test_a_dataset_may_take_whole_batches_as_its_indices():
    loader = stoker.DataLoader(torch.arange(600), None, sampler=BucketSampler(LENGTHS, 100))
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == epochs(2)


class Failing:
    def __init__(self, size, bad):
        self.size, self.bad = size, set(bad)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("damaged")
        return index


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_bad_samples_leave_the_batches_within_the_budget(policy, workers):
    bad = {*range(0, 600, 9), int(LENGTHS.argmax()), int(LENGTHS.argmin())}
    options = {"dataset": Failing(600, bad), "on_error": policy, "num_workers": workers, "seed": 0}
    loader = loader_of(LENGTHS, 100, **options)
    batches, (planned,) = list(loader), epochs(1)
    check_steps([batches], LENGTHS, 100)
    assert {each.index for each in loader.errors} == bad
    assert {*chain(*batches)} == set(range(600)) - bad
    if policy == "replace":
        assert list(map(len, batches)) == list(map(len, planned))
        assert padded(LENGTHS, batches).sum() < 1.03 * padded(LENGTHS, planned).sum()


def test_a_subclass_that_iterates_by_itself_keeps_the_budget_too():
    class Sorted(BucketSampler):
        def __iter__(self):
            return map(sorted, super().__iter__())

    dataset, sampler = Failing(600, range(0, 600, 9)), Sorted(LENGTHS, 200)
    loader = stoker.DataLoader(dataset, batch_sampler=sampler, collate_fn=list, on_error="replace")
    assert len(check_steps([list(loader)], LENGTHS, 200)) == 600


def test_a_bad_sample_that_is_a_batch_alone_is_replaced():
    loader = loader_of([9, 1, 1, 1], 9, 2, 0, dataset=Failing(4, [0]), on_error="replace")
    assert list(loader) in ([[1]], [[2]], [[3]])
