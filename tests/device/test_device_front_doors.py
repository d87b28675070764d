"""The device stage through `stoker.DataLoader` and `stoker.Pipeline`."""

import json
import threading

import pytest
import torch
from device_transforms import STATEFUL, RunningSum
from simulated_device import DEVICE
from torch.utils.data import Dataset

import stoker

VALUES = torch.rand(20, 2, generator=torch.Generator().manual_seed(0))


class Points(Dataset):
    def __len__(self):
        return len(VALUES)

    def __getitem__(self, index):
        return VALUES[index]


def inline(device, transform=None):
    return stoker.DataLoader(Points(), 4, seed=0, device=device, device_transform=transform)


def workers(device, transform=None):
    return stoker.DataLoader(Points(), 4, seed=0, num_workers=2, device=device, device_transform=transform)


def pipeline(device, transform=None):
    return stoker.Pipeline(list(VALUES), seed=0).batch(4, collate_fn=torch.stack).to(device, transform)


@pytest.fixture(params=[inline, workers, pipeline])
def build(request, device):
    built = []

    def build(transform=None):
        built.append(request.param(device, transform))
        return built[-1]

    yield build
    while built:
        assert built.pop().close()


def values(batches):
    return [batch.tolist() for batch in batches]


def test_a_slow_trainer_gets_the_plain_loops_batches(build, device, simulated):
    batches, results = build(lambda x: x * 2), []
    for _ in range(2):
        for batch in batches:
            assert batch.device == device
            results.append(batch + 1)  # on the simulated device, this stays queued until the end
            simulated.side_stream.run()
    assert values(results) == values((VALUES * 2 + 1).split(4)) * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_seed_the_order_is_torchs(device, workers):
    torch.manual_seed(3)
    theirs = torch.utils.data.DataLoader(Points(), 4, shuffle=True, num_workers=workers)
    expected = [values(theirs) for _ in range(2)]
    torch.manual_seed(3)
    with stoker.DataLoader(Points(), 4, shuffle=True, num_workers=workers, device=device) as ours:
        assert [values(ours) for _ in range(2)] == expected


@pytest.mark.parametrize(
    "make", [STATEFUL[1], *(pytest.param(m, marks=pytest.mark.full) for m in STATEFUL[::2])]
)
def test_a_stateful_transform_resumes_exactly(build, make):
    unbroken = build(make())
    states, first_epoch = [unbroken.state_dict()], []
    for batch in unbroken:
        first_epoch.append(batch.tolist())
        states.append(unbroken.state_dict())
    between_epochs = unbroken.state_dict()
    second_epoch = values(unbroken)
    for received in (0, 2, 5):
        resumed = build(make())
        resumed.load_state_dict(json.loads(json.dumps(states[received])))
        assert [values(resumed), values(resumed)] == [first_epoch[received:], second_epoch]
    resumed = build(make())
    resumed.load_state_dict(between_epochs)
    assert values(resumed) == second_epoch


def test_loading_rewinds_a_transform_that_ran_ahead(build):
    batches = build(RunningSum())
    iterator = iter(batches)
    next(iterator)
    state = batches.state_dict()
    rest = values(iterator)
    batches.load_state_dict(state)
    assert values(batches) == rest


def test_a_checkpoint_holds_no_weights(build):
    batches = build(torch.nn.Linear(2, 50_000).eval())
    next(iter(batches))
    assert len(json.dumps(batches.state_dict())) < 5_000


class Interrupt(BaseException):
    pass


def failing_on_the_third(error):
    calls = iter(range(100))

    def transform(batch):
        if next(calls) == 2:
            raise error("third batch")
        return batch

    return transform


@pytest.mark.parametrize("error", [KeyError, Interrupt])
def test_an_error_in_the_transform_comes_after_the_batches_before_it(build, error):
    iterator = iter(build(failing_on_the_third(error)))
    assert values([next(iterator), next(iterator)]) == values(VALUES[:8].split(4))
    with pytest.raises(error, match="third batch"):
        next(iterator)


def test_the_loader_goes_on_after_an_error_in_the_transform(device):
    with inline(device, failing_on_the_third(KeyError)) as loader:
        iterator = iter(loader)
        next(iterator), next(iterator)
        with pytest.raises(KeyError):
            next(iterator)
        assert values(iterator) == values(VALUES[12:].split(4))


def test_noise_is_keyed_to_the_epoch_and_the_batch(build):
    def noise(_):
        generator = stoker.context().generator
        return torch.rand(2, generator=generator, device=generator.device)

    first, second = build(noise), build(noise)
    draws = values(first) + values(first)
    assert draws == values(second) + values(second)
    assert len(set(map(tuple, draws))) == 10


@pytest.mark.parametrize("front_door", [inline, workers])
def test_one_thread_and_one_pool_serve_every_epoch(simulated, front_door):
    with front_door(DEVICE, lambda _: threading.current_thread()) as loader:
        threads = {thread for _ in range(3) for thread in loader}
        assert len(threads) == 1
        assert threading.current_thread() not in threads | set(simulated.host_waits)
        assert simulated.pinned_allocations <= 3
    assert not simulated.pinned


def test_map_batches_runs_on_the_side_stream(simulated):
    def encode(items):
        assert simulated.current is simulated.side_stream
        return list(simulated.tensor(torch.stack(items)) * 2)

    results = []
    for item in stoker.Pipeline(list(VALUES)).map_batches(encode, 4, device=DEVICE):
        results.append(item + 1)
        simulated.side_stream.run()
    assert values(results) == values(VALUES * 2 + 1)


@pytest.mark.parametrize("front_door", [inline, pipeline])
def test_a_missing_device_is_an_error_at_construction(front_door):
    with pytest.raises(ValueError, match="cuda:99"):
        front_door("cuda:99")
