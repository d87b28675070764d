"""The cached part must not draw random numbers."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cached_things import LOADERS, Augment, Pictures, Through
from torch.utils.data import ChainDataset, Subset

import stoker

GLOBAL = {
    "random": random.random,
    "numpy": np.random.rand,
    "torch": lambda: torch.rand(()),
    "context": lambda: stoker.context().epoch,
    "seeding": lambda: random.seed(random.random()),
}
PRIVATE = {
    "Random": (random.Random, lambda rng: rng.random()),
    "RandomState": (np.random.RandomState, lambda rng: rng.rand()),
    "Generator": (np.random.default_rng, lambda rng: rng.random()),
    "torch": (torch.Generator, lambda rng: torch.rand((), generator=rng)),
}


@pytest.mark.parametrize("name", GLOBAL)
def test_a_draw_is_refused_even_if_it_changes_nothing(cache, name):
    draw = GLOBAL[name]
    with pytest.raises(ValueError, match="Move that part to `transform`"):
        cache.function(lambda index: (draw(), index)[1])(0)
    assert cache.stats().entries == 0


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("as_argument", [False, True])
def test_a_private_generator_is_refused(cache, name, as_argument):
    make, draw = PRIVATE[name]
    rng = make()
    with pytest.raises(ValueError, match="draws from the generator"):
        cache.function(draw)(rng) if as_argument else cache.function(lambda: draw(rng))()


def test_a_generator_that_is_made_on_first_use_is_refused(cache):
    class Late(Pictures):
        rng = None

        def __getitem__(self, index):
            self.rng = self.rng or np.random.default_rng(0)
            return self.rng.random()

    with pytest.raises(ValueError, match="self.rng"):
        cache.dataset(Late())[0]


def test_a_rare_draw_drops_what_was_stored(cache):
    dataset = cache.dataset(Through(lambda index: random.random() if index == 20 else 0))
    with pytest.raises(ValueError, match="transform"):
        list(dataset)
    assert cache.stats().entries == 0


def test_a_generator_that_is_seeded_by_the_index_is_no_randomness(cache):
    dataset = cache.dataset(Through(lambda index: np.random.default_rng(index).random()))
    assert list(dataset) == list(dataset)
    assert cache.stats().hits == 40


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 1, "on_error": "skip", "max_errors": None},
        {"num_workers": 2, "executor": "thread"},
        {"num_workers": 1, "concurrency": 4},
        {"seed": 0},
    ],
    ids=str,
)
def test_a_loader_raises_the_refusal(cache, options):
    dataset = cache.dataset(Transforming())
    with stoker.DataLoader(dataset, 4, **options) as loader, pytest.raises(ValueError, match="`transform`"):
        list(loader)


class Transforming(Pictures):
    augment = Augment()

    def __getitem__(self, index):
        return self.augment(super().__getitem__(index))


@pytest.mark.parametrize("on_main", [False, True])
def test_another_threads_draw_costs_only_a_second_computation(cache, calls, on_main):
    asked, drawn = threading.Semaphore(0), threading.Semaphore(0)

    def draw():
        for _ in range(2):
            assert asked.acquire(timeout=30)
            random.random()
            drawn.release()

    @cache.function
    def load():
        calls.note()
        asked.release()
        assert drawn.acquire(timeout=30)

    finished = threading.Event()
    there, here = (draw, load) if on_main else (load, draw)
    other = threading.Thread(target=lambda: (there(), finished.wait(30)))
    other.start()
    try:
        here()
    finally:
        finished.set()
        other.join()
    assert (calls.take(), cache.stats().entries) == (2, 1)


@pytest.mark.parametrize("library", LOADERS)
def test_the_cache_itself_draws_nothing(cache, library):
    def after(dataset):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        np.random.standard_normal()  # which leaves another one waiting
        for _ in range(2):
            list(LOADERS[library](dataset))
        return random.random(), np.random.standard_normal(), torch.rand(()).item()

    assert after(cache.dataset(Pictures())) == after(Pictures())


class ByEpoch(Pictures):
    def set_epoch(self, epoch):
        self.size = epoch


class Stateful(Pictures):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Padding(Pictures):
    def __getitem__(self, index):
        return [1] * index

    def __getitems__(self, indices):
        return [[1] * index + [0] * (max(indices) - index) for index in indices]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (ByEpoch(), "set_epoch"),
        (Subset(ByEpoch(), [0]), "dataset.dataset .* set_epoch"),
        (Stateful(), "state_dict"),
        (ChainDataset([]), "map-style"),
        (Padding(), "__getitems__"),
    ],
)
def test_a_dataset_whose_samples_depend_on_more_than_the_index_is_refused(cache, dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cache.dataset(dataset)[0]


def test_an_idle_thread_does_not_excuse_a_draw(cache):
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="transform"):
        pool.submit(int).result()
        list(cache.dataset(Through(lambda index: random.random() < 0, 1000)))


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="needs numpy 1.25")
def test_spawning_a_generator_is_a_draw(cache):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="transform"):
        cache.function(lambda: rng.spawn(1)[0].random() < 0)()
