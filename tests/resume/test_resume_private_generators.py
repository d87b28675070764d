"""Generators that a dataset, a collator or a sampler keeps for itself."""

import functools
import multiprocessing
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info

import stoker
from support.inner_state import (
    CREWS,
    GENERATORS,
    Applying,
    KillsOnce,
    Noise,
    check_resumes,
    draw,
    epochs_of,
)
from support.matrix import sampled
from support.torch_oracle import same_as_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*same random numbers", "ignore:.*generator")


def on_a_base_class(entropy):
    class Base:
        generator = np.random.RandomState(entropy)

    class Transform(Base):
        def __call__(self):
            return draw(self.generator)

    return Applying(Transform())


def in_a_module(entropy):
    helpers = sys.modules["noise_helpers"] = types.ModuleType("noise_helpers")
    source = f"import random\nrng = random.Random({entropy})\ndef noise():\n    return rng.random()"
    exec(source, vars(helpers))
    caller = types.ModuleType("noise_caller")
    exec("import noise_helpers\ndef call():\n    return noise_helpers.noise()", vars(caller))
    del sys.modules["noise_helpers"]
    return Applying(caller.call)


def in_a_closure(entropy):
    generator = random.Random(entropy)
    return Applying(lambda: draw(generator))


def among_dozens(entropy):
    steps = [Noise(random.Random(1000 * entropy + number)) for number in range(60)]
    return Applying(lambda: sum(step() for step in steps))


class Slotted:
    __slots__ = ("generator",)
    __init__, __call__ = Noise.__init__, Noise.__call__


class MadeLate:
    generator = None

    def __call__(self):
        if self.generator is None:
            info = get_worker_info()
            self.generator = random.Random(info.seed if info else 3)
        return draw(self.generator)


class SeededLate(Noise):
    is_seeded = False

    def __call__(self):
        if not self.is_seeded:
            info, self.is_seeded = get_worker_info(), True
            self.generator.seed(info.seed if info else 3)
        return draw(self.generator)


class Replacing(Noise):
    def __call__(self):
        self.generator = np.random.default_rng(self.generator.integers(1 << 32))
        return draw(self.generator)


class ByProcess:
    def __init__(self):
        self.generators = {}

    def __call__(self):
        return draw(self.generators.setdefault(os.getpid(), random.Random(3)))


def from_a_cache(entropy):
    multiprocessing.set_start_method("fork", force=True)  # it cannot be pickled; conftest.py undoes this
    made_once = functools.cache(lambda: random.Random(3))
    return Applying(lambda: draw(made_once()))


def built_late():
    return Applying(Noise(random.Random(5)))


PLACES = {
    "base class": on_a_base_class,
    "module": in_a_module,
    "closure": in_a_closure,
    "dozens": among_dozens,
    "slots": lambda entropy: Applying(Slotted(random.Random(entropy))),
    "bound method": lambda entropy: Applying(np.random.default_rng(entropy).random),
    "made late": lambda entropy: Applying(MadeLate()),
    "seeded late": lambda entropy: Applying(SeededLate(random.Random(entropy))),
    "replaced": lambda entropy: Applying(Replacing(np.random.default_rng(entropy))),
    "by process": lambda entropy: Applying(ByProcess()),
    "cached": from_a_cache,
    "lazy": lambda entropy: stoker.LazyDataset(built_late),
    "lazy subset": lambda entropy: Subset(stoker.LazyDataset(built_late), range(8)),
    **{
        name: lambda entropy, make=make: Applying(Noise(make(entropy)))  # the kinds, on an instance
        for name, make in GENERATORS.items()
    },
}


def loader_of(dataset, crew="none", **options):
    return stoker.DataLoader(dataset, 2, collate_fn=options.pop("collate_fn", list), **CREWS[crew], **options)


def noise_of(batches):
    return [noise for batch in batches for _, noise in batch]


@sampled(place=PLACES, crew=CREWS, seed=[None, 1])
def test_a_resume_has_the_unbroken_runs_augmentation(place, crew, seed):
    check_resumes(lambda entropy: loader_of(PLACES[place](entropy), crew, seed=seed), stride=3)


@sampled(place=PLACES, crew=["none", "two", "persistent"])
@pytest.mark.fork
def test_without_seed_the_batches_are_torchs(place, crew):
    def run(loader_class):
        loader = loader_class(PLACES[place](0), 2, True, collate_fn=list, **CREWS[crew])
        return [list(loader) for _ in range(2)]

    same_as_torch(run)


@pytest.mark.parametrize("place", PLACES)
def test_with_seed_the_workers_do_not_show_and_no_noise_repeats(place):
    runs = [
        epochs_of(loader_of(PLACES[place](entropy), crew, seed=1), 2) for entropy, crew in enumerate(CREWS)
    ]
    assert all(run == runs[0] for run in runs)
    assert len({*noise_of(runs[0][0]), *noise_of(runs[0][1])}) == 16


CHANGED_BY_PICKLING = {
    "a local class": on_a_base_class(0),
    "random": Applying(random.random),
    "numpy": Applying(np.random.rand),
    "torch": Applying(Noise(torch.default_generator)),
}


@pytest.mark.parametrize("dataset", CHANGED_BY_PICKLING.values(), ids=CHANGED_BY_PICKLING)
def test_with_seed_a_worker_that_unpickles_the_dataset_gives_the_same_noise(dataset):
    pickled = loader_of(dataset, "two", seed=1, multiprocessing_context="forkserver")
    assert list(pickled) == list(loader_of(dataset, seed=1))


def test_without_seed_such_a_worker_has_torchs_copy_of_a_global_generator():
    options = {"collate_fn": list, "num_workers": 2, "multiprocessing_context": "forkserver"}
    same_as_torch(lambda loader_class: list(loader_class(Applying(random.random), 2, **options)))


@sampled(place=["numpy", "module", "made late", "seeded late", "replaced"], seed=[None, 1])
def test_a_replaced_worker_goes_on_with_the_same_augmentation(place, seed, tmp_path):
    def run():
        torch.manual_seed(0)
        collate = KillsOnce(tmp_path / "killed", lambda samples: samples[0][0] == 6)
        loader = loader_of(PLACES[place](0), "two", seed=seed, collate_fn=collate, prefetch_factor=1)
        return epochs_of(loader, 1), loader.stats().restarts

    (killed, restarts), (unbroken, _) = run(), run()
    assert (killed, restarts) == (unbroken, 1)


@pytest.mark.parametrize("crew", ["none", "two", "persistent"])
def test_generators_that_start_alike_stay_aligned_and_the_others_differ(crew):
    image, mask, other = (Noise(np.random.default_rng(seed)) for seed in (1, 1, 2))

    def transform():
        drawn = image(), mask(), other()
        image()  # so that the two end each batch in different states
        return drawn

    loader = stoker.DataLoader(Applying(transform), collate_fn=list, seed=0, **CREWS[crew])
    for epoch in epochs_of(loader, 2):
        assert all(of_image == of_mask != of_other for of_image, of_mask, of_other in noise_of(epoch))


def test_with_seed_the_trainers_own_draws_are_not_changed():
    generator, expected = random.Random(4), random.Random(4)
    for _ in loader_of(Applying(Noise(generator)), seed=0):
        assert generator.random() == expected.random()


@pytest.mark.parametrize("crew", ["none", "two", "persistent"])
def test_a_generator_that_the_trainer_draws_from_too_resumes(crew):
    check_resumes(
        lambda entropy: loader_of(Applying(Noise(random.Random(entropy))), crew),
        between_steps=lambda loader: loader.dataset.transform(),
    )


class Seasonal(Applying):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch, self.transform = epoch, Noise(random.Random(epoch))


@sampled(crew=["none", "two", "persistent"], seed=[None, 1])
def test_a_generator_that_set_epoch_replaces_is_followed(crew, seed):
    def build(entropy):
        return loader_of(Seasonal(Noise(random.Random(entropy))), crew, seed=seed)

    check_resumes(build, sets_epoch=True, stride=2)


def test_a_collators_generator_is_seeded_and_saved():
    def build(entropy, crew, seed):
        noise = Noise(random.Random(entropy))
        return loader_of(range(8), crew, seed=seed, collate_fn=lambda samples: [*samples, noise()])

    check_resumes(lambda entropy: build(entropy, "persistent", None), stride=3)
    assert epochs_of(build(0, "none", 1)) == epochs_of(build(1, "two", 1))


rng = random.Random(0)


def test_a_scripts_generator_is_not_taken_for_an_attribute_of_that_name():
    old = loader_of(Applying(lambda: draw(stoker.context().rng)))
    state, before = old.state_dict(), rng.random()
    old.load_state_dict(state)
    assert rng.random() != before


def test_a_lagging_state_has_the_generators_of_its_moment():
    old, new = (loader_of(PLACES["numpy"](entropy)) for entropy in (0, 99))
    batches = iter(old)
    seen = [next(batches) for _ in range(3)]
    new.load_state_dict(old.state_dict(lag=2))
    assert list(new) == [*seen[1:], *batches]


@pytest.mark.parametrize("seed", [None, 1])
def test_a_device_changes_no_batch_after_a_pass_is_left(seed):
    def run(**options):
        loader = loader_of(PLACES["python"](0), seed=seed, **options)
        return next(iter(loader)), epochs_of(loader, 1)

    assert run(device="cpu", device_transform=list) == run()


def test_a_seeded_state_with_generators_still_loads_on_any_rank():
    assert list(loader_of(PLACES["dozens"](0), seed=1).state_dict()) == ["format_version", "position"]


THREADS = {
    "threads": {"num_workers": 2, "executor": "thread"},
    "concurrency": {"concurrency": 2},
    "concurrency in workers": {"concurrency": 2, "num_workers": 2},
}


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("is_private", [True, False])
def test_with_seed_threads_that_share_a_generator_are_refused(threads, is_private):
    dataset = PLACES["python"](0) if is_private else Applying(random.random)
    wanted = r"dataset\.transform\.generator" if is_private else "global generator of `random`"
    with loader_of(dataset, seed=1, **THREADS[threads]) as loader, pytest.raises(ValueError, match=wanted):
        next(iter(loader))


@pytest.mark.parametrize("threads", THREADS)
def test_threads_that_hold_a_generator_and_do_not_draw_are_accepted(threads):
    dataset = Applying(lambda: draw(stoker.context().rng))
    dataset.unused = random.Random(0)
    with loader_of(dataset, seed=1, **THREADS[threads]) as loader:
        batches = iter(loader)
        random.random()  # the trainer's own draws are no fault
        assert [random.random() * 0 or batch for batch in batches] == list(loader_of(dataset, seed=1))


class ShufflesThenShards(IterableDataset):
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        order, info = list(range(12)), get_worker_info()
        self.shuffle(order)
        yield from order[info.id :: info.num_workers] if info else order


@sampled(crew=["none", "two", "persistent"], seed=[None, 1], pairs=True)
def test_a_streams_generator_is_saved_and_never_seeded(crew, seed):
    seen = check_resumes(
        lambda entropy: loader_of(ShufflesThenShards(random.Random(entropy).shuffle), crew, seed=seed),
        stride=2,
    )
    assert sorted(index for batch in seen for index in batch) == sorted([*range(12)] * 3)


@pytest.mark.parametrize("crew", ["two", "persistent"])
@pytest.mark.fork  # without seed, a pickled `random.shuffle` has a copy of the generator
def test_seed_does_not_undo_a_streams_worker_init_fn(crew):
    def build(seed):
        init = lambda worker: random.seed(7)  # noqa: E731
        return loader_of(ShufflesThenShards(random.shuffle), crew, seed=seed, worker_init_fn=init)

    assert check_resumes(lambda _: build(1), stride=3) == sum(epochs_of(build(None)), [])  # noqa: RUF017


class Shuffler:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(sorted(range(8), key=lambda _: draw(self.generator)))


class DrawsAsItGoes(Shuffler):
    """Its state leaves out its generator."""

    position = 0

    def __iter__(self):
        while self.position < 8:
            self.position += 1
            yield self.generator.randrange(8)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class SavesItsGenerator(DrawsAsItGoes):
    def state_dict(self):
        return {"position": self.position, "generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.generator.setstate(state["generator"])


class ShufflesFirst(DrawsAsItGoes):
    def __iter__(self):
        order = self.generator.sample(range(8), 8)
        while self.position < 8:
            self.position += 1
            yield order[self.position - 1]
        self.position = 0


class CountsPasses:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(8), 8))


class InPlace(Shuffler):
    def __init__(self, generator, make=list):
        self.generator, self.indices = generator, make(range(8))

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return map(int, list(self.indices))


class Buckets(Shuffler):
    def __init__(self, generator, make=list, hold=dict):
        self.generator, self.buckets = generator, hold({0: make(range(5)), 1: make(range(5, 8))}.items())

    def __iter__(self):
        for _, bucket in self.buckets.items() if isinstance(self.buckets, dict) else enumerate(self.buckets):
            self.generator.shuffle(bucket)
            yield from map(int, list(bucket))


def values(pairs):
    return [value for _, value in pairs]


class InPlaceStream(InPlace, IterableDataset):
    def __iter__(self):
        order, info = list(super().__iter__()), get_worker_info()
        return iter(order[info.id :: info.num_workers] if info else order)


@sampled(crew=["none", "persistent"], seed=[None, 1])
def test_a_list_that_a_stream_shuffles_in_place_is_saved(crew, seed):
    check_resumes(lambda entropy: loader_of(InPlaceStream(random.Random(entropy)), crew, seed=seed), stride=3)


class MakesItLate(Shuffler):
    def __iter__(self):
        self.generator = self.generator or random.Random(3)
        return super().__iter__()


SAMPLERS = {
    **{name: lambda entropy, make=make: Shuffler(make(entropy)) for name, make in GENERATORS.items()},
    "as it goes": lambda entropy: DrawsAsItGoes(random.Random(entropy)),
    "saves it": lambda entropy: SavesItsGenerator(random.Random(entropy)),
    "shuffles first": lambda entropy: ShufflesFirst(random.Random(entropy)),
    "shuffles first, globally": lambda entropy: ShufflesFirst(random),
    "list in place": lambda entropy: InPlace(random.Random(entropy)),
    "array in place": lambda entropy: InPlace(np.random.default_rng(entropy), np.array),
    "dict of buckets": lambda entropy: Buckets(random.Random(entropy)),
    "list of buckets": lambda entropy: Buckets(np.random.default_rng(entropy), np.array, values),
    "counts passes": lambda entropy: CountsPasses(),
    "made late": lambda entropy: MakesItLate(None),
}


@sampled(sampler=SAMPLERS, crew=["none", "thread"], seed=[None, 1], pairs=True)
def test_a_samplers_generator_is_saved(sampler, crew, seed):
    check_resumes(lambda entropy: loader_of(range(8), crew, sampler=SAMPLERS[sampler](entropy), seed=seed))


def test_a_generator_that_the_sampler_and_the_workers_share_gives_torchs_batches():
    def run(loader_class):
        generator = random.Random(0)
        options = {"sampler": ShufflesFirst(generator), "collate_fn": list, "num_workers": 2}
        loader = loader_class(Applying(Noise(generator)), 2, **options)
        return [list(loader) for _ in range(2)]

    same_as_torch(run)


class Fixed(Shuffler):
    """Shows an epoch, which nobody moves."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize("crew", ["none", "two", "persistent"])
def test_only_the_loaders_set_epoch_repeats_augmentation(crew):
    def build(entropy):
        dataset = Applying(lambda: random.random() + stoker.context().rng.random())
        return loader_of(dataset, crew, sampler=Fixed(None), seed=1)

    first, second, third = np.split(np.array(noise_of(check_resumes(build, stride=2))), 3)
    assert len({*first, *second, *third}) == 24
    with build(0) as loader:
        passes = []
        for epoch in (0, 1, 0):
            loader.sampler.set_epoch(epoch)
            passes.append(noise_of(loader))
        assert passes[0] == list(first) != passes[2]
        loader.set_epoch(0)
        assert noise_of(loader) == passes[0]


def test_a_generator_that_is_added_between_iter_and_next_is_seeded():
    class Late:
        def __init__(self):
            self.generator = 0.0

        def set_epoch(self, epoch):  # so the workers start only at the first next()
            pass

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.generator.random()

    def batches():
        opened = iter(loader := stoker.DataLoader(Late(), None, num_workers=2, seed=0))
        loader.dataset.generator = random.Random()
        return list(opened)

    assert batches() == batches()
