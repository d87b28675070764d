"""A `BucketSampler`'s state, on any rank, world size and budget."""

import json
import random
from itertools import islice

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from support.buckets import check_steps, loader_of, random_lengths, utterances

LENGTHS = utterances(600)


def stored(loader, **options):
    return json.loads(json.dumps(loader.state_dict(**options)))


def state_after(steps, loader):
    with loader:
        batches = iter(loader)
        return list(islice(batches, steps)), stored(loader)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.full) for n in range(24, 150))]
)
def test_chains_of_resumes_give_each_sample_once_an_epoch(seed):
    rng = random.Random(seed)
    lengths, state, seen, epoch = random_lengths(rng), None, [], 0
    options = {"seed": rng.choice([None, 1]), "shuffle": rng.random() < 0.8}
    while epoch < 2:
        world = rng.randint(1, min(4, len(lengths)))
        budget, most = (max(lengths) or 1) * rng.choice([2, 3.5, 20]), rng.choice([None, None, 8])
        loaders = [loader_of(lengths, budget, world, rank, most=most, **options) for rank in range(world)]
        try:
            for loader in loaders if state else ():
                loader.load_state_dict(state)
        except stoker.StateMismatch:
            assert 0 < len(lengths) - len(seen) < world
            continue
        assert {loader.epoch for loader in loaders} == {epoch}
        steps = rng.choice([0, 1, rng.randint(0, len(loaders[0])), len(loaders[0]) // 2 + 1])
        shares = [list(islice(iter(loader), steps)) for loader in loaders]
        seen += check_steps(shares, lengths, budget, most)
        state = stored(rng.choice(loaders))
        if len(shares[0]) < steps:
            assert sorted(seen) == list(range(len(lengths)))
            seen, epoch = [], epoch + 1


@pytest.mark.parametrize("options", [{}, {"seed": 0, "num_workers": 2}, {"seed": 0, "on_error": "replace"}])
def test_a_resume_at_any_step_gives_the_unbroken_batches(options):
    def build(rank):
        return loader_of(LENGTHS, 400, 2, rank, **options)

    loader, states = build(0), []
    for _ in range(2):
        states += [stored(loader) for _ in loader]
    other = build(1)
    unbroken = [batch for _ in range(3) for batch in other]
    for done, state in list(enumerate(states, 1))[:: 3 if options else 1]:
        (loader := build(1)).load_state_dict(state)
        assert [batch for _ in range(loader.epoch, 3) for batch in loader] == unbroken[done:]


def test_a_resume_after_another_budget_is_exact_too():
    _, state = state_after(5, loader_of(LENGTHS, 100, 3, 1, seed=0))
    (loader := loader_of(LENGTHS, 60, 2, 0, seed=0)).load_state_dict(state)
    batches = iter(loader)
    list(islice(batches, 4))
    (resumed := loader_of(LENGTHS, 60, 2, 0, seed=0)).load_state_dict(stored(loader))
    assert resumed.batches_done == 9
    assert list(resumed) == list(batches)
    (fresh := loader_of(LENGTHS, 60, 2, 0, seed=0)).set_epoch(1)
    assert list(resumed) == list(fresh)


def test_the_batch_that_ran_out_of_memory_comes_again_under_a_lower_budget():
    loader = loader_of(LENGTHS, 200, seed=0)
    *trained, _ = islice(iter(loader), 4)
    state = loader.state_dict(lag=1)
    loader.batch_sampler.budget /= 2
    loader.load_state_dict(state)
    rest = check_steps([list(loader)], LENGTHS, 100)
    assert sorted(check_steps([trained], LENGTHS, 200) + rest) == list(range(600))


@pytest.mark.parametrize("options", [{"seed": 0}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("change", [{"budget": 100}, {"max_batch_size": 7}])
def test_the_budget_may_change_after_the_load(change, options):
    trained, state = state_after(5, loader_of(LENGTHS, 200, **options))
    with loader_of(LENGTHS, 200, **options) as loader:
        loader.load_state_dict(state)
        vars(loader.batch_sampler).update(change)
        more, state = state_after(3, loader)
        loader.load_state_dict(state)
        rest = check_steps(
            [more + list(loader)], LENGTHS, change.get("budget", 200), change.get("max_batch_size")
        )
    assert sorted(check_steps([trained], LENGTHS, 200) + rest) == list(range(600))


def test_the_ranks_may_become_known_after_the_load():
    trained, state = state_after(5, loader_of(LENGTHS, 200, seed=0))
    loaders = [loader_of(LENGTHS, 200, None, None, seed=0) for _ in range(2)]
    for rank, loader in enumerate(loaders):
        loader.load_state_dict(state)
        loader.batch_sampler.framework_shard = rank, 2
    rest = check_steps(list(map(list, loaders)), LENGTHS, 200)
    assert sorted(check_steps([trained], LENGTHS, 200) + rest) == list(range(600))


def under(kind, budget=300, **options):
    return kind(range(600), batch_sampler=stoker.BucketSampler(LENGTHS, budget), collate_fn=list, **options)


@pytest.mark.foreign_resources
@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize(
    "build",
    [
        lambda: stoker.Pipeline(stoker.BucketSampler(LENGTHS, 300)),
        lambda: stoker.prefetch(stoker.BucketSampler(LENGTHS, 300)),
        lambda: stoker.prefetch(under(torch.utils.data.DataLoader)),
        lambda: stoker.prefetch(under(stoker.DataLoader, seed=0)),
        lambda: under(StatefulDataLoader),
        lambda: under(StatefulDataLoader, num_workers=1),
    ],
)
def test_other_loaders_resume_in_its_epoch_and_move_on(build):
    sampler, source = stoker.BucketSampler(LENGTHS, 300), build()
    expected = [list(sampler) for _ in range(3)]
    assert list(source) == expected[0]
    between = source.state_dict()
    batches = iter(source)
    assert [next(batches) for _ in range(3)] == expected[1][:3]
    for state, done in ((between, 0), (source.state_dict(), 3)):
        (resumed := build()).load_state_dict(state)
        assert [list(resumed), list(resumed)] == [expected[1][done:], expected[2]]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_another_librarys_loader_cannot_change_the_budget():
    loader, other = under(StatefulDataLoader), under(StatefulDataLoader, 200)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(stoker.StateMismatch, match=r"With stoker\.DataLoader, the budget"):
        next(iter(other))


def test_a_budget_that_is_changed_counts_from_the_next_pass():
    loader = loader_of(LENGTHS, 200, seed=0)
    batches = iter(loader)
    first = next(batches)
    loader.batch_sampler.budget = 50
    assert [first, *batches] == list(loader_of(LENGTHS, 200))
    assert len(check_steps([list(loader)], LENGTHS, 50)) == 600
    loader.batch_sampler.budget = 5
    with pytest.raises(ValueError, match="over the budget of 5"):
        iter(loader)


def test_the_state_does_not_grow_with_the_number_of_changes():
    loader, sizes = loader_of(utterances(30_000), 200, seed=0), []
    for budget in range(200, 260):
        batches = iter(loader)
        list(islice(batches, 3))
        state = stored(loader)
        loader.batch_sampler.budget = budget + 1
        loader.load_state_dict(state)
        sizes.append(len(json.dumps(state)))
    assert loader.batches_done == 180
    assert max(sizes) < 1200


def test_too_few_samples_for_the_new_ranks_are_refused_with_a_way_out():
    lengths = [1] * 12
    _, state = state_after(2, loader_of(lengths, 5, seed=0))
    loader = loader_of(lengths, 5, 3, 0, seed=0)
    with pytest.raises(stoker.StateMismatch, match="the last 2 samples cannot give each of 3 ranks"):
        loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="leaves them out"):
        loader.load_state_dict(state, strict=False)
    assert [len(list(loader)) for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: loader_of(LENGTHS[::-1], 100), "the digest of the lengths differs"),
        (lambda: loader_of(LENGTHS[:40], 100), "the dataset length differs"),
        (lambda: loader_of(LENGTHS, 100, shuffle=False), "the shuffle differs"),
        (lambda: stoker.DataLoader(range(600), 10), "the sampler differs"),
    ],
)
def test_other_data_is_refused_and_can_be_forced(other, message):
    _, state = state_after(3, loader_of(LENGTHS, 80))
    (loader := loader_of(LENGTHS, 100)).load_state_dict(state)
    _, state = state_after(1, loader)
    with pytest.raises(stoker.StateMismatch, match=message):
        other().load_state_dict(state)
    with pytest.warns(UserWarning, match=message):
        (forced := other()).load_state_dict(state, strict=False)
    list(forced)
    assert sum(map(len, forced)) == len(forced.dataset)


def test_a_state_from_before_the_buckets_can_be_forced():
    _, state = state_after(3, stoker.DataLoader(range(600), 10, shuffle=True, seed=0))
    with pytest.warns(UserWarning, match="the sampler differs"):
        (loader := loader_of(LENGTHS, 100, seed=0)).load_state_dict(state, strict=False)
    assert list(loader) == list(loader_of(LENGTHS, 100))[3:]


def test_auto_adopts_the_seed_on_another_world_size():
    saver = loader_of(LENGTHS, 100, 2, 1, num_workers="auto")
    before, state = state_after(4, saver)
    before += list(loader_of(LENGTHS, 100, 2, 0))[:4]
    with loader_of(LENGTHS, 70, num_workers="auto") as loader:
        loader.load_state_dict(state)
        assert sorted(check_steps([before + list(loader)], LENGTHS, 100)) == list(range(600))
    assert loader.seed == saver.seed


class Reversing:
    """A user's batch sampler around Stoker's."""

    def __init__(self, batch_sampler):
        self.batch_sampler = batch_sampler

    def __iter__(self):
        return (batch[::-1] for batch in self.batch_sampler)


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"num_workers": 1}])
def test_inside_a_users_batch_sampler_it_moves_on_and_resumes(options):
    def build():
        sampler = Reversing(stoker.BucketSampler(LENGTHS, 300))
        return stoker.DataLoader(range(600), batch_sampler=sampler, collate_fn=list, **options)

    plain, loader = build().batch_sampler, build()
    expected = [list(plain) for _ in range(3)]
    assert list(loader) == expected[0]
    between = stored(loader)
    _, inside = state_after(3, loader)
    for state, done in ((between, 0), (inside, 3)):
        (loader := build()).load_state_dict(state)
        assert [list(loader), list(loader)] == [expected[1][done:], expected[2]]
