"""`device=` changes no batch, and a transform's own draws repeat and resume."""

import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from device_transforms import RunningSum
from simulated_device import DEVICE
from torch.utils.data import BatchSampler, SequentialSampler

import stoker
from support.matrix import sampled
from support.resuming import Case, check_every_step, check_point, seed_trainer, trainer_generators, unbroken


def unchanged(batch):
    return batch


AHEAD = {"device": "cpu", "device_transform": unchanged}


@sampled(
    data=["map", "stateful map", "stream", "stateful stream"],
    order=["sequential", "shuffle", "drawing", "stateful sampler"],
    randomness=["seed", "generator", "neither"],
)
def test_with_no_workers_the_batches_the_trainers_draws_and_the_states_are_the_same(data, order, randomness):
    case = Case(data, "sequential" if "stream" in data else order, randomness)
    (batches, points), (plain_batches, plain_points) = unbroken(case.with_options(**AHEAD)), unbroken(case)
    assert batches == plain_batches
    assert [point.generators for point in points] == [point.generators for point in plain_points]
    check_every_step(case, stride=3, **AHEAD)


class Samples:
    """Draws from the global generators from one index on."""

    def __init__(self, draws_from=99):
        self.draws_from, self.threads, self.loaded = draws_from, set(), []

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        self.loaded.append(index)
        is_noisy = index >= self.draws_from
        return index + (random.gauss(0, 1) + np.random.random() + torch.rand(()).item() if is_noisy else 0.0)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("order", ["sequential", "shuffle", "generator"])
@pytest.mark.parametrize("draws_from", [0, 15, 99])
def test_a_late_draw_and_a_pass_that_is_left_do_not_show(seed, order, draws_from):
    def run(**options):
        seed_trainer(0)
        generator = torch.Generator().manual_seed(1) if order == "generator" and seed is None else None
        dataset, seen = Samples(draws_from), []
        with stoker.DataLoader(
            dataset, 2, order != "sequential", seed=seed, generator=generator, **options
        ) as loader:
            for count in (7, 11, 12, None):
                for batch in itertools.islice(loader, count):
                    seen += [batch.tolist(), random.random(), np.random.random(), torch.rand(()).item()]
        assert dataset.threads == {threading.current_thread()}
        return seen

    assert run(**AHEAD) == run()


@pytest.mark.parametrize(("seed", "draws_from"), [(None, 99), (0, 0)])
@pytest.mark.parametrize("depth", [1, 3])
def test_with_no_workers_the_transform_runs_ahead_on_a_thread(seed, draws_from, depth):
    dataset, calls = Samples(draws_from), threading.Semaphore(0)

    def transform(batch):
        calls.release()
        return threading.current_thread()

    options = {"device": "cpu", "device_transform": transform, "device_prefetch": depth}
    with stoker.DataLoader(dataset, 2, seed=seed, **options) as loader:
        batches = iter(loader)
        assert next(batches) is not threading.current_thread()
        assert all(calls.acquire(timeout=60) for _ in range(depth + 1))
        assert dataset.loaded == list(range(2 * (depth + 1)))


@pytest.mark.parametrize("device", [DEVICE, "cpu"], ids=["simulated", "cpu"])
def test_a_collator_may_fill_the_same_buffer_again(simulated, device):
    buffer = torch.zeros(2)
    collate = lambda samples: buffer.copy_(torch.tensor(samples))  # noqa: E731
    with stoker.DataLoader(Samples(), 2, collate_fn=collate, device=device) as loader:
        assert [value for batch in loader for value in batch.tolist()] == list(range(24))


@pytest.mark.parametrize("draws_from", [0, 99])
def test_a_new_batch_size_applies_at_once(draws_from):
    def run(**options):
        seed_trainer(0)
        sampler, seen = BatchSampler(SequentialSampler(range(24)), 2, drop_last=False), []
        with stoker.DataLoader(Samples(draws_from), batch_sampler=sampler, **options) as loader:
            for batch in loader:
                seen.append(batch.tolist())
                sampler.batch_size = 2 + len(seen) // 2
        return seen

    assert run(**AHEAD) == run()


def add_noise(batch):
    marks, noise = batch
    return marks, noise + torch.rand((), device=noise.device) + random.random() + np.random.standard_normal()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("randomness", ["seed", "neither"])
def test_a_transform_that_draws_from_the_global_generators_resumes(workers, randomness):
    case = Case("map", "shuffle", randomness, {"num_workers": workers})
    check_every_step(case, epochs=2, stride=2, device="cpu", device_transform=add_noise)


def noise(batch):
    return torch.rand((), device=batch.device if batch.is_cuda else "cpu").item() + random.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_with_seed_its_draws_differ_by_batch_and_leave_the_trainers_alone(device, workers):
    def run(trainer_seed):
        seed_trainer(trainer_seed)
        before, options = trainer_generators(), {"device": device, "device_transform": noise}
        with stoker.DataLoader(range(6), seed=0, num_workers=workers, **options) as loader:
            draws = [*loader, *loader]
        assert trainer_generators() == before
        return draws

    draws = run(0)
    assert draws == run(1)
    assert len(set(draws)) == 12


@pytest.mark.parametrize("workers", [0, 2])
def test_without_seed_its_draws_are_those_of_a_loop_that_calls_it(workers):
    def run(transform, **options):
        seed_trainer(0)
        with stoker.DataLoader(range(6), num_workers=workers, **options) as loader:
            return [(transform(batch), torch.rand(()).item()) for _ in range(2) for batch in loader]

    assert run(unchanged, device="cpu", device_transform=noise) == run(noise)


@pytest.mark.parametrize("workers", [0, 2])
def test_with_seed_a_transform_that_begins_to_draw_in_mid_pass_is_refused(workers):
    options = {"device": "cpu", "device_transform": lambda batch: noise(batch) if batch > 4 else batch}
    with (
        stoker.DataLoader(range(40), seed=0, num_workers=workers, **options) as loader,
        pytest.raises(ValueError, match=r"context\(\).generator"),
    ):
        list(loader)


def test_the_trainers_draws_are_not_taken_for_the_transforms():
    has_begun, has_drawn = threading.Event(), threading.Event()

    def transform(batch):
        if batch == 1:
            has_begun.set()
            assert has_drawn.wait(60)
        return batch

    options = {"device": "cpu", "device_transform": transform, "device_prefetch": 1}
    with stoker.DataLoader(range(20), None, seed=0, **options) as loader:
        batches = iter(loader)
        assert next(batches) == 0
        assert has_begun.wait(60)
        torch.rand(())
        has_drawn.set()
        assert list(batches) == list(range(1, 20))


class OwnNoise:
    """Its generators have no seed, and one is made only when it is first called."""

    def __init__(self):
        self.rng, self.generator = np.random.default_rng(), None

    def __call__(self, batch):
        if self.generator is None:
            self.generator = torch.Generator()
            self.generator.seed()
        marks, noise = batch
        return marks, noise.add_(self.rng.random() + torch.rand((), generator=self.generator))


class OwnAndOtherNoise(OwnNoise):
    def __call__(self, batch):
        marks, noise = add_noise(super().__call__(batch))
        return marks, noise + stoker.context().rng.random()


class WithTransform(Case):
    def loader(self, entropy=0):
        return Case.loader(self.with_options(device_transform=self.options["device_transform"]()), entropy)


@pytest.mark.parametrize("kind", [OwnNoise, OwnAndOtherNoise])
@pytest.mark.parametrize("randomness", ["seed", "neither"])
def test_a_transforms_private_generators_resume(kind, randomness):
    case = WithTransform(
        "map", "shuffle", randomness, {"num_workers": 1, "device": "cpu", "device_transform": kind}
    )
    batches, points = unbroken(case, 2)
    for point in points[randomness != "seed" :]:  # without a seed, the first draw comes from the system
        check_point(case, point, batches)


def test_a_change_to_the_dataset_applies_to_the_next_batch():
    class Scaled(Samples):
        def __init__(self):
            super().__init__()
            self.options = types.SimpleNamespace(scale=1.0)

        def __getitem__(self, index):
            return index * self.options.scale

    def run(transform, **options):
        dataset, seen = Scaled(), []
        with stoker.DataLoader(dataset, 2, **options) as loader:
            for batch in loader:
                seen.append(transform(batch).tolist())
                if len(seen) % 4 == 0:
                    dataset.options.scale += 1
        return seen

    assert run(unchanged, device="cpu", device_transform=RunningSum()) == run(RunningSum())


def test_weights_may_change_between_passes_and_not_inside_one():
    model = torch.nn.Linear(1, 1)
    with stoker.DataLoader(torch.ones(20, 1), device="cpu", device_transform=model) as loader:
        list(loader)
        torch.nn.init.ones_(model.weight)
        list(loader)
        with pytest.raises(ValueError, match="parameter of the device transform"):
            [torch.nn.init.ones_(model.weight) for _ in loader]


def test_a_result_that_the_next_call_overwrites_is_refused():
    constant, buffer = torch.ones(1), torch.zeros(1)
    with stoker.DataLoader(range(9), device="cpu", device_transform=lambda _: constant) as loader:
        assert len(list(loader)) == 9
    with (
        stoker.DataLoader(range(9), device="cpu", device_transform=buffer.copy_) as loader,
        pytest.raises(ValueError, match="Return a clone"),
    ):
        list(loader)
