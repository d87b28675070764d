"""The many ways in which people write `state_dict` and `load_state_dict`, and samplers."""

import itertools
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import stoker
from stoker.fetch import streams
from support.faults import Fault
from support.matrix import sampled
from support.resuming import (
    BATCH,
    SIZE,
    Case,
    Noisy,
    RewindingSampler,
    Stream,
    check_every_step,
    check_second_checkpoint,
    indices,
    steps,
    through_json,
    unbroken,
)

CREWS = {
    "none": {},
    "thread": {"num_workers": 1, "executor": "thread"},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@dataclass(frozen=True)
class Built(Case):
    """`build` makes the loader's arguments from a keyword for `Noisy`, and from what a state must restore."""

    build: Callable | None = None

    def loader(self, entropy=0):
        arguments = self.build({"uses_globals": self.uses_globals}, entropy)
        if "batch_sampler" not in arguments:
            arguments["batch_size"] = BATCH
        seed = 5 if self.randomness == "seed" else None
        return stoker.DataLoader(**arguments, seed=seed, **self.options)


def built(build, randomness="seed", crew="none", *, sets_epoch=False):
    return Built(
        order="distributed" if sets_epoch else "", randomness=randomness, options=CREWS[crew], build=build
    )


class ResumesOnce:
    """Starts each pass from the top, unless a state was loaded just before. So the end is never rewound."""

    given, epoch, loaded = 0, 0, None

    def walk(self, items):
        loaded, self.loaded = self.loaded or {"given": 0, "epoch": self.epoch}, None
        self.given, self.epoch = loaded["given"], loaded["epoch"]
        if not self.given and threading.current_thread() is threading.main_thread():
            random.random()
        for item in random.Random(self.epoch).sample(items, len(items))[self.given :]:
            self.given += 1
            yield item

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"given": self.given, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.loaded = state


class OnceStream(ResumesOnce, Stream):
    def __iter__(self):
        return map(self.samples.load, self.walk(self.share()))


class OnceSampler(ResumesOnce):
    def __init__(self, size=SIZE):
        self.size = size

    def __iter__(self):
        return self.walk(range(self.size))


class Pairs:
    """A batch sampler that knows nothing of its sampler's state."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        items = iter(self.sampler)
        return iter(lambda: list(itertools.islice(items, BATCH)), [])


ONCE = {
    "stream": lambda noise, _: {"dataset": OnceStream(**noise)},
    "short end": lambda noise, _: {"dataset": Noisy(7, **noise), "sampler": OnceSampler(7)},
    "whole end": lambda noise, _: {"dataset": Noisy(6, **noise), "sampler": OnceSampler(6)},
    "inner": lambda noise, _: {"dataset": Noisy(**noise), "batch_sampler": Pairs(OnceSampler())},
}


@sampled(kind=ONCE, randomness=["seed", "neither"], crew=["none", "thread"], pairs=True)
def test_a_state_at_the_end_of_a_pass_does_not_empty_the_next(kind, randomness, crew):
    case = built(ONCE[kind], randomness, crew, sets_epoch=True)
    check_every_step(case)
    check_second_checkpoint(case)


@sampled(randomness=["neither", "seed"], every=["auto", 2])
def test_nor_on_persistent_workers(randomness, every):
    case = built(ONCE["stream"], randomness, "persistent", sets_epoch=True)
    check_every_step(case, snapshot_every_n_steps=every)


def test_nor_on_a_replacement(tmp_path):
    class Dying(OnceStream):
        def __iter__(self):
            if self.epoch == 1:
                fault.reach("start")
            return super().__iter__()

    fault, runs = Fault(tmp_path, "sigkill", "start"), []
    for dataset in (Dying(), OnceStream()):
        with stoker.DataLoader(dataset, BATCH, seed=0, **CREWS["persistent"]) as loader:
            runs.append([(loader.set_epoch(epoch), list(steps(loader))) for epoch in range(2)])
    assert fault.strikes == 1
    assert runs[0] == runs[1]


class CountsPasses:
    def walk(self, items):
        yield from super().walk(items)
        self.epoch += 1


class CountingStream(CountsPasses, OnceStream):
    set_epoch = None


class CountingSampler(CountsPasses, OnceSampler):
    set_epoch = None


@pytest.mark.parametrize(
    "build",
    [
        lambda: stoker.DataLoader(CountingStream()),
        lambda: stoker.DataLoader(Noisy(), sampler=CountingSampler()),
    ],
    ids=["stream", "sampler"],
)
def test_an_end_that_cannot_be_passed_again_without_a_trace_is_refused(build):
    first, second = build(), build()
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(stoker.StateMismatch, match=r"saved: .*present: .*Reset the position"):
        next(iter(second))
    second = build()
    second.load_state_dict(first.state_dict(), strict=False)
    with pytest.warns(UserWarning, match="Reset the position"):
        assert len(list(second)) == SIZE


class Keyed(Noisy):
    """Each new object has another key, which only its state brings back."""

    def __init__(self, key, **noise):
        super().__init__(**noise)
        self.key = key

    def __getitem__(self, index):
        return self.load(index, self.key)

    def state_dict(self):
        return {"key": self.key}

    def load_state_dict(self, state):
        self.key = state["key"]


class KeyedStream(Stream):
    position = 0

    def __init__(self, key, **noise):
        super().__init__(**noise)
        self.key = key

    def __iter__(self):
        for index in self.share()[self.position :]:
            self.position += 1
            yield self.samples.load(index, self.key)
        self.position = 0

    def state_dict(self):
        return {"key": self.key, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


@sampled(kind=[Keyed, KeyedStream], crew=["two", "persistent"])
def test_new_workers_start_from_the_saved_state_of_the_trainers_dataset(kind, crew):
    case = built(lambda noise, entropy: {"dataset": kind(entropy, **noise)}, crew=crew)
    check_every_step(case)
    check_second_checkpoint(case)


def test_between_epochs_that_state_also_loads_without_workers():
    first, second = stoker.DataLoader(Keyed(3), SIZE, num_workers=1), stoker.DataLoader(Keyed(0), SIZE)
    second.load_state_dict(first.state_dict())
    assert {trace for marks, _ in steps(second) for _, trace in marks} == {3}


def test_the_trainers_dataset_is_left_alone_where_it_can_be():
    class Untouchable(Keyed):
        def load_state_dict(self, state):
            assert torch.utils.data.get_worker_info()

    class OnlyInWorkers(Untouchable):
        def state_dict(self):
            return {"worker": torch.utils.data.get_worker_info().id}

    for kind in (Untouchable, OnlyInWorkers):
        with stoker.DataLoader(kind(0), BATCH, num_workers=1) as loader:
            next(iter(loader))
            loader.load_state_dict(loader.state_dict())
            assert indices(steps(loader)) == list(range(BATCH, SIZE))


def test_a_change_to_the_dataset_after_the_load_stays():
    first, second = (stoker.DataLoader(Keyed(key), SIZE) for key in (3, 0))
    list(first)
    second.load_state_dict(first.state_dict())
    second.dataset.key += 1
    assert {trace for marks, _ in steps(second) for _, trace in marks} == {4}


def test_a_dataset_that_would_keep_the_state_for_every_new_worker_gets_a_warning():
    first, second = (stoker.DataLoader(OnceStream(), num_workers=1) for _ in range(2))
    first.dataset.given = 1
    with pytest.warns(UserWarning, match="Build the dataset as it was"):
        second.load_state_dict(first.state_dict())


class Epochal(Keyed):
    def set_epoch(self, epoch):
        self.key = epoch


class EpochalStream(KeyedStream):
    set_epoch = Epochal.set_epoch


class EpochalSampler(RewindingSampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def items(self):
        return random.Random(10 * self.epoch + self.passes).sample(range(self.size), self.size)

    def state_dict(self):
        return {**super().state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


WITH_EPOCHS = {
    "dataset": lambda noise, _: {"dataset": Epochal(9, size=6, **noise)},
    "stream": lambda noise, _: {"dataset": EpochalStream(9, size=6, **noise)},
    "once stream": lambda noise, _: {"dataset": OnceStream(6, **noise)},
    "once sampler": ONCE["whole end"],
    "sampler": lambda noise, _: {"dataset": Noisy(6, **noise), "sampler": EpochalSampler(6)},
    "generator": lambda noise, entropy: {
        "dataset": Noisy(6, **noise),
        "sampler": torch.utils.data.RandomSampler(range(6), generator=torch.Generator().manual_seed(entropy)),
    },
}


@pytest.mark.filterwarnings("ignore:The loaded state is inside epoch")  # a stream's end is not known yet
@sampled(kind=WITH_EPOCHS, crew=CREWS, pairs=True)
def test_a_loop_that_resumes_with_the_next_epoch(kind, crew):
    """From the last batch or from after the loop, and with the epoch set after the load or before it."""
    case = built(WITH_EPOCHS[kind], crew=crew, sets_epoch=True).with_options(snapshot_every_n_steps=1)
    expected, points = unbroken(case)
    inside, after = next(pair for pair in itertools.pairwise(points) if pair[1].epoch == 1)
    for point, is_set_first in [(inside, False), (after, False), (after, True)]:
        with case.loader(99) as loader:
            if is_set_first:
                loader.set_epoch(1)
            loader.load_state_dict(point.state)
            if not is_set_first:
                loader.set_epoch(1)
            assert list(steps(loader)) == expected[1], (point.done, is_set_first)
            loader.set_epoch(2)
            assert list(steps(loader)) == expected[2], (point.done, is_set_first)


class Steered:
    """The trainer moves `key`, as it would a priority or a curriculum."""

    key = position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield (self.key + self.position) % 50
        self.position = 0

    def state_dict(self):
        return {"key": self.key, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class SteeredStream(Steered, torch.utils.data.IterableDataset):
    pass


class SteeredMap(Steered):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.key + index


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("kind", ["sampler", "sampler read ahead", SteeredMap, SteeredStream])
def test_what_the_trainer_does_to_a_stateful_object_between_steps_is_saved(kind, every, monkeypatch):
    monkeypatch.setattr(streams, "_CHEAP_SNAPSHOT_SECONDS", 1e-12)  # so that snapshots are rare

    def train(start=None):
        if isinstance(kind, str):
            steered, options = Steered(), CREWS["thread" if "ahead" in kind else "none"]
            loader = stoker.DataLoader(range(50), 2, sampler=steered, **options)
        else:
            loader = stoker.DataLoader(steered := kind(), 2)
        epoch, step, state = start or (0, 0, {})
        loader.load_state_dict(state)
        seen, saved = [], []
        for number in range(epoch, 2):
            for batch in loader:
                seen.append(batch.tolist())
                step += 1
                steered.key += 7 * (step % every == 0)
                saved.append((number, step, through_json(loader.state_dict())))
        return seen, saved

    expected, saved = train()
    for start in saved[:-1]:
        seen, again = train(start)
        assert seen == expected[start[1] :]
        assert train(again[0])[0] == expected[start[1] + 1 :]


def test_leaving_a_saved_epoch_says_how_old_the_streams_state_is():
    loader = stoker.DataLoader(KeyedStream(0), snapshot_every_n_steps=3)
    list(itertools.islice(loader, 5))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    with pytest.warns(UserWarning, match="2 batches earlier"):
        next(iter(loader))


class ShufflesAtOnce(Stream):
    def __iter__(self):
        return map(self.samples.load, np.random.permutation(self.share()))


@sampled(randomness=["seed", "neither"], crew=["none", "two", "persistent"])
def test_a_stream_that_draws_as_it_is_opened(randomness, crew):
    check_every_step(built(lambda noise, _: {"dataset": ShufflesAtOnce(**noise)}, randomness, crew))


def test_such_a_stream_draws_from_the_trainers_generators_once():
    check_every_step(built(lambda noise, _: {"dataset": ShufflesAtOnce(**noise)}, "neither"))


class OtherProtocol(Stream):
    """A stream whose own loader passes the arguments."""

    def state_dict(self, num_samples, from_beginning=False):
        raise AssertionError

    def load_state_dict(self, state):
        raise AssertionError


def test_a_state_dict_that_needs_arguments_is_not_the_protocol():
    check_every_step(built(lambda noise, _: {"dataset": OtherProtocol(**noise)}))


class Countdown:
    """An iterator that is false once it has nothing left."""

    def __init__(self, items):
        self.items = list(items)

    def __iter__(self):
        return self

    def __len__(self):
        return len(self.items)

    def __next__(self):
        if not self.items:
            raise StopIteration
        return self.items.pop()


def test_a_samplers_iterator_may_have_a_length():
    class Sampler:
        def __iter__(self):
            return Countdown(range(4))

    loader = stoker.DataLoader(range(4), 2, sampler=Sampler())
    assert [batch.tolist() for batch in itertools.islice(loader, 5)] == [[3, 2], [1, 0]]


def test_an_index_may_be_any_object():
    class Key:
        def __init__(self):
            self.itself = self

    keys = [Key(), Key()]
    loader = stoker.DataLoader(dict(zip(keys, "ab", strict=True)), None, sampler=keys)
    assert next(iter(loader)) == "a"
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == ["b"]


@pytest.mark.parametrize("where", ["start", "end"])
@pytest.mark.parametrize("crew", ["none", "thread"])
def test_a_sampler_that_moves_its_own_epoch_on(crew, where):
    class Sampler:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            self.epoch += where == "start"
            yield from random.Random(self.epoch).sample(range(SIZE), SIZE)
            self.epoch += where == "end"

    check_every_step(built(lambda noise, _: {"dataset": Noisy(**noise), "sampler": Sampler()}, crew=crew))
