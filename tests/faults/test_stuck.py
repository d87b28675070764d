"""`sample_timeout`, `timeout` and the warning about a long wait."""

import logging
import multiprocessing
import re
import threading
import time

import pytest

import stoker
from stoker.engine import supervisor
from support import faults
from support.faults import BAD, BATCH, LENGTH, Fault, Faulty, FaultyBatches


def functions_in(message):
    return re.findall(r", line \d+, in (\S+)", message)


def assert_only_the_users_frames(message):
    assert "__getitem__" in functions_in(message)
    assert not re.search(r"File .*(stoker/(engine|fetch)|multiprocessing|_pytest)/", message)


@pytest.mark.parametrize(
    ("kind", "make", "options"),
    [
        ("hang", Faulty, {}),
        ("gil", Faulty, {}),
        ("hang", Faulty, {"concurrency": 8}),
        ("hang", faults.FaultyStream, {}),
    ],
    ids=["python", "native code with the GIL", "concurrency", "stream"],
)
def test_the_warning_has_the_index_and_the_stack(tmp_path, kind, make, options):
    with faults.logged_warnings() as warnings:
        found = faults.run(make(Fault(tmp_path, kind)), sample_timeout=0.5, **options)
    assert faults.indices_of(found) == list(range(LENGTH))
    warning = next(text for text in warnings if f"index {BAD}" in text)
    assert "sample_timeout=0.5" in warning
    assert "strike" in functions_in(warning)[:3]
    assert_only_the_users_frames(warning)


def test_a_sample_that_always_sticks_is_named_with_its_stack(tmp_path):
    _, message = faults.check_poison(tmp_path, "hang", max_retries=1)
    assert_only_the_users_frames(message)


def test_a_stopped_worker_is_said_to_be(tmp_path):
    assert "SIGSTOP" in faults.check_poison(tmp_path, "sigstop", max_retries=1)[1]


@pytest.mark.parametrize("make", [Faulty, pytest.param(FaultyBatches, marks=pytest.mark.full)])
def test_a_sample_that_always_sticks_is_a_bad_sample(tmp_path, make):
    faults.check_poison_is_a_bad_sample(tmp_path, "skip", "hang", make, max_retries=1)


@pytest.mark.parametrize("make", [Faulty, FaultyBatches])
def test_the_limit_is_for_a_sample_and_not_for_a_batch(make):
    found = faults.run(make(length=12, seconds=0.1), batch_size=12, sample_timeout=1, max_retries=0)
    assert faults.indices_of(found) == list(range(12))


def test_a_slow_trainer_is_not_a_stuck_worker():
    with faults.loader(Faulty(), sample_timeout=0.5, max_retries=0, prefetch_factor=1) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(1)
        assert len(list(batches)) == LENGTH // BATCH - 1


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"executor": "thread"}])
def test_sample_timeout_needs_workers_that_can_be_killed(options):
    with pytest.raises(ValueError, match="can be killed"):
        faults.loader(Faulty(), sample_timeout=1, **options)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}], ids=["direct", "device"])
def test_timeout_has_the_index_and_the_stack(tmp_path, options):
    assert_only_the_users_frames(faults.check_timeout(tmp_path, **options))


class Gated(Faulty):
    """Cheap samples, of which one waits for an event."""

    def __init__(self, gate):
        super().__init__(noise=False)
        self.gate = gate

    def __getitem__(self, index):
        if index == BAD:
            self.gate.wait(60)
        return {"index": index, "data": index}


@pytest.fixture
def gate():

    return multiprocessing.Event()


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_the_pass_goes_on_after_a_timeout(gate, executor):
    found, errors = [], []
    with faults.loader(Gated(gate), timeout=0.3, executor=executor) as loader:
        batches = iter(loader)
        while len(found) < LENGTH // BATCH:
            try:
                found.append(faults.plain(next(batches)))
            except RuntimeError as error:
                if len(found) == BAD // BATCH and "__getitem__" in str(error):
                    errors.append(str(error))
                    gate.set()
    assert faults.indices_of(found) == list(range(LENGTH))
    assert f"fetching index {BAD}." in errors[0]


@pytest.fixture
def long_waits(gate, monkeypatch):
    """The warnings about BAD. The gate opens well after the first, so that a second would show."""
    monkeypatch.setattr(supervisor, "LONG_WAIT_SECONDS", 0.3)
    messages, handler, opener = [], logging.Handler(), threading.Timer(0.7, gate.set)

    def emit(record):
        if "__getitem__" in record.getMessage():
            messages.append(record.getMessage())
            if len(messages) == 1:
                opener.start()

    handler.emit = emit
    logging.getLogger("stoker").addHandler(handler)
    yield messages
    logging.getLogger("stoker").removeHandler(handler)


@pytest.mark.parametrize(
    "options",
    [{}, {"executor": "thread"}, {"device": "cpu"}],
    ids=["process", "thread", "device"],
)
def test_a_long_wait_gets_one_warning(gate, long_waits, options):
    assert faults.indices_of(faults.run(Gated(gate), **options)) == list(range(LENGTH))
    (warning,) = long_waits
    assert f"index {BAD}." in warning
    assert "stoker/engine" not in warning
    assert ("sample_timeout" in warning) == (options in ({}, {"device": "cpu"}))


def test_a_long_wait_for_a_device_transform_gets_one_warning(gate, long_waits):
    options = {"device": "cpu", "device_transform": Gated(gate).__getitem__}
    assert len(list(stoker.DataLoader(range(LENGTH), None, **options))) == LENGTH
    (warning,) = long_waits
    assert "transforming a batch" in warning


def test_a_long_wait_in_a_pipeline_gets_one_warning(gate, long_waits):
    mapped = stoker.Pipeline(range(LENGTH)).map(Gated(gate).__getitem__, num_workers=2, executor="process")
    assert len(list(mapped)) == LENGTH
    mapped.close()
    (warning,) = long_waits
    assert f"item {BAD}" in warning


@pytest.mark.parametrize("kind", faults.STUCK)
def test_close_ends_a_stuck_worker(tmp_path, kind):
    fault = Fault(tmp_path, kind, index=0)
    loader = faults.loader(Faulty(fault), timeout=0.1)
    batches = iter(loader)
    while not fault.strikes:
        with pytest.raises(RuntimeError, match="timed out"):
            next(batches)
    assert loader.close(0.1)
    with pytest.raises((StopIteration, stoker.StokerError)):
        next(batches)
