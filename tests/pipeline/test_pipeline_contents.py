"""Private generators, nested states and opening draws, in a source and in the functions of stages."""

import itertools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from pipeline_parts import Cursor, FromTheTop, Packer, resumed, run_with_states, stored
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import stoker
from stoker import Pipeline, StateMismatch
from support.inner_state import Counter


def resumes_in_two_epochs(build, steps=(0, 1, 2, 5)):
    """From inside each and from between them. Returns the epochs of the unbroken run."""
    with build() as unbroken:
        runs = [run_with_states(unbroken) for _ in range(3)]
    epochs = [items for items, _ in runs]
    for epoch, (items, states) in enumerate(runs[:2]):
        for received in (*steps, len(items)):
            with resumed(build, states[received]) as pipeline:
                rest, later = run_with_states(pipeline)
                assert [rest, list(pipeline)] == [items[received:], epochs[epoch + 1]]
            if rest:
                with resumed(build, later[1]) as pipeline:
                    assert list(pipeline) == rest[1:]
        with resumed(build, states[-1]) as pipeline, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*discards the rest")  # not every chain has a length
            pipeline.set_epoch(epoch + 1)
            assert list(pipeline) == epochs[epoch + 1]
    return epochs


class Noise:
    def __init__(self):
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)

    def __call__(self, _):
        return self.python.random() + self.numpy.random()


class LateNoise:
    rng = None

    def __call__(self, _):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


class Augmented:
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return self.noise(index)


class Noisy(Packer):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def push(self, number):
        return [self.noise(number), self.noise(number)]


def numbers(seed):
    return Pipeline(range(7), seed)


STAGES = {
    "map": lambda noise, seed: numbers(seed).map(noise),
    "closure": lambda noise, seed: numbers(seed).map(lambda x: noise(x + 1)).prefetch(),
    "window": lambda noise, seed: numbers(seed).map(noise).window(2).prefetch(),
    "thread": lambda noise, seed: numbers(seed).map(noise, 1),
    "filter": lambda noise, seed: Pipeline(range(30), seed).filter(lambda x: noise(x) * 100 % 2 < 1),
    "collate": lambda noise, seed: numbers(seed).batch(1, collate_fn=noise),
    "map_batches": lambda noise, seed: numbers(seed).map_batches(lambda xs: list(map(noise, xs)), 3),
    "to": lambda noise, seed: numbers(seed).to("cpu", noise),
    "apply": lambda noise, seed: numbers(seed).apply(Noisy(noise)),
    "dataset": lambda noise, seed: Pipeline(Augmented(noise), seed).prefetch(),
}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_a_functions_generators_resume(stage, seed):
    first, second, _ = resumes_in_two_epochs(lambda: stage(Noise(), seed))
    assert first != second


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("function", [LateNoise, Counter])
def test_a_late_generator_and_a_stateful_function_resume(function, seed):
    resumes_in_two_epochs(lambda: numbers(seed).map(function()).prefetch())


def test_without_a_seed_the_draws_are_the_functions_own_and_read_ahead_does_not_show():
    plain, pipeline = Noise(), Pipeline(range(50)).map(Noise()).prefetch(5)
    for _ in range(3):
        assert list(itertools.islice(pipeline, 4)) == [plain(0) for _ in range(4)]


@pytest.mark.parametrize("function", [Noise, LateNoise])
def test_with_a_seed_they_are_the_same_on_every_executor(function):
    def build(*workers):
        return numbers(0).map(function(), *workers)

    with build(2, "process") as pipeline:
        (first, states), second = run_with_states(pipeline), list(pipeline)
    assert len({*first, *second}) == 14
    assert first == list(build()) == list(build(1)) == list(build(1, "process"))
    assert list(resumed(lambda: build(3, "process"), states[3])) == first[3:]


def test_without_a_seed_processes_repeat_no_draw_either():
    with numbers(None).map(Noise(), 2, "process") as pipeline:
        assert len({*pipeline, *pipeline}) == 14


def test_a_seed_leaves_a_generator_as_it_was_and_keeps_equal_ones_equal():
    image, mask = random.Random(1), random.Random(1)
    assert all(numbers(0).map(lambda _: image.random() == mask.random()))
    assert image.getstate() == random.Random(1).getstate()


def test_stages_on_different_threads_may_share_a_generator():
    def build(depth):
        return Pipeline(range(300), 0).map(slow).prefetch(depth).map(lambda x: x + slow(x))

    def slow(_):
        threading.Event().wait(1e-6)
        return rng.random()

    rng = random.Random(0)
    assert list(build(2)) == list(build(0))


def test_with_a_seed_several_threads_may_hold_a_generator_but_not_draw():
    noise = Noise()
    assert list(numbers(0).map(lambda x: noise and x, 2)) == list(range(7))
    with pytest.raises(ValueError, match="share the random generator"):
        next(iter(numbers(0).map(noise, 2)))


class Shuffled(Cursor):
    """It saves its position, and not the order that it drew at the start."""

    def __init__(self, rng, is_noisy=False):
        super().__init__(8)
        self.rng, self.is_noisy = rng, is_noisy

    def __iter__(self):
        order = self.rng.sample(range(8), 8)
        for place in super().__iter__():
            yield order[place] + (self.rng.random() if self.is_noisy else 0)


class ShuffledInIter(Shuffled):
    def __iter__(self):
        return map(self.rng.sample(range(8), 8).__getitem__, Cursor.__iter__(self))


class Buffered:
    """A shuffle buffer, with its generator in its state or beside it."""

    def __init__(self, saves_rng):
        self.rng, self.rows, self.saves_rng = random.Random(0), [], saves_rng

    def __iter__(self):
        self.rows = self.rows or list(range(8))
        while self.rows:
            yield self.rows.pop(self.rng.randrange(len(self.rows)))

    def state_dict(self):
        return {"rows": self.rows, "rng": self.saves_rng and self.rng.getstate()}

    def load_state_dict(self, state):
        self.rows = state["rows"]
        if state["rng"]:
            self.rng.setstate(state["rng"])


class Counted:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(8), 8)


class Part(Cursor, IterableDataset):
    pass


class Moving(IterableDataset):
    """Each pass goes on where the last ended."""

    at = 0

    def __iter__(self):
        for _ in range(4):
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Top(FromTheTop, IterableDataset):
    pass


def torchs(**options):
    return DataLoader(range(6), None, True, generator=torch.Generator().manual_seed(0), **options)


SOURCES = {
    "rewinds at its end": lambda: Cursor(6),
    "shuffles first": lambda: Shuffled(random.Random(0)),
    "and draws for each item": lambda: Shuffled(random.Random(0), is_noisy=True),
    "shuffles in iter": lambda: ShuffledInIter(random.Random(0)),
    "counts its passes": Counted,
    "chain": lambda: ChainDataset([Part(3), Moving(), Top(2)]),
    "torch's loader": torchs,
}


@pytest.mark.parametrize("build", [Pipeline, stoker.prefetch])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_source_resumes_in_a_later_epoch(source, build):
    plain = source()
    assert resumes_in_two_epochs(lambda: build(source())) == [list(plain) for _ in range(3)]


def test_a_count_of_passes_is_put_back_if_prefetch_has_read_before_the_load():
    with stoker.prefetch(Counted()) as unbroken:
        items, states = run_with_states(unbroken)
    with stoker.prefetch(Counted()) as pipeline:
        next(pipeline)
        pipeline.load_state_dict(states[1])
        assert list(pipeline) == items[1:]


@pytest.mark.foreign_resources
def test_a_torch_loader_with_persistent_workers():
    pipeline = Pipeline(torchs(num_workers=1, persistent_workers=True))
    list(pipeline)
    items, states = run_with_states(pipeline)
    assert (
        list(resumed(lambda: Pipeline(torchs(num_workers=1, persistent_workers=True)), states[2]))
        == items[2:]
    )


@pytest.mark.parametrize("saves_rng", [True, False])
def test_a_source_whose_draws_choose_the_item(saves_rng):
    items, states = run_with_states(Pipeline(Buffered(saves_rng)))
    for received in range(8):
        assert list(resumed(lambda: Pipeline(Buffered(saves_rng)), states[received])) == items[received:]


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    "source",
    [lambda: Shuffled(random), lambda: ShuffledInIter(random), lambda: DataLoader(range(8), None, True)],
)
def test_opening_draws_from_the_global_generators_are_made_again(source, depth):
    def build():
        return Pipeline(source()).prefetch(depth)

    items, states = run_with_states(build())
    before = random.getstate(), torch.get_rng_state().tolist()
    for received in (1, 2, 5):
        assert list(resumed(build, states[received])) == items[received:]
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_a_draw_of_the_trainer_among_those_on_a_thread_is_refused():
    class Gated(Shuffled):
        def __iter__(self):
            is_inside.set()
            assert go.wait(20)
            for number in super().__iter__():
                yield number, random.random()

    is_inside, go = threading.Event(), threading.Event()
    with stoker.prefetch(Gated(random)) as pipeline:
        assert is_inside.wait(20)
        for _ in range(100):
            random.random()
        go.set()
        next(pipeline)
        state = stored(pipeline)
    with pytest.raises(StateMismatch, match="first item"):
        list(resumed(lambda: Pipeline(Gated(random)), state))


class Wrapped(IterableDataset):
    def __init__(self, buffer_size):
        import datasets

        self.data = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(2)
        if buffer_size:
            self.data = self.data.shuffle(seed=0, buffer_size=buffer_size)
        self.passes = 0

    def __iter__(self):
        self.data.set_epoch(self.passes)
        for row in self.data:
            yield row["id"]
        self.passes += 1

    def state_dict(self):
        return {"data": self.data.state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]
        self.data.load_state_dict(state["data"])


class WrappedInOneEpoch(Wrapped):
    def __iter__(self):
        return (row["id"] for row in self.data)


@pytest.mark.foreign_resources
@pytest.mark.parametrize("buffer_size", [0, 3])
@pytest.mark.parametrize("kind", [Wrapped, WrappedInOneEpoch])
def test_a_wrapper_around_a_hugging_face_stream(kind, buffer_size):
    plain = kind(buffer_size)
    epochs = resumes_in_two_epochs(lambda: stoker.prefetch(kind(buffer_size)), steps=(0, 3))
    assert epochs == [list(plain) for _ in range(3)]


def test_a_source_without_a_state_that_shuffles_by_a_global_generator_is_refused():
    class Reshuffled:
        def __iter__(self):
            return iter(random.sample(range(20), 20))

    _, states = run_with_states(Pipeline(Reshuffled()))
    with pytest.raises(stoker.StateMismatch):
        list(resumed(lambda: Pipeline(Reshuffled()), states[10]))
