"""A `stoker.Stream` on a device or in pinned memory gives the plain loader's batches, and resumes exactly."""

import json

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import stoker

DOCUMENTS = [{"ids": list(range(number, number + 5 + number % 40))} for number in range(1, 97)]


def pack(records):
    return stoker.pack([record["ids"] for record in records], 32, separator=0)


def augment(record):
    return torch.rand(3, 16, 16) + record["ids"][0], len(record["ids"])


STREAMS = {
    "packed": lambda: stoker.Stream(DOCUMENTS, pack, partitions=2),
    "transformed": lambda: stoker.Stream(DOCUMENTS, transform=augment, partitions=2),
}
WORKERS = {
    "inline": {},
    "workers": {"num_workers": 2},
    "auto, prefetching": {"num_workers": "auto", "persistent_workers": True, "prefetch_next_epoch": True},
}


@pytest.fixture(params=STREAMS)
def stream(request):
    return STREAMS[request.param]


@pytest.fixture(params=WORKERS)
def workers(request):
    return WORKERS[request.param]


def values(batches):
    return [tree_map(lambda tensor: tensor.tolist(), batch) for batch in batches]


def check(stream, options, is_in_place):
    with stoker.DataLoader(stream(), 8) as plain:
        first, second = values(plain), values(plain)
    assert first != second

    with stoker.DataLoader(stream(), 8, **options) as loader:
        batches, states = [], []
        for batch in loader:
            batches.append(batch)
            states.append(json.dumps(loader.state_dict()))
        assert values(loader) == second
        assert all(map(is_in_place, tree_leaves(batches)))
        assert values(batches) == first

    for received in (1, len(first) - 2):
        with stoker.DataLoader(stream(), 8, **options) as resumed:
            resumed.load_state_dict(json.loads(states[received - 1]))
            assert [values(resumed), values(resumed)] == [first[received:], second]


def test_a_stream_on_a_device(stream, workers, device):
    check(stream, workers | {"device": device}, lambda tensor: tensor.device == device)


@pytest.mark.cuda
def test_a_stream_in_pinned_memory(stream, workers):
    check(stream, workers | {"pin_memory": True}, torch.Tensor.is_pinned)
