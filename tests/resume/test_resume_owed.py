"""A batch is owed until the trainer has it: after an error, after leaving a pass, and in `batches_done`."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import stoker
from stoker.loader import runs
from stoker.state import loader_format
from support.resuming import Case, RewindingSampler, SavesAt, indices, steps, through_json


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("data", ["map", "stateful map", "stream", "stateful stream"])
def test_a_job_that_saves_as_it_fails_gets_that_batch_when_restarted(data, workers):
    case, seen = Case(data, options={"num_workers": workers}), []
    with Case(data, options=case.options, bad=(3,)).loader() as failing, pytest.raises(KeyError):
        seen.extend([part.tolist() for part in batch] for batch in failing)
    with case.loader() as restarted:
        restarted.load_state_dict(failing.state_dict())
        assert indices([*seen, *steps(restarted)]) == list(range(case.size))


class Endless(SavesAt, IterableDataset):
    """Goes on from where the last pass stopped."""

    def __iter__(self):
        info = get_worker_info()
        while True:
            self.at += 1
            yield self.at + (1000 * info.id if info else 0)


class FromTheTop(Endless):
    """Starts each pass again, unless a state was loaded just before."""

    start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        yield from super().__iter__()

    def load_state_dict(self, state):
        self.start = state["at"]


class ResetBySetEpoch(Endless):
    def set_epoch(self, epoch):
        self.at = 100 * epoch


READS_AHEAD = {
    "thread": {"num_workers": 1, "executor": "thread"},
    "persistent thread": {"num_workers": 1, "executor": "thread", "persistent_workers": True, "seed": 0},
    "persistent process": {"num_workers": 1, "persistent_workers": True, "seed": 0},
}


@pytest.mark.parametrize("kind", [Endless, FromTheTop, ResetBySetEpoch])
@pytest.mark.parametrize("options", READS_AHEAD)
@pytest.mark.parametrize("every", ["auto", 3])
@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_leaving_a_pass_is_as_if_nothing_had_been_read_ahead(kind, options, every, keeps_iterator):
    def passes(**more):
        seen = []
        with stoker.DataLoader(kind(), 2, snapshot_every_n_steps=every, **more) as loader:
            for epoch, count in enumerate([4, 0, 1, 3, 2]):
                loader.set_epoch(epoch)
                batches = iter(loader)
                seen.append([batch.tolist() for batch in itertools.islice(batches, count)])
                batches = batches if keeps_iterator else None
        return seen

    assert passes(**READS_AHEAD[options]) == passes()


def test_each_seeded_persistent_worker_goes_on_from_its_own_last_batch():
    with stoker.DataLoader(Endless(), None, num_workers=2, persistent_workers=True, seed=0) as loader:
        seen = [list(itertools.islice(loader, count)) for count in (1, 3, 2)]
    assert seen == [[1], [2, 1001, 3], [4, 1002]]


@pytest.mark.parametrize("options", READS_AHEAD)
def test_a_stateful_map_style_dataset_is_put_back_too(options):
    def traces(**more):
        with Case("stateful map", "sequential", "neither", more).loader() as loader:
            return [[batch[0][:, 1].tolist() for batch in itertools.islice(loader, 1)] for _ in range(3)]

    assert traces(**READS_AHEAD[options]) == traces() == [[[1, 2]], [[3, 4]], [[5, 6]]]


def test_a_stream_that_loads_lazily_can_be_rolled_back_in_mid_epoch():
    loader, start = stoker.DataLoader(FromTheTop(), None), stoker.DataLoader(FromTheTop(), None).state_dict()
    assert list(itertools.islice(loader, 3)) == [1, 2, 3]
    loader.load_state_dict(start)
    assert next(iter(loader)) == 1


class Shuffled(IterableDataset):
    def __iter__(self):
        left = list(map(float, range(30)))
        while left:
            yield {"signal": left.pop(torch.randint(len(left), ())), "mask": 1}


def state_amid_dropout(loader):
    seen = []
    for batch in itertools.islice(loader, 8):
        seen += batch["signal"].tolist()
        torch.rand(3)
    return seen, through_json(loader.state_dict())


def test_a_stream_that_shares_the_trainers_generators_is_replayed_exactly():
    (seen, state), resumed = (
        state_amid_dropout(stoker.DataLoader(Shuffled(), 2)),
        stoker.DataLoader(Shuffled(), 2),
    )
    resumed.load_state_dict(state)
    assert sorted(seen + [value for batch in resumed for value in batch["signal"].tolist()]) == list(
        range(30)
    )


def test_past_the_limit_it_warns_when_saving_and_refuses_to_resume(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_DRAWS", 3)
    with pytest.warns(UserWarning, match="Pass seed="):
        _, state = state_amid_dropout(loader := stoker.DataLoader(Shuffled(), 2))
    loader.load_state_dict(state)
    with pytest.raises(stoker.StateMismatch, match="digest"):
        list(loader)


@pytest.mark.parametrize("every", ["auto", 3])
def test_a_state_may_hold_a_global_generator(every):
    class Draws(Endless):
        def __iter__(self):
            return (random.random() for _ in super().__iter__())

        def state_dict(self):
            return {"at": self.at, "random": random.getstate()}

        def load_state_dict(self, state):
            self.at = state["at"]
            random.setstate(state["random"])

    first, second = (stoker.DataLoader(Draws(), None, snapshot_every_n_steps=every) for _ in range(2))
    samples = iter(first)
    list(itertools.islice(samples, 4))
    state, expected = first.state_dict(), list(itertools.islice(samples, 3))
    second.load_state_dict(state)
    assert list(itertools.islice(second, 3)) == expected


def test_a_state_between_a_load_and_the_first_batch_has_the_seed_that_iter_drew():
    first, second, third = (stoker.DataLoader(range(12), 12, shuffle=True) for _ in range(3))
    list(first)
    second.load_state_dict(first.state_dict())
    batches = iter(second)
    state, generator = second.state_dict(), torch.get_rng_state()
    expected = next(batches)
    third.load_state_dict(state)
    torch.set_rng_state(generator)
    assert torch.equal(next(iter(third)), expected)


def test_the_history_for_lag_is_bounded_in_bytes(monkeypatch):
    class Large(RewindingSampler):
        def state_dict(self):
            return {**super().state_dict(), "order": np.zeros(10_000, np.uint8)}

    monkeypatch.setattr(runs, "_HISTORY_BYTES", 200_000)
    loader = stoker.DataLoader(range(100), sampler=Large(100))
    list(itertools.islice(loader, 50))
    assert loader.state_dict(10) != loader.state_dict()
    with pytest.raises(ValueError, match="remembers 14 batches"):
        loader.state_dict(20)


@pytest.mark.parametrize("damage", ["deep", 5, np.zeros(3), "text", {}], ids=repr)
def test_any_damage_is_a_state_mismatch(damage):
    loader = stoker.DataLoader(range(40), 4, shuffle=True)
    first, *rest = (state := loader.state_dict())["rank0"]
    deep = []
    for _ in range(5000):
        deep = [deep]
    state["rank0"] = [deep] if isinstance(damage, str) and damage == "deep" else [[first, damage], *rest]
    with pytest.raises(stoker.StateMismatch, match="damaged"):
        loader.load_state_dict(state)


def test_another_batch_sampler_is_named_as_what_ties_a_state_to_its_rank():
    class Pairs:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            return map(list, zip(*[iter(self.sampler)] * 2, strict=False))

    two, three = (
        stoker.DataLoader(
            range(24), batch_sampler=Pairs(stoker.DistributedSampler(range(24), world, 0)), seed=0
        )
        for world in (2, 3)
    )
    next(iter(two))
    with pytest.raises(stoker.StateMismatch, match="batch_sampler"):
        three.load_state_dict(two.state_dict())


@pytest.mark.filterwarnings("ignore:This is a second pass")
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case("map", "shuffle"),
        Case("map", "shuffle", "neither"),
        Case("map", "distributed"),
        Case("map", "torch distributed", "neither"),
        Case("stateful stream", options={"num_workers": 2}),
    ],
    ids=lambda case: f"{case.data}-{case.order}-{case.randomness}",
)
def test_epoch_and_batches_done_hold_at_every_step_and_after_a_load(case, sets_epoch):
    def check(*expected):
        (resumed := case.loader()).load_state_dict(through_json(loader.state_dict()))
        assert (loader.epoch, loader.batches_done) == (resumed.epoch, resumed.batches_done) == expected

    with case.loader() as loader:
        # A sampler whose epoch nobody moves stays at epoch 0.
        for epoch in range(3 if sets_epoch or "distributed" not in case.order else 1):
            check(epoch, 0)
            if sets_epoch:
                loader.set_epoch(epoch)
                check(epoch, 0)
            for done, _ in enumerate(loader, 1):
                check(epoch, done)
        check(epoch + 1, 0)
        loader.set_epoch(7)
        next(iter(loader))
        check(7, 1)
        loader.set_epoch(8)
        check(8, 0)


def test_a_subclass_may_have_an_epoch_of_its_own():
    class Counting(stoker.DataLoader):
        def __iter__(self):
            self.epoch = "mine"
            return super().__iter__()

    loader = Counting(range(3))
    assert (len(list(loader)), loader.epoch) == (3, "mine")


@pytest.mark.parametrize("options", READS_AHEAD)
def test_leaving_on_the_last_batch_does_not_empty_the_next_epoch(options):
    with Case("stateful stream", options=READS_AHEAD[options], size=6).loader() as loader:
        assert [indices(itertools.islice(steps(loader), 3)) for _ in range(3)] == [list(range(6))] * 3


@pytest.mark.parametrize("options", READS_AHEAD)
def test_the_pass_after_an_error_tries_that_sample_again(options):
    class FailsOnce(Endless):
        strikes = 1

        def __iter__(self):
            while True:
                if self.at == 2 and self.strikes:
                    self.strikes = 0
                    raise OSError
                self.at += 1
                yield self.at

    with stoker.DataLoader(FailsOnce(), None, **READS_AHEAD[options]) as loader:
        with pytest.raises(OSError):
            list(loader)
        assert next(iter(loader)) == 3


@pytest.mark.parametrize("options", READS_AHEAD)
def test_a_state_after_set_epoch_has_nothing_that_was_read_ahead(options):
    with stoker.DataLoader(Endless(), None, snapshot_every_n_steps=1, **READS_AHEAD[options]) as loader:
        batches = iter(loader)
        assert list(itertools.islice(batches, 3)) == [1, 2, 3]
        loader.set_epoch(1)
        loader.load_state_dict(loader.state_dict())
        assert next(iter(loader)) == 4


def test_a_read_that_outlasts_the_leaving_is_put_back_later():
    class Slow(Endless):
        def __iter__(self):
            for number in super().__iter__():
                if number == 2:
                    is_inside.set()
                    assert release.wait(60)
                yield number

    is_inside, release = threading.Event(), threading.Event()
    with stoker.DataLoader(Slow(), None, **READS_AHEAD["thread"]) as loader:
        batches = iter(loader)
        assert next(batches) == 1
        assert is_inside.wait(60)
        assert not loader.close(0)
        release.set()
        assert list(itertools.islice(loader, 2)) == [2, 3]


def test_gaps_far_behind_the_newest_batch_do_not_stall_a_resume():
    loader = stoker.DataLoader(range(40 * 1024), 1024, sampler=range(40 * 1024), in_order=False)
    next(iter(loader))
    saved = loader_format.from_state(loader.state_dict(), 0, None)
    saved = saved._replace(progress=saved.progress._replace(high=30, holes=(1, 2)))
    with stoker.DataLoader(
        loader.dataset, 1024, sampler=loader.sampler, in_order=False, device="cpu"
    ) as resumed:
        resumed.load_state_dict(loader_format.to_state(saved, 0))
        assert [int(batch[0]) // 1024 for batch in resumed] == [1, 2, *range(30, 40)]
