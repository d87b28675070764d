import multiprocessing
from multiprocessing import forkserver

import pytest


@pytest.fixture(scope="module")
def preloaded_forkserver():
    """A fork server that has imported torch, so that its workers start at once."""
    forkserver._forkserver._stop()
    multiprocessing.set_forkserver_preload(["torch", "numpy.random", "pytest", "stoker.loader.config"])
    yield
    forkserver._forkserver._stop()
    multiprocessing.set_forkserver_preload(["__main__"])
