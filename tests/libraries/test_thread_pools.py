"""OpenCV's and Arrow's threads in a worker. Each case has a trainer of its own, since it starts pools."""

import os
import subprocess
import sys

import pytest

TRAINER = """
import sys
import numpy as np
import stoker

def pools(_=None):
    import cv2, pyarrow, pyarrow.compute

    cv2.GaussianBlur(np.zeros((2000, 2000), np.uint8), (9, 9), 2)
    pyarrow.table({"x": range(1000)}).group_by("x").aggregate([])
    return cv2.getNumThreads(), pyarrow.cpu_count()

if sys.argv[1] == "calls":
    import cv2, pyarrow

    cv2.setNumThreads(71)
    pyarrow.set_cpu_count(71)
before = None if sys.argv[1] == "later" else pools()
loader = stoker.DataLoader([0], num_workers=1, collate_fn=pools, multiprocessing_context="fork", timeout=30)
print(*next(iter(loader)))
assert before in (None, pools())
"""


@pytest.mark.parametrize(
    ("case", "variables", "expected"),
    [
        ("used before the fork", {}, "1 1"),
        ("later", {}, "1 1"),
        ("calls", {}, "71 71"),
        ("variables", {"OPENCV_FOR_THREADS_NUM": "2", "OMP_NUM_THREADS": "2"}, "2 2"),
        ("torchrun", {"OMP_NUM_THREADS": "1"}, "1 1"),
    ],
)
def test_a_worker_has_one_thread_unless_the_user_chose_more(case, variables, expected):
    environment = {name: value for name, value in os.environ.items() if "THREAD" not in name} | variables
    command = [sys.executable, "-c", TRAINER, case]
    finished = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=100, check=False
    )
    assert (finished.returncode, finished.stdout.strip()) == (0, expected), finished.stderr
