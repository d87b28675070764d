"""Recording, driven directly against real processes and threads."""

import errno
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from stoker.cli.report.logs import find_logs, read_log
from stoker.cli.report.usage import COPIED_BYTES, copied_bytes, growth
from stoker.diagnostics import monitor as monitor_module
from stoker.diagnostics import trace
from stoker.diagnostics.logs import FORMAT_VERSION, TRAINER_COLUMNS, WORKER_COLUMNS, LogFile, file_prefix
from stoker.diagnostics.monitor import Monitor, Recording
from stoker.diagnostics.resources import Probe
from support.monitor_logs import MIB, eventually, rows_of, summary_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="some columns exist only on Linux")

COUNTERS = {"batches": 3, "samples": 12, "wait_seconds": 0.5, "loop_seconds": 2.0}
COUNTERS |= {"buffered_bytes": 64, "restarts": 0, "errors": 0}
STUCK = "import ctypes; print(flush=True); ctypes.PyDLL(None).sleep(100)"  # PyDLL keeps the GIL


@pytest.fixture
def python():
    """Starts a program, and waits for its first line."""
    children = []

    def start(code, *arguments):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        children.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))
        children[-1].first_line = children[-1].stdout.readline()
        assert children[-1].first_line
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def record(folder, interval=1000, flush_interval=1000, **options):
    return Recording(Monitor(folder, interval, flush_interval, **options), 0, lambda: COUNTERS)


def test_monitor_is_a_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monitor = Monitor(tmp_path / "logs", interval=5, flush_interval=10, trace=False)
    assert Monitor.of("logs") == Monitor.of(Path("logs")) == pickle.loads(pickle.dumps(monitor)) == monitor
    assert Monitor.of(monitor) is monitor
    assert not monitor.folder.exists()
    with pytest.raises(TypeError, match="monitor must be a folder"):
        Monitor.of(True)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("folder", "", ValueError),
        ("folder", None, TypeError),
        ("interval", 0, ValueError),
        ("interval", float("nan"), ValueError),
        ("interval", "5", TypeError),
        ("flush_interval", -1, ValueError),
        ("flush_interval", True, TypeError),
        ("trace", "trace.json", TypeError),
    ],
)
def test_bad_options_are_named(name, value, error):
    with pytest.raises(error, match=name):
        Monitor(**{"folder": "logs", name: value})


def test_a_process_stuck_in_native_code_is_sampled_in_every_column(tmp_path, python):
    child = python(STUCK)
    core = max(os.sched_getaffinity(0))
    os.sched_setaffinity(child.pid, {core})
    recording = record(tmp_path, 0.01, 0.03)
    recording.watch(1, child.pid)
    eventually(lambda: len(rows_of(tmp_path, "worker1")) >= 5)
    assert recording.close(5)
    rows, trainer = rows_of(tmp_path, "worker1"), rows_of(tmp_path, "trainer")
    assert [row["event"] for row in (rows[0], rows[1], rows[-1])] == ["start", "sample", "stop"]
    assert (tuple(rows[0]), tuple(trainer[0])) == (WORKER_COLUMNS, TRAINER_COLUMNS)
    full = next(row for row in reversed(rows) if all(row.values()))
    assert (full["pid"], full["cpu_affinity"], full["num_threads"]) == (str(child.pid), f"[{core}]", "1")
    assert 0 < int(full["private_bytes"]) <= int(full["pss_bytes"]) <= int(full["rss_bytes"])
    assert {name: float(trainer[-1][name]) for name in COUNTERS} == COUNTERS


def test_short_lived_and_dead_workers_get_rows_without_a_close(tmp_path, python):
    child = python(STUCK)
    recording = record(tmp_path)
    recording.watch(0, child.pid)
    recording.unwatch(0, child.pid)
    assert eventually(lambda: [row for row in rows_of(tmp_path, "worker0") if row["event"] == "stop"])
    child.kill()
    child.wait()
    recording.watch(1, child.pid)
    recording.unwatch(1, child.pid)
    recording.unwatch(7, child.pid)
    assert eventually(lambda: rows_of(tmp_path, "worker1"))[0]["event"] == "gone"
    assert recording.close(5)
    assert [track.totals.name for track in summary_of(tmp_path).tracks] == [
        "trainer",
        "worker 0",
        "worker 1",
    ]


def test_a_thread_has_its_own_cpu_time(tmp_path):
    done = threading.Event()
    idle = threading.Thread(target=done.wait)
    idle.start()
    while time.thread_time() < 0.2:
        pass
    recording = record(tmp_path)
    recording.watch(0, os.getpid(), idle.native_id)
    recording.watch(1, os.getpid(), threading.get_native_id())
    recording.close(5)
    done.set()
    idle.join()
    (resting,), (busy,) = (rows_of(tmp_path, f"worker{n}")[-1:] for n in (0, 1))
    assert resting["thread_id"] == str(idle.native_id)
    assert float(resting["cpu_user"]) < 0.05 < float(busy["cpu_user"]) + float(busy["cpu_system"])
    assert int(resting["read_chars"]) == 0 < int(busy["read_chars"])


def test_loaders_that_share_a_folder_keep_their_rows_apart(tmp_path, python):
    children = [python(STUCK), python(STUCK)]
    recordings = [record(tmp_path, 0.002, 0.002) for _ in range(3)]
    for recording in recordings:
        for child in children:
            recording.watch(0, child.pid)
    eventually(lambda: len(rows_of(tmp_path, "worker0")) > 60)
    assert all([recording.close(5) for recording in recordings])  # noqa: C419
    rows = rows_of(tmp_path, "worker0")
    assert all(row["version"] == str(FORMAT_VERSION) and row["event"] and None not in row for row in rows)
    assert len({(row["loader_id"], row["pid"]) for row in rows}) == 6


def test_a_later_run_appends_also_below_a_cut_or_resaved_log(tmp_path):
    record(tmp_path).close(5)
    (path,) = tmp_path.iterdir()
    for damage, rows, cut_off in [
        (lambda text: text[:-40], 3, 1),
        (lambda text: text.replace(",", ";"), 5, 1),
    ]:
        path.write_text(earlier := damage(path.read_text()))
        record(tmp_path).close(5)
        assert path.read_text().startswith(earlier)
        table, skipped = read_log(find_logs(tmp_path)[0])
        assert (len(table["time"]), skipped) == (rows, cut_off)


@pytest.mark.parametrize("fault", ["not a folder", "full disk", "bad counters"])
def test_a_failure_warns_once_and_raises_nothing(tmp_path, caplog, fault):
    folder, rounds = tmp_path / "logs", threading.Semaphore(0)
    if fault == "not a folder":
        folder.touch()
    elif fault == "full disk":
        folder.mkdir()
        (folder / f"{file_prefix(0)}-trainer.csv").symlink_to("/dev/full")

    def counters():
        rounds.release()
        return {}["batches"] if fault == "bad counters" else COUNTERS

    recording = Recording(Monitor(folder, 0.005, 0.005, trace=True), 0, counters)
    recording.watch(0, os.getpid())
    assert all(rounds.acquire(timeout=20) for _ in range(5))
    recording.unwatch(0, os.getpid())
    assert recording.close(5)
    (warning,) = caplog.records
    assert str(folder) in warning.getMessage()


def test_a_shortage_of_descriptors_ends_no_life_and_loses_no_row(tmp_path, python):
    code = """
import os, resource, sys, threading
from stoker.diagnostics.monitor import Monitor, Recording
rounds = threading.Semaphore(0)
recording = Recording(Monitor(sys.argv[1], 0.005, 0.005), 0, lambda: rounds.release() or {"batches": 1})
def three_rounds():
    while rounds.acquire(blocking=False):
        pass
    assert all(rounds.acquire(timeout=20) for _ in range(3))
for worker in (0, 1):
    recording.watch(worker, os.getppid())
three_rounds()
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
recording.unwatch(1, os.getppid())
recording.watch(2, os.getppid())
three_rounds()
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
three_rounds()
print(recording.close(), flush=True)
"""
    assert python(code, tmp_path).first_line == b"True\n"
    for role in ("trainer", "worker0", "worker1", "worker2"):
        first, *middle, last = rows = rows_of(tmp_path, role)
        assert (first["event"], {row["event"] for row in middle}, last["event"]) == (
            "start",
            {"sample"},
            "stop",
        )
        assert not all(row["rss_bytes"] for row in rows)
        assert bool(last["rss_bytes"]) == (role != "worker1")
    assert all(row["batches"] for row in rows_of(tmp_path, "trainer"))


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOMEM, "memory"), MemoryError(), psutil.AccessDenied()], ids=repr
)
def test_a_reading_that_fails_is_not_the_end_of_a_life(tmp_path, monkeypatch, error):
    def fails(process):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "memory_info", fails)
        recording = record(tmp_path)
    assert recording.close(5)
    rows = rows_of(tmp_path, "trainer")
    assert [(row["event"], bool(row["rss_bytes"])) for row in rows] == [("start", False), ("stop", True)]


def test_sampling_starts_with_the_next_worker_if_no_thread_could_be_had(tmp_path, monkeypatch):
    def fails(*_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(monitor_module, "start_thread", fails)
        recording = record(tmp_path)
    recording.watch(0, os.getpid())
    assert recording.close(5)
    assert [row["event"] for row in rows_of(tmp_path, "trainer")] == ["start", "stop"]


def test_close_says_when_the_disk_hangs(tmp_path, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(LogFile, "append", lambda *_: disk.wait())
    recording = record(tmp_path)
    recording.watch(0, os.getpid())
    recording.unwatch(0, os.getpid())
    assert not recording.close(0.01)
    disk.set()
    assert recording.close(None)


def test_large_processes_take_turns_at_private_memory(tmp_path, monkeypatch, python):
    def costly(probe, read=Probe.read_sharing):
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        return read(probe)

    monkeypatch.setattr(monitor_module, "_SHARING_BUDGET", 0.001)
    monkeypatch.setattr(Probe, "read_sharing", costly)
    recording = record(tmp_path, 0.005, 0.005)
    recording.watch(0, python(STUCK).pid)
    for role in ("trainer", "worker0"):
        eventually(lambda role=role: sum(bool(row["private_bytes"]) for row in rows_of(tmp_path, role)) > 2)
    recording.close(5)
    assert not all(row["private_bytes"] for row in rows_of(tmp_path, "worker0"))


def test_a_fork_writes_nothing_and_an_exit_without_close_loses_nothing(tmp_path, python):
    code = """
import os, sys
from stoker.diagnostics.monitor import Monitor, Recording
recording = Recording(Monitor(sys.argv[1], 1000, 1000, trace=True), 0, dict)
recording.span("track", "once", 1.0, 1.0)
if os.fork() == 0:
    recording.watch(0, os.getpid())
    recording.unwatch(0, os.getpid())
    sys.exit(not recording.close(1))
print(os.wait()[1], "torch" in sys.modules, flush=True)
"""
    child = python(code, tmp_path)
    assert (child.first_line, child.wait()) == (b"0 False\n", 0)
    assert [row["event"] for row in rows_of(tmp_path, "trainer")] == ["start", "stop"]
    assert not rows_of(tmp_path, "worker0")
    assert next(tmp_path.glob("*.json")).read_text().count("once") == 1


def spans_in(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] == "X"]


def test_a_trace_is_bounded_and_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_SPANS", 10)
    for _ in range(2):
        recording = record(tmp_path, trace=True)
        assert recording.tracing
        for n in range(30):
            recording.span("worker 0", f'"batch" \\ {n}', n, 1.5)
        recording.close(5)
    first, second = map(spans_in, tmp_path.glob("*-rank0-trace-*.json"))
    assert first == second
    assert [span["name"] for span in first[:-1]] == [f'"batch" \\ {n}' for n in range(10)]
    assert first[-1]["name"].startswith("full")
    assert (first[1]["ts"], first[1]["dur"]) == (1_000_000, 1_500_000)
    assert first[0]["tid"] == first[2]["tid"] != first[1]["tid"]  # overlapping spans get a row each


def test_a_trace_is_whole_after_a_kill(tmp_path, python):
    code = """
import sys, time
from stoker.diagnostics.monitor import Monitor, Recording
recording = Recording(Monitor(sys.argv[1], 1000, 0.01, trace=True), 0, dict)
recording.span("trainer", "the wait", time.monotonic(), 0.1)
print(flush=True)
time.sleep(100)
"""
    child = python(code, tmp_path)
    eventually(lambda: any("the wait" in path.read_text() for path in tmp_path.glob("*.json")))
    child.kill()
    child.wait()
    assert len(spans_in(next(tmp_path.glob("*.json")))) == 1


def test_a_trace_is_whole_when_the_disk_fills_in_mid_write(tmp_path):
    timeline = trace.Trace(tmp_path / "trace.json", "title")
    timeline.flush()
    for n in range(100):
        timeline.add("track", "span", n, 0.5)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            timeline.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert spans_in(tmp_path / "trace.json") == []
    timeline.flush()
    assert len(spans_in(tmp_path / "trace.json")) == 100


@pytest.mark.parametrize("end", ["close", "kill"])
def test_a_remote_worker_is_watched_from_outside(tmp_path, python, end):
    code = """
import ctypes, os, sys
from stoker.diagnostics.monitor import Monitor
from stoker.diagnostics.outside import OutsideWatcher
watcher = OutsideWatcher(Monitor(sys.argv[1], 0.01), 3, 2, 123)
if (fork := os.fork()) == 0:
    ctypes.PyDLL(None).sleep(100)
print(fork, flush=True)
ctypes.PyDLL(None).getchar()
print(watcher.close(), flush=True)
"""
    worker = python(code, tmp_path)
    fork = int(worker.first_line)
    try:
        (watcher,) = [child for child in psutil.Process(worker.pid).children() if child.pid != fork]
        eventually(lambda: len(rows_of(tmp_path, "worker2")) >= 3)
        assert not any("libtorch" in mapping.path for mapping in watcher.memory_maps())
        if end == "close":
            worker.stdin.write(b"\n")
            assert worker.stdout.readline() == b"True\n"
        else:
            worker.kill()

        def has_exited():
            try:
                return watcher.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        eventually(has_exited)
    finally:
        os.kill(fork, signal.SIGKILL)
    last = rows_of(tmp_path, "worker2")[-1]
    assert (last["pid"], last["event"]) == (str(worker.pid), "stop" if end == "close" else "gone")
    assert last["loader_id"] == "123"
    assert next(tmp_path.iterdir()).name == f"{file_prefix(3)}-worker2.csv"


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("pages[n][::4096] = bytes(len(pages[n]) // 4096)", ["copy-on-write"]),
        ("kept.append(b'x' * len(pages[n]))", ["memory-leak"]),
        ("sum(pages[n][::4096])", []),
    ],
)
def test_real_copy_on_write_is_told_from_a_real_leak(python, step, expected):
    code = f"""
import os, sys
pages, kept = [bytearray(b'x') * {20 * MIB} for _ in range(8)], []
if os.fork():
    sys.exit(os.wait()[1])
print(os.getpid(), flush=True)
for n in range(8):
    input()
    {step}
    print(flush=True)
input()
"""
    parent = python(code)
    probe, rows = Probe(int(parent.first_line)), []
    for _ in range(9):
        rows.append(probe.read() | probe.read_sharing())
        parent.stdin.write(b"\n")
        parent.stdout.readline()
    names = ("time", "rss_bytes", "anonymous_bytes", "private_bytes")
    life = {name: np.array([row[name] for row in rows], float) for name in names}
    found = {
        "copy-on-write": copied_bytes(life) >= COPIED_BYTES,
        "memory-leak": growth(life).leaked_bytes_a_second,
    }
    assert [kind for kind, is_found in found.items() if is_found] == expected
