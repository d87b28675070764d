"""Errors arrive promptly and say what to change, and a trainer that stops leaves nothing behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from loader_datasets import Calls, identity
from loader_scripts import environment, run_python

import stoker
from support.torch_oracle import Raised, drain

full = pytest.mark.full


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "error",
    [ValueError("bad"), KeyError("key"), FileNotFoundError(2, "gone", "a.jpg"), NeedsTwo(1, 2), HoldsALock()],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.fork
def test_an_exception_arrives_at_its_batch_and_the_pass_goes_on(error, workers):
    def read_sample(index):
        if index == 5:
            raise error
        return index

    iterator = iter(stoker.DataLoader(Calls(read_sample), 2, num_workers=workers))
    assert [next(iterator).tolist(), next(iterator).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(type(error)) as caught:
        next(iterator)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert "index 5" in text
    assert ("in read_sample" in text and "worker process 0" in text) if workers else caught.value is error
    assert [batch.tolist() for batch in iterator] == [[6, 7]]


@pytest.mark.parametrize(
    ("sample", "kind", "words"),
    [
        (threading.Lock, TypeError, "index 1"),
        (lambda: (n for n in ()), TypeError, "index 1"),
        (FailsToLoad, ValueError, "could not be unpickled"),
    ],
    ids=["lock", "generator", "unloadable"],
)
def test_a_sample_that_cannot_travel_raises_at_its_place(sample, kind, words):
    dataset = Calls(lambda index: sample() if index == 1 else index, 3)
    first, raised, last = drain(stoker.DataLoader(dataset, None, num_workers=1, collate_fn=identity))
    assert (first, last) == (0, 2)
    assert isinstance(raised, Raised)
    assert raised.kind is kind
    assert words in raised.message


def test_an_index_that_cannot_be_pickled_raises_at_its_place():
    first, raised, last = drain(
        stoker.DataLoader(Calls(identity), None, sampler=[0, threading.Lock(), 2], num_workers=1)
    )
    assert (first, raised.kind, last) == (0, TypeError, 2)


def test_an_error_in_worker_init_fn_replaces_the_first_batch():
    loader = stoker.DataLoader(range(4), num_workers=1, worker_init_fn=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(iter(loader))


def test_a_dead_worker_is_named_with_its_signal():
    dataset = Calls(lambda _: os.kill(os.getpid(), signal.SIGKILL), 1)
    with pytest.raises(
        stoker.WorkerDied, match=r"DataLoader worker \(pid \d+\) is killed by signal: .*SIGKILL"
    ):
        list(stoker.DataLoader(dataset, num_workers=1, max_retries=0))


def test_a_timeout_raises_and_the_batch_can_still_arrive():
    entered, release = multiprocessing.Event(), multiprocessing.Event()

    def slow(index):
        entered.set()
        return release.wait(60) and index

    iterator = iter(stoker.DataLoader(Calls(slow, 2), None, num_workers=1, timeout=0.2))
    assert entered.wait(60)
    with pytest.raises(RuntimeError, match=r"(?s)DataLoader timed out after 0.2 seconds.*index 0"):
        next(iterator)
    release.set()
    assert [batch for batch in drain(iterator) if not isinstance(batch, Raised)] == [0, 1]


def test_cuda_after_fork_says_what_to_change(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    with pytest.raises(RuntimeError, match='multiprocessing_context="spawn"'):
        list(
            stoker.DataLoader(
                Calls(lambda _: torch.cuda.init()), num_workers=1, multiprocessing_context="fork"
            )
        )


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=full)])
def test_a_script_without_a_guard_is_told_to_add_one(method, tmp_path):
    source = f"""
        import stoker
        print("started", flush=True)
        list(stoker.DataLoader([1], num_workers=1, multiprocessing_context="{method}"))
    """
    finished = run_python(source, tmp_path)
    assert finished.returncode == 1
    last_error = finished.stderr[finished.stderr.rindex("Traceback") :]
    assert "WorkerDied" in last_error
    assert 'if __name__ == "__main__":' in last_error
    assert finished.stdout == "started\n" * 2


TRAINER = """
import os, sys, threading
import stoker
from loader_datasets import Calls, filled

def sample(index):
    if index == 4 and sys.argv[1] == "interrupt":
        threading.Event().wait()
    return filled(index)

if __name__ == "__main__":
    ending, method = sys.argv[1:]
    options = dict(num_workers=2, multiprocessing_context=method)
    other = iter(stoker.DataLoader(Calls(filled, 999), 2, persistent_workers=True, **options))
    held = next(other)
    for batch in stoker.DataLoader(Calls(filled, 999), 2, **options):
        break
    iterator = iter(stoker.DataLoader(Calls(sample, 999), 2, **options))
    next(iterator), next(iterator)
    print("ready", flush=True)
    if ending == "interrupt":
        next(iterator)
    sys.stdin.readline()
    if ending == "raise":
        raise LookupError
"""


@pytest.mark.parametrize(
    ("ending", "method"),
    [
        ("exit", "fork"),
        ("interrupt", "fork"),
        pytest.param("raise", "fork", marks=full),
        pytest.param("exit", "forkserver", marks=full),
        pytest.param("interrupt", "spawn", marks=full),
    ],
)
def test_a_trainer_that_ends_in_mid_epoch_leaves_nothing(ending, method, tmp_path):
    script, temporary = tmp_path / "train.py", tmp_path / "t"
    script.write_text(TRAINER)
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-W", "always", "-W", "ignore:This DataLoader will", script, ending, method],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(**({"TMPDIR": str(temporary)} if method == "fork" else {})),
        start_new_session=True,
    ) as trainer:
        try:
            assert trainer.stdout.readline() == "ready\n", trainer.stderr.read()
            family = psutil.Process(trainer.pid).children(recursive=True)
            mapped = [region.path for process in family for region in process.memory_maps()]
            if ending == "interrupt":
                os.killpg(trainer.pid, signal.SIGINT)
            _, errors = trainer.communicate("\n", timeout=100)
        finally:
            trainer.kill()
    last_line = {"exit": [], "interrupt": ["KeyboardInterrupt"], "raise": ["LookupError"]}[ending]
    assert [line for line in errors.splitlines() if not line.startswith(" ")] == (
        last_line and ["Traceback (most recent call last):", *last_line]
    ), errors
    assert len(family) >= 4
    assert not [process for process in psutil.wait_procs(family, timeout=5)[1] if is_running(process)]
    assert not [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)]
    assert not list(temporary.iterdir())


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
