"""Every fault, at every place, under every start method."""

import pytest

from stoker.engine import supervisor
from support import faults
from support.matrix import sampled


@pytest.fixture(autouse=True)
def short_start(request, monkeypatch):
    case = request.node.callspec.params
    if case["place"] == "start" and case["kind"] in faults.STUCK:
        monkeypatch.setattr(supervisor, "START_SECONDS", 1.0)
        monkeypatch.setattr(supervisor, "_START_SAMPLES", 1)


@pytest.mark.parametrize("place", faults.PLACES)
@pytest.mark.parametrize("kind", ["raise", "exit", "segfault", "sigkill"])
def test_fork(tmp_path, kind, place):
    faults.check_fault(tmp_path, kind, place, multiprocessing_context="fork")


@sampled(kind=["hang", "sigstop"], place=faults.PLACES)
def test_fork_stuck(tmp_path, kind, place):
    faults.check_fault(tmp_path, kind, place, multiprocessing_context="fork")


@sampled(kind=faults.KINDS, place=faults.PLACES)
def test_forkserver(tmp_path, kind, place):
    faults.check_fault(tmp_path, kind, place, multiprocessing_context="forkserver", seed=1)


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        pytest.param(kind, place, marks=() if (kind, place) == ("segfault", "fetch") else pytest.mark.full)
        for kind in faults.KINDS
        for place in faults.PLACES
    ],
)
def test_spawn(tmp_path, kind, place, monkeypatch):
    monkeypatch.setattr(supervisor, "START_SECONDS", 5.0 if place == "start" else 30.0)
    faults.check_fault(tmp_path, kind, place, multiprocessing_context="spawn")
