"""A peer that fails in the throughput suite costs only its own cell."""

import importlib
import json
from collections import Counter
from pathlib import Path

import pytest

RATES = {"Stoker": 1200, "torch": 300, "torchdata": 600, "SPDL": 200, "Grain": 100}


class Suite:
    """The suite on rows, with made-up measurements in place of its processes."""

    def __init__(self, monkeypatch, settings):
        monkeypatch.syspath_prepend(Path(__file__).parents[2])
        self.module = importlib.import_module("bench.suites.throughput")
        self.settings, self.calls, self.failures = settings, Counter(), {}
        settings.write_text("{}")
        monkeypatch.setattr(self.module, "PEER_SETTINGS", settings)
        monkeypatch.setattr(self.module, "in_fresh_process", self.answer)

    def answer(self, function, library, *arguments, timeout):
        call = function.__name__, library
        self.calls[call] += 1
        if error := self.failures.get((*call, self.calls[call])):
            raise getattr(self.module, error)(library)
        return {"num_workers": 3} if function is self.module.search else self.module.Run(RATES[library], 1, 1)

    def row(self):
        summary, self.details = self.module.run(self.module.Options(only=("rows",)))
        return summary.rows[0]

    def stored(self):
        (by_case,) = json.loads(self.settings.read_text()).values()
        return list(by_case["rows"])


@pytest.fixture
def suite(monkeypatch, tmp_path):
    return Suite(monkeypatch, tmp_path / "settings.json")


@pytest.mark.parametrize(
    ("error", "shown"), [("MeasurementFailed", "failed"), ("MeasurementTimedOut", "timed out")]
)
def test_a_failed_peer_is_shown_as_such_and_is_not_run_again(suite, error, shown):
    suite.failures["run_loader", "torchdata", 1] = error
    row = suite.row()
    assert [row[name] for name in (*RATES, "ratio")] == ["1,200 ±0%", "300 ±0%", shown, "200", "100", "4x"]
    assert "torchdata" not in row["_rates"]
    assert "| rows: torchdata | num_workers=3 |  |  |" in suite.details.markdown()
    assert suite.calls["run_loader", "torchdata"] == 1


def test_the_runs_before_a_failure_count(suite):
    suite.failures["run_loader", "torchdata", 2] = "MeasurementTimedOut"
    row = suite.row()
    assert (row["torchdata"], row["ratio"]) == ("600, then timed out", "2x")


def test_only_a_failed_search_is_repeated(suite):
    suite.failures["search", "torchdata", 1] = "MeasurementTimedOut"
    assert suite.row()["torchdata"] == "search failed"
    assert suite.stored() == ["torch", "SPDL", "Grain"]
    assert suite.row()["torchdata"] == "600 ±0%"
    assert (suite.calls["search", "torch"], suite.calls["search", "torchdata"]) == (1, 2)


def test_stokers_failure_fails_the_suite_and_keeps_the_search(suite):
    suite.failures["run_loader", "Stoker", 1] = "MeasurementFailed"
    with pytest.raises(suite.module.MeasurementFailed, match="Stoker"):
        suite.row()
    assert suite.stored() == ["torch", "torchdata", "SPDL", "Grain"]
