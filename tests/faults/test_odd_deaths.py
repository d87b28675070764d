"""Workers whose connection and whose life do not end together."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

import pytest

from support import faults
from support.faults import BAD, Fault, Faulty


class Once(Faulty):
    def __init__(self, folder, act):
        super().__init__()
        self.done, self.act = folder / "done", act

    def __getitem__(self, index):
        if index == BAD and not self.done.exists():
            self.done.touch()
            self.act()
        return super().__getitem__(index)


def check_recovers(dataset, cause, **options):
    with faults.logged_warnings() as warnings:
        found = [batch for batch in faults.run(dataset, **options) if "timed out" not in str(batch)]
    assert found == faults.run(Faulty())
    assert any(cause in text and "is being replaced" in text for text in warnings), warnings


def become_another_program():
    os.execvp("sleep", ["sleep", "600"])


def exit_past_a_thread():
    threading.Thread(target=threading.Event().wait).start()
    sys.exit()


@pytest.mark.parametrize("act", [become_another_program, exit_past_a_thread])
def test_a_worker_that_hangs_up_and_lives_on_is_killed(tmp_path, act):
    check_recovers(Once(tmp_path, act), "without exiting")


@pytest.mark.parametrize("how", ["subprocess", "os.fork", "native fork"])
@pytest.mark.fork
def test_a_workers_own_child_does_not_hide_its_death(tmp_path, how):
    """The child lives until this test ends it."""

    def leave_a_child():
        os.close(keep_alive)
        if how == "subprocess":
            pid = subprocess.Popen(["cat"], stdin=lifetime, close_fds=False).pid
        else:
            pid = (os.fork if how == "os.fork" else ctypes.PyDLL(None).fork)()
        if pid:
            (tmp_path / "child").write_text(str(pid))
        else:
            os.read(lifetime, 1)
        os._exit(3)

    lifetime, keep_alive = os.pipe()
    timeout = 0.2 if how == "native fork" else 0  # that death is found when Stoker looks at the worker
    try:
        check_recovers(Once(tmp_path, leave_a_child), "exit code 3", timeout=timeout)
        # After a native fork it may wait for ever for the GIL, and never see the pipe close.
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)
    finally:
        os.close(lifetime)
        os.close(keep_alive)


def test_a_trainer_that_ignores_sigchld(tmp_path):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        loader = faults.loader(Faulty(Fault(tmp_path, "sigkill")))
        found = faults.outcomes(loader)
        assert loader.close()
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert found == faults.run(Faulty())
