"""Under fork, replacements come from a spare process, which can itself be stopped or killed."""

import os
import signal

import psutil
import pytest

from support import faults
from support.faults import Fault, Faulty


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("after", [1, 6], ids=["unused", "used"])
def test_recovery_outlives_the_spare(tmp_path, number, after):
    deaths = [Fault(tmp_path, "exit", index=index) for index in (13, 37)]
    before, workers, found = set(psutil.Process().children()), set(), []
    options = {"prefetch_factor": 1, "batch_transform": lambda batch: {**batch, "pid": os.getpid()}}
    with faults.loader(Faulty(*deaths), **options) as loader, faults.logged_warnings() as warnings:
        for batch in loader:
            found.append(faults.plain(batch))
            workers.add(batch["pid"])
            if len(found) == after:
                (spare,) = (
                    child for child in set(psutil.Process().children()) - before if child.pid not in workers
                )
                spare.send_signal(number)
    assert found == faults.run(Faulty())
    assert sum("is being replaced" in text for text in warnings) == 2
    assert any("spare process" in text for text in warnings) == (number == signal.SIGKILL)
