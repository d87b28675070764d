"""A loader in a daemon process, under another default device, and over tensors that require grad."""

import contextlib
import multiprocessing

import numpy as np
import pytest
import torch
from loader_datasets import Calls, identity
from torch.utils.data import (
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import stoker
from support import faults
from support.torch_oracle import assert_same, seed_all


def load_in_a_daemon(folder):
    found = faults.run(faults.Faulty(faults.Fault(folder, "sigkill")), num_workers=2)
    return found, multiprocessing.current_process().daemon, multiprocessing.active_children()


def test_a_daemon_process_can_have_workers_and_replace_them(tmp_path):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.apply_async(load_in_a_daemon, (tmp_path,)).get(60)
    assert found == (faults.run(faults.Faulty(), num_workers=2), True, [])


def test_a_worker_can_have_a_loader_with_workers():
    dataset = Calls(lambda index: sum(stoker.DataLoader(range(index + 2), None, num_workers=1)), 2)
    assert list(stoker.DataLoader(dataset, None, num_workers=1)) == [1, 3]


@contextlib.contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "seed": lambda: {"shuffle": True, "seed": 0},
    "replacement": lambda: {"sampler": RandomSampler(range(40), replacement=True)},
    "subset": lambda: {"sampler": SubsetRandomSampler(range(40)), "seed": 0},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1] * 40, 40), "seed": 0},
    "unbatched": lambda: {"batch_size": None, "batch_transform": identity},
    "device": lambda: {"shuffle": True, "device": "cpu"},
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", ORDERS)
def test_the_default_device_changes_no_batch_and_no_resume(order, workers):
    def sample(index):
        return index, index / 2, np.float32(index), np.full(3, index), np.full(2000, index)[::-1], rows[index]

    def run(device):
        seed_all()
        options = [{"batch_size": 16, "num_workers": workers, **ORDERS[order]()} for _ in range(2)]
        with default_device(device):
            first, resumed = (stoker.DataLoader(Calls(sample, 40), **each) for each in options)
            with first, resumed:
                batch = next(iter(first))
                resumed.load_state_dict(first.state_dict())
                return [batch, *resumed]

    rows = torch.arange(80).view(40, 2)
    assert_same(run("meta"), run(None))  # "meta" stands in for CUDA


@pytest.mark.parametrize("width", [3, 20_000])
@pytest.mark.parametrize("collate_fn", [None, identity, lambda samples: default_collate(samples)])  # noqa: PLW0108
def test_tensors_that_require_grad_come_from_workers_without_their_graph(width, collate_fn):
    dataset = TensorDataset(torch.randn(4, width, requires_grad=True) * 2)
    found = list(stoker.DataLoader(dataset, 2, num_workers=1, collate_fn=collate_fn))
    assert_same(found, list(torch.utils.data.DataLoader(dataset, 2, collate_fn=collate_fn)))


def test_so_does_a_sparse_tensor():
    dataset = Calls(lambda _: torch.ones(2).to_sparse().requires_grad_() * 2, 1)
    assert_same(list(stoker.DataLoader(dataset, None, num_workers=1)), [dataset[0]])
