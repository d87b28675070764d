"""`in_order=False`, with the schedule forced by events."""

import itertools
import json
import multiprocessing

import pytest

import stoker
from support.matrix import sampled
from support.resuming import Case, Noisy, RewindingSampler, check_free_order

SIZE = 400


class Gated(Noisy):
    """The first sample that any worker asks for waits until the gate opens."""

    def __init__(self, *, is_open=False):
        super().__init__(SIZE)
        self.gate, self.first = multiprocessing.Event(), multiprocessing.Semaphore(not is_open)

    def __getitem__(self, index):
        if self.first.acquire(block=False):
            assert self.gate.wait(60)
        return index


ORDERS = {
    "seeded": lambda: {"shuffle": True, "seed": 0},
    "torch's": lambda: {"shuffle": True},
    "stateful": lambda: {"sampler": RewindingSampler(SIZE)},
}


def overtaken(arguments, count=300):
    """What arrives while one sample is stuck, and the state then."""
    dataset = Gated()
    with stoker.DataLoader(dataset, **({"num_workers": 2, "in_order": False} | arguments)) as loader:
        batches = iter(loader)  # held, or the worker at the gate would be killed, and the gate never open
        seen = [int(batch) for batch in itertools.islice(batches, count)]
        state = loader.state_dict()
        dataset.gate.set()
    return seen, state


@sampled(order=ORDERS, executor=["process", "thread"], workers_after=[0, 3])
def test_a_stuck_sample_holds_up_little_and_is_not_lost(order, executor, workers_after):
    seen, state = overtaken(ORDERS[order]() | {"executor": executor})
    assert len(json.dumps(state)) < 2048
    arguments = {"in_order": False, "num_workers": workers_after}
    for count in (1, None):  # a second checkpoint, while some of the gaps are still open
        with stoker.DataLoader(Gated(is_open=True), **(arguments | ORDERS[order]())) as loader:
            loader.load_state_dict(state)
            seen += [int(batch) for batch in itertools.islice(loader, count)]
            state = loader.state_dict()
    assert sorted(seen) == list(range(SIZE))


def test_gaps_are_not_dealt_to_another_batch_size_or_rank():
    def share(rank):
        return {"sampler": stoker.DistributedSampler(range(SIZE), 2, rank), "seed": 0}

    _, state = overtaken(share(0), 50)
    free = {"num_workers": 2, "in_order": False}
    for arguments, message in [
        (share(0) | free | {"batch_size": 2}, "batch size differs"),
        (share(1) | free, "rank differs"),
        (share(1), "rank differs"),
    ]:
        with pytest.raises(stoker.StateMismatch, match=message):
            stoker.DataLoader(range(SIZE), **arguments).load_state_dict(state)


@sampled(data=["map", "stateful map", "stream", "stateful stream"], randomness=["seed", "neither"])
def test_every_sample_arrives_once_from_any_step(data, randomness):
    check_free_order(Case(data, randomness=randomness), num_workers=2)
