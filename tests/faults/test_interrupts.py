"""Ctrl-C, signal handlers, other threads and forks, at any moment of a pass."""

import functools
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading

import pytest
import torch

import stoker
from support.resuming import Case, RewindingSampler, indices, plain, steps


def at_entry(moment, action, call):
    """`call()`, with `action()` at the start of Stoker's `moment`th function, as a handler would run."""
    entries = itertools.count()

    def hook(frame, event, _):
        is_ours = event == "call" and frame.f_globals.get("__name__", "").startswith("stoker")
        if is_ours and os.getpid() == trainer and next(entries) == moment:
            action()

    trainer = os.getpid()
    sys.setprofile(hook)
    try:
        return call(), next(entries) > moment
    except KeyboardInterrupt:
        return None, True
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt


THREAD = {"num_workers": 1, "executor": "thread"}
CASES = {
    "shuffle": Case("map", "shuffle", "generator"),
    "stateful sampler": Case("map", "stateful sampler"),
    "stateful stream": Case("stateful stream"),
    "thread": Case("map", "stateful sampler", options=THREAD),
    "device": Case("map", "shuffle", options={"device": "cpu", "device_transform": list}),
    "process": Case("map", "shuffle", options={"num_workers": 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_ctrl_c_anywhere_in_next_leaves_the_batch_owed(name):
    case = CASES[name]
    expected = indices(steps(case.loader()))
    for moment in itertools.count():
        with case.loader() as loader, case.loader() as resumed:
            batches = iter(loader)
            seen = [plain(next(batches))]
            batch, was_reached = at_entry(moment, interrupt, batches.__next__)
            seen += [] if batch is None else [plain(batch)]
            resumed.load_state_dict(loader.state_dict())
            assert indices([*seen, *steps(resumed)]) == expected, moment
            try:
                assert indices([*seen, *map(plain, batches)]) == expected, moment
            except stoker.StokerError as error:
                assert "interrupted" in str(error)
            assert loader.close(10)
        if not was_reached:
            break
    assert moment > 3


@pytest.mark.parametrize("name", list(CASES)[:4])
def test_a_handler_can_save_anywhere_from_iter_to_the_second_batch(name):
    case = CASES[name]
    expected = indices(steps(case.loader()))
    for moment in itertools.count(0, 2):
        with case.loader() as loader, case.loader(1) as resumed:
            seen, saved = [], []

            def save(loader=loader, seen=seen, saved=saved):
                saved.append((list(seen), loader.state_dict()))

            def two_steps(loader=loader, seen=seen):
                seen.extend(map(plain, itertools.islice(loader, 2)))

            if not at_entry(moment, save, two_steps)[1]:
                break
            resumed.load_state_dict(saved[0][1])
            assert indices([*saved[0][0], *steps(resumed)]) == expected, moment
    assert moment > 50


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


@pytest.fixture
def on_sigusr1():
    previous = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


class Signalled:
    def __init__(self, around=lambda send: send()):
        self.strikes, self.around = [5], around

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index in self.strikes:
            self.strikes.clear()
            self.around(lambda: signal.raise_signal(signal.SIGUSR1))
        return index


class SignalledWhole(Signalled):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("kind", [Signalled, SignalledWhole])
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize("handler", [preempt, functools.partial(preempt, 0)], ids=["function", "partial"])
def test_a_handlers_exception_is_no_bad_sample(kind, on_error, handler, on_sigusr1):
    on_sigusr1(handler)
    loader = stoker.DataLoader(kind(), 4, on_error=on_error)
    batches = iter(loader)
    next(batches)
    with pytest.raises(Preempted):
        next(batches)
    assert (loader.batches_done, loader.errors) == (1, [])
    assert [batch.tolist() for batch in batches] == [[4, 5, 6, 7]]


def test_a_datasets_own_alarm_is_a_bad_sample(on_sigusr1):
    def with_own_handler(send):
        previous = on_sigusr1(preempt)
        try:
            send()
        finally:
            on_sigusr1(previous)

    loader = stoker.DataLoader(Signalled(with_own_handler), 4, on_error="skip")
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize("options", [{"concurrency": 2}, THREAD, {"device": "cpu"}], ids=str)
def test_another_thread_can_close_at_any_moment(options):
    for moment in itertools.count(0, 3):
        loader = stoker.DataLoader(range(6), 2, sampler=RewindingSampler(6), **options)
        closer = threading.Thread(target=loader.close, args=(0,))

        def close(closer=closer):
            closer.start()
            closer.join(0.5)  # it may have to wait for a lock that this thread holds for a moment

        seen, was_reached = at_entry(moment, close, lambda loader=loader: list(loader))
        order = RewindingSampler(6).items()
        assert [int(n) for batch in seen for n in batch] == order[: 2 * len(seen)], moment
        if not was_reached:
            break
        closer.join()
        assert loader.close(10)
    assert loader.close(10)


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_workers_stop_with_an_owner_that_the_loader_refers_to(executor):
    class Experiment:
        def __init__(self):
            options = {"num_workers": 1, "persistent_workers": True, "executor": executor}
            self.loader = stoker.DataLoader(range(8), 4, collate_fn=self.collate, **options)

        def collate(self, samples):
            return samples

    assert len(list(Experiment().loader)) == 2
    gc.collect()  # the check for leaks does the rest


def test_a_forked_child_neither_disturbs_the_pass_nor_uses_its_workers():
    def in_child():
        with pytest.raises(stoker.StokerError, match="process that made it"):
            next(batches)
        loader.close()
        assert len(list(loader)) == 200
        loader.close()

    with stoker.DataLoader(range(400), 2, num_workers=2, persistent_workers=True) as loader:
        batches = iter(loader)
        first = next(batches)
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        child.close()
        assert torch.cat([first, *iter(batches.__next__, None)]).tolist() == list(range(400))


def test_close_takes_an_infinite_time_out():
    loader = stoker.DataLoader(range(8), num_workers=1, persistent_workers=True, device="cpu")
    next(iter(loader))
    assert loader.close(float("inf"))
