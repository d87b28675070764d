import logging
import os
import signal
import sys
from unittest.mock import patch

import pytest

import stoker
from stoker.engine.ray import connection
from support.ray_cluster import Nodes, offline_environment

HEAD_CPUS = 12


@pytest.fixture(scope="package")
def nodes():
    """A head, which this process has joined."""
    with (
        offline_environment() as environment,
        patch.dict(os.environ, environment, clear=True),
        Nodes(environment) as nodes,
    ):
        import ray  # only now, since it reads the switches as it is imported

        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # in case it had been imported before
        nodes.add(num_cpus=HEAD_CPUS)
        on_sigterm, on_exception = signal.getsignal(signal.SIGTERM), sys.excepthook
        ray.init(nodes.address, logging_level=logging.ERROR, log_to_driver=False)
        held = connection.acquire(None)  # or its thread would look like a leak of whichever test is first
        yield nodes
        held.release().result()
        ray.shutdown()
        signal.signal(signal.SIGTERM, on_sigterm)
        sys.excepthook = on_exception


@pytest.fixture
def cluster(nodes):
    return stoker.RayCluster(hosts=nodes.ids[:1])


class WarmCluster:
    """Passes the same actors from one loader to the next, as from one epoch to the next.

    A new actor takes seconds to import torch, and the resume checks build dozens of loaders.
    """

    def __init__(self, cluster):
        self._cluster, self.backends = cluster, {}

    def backend(self, watcher):
        return self

    def start(self, job, num_workers):
        if num_workers not in self.backends:
            self.backends[num_workers] = self._cluster.backend()
        return self.backends[num_workers].start(job, num_workers)

    def close(self, timeout):
        return True


@pytest.fixture(scope="package")
def warm(nodes):
    cluster = WarmCluster(stoker.RayCluster(hosts=nodes.ids[:1]))
    yield cluster
    assert all([backend.close(60) for backend in cluster.backends.values()])  # noqa: C419
