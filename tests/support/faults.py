"""Datasets that fail on cue, and checks that any executor whose workers can die must pass.

Each `check_*` takes an empty folder that the workers can reach, and then loader options such as `executor=`.
"""

import contextlib
import ctypes
import logging
import os
import random
import resource
import signal
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

import stoker

KINDS = ("raise", "exit", "segfault", "sigkill", "hang", "sigstop")
STUCK = ("hang", "sigstop", "gil")
PLACES = ("start", "fetch", "collate", "transform", "pickling", "unpickling")
CAUSES = {"exit": "exit code 3", "segfault": "SIGSEGV", "sigkill": "SIGKILL"}
ALWAYS = None
LENGTH, BATCH, BAD = 40, 4, 21  # without a shuffle, BAD is in batch 5
STUCK_SECONDS = 0.5


class Injected(Exception):
    pass


@dataclass
class Fault:
    """Strikes at a place and an index, the first `times` times in any process but the one that made it."""

    folder: Path
    kind: str
    place: str = "fetch"
    index: int = BAD
    times: int | None = 1
    maker: int = field(default_factory=os.getpid)

    def reach(self, place, index=None):
        is_due = place == self.place and index in (None, self.index)
        if is_due and (self.kind == "raise" or os.getpid() != self.maker) and self._claim():
            strike(self.kind)

    @property
    def strikes(self):
        return len(list(Path(self.folder).glob(f"{self._name}-*")))

    @property
    def _name(self):
        return f"{self.kind}-{self.place}-{self.index}"

    def _claim(self):
        for number in range(1000 if self.times is ALWAYS else self.times):
            with contextlib.suppress(FileExistsError):
                Path(self.folder, f"{self._name}-{number}").touch(exist_ok=False)
                return True
        return False


def strike(kind):
    if kind == "raise":
        raise Injected("injected")
    if kind == "exit":
        os._exit(3)
    if kind == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if kind == "gil":
        while True:
            ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL
    if kind != "hang":
        os.kill(os.getpid(), getattr(signal, kind.upper()))
    threading.Event().wait()


def noisy_sample(index, width=2):
    noise = random.random() + np.random.random() + stoker.context().rng.random()
    return {"index": int(index), "data": torch.rand(width) + noise}


class Faulty(Dataset):
    """Samples that draw from every generator. Its methods are also the loader's functions: see `loader`."""

    def __init__(self, *faults, length=LENGTH, width=2, seconds=0.0, noise=True):
        self.faults, self.length, self.width, self.seconds, self.noise = faults, length, width, seconds, noise

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = noisy_sample(index, self.width) if self.noise else {"index": index, "data": index}
        self.reach("fetch", [index])
        if self.seconds:
            time.sleep(self.seconds)
        return sample

    def reach(self, place, indices):
        for fault in self.faults:
            for index in indices:
                fault.reach(place, index)

    def start(self, worker):
        self.reach("start", [None])

    def collate(self, samples):
        self.reach("collate", [sample["index"] for sample in samples])
        return default_collate(samples)

    def transform(self, batch):
        indices = batch["index"].tolist()
        self.reach("transform", indices)
        return {**batch, "last": _WhenPickled(self, indices)}  # by then the tensors are written


class FaultyBatches(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class FaultyStream(IterableDataset):
    """This worker's share of a `Faulty`."""

    def __init__(self, *faults, **options):
        self.samples = Faulty(*faults, **options)

    def share(self):
        worker = get_worker_info()
        return range(len(self.samples))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]

    def __iter__(self):
        return (self.samples[index] for index in self.share())


class StatefulFaultyStream(FaultyStream):
    done = 0

    def __iter__(self):
        for index in self.share()[self.done :]:
            self.done += 1
            yield self.samples[index]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class UnrepeatableStream(FaultyStream):
    def __iter__(self):
        return ({**sample, "data": int.from_bytes(os.urandom(4), "little")} for sample in super().__iter__())


class _WhenPickled:
    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __reduce__(self):
        self.dataset.reach("pickling", self.indices)
        return int, ()


class _WhenUnpickled(int):
    """An index that strikes in the worker that receives it."""

    def __reduce__(self):
        return _arrive, (self.fault, int(self))


def _arrive(fault, index):
    fault.reach("unpickling", index)
    return index


def loader(dataset, **options):
    """Unseeded, it has a generator of its own, so that two such loaders give the same bits."""
    options = {"batch_size": BATCH, "num_workers": 1, **options}
    if options.get("seed") is None:
        options.setdefault("generator", torch.Generator().manual_seed(0))
    return stoker.DataLoader(dataset, **options)


def plain(batch):
    return batch["index"].tolist(), batch["data"].tolist()


def outcomes(batches):
    """Every batch of one pass as plain lists, and every exception in its place."""
    found, iterator = [], iter(batches)
    while len(found) < 10_000:
        try:
            found.append(plain(next(iterator)))
        except StopIteration:
            return found
        except Exception as error:
            found.append(error.with_traceback(None))
    raise AssertionError("the pass does not end")


def run(dataset, **options):
    with loader(dataset, **options) as batches:
        return outcomes(batches)


def unbroken(dataset, **options):
    """The oracle. It runs on forked workers wherever the run under test does."""
    elsewhere = ("executor", "multiprocessing_context", "sample_timeout")
    options = {name: value for name, value in options.items() if name not in elsewhere}
    return run(dataset, multiprocessing_context="fork", **options)


def indices_of(found):
    return [index for batch in found if not isinstance(batch, Exception) for index in batch[0]]


def errors_in(found):
    return {number: batch for number, batch in enumerate(found) if isinstance(batch, Exception)}


@contextlib.contextmanager
def logged_warnings():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("stoker").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("stoker").removeHandler(handler)


def check_fault(folder, kind, place, **options):
    """One cell of the table. A worker stuck at the start gets `supervisor.START_SECONDS`: patch that."""
    fault = Fault(folder, kind, place)
    if kind in STUCK:
        options.setdefault("sample_timeout", STUCK_SECONDS)
    sampler = list(range(LENGTH))
    expected = unbroken(Faulty(), sampler=sampler, **options)
    if place == "unpickling":
        sampler[BAD] = _WhenUnpickled(BAD)
        sampler[BAD].fault = fault
    dataset = Faulty(fault)
    hooks = {"collate_fn": dataset.collate, "batch_transform": dataset.transform}
    with logged_warnings() as warnings:
        found = run(dataset, sampler=sampler, worker_init_fn=dataset.start, **hooks, **options)
    assert fault.strikes == 1
    if kind != "raise":
        assert found == expected
        cause = CAUSES.get(kind, "was killed for taking over")
        assert any(cause in text and "is being replaced" in text for text in warnings), warnings
        return
    errors = errors_in(found)
    assert errors
    assert all(type(error) is Injected and "in strike" in str(error) for error in errors.values())
    if place != "start":
        assert list(errors) == [BAD // BATCH]
        assert indices_of(found) == [index for index in range(LENGTH) if index // BATCH != BAD // BATCH]
    if place == "fetch":
        assert f"index {BAD}" in str(errors[BAD // BATCH])


def check_same_bits(folder, make=Faulty, epochs=2, **options):
    """Three deaths in the first epoch change nothing, then or later. `make` is a dataset class from here."""
    faults = [Fault(folder, "sigkill", index=index) for index in (0, BAD, LENGTH - 1)]
    runs = []
    for dataset in (make(*faults), make()):
        with loader(dataset, **{"num_workers": 2, **options}) as batches:
            passes = [[plain(batch) for batch in batches] for _ in range(epochs)]
        runs.append(passes if options.get("in_order", True) else [sorted(found) for found in passes])
    assert [fault.strikes for fault in faults] == [1, 1, 1]
    assert runs[0] == runs[1]


def check_poison(folder, kind="sigkill", make=Faulty, **options):
    """A sample that kills every worker is named at its batch's position, and the pass goes on."""
    fault = Fault(folder, kind, times=ALWAYS)
    if kind in STUCK:
        options.setdefault("sample_timeout", STUCK_SECONDS)
    found = run(make(fault), **options)
    assert list(errors_in(found)) == [BAD // BATCH]
    assert indices_of(found) == [index for index in range(LENGTH) if index // BATCH != BAD // BATCH]
    error = found[BAD // BATCH]
    assert isinstance(error, stoker.WorkerDied)
    assert f"index {BAD}." in str(error)
    return fault, str(error)


def check_poison_is_a_bad_sample(folder, on_error, kind="sigkill", make=Faulty, **options):
    if kind in STUCK:
        options.setdefault("sample_timeout", STUCK_SECONDS)
    with loader(make(Fault(folder, kind, times=ALWAYS)), on_error=on_error, **options) as batches:
        found = outcomes(batches)
        assert [(bad.index, type(bad.error)) for bad in batches.errors] == [(BAD, stoker.WorkerDied)]
    assert not errors_in(found)
    assert set(indices_of(found)) == set(range(LENGTH)) - {BAD}
    assert len(indices_of(found)) == LENGTH - (on_error == "skip")


def check_unrepeatable_stream(folder, **options):
    with loader(UnrepeatableStream(Fault(folder, "sigkill")), **options) as batches:
        received = []
        with pytest.raises(stoker.WorkerDied, match="cannot be replayed exactly"):
            received.extend(index for batch in batches for index in batch["index"].tolist())
    assert len(set(received)) == len(received) > 0


def check_never_starts(folder, **options):
    fault = Fault(folder, "exit", "start", times=ALWAYS)
    dataset = Faulty(fault)
    found = run(dataset, worker_init_fn=dataset.start, max_retries=1, **options)
    assert [type(error) for error in found] == [stoker.WorkerDied]
    assert "starting" in str(found[0])
    assert fault.strikes == 2
    return str(found[0])


def check_timeout(folder, **options):
    """The error names the index and the stack. A slow start may time out first."""
    with loader(Faulty(Fault(folder, "hang")), timeout=1, **options) as batches:
        iterator, received, message = iter(batches), 0, ""
        for _ in range(60):
            try:
                next(iterator)
                received += 1
            except RuntimeError as error:
                message = str(error)
                if received == BAD // BATCH and "strike" in message:
                    break
        batches.close(0)
    assert "DataLoader timed out after 1 seconds" in message
    assert f"index {BAD}" in message
    assert "in __getitem__" in message
    return message
