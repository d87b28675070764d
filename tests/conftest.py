"""The markers, and a check that no test leaves a process, thread or descriptor behind."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
from multiprocessing import forkserver, resource_sharer, resource_tracker

import psutil
import pytest

from stoker.transport.arena_reader import release_forked_holds

GRACE_SECONDS = 3.0
# Each starts once in a process and stays, whoever first needs it.
PROCESS_WIDE_THREADS = ("tqdm", "(_serve)", "pytest_timeout")  # _serve: multiprocessing's resource sharer
PROCESS_WIDE_FILES = ("/dev/shm/torch_", "/dev/shm/pym-", "/dev/urandom", "/dev/nvidia")
FONT_FILES = (".ttf", ".otf")  # matplotlib caches them open

PASSED = pytest.StashKey[bool]()


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and passes that on to the trainers that the tests start.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_collection_finish(session):
    """From Python 3.14 workers start by forkserver. Each would spend seconds on importing its test."""
    modules = ["numpy.random", "pytest", "stoker.loader.data_loader", "stoker.engine.process.child"]
    if multiprocessing.get_start_method() == "forkserver":
        modules += sorted({item.module.__name__ for item in session.items})
    multiprocessing.set_forkserver_preload(modules)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def start_method(request):
    default = multiprocessing.get_start_method()
    if request.node.get_closest_marker("fork"):
        multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(default, force=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call":
        item.stash[PASSED] = report.passed
    return report


def child_processes(known=()):
    """This process's descendants by pid, less multiprocessing's helpers and all below a `known` pid."""
    multiprocessing.active_children()  # reaps those that have ended
    helpers = {resource_tracker._resource_tracker._pid, forkserver._forkserver._forkserver_pid}
    found = {}
    parents = [psutil.Process()]
    while parents:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in parents.pop().children():
                if child.pid in known:
                    continue
                parents.append(child)
                if child.pid not in helpers:
                    found[child.pid] = child
    return found


def open_descriptors():
    """Pairs of (number, what it refers to), less the process-wide ones. Empty where there is no /proc."""
    listener = resource_sharer._resource_sharer._listener
    process_wide = {
        resource_tracker._resource_tracker._fd,
        forkserver._forkserver._forkserver_alive_fd,
        listener and listener._listener._socket.fileno(),
    }
    found = set()
    with contextlib.suppress(FileNotFoundError):
        for number in set(map(int, os.listdir("/proc/self/fd"))) - process_wide:
            with contextlib.suppress(OSError):  # closed since the listing
                target = os.readlink(f"/proc/self/fd/{number}")
                if not target.startswith(PROCESS_WIDE_FILES) and not target.endswith(FONT_FILES):
                    found.add((number, target))
    return found


class Baseline:
    """What was alive before a test, which includes what the fixtures of wider scope started."""

    def __init__(self, only_stokers):
        self.only_stokers = only_stokers
        self.processes = set(child_processes())
        self.threads = set(threading.enumerate())
        self.descriptors = open_descriptors()

    def leftovers(self):
        left = [f"process {process}" for process in child_processes(self.processes).values()]
        for thread in set(threading.enumerate()) - self.threads:
            foreign = (
                self.only_stokers
                or isinstance(thread, threading._DummyThread)  # a native thread that once ran Python
                or any(part in f"{thread.name} {type(thread).__module__}" for part in PROCESS_WIDE_THREADS)
            )
            if thread.name.startswith("stoker") or not foreign:
                left.append(f"thread {thread.name}")
        for number, target in sorted(open_descriptors() - self.descriptors):
            if target.startswith("/memfd:stoker") or not self.only_stokers:
                left.append(f"descriptor {number} ({target})")
        return left


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    # CUDA's driver keeps pipes and event descriptors for as long as it has a context.
    baseline = Baseline(only_stokers=any(map(request.node.get_closest_marker, ("foreign_resources", "cuda"))))
    yield
    if not request.node.stash.get(PASSED, False):
        return  # the traceback of a failed test keeps its objects alive
    request.node.funcargs.clear()  # pytest would hold the other fixtures' values until after this check
    deadline = time.monotonic() + GRACE_SECONDS
    pause = 0.005
    while left := baseline.leftovers():
        if time.monotonic() > deadline:
            pytest.fail("the test left behind:\n  " + "\n  ".join(left), pytrace=False)
        # A collection takes a tenth of a second with torch loaded, so what is ending anyway gets a moment.
        if pause > 0.005:
            gc.collect()
        release_forked_holds()  # a batch that an earlier test keeps has a socket for each fork since
        time.sleep(pause)
        pause *= 2
