"""What each of three gloo ranks runs for `test_uneven_ranks`: `uneven_scenarios.py FOLDER sampled|full`."""

import gc
import itertools
import json
import os
import signal
import sys
import threading
import traceback
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from uneven_data import Batches, CountingRows, Endless, Rows, StatefulBatches, StatefulStream, Stream, shifted

import stoker
from stoker._compat.torch import default_store
from stoker.loader import internals
from stoker.loader.data_loader import state_of
from stoker.loader.uneven import board, group

RANK = int(os.environ.get("RANK", "0"))
SIZES = (3, 6, 4)
DATA = {
    "stream": lambda size: {"dataset": Stream(size, RANK, True)},
    "stateful stream": lambda size: {"dataset": StatefulStream(size, RANK, True)},
    "rows": lambda size: {"dataset": Rows(size, RANK, True), "shuffle": True},
    "batch sampler": lambda size: {"dataset": Rows(9, RANK, True), "batch_sampler": Batches(size)},
    "stateful sampler": lambda size: {"dataset": Rows(9, RANK), "batch_sampler": StatefulBatches(size)},
}
WAYS = {
    "no workers": {},
    "seed": {"seed": 1},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 1, "persistent_workers": True, "seed": 1},
    "thread": {"num_workers": 1, "executor": "thread"},
    "device": {"device": "cpu", "device_transform": shifted, "seed": 1},
    "device and workers": {"device": "cpu", "device_transform": shifted, "num_workers": 1},
}


def make(uneven, data="stream", way="no workers", sizes=SIZES, **options):
    arguments = DATA[data](sizes[RANK])
    arguments["dataset"].is_noisy &= way != "thread"  # whose draws would race with the loop's
    return stoker.DataLoader(**arguments, **WAYS[way], uneven=uneven, **options)


def step():
    """A collective, as in training. A rank that takes another number of steps makes it time out."""
    dist.all_reduce(torch.ones(1))


def epoch(loader, after_step=lambda: None, step=step):
    seen = []
    for batch in loader:
        seen.append((batch.tolist(), loader.is_padding))
        batch.fill_(-1)
        step()
        torch.rand(1)  # as dropout does
        after_step()
    return seen


def places(seen):
    return [int(batch[0][1]) for batch, _ in seen]


def evened(own, uneven):
    if uneven == "drop":
        return own[: min(SIZES)]
    return own + [(own[0][0], True)] * (max(SIZES) - len(own))


def steps_are_even(uneven, data, way):
    torch.manual_seed(RANK)
    with make(None, data, way) as plain:
        own = epoch(plain, step=lambda: None)
    torch.manual_seed(RANK)
    with make(uneven, data, way) as loader:
        first = epoch(loader)
        assert first == evened(own, uneven)
        assert (loader.epoch, loader.batches_done, loader.is_padding) == (1, 0, False)
        assert loader.stats().batches == len(first)
        second = epoch(loader)
    assert [flag for _, flag in second] == [flag for _, flag in first]
    assert data == "rows" or places(second) == places(first)


def resumes(uneven, data, way, stops):
    """Each state gives the rest of its epoch and the next, bit for bit."""
    torch.manual_seed(RANK)
    saved = []
    with make(uneven, data, way) as loader:
        seen = epoch(loader, lambda: saved.append((loader.state_dict(), torch.get_rng_state())))
        following = epoch(loader)
    for done in stops or range(1, len(seen) + 1):
        with make(uneven, data, way) as loader:
            loader.load_state_dict(saved[done - 1][0])
            torch.set_rng_state(saved[done - 1][1])
            assert loader.batches_done == done
            assert epoch(loader) == seen[done:], done
            assert epoch(loader) == following, done


def lag_reaches_through_padding():
    loader = make("pad", way="seed")
    batches = iter(loader)
    seen = [(next(batches).tolist(), loader.is_padding) for _ in range(6)]
    assert state_of(loader).position.progress.padded == 6 - SIZES[RANK]
    states = [loader.state_dict(lag) for lag in range(6)]
    assert list(batches) == []
    for lag, state in enumerate(states):
        resumed = make("pad", way="seed")
        resumed.load_state_dict(state)
        assert state_of(resumed).position.progress.padded == max(0, 6 - lag - SIZES[RANK])
        assert epoch(resumed) == seen[6 - lag :]


def a_shared_position_loads_on_any_rank():
    def sharded():
        sampler = stoker.DistributedSampler(rows := Rows(7), uneven="keep")
        return stoker.DataLoader(rows, sampler=sampler, seed=1, uneven="pad")

    loader, states = sharded(), []
    seen = epoch(loader, lambda: states.append(loader.state_dict()))
    assert [flag for _, flag in seen] == [False, False, RANK > 0]
    dist.broadcast_object_list(states, src=2)
    for done, state in enumerate(states, 1):
        resumed = sharded()
        resumed.load_state_dict(state)
        assert epoch(resumed) == seen[done:]


def a_dropped_batch_is_not_in_the_state():
    loader = make("drop", "stateful stream", "seed")
    seen = epoch(loader)
    alone = make("keep", "stateful stream", "seed")
    alone.load_state_dict(loader.state_dict(1))
    rest = [batch.tolist() for batch in alone]
    assert (len(rest), rest[0]) == (SIZES[RANK] - 2, seen[-1][0])


def leaving(uneven, how, way):
    """The longest rank leaves after two steps, and the next pass is whole."""
    with make(uneven, way=way, sizes=(4, 60, 5)) as loader:
        count = 0
        with suppress(KeyError):
            for count, _ in enumerate(loader, 1):
                if count == 2:
                    dist.barrier()
                    if RANK == 1 and how == "break":
                        break
                    if RANK == 1 and how == "error":
                        raise KeyError
                    if RANK == 1:
                        loader.close()
                    dist.barrier()  # it has left
        if RANK == 1 and how != "close":
            dist.barrier()
        if RANK == 1 or uneven == "drop":
            assert count == 2
        else:  # a rank may pad on what the one that left had promised, until the last has ended
            assert 5 <= count <= 18
        assert len(epoch(loader)) == (4 if uneven == "drop" else 60)


def always_looking(scenario, *arguments):
    """The trainer looks for a rank that has left at each step, as it does when steps are slow."""
    with mock.patch("stoker.loader.uneven.agreement._STALE_SECONDS", -1):
        scenario(*arguments)


def an_unused_iterator_has_ended(uneven):
    loader = make(uneven)
    if RANK == 1:
        iter(loader)
    else:
        assert len(list(loader)) == (0 if uneven == "drop" else 4)
    assert len(epoch(loader)) == (3 if uneven == "drop" else 6)


def a_failing_dataset_has_ended():
    loader = stoker.DataLoader(Rows(40, RANK, bad=[2] * RANK), uneven="drop")
    if RANK:
        with pytest.raises(ValueError, match="bad sample") as kept:
            list(loader)
    else:
        assert len(list(loader)) < 40
    dist.barrier()
    assert not RANK or kept


def an_endless_stream_loses_nothing_when_a_rank_leaves():
    loader = stoker.DataLoader(Endless(0, RANK), uneven="drop")
    for start in (0, 3):
        batches = itertools.islice(loader, 3 if RANK == 0 else None)
        assert [int(batch[0][1]) for batch in batches] == [start, start + 1, start + 2]


def a_stateful_dataset_forgets_a_dropped_batch(way):
    rows = CountingRows(SIZES[RANK])
    with stoker.DataLoader(rows, **WAYS[way], uneven="drop") as loader:
        epoch(loader)
    assert rows.loads == 3


def an_endless_stream_ends_with_a_finite_one():
    loader = stoker.DataLoader(Endless(0, RANK) if RANK else Stream(3), uneven="drop")
    assert [len(epoch(loader)) for _ in range(2)] == [3, 3]


def a_batch_that_raises_is_a_step(uneven):
    rows = Rows(SIZES[RANK], RANK, bad=[(), (1, 5), (0, 2)][RANK])
    batches, steps = iter(stoker.DataLoader(rows, uneven=uneven)), 0
    with suppress(StopIteration):
        while True:
            with suppress(ValueError):
                next(batches)
            steps += 1
            step()
    assert steps == (3 if uneven == "drop" else 6)


def auto_workers():
    sampler = range(SIZES[RANK])
    options = {"num_workers": "auto", "prefetch_next_epoch": True, "uneven": "pad"}
    with stoker.DataLoader(Rows(9, RANK), sampler=sampler, **options) as loader:
        for _ in range(2):
            assert places(epoch(loader)) == [*sampler, 0, 0, 0][:6]


def several_loaders():
    training, validation = make("pad"), make("drop", sizes=(5, 2, 7))
    inner = []
    assert len(epoch(training, lambda: inner.append(len(epoch(validation))))) == 6
    assert inner == [2] * 6
    assert len(list(zip(training, training, strict=True))) == 6
    assert len(epoch(stoker.DataLoader.from_torch(training, seed=0))) == 6


def sub_groups():
    groups = [dist.new_group([1, 2]), dist.new_group([0])]
    for uneven, steps in (("drop", (3, 4, 4)), ("pad", (3, 6, 6))):
        loader = make(uneven, process_group=groups[RANK == 0])
        assert len(list(loader)) == len(list(stoker.DataLoader.from_torch(loader))) == steps[RANK]
    with pytest.raises(ValueError, match="not in process_group"):
        make("pad", process_group=groups[RANK != 0])


def a_silent_rank(uneven):
    impatient = dist.new_group(timeout=timedelta(seconds=1))
    loader = make(uneven, process_group=impatient)
    dist.barrier()
    batches = iter(loader)
    next(batches)
    if RANK == 1:
        dist.barrier()
    with pytest.raises(stoker.StokerError, match="waited 1 seconds.*silent"):
        list(batches)
    if RANK != 1:
        dist.barrier()
    dist.barrier()
    assert len(list(loader)) == (3 if uneven == "drop" else 6)


def a_rank_that_never_iterates():
    loader = make("drop", process_group=dist.new_group(timeout=timedelta(seconds=1)))
    if RANK != 1:
        with pytest.raises(stoker.StokerError, match="silent"):
            iter(loader)
    dist.barrier()
    assert len(list(loader)) == 3  # over the keys that the first try has left


def a_rank_without_batches():
    with pytest.raises(stoker.StokerError, match="rank 2 .* no batch at all"):
        epoch(make("pad", sizes=(3, 6, 0)))
    assert epoch(make("drop", sizes=(3, 6, 0))) == epoch(make("pad", sizes=(0, 0, 0))) == []


def an_interrupted_wait_goes_on():
    loader = make("drop")
    batches = iter(loader)
    if RANK == 0:
        interrupt = mock.patch.object(
            board.Patience, "pause", side_effect=lambda: signal.raise_signal(signal.SIGINT)
        )
        with interrupt, pytest.raises(KeyboardInterrupt):
            next(batches)
        assert loader.batches_done == 0
    dist.barrier()
    assert [int(batch[0][1]) for batch in batches] == [0, 1, 2]


def lengths():
    for uneven, length in (("drop", 3), ("pad", 6), ("keep", SIZES[RANK])):
        loader = make(uneven, "rows")
        assert len(loader) == SIZES[RANK]
        internals.agree_on_length(loader)
        assert len(loader) == len(list(loader)) == length
    loader = make("pad", "rows" if RANK else "stream")
    internals.agree_on_length(loader)
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def a_broken_promise_is_an_error():
    loader = stoker.DataLoader(Rows(32, RANK), uneven="drop")
    batches = iter(loader)
    next(batches)
    loader.batch_sampler.batch_size = 16
    with pytest.raises(stoker.StokerError, match="fewer batches than it had told"):
        list(batches)


class CountingStore:
    def __init__(self, store):
        self.store, self.calls = store, Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.store, name)


def the_store_stays_small(uneven, data):
    epoch(make(uneven))
    dist.barrier()
    store, most = default_store(), 0
    before, own = store.num_keys(), group._groups[dist.group.WORLD]._board
    dist.barrier()
    counting = CountingStore(own._store)
    with mock.patch.object(own, "_store", counting):
        loader = make(uneven, data, sizes=(150, 200, 100))
        for _ in range(3):
            for _ in loader:
                most = max(most, store.num_keys())
    dist.barrier()
    assert most <= before + 50
    assert store.num_keys() == before
    assert set(counting.calls) <= {"add", "check", "compare_set", "delete_key", "set"}


def scenarios(is_full):
    """By name. The sample has each kind of data and each way at least once under each option."""
    for turn, uneven in enumerate(("drop", "pad")):
        for (row, data), (column, way) in itertools.product(enumerate(DATA), enumerate(WAYS)):
            label = f"{uneven}, {data}, {way}"
            if is_full or not column or (column + turn) % len(DATA) == row:
                yield f"even: {label}", partial(steps_are_even, uneven, data, way)
                stops = None if is_full or not WAYS[way].get("num_workers") else [2 + 2 * turn]
                yield f"resume: {label}", partial(resumes, uneven, data, way, stops)
        for how, way in zip(("break", "error", "close"), ("persistent", "no workers", "device"), strict=True):
            yield f"leaving: {uneven}, {how}", partial(always_looking, leaving, uneven, how, way)
        for scenario in (an_unused_iterator_has_ended, a_batch_that_raises_is_a_step, a_silent_rank):
            yield f"{scenario.__name__}: {uneven}", partial(scenario, uneven)
        for data in ("stream", "rows"):
            yield f"the store: {uneven}, {data}", partial(the_store_stays_small, uneven, data)
    for way in ("no workers", "thread"):
        yield f"a stateful dataset: {way}", partial(a_stateful_dataset_forgets_a_dropped_batch, way)
    for scenario in (
        lag_reaches_through_padding,
        a_shared_position_loads_on_any_rank,
        a_dropped_batch_is_not_in_the_state,
        a_failing_dataset_has_ended,
        an_endless_stream_loses_nothing_when_a_rank_leaves,
        an_endless_stream_ends_with_a_finite_one,
        auto_workers,
        several_loaders,
        sub_groups,
        a_rank_that_never_iterates,
        a_rank_without_batches,
        an_interrupted_wait_goes_on,
        lengths,
        a_broken_promise_is_an_error,
    ):
        yield scenario.__name__, scenario


def main(folder, is_full):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    gc.freeze()
    failures = {}
    for name, scenario in scenarios(is_full):
        try:
            scenario()
            gc.collect()
            assert not [each for each in threading.enumerate() if each.name == "stoker-uneven"]
            failures[name] = ""
        except BaseException:
            failures[name] = traceback.format_exc()
        (folder / f"rank{RANK}.json").write_text(json.dumps(failures))
        dist.barrier()
    # The first rank has the store. It ends this pass and exits, and the others have yet to learn of the end.
    batches = iter(make("drop", sizes=(1, 2, 2)))
    next(batches)
    if RANK == 0:
        assert list(batches) == []
    dist.barrier()
    assert list(batches) == []
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "full")
