"""Running a trainer in an interpreter of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parents[1]


def environment(**variables):
    paths = [str(TESTS), str(TESTS / "loader"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)), **variables}


def run_python(source, folder, how="script", arguments=(), prefix=(), **variables):
    """The finished process. Reading its output to the end waits for every descendant too."""
    source = textwrap.dedent(source)
    script = folder / "train.py"
    script.write_text(source)
    command = {
        "script": [str(script)],
        "module": ["-m", "train"],
        "command": ["-c", source],
        "stdin": ["-"],
        "exec": ["-c", "exec(compile(open('train.py').read(), '<cell 1>', 'exec'))"],
    }[how]
    return subprocess.run(
        [*prefix, sys.executable, "-W", "ignore:This DataLoader will create", *command, *arguments],
        input=source if how == "stdin" else "",
        capture_output=True,
        text=True,
        cwd=folder,
        env=environment(**variables),
        timeout=110,
        check=False,
    )


def assert_clean(finished, output="ok\n"):
    assert (finished.returncode, finished.stderr, finished.stdout) == (0, "", output), finished.stderr
