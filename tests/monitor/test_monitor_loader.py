"""`monitor=` from end to end, through the loader."""

import ctypes
import json
import multiprocessing
import os
import signal
import time

import pytest
import torch

import stoker
from stoker.diagnostics.logs import file_prefix
from support.monitor_logs import eventually, rows_of, summary_of

NUMBERS = list(range(32))


def epoch(loader):
    return torch.cat(list(loader)).tolist()


class Numbers:
    def __len__(self):
        return len(NUMBERS)

    def __getitem__(self, index):
        return index


class Stuck(Numbers):
    """Blocks in C with the GIL held, until someone opens the named pipe for writing."""

    def __init__(self, pipe):
        self.pipe = os.fsencode(pipe)
        self.entered = multiprocessing.Event()

    def __getitem__(self, index):
        if index == 20:
            self.entered.set()
            os.close(ctypes.PyDLL(None).open(self.pipe, os.O_RDONLY))
        return index


class DiesOnce(Numbers):
    def __init__(self, marker):
        self.marker = marker

    def __getitem__(self, index):
        if index == 20 and not self.marker.exists():
            self.marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return index


class Remote(Numbers):
    def __getitem__(self, index):
        time.sleep(0.1)
        return index


@pytest.mark.parametrize(("executor", "workers"), [("process", 2), ("thread", 2), ("process", 0)])
def test_every_executor_is_logged_and_traced(tmp_path, executor, workers):
    monitor = stoker.Monitor(tmp_path, trace=True)
    with stoker.DataLoader(Numbers(), 4, num_workers=workers, executor=executor, monitor=monitor) as loader:
        assert epoch(loader) == NUMBERS
    roles = ["trainer", *(f"worker{n}" for n in range(workers))]
    assert sorted(path.name for path in tmp_path.glob("*.csv")) == [
        f"{file_prefix(0)}-{r}.csv" for r in roles
    ]
    last = rows_of(tmp_path, "trainer")[-1]
    assert (last["pid"], last["batches"], last["samples"]) == (str(os.getpid()), "8", "32")
    for role in roles[1:]:
        row = next(row for row in rows_of(tmp_path, role) if row["rss_bytes"])
        assert (row["pid"] == last["pid"]) == (row["thread_id"] != "0") == (executor == "thread")
    (trace,) = tmp_path.glob("*.json")
    assert sum(event["ph"] == "X" for event in json.loads(trace.read_text())) >= 8


def test_the_trainers_log_has_the_loaders_options(tmp_path):
    options = {"num_workers": 1, "seed": 0, "persistent_workers": True, "monitor": tmp_path}
    with stoker.DataLoader(Numbers(), 4, **options) as loader:
        assert epoch(loader) == NUMBERS
    last = rows_of(tmp_path, "trainer")[-1]
    assert [last[name] for name in ("is_persistent", "is_seeded", "can_be_auto", "is_auto")] == [*"1110"]
    assert float(last["start_seconds"]) == pytest.approx(loader.stats().start_seconds, abs=1e-3)
    assert float(last["cores"]) > 0


def test_sampling_goes_on_while_a_worker_is_stuck_in_native_code(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    dataset, monitor = Stuck(tmp_path / "pipe"), stoker.Monitor(tmp_path, 0.01, 0.01)
    with stoker.DataLoader(dataset, 4, num_workers=1, prefetch_factor=8, monitor=monitor) as loader:
        batches = iter(loader)
        received = []
        while not dataset.entered.wait(0.05) and len(received) < 5:
            received.append(next(batches))
        assert dataset.entered.wait(20)
        before = len(rows_of(tmp_path, "worker0"))
        eventually(lambda: len(rows_of(tmp_path, "worker0")) >= before + 5)
        (tmp_path / "pipe").write_bytes(b"")
        assert epoch([*received, *batches]) == NUMBERS


def test_a_stall_shows_in_the_log_while_it_lasts(tmp_path):
    class Stalls(Numbers):
        def __getitem__(self, index):
            eventually(lambda: any(float(row["wait_seconds"]) > 0.2 for row in rows_of(tmp_path, "trainer")))
            return index

    with stoker.DataLoader(Stalls(), sampler=[7], monitor=stoker.Monitor(tmp_path, 0.01, 0.01)) as loader:
        assert epoch(loader) == [7]
    last = rows_of(tmp_path, "trainer")[-1]
    assert float(last["wait_seconds"]) == pytest.approx(loader.stats().wait_seconds, abs=1e-3)


def test_a_killed_worker_is_flushed_and_its_successor_appends(tmp_path):
    monitor = stoker.Monitor(tmp_path, 1000, 1000)
    with stoker.DataLoader(DiesOnce(tmp_path / "died"), 4, num_workers=1, monitor=monitor) as loader:
        assert epoch(loader) == NUMBERS
        dead = (tmp_path / "died").read_text()
        eventually(lambda: (dead, "gone") in [(r["pid"], r["event"]) for r in rows_of(tmp_path, "worker0")])
    assert len({row["pid"] for row in rows_of(tmp_path, "worker0")}) >= 2
    assert "restarts" in [found.kind for found in summary_of(tmp_path).findings]


def test_a_new_epoch_and_a_resumed_run_append(tmp_path):
    with stoker.DataLoader(Numbers(), 4, num_workers=1, monitor=str(tmp_path)) as loader:
        assert epoch(loader) == epoch(loader) == NUMBERS
        state = loader.state_dict()
    earlier = {path: path.read_text() for path in tmp_path.iterdir()}
    with stoker.DataLoader(Numbers(), 4, num_workers=1, monitor=tmp_path) as loader:
        loader.load_state_dict(state)
        assert epoch(loader) == NUMBERS
    for path, text in earlier.items():
        assert path.read_text().startswith(text)
        assert path.read_text().count("version") == 1
    rows = rows_of(tmp_path, "worker0")
    assert (len({row["pid"] for row in rows}), len({row["loader_id"] for row in rows})) == (3, 2)


@pytest.mark.parametrize("fault", ["unwritable", "full disk"])
def test_a_log_that_cannot_be_written_warns_once(tmp_path, caplog, fault):
    folder = tmp_path / "logs"
    if fault == "unwritable":
        folder.touch()  # permissions would not stop root
    elif os.path.exists("/dev/full"):
        folder.mkdir()
        for role in ("trainer", "worker0"):
            (folder / f"{file_prefix(0)}-{role}.csv").symlink_to("/dev/full")
    else:
        pytest.skip("needs /dev/full")
    with stoker.DataLoader(Numbers(), 4, num_workers=1, monitor=stoker.Monitor(folder, 0.01, 0.01)) as loader:
        assert epoch(loader) == epoch(loader) == NUMBERS
    assert sum(str(folder) in record.getMessage() for record in caplog.records) == 1


def test_the_report_finds_a_dataset_that_waits_on_io(tmp_path):
    with stoker.DataLoader(Remote(), 2, num_workers=2, monitor=stoker.Monitor(tmp_path, 0.2)) as loader:
        assert epoch(loader) == NUMBERS
    assert [found.kind for found in summary_of(tmp_path).findings] == [
        "trainer-waits",
        "waiting-on-io",
    ]
