"""States and streams inside other objects, and streams that draw random numbers as they open."""

import multiprocessing
import random

import datasets
import pytest
import torch
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    IterableDataset,
    StackDataset,
    Subset,
    get_worker_info,
)

import stoker
from support.inner_state import CREWS, Applying, Counter, KillsOnce, check_resumes, epochs_of
from support.matrix import sampled
from support.torch_oracle import same_as_torch

pytestmark = [pytest.mark.foreign_resources, pytest.mark.filterwarnings("ignore:.*same random numbers")]


def loader_of(dataset, crew="none", **options):
    return stoker.DataLoader(dataset, 2, **({"collate_fn": list} | CREWS[crew] | options))


def share(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class Curriculum(Counter):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self(index)


class Steps(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("table", torch.arange(10_000))

    def forward(self, batch):
        self.steps += 1
        return [*batch, self.steps.item()]


class Frozen(Steps):
    def forward(self, batch):
        return [*batch, self.table[1].item()]


def in_closure(counter):
    return lambda: counter()[0]


NESTED = {
    "subset": lambda: {"dataset": Subset(Curriculum(), range(8))},
    "concat": lambda: {"dataset": ConcatDataset([Curriculum(), Subset(Curriculum(), range(2))])},
    "stack": lambda: {"dataset": StackDataset(Curriculum(), range(8))},
    "transform": lambda: {"dataset": Applying(Counter())},
    "collate_fn": lambda: {"dataset": range(8), "collate_fn": Counter()},
    "bound collate_fn": lambda: {"dataset": range(8), "collate_fn": Counter().__call__},
    "batch_transform": lambda: {"dataset": range(8), "batch_transform": Counter()},
    "closure": lambda: {"dataset": Applying(in_closure(Counter()))},
    "module": lambda: {"dataset": range(8), "batch_transform": Steps()},
    "lazy": lambda: {"dataset": Subset(stoker.LazyDataset(Curriculum), range(8))},
}


@sampled(kind=NESTED, crew=CREWS, seed=[None, 1])
def test_a_state_on_the_way_to_a_batch_is_saved(kind, crew, seed):
    check_resumes(lambda _: loader_of(crew=crew, seed=seed, **NESTED[kind]()), stride=3)


@pytest.mark.parametrize("crew", ["none", "two", "persistent"])
def test_the_batches_are_torchs_after_a_pass_is_left(crew):
    def run(loader_class):
        loader = loader_class(Subset(Curriculum(), [*range(8)] * 3), 2, collate_fn=list, **CREWS[crew])
        return next(iter(loader)), list(loader)

    same_as_torch(run)


@sampled(kind=["subset", "transform"], seed=[None, 1])
def test_a_replaced_worker_gets_the_inner_states(kind, seed, tmp_path):
    def run():
        collate = KillsOnce(tmp_path / "killed", lambda samples: samples[0][0] == 6)
        return epochs_of(loader_of(crew="two", seed=seed, collate_fn=collate, **NESTED[kind]()), 1)

    assert run() == run()


@pytest.mark.parametrize("crew", ["none", "two", "persistent"])
def test_what_the_trainer_does_to_an_inner_state_is_saved(crew):
    check_resumes(
        lambda _: loader_of(Applying(Counter()), crew),
        between_steps=lambda loader: loader.dataset.transform(),
    )


@pytest.mark.parametrize("kind", ["subset", "module"])
def test_inner_states_need_the_same_workers(kind):
    with loader_of(crew="two", seed=1, **NESTED[kind]()) as old:
        next(iter(old))
        with pytest.raises(stoker.StateMismatch, match="num_workers"):
            loader_of(seed=1, **NESTED[kind]()).load_state_dict(old.state_dict())


def test_frozen_weights_are_no_state():
    with loader_of(range(8), "two", seed=1, batch_transform=Frozen()) as old:
        next(batches := iter(old))
        state, new = old.state_dict(), loader_of(range(8), seed=1, batch_transform=Frozen())
        assert list(state) == ["format_version", "position"]
        new.load_state_dict(state)
        assert list(new) == list(batches)


def test_the_trainers_own_state_is_not_taken_for_the_collators():
    class Trainer:
        def __init__(self):
            self.optimizer, self.counter = torch.optim.SGD([torch.zeros(1)]), Counter()
            self.loader = loader_of(range(8), collate_fn=self.collate)

        def collate(self, samples):
            return self.counter(*samples)

        def state_dict(self):
            return {"loader": self.loader.state_dict()}

        def load_state_dict(self, state):
            self.loader.load_state_dict(state["loader"])

    old, new = Trainer(), Trainer()
    next(batches := iter(old.loader))
    new.load_state_dict(old.state_dict())
    assert list(new.loader) == list(batches)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("make", [lambda: Applying(int), lambda: Stepped(list)])
def test_a_state_that_only_the_trainer_changes_is_not_set_back(make, lag):
    old, new = loader_of(make()), loader_of(make())
    old.dataset.progress, new.dataset.progress = Counter(), Counter()
    batches = iter(old)
    for _ in range(3):
        next(batches)
        old.dataset.progress()
    new.load_state_dict(old.state_dict(lag))
    next(iter(new))
    assert new.dataset.progress.count == 3


@pytest.mark.parametrize("kind", ["transform", "module"])
def test_a_lagging_state_has_the_inner_states_of_its_moment(kind):
    old, new = loader_of(**NESTED[kind]()), loader_of(**NESTED[kind]())
    batches = iter(old)
    for _ in range(3):
        next(batches)
    for lag in (3, 1):
        new.load_state_dict(old.state_dict(lag))
        assert list(new) == list(loader_of(**NESTED[kind]()))[3 - lag :]


def test_a_random_hugging_face_stream_is_whole_in_the_epochs_after_a_resume():
    def add_noise(batch):
        return {"id": [item + random.random() for item in batch["id"]]}

    check_resumes(lambda _: loader_of(rows().map(add_noise, batched=True, batch_size=3), seed=0), stride=2)


def test_a_state_that_several_threads_change_is_refused():
    with loader_of(Applying(Counter()), num_workers=2, executor="thread") as loader:
        next(iter(loader))
        with pytest.raises(stoker.StokerError, match=r"Threads share dataset\.transform"):
            loader.state_dict()


class Endless(Counter, IterableDataset):
    """Each pass goes on where the last one ended."""

    def __iter__(self):
        return (self(item) for item in share(range(6)))


class StartsAnew(Counter, IterableDataset):
    """Each pass starts from the top, unless a state was loaded just before."""

    loaded = 0

    def __iter__(self):
        self.count, self.loaded = self.loaded, 0
        return (self(item) for item in share(range(6))[self.count :])

    def load_state_dict(self, state):
        self.loaded = state["count"]


class Epochs:
    """A step that counts its passes, as WebDataset's seeded shuffle does."""

    epoch = -1

    def __call__(self, items):
        self.epoch += 1
        return random.Random(self.epoch).sample(items, len(items))


class Stepped(IterableDataset):
    def __init__(self, step):
        self.steps = [step]

    def __iter__(self):
        yield from self.steps[0](share(range(8)))


def rows(count=12, first=0):
    return datasets.Dataset.from_dict({"id": range(first, first + count)}).to_iterable_dataset(2)


class Holding(IterableDataset):
    """Reads some Hugging Face streams, one after another."""

    def __init__(self, *streams):
        self.streams = streams

    def __iter__(self):
        return (row["id"] for stream in self.streams for row in stream)

    def set_epoch(self, epoch):
        for stream in self.streams:
            stream.set_epoch(epoch)


class PassingOn(Holding):
    def state_dict(self):
        return {"streams": [stream.state_dict() for stream in self.streams]}

    def load_state_dict(self, state):
        for stream, saved in zip(self.streams, state["streams"], strict=True):
            stream.load_state_dict(saved)


class Looping(PassingOn):
    """Reads its stream again and again, ten samples a pass, and has a count that lasts."""

    count = given = 0

    def __iter__(self):
        for _ in range(12):  # some releases of datasets leave a worker of a shuffled stream no samples
            for item in super().__iter__() if self.given < 10 else ():
                self.count, self.given = self.count + 1, self.given + 1
                yield item, self.count
                if self.given == 10:
                    break
        self.given = 0

    def state_dict(self):
        return {**super().state_dict(), "count": self.count, "given": self.given}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count, self.given = state["count"], state["given"]


STREAMS = {
    "chain": lambda: {"dataset": ChainDataset([Endless(), Endless()])},
    "chain of two kinds": lambda: {"dataset": ChainDataset([StartsAnew(), Endless()])},
    "collate_fn": lambda: {"dataset": Stepped(list), "collate_fn": Counter()},
    "stateful, collate_fn": lambda: {"dataset": StartsAnew(), "collate_fn": Counter()},
    "counts passes": lambda: {"dataset": Stepped(Epochs())},
    "hugging face, held": lambda: {"dataset": Holding(rows().shuffle(seed=0, buffer_size=3))},
    "hugging face, chained": lambda: {"dataset": PassingOn(rows(4), rows(4, 4))},
    "hugging face, shuffled": lambda: {"dataset": PassingOn(rows().shuffle(seed=0, buffer_size=3))},
    "hugging face, looping": lambda: {"dataset": Looping(rows(6))},
    "hugging face, looping shuffled": lambda: {"dataset": Looping(rows(6).shuffle(seed=0, buffer_size=2))},
}


@pytest.mark.filterwarnings("ignore:The state of a shuffled")
@sampled(kind=STREAMS, crew=["none", "two", "persistent"], seed=[None, 1], sets_epoch=[False, True])
def test_a_stream_inside_another_resumes(kind, crew, seed, sets_epoch):
    check_resumes(
        lambda _: loader_of(crew=crew, seed=seed, **STREAMS[kind]()),
        stride=1 if crew == "none" else 5,
        sets_epoch=sets_epoch,
    )


class Opens(Counter, IterableDataset):
    """Shuffles before its first sample, and saves only its position."""

    def __init__(self, generator, *, drops=False):
        self.generator, self.drops, self.loaded = generator, drops, 0

    def __iter__(self):
        order = self.generator.sample(share(range(24)), len(share(range(24))))
        for position in range(self.count, len(order)):
            self.count, self.loaded = position + 1, self.loaded + 1
            if not (self.drops and self.generator.random() < 0.3):
                yield order[position], self.generator.random()
        self.count = 0


class Mixes(Opens):
    """Where it stands depends on its draws, and it makes none as it opens."""

    def __iter__(self):
        while self.count < 40:
            self.count, self.loaded = self.count + self.generator.choice([1, 2, 3]), self.loaded + 1
            yield self.count
        self.count = 0


class FromContext:
    def sample(self, items, count):
        return stoker.context().rng.permutation(items).tolist()

    def random(self):
        return stoker.context().rng.random()


OPENINGS = {
    "global": lambda entropy: Opens(random),
    "private": lambda entropy: Opens(random.Random(entropy)),
    "context": lambda entropy: Opens(FromContext()),
    "mixes": lambda entropy: Mixes(random),
    "drops": lambda entropy: Opens(random.Random(entropy), drops=True),
}


@sampled(kind=OPENINGS, crew=["none", "two", "persistent"], seed=[None, 1], every=["auto", 2])
def test_a_resumed_generator_makes_the_draws_that_it_first_made(kind, crew, seed, every):
    check_resumes(
        lambda entropy: loader_of(OPENINGS[kind](entropy), crew, seed=seed, snapshot_every_n_steps=every),
        epochs=2,
        stride=1 if crew == "none" else 5,
        between_steps=lambda _: random.random(),
    )


@pytest.mark.parametrize("kind", ["global", "mixes"])
def test_such_a_resume_reads_only_a_few_batches_again(kind):
    old, new = (loader_of(OPENINGS[kind](0), seed=1, snapshot_every_n_steps=1) for _ in range(2))
    batches = iter(old)
    for _ in range(8):
        next(batches)
    new.load_state_dict(old.state_dict())
    assert next(iter(new)) == next(batches)
    assert new.dataset.loaded <= 2 * 4


def test_a_replaced_worker_makes_those_draws_too(tmp_path):
    def run():
        collate = KillsOnce(tmp_path / "killed", lambda _: stoker.context().batch == 4)
        return epochs_of(loader_of(Opens(random), "two", seed=1, collate_fn=collate, prefetch_factor=1), 1)

    assert run() == run()


def test_a_state_is_trusted_where_no_replay_can_confirm_it():
    class Stamped(Opens):
        def __iter__(self):
            while self.count < 24:
                self.count += 1
                yield self.count, random.random() + random.SystemRandom().random()

    old, new = loader_of(Stamped(None), seed=1), loader_of(Stamped(None), seed=1)
    batches = iter(old)
    for _ in range(6):
        next(batches)
    new.load_state_dict(old.state_dict())
    assert [count for batch in new for count, _ in batch] == list(range(13, 25))


class Fed(IterableDataset):
    def __init__(self, count):
        self.queue = multiprocessing.SimpleQueue()
        for item in range(count):
            self.queue.put(item)

    def __iter__(self):
        while not self.queue.empty():
            yield self.queue.get()


def test_a_stream_that_cannot_be_replayed_says_so_and_a_resume_uses_up_one_batch():
    dataset = Fed(40)
    batches = iter(old := loader_of(dataset))
    for _ in range(5):
        next(batches)
    with pytest.warns(UserWarning, match=r"queue dataset\.queue"):
        state = old.state_dict()
    (new := loader_of(dataset)).load_state_dict(state)
    with pytest.raises(stoker.StateMismatch):
        next(iter(new))
    assert dataset.queue.get() == 12


def test_a_generator_that_raised_stays_ended_after_a_resume():
    class Raises(StartsAnew):
        def __iter__(self):
            for item in super().__iter__():
                if item[0] == 2:
                    raise KeyError(item)
                yield item

    with loader_of(Raises(), "two") as old, loader_of(Raises(), "two") as new:
        batches = iter(old)
        with pytest.raises(KeyError):
            next(batches)
        next(batches)
        new.load_state_dict(old.state_dict())
        assert list(new) == list(batches)


LEFT = {
    "starts anew": StartsAnew,
    "goes on": Endless,
    "inside": lambda: ChainDataset([StartsAnew()]),
}


@pytest.mark.filterwarnings("ignore:The loaded state is inside epoch")
@sampled(kind=LEFT, crew=["none", "persistent"], is_set_first=[False, True], pairs=True)
def test_a_resume_into_the_epoch_after_a_pass_that_was_left(kind, crew, is_set_first):
    old, new = (loader_of(LEFT[kind](), crew, seed=1, snapshot_every_n_steps=1) for _ in range(2))
    with old, new:
        old.set_epoch(0)
        next(iter(old))
        if is_set_first:
            old.set_epoch(1)
        new.load_state_dict(old.state_dict())
        old.set_epoch(1)
        new.set_epoch(1)
        assert list(new) == list(old)
