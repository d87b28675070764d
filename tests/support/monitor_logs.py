"""Made-up monitor logs with a chosen fault, and ways to read logs and reports back."""

import csv
import json
import time

from typer.testing import CliRunner

from stoker.cli.main import app
from stoker.cli.report.summary import summarise
from stoker.diagnostics.logs import FORMAT_VERSION, TRAINER_COLUMNS, WORKER_COLUMNS, LogFile

MIB = 2**20
START = 1_800_000_000.125


def write_run(
    folder,
    *,
    workers=2,
    rows=41,
    interval=5,
    start=START,
    loader_id=111_111_111,
    host="node",
    rank=0,
    threads=False,
    worker=lambda number, t: {},
    trainer=lambda t: {},
):
    """A healthy run. `worker` and `trainer` replace columns at `t` seconds. None drops a worker's row."""

    def healthy(pid, t):
        return {
            "version": FORMAT_VERSION,
            "time": start + t,
            "loader_id": loader_id,
            "pid": pid,
            "thread_id": 0,
            "cpu_user": 0.25 * t,
            "cpu_system": 0.05 * t,
            "cpu_queued": 0.0,
            "cpu_affinity": "[0-7]",
            "cpu_children_user": 0.0,
            "cpu_children_system": 0.0,
            "cpus_allowed": 8,
            "cpus_on_host": 8,
            "cpu_num": pid % 8,
            "event": "sample",
            "read_chars": t * MIB,
            "read_bytes": 0,
            "rss_bytes": 900 * MIB,
            "anonymous_bytes": 800 * MIB,
            "private_bytes": 50 * MIB,
        }

    times = range(0, interval * rows, interval)
    counters = {"samples": 100, "wait_seconds": 0.01, "loop_seconds": 1, "restarts": 0, "errors": 0}
    LogFile(folder / f"{host}-rank{rank}-trainer.csv", TRAINER_COLUMNS).append(
        [healthy(100, t) | {name: rate * t for name, rate in counters.items()} | trainer(t) for t in times]
    )
    for n in range(workers):
        identity = {"pid": 100, "thread_id": 101 + n} if threads else {}
        LogFile(folder / f"{host}-rank{rank}-worker{n}.csv", WORKER_COLUMNS).append(
            [healthy(101 + n, t) | identity | row for t in times if (row := worker(n, t)) is not None]
        )


def rows_of(folder, role):
    paths = list(folder.glob(f"*-rank*-{role}.csv"))
    if not paths:
        return []
    (path,) = paths
    text = path.read_text()
    return list(csv.DictReader(text[: text.rfind("\n") + 1].splitlines()))


def eventually(condition, seconds=20):
    """For what another process writes to a file, which gives no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def summary_of(folder):
    return summarise(folder)


def run_report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def report_json(folder):
    result = run_report(folder, "--json")
    assert result.exit_code == 0, (result.output, result.exception)
    return json.loads(result.stdout)
