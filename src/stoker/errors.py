"""The exceptions that Stoker itself raises."""

from __future__ import annotations


class StokerError(Exception):
    """Base of Stoker's own exceptions."""


class WorkerDied(StokerError, RuntimeError):
    """A worker died or was stuck, and its work could not be redone."""


class StateMismatch(StokerError, ValueError):
    """A saved state is damaged, or does not fit the object that it was loaded into."""


def mismatch(what: str, saved: object, present: object, advice: str = "") -> StateMismatch:
    """The error for a value that differs between the checkpoint and the present run."""
    return StateMismatch(
        f"The state does not fit: {what} differs (saved: {saved!r}, present: {present!r}). {advice}".rstrip()
    )
