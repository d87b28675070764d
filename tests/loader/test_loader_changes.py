"""What a trainer changes under a running pass, and odd datasets. Neither read-ahead nor the clock shows."""

import itertools
import sys
import weakref
from statistics import mean

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, RandomSampler, get_worker_info

import stoker
from stoker.collate.collator import Collator
from stoker.fetch import probe
from support.matrix import sampled
from support.resuming import Counting, RewindingSampler
from support.torch_oracle import same_as_torch


class Drawing:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index, torch.rand(())


SAMPLERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"sampler": RandomSampler(range(100), generator=torch.Generator().manual_seed(1))},
    "list": lambda: {"sampler": list(range(60))},
    "stateful": lambda: {"sampler": RewindingSampler(60)},
}


def run(kind, options, changes):
    torch.manual_seed(0)
    loader, seen = kind(Drawing(), 2, **options), []
    for _ in range(2):
        for step, batch in enumerate(loader):
            seen.append([part.tolist() for part in batch])
            changes.get(step, id)(loader)
    return seen


def resize(size):
    return lambda loader: setattr(loader.batch_sampler, "batch_size", size)


@sampled(sampler=SAMPLERS, workers=[0, 2], pairs=True)
def test_a_new_batch_size_applies_from_where_it_does_under_torch(sampler, workers):
    changes = {0: resize(2), 8: resize(7), 10: resize(3)}
    kinds = (stoker.DataLoader, torch.utils.data.DataLoader)
    ours, torchs = (run(kind, {**SAMPLERS[sampler](), "num_workers": workers}, changes) for kind in kinds)
    assert ours == torchs


@pytest.mark.parametrize("workers", [0, 2])
def test_a_list_of_indices_may_change(workers):
    changes = {
        8: lambda loader: loader.sampler.extend([90, 91]),
        9: lambda loader: loader.sampler.insert(30, 99),
    }
    kinds = (stoker.DataLoader, torch.utils.data.DataLoader)
    ours, torchs = (
        run(kind, {"sampler": list(range(40)), "num_workers": workers}, changes) for kind in kinds
    )
    assert ours == torchs


def test_a_state_from_around_a_new_batch_size_gives_each_sample_once():
    with stoker.DataLoader(range(60), 2, num_workers=1) as loader:
        seen = []
        for step, batch in enumerate(loader):
            seen += batch.tolist()
            loader.batch_sampler.batch_size = 5 if step >= 2 else 2
            resumed = stoker.DataLoader(
                range(60), 3, sampler=stoker.DistributedSampler(range(60), shuffle=False)
            )
            resumed.load_state_dict(loader.state_dict())
            assert seen + [int(n) for rest in resumed for n in rest] == list(range(60))


@pytest.mark.parametrize("size", [16, 48 << 10])
def test_a_reused_buffer_gives_the_same_batch_however_fast_samples_are(size, monkeypatch):
    class Reuses:
        buffer = np.zeros(size, np.uint8)

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.buffer[0] = index % 4
            return self.buffer

    found = set()
    for seconds in (0.0, 1.0):
        monkeypatch.setattr(probe, "TIMED_SECONDS", seconds)
        found |= {tuple(batch[:, 0].tolist()) for batch in stoker.DataLoader(Reuses(), 4)}
    assert len(found) == 1


@pytest.mark.parametrize("is_stream", [False, True], ids=["map-style", "iterable"])
@pytest.mark.parametrize("timed_seconds", [0.0, 1.0], ids=["timed", "not timed"])
def test_a_large_sample_is_freed_before_the_next_is_loaded(is_stream, timed_seconds, monkeypatch):
    alive, counts = weakref.WeakValueDictionary(), []

    def load(index):
        counts.append(len(alive))
        return alive.setdefault(index, np.zeros(1 << 20, np.uint8)), index

    class Large:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return load(index)

    class LargeStream(IterableDataset):
        def __iter__(self):
            return map(load, range(12))

    monkeypatch.setattr(probe, "TIMED_SECONDS", timed_seconds)
    assert len(list(stoker.DataLoader(LargeStream() if is_stream else Large(), 4))) == 3
    assert counts == [0] * 12


class NextOnly:
    def __init__(self):
        self.left = list(range(10))

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


class RewindsItself(NextOnly, IterableDataset):
    def __iter__(self):
        self.left = list(range(10))
        return self


class GivesNextOnly(IterableDataset):
    def __iter__(self):
        return NextOnly()


@pytest.mark.parametrize("make", [RewindsItself, GivesNextOnly])
@pytest.mark.parametrize("timed_seconds", [0.0, 1.0], ids=["timed", "not timed"])
def test_a_streams_iterator_is_only_asked_for_next(make, timed_seconds, monkeypatch):
    monkeypatch.setattr(probe, "TIMED_SECONDS", timed_seconds)
    batches = same_as_torch(lambda loader_class: list(itertools.islice(loader_class(make(), 3), 9)))
    assert torch.cat(batches).tolist() == list(range(10))


def test_a_sampler_that_rewinds_in_iter_ends():
    def run(loader_class):
        loader = loader_class(range(10), 3, sampler=RewindsItself(), drop_last=True)
        return list(itertools.islice(loader, 9))

    assert torch.cat(same_as_torch(run)).tolist() == list(range(9))


def test_stop_iteration_from_one_workers_iter_loses_no_other_workers_samples():
    class OneFile(IterableDataset):
        def __iter__(self):
            return iter(next(iter([range(20)][get_worker_info().id :: 2])))

    with pytest.warns(UserWarning, match="raised StopIteration, so worker 1's stream is empty"):
        assert torch.cat(list(stoker.DataLoader(OneFile(), 2, num_workers=2))).tolist() == list(range(20))


def test_stop_iteration_from_a_streams_collator_does_not_pass_for_the_end():
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(stoker.DataLoader(Numbers(), 2, collate_fn=lambda _: next(iter(()))))


class SameSample(IterableDataset):
    def __iter__(self):
        return itertools.repeat({"ids": torch.ones(1024, dtype=torch.int64), "label": torch.ones(1)})


@pytest.mark.parametrize("is_stream", [False, True], ids=["map-style", "iterable"])
@pytest.mark.parametrize(
    "options",
    [{}, {"seed": 0}, {"prefetch_factor": 1}, {"persistent_workers": True, "prefetch_factor": 1}],
    ids=str,
)
def test_a_steady_batch_takes_at_most_twenty_of_stokers_calls_in_the_trainer(options, is_stream):
    def count(frame, event, _):
        calls[-1] += event == "call" and frame.f_globals.get("__name__", "").startswith("stoker")

    dataset = SameSample() if is_stream else [next(iter(SameSample()))] * 20_000
    with stoker.DataLoader(dataset, 8, shuffle=not is_stream, num_workers=2, **options) as loader:
        batches, calls = iter(loader), []
        for _ in range(2000):
            calls.append(0)
            sys.setprofile(count)
            next(batches)
            sys.setprofile(None)
    assert mean(calls[1000:]) <= 20


@pytest.mark.parametrize("in_worker", [False, True])
@pytest.mark.parametrize(
    "leaf", [np.zeros(4, np.float32), torch.zeros(4), 1, 1.0], ids=lambda x: type(x).__name__
)
def test_collating_small_samples_takes_no_python_call_for_each(leaf, in_worker):
    def calls(batch_size):
        samples, events = [{"x": leaf, "y": (leaf, leaf)}] * batch_size, []
        collator(samples)
        sys.setprofile(lambda frame, event, _: events.append(event))
        collator(samples)
        sys.setprofile(None)
        return events.count("call")

    collator = Collator(None, in_worker=in_worker)
    assert calls(256) == calls(32)


def test_a_new_batch_size_loads_no_sample_of_a_stateful_dataset_twice():
    def traces(kind):
        loader, seen = kind(Counting(40, uses_globals=False), 2, num_workers=2), []
        for marks, _ in loader:
            seen.append(marks.tolist())
            loader.batch_sampler.batch_size = 3
        return seen

    assert traces(stoker.DataLoader) == traces(torch.utils.data.DataLoader)
