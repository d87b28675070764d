import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)
def test_a_killed_run_ends_with_the_same_weights():
    script = Path(__file__).parents[2] / "examples" / "resume_after_kill.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=280, check=False)
    assert done.stdout.splitlines() == [
        "killed at step 27",
        "resuming at step 25, inside epoch 1",
        "the weights are equal, bit for bit",
    ], done.stderr
