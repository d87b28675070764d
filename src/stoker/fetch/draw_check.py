"""Refusing a seeded pass in which several threads draw from one generator."""

from __future__ import annotations

import threading

from stoker import global_rng
from stoker.call_context import this_thread
from stoker.state import private_rng
from stoker.state.contents import Contents

_NAMES = {"python": "`random`", "numpy": "numpy", "torch": "torch"}


class DrawCheck:
    """Watches the generators that threads share, from now until a first batch has been fetched.

    Make it where nothing else draws in that time: in the trainer while it waits, or in a worker process.
    Later batches are not watched, since a draw might then be the trainer's, or the jitter of a retry.

    Args:
        contents: What the threads read.
        threads: How many read it. One may have its private generators to itself.
    """

    def __init__(self, contents: Contents, threads: int) -> None:
        self._lock = threading.Lock()
        self._watch = None if this_thread.background else global_rng.Watch()
        shared = contents.generators if threads > 1 else {}
        self._private = {path: (each, private_rng.save(each)) for path, each in shared.items()}
        self._drawn: list[str] | None = None

    def finish(self) -> None:
        """Call it after fetching a batch. If the first one drew, every call raises."""
        if self._drawn is None:
            with self._lock:
                self._drawn = self._find() if self._drawn is None else self._drawn
        if self._drawn:
            raise ValueError(
                f"With seed, batches must repeat, but several threads share {self._drawn[0]}, and loading "
                'draws from it. Use executor="process" with concurrency=1, or draw from stoker.context().rng.'
            )

    def _find(self) -> list[str]:
        moved = self._watch.changes() if self._watch else {}
        return [f"the global generator of {_NAMES[name]}" for name in moved] + [
            f"the generator {path}"
            for path, (generator, state) in self._private.items()
            if private_rng.save(generator) != state
        ]
