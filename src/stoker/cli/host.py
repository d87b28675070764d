"""The user's code runs in a process of its own, so that it cannot hang the command or print into its output.

    command --(job, arguments, seconds)--> host (has imported the file) --fork--> job --results so far-->

Each job is a fork that is killed when it returns or its time is up, so none leaves a trace for the next.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Pipe
from typing import Any, NamedTuple

_GRACE_SECONDS = 20.0  # for the host to kill a job
_EXIT_SECONDS = 2.0
_START = "from stoker.cli.host_main import main; main()"


class BadTarget(Exception):
    """The user's file or factory cannot be used. The message is one line that names the cause."""


def split_target(target: str) -> tuple[str, str]:
    """The file and the factory of a command line's `FILE.py:FACTORY`."""
    file, _, factory = target.rpartition(":")
    if not file or not all(part.isidentifier() for part in factory.split(".")):
        raise BadTarget(f"expected FILE.py:FACTORY, as in train.py:make_loader, but got {target}")
    if not os.path.isfile(file):
        raise BadTarget(f"{file} is a folder" if os.path.isdir(file) else f"there is no file {file}")
    return file, factory


class Answer(NamedTuple):
    """How a job ended, as the host reports it to the command. Running out of time is not an error."""

    value: Any = None  # the latest that the job gave
    error: str = ""


class Host:
    """The command's handle on a process that has imported the user's file, and runs jobs on it.

    With `builds`, it calls the factory once for all jobs; otherwise each job does.
    """

    def __init__(self, target: str, *, builds: bool, hash_seed: int | None = None) -> None:
        self.file, _ = split_target(target)
        self._target, self._builds = target, builds
        # Otherwise `torch.cuda.is_available()` in the user's file would leave CUDA unusable in a fork.
        environment = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **os.environ}
        if hash_seed is not None:
            environment.setdefault("PYTHONHASHSEED", str(hash_seed))
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        watched, self._command_pipe = os.pipe()
        with theirs, open(watched, "rb"):
            descriptors = (theirs.fileno(), watched)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,
            )

    def wait_until_ready(self, seconds: float, option: str) -> None:
        """Have it import the file. `option` is how the user allows more seconds."""
        self._receive(None, "")  # torch is imported, which is not the user's time
        self._connection.send((self._target, self._builds))
        too_late = f"{self._target} was not ready after {seconds:g} s; {option} allows more"
        if error := self._receive(seconds, too_late).error:
            raise BadTarget(error)

    def run(self, job: str, seconds: float, *arguments: Any) -> Answer:
        """`job` is "package.module.function" below `cli`. It gets the subject, `emit` and the arguments."""
        with contextlib.suppress(OSError):  # receiving says why
            self._connection.send((job, seconds, arguments))
        too_late = f"the process that imported {self.file} stopped answering"
        return self._receive(seconds + _GRACE_SECONDS, too_late)

    def __enter__(self) -> Host:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._command_pipe)  # the host tidies up and kills its group
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._errors.close()

    def _receive(self, seconds: float | None, too_late: str) -> Answer:
        if not self._connection.poll(seconds):
            raise BadTarget(too_late)
        try:
            answer: Answer = self._connection.recv()
        except (EOFError, OSError):
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 1000))
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise BadTarget(
                f"the process that ran {self._target} {ending(self._process.wait())}. {last}".strip()
            ) from None
        return answer


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
