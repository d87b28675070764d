"""What the walk through a user's objects finds, and what it leaves alone."""

import functools
import logging
import multiprocessing
import queue
import random
import tempfile
import weakref
from multiprocessing import shared_memory
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from stoker.state import private_rng
from stoker.state.contents import Contents
from support.inner_state import GENERATORS, Applying, Counter, Noise, draw

MODULE_GENERATOR = random.Random(0)


def generators_in(dataset):
    return list(Contents({"dataset": dataset}).generators)


def from_module():
    return MODULE_GENERATOR.random()


def from_default(generator=np.random.default_rng(0)):  # noqa: B008
    return generator.random()


@pytest.mark.parametrize(
    ("transform", "path"),
    [
        (Noise(random.Random()), "dataset.transform.generator"),
        ({"train": [None, Noise(random.Random())]}, "dataset.transform['train'][1].generator"),
        (functools.partial(draw, generator=random.Random()), "dataset.transform.keywords['generator']"),
        (lambda: from_module() + 1, f"{__name__}.MODULE_GENERATOR"),
        (functools.cache(from_module), f"{__name__}.MODULE_GENERATOR"),
        (torch.no_grad()(from_module), f"{__name__}.MODULE_GENERATOR"),
        (from_default, f"{__name__}.from_default.__defaults__[0]"),
    ],
)
def test_paths_are_those_of_the_stored_format(transform, path):
    assert generators_in(Applying(transform)) == [path]


def test_global_and_standard_library_generators_are_not_private():
    tempfile.mktemp()  # it has one for its names
    held = [random, np.random, random.random, np.random.rand, torch.default_generator, random.SystemRandom()]
    assert generators_in(Applying([*held, tempfile.mktemp, logging.getLogger()])) == []


def test_none_of_the_users_code_runs():
    pytest.importorskip("datasets")  # the walk looks for its streams only once it is imported

    class Trap(list):
        def __getattribute__(self, name):
            raise AssertionError(name)

        __iter__ = __len__ = __getitem__ = __bool__ = __eq__ = __hash__ = None

    assert generators_in(Applying(Trap([random.Random()]))) == ["dataset.transform[0]"]


def test_an_object_too_odd_to_look_into_is_passed_over():
    class Unhashable(type):
        __hash__ = None

    dataset = SimpleNamespace(odd=Unhashable("Odd", (), {})(), generator=random.Random())
    vars(dataset)[1] = 2
    assert list(Contents({"dataset": dataset}, stream="dataset").generators) == ["dataset.generator"]


@pytest.mark.parametrize("wrap", [list, tuple, lambda items: dict(enumerate(items))])
def test_records_are_not_walked_through(wrap):
    class Counting(Contents):
        seen = 0

        def _notice(self, value, place):
            self.seen += 1
            return super()._notice(value, place)

    records = wrap(SimpleNamespace(boxes=[{"corner": [0.5]} for _ in range(4)]) for _ in range(20_000))
    contents = Counting({"dataset": SimpleNamespace(records=records, transform=Noise(random.Random()))})
    assert list(contents.generators) == ["dataset.transform.generator"]
    assert contents.seen < 200


def test_every_part_of_a_long_concatenation_is_looked_at():
    own = [Applying(Noise(random.Random())) for _ in range(1000)]
    assert len(generators_in(ConcatDataset(own))) == 1000
    plain = [Subset(range(2), [0]) for _ in range(600)]
    assert len(generators_in(ConcatDataset([*plain, own[0]]))) == 1


def test_the_training_loop_is_not_entered():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    trainer = SimpleNamespace(optimizer=optimizer, counter=Counter(), generator=random.Random())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    contents = Contents({"dataset": Applying([trainer, scheduler])})
    assert (contents.generators, contents.stateful) == ({}, {})


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: setattr(dataset, "added", random.Random()),
        lambda dataset: setattr(dataset, "unset", random.Random()),
        lambda dataset: setattr(dataset.transform[0], "generator", random.Random()),
        lambda dataset: dataset.transform.append(Noise(random.Random())),
        lambda dataset: dataset.by_worker.setdefault(0, random.Random()),
    ],
)
def test_a_change_is_noticed(change):
    dataset = Applying([Noise(random.Random())])
    dataset.unset, dataset.by_worker = None, {}
    contents = Contents({"dataset": dataset})
    dataset.size += 1
    assert not contents.is_outdated()
    change(dataset)
    assert contents.is_outdated()
    assert contents.again().generators != contents.generators


@pytest.mark.foreign_resources
def test_shared_values_are_found():
    memory = shared_memory.SharedMemory(create=True, size=8)
    with multiprocessing.Manager() as manager:
        shared = [
            multiprocessing.Value("i"),
            multiprocessing.RawValue("i"),
            multiprocessing.Array("d", 2),
            np.frombuffer(multiprocessing.RawArray("d", 2)),
            torch.zeros(1).share_memory_(),
            torch.zeros(1).share_memory_().numpy(),
            manager.dict(),
            memory,
        ]
        assert all(Contents({"dataset": Applying(value)}).shared for value in shared)
    memory.close()
    memory.unlink()
    assert not Contents(
        {"dataset": Applying([torch.zeros(1), np.zeros(1)[:1], multiprocessing.Lock()])}
    ).shared


@pytest.mark.parametrize("mode", ["r", "c", "r+"])
def test_a_mapped_file_is_a_shared_value_if_it_can_be_written(mode, tmp_path):
    np.zeros(4).tofile(file := tmp_path / "weights")
    assert bool(Contents({"dataset": Applying(np.memmap(file, mode=mode))}).shared) == (mode == "r+")


def test_buckets_are_saved_only_if_they_are_shuffled_in_place():
    class Copies:
        def __init__(self):
            self.buckets, self.shuffle = [[0, 1], [2, 3]], True

        def __iter__(self):
            for bucket in self.buckets:
                own = list(bucket)
                if self.shuffle:
                    random.shuffle(own)
                yield own

    class InPlace(Copies):
        def __iter__(self):
            for key in range(2):
                random.shuffle(self.buckets[key])
                yield self.buckets[key]

    assert not Contents({"sampler": Copies()}, stream="sampler").orders
    assert list(Contents({"sampler": InPlace()}, stream="sampler").orders) == ["sampler.buckets[:]"]


def test_an_event_is_a_shared_value_only_if_it_is_asked():
    event = multiprocessing.Event()
    assert Contents({"dataset": Applying(lambda: int(event.is_set()))}).shared
    assert not Contents({"dataset": Applying(lambda: event.wait(1))}).shared


def test_only_a_queue_that_feeds_a_stream_makes_it_unrepeatable():
    class Fed:
        def __init__(self):
            self.queue = queue.Queue()

        def __iter__(self):
            yield self.queue.get()

    class Logs(Fed):
        def __iter__(self):
            yield self.queue.put({}.get("loss"))

    found = [Contents({"dataset": kind()}, stream="dataset").unrepeatable for kind in (Fed, Logs)]
    assert list(map(bool, found)) == [True, False]


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_is_saved_and_seeded_with_its_cached_gaussian(kind):
    first, second = GENERATORS[kind](0), GENERATORS[kind](1)
    draw(first)
    private_rng.load(second, private_rng.save(first))
    assert [draw(first) for _ in range(3)] == [draw(second) for _ in range(3)]
    draw(first)
    for generator in (first, second):
        private_rng.seed(generator, bytes(range(32)))
    assert draw(first) == draw(second)


def test_a_part_that_the_trainer_drops_is_not_kept_alive():
    dataset = Subset(Applying(None), [0])
    contents, part = Contents({"dataset": dataset}), weakref.ref(dataset.dataset)
    dataset.dataset = None
    assert part() is None
    assert contents.is_outdated()


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_saver_sees_every_draw(make):
    saver = private_rng.Saver(generator := make(0))
    is_python = isinstance(generator, random.Random)
    gaussian = (lambda: generator.gauss(0, 1)) if is_python else getattr(generator, "standard_normal", int)
    for step in [int, gaussian, gaussian, int, lambda: draw(generator), int]:
        step()
        assert saver() == private_rng.save(generator)
