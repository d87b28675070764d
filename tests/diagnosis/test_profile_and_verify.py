"""`stoker profile` and `stoker verify`, whose hosts are real new processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import diagnosis_datasets
import psutil
import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

import stoker
from stoker.cli.fields import fields_of
from stoker.cli.main import app
from stoker.cli.profile.search import Facts, Setting, Trial, recommended
from stoker.cli.terminal import progress_bar
from support.monitor_logs import eventually

FILE = diagnosis_datasets.__file__
full = pytest.mark.full


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def in_full(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else (case,), marks=full) for case in cases]


@pytest.mark.parametrize("command", ["profile", "verify"])
def test_help(command):
    status, output, _ = run(command, "--help")
    assert status == 0
    assert "json" in output


@pytest.mark.parametrize("command", ["profile", "verify"])
@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("[red]\x1b[2J.py:make", "there is no file [red]\\x1b[2J.py"),
        (FILE, "expected FILE.py:FACTORY"),
        (f"{Path(FILE).parent}:make", "is a folder"),
    ],
    ids=["missing", "no factory", "folder"],
)
def test_a_bad_target_gets_one_line(command, target, words):
    status, output, errors = run(command, target, "--json")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert words in errors


@pytest.mark.parametrize(
    ("command", "factory", "words"),
    [
        ("profile", "absent", "has no absent; it defines Numbers"),
        *in_full(
            ("profile", "raises", "ValueError: [red]two lines\\x1b[0m at "),
            ("verify", "nothing", "returned a NoneType"),
            ("profile", "exits", "SystemExit"),
            ("profile", "dies", "exited with status 3"),
            ("profile", "GENERATORS", "not a function"),
            ("profile", "Fails", "OSError: "),
            ("verify", "Crashes", "SIGKILL"),
            ("verify", "empty", "no batches"),
        ),
    ],
)
def test_a_bad_factory_gets_one_line(command, factory, words):
    status, output, errors = run(command, f"{FILE}:{factory}")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert words in errors
    assert "\x1b" not in errors


@pytest.mark.parametrize("budget", ["0", "nan", "inf"])
def test_a_bad_budget_is_refused(budget):
    assert run("profile", f"{FILE}:remote", "--budget", budget)[0] == 2


def test_profile_finds_io_its_line_and_a_call_that_runs():
    command = [sys.executable, "-m", "stoker", "profile", f"{FILE}:remote", "--budget", "6", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    found = json.loads(result.stdout)
    assert {trial["loader"] for trial in found["trials"]} == {"stoker", "torch"}
    assert found["lines"][0]["code"].endswith("# the slow line")
    assert [finding["kind"] for finding in found["findings"]] == ["waiting-on-io"]
    assert "concurrency" in found["trials"][0]["arguments"]
    assert 'num_workers="auto"' in found["options"] or "num_workers=0" in found["call"]
    names = {"stoker": stoker, "dataset": range(16), "tensor": torch.tensor}
    with eval(found["call"], names) as loader:
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(16))


def trial(batch_seconds, workers, **setting):
    return Trial(Setting(workers, **setting), 1.0, 32 / batch_seconds, 0.1, batch_seconds, is_steady=True)


@pytest.mark.parametrize(
    ("chosen", "other"),
    [
        pytest.param(trial(0.0105, 2), trial(0.01, 8), id="fewer workers within the noise"),
        pytest.param(trial(0.005, 8), trial(0.01, 2), id="more workers beyond it"),
        pytest.param(trial(0.012, 2), trial(0.01, 2, concurrency=16), id="no threads for a small gain"),
        pytest.param(trial(0.002, 2, concurrency=16), trial(0.01, 2), id="threads for a large one"),
        pytest.param(trial(0.004, 2), trial(0.002, 0), id="workers that hide behind the step"),
        pytest.param(trial(0.0001, 0), trial(0.0003, 2), id="no workers where loading is free"),
        pytest.param(trial(0.05, 0), trial(0.5, 2), id="no workers where they are far slower"),
    ],
)
def test_what_profile_recommends(chosen, other):
    assert recommended([chosen, other]) == recommended([other, chosen]) == chosen


AUTO, PREFETCH = 'num_workers="auto"', "prefetch_next_epoch=True"


@pytest.mark.parametrize(
    ("facts", "setting", "options"),
    [
        ({}, Setting(2), [AUTO, f"{PREFETCH}, seed=0"]),
        ({"arguments": {"seed": "1"}}, Setting(2), [AUTO, PREFETCH]),
        ({"arguments": {"seed": "1", "prefetch_next_epoch": "True"}}, Setting(2), [AUTO]),
        ({"is_auto": True}, Setting(2), [PREFETCH]),
        ({"has_set_epoch": True}, Setting(2), [AUTO]),
        ({"is_plain": False}, Setting(2), []),
        ({}, Setting(2, executor="thread"), []),
        ({}, Setting(0), []),
    ],
)
def test_profile_names_the_options_that_suit_its_call(facts, setting, options):
    plain = {"arguments": {}, "workers": None, "is_stream": False, "is_plain": True}
    assert list(Facts(**plain | facts).options(setting)) == options


@pytest.mark.parametrize(
    ("setting", "is_kept"), [(Setting(2), True), (Setting(0), False), (Setting(2, executor="thread"), False)]
)
def test_profile_keeps_auto_and_what_needs_it_only_for_processes(setting, is_kept):
    call = Facts({"prefetch_next_epoch": "True"}, 1, False, True, is_auto=True).call(setting)
    assert (AUTO in call) == (PREFETCH in call) == is_kept


def test_a_second_trial_of_a_setting_is_weighed_with_the_first():
    first, setting = trial(0.01, 2), Setting(2)
    merged = first.merged(trial(0.02, 2))
    assert (merged.samples_per_second, merged.batch_seconds) == pytest.approx((2400, 32 / 2400))
    assert first.merged(Trial(setting, 1.0, problem="no batch in 1 s")) == first
    assert first.merged(Trial(setting, 1.0, problem="OSError")).problem == "OSError"
    assert Trial(setting, 1.0, 5.0, 0.9, 0.9).merged(first) == first


def test_a_file_in_a_package_may_import_its_neighbours(tmp_path):
    folder = tmp_path / "project" / "data"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder / "near.py").write_text("A = 1")
    (folder / "colorsys.py").write_text(
        "import colorsys, near, project.data.near\nfrom .near import A\n"
        "def make():\n    raise KeyError(colorsys.ONE_THIRD)"
    )
    assert "KeyError: 0.333" in run("profile", f"{folder / 'colorsys.py'}:make")[2]


@full
def test_both_commands_on_a_shuffled_hugging_face_stream(tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for part in range(4):
        (tmp_path / f"{part}.jsonl").write_text("".join(f'{{"id": {part * 50 + n}}}\n' for n in range(50)))
    status, output, _ = run("verify", f"{FILE}:hugging_face_stream", "--json")
    assert (status, json.loads(output)["findings"]) == (0, [])
    status, output, _ = run("profile", f"{FILE}:hugging_face_stream", "--budget", 6, "--json")
    found = json.loads(output)
    assert (status, found["findings"]) == (0, [])
    assert "concurrency" not in found["call"]


@full
@pytest.mark.parametrize(
    ("factory", "batches", "words"), [("sound", 3, "Only the first 3"), ("read_once", 100, "only once")]
)
def test_verify_says_what_it_could_not_cover(factory, batches, words):
    assert words in run("verify", f"{FILE}:{factory}", "--batches", batches)[1]


def test_profile_ends_on_a_dataset_that_hangs_and_shows_where():
    status, output, errors = run("profile", f"{FILE}:hangs", "--budget", 2)
    assert status == 1
    assert "time.sleep(seconds)" in output
    assert "no batch in" in errors


@full
def test_profile_ends_on_a_factory_that_hangs():
    status, _, errors = run("profile", f"{FILE}:never_returns", "--build-timeout", 0.5)
    assert status == 1
    assert "--build-timeout" in errors


@full
def test_profile_counts_duplicates_that_differ_by_noise_and_advises_no_more_workers():
    status, output, _ = run("profile", f"{FILE}:unsharded", "--budget", 5)
    assert status == 0
    assert "Every worker reads the whole" in output
    assert re.search(r"stoker.DataLoader\(.*num_workers=[01]\b", output)


@full
def test_profile_takes_a_synthetic_stream_for_what_it_is():
    assert "unsharded" not in run("profile", f"{FILE}:synthetic", "--budget", 5, "--json")[1]


def test_profile_tries_no_threads_on_a_dataset_that_draws_from_a_shared_generator():
    status, output, _ = run("profile", f"{FILE}:remote_and_noisy", "--budget", 5, "--batch-size", 2, "--json")
    tried = {name for trial in json.loads(output)["trials"] for name in trial["arguments"]}
    assert (status, tried & {"concurrency", "executor"}) == (0, set())


@full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_command(number):
    command = psutil.Popen(
        [sys.executable, "-m", "stoker", "verify", f"{FILE}:hangs"], stderr=subprocess.DEVNULL
    )
    eventually(lambda: len(command.children(recursive=True)) >= 5)
    family = command.children(recursive=True)
    command.send_signal(number)
    assert command.wait(30) != 0
    eventually(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family)
    )


@pytest.mark.parametrize(
    "factory",
    [
        "sound",
        "synthetic",
        *in_full("torchs", "without_workers", "unordered", "sharded", "pipeline"),
        *in_full("private_generator", "private_generator_without_workers"),
    ],
)
def test_verify_passes_a_sound_loader(factory):
    status, output, errors = run("verify", f"{FILE}:{factory}", "--json")
    found = json.loads(output)
    assert (status, errors, found["ok"], found["cause"], found["findings"]) == (0, "", True, None, [])
    assert [check["kind"] for check in found["checks"]] == ["repeat", *["resume"] * 4, "hold"]


@pytest.mark.parametrize(
    ("factory", "check", "field", "cause"),
    [
        ("counter", "resume", "batch[1]", "counter"),
        *in_full(
            ("unseeded_generator", "repeat", "batch['noise']", "private-generator"),
            ("mutation", "resume", "batch", "mutation"),
            ("reused_buffer", "hold", "batch", "mutation"),
            ("set_order", "repeat", "batch[0]", "construction"),
            ("own_sampler", "repeat", "batch", "sampler"),
        ),
    ],
)
def test_verify_names_the_field_and_the_cause(monkeypatch, factory, check, field, cause):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    status, output, _ = run("verify", f"{FILE}:{factory}", "--json")
    found = json.loads(output)
    failed = next(each for each in found["checks"] if not each["ok"])
    assert (status, failed["kind"], failed["difference"]["field"]) == (1, check, field)
    assert found["cause"]["kind"] == cause


@full
def test_verify_names_threads_that_share_a_generator():
    status, output, _ = run("verify", f"{FILE}:threads", "--json")
    assert (status, json.loads(output)["cause"]["kind"]) == (1, "threads")


@pytest.mark.parametrize(
    ("factory", "kind"),
    [
        ("unsharded", "unsharded-stream"),
        ("restarted_generator", "shared-generator"),
        *in_full(("shuffled_whole", "unsharded-stream"), ("copied_generator", "shared-generator")),
    ],
)
def test_verify_fails_on_duplicates(factory, kind):
    status, output, _ = run("verify", f"{FILE}:{factory}", "--batches", 4, "--json")
    found = json.loads(output)
    assert (status, found["ok"], [each["kind"] for each in found["findings"]]) == (1, False, [kind])
    assert [check["ok"] for check in found["checks"] if check["kind"] == "duplicates"] == [False]


def test_verify_prints_the_first_difference():
    status, output, _ = run("verify", f"{FILE}:Unseeded")
    assert status == 1
    assert "batch 0 of epoch 0, in batch['noise']" in output
    assert "Likely cause: a private generator without a seed" in output


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
        lambda x: torch.tensor([[x, 0.0], [0.0, float("nan")]])[:, 0],
        lambda x: torch.tensor([x, 0.0]).to_sparse(),
        lambda x: torch.cat([torch.zeros(100_000), torch.tensor([x]), torch.empty(0)]),
        lambda x: {"empty": torch.empty(0, 3), "names": [*"abcdefghijklmnopqrstuvwxyz", str(x)]},
        lambda x: {x, "a"},
        lambda x: os.terminal_size((x, 1)),
        lambda x: time.struct_time((int(x), *range(8))),
    ],
)
def test_fields_are_equal_just_when_values_are(make):
    assert fields_of(make(1.0)) == fields_of(make(1.0)) != fields_of(make(2.0))


@pytest.mark.parametrize("seconds", [None, 5])
def test_a_terminal_shows_the_present_step(seconds, monkeypatch, capsys):
    monkeypatch.setattr(Console, "is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar(seconds) as show:
        show("Timing")
    assert "Timing" in capsys.readouterr().err
