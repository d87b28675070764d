"""Stand-ins for what other operating systems do differently."""

import contextlib
import multiprocessing
import os
import socket
import stat
import sys

import pytest
import torch
from loader_scripts import assert_clean, run_python

import stoker


def is_open_in(pid, descriptor):
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(f"/proc/{pid}/fd/{name}"), os.fstat(descriptor)):
                return True
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in reads /proc")
def test_workers_start_where_a_descriptor_closed_in_transit_arrives_closed(monkeypatch):
    trainer, receive = os.getpid(), socket.recv_fds
    have_started = multiprocessing.get_context("fork").Event()

    def receive_like_macos(*arguments):
        have_started.wait(60)
        message, descriptors, *rest = receive(*arguments)
        for descriptor in descriptors:
            if not is_open_in(trainer, descriptor):
                assert stat.S_ISSOCK(os.fstat(descriptor).st_mode)
                with socket.socket(fileno=os.dup(descriptor)) as lost:
                    lost.shutdown(socket.SHUT_RD)
        return message, descriptors, *rest

    monkeypatch.setattr(socket, "recv_fds", receive_like_macos)
    loader = stoker.DataLoader(range(8), 4, num_workers=2, multiprocessing_context="fork")
    batches = iter(loader)
    have_started.set()
    assert torch.cat(list(batches)).tolist() == list(range(8))
    assert loader.stats().restarts == 0


def test_on_windows_the_import_says_what_to_use(tmp_path):
    source = """
        import sys

        sys.platform = "win32"
        try:
            from stoker import DataLoader
        except ImportError as error:
            print("Windows" in str(error) and "WSL" in str(error) and "ok")
    """
    assert_clean(run_python(source, tmp_path))
