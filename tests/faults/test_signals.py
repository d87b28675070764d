"""Pre-emption: signals to the trainer's process group, its sudden death, and its exit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import faults
from support.faults import Faulty

HERE = Path(__file__).parent
METHODS = ["fork", *(pytest.param(method, marks=pytest.mark.full) for method in ("forkserver", "spawn"))]


@contextlib.contextmanager
def running(*arguments, **environment):
    path = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        command, env={**os.environ, "PYTHONPATH": path, **environment}, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def trainer(scenario, method, folder, **environment):
    return running(HERE / "signalled_trainer.py", scenario, method, folder, **environment)


def family_when_ready(process):
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return psutil.Process(process.pid).children(recursive=True)


def assert_gone_within(family, seconds):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while alive := list(filter(is_alive, family)):  # they are not our children, so there is no event
        assert time.monotonic() < deadline, alive
        time.sleep(0.02)


@pytest.mark.parametrize("method", ["fork", "forkserver", METHODS[2]])
def test_the_trainer_can_go_on_and_save_after_signals_to_the_group(tmp_path, method):
    with trainer("save", method, tmp_path) as process:
        for number in (signal.SIGINT, signal.SIGTERM):
            family = family_when_ready(process)
            os.killpg(process.pid, number)
        _, errors = process.communicate(timeout=60)
        assert (process.returncode, errors) == (0, "")
        assert_gone_within(family, 2)
    head, state = json.loads((tmp_path / "saved.json").read_text())
    with faults.loader(Faulty()) as loader:
        loader.load_state_dict(state)
        assert list(map(tuple, head)) + faults.outcomes(loader) == faults.run(Faulty())


def test_ctrl_c_while_waiting_for_a_batch_loses_nothing(tmp_path):
    with trainer("interrupt", "fork", tmp_path) as process:
        family_when_ready(process)
        time.sleep(0.2)  # for it to be inside next(), though just before would do too
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[1] == ""
    with faults.loader(Faulty()) as loader:
        loader.load_state_dict(json.loads((tmp_path / "saved.json").read_text()))
        assert faults.outcomes(loader) == faults.run(Faulty())[faults.BAD // faults.BATCH :]


@pytest.mark.parametrize("method", METHODS)
def test_stuck_workers_die_with_the_trainer_and_leave_nothing(tmp_path, method):
    (temporary := tmp_path / "tmp").mkdir()
    with trainer("stuck", method, tmp_path, TMPDIR=str(temporary)) as process:
        family = family_when_ready(process)
        assert len(family) >= 4
        files = {mapped.path for member in family for mapped in member.memory_maps()}
        for member in family if method == "fork" else ():
            member.suspend()  # the spare too
        process.kill()
        assert_gone_within(family, 2)
    assert not [path for path in files if path.startswith("/dev/shm") and os.path.exists(path)]
    # The fork server's own socket is multiprocessing's.
    assert [path.name for path in temporary.iterdir() if not path.name.startswith("pymp-")] == []


def test_a_worker_that_is_still_importing_dies_with_the_trainer(tmp_path):
    with trainer("importing", "spawn", tmp_path) as process:
        family = family_when_ready(process)
        process.kill()
        assert_gone_within(family, 2)


def test_the_interpreter_exits_past_stuck_workers_and_threads(tmp_path):
    with trainer("exit", "fork", tmp_path) as process:
        _, errors = process.communicate(timeout=60)  # which ends once no worker holds the pipes
        assert process.returncode == 0, errors


@pytest.mark.full
def test_a_script_without_a_main_guard_fails_at_once_and_says_why(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import stoker\nlist(stoker.DataLoader([1], num_workers=1, multiprocessing_context='spawn'))\n"
    )
    with running(script) as process:
        _, errors = process.communicate(timeout=100)
    assert "is being replaced" not in errors
    assert "WorkerDied" in errors.splitlines()[-1]
    assert '__name__ == "__main__"' in errors.splitlines()[-1]
