"""What `make test-gpu` runs: every test that is marked `cuda`, and then the device benchmark.

It tests this checkout with the interpreter that runs it, and installs nothing. Arguments go to pytest.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NEEDED = ("torch", "numpy", "cloudpickle", "psutil", "threadpoolctl", "xxhash", "pytest")


def obstacle():
    """Why nothing can be run."""
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        return f"{sys.executable} lacks {', '.join(missing)}. Install that, or name another Python."
    import torch

    if not torch.cuda.is_available():
        return f"No GPU: torch {torch.__version__} of {sys.executable} finds no CUDA device."
    return None


def cuda_test_files():
    """Only these are collected, since the others import libraries that a GPU machine may lack."""
    marked = {path for path in ROOT.glob("tests/**/*.py") if "mark.cuda" in path.read_text()}
    by_fixture = {path.parent for path in marked if path.name == "conftest.py"}
    tests = sorted(ROOT.glob("tests/**/test_*.py"))
    return [path for path in tests if path in marked or not by_fixture.isdisjoint(path.parents)]


def passes(*arguments):
    paths = filter(None, (str(ROOT / "src"), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0


def main():
    """Returns the reason for failing, if there is one."""
    if reason := obstacle():
        return reason
    results = {
        "the CUDA tests": passes(
            "pytest", "-q", "-rfEs", "--full", "-m", "cuda", *cuda_test_files(), *sys.argv[1:]
        ),
        "the device benchmark": passes("bench", "device"),
    }
    failed = [name for name, has_passed in results.items() if not has_passed]
    return f"Failed: {' and '.join(failed)}." if failed else None


if __name__ == "__main__":
    sys.exit(main())
