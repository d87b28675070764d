"""The folders of a Ray that Stoker starts: for its logs, sockets and spilled objects.

Ray makes its own folders writable for all users, and leaves them behind. So they go inside folders that only
this user can enter, which are removed when Ray has stopped, or by `sweeper.py` if the trainer is killed.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stoker.errors import StokerError

_SOCKET_BYTES = 103 if sys.platform == "darwin" else 107
_LONGEST_SOCKET = "/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store"
_SHORT_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")
_SPILLING = "RAY_object_spilling_directory"


@contextmanager
def private_folders() -> Iterator[dict[str, str]]:
    """Gives the environment variables that send Ray's files there."""
    made: list[str] = []
    with ExitStack() as undo:

        def make(parent: str) -> str:
            try:
                os.makedirs(parent, exist_ok=True)
                made.append(folder := tempfile.mkdtemp(prefix="stoker-", dir=os.path.abspath(parent)))
            except OSError as error:
                raise StokerError(
                    f"A local Ray needs a folder in {parent}: {error}. Set RAY_TMPDIR to a writable one."
                ) from error
            return folder

        undo.callback(_remove, made)
        root = make(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
        if len(os.fsencode(root + _LONGEST_SOCKET)) > _SOCKET_BYTES:
            # The files stay on the disk that the user chose, and Ray reaches them by a short link.
            (target := Path(root, "ray")).mkdir()
            root = make(next((each for each in _SHORT_PARENTS if os.access(each, os.W_OK)), "/tmp"))
            Path(root, "ray").symlink_to(target)
        variables = {"RAY_TMPDIR": root}
        if spilling := os.environ.get(_SPILLING):
            variables[_SPILLING] = os.path.join(make(spilling), "ray")  # Ray may open up the one it is given
        sweeper = _start_sweeper(made)
        undo.callback(sweeper.wait)
        undo.callback(sweeper.kill)
        undo.callback(_remove, made)  # while the sweeper could still take over
        yield variables


def _remove(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _start_sweeper(folders: list[str]) -> subprocess.Popen[bytes]:
    script, nothing = Path(__file__).with_name("sweeper.py"), subprocess.DEVNULL
    command = [sys.executable, "-I", "-S", str(script), str(os.getpid()), *folders]
    return subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True)
