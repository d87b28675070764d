"""The report on workers that come and go: long runs, reused ids and a count that varies."""

import numpy as np
import pytest

from stoker.cli.report.plots import Timeline
from support.monitor_logs import MIB, START, summary_of, write_run

WAITS, IO, SATURATED = "trainer-waits", "waiting-on-io", "workers-saturated"


def life(t, start, end, running=0.3, **more):
    """The row at `t` of a worker that lives from `start` to `end`."""
    if not start <= t <= end:
        return None
    event = {start: "start", end: "stop"}.get(t, "sample")
    return {"event": event, "cpu_user": running * (t - start), "cpu_system": 0, "pid": 1000 + start} | more


def each_epoch(seconds, running=0.3):
    return lambda n, t: life(t, t - t % seconds, t - t % seconds + seconds - 5, running)


def verdict(folder):
    return [(found.kind, found.remedy) for found in summary_of(folder).findings]


def kinds(folder):
    return [kind for kind, _ in verdict(folder)]


def counts(folder):
    (count,) = summary_of(folder).worker_counts
    return [(time - START, workers) for time, workers in count.as_dict()["counts"]]


@pytest.mark.parametrize(
    ("waited", "running", "expected"),
    [
        (lambda t: t // 60 * 10 + min(t % 60, 10), 0.3, [WAITS]),
        (lambda t: 0.6 * t, 0.05, [WAITS, IO]),
        (lambda t: 0.6 * t, 0.95, [WAITS, SATURATED]),
    ],
    ids=["at each start", "i/o", "saturated"],
)
def test_the_verdict_is_the_same_after_ten_minutes_and_ten_hours(tmp_path, waited, running, expected):
    for minutes in (10, 600):
        options = {"trainer": lambda t: {"wait_seconds": waited(t)}, "worker": each_epoch(60, running)}
        write_run(tmp_path / str(minutes), rows=12 * minutes, workers=1, **options)
    assert verdict(tmp_path / "10") == verdict(tmp_path / "600")
    assert kinds(tmp_path / "600") == expected


@pytest.mark.parametrize("lost", [(), ("start",), ("stop",), ("start", "stop")])
def test_a_reused_pid_is_another_life(tmp_path, lost):
    def worker(n, t):
        row = each_epoch(30)(n, t) | {"pid": 200 + t // 30 % 2}
        return None if row["event"] in lost else row

    write_run(tmp_path, rows=60, workers=1, worker=worker)
    totals = summary_of(tmp_path).tracks[1].totals
    assert (totals.starts, totals.seconds, totals.cpu_percent) == (10, 10 * (25 - 5 * len(lost)), 30)


def test_a_process_that_serves_again_is_another_life(tmp_path):
    write_run(
        tmp_path, rows=60, workers=1, worker=lambda n, t: each_epoch(30)(n, t) | {"pid": 7, "cpu_user": t}
    )
    assert summary_of(tmp_path).tracks[1].totals.starts == 10


def test_one_long_life_and_one_restart_do_not_hide_brief_epochs(tmp_path):
    def worker(n, t):
        start = t - t % 4
        return life(t, 0, 19) if t < 20 else life(t, start, start + 3)

    write_run(
        tmp_path,
        rows=400,
        interval=1,
        trainer=lambda t: {"wait_seconds": t / 4, "restarts": 1},
        worker=worker,
    )
    assert kinds(tmp_path) == [WAITS, "restarts"]
    assert verdict(tmp_path)[0][1].startswith("Set persistent_workers=True")


def resized(n, t):
    return [life(t, 0, 200), life(t, 50, 100) or life(t, 150, 200), life(t, 60, 80)][n]


def test_the_count_follows_the_lives(tmp_path):
    write_run(tmp_path, workers=3, worker=resized)
    assert counts(tmp_path) == [(0, 1), (50, 2), (60, 3), (80, 2), (100, 1), (150, 2)]
    summary = summary_of(tmp_path)
    (count,) = summary.worker_counts
    assert (count.as_dict()["most"], count.as_dict()["mean"], summary.findings) == (3, 1.6, [])
    plotted = Timeline(summary.runs).binned(count.stretches, "workers")
    np.testing.assert_allclose(plotted[[10, 110, 140, 180, 250, 390]], [1, 2, 3, 2, 1, 2])


def test_the_count_of_a_run_that_goes_on_does_not_fall_at_its_end(tmp_path):
    write_run(tmp_path, worker=lambda n, t: {} if t <= 200 - 10 * n else None)
    assert counts(tmp_path) == [(0, 2)]


def test_a_worker_counts_once_while_the_one_before_it_ends_on_another_host(tmp_path):
    write_run(tmp_path, workers=2, worker=lambda n, t: life(t, 90 * n, 100 + 100 * n))
    (tmp_path / "node-rank0-worker1.csv").rename(tmp_path / "far-rank0-worker0.csv")
    assert counts(tmp_path) == [(0, 1)]


def test_each_loader_has_a_count_of_its_own(tmp_path):
    write_run(tmp_path)
    write_run(tmp_path, loader_id=2, start=START + 1, workers=0)
    write_run(tmp_path, loader_id=3, rank=1, workers=3, rows=1)
    found = {count.name: count.as_dict()["mean"] for count in summary_of(tmp_path).worker_counts}
    assert found == {"rank 0 loader 1 workers": 2, "rank 0 loader 2 workers": 0, "rank 1 loader 1 workers": 0}


@pytest.mark.parametrize(("until", "expected"), [(120, [WAITS, SATURATED]), (60, [WAITS])])
def test_many_workers_that_keep_up_are_not_taken_to_wait_on_io(tmp_path, until, expected):
    """The trainer waits for one saturated worker, until 15 more come."""

    def worker(n, t):
        first = {"cpu_user": min(t, until) + 0.05 * max(0, t - until), "cpu_system": 0}
        return life(t, until, 200, 0.05) if n else first

    write_run(tmp_path, workers=16, trainer=lambda t: {"wait_seconds": 0.8 * min(t, until)}, worker=worker)
    assert kinds(tmp_path) == expected


def test_workers_that_are_tried_briefly_weigh_little_and_are_no_epochs(tmp_path):
    def worker(n, t):
        return life(t, t - t % 50, t - t % 50 + 2, 0.0) if n else life(t, 0, 200, 0.95)

    write_run(
        tmp_path, rows=201, interval=1, workers=5, trainer=lambda t: {"wait_seconds": t / 2}, worker=worker
    )
    assert kinds(tmp_path) == [WAITS, SATURATED]
    assert "persistent" not in str(verdict(tmp_path))


@pytest.mark.parametrize(("rate", "expected"), [(5, []), (50, ["memory-leak"])])
def test_a_warm_up_that_was_cut_short_is_no_leak(tmp_path, rate, expected):
    def worker(n, t):
        if n:
            return life(t, 500, 550, anonymous_bytes=rate * (t - 500) * MIB)
        return {"anonymous_bytes": 5 * min(t, 100) * MIB}

    write_run(tmp_path, rows=200, worker=worker)
    assert kinds(tmp_path) == expected


def test_copy_on_write_is_seen_in_any_life(tmp_path):
    def worker(n, t):
        return each_epoch(60)(n, t) if t < 600 else life(t, 600, 620, private_bytes=20 * (t - 600) * MIB)

    write_run(tmp_path, rows=125, worker=worker)
    assert kinds(tmp_path) == ["copy-on-write"]
