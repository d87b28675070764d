"""Exact, or an error that shows both values and leaves the loader as it was."""

import copy
import itertools
import random
import re
from dataclasses import replace

import pytest
import torch

import stoker
from support.resuming import (
    Case,
    Counting,
    Noisy,
    RewindingSampler,
    Stream,
    indices,
    plain,
    seed_trainer,
    steps,
)

SEEDED = Case("map", "shuffle")
TWO = {"num_workers": 2}


def state_after(loader, batches):
    with loader:
        assert len(list(itertools.islice(loader, batches))) == batches
        return loader.state_dict()


def check_refused(case, state, pattern):
    """Also in the middle of a pass, which must go on as if nothing had happened."""
    seed_trainer(0)
    with case.loader() as loader:
        expected = list(steps(loader))
    seed_trainer(0)
    with case.loader() as loader:
        iterator = iter(loader)
        seen = [plain(next(iterator))]
        before = loader.state_dict()
        with pytest.raises(stoker.StateMismatch, match=pattern):
            loader.load_state_dict(state)
        assert loader.state_dict() == before
        assert seen + [plain(batch) for batch in iterator] == expected


def sampler(kind, *args, **kwargs):
    return Case(options={"sampler": kind(*args, **kwargs)})


TORCHS, MIXTURE = torch.utils.data.DistributedSampler, stoker.MixtureSampler
MISFITS = {
    "dataset length differs (saved: 7, present: 9)": (SEEDED, replace(SEEDED, size=9)),
    "seed differs (saved: 5, present: 6)": (SEEDED, SEEDED.with_options(seed=6)),
    "seed differs (saved: 5, present: None)": (SEEDED, replace(SEEDED, randomness="neither")),
    "shuffle differs (saved: True, present: False)": (SEEDED, Case()),
    "kind differs (saved: 'map-style', present: 'iterable')": (SEEDED, Case("stream")),
    "has a state differs (saved: True, present: False)": (Case("stateful map"), Case()),
    "has a state differs (saved: False, present: True)": (Case("stream"), Case("stateful stream")),
    "generators differs (saved: 1, present: 0)": (
        Case("map", "shuffle", "generator"),
        Case("map", "shuffle", "neither"),
    ),
    "(saved: 'RandomSampler', present: 'list')": (Case(order="random"), Case(order="list")),
    "num_workers differs (saved: 2, present: 0)": (Case("stream", options=TWO), Case("stream")),
    "num_workers differs (saved: 0, present: 2)": (Case("stateful map"), Case("stateful map", options=TWO)),
    "batch size differs (saved: 2, present: 3)": (Case("stream"), Case("stream", options={"batch_size": 3})),
    "batch size differs (saved: 2, present: 1)": (
        Case(order="weighted"),
        Case(order="weighted", options={"batch_size": 1}),
    ),
    "rank differs (saved: 0, present: 1)": (sampler(TORCHS, range(7), 2, 0), sampler(TORCHS, range(7), 2, 1)),
    "size differs (saved: 2, present: 1)": (sampler(TORCHS, range(7), 2, 0), sampler(TORCHS, range(7), 1, 0)),
    "sizes differs (saved: '3, 4": (sampler(MIXTURE, [3, 4], [1, 1]), sampler(MIXTURE, [4, 3], [1, 3])),
    "sampler seed differs (saved: 0, present: 1)": (
        sampler(stoker.DistributedSampler, range(7)),
        sampler(stoker.DistributedSampler, range(7), seed=1),
    ),
}


@pytest.mark.filterwarnings("ignore:This is a second pass", "ignore:.*the digest of the replay")
@pytest.mark.parametrize("message", MISFITS)
def test_a_state_from_another_loader(message):
    saved, present = MISFITS[message]
    state = state_after(saved.loader(), 1)
    check_refused(present, state, re.escape(message))
    with present.loader() as loader:
        with pytest.warns(UserWarning, match=re.escape(message)):
            loader.load_state_dict(state, strict=False)
        assert indices(steps(loader))


def test_without_strict_a_grown_dataset_goes_on_from_the_same_place():
    loader = Case(size=9).loader()
    with pytest.warns(UserWarning, match="will not be exact"):
        loader.load_state_dict(state_after(Case().loader(), 2), strict=False)
    assert indices(steps(loader)) == [4, 5, 6, 7, 8]


DAMAGE = {
    "newer format (saved: 3, present: 2)": lambda state: state | {"format_version": 3},
    "format version is wrong (saved: '1'": lambda state: state | {"format_version": "1"},
    "not a Stoker state": lambda state: {"_num_yielded": 3},
    "its type is wrong (saved: 'list'": lambda state: [state],
    "its type is wrong (saved: 'NoneType'": lambda state: None,
    "set of keys is wrong": lambda state: {"format_version": 1},
    "'position' is wrong (saved: 3": lambda state: state | {"position": 3},
    "checksum in 'position'": lambda state: state | {"position": [state["position"][0][:-5]]},
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_state(message):
    state = DAMAGE[message](state_after(SEEDED.loader(), 2))
    check_refused(SEEDED, state, re.escape(message))
    loader = SEEDED.loader()
    with pytest.warns(UserWarning, match="Nothing was loaded"):
        loader.load_state_dict(state, strict=False)
    assert len(indices(steps(loader))) == 7


def test_any_changed_lost_or_swapped_entry_is_noticed():
    case = Case("stateful map", "stateful sampler", "generator")
    state, loader, draws = state_after(case.loader(), 2), case.loader(), random.Random(0)
    for number, text in enumerate(state["rank0"]):
        spots = draws.sample(range(len(text)), 10)
        changed = [[text[:spot] + chr(ord(text[spot]) ^ 1) + text[spot + 1 :]] for spot in spots]
        others = [[other] for other in state["rank0"] if other != text]
        for entries in [*changed, *others, [], [text, text]]:
            damaged = copy.deepcopy(state)
            damaged["rank0"][number : number + 1] = entries
            with pytest.raises(stoker.StateMismatch, match="damaged"):
                loader.load_state_dict(damaged)


def test_a_sampler_that_refuses_its_state_is_put_back():
    class Picky(RewindingSampler):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            if self.passes:
                raise ValueError("no")

    first, second = (stoker.DataLoader(Noisy(), sampler=Picky(7)) for _ in range(2))
    list(first)
    before = second.state_dict()
    with pytest.raises(ValueError, match="no"):
        second.load_state_dict(first.state_dict())
    assert second.state_dict() == before


class Listed(Stream):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


REPLAYS = {
    "digest of the replay": lambda changed, **options: stoker.DataLoader(
        Listed([0, 9 * changed, 2, 3, 4]), **options
    ),
    "number of batches in the replay": lambda changed, **options: stoker.DataLoader(
        Listed(range(2 if changed else 5)), **options
    ),
    "digest of the sampler's indices": lambda changed, **options: stoker.DataLoader(
        range(10), sampler=[0, 9 * changed, 2, 3, 4], **options
    ),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("message", REPLAYS)
def test_a_replay_that_differs(message, workers):
    state = state_after(REPLAYS[message](False, num_workers=workers), 3)
    with REPLAYS[message](True, num_workers=workers) as loader:
        loader.load_state_dict(state)
        with pytest.raises(stoker.StateMismatch, match=f"{message}.*saved: .*present: "):
            next(iter(loader))
        assert loader.state_dict() == state
        loader.load_state_dict(state, strict=False)
        with pytest.warns(UserWarning, match=message):
            assert [int(batch) for batch in loader] == ([] if "number" in message else [3, 4])


def test_a_stream_with_a_private_generator_is_not_resumed_silently_wrong():
    class Private(Stream):
        def __iter__(self):
            return ((index, random.SystemRandom().random()) for index in range(5))

    loader = stoker.DataLoader(Private())
    loader.load_state_dict(state_after(loader, 2))
    with pytest.raises(stoker.StateMismatch, match="digest"):
        next(iter(loader))


@pytest.mark.parametrize(
    ("dataset", "options", "advice"),
    [
        (Noisy(), {"seed": 0, "generator": torch.Generator()}, "only one of them"),
        (Noisy(), {"seed": 0.5}, "seed must be an integer"),
        (Noisy(), {"concurrency": 0}, "at least 1"),
        (Noisy(), {"executor": "fiber"}, '"thread"'),
        (Noisy(), {"snapshot_every_n_steps": -1}, "at least 0"),
        (Noisy(), {"snapshot_every_n_steps": "often"}, '"auto"'),
        (Noisy(), {"executor": "thread", "sample_timeout": 1, **TWO}, 'executor="process"'),
        (Counting(), {"executor": "thread", **TWO}, "or one thread"),
        (Stream(), {"executor": "thread", **TWO}, "or one thread"),
        (Stream(), {"concurrency": 2}, "use more workers"),
        (Stream(), {"on_error": "skip"}, "inside the dataset's __iter__"),
    ],
)
def test_options_that_cannot_keep_their_promise(dataset, options, advice):
    with pytest.raises(ValueError, match=advice):
        stoker.DataLoader(dataset, **options)
