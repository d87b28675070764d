"""The trainer's side of one worker process."""

from __future__ import annotations

import os
import signal
import socket
from contextlib import ExitStack, suppress

import psutil

from stoker.engine.process import board_file, child, lifeline
from stoker.engine.process.launch import Launcher
from stoker.engine.process.sockets import private_pair
from stoker.engine.protocol import Death
from stoker.fetch.job import Phase
from stoker.transport.channel import Channel
from stoker.transport.segments import create_file

_REAP_SECONDS = 1.0
_STACK_SECONDS, _STACK_PAUSE = 1.0, 0.1
_GUARD_ADVICE = (
    " It failed before Stoker's code ran, and printed the cause above. Under {method} each worker runs "
    'the main script again: put the code that trains under `if __name__ == "__main__":`.'
)


def describe_exit(code: int) -> str:
    """In torch's words. A negative code is a signal."""
    if code >= 0:
        return f"exited unexpectedly with exit code {code}."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"is killed by signal: {signal.strsignal(-code)} ({name})."


class Handle:
    def __init__(self, launcher: Launcher, worker: int) -> None:
        self.worker, self._method = worker, launcher.method
        self._exit_code: int | None = None
        with ExitStack() as theirs, ExitStack() as ours:
            ends = []
            for _ in range(3):
                near, far = private_pair()
                ends.append((ours.enter_context(near), theirs.enter_context(far)))
            (connection, far_connection), (self._lifeline, far_lifeline), (self._stack, far_stack) = ends
            file = create_file(board_file.SIZE)
            theirs.callback(os.close, file)
            self._file = board_file.BoardFile(file)
            self.board = self._file.board
            self.channel = Channel(connection)
            descriptors = [far_lifeline.fileno(), far_stack.fileno(), file, *launcher.descriptors]
            socket.send_fds(connection, [b"."], descriptors)
            self.child = launcher.start(far_connection, worker)
            lifeline.tie(far_lifeline, self.child.pid)
            ours.pop_all()
        self.pid = self.child.pid

    @property
    def is_importing(self) -> bool:
        """A spawned worker that has not reached our code: waiting for it would take seconds."""
        return self._method != "fork" and self.board.read().phase is Phase.BOOTING

    def stack(self) -> str:
        status = self._status()
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            # A process that native code forked holds its socket open. Ending the channel reports the death.
            with suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_RD)
            return "The worker has died."
        if status == psutil.STATUS_STOPPED:
            return "The worker is stopped (SIGSTOP), so it has no stack to show."
        if self.board.read().phase is Phase.BOOTING:
            return "The worker is still starting its interpreter."
        self._read_stack(0)
        with suppress(OSError):
            self._stack.send(b".")
        self._signal(child.STACK_SIGNAL)
        return self._read_stack(_STACK_SECONDS) or "The worker did not answer with its stack."

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def wait(self, timeout: float) -> bool:
        if self._exit_code is None:
            self._exit_code = self.child.wait(timeout)
        return self._exit_code is not None

    def finish(self) -> bool:
        """Make sure that the process is gone, and free what it held."""
        if not self.wait(0):
            self.kill()
        gone = self.wait(_REAP_SECONDS)
        self._lifeline.close()
        self._stack.close()
        self.channel.close()
        return gone

    def death(self) -> Death:
        """Call once the channel has ended."""
        has_exited = self.wait(_REAP_SECONDS)
        self.finish()
        code, progress = self._exit_code or 0, self.board.read()
        cause = f"DataLoader worker (pid {self.pid}) "
        if not has_exited and code in (0, -signal.SIGKILL):
            cause += "closed its connection without exiting, and was killed."
        else:
            cause += describe_exit(code)
        hopeless = code == 1 and self.is_importing
        if hopeless:
            cause += _GUARD_ADVICE.format(method=self._method)
        return Death(self.worker, cause, progress, hopeless, self._file.last_words())

    def _status(self) -> str | None:
        try:
            return str(psutil.Process(self.pid).status())
        except psutil.NoSuchProcess:
            return str(psutil.STATUS_DEAD)
        except psutil.Error:
            return None

    def _signal(self, number: int) -> None:
        if self._exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _read_stack(self, timeout: float) -> str:
        """faulthandler writes in pieces and marks no end, so read until it pauses."""
        text = b""
        with suppress(OSError):
            self._stack.settimeout(timeout)
            while piece := self._stack.recv(1 << 16):
                text += piece
                self._stack.settimeout(min(timeout, _STACK_PAUSE))
        return text.decode(errors="replace")
