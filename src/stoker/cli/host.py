"""The user's code runs in a process of its own, so that it cannot hang the command or print into its output.

    command --(job, arguments, seconds)--> host (has imported the file) --fork--> job --results so far-->

Each job is a fork that is killed when it returns or its time is up, so none leaves a trace for the next.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

_GRACE_SECONDS = 20.0  # for the host to kill a job
_EXIT_SECONDS = 2.0


class BadTarget(Exception):
    """The message is one line that names the cause."""


@dataclasses.dataclass(frozen=True)
class Target:
    path: Path
    factory: str

    @classmethod
    def parse(cls, text: str) -> Target:
        file, _, factory = text.rpartition(":")
        if not file or not all(part.isidentifier() for part in factory.split(".")):
            raise BadTarget(f"expected FILE.py:FACTORY, as in train.py:make_loader, but got {text}")
        if not os.path.isfile(file):
            raise BadTarget(f"{file} is a folder" if os.path.isdir(file) else f"there is no file {file}")
        return cls(Path(file), factory)

    def __str__(self) -> str:
        return f"{self.path}:{self.factory}"


class Answer(NamedTuple):
    value: Any = None  # the latest that the job gave
    error: str = ""
    timed_out: bool = False


class Host:
    """With `builds`, it calls the factory once for all jobs; otherwise each job does."""

    def __init__(self, target: Target, *, builds: bool, hash_seed: int | None = None) -> None:
        self._target, self._builds = target, builds
        # Otherwise `torch.cuda.is_available()` in the user's file would leave CUDA unusable in a fork.
        environment = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **os.environ}
        if hash_seed is not None:
            environment.setdefault("PYTHONHASHSEED", str(hash_seed))
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        with theirs, open(watched, "rb"):
            descriptors = (theirs.fileno(), watched)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(Path(__file__).parents[2]), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def wait_until_ready(self, seconds: float, option: str) -> None:
        """Have it import the file. `option` is how the user allows more seconds."""
        self._receive(None)  # torch is imported, which is not the user's time
        self._connection.send((self._target, self._builds))
        answer = self._receive(seconds)
        if answer.timed_out:
            raise BadTarget(f"{self._target} was not ready after {seconds:g} s; {option} allows more")
        if answer.error:
            raise BadTarget(answer.error)

    def run(self, job: str, seconds: float, *arguments: Any) -> Answer:
        """`job` is "package.module.function" below `cli`. It gets the subject, `emit` and the arguments."""
        with contextlib.suppress(OSError):  # receiving says why
            self._connection.send((job, seconds, arguments))
        answer = self._receive(seconds + _GRACE_SECONDS)
        if answer is _SILENCE:
            raise BadTarget(f"the process that imported {self._target.path} stopped answering")
        return answer

    def __enter__(self) -> Host:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._lifeline)  # the host tidies up and kills its group
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._errors.close()

    def _receive(self, seconds: float | None) -> Answer:
        try:
            answer: Answer = self._connection.recv() if self._connection.poll(seconds) else _SILENCE
        except (EOFError, OSError):
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 1000))
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise BadTarget(
                f"the process that ran {self._target} {ending(self._process.wait())}. {last}".strip()
            ) from None
        return answer


_SILENCE = Answer(timed_out=True)
# The folder comes last on the path, and matters only where the package is not installed.
_START = "import sys; sys.path.append(sys.argv[1]); from stoker.cli.host_main import main; main()"


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
