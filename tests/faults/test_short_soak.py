import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)  # it takes a minute, and twice that on a busy host
def test_a_short_soak():
    script = Path(__file__).parents[1] / "soak" / "run_soak.py"
    command = [sys.executable, script, "--kills", "80", "--seconds", "240"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert int(re.search(r"Passed: (\d+) kills", finished.stdout)[1]) >= 80
