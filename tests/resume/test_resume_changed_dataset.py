"""A resume on a map-style dataset that is not as it was in the saved run."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split

import stoker

NAMES = [f"cats/{number}.jpg" for number in range(24)]
RECORDS = {
    "strings": str,
    "paths": Path,
    "pairs": lambda name: (name, 0),
    "dicts": lambda name: {"label": 0, "image": name},
}


class Files:
    def __init__(self, names, record=str, root="/data"):
        self.classes = ["cats", "dogs"]
        self.names, self.samples = None, [record(f"{root}/{name}") for name in names]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return index


def resumed(saved, present, batches=2, **load):
    first, second = (stoker.DataLoader(each, 4, shuffle=True, seed=0) for each in (saved, present))
    rest = iter(first)
    for _ in range(batches):
        next(rest)
    second.load_state_dict(first.state_dict(), **load)
    return second, list(map(list, rest))


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_files_in_another_order_are_refused(record):
    loader, _ = resumed(Files(NAMES, record), Files(NAMES[::-1], record))
    with pytest.raises(stoker.StateMismatch, match=r"dataset\.samples is in another order"):
        next(iter(loader))


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        lambda names: Subset(Files(names), range(20)),
        lambda names: ConcatDataset([range(4), Files(names)]),
    ],
)
def test_also_where_they_are_wrapped_or_bare(wrap):
    loader, _ = resumed(wrap(NAMES), wrap(NAMES[5:] + NAMES[:5]))
    with pytest.raises(stoker.StateMismatch, match="another order"):
        next(iter(loader))


def test_another_random_split_is_refused_unless_the_load_is_not_strict():
    def split(seed):
        return random_split(range(30), [24, 6], torch.Generator().manual_seed(seed))[0]

    with pytest.raises(stoker.StateMismatch, match=r"dataset\.indices"):
        list(resumed(split(0), split(1))[0])
    with pytest.warns(UserWarning, match="another order"):
        assert len(list(resumed(split(0), split(1), strict=False)[0])) == 4
    loader, rest = resumed(split(0), split(0))
    assert list(map(list, loader)) == rest


@pytest.mark.parametrize(
    ("saved", "present"),
    [
        (Files(NAMES), Files(NAMES, root="/scratch/job7")),
        (Files(NAMES), Files([f"dogs/{number}.jpg" for number in range(24, 0, -1)])),
        (Files(["cat", "dog", "dog"] * 8), Files(["dog", "cat"] * 12)),
    ],
    ids=["moved", "another share", "labels"],
)
def test_other_differences_are_accepted(saved, present):
    loader, rest = resumed(saved, present)
    assert list(map(list, loader)) == rest


@pytest.mark.parametrize("batches", [0, 6])
def test_the_order_is_free_before_the_first_batch_and_after_the_last(batches):
    loader, rest = resumed(Files(NAMES), Files(NAMES[::-1]), batches)
    assert list(map(list, loader)) == rest


def test_the_trainer_may_rearrange_its_dataset_after_the_load():
    loader, rest = resumed(Files(NAMES[::-1]), Files(NAMES))
    loader.dataset.samples.reverse()
    assert list(map(list, loader)) == rest


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_under_another_name_is_restored(workers):
    class Curriculum(Files):
        stage = 0

        def set_epoch(self, number):
            self.stage = number

        def __getitem__(self, index):
            return 100 * self.stage + index

    first, second = (stoker.DataLoader(Curriculum(NAMES), 8, num_workers=workers) for _ in range(2))
    first.dataset.set_epoch(3)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == list(range(308, 324))
