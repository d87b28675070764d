import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_the_probe_learns_from_the_encoded_images():
    script = Path(__file__).parents[2] / "examples" / "encode_images.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100, check=True)
    accuracies = [int(percent) for percent in re.findall(r"(\d+)%", output.stdout)]
    assert len(accuracies) == 3
    assert accuracies[-1] > 60  # chance is 25
