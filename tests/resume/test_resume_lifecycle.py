"""When a state is taken, when it is spent, and what it is made of."""

import copy
import io
import json
import logging
import multiprocessing
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch

import stoker
from support.resuming import (
    RANDOMNESS,
    Case,
    Counting,
    CursorStream,
    Noisy,
    check_point,
    indices,
    plain,
    resumed,
    seed_trainer,
    steps,
    trainer_generators,
    unbroken,
)

SEEDED = Case("map", "shuffle")
KINDS = [
    SEEDED,
    Case("map", "shuffle", "generator", {"num_workers": 2}),
    Case("stateful map", "stateful sampler", "neither"),
    Case("stateful stream", randomness="neither"),
]
every_kind = pytest.mark.parametrize("case", KINDS, ids=lambda case: f"{case.data}-{case.randomness}")


def state_after(case, batches, **options):
    with case.with_options(**options).loader() as loader:
        iterator = iter(loader)
        for _ in range(batches):
            next(iterator)
        return loader.state_dict()


def test_the_last_batch_leaves_nothing_and_the_end_of_the_loop_leaves_the_next_epoch():
    expected, points = unbroken(SEEDED)
    inside, after = (resumed(SEEDED, point) for point in points[4:6])
    assert [list(steps(inside)), list(steps(inside))] == [[], expected[1]]
    assert list(steps(after)) == expected[1]


@every_kind
def test_a_state_between_iter_and_the_first_next_loses_nothing(case):
    with case.loader() as loader, case.loader(1) as second:
        iterator = iter(loader)
        state, point = loader.state_dict(), torch.get_rng_state()
        rest = [plain(batch) for batch in iterator]
        second.load_state_dict(state)
        torch.set_rng_state(point)
        assert indices(steps(second)) == indices(rest)
        assert len(indices(rest)) == case.size


@every_kind
@pytest.mark.parametrize("step", [2, 5])
def test_an_unused_iterator_does_not_spend_the_state(case, step):
    expected, points = unbroken(case)
    point = points[step]
    with resumed(case, point) as loader:
        iter(loader), iter(loader)
        assert indices(steps(loader)) == indices(expected[point.epoch][point.done :])


@every_kind
def test_an_iterator_from_before_the_load_raises(case):
    expected, points = unbroken(case)
    with case.loader() as loader:
        stale = iter(loader)
        next(stale)
        loader.load_state_dict(points[2].state)
        with pytest.raises(stoker.StokerError, match=r"iter\(loader\) again"):
            next(stale)
        assert indices(steps(loader)) == indices(expected[0][2:])


@pytest.mark.parametrize("order", ["shuffle", "weighted", "sampler iterator", "drawing"])
@pytest.mark.parametrize("step", [1, 3])
def test_resuming_neither_draws_from_the_trainers_generators_nor_writes_them(order, step):
    case = Case("map", order, "neither", {"num_workers": 1})
    expected, points = unbroken(case, 2)
    seed_trainer(123)
    before = trainer_generators()
    with case.loader() as loader:
        loader.load_state_dict(points[step].state)
        assert list(steps(loader)) == expected[0][step:]
    assert trainer_generators() == before


@every_kind
def test_saving_changes_nothing_and_starts_no_worker(case):
    before = trainer_generators(), threading.active_count()
    loader = case.loader()
    assert loader.state_dict() == loader.state_dict()
    assert (trainer_generators(), threading.active_count()) == before
    assert not multiprocessing.active_children()


def test_saving_waits_for_no_worker_and_ignores_what_was_loaded_ahead():
    is_stuck, release = threading.Event(), threading.Event()

    class Stuck(Noisy):
        def __getitem__(self, index):
            if index == 4:
                is_stuck.set()
                assert release.wait(60)
            return index

    with stoker.DataLoader(Stuck(), num_workers=3, executor="thread", seed=0) as loader:
        iterator = iter(loader)
        next(iterator), next(iterator), next(iterator)
        assert is_stuck.wait(60)
        state = loader.state_dict()
        release.set()
        loader.load_state_dict(state)
        assert [int(batch) for batch in loader] == [3, 4, 5, 6]


def test_an_empty_dict_loads_nothing_and_unknown_keys_are_ignored():
    expected, points = unbroken(SEEDED)
    loader = resumed(SEEDED, points[2]._replace(state=points[2].state | {"added later": 1}))
    loader.load_state_dict({})
    assert list(steps(loader)) == expected[0][2:]


@every_kind
def test_a_state_is_fresh_repeatable_and_made_of_builtins(case):
    def run():
        seed_trainer(0)
        return state_after(case, 2)

    state = run()
    assert state == run()  # so it holds no timing and no process id
    assert state == json.loads(json.dumps(state))
    assert state["format_version"] == 2
    loader = case.loader()
    loader.load_state_dict(state)
    taken = copy.deepcopy(state)
    for spoiled in (state, loader.state_dict()):
        for value in spoiled.values():
            if isinstance(value, list):
                value.clear()
    assert loader.state_dict() == taken


@every_kind
def test_a_state_survives_weights_only(case):
    expected, points = unbroken(case)
    file = io.BytesIO()
    torch.save(resumed(case, points[2]).state_dict(), file)
    file.seek(0)
    check_point(case, points[2]._replace(state=torch.load(file, weights_only=True)), expected)


class Keeper(Noisy):
    kept = None

    def state_dict(self):
        return self.kept

    def load_state_dict(self, state):
        self.kept = state


def round_trip(value, carry):
    first, second = Keeper(), Keeper()
    first.kept = value
    loader = stoker.DataLoader(second)
    loader.load_state_dict(carry(stoker.DataLoader(first).state_dict()))
    next(iter(loader))
    return second.kept


def test_a_users_state_comes_back_with_its_types_even_through_json():
    value = {1: (b"\xff", {2}), "$": [None, -0.5, "é"], "big": 2**80}
    value |= {"array": np.arange(3, dtype=np.uint8), "tensor": torch.ones(2, 1, dtype=torch.bfloat16)}
    assert repr(round_trip(value, lambda state: json.loads(json.dumps(state)))) == repr(value)


def test_any_other_object_travels_beside_the_strings():
    assert round_trip({"share": Fraction(1, 3)}, copy.deepcopy) == {"share": Fraction(1, 3)}


def test_a_seeded_state_is_small_whatever_the_dataset():
    with stoker.DataLoader(range(10**9), 256, shuffle=True, seed=0) as loader:
        iterator = iter(loader)
        next(iterator)
        state, following = loader.state_dict(), next(iterator)
        loader.load_state_dict(state)
        assert torch.equal(next(iter(loader)), following)
    assert len(json.dumps(state)) < 2048


@pytest.mark.parametrize("randomness", RANDOMNESS)
def test_a_resume_fetches_nothing_that_was_received(randomness):
    case = Case("map", "shuffle", randomness)
    expected, points = unbroken(case)
    loader = resumed(case, points[2])
    loader.dataset.load = lambda index: fetched.append(index) or index
    fetched = []
    list(loader)
    assert fetched == indices(expected[0][2:])


def test_only_a_replayed_stream_is_logged(caplog):
    with caplog.at_level(logging.WARNING, "stoker"):
        for data, every in [("stateful iterator", "auto"), ("stateful iterator", None), ("stream", "auto")]:
            case = Case(data, options={"snapshot_every_n_steps": every})
            caplog.clear()
            case.loader().load_state_dict(state_after(case, 3))
            assert ("loading 3 batches again" in caplog.text) == (every is None or data == "stream")


@pytest.mark.parametrize(("every", "replayed"), [(1, 0), (2, 1), (None, 3)])
def test_snapshots_bound_the_replay(every, replayed):
    class Watched(CursorStream):
        def __iter__(self):
            cursor = super().__iter__()
            cursor.convert = lambda index: fetched.append(index) or index
            return cursor

    fetched = []
    first, second = (stoker.DataLoader(Watched(), snapshot_every_n_steps=every) for _ in range(2))
    iterator = iter(first)
    next(iterator), next(iterator), next(iterator)
    second.load_state_dict(first.state_dict())
    fetched.clear()
    assert int(next(iter(second))) == 3
    assert fetched == list(range(3 - replayed, 4))


def test_a_dataset_is_restored_after_worker_init_fn():
    def forget(worker):
        torch.utils.data.get_worker_info().dataset.state = {"calls": 100}

    def build():
        return stoker.DataLoader(Counting(), num_workers=1, worker_init_fn=forget)

    with build() as first, build() as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert plain(next(iter(second)))[0] == [[1, 102]]


def test_bad_samples_are_still_listed_and_counted_after_a_resume():
    case = Case(options={"on_error": "skip", "max_errors": 1}, bad=(0, 5))
    loader = case.loader()
    loader.load_state_dict(state_after(case, 1))
    assert [(bad.index, type(bad.error)) for bad in loader.errors] == [(0, KeyError)]
    with pytest.raises(KeyError, match="max_errors=1"):
        list(loader)


def test_a_lag_beyond_the_pass_is_refused():
    loader = SEEDED.loader()
    with pytest.raises(ValueError, match="too far back"):
        loader.state_dict(lag=1)
    next(iter(loader))
    with pytest.raises(ValueError, match="too far back"):
        loader.state_dict(lag=2)
    with pytest.raises(ValueError, match="negative"):
        loader.state_dict(lag=-1)


def test_a_framework_that_read_past_the_end_gets_its_batch_back_with_lag():
    loader = SEEDED.loader()
    seen = list(steps(loader))
    loader.load_state_dict(loader.state_dict(lag=1))
    assert list(steps(loader)) == seen[-1:]


@pytest.mark.parametrize("peek", [iter, lambda loader: next(iter(loader))], ids=["iter", "next"])
def test_a_peek_inside_the_loop_does_not_take_over_the_state(peek):
    loader, resuming = SEEDED.loader(), SEEDED.loader()
    batches = steps(loader)
    next(batches), peek(loader), next(batches)
    resuming.load_state_dict(loader.state_dict())
    assert list(steps(resuming)) == list(batches) != []


def test_ctrl_c_inside_a_stream_does_not_pass_for_its_end():
    class Interrupted(torch.utils.data.IterableDataset):
        strikes = [KeyboardInterrupt()]

        def __iter__(self):
            for index in range(6):
                if index == 3 and self.strikes:
                    raise self.strikes.pop()
                yield index

    loader = stoker.DataLoader(Interrupted(), 2)
    batches = iter(loader)
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(stoker.StokerError, match="interrupted"):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in loader] == [[2, 3], [4, 5]]
