"""`stoker.Cache` and `stoker.SharedList` on Ray."""

import os
import subprocess
import sys

import pytest
import torch

import stoker
from remote.parts import ON_RAY
from stoker.cache import host_memory

pytestmark = ON_RAY


class Squares(torch.utils.data.Dataset):
    def __init__(self):
        self.numbers = stoker.SharedList(range(24))

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return torch.full((2000,), self.numbers[index] ** 2)


def read_epochs(dataset, executor):
    with stoker.DataLoader(dataset, 4, shuffle=True, num_workers=2, executor=executor) as loader:
        for _ in range(3):
            assert torch.cat(list(loader))[:, 0].sort().values.tolist() == [n * n for n in range(24)]
    return loader.stats().cache_hits, loader.stats().cache_misses


def test_actors_on_the_trainers_node_share_its_cache(warm):
    with stoker.Cache() as cache:
        assert read_epochs(cache.dataset(Squares()), warm) == (48, 24)
        assert (cache.stats().hits, cache.stats().entries) == (48, 24)


def test_actors_on_another_node_share_one_that_outlives_their_epochs(warm, monkeypatch):
    """The actors cannot find the trainer's memory, as if it were on another host."""
    bound = host_memory._bound
    monkeypatch.setattr(host_memory, "_bound", lambda name: bound(f"x{name}"))
    with stoker.Cache() as cache:
        assert read_epochs(cache.dataset(Squares()), warm) == (48, 24)
        assert cache.stats().entries == 0


def test_a_change_frees_the_room_of_the_old_entries(warm):
    with stoker.Cache() as cache:
        dataset = cache.dataset(Squares())
        read_epochs(dataset, warm)
        dataset.numbers = stoker.SharedList(reversed(range(24)))
        assert (read_epochs(dataset, warm), cache.stats().entries) == ((48, 24), 24)


SCRIPT = """
import sys, stoker
cache = stoker.Cache()

@cache.function
def read(index):
    return -index

class Data:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return read(index)

loader = stoker.DataLoader(Data(), 8, num_workers=1, executor=stoker.RayCluster(address=sys.argv[1]))
print([batch.sum().item() for _ in range(2) for batch in loader], cache.stats().hits)
"""


@pytest.mark.full
def test_a_decorated_function_of_the_script(nodes):
    command = [sys.executable, "-c", SCRIPT, nodes.address]
    result = subprocess.run(command, env=os.environ, capture_output=True, text=True, check=False)
    assert result.stdout.splitlines()[-1:] == ["[-28, -28] 8"], result.stderr
