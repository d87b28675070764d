"""`stoker report` on a week of logs from 64 workers, and the memory of `monitor=`."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from bench.harness import Options, Table, in_fresh_process, progress

WORKERS = 64
INTERVAL = 5
WEEK = 7 * 86_400


def log_text(columns: tuple[str, ...], seconds: int, seed: int) -> str:
    """A log whose readings are noisy, so that its plots compress no better than real ones."""
    from stoker.diagnostics.logs import FORMAT_VERSION

    rng = np.random.default_rng(seed)
    rows = seconds // INTERVAL

    def counter(rate: float, digits: int = 0) -> list:
        # Noise that lasts an hour survives the averaging into a plot's bins.
        drift = np.repeat(rng.uniform(0.2, 1.8, rows // 720 + 1), 720)[:rows]
        values = np.cumsum(rng.uniform(0.5, 1.5, rows) * drift * rate * INTERVAL)
        return (values.round(digits) if digits else values.astype(int)).tolist()

    def level(size: float) -> list:
        return (size * rng.uniform(0.8, 1.2, rows)).astype(int).tolist()

    clock = np.arange(rows) * INTERVAL + rng.uniform(0, 0.1, rows)
    varying = {
        "time": (1.8e9 + clock).round(3).tolist(),
        "loop_seconds": clock.round(3).tolist(),
        "cpu_percent": rng.uniform(0, 100, rows).round(1).tolist(),
        "cpu_num": rng.integers(0, 96, rows).tolist(),
        **{name: counter(0.2, 2) for name in ("cpu_user", "cpu_system", "cpu_queued", "wait_seconds")},
        **{name: counter(3e7) for name in ("read_bytes", "read_chars", "write_chars")},
        **{name: counter(300) for name in columns if name.startswith("ctx_") or name.endswith("_count")},
        **{name: counter(300) for name in ("batches", "samples")},
        **{name: level(2e9) for name in ("rss_bytes", "anonymous_bytes")},
        **{name: level(2e8) for name in ("pss_bytes", "private_bytes", "buffered_bytes")},
    }
    fixed = {"version": FORMAT_VERSION, "loader_id": 123_456_789, "pid": 400_000 + seed, "event": "sample"}
    fixed |= {"cpu_affinity": "[0-95]", "cpus_allowed": 96, "cpus_on_host": 96, "num_fds": 40}
    row = ",".join("%s" if name in varying else str(fixed.get(name, 0)) for name in columns) + "\n"
    cells = zip(*(varying[name] for name in columns if name in varying), strict=True)
    return ",".join(columns) + "\n" + "".join(map(row.__mod__, cells))


def write_logs(folder: Path, seconds: int) -> None:
    from stoker.diagnostics.logs import TRAINER_COLUMNS, WORKER_COLUMNS

    (folder / "node-rank0-trainer.csv").write_text(log_text(TRAINER_COLUMNS, seconds, WORKERS))
    # Making a log takes longer than reading it, so eight stand for all. The report reads every file.
    for first in range(8):
        text = log_text(WORKER_COLUMNS, seconds, first)
        for worker in range(first, WORKERS, 8):
            (folder / f"node-rank0-worker{worker}.csv").write_text(text)


def report_on(seconds: int) -> Table:
    progress(f"writing {seconds / 86_400:.2g} days of logs from {WORKERS} workers, then the report")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_logs(folder, seconds)
        megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
        start = time.perf_counter()
        command = [sys.executable, "-m", "stoker", "report", name, "--json"]
        result = subprocess.run(command, check=True, stdout=subprocess.PIPE)
        elapsed = time.perf_counter() - start
        page = (folder / "report.html").stat().st_size / 1e6
    rows = sum(process["rows"] for process in json.loads(result.stdout)["processes"])
    if rows != (WORKERS + 1) * (seconds // INTERVAL):
        raise RuntimeError(f"the report read only {rows:,} rows")
    return Table(
        f"A report on {seconds / 86_400:.2g} days of logs from {WORKERS} workers",
        [{"cost": "seconds", "measured": elapsed}, {"cost": "MB of HTML", "measured": page}],
        f"{rows:,} made-up rows at the default interval, {megabytes:,.0f} MB of CSV.",
    )


def memory_growth(rounds: int) -> float:
    """Megabytes by which a recording process grows between its first samples and many more."""
    from stoker.diagnostics.monitor import Monitor, Recording

    sampled = threading.Semaphore(0)

    def resident_after(count: int) -> int:
        for _ in range(count):
            sampled.acquire()
        return psutil.Process().memory_info().rss

    with tempfile.TemporaryDirectory() as folder:
        recording = Recording(Monitor(folder, 0.001, 0.002), 0, lambda: sampled.release() or {})
        first, last = resident_after(100), resident_after(rounds)
        recording.close()
    return (last - first) / 1e6


def monitor_memory(options: Options) -> Table:
    rounds = 200 if options.quick else 2000
    grown = in_fresh_process(memory_growth, rounds)
    row = {"cost": f"MB grown in {rounds:,} samples", "measured": grown}
    return Table("The memory of `monitor=`", [row])


def run(options: Options) -> Iterator[Table]:
    if options.wants("logs"):
        yield report_on(WEEK // 50 if options.quick else WEEK)
        yield monitor_memory(options)
