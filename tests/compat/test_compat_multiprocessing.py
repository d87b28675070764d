"""Each private name of multiprocessing's that Stoker relies on still does what is expected of it."""

import multiprocessing
import os
import sys
from multiprocessing import connection, spawn

import pytest

from stoker._compat.multiprocessing import (
    at_process_exit,
    set_exit_code,
    socket_folder,
    without_missing_script,
)

FORK = multiprocessing.get_context("fork")


def test_the_exit_hook_runs_in_a_child(tmp_path):
    child = FORK.Process(target=at_process_exit, args=((tmp_path / "ran").touch,))
    child.start()
    child.join()
    child.close()
    assert (tmp_path / "ran").exists()


def test_a_child_that_was_reaped_elsewhere_can_be_given_its_exit_code():
    child = FORK.Process()
    child.start()
    os.waitpid(child.pid, 0)
    assert child.exitcode is None
    set_exit_code(child, 7)
    assert child.exitcode == 7
    child.close()


@pytest.mark.parametrize(("path", "is_run"), [("<stdin>", False), (__file__, True)])
def test_a_spawned_child_runs_only_a_script_that_exists(monkeypatch, path, is_run):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", path, raising=False)
    with without_missing_script():
        assert ("init_main_from_path" in spawn.get_preparation_data("child")) == is_run
    assert sys.modules["__main__"].__file__ == path


def test_sockets_are_made_in_the_socket_folder():
    with connection.Listener() as listener:
        assert os.path.dirname(listener.address) == socket_folder()
