"""Each finding, on logs with the fault and on logs that only resemble it."""

import pytest

from support.monitor_logs import MIB, START, summary_of, write_run


def waits(t):
    return {"wait_seconds": 0.6 * t}


def cpu(running, queued=0.0):
    return lambda n, t: {"cpu_user": running * t, "cpu_system": 0, "cpu_queued": queued * t}


def brief_lives(running):
    return lambda n, t: cpu(running)(n, t % 3) | {"pid": 200 + t // 3}


def grows(*columns, by=lambda t: 2 * t):
    base = {"rss_bytes": 900, "anonymous_bytes": 800, "private_bytes": 50}
    return lambda n, t: {column: (base[column] + by(t)) * MIB for column in columns}


ALL_MEMORY = ("rss_bytes", "anonymous_bytes", "private_bytes")
ONE_CORE = {"cpus_allowed": 1, "cpu_num": 3}
WAITS, IO, SATURATED = "trainer-waits", "waiting-on-io", "workers-saturated"

# name: (options, the kinds found, words of the findings)
CASES = {
    "healthy": ({}, [], ""),
    "idle workers that keep up": ({"worker": cpu(0.02)}, [], ""),
    "busy workers that keep up": ({"worker": cpu(0.99)}, [], ""),
    "saturated": ({"trainer": waits, "worker": cpu(0.98)}, [WAITS, SATURATED], "Raise num_workers"),
    "too few cores": ({"trainer": waits, "worker": cpu(0.2, 0.75)}, [WAITS, SATURATED], "more cores"),
    "no core left, though none is queued for": (
        {"trainer": waits, "workers": 8, "worker": cpu(0.95)},
        [WAITS, SATURATED],
        "7.9 of 8 cores. More workers here will not help",
    ),
    "no core left in the rank's share": (
        {"trainer": lambda t: waits(t) | {"cores": 2}, "worker": cpu(0.8)},
        [WAITS, SATURATED],
        "1.9 of 2 cores",
    ),
    "saturated on a core each": (
        {
            "trainer": lambda t: waits(t) | ONE_CORE,
            "worker": lambda n, t: cpu(0.98)(n, t) | ONE_CORE | {"cpu_num": n},
        },
        [WAITS, SATURATED],
        "Raise num_workers",
    ),
    "busy subprocesses": (
        {"trainer": waits, "worker": lambda n, t: {"cpu_children_user": 0.65 * t}},
        [WAITS, SATURATED],
        "95%",
    ),
    "threads at the GIL": (
        {"trainer": waits, "workers": 4, "threads": True, "worker": cpu(0.24)},
        [WAITS, SATURATED],
        'executor="process"',
    ),
    "saturated whenever the loop runs": (
        {"trainer": lambda t: {"loop_seconds": 0.3 * t, "wait_seconds": 0.2 * t}},
        [WAITS, SATURATED],
        "67%",
    ),
    "i/o": ({"trainer": waits, "worker": cpu(0.05)}, [WAITS, IO], "concurrency"),
    "i/o on threads": ({"trainer": waits, "threads": True, "worker": cpu(0.05)}, [WAITS, IO], "5%"),
    "i/o without workers": (
        {"workers": 0, "trainer": lambda t: waits(t) | {"cpu_user": 0}},
        [WAITS, IO],
        "Set num_workers",
    ),
    "computing without workers": (
        {"workers": 0, "trainer": lambda t: waits(t) | {"cpu_user": t}},
        [WAITS],
        "",
    ),
    "slow starts of epochs": ({"trainer": lambda t: {"wait_seconds": t // 25 * 4}}, [WAITS], "in bursts"),
    "slow starts of epochs, with new workers": (
        {"trainer": lambda t: {"wait_seconds": t // 25 * 4}, "worker": lambda n, t: {"pid": 200 + t // 25}},
        [WAITS],
        "each epoch, set persistent_workers=True, or prefetch_next_epoch=True, which needs seed=",
    ),
    "brief epochs": (
        {"trainer": lambda t: {"wait_seconds": 0.3 * t}, "interval": 1, "worker": brief_lives(0.2)},
        [WAITS],
        "Set persistent_workers=True",
    ),
    "i/o in brief epochs": (
        {"trainer": waits, "interval": 1, "worker": brief_lives(0.05)},
        [WAITS, IO],
        "Set persistent_workers=True",
    ),
    "one core": ({"worker": lambda n, t: ONE_CORE}, ["one-core"], "worker 0 and worker 1 on core 3"),
    "one core, waiting": (
        {"trainer": waits, "worker": lambda n, t: ONE_CORE | cpu(0.5, 0.5)(n, t)},
        [WAITS, "one-core"],
        "taskset",
    ),
    "a core each": ({"worker": lambda n, t: ONE_CORE | {"cpu_num": n}}, [], ""),
    "a host with one core": ({"worker": lambda n, t: ONE_CORE | {"cpus_on_host": 1}}, [], ""),
    "copy-on-write": ({"worker": grows("private_bytes")}, ["copy-on-write"], "390 MiB"),
    "the trainer lets go at the end": (
        {"worker": grows("private_bytes", by=lambda t: 500 * (t == 200))},
        [],
        "",
    ),
    "leak": ({"worker": grows(*ALL_MEMORY)}, ["memory-leak"], "7.0 GiB an hour"),
    "leak on threads": (
        {"threads": True, "worker": grows(*ALL_MEMORY), "trainer": lambda t: grows(*ALL_MEMORY)(0, t)},
        ["memory-leak"],
        "of the trainer grew",
    ),
    "warm-up": ({"worker": grows(*ALL_MEMORY, by=lambda t: 5 * min(t, 90))}, [], ""),
    "one step up": ({"worker": grows(*ALL_MEMORY, by=lambda t: 500 * (t > 130))}, [], ""),
    "sawtooth": ({"worker": grows(*ALL_MEMORY, by=lambda t: t % 35 * 20)}, [], ""),
    "mapped file": ({"worker": grows("rss_bytes", "private_bytes")}, [], ""),
    "restarts": ({"trainer": lambda t: {"restarts": t // 100}}, ["restarts"], "2 times"),
    "new workers each epoch": ({"worker": lambda n, t: {"pid": 200 + t // 20}}, [], ""),
    "errors": ({"trainer": lambda t: {"errors": t // 200}}, ["errors"], "once"),
    "a single row": ({"rows": 1, "trainer": waits}, [], ""),
}


@pytest.mark.parametrize("case", CASES)
def test_finding(tmp_path, case):
    options, kinds, words = CASES[case]
    write_run(tmp_path, **options)
    findings = summary_of(tmp_path).findings
    assert [finding.kind for finding in findings] == kinds
    assert words in " ".join(f"{finding.evidence[0]} {finding.remedy}" for finding in findings)


def test_two_loaders_at_once_are_not_confused(tmp_path):
    write_run(tmp_path, worker=cpu(0.9))
    write_run(tmp_path, loader_id=222, start=START + 1, workers=1, trainer=waits, worker=cpu(0.05))
    summary = summary_of(tmp_path)
    assert [(found.kind, found.evidence[0][:9]) for found in summary.findings] == [
        (WAITS, "Loader 2:"),
        (IO, "Loader 2:"),
    ]
    assert {track.totals.name: track.totals.cpu_percent for track in summary.tracks} == {
        "loader 1 trainer": 30,
        "loader 1 worker 0": 90,
        "loader 1 worker 1": 90,
        "loader 2 trainer": 30,
        "loader 2 worker 0": 5,
    }


def test_a_resumed_run_continues_the_same_tracks(tmp_path):
    write_run(tmp_path, trainer=lambda t: {"restarts": 1})
    write_run(tmp_path, loader_id=222, start=START + 86_400)
    summary = summary_of(tmp_path)
    assert [(track.totals.starts, track.totals.seconds) for track in summary.tracks] == [(2, 400)] * 3
    assert summary.findings[0].evidence[0].startswith("Run of 2027-01-15 08:00:00 UTC")


def test_remote_workers_are_matched_to_their_trainer(tmp_path):
    write_run(tmp_path, trainer=waits, worker=cpu(0.05))
    (tmp_path / "node-rank0-worker1.csv").rename(tmp_path / "far-rank0-worker1.csv")
    summary = summary_of(tmp_path)
    assert [found.kind for found in summary.findings] == [WAITS, IO]
    assert summary.tracks[-1].totals.name == "far worker 1"


def test_rows_with_a_loader_id_of_zero_are_all_read(tmp_path):
    write_run(tmp_path, rows=9, worker=lambda n, t: {"loader_id": 0})
    assert [track.totals.rows for track in summary_of(tmp_path).tracks] == [9, 9, 9]
