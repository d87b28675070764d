"""`stoker report`: what it reads, what it refuses, and the page in a real browser."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from stoker.cli.report import digest
from stoker.cli.report.logs import BadLog, find_logs, read_log
from stoker.cli.report.plots import Timeline
from stoker.diagnostics.logs import FORMAT_VERSION, TRAINER_COLUMNS, WORKER_COLUMNS
from support.monitor_logs import START, report_json, run_report, summary_of, write_run

STORED = Path(__file__).parent / "logs-v1"
TRAINER = "node-rank0-trainer.csv"


def error_of(*arguments):
    result = run_report(*arguments)
    assert result.exit_code == 1
    assert isinstance(result.exception, SystemExit)
    (line,) = result.stderr.splitlines()
    return line


def test_stored_logs_of_version_1_are_still_read(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    report = report_json(tmp_path)
    assert [found["kind"] for found in report["findings"]] == ["trainer-waits", "waiting-on-io"]
    assert [each["name"] for each in report["processes"]] == ["trainer", "worker 0", "worker 1"]
    for each, role in zip(report["processes"], ["trainer", "worker0", "worker1"], strict=True):
        rows = list(csv.DictReader((STORED / f"node-rank0-{role}.csv").read_text().splitlines()))
        assert each["rows"] == len(rows)
        assert each["peak_rss_bytes"] == max(int(row["rss_bytes"]) for row in rows)


def test_stored_logs_of_version_2_are_still_read(tmp_path):
    shutil.copytree(STORED.with_name("logs-v2"), tmp_path, dirs_exist_ok=True)
    report = report_json(tmp_path)
    assert (
        report["findings"][0]["remedy"]
        == "Set persistent_workers=True, or prefetch_next_epoch=True with seed=."
    )
    assert len(report["findings"]) == 1
    assert [each["starts"] for each in report["processes"]] == [1, 2, 2]
    assert report["workers"][0]["most"] == 2


def test_a_run_of_version_2_appends_to_logs_of_version_1(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    write_run(tmp_path)
    summary = summary_of(tmp_path)
    assert [track.totals.rows for track in summary.tracks] == [7 + 41] * 3
    assert [found.kind for found in summary.findings] == ["trainer-waits", "waiting-on-io"]


@pytest.mark.parametrize("rename", [str.upper, str.title, lambda name: name.replace(".csv", ".CSV")])
def test_a_logs_name_may_be_in_any_case(tmp_path, rename):
    for path in STORED.iterdir():
        shutil.copy(path, tmp_path / rename(path.name))
    assert summary_of(tmp_path).findings == summary_of(STORED).findings
    assert len(summary_of(tmp_path).tracks) == 3


def test_the_columns_change_only_with_the_version():
    stored = STORED.with_name(f"logs-v{FORMAT_VERSION}")
    for role, columns in [("trainer", TRAINER_COLUMNS), ("worker0", WORKER_COLUMNS)]:
        assert (stored / f"node-rank0-{role}.csv").read_text().splitlines()[0] == ",".join(columns)


def resaved(cell=str, rows=list, before="", **dialect):
    def save(text):
        out = io.StringIO()
        table = rows(list(csv.reader(text.splitlines())))
        csv.writer(out, **dialect).writerows([map(cell, row) for row in table])
        return before + out.getvalue()

    return save


def grouped(cell):
    return f"{float(cell):,}".removesuffix(".0") if cell[:1].isdigit() else cell


def german(cell):
    return grouped(cell).translate(str.maketrans(",.", ".,"))


SAVED_AGAIN = {
    "Excel": resaved(before="\ufeff"),
    "quoted": resaved(quoting=csv.QUOTE_ALL),
    "tabs": resaved(delimiter="\t"),
    "decimal commas": resaved(lambda cell: cell.replace(".", ","), before="sep=;\n", delimiter=";"),
    "times kept as text": resaved(lambda cell: cell if len(cell) > 11 else german(cell), delimiter=";"),
    "thousands": resaved(grouped),
    "German thousands": resaved(german, delimiter=";"),
    "scientific": resaved(lambda cell: f"{int(cell):.12E}" if cell.isdigit() else cell),
    "title and empty rows": resaved(rows=lambda rows: [["Run 3", ""], [], *rows, [""] * 39, []]),
    "moved and added columns": resaved(rows=lambda rows: [["note", *row[::-1], ""] for row in rows]),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_log_saved_again_reads_the_same(tmp_path, form):
    expected, _ = read_log(find_logs(STORED)[0])
    (tmp_path / TRAINER).write_bytes(SAVED_AGAIN[form]((STORED / TRAINER).read_text()).encode())
    table, cut_off = read_log(find_logs(tmp_path)[0])
    np.testing.assert_equal((table, cut_off), (expected, 0))


def test_a_log_cut_anywhere_gives_its_whole_rows(tmp_path):
    text = "".join((STORED / TRAINER).read_text().splitlines(keepends=True)[:3])
    expected, _ = read_log(find_logs(STORED)[0])
    for size in [*range(30), *range(30, len(text) - 60, 7), *range(len(text) - 60, len(text))]:
        (tmp_path / TRAINER).write_text(text[:size] + "\0" * (size % 2))
        table, _ = read_log(find_logs(tmp_path)[0])
        rows = len(table["time"])
        assert text[:size].count("\n") - 1 <= rows <= text[:size].count("\n")
        np.testing.assert_equal(table, {name: values[:rows] for name, values in expected.items()})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (f"\n{FORMAT_VERSION},", "\n9,", "version 9"),
        (",943718400,", ",[red]lots,", "line 2 has '[red]lots' for rss_bytes"),
        (",943718400,", ",inf,", "line 2 has 'inf' for rss_bytes"),
        (f",{START},", ",,", "line 2 has '' for time"),
        (f",{START},", ",1e15,", "not in seconds"),
        (",sample\n", ",sample,7\n", f"line 2 has {len(TRAINER_COLUMNS) + 1} cells"),
        ("rss_bytes", "memory", "lacks the column rss_bytes"),
        ("loader_id", "\x89PNG", "no line of column names"),
    ],
)
def test_a_damaged_log_is_named_with_the_cause(tmp_path, old, new, cause):
    write_run(tmp_path, rows=3)
    (tmp_path / TRAINER).write_text((tmp_path / TRAINER).read_text().replace(old, new))
    (tmp_path / "report.html").write_text("earlier")
    line = error_of(tmp_path)
    assert TRAINER in line
    assert cause in line
    assert (tmp_path / "report.html").read_text() == "earlier"


@pytest.mark.parametrize("name", [TRAINER, "report.html"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(os.devnull)])
def test_what_is_not_a_regular_file_is_refused_unopened(tmp_path, make, name):
    write_run(tmp_path, rows=2)
    (tmp_path / name).unlink(missing_ok=True)
    make(tmp_path / name)
    assert f"{name}: it is not a regular file" in error_of(tmp_path)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("cell", ["9" * 400, "1e308", "1e-320", "1e99", "1e-99", "-1", "1e19", "1e-9", "0.5"])
def test_any_number_in_any_column_is_refused_or_gives_a_finite_report(tmp_path, cell):
    for column in TRAINER_COLUMNS[:-1]:
        (folder := tmp_path / column).mkdir()

        def changed(t, column=column):
            return {"wait_seconds": t / 2} | ({column: cell} if t == 10 else {})

        write_run(folder, rows=3, workers=1, trainer=changed, worker=lambda n, t: changed(t))
        try:
            summary = summary_of(folder)
        except BadLog as error:
            assert column in str(error)
        else:
            totals = [vars(track.totals) for track in summary.tracks]
            json.dumps([totals, [count.as_dict() for count in summary.worker_counts]], allow_nan=False)
            is_read = column in read_log(find_logs(folder)[0])[0]
            assert not is_read or cell in ("1e19", "1e-9", "0.5")


def test_a_bad_folder_gets_one_line(tmp_path):
    assert "[bold]\\x1b[2J\\n: No such file" in error_of(tmp_path / "[bold]\x1b[2J\n")
    assert "has no logs" in error_of(tmp_path)
    (tmp_path / TRAINER).touch()
    assert "no rows" in error_of(tmp_path)
    assert "Not a directory" in error_of(tmp_path / TRAINER)
    write_run(tmp_path, rows=2, workers=0)
    assert "named like a log" in error_of(tmp_path, "-o", tmp_path / TRAINER)
    assert "cannot write" in error_of(tmp_path, "-o", tmp_path / "missing" / "report.html")


def test_a_missing_matplotlib_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for name in ("page", "plots"):
        monkeypatch.delitem(sys.modules, f"stoker.cli.report.{name}", raising=False)
    assert '"report" extra' in error_of(STORED)


@pytest.mark.parametrize("command", ["help", "report"])
def test_the_commands_do_not_import_torch(tmp_path, command):
    arguments = ["--help"] if command == "help" else ["report", STORED, "--json", "-o", tmp_path / "r.html"]
    python = [sys.executable, "-X", "importtime", "-m", "stoker"]
    result = subprocess.run([*python, *arguments], capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported
    assert "report" in (result.stdout if command == "help" else json.loads(result.stdout))


def test_large_folders_are_read_in_parallel_with_the_same_result(tmp_path, monkeypatch):
    write_run(tmp_path, worker=lambda n, t: {"cpu_user": n * t})
    expected = [track.totals for track in summary_of(tmp_path).tracks]
    monkeypatch.setattr(digest, "_PARALLEL_BYTES", 0)
    assert [track.totals for track in summary_of(tmp_path).tracks] == expected
    (tmp_path / "node-rank0-worker1.csv").write_text("something else")
    with pytest.raises(BadLog, match="worker1.csv"):
        summary_of(tmp_path)


def test_rounds_without_private_memory_leave_no_gap_in_its_plot(tmp_path):
    write_run(tmp_path, workers=1, worker=lambda n, t: {"private_bytes": "" if t % 15 else 1000})
    summary = summary_of(tmp_path)
    plotted = Timeline(summary.runs).binned(summary.tracks[1].stretches, "private_bytes")
    np.testing.assert_allclose(plotted, 1000)


def test_what_ended_workers_read_is_not_counted_as_the_trainers(tmp_path):
    def reaping(t):
        return {"cpu_children_user": 9 * (t // 50), "read_chars": 1000 * t + 10**9 * (t // 50)}

    write_run(tmp_path, trainer=reaping)
    assert summary_of(tmp_path).tracks[0].totals.read_chars_per_second == 1000


def test_plots_show_the_logged_values_without_the_pause(tmp_path):
    write_run(tmp_path)
    write_run(
        tmp_path, loader_id=2, start=START + 9999, workers=1, worker=lambda n, t: {"cpu_user": 0.75 * t}
    )
    summary = summary_of(tmp_path)
    timeline = Timeline(summary.runs)
    both_runs, first_run = (timeline.binned(track.stretches, "cpu") for track in summary.tracks[1:])
    np.testing.assert_allclose(both_runs, [0.3] * 200 + [0.8] * 200, atol=1e-3)
    np.testing.assert_allclose(first_run, [0.3] * 200 + [np.nan] * 200, atol=1e-3)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=[*flags, "--disable-component-update"]
        )
        yield browser
        browser.close()


@pytest.mark.foreign_resources
@pytest.mark.parametrize("workers", [pytest.param(2, marks=pytest.mark.full), 64])
def test_the_page_in_a_browser(tmp_path, browser, workers):
    folder, host = tmp_path / "<i>[red]&amp;", "<img src=x onerror=alert(1)>$\\frac$"
    folder.mkdir()
    write_run(folder, workers=workers, trainer=lambda t: {"wait_seconds": 0.5 * t})
    write_run(folder, workers=0, host=host, rank=1)
    with open(folder / f"{host}-rank1-trainer.csv", "a") as log:
        log.write("1,18")
    result = run_report(folder)
    assert "The trainer waits for data" in result.stdout
    assert f"Wrote {folder}/report.html" in result.stdout
    events = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto((folder / "report.html").as_uri())
        sections = ["Findings", "Waiting", "Workers", "CPU", "Memory", "I/O", "Totals", "Notes"]
        assert page.locator("h2").all_inner_texts() == sections
        assert "50% of its loop" in page.locator(".finding").first.inner_text()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7
        assert page.locator("tbody tr").count() == workers + 2
        text = page.inner_text("body")
        assert str(folder) in text
        assert f"{host} rank 1 trainer" in text
        assert f"{host}-rank1-trainer.csv: left out 1 incomplete row." in text
    assert len(events) == 1  # the page itself
