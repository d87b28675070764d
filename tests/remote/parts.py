"""What the tests run on Ray that needs no torch, so that its workers start quickly."""

import os
import time
from pathlib import Path

import pytest

import stoker
from support.ray_cluster import wait_until

# They all run on one Ray, whose threads and sockets come and go as it pleases.
ON_RAY = [pytest.mark.foreign_resources, pytest.mark.timeout(300)]


def mapped(function, items, executor, num_workers=1, **options):
    return stoker.Pipeline(items, seed=3).map(function, num_workers, executor, **options)


def pid_of(item):
    return os.getpid()


def node_id():
    import ray

    return ray.get_runtime_context().get_node_id()


def note(folder, name, text=""):
    """Add a line to a file, from any process."""
    with Path(folder, name).open("a") as file:
        file.write(f"{text}\n")


def notes(folder, name):
    path = Path(folder, name)
    return path.read_text().splitlines() if path.exists() else []


def wait_for_note(folder, name, count=1):
    wait_until(lambda: len(notes(folder, name)) >= count, 200)


def forever(item):
    while item:
        time.sleep(600)
    return os.getpid()
