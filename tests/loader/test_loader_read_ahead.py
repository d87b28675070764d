"""Where reading further ahead than torch does would show, the loader does not."""

import multiprocessing

import pytest
import torch
from torch.utils.data import IterableDataset

import stoker

STEPS, DEPTH = 30, 2


class Log:
    """Counts what is loaded in a file, which is no shared value that Stoker could find."""

    def __init__(self, folder):
        self.path = folder / "loaded"

    def add(self):
        with self.path.open("ab") as file:
            file.write(b".")

    def __len__(self):
        return self.path.stat().st_size


class Stream(IterableDataset):
    def __init__(self, log):
        self.log = log

    def __iter__(self):
        for item in range(1000):
            self.log.add()
            yield item


class StatefulStream(Stream):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Logged:
    def __init__(self, log, held=None):
        self.log, self.held = log, held

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.log.add()
        return index


class Holder:
    """A sampler, and a collator."""

    def __init__(self, held):
        self.held = held

    def __iter__(self):
        return iter(range(1000))

    def __call__(self, samples):
        return samples


def tasks_ahead(loader):
    """The most batches that the workers were ever asked for beyond those received."""
    with loader:
        batches, most = iter(loader), 0
        for received in range(1, STEPS + 1):
            next(batches)
            most = max(most, batches._pool.scheduler._next_seq - received)
    return most


PACED = {
    "stream": lambda log: {"dataset": Stream(log)},
    "value": lambda log: {"dataset": Logged(log, multiprocessing.Value("i"))},
    "tensor": lambda log: {"dataset": Logged(log, torch.zeros(1).share_memory_()), "seed": 0},
    "stateful stream": lambda log: {
        "dataset": StatefulStream(log),
        "collate_fn": Holder(multiprocessing.Value("i")),
    },
    "sampler": lambda log: {"dataset": Logged(log), "sampler": Holder(multiprocessing.Value("i"))},
}
FREE = {
    "map-style": lambda log: {"dataset": Logged(log)},
    "stateful stream": lambda log: {"dataset": StatefulStream(log)},
    "prefetch_factor": lambda log: {"dataset": Stream(log), "prefetch_factor": 20},
    "max_buffer_bytes": lambda log: {"dataset": Stream(log), "max_buffer_bytes": 1 << 20},
}


@pytest.mark.parametrize("kind", PACED)
def test_it_reads_no_further_than_torch(kind, tmp_path):
    log = Log(tmp_path)
    assert tasks_ahead(stoker.DataLoader(num_workers=1, **PACED[kind](log))) == DEPTH
    assert len(log) <= STEPS + DEPTH


@pytest.mark.parametrize("kind", FREE)
def test_otherwise_it_reads_further(kind, tmp_path):
    assert tasks_ahead(stoker.DataLoader(num_workers=1, **FREE[kind](Log(tmp_path)))) > DEPTH
