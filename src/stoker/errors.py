"""The exceptions that Stoker itself raises."""

from __future__ import annotations


class StokerError(Exception):
    """The base of Stoker's own exceptions. It is raised itself when a pass or a cluster cannot go on.

    Example:
        >>> try:
        ...     train(loader)
        ... except stoker.StokerError as error:
        ...     print(f"Loading has stopped: {error}")
    """


class WorkerDied(StokerError, RuntimeError):
    """A worker died or was stuck, and its work could not be redone.

    Example:
        >>> try:
        ...     train(loader)
        ... except stoker.WorkerDied:
        ...     torch.save(loader.state_dict(), "loader.pt")  # it still owes the batch
    """


class StateMismatch(StokerError, ValueError):
    """A saved state is damaged, or does not fit the object that it was loaded into.

    Example:
        >>> try:
        ...     loader.load_state_dict(state)
        ... except stoker.StateMismatch as error:
        ...     print(f"Starting the epoch again: {error}")
    """


class NotCacheable(StokerError, ValueError):
    """What was given to a `Cache` cannot be cached. It is no fault of a sample, so `on_error` raises it."""


def mismatch(what: str, saved: object, present: object, advice: str = "") -> StateMismatch:
    """The error for a value that differs between the checkpoint and the present run."""
    return StateMismatch(
        f"The state does not fit: {what} differs (saved: {saved!r}, present: {present!r}). {advice}".rstrip()
    )
