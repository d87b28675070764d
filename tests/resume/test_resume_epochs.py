"""Whose epoch counts, and what `set_epoch` does to a pass and to a loaded state."""

import warnings

import pytest
import torch

import stoker
from support.matrix import sampled
from support.resuming import NEED_SET_EPOCH, Case, Noisy, Stream, indices, plain, resumed, steps, unbroken

pytestmark = pytest.mark.filterwarnings("error:.*(second pass|another epoch):UserWarning")
SEEDED = Case("map", "shuffle")


class Seasonal:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class SeasonalMap(Seasonal, Noisy):
    def __getitem__(self, index):
        return torch.tensor([self.epoch, stoker.context().epoch])


class SeasonalStream(Seasonal, Stream):
    def __iter__(self):
        return (torch.tensor([self.epoch, stoker.context().epoch]) for _ in self.share())


def epochs_seen(batches):
    """Pairs of the dataset's epoch and the context's."""
    return {tuple(row) for batch in batches for row in batch.tolist()}


@pytest.mark.parametrize("order", ["shuffle", *NEED_SET_EPOCH])
def test_the_samplers_and_the_loaders_set_epoch_do_the_same(order):
    first, second = (Case("map", order, size=40).loader() for _ in range(2))
    passes = []
    for epoch in (3, 0, 7):
        first.set_epoch(epoch)
        second.sampler.set_epoch(epoch)
        passes.append(list(steps(first)))
        assert list(steps(second)) == passes[-1]
    assert indices(passes[0]) != indices(passes[1])


def test_the_seeded_shuffle_moves_on_until_someone_sets_it():
    expected, _ = unbroken(SEEDED)
    assert expected[0] != expected[1] != expected[2]
    loader = SEEDED.loader()
    assert list(steps(loader)) == expected[0]
    loader.sampler.set_epoch(2)
    assert list(steps(loader)) == expected[2]
    with pytest.warns(UserWarning, match="second pass"):
        assert indices(steps(loader)) == indices(expected[2])


def test_passes_are_counted_from_the_epoch_that_was_set_and_the_dataset_is_not_called_unasked():
    loader = stoker.DataLoader(SeasonalMap(), 2)
    iter(loader)  # never used, so it is no pass
    assert [epochs_seen(loader) for _ in range(2)] == [{(0, 0)}, {(0, 1)}]
    loader.set_epoch(5)
    assert [epochs_seen(loader) for _ in range(2)] == [{(5, 5)}, {(5, 6)}]


@sampled(
    kind=[SeasonalMap, SeasonalStream],
    seed=[None, 0],
    executor=["process", "thread"],
    pairs=True,
)
def test_set_epoch_reaches_persistent_workers(kind, seed, executor):
    options = {"num_workers": 2 if executor == "process" else 1, "executor": executor, "seed": seed}
    with stoker.DataLoader(kind(), 2, persistent_workers=True, **options) as loader:
        for epoch in (0, 4, 1):
            loader.set_epoch(epoch)
            assert epochs_seen(loader) == {(epoch, epoch)}
        iterator = iter(loader)
        loader.set_epoch(9)  # frameworks call it this late
        assert epochs_seen(iterator) == {(9, 9)}


@pytest.mark.parametrize("workers", [0, 1])
def test_set_epoch_between_iter_and_next_sets_the_order(workers):
    expected, _ = unbroken(SEEDED)
    with SEEDED.with_options(num_workers=workers).loader() as loader:
        iterator = iter(loader)
        loader.sampler.set_epoch(2)
        assert [plain(batch) for batch in iterator] == expected[2]


@pytest.mark.parametrize("order", NEED_SET_EPOCH)
def test_a_second_pass_at_the_same_epoch_gets_one_warning(order):
    loader = Case("map", order).loader()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            for _ in loader:
                pass
    assert [("set_epoch" in str(each.message), each.filename) for each in caught] == [(True, __file__)]


def test_a_sampler_that_does_not_shuffle_may_repeat_in_silence():
    loader = stoker.DataLoader(range(4), 4, sampler=stoker.DistributedSampler(range(4), shuffle=False))
    assert torch.equal(*loader, *loader)


@pytest.mark.parametrize("order", NEED_SET_EPOCH)
def test_a_state_brings_back_the_samplers_epoch(order):
    case = Case("map", order)
    expected, points = unbroken(case)
    loader = resumed(case, next(point for point in points if point[:2] == (1, 1)))
    assert loader.sampler.epoch == 1
    assert list(steps(loader)) == expected[1][1:]


def test_another_epoch_starts_afresh_with_a_warning_if_samples_remained():
    expected, points = unbroken(SEEDED)
    midway, at_the_end = resumed(SEEDED, points[2]), resumed(SEEDED, points[4])
    midway.set_epoch(2)
    with pytest.warns(UserWarning, match=r"another epoch.*set_epoch\(0\)"):
        assert list(steps(midway)) == expected[2]
    at_the_end.set_epoch(1)
    assert list(steps(at_the_end)) == expected[1]


def test_setting_the_saved_epoch_again_keeps_the_state():
    expected, points = unbroken(SEEDED)
    loader = resumed(SEEDED, points[2])
    loader.set_epoch(1)
    loader.set_epoch(0)
    assert list(steps(loader)) == expected[0][2:]


@pytest.mark.parametrize("order", ["shuffle", "torch distributed"])
@pytest.mark.parametrize("through", ["loader", "sampler"])
def test_the_next_epoch_may_be_set_before_the_state_is_loaded(order, through):
    case = Case("map", order)
    expected, points = unbroken(case)
    loader = case.loader()
    (loader if through == "loader" else loader.sampler).set_epoch(1)
    loader.load_state_dict(next(point.state for point in points if point.epoch == 1))
    assert list(steps(loader)) == expected[1]


@pytest.mark.parametrize("kind", [SeasonalMap, SeasonalStream])
def test_a_state_brings_back_the_datasets_epoch(kind):
    first, second = (stoker.DataLoader(kind(), 2) for _ in range(2))
    first.dataset.set_epoch(3)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert epochs_seen(second) == {(3, 0)}


def test_moving_only_the_dataset_on_after_a_load_still_counts_the_saved_pass():
    first, second = (stoker.DataLoader(SeasonalMap(), 4, seed=0) for _ in range(2))
    for _ in first:
        state = first.state_dict()
    second.load_state_dict(state)
    for loader in (first, second):
        loader.dataset.set_epoch(1)
        assert epochs_seen(loader) == {(1, 1)}


def test_an_epoch_must_be_an_integer():
    with pytest.raises(TypeError, match="epoch must be an int"):
        SEEDED.loader().set_epoch(1.5)
