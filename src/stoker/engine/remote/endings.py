"""Putting an actor's end into words, from what Ray says and what the witness found."""

from __future__ import annotations

import signal

from stoker.engine.process.handle import describe_exit
from stoker.engine.remote.messages import Hello
from stoker.engine.remote.witness import Remains

_FATAL_ERRORS = {"Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Bus error": "SIGBUS"}


def cause_of_death(hello: Hello | None, error: BaseException | None, remains: Remains | None) -> str:
    if hello is None:
        return f"A DataLoader worker could not be started: {error}"
    return f"DataLoader worker (pid {hello.pid} on {hello.host}) {_how_it_ended(error, remains)}"


def _how_it_ended(error: BaseException | None, remains: Remains | None) -> str:
    lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
    said = " ".join(lines[1:] or lines)[:600]
    if remains is None:
        return f"was lost, perhaps with its node. Ray says: {said}"
    code = remains.exit_code
    if code is None:
        names = (
            name for text, name in _FATAL_ERRORS.items() if f"Python error: {text}" in remains.last_words
        )
        code = next((-signal.Signals[name] for name in names), None)
    if "SYSTEM_ERROR" not in said and "unavailable" not in said:  # Ray knows more than that it is gone
        return f"ended. Ray says: {said}"
    if code is None:
        return "ended without a word, as by SIGKILL or os._exit()."
    return describe_exit(code)
