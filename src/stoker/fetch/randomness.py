"""What a worker does about the global generators of `random`, numpy and torch. It chooses once, at its start.

In a torch-compatible pass they run on from batch to batch, so their states are part of the position. In a
seeded pass they are seeded for each batch. On one of Stoker's threads they are the trainer's, and are left
alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker import global_rng
from stoker.call_context import Context, this_thread
from stoker.fetch.messages import WorkerConfig
from stoker.global_rng import RngStates


class Randomness:
    """The interface. As it stands, it leaves the generators alone."""

    seeds_batches = False

    def start(self, initialize: Callable[[], None] | None) -> None:
        """In a worker process: call `worker_init_fn`, if there is one."""
        if initialize:
            initialize()

    def pass_started(self, is_version_1: bool) -> None:
        """`is_version_1` says that the pass goes on from a state of that format."""

    def call(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        """Run user code for one batch. Needed only with `seeds_batches`."""
        return function(argument)

    def found_by(self, load: Callable[[], Any]) -> tuple[Any, RngStates]:
        """Load a stream's batch. Also returns the RNG states that it used and a replay would not find."""
        return load(), {}

    @property
    def is_trainers(self) -> bool:
        """User code draws from the trainer's own generators, and so moves them."""
        return False

    def capture(self) -> RngStates:
        """The states for a snapshot."""
        return {}

    def moved(self) -> RngStates:
        """As `capture`, but empty if a map-style batch needs no new snapshot."""
        return {}

    def restore(self, states: RngStates) -> None:
        """Go back to a snapshot, whatever has been loaded since."""


class WorkersOwn(Randomness):
    """Torch-compatible, in a worker process. A snapshot holds the generators that have ever moved."""

    def start(self, initialize: Callable[[], None] | None) -> None:
        super().start(initialize)
        self._watch = global_rng.Watch()
        self._initial, self._moved = self._watch.states, RngStates()

    def capture(self) -> RngStates:
        self.moved()
        return self._moved

    def moved(self) -> RngStates:
        if changes := self._watch.changes():
            changes = self._moved = {**self._moved, **changes}
        return changes

    def restore(self, states: RngStates) -> None:
        self._watch.move_to({**self._initial, **states})
        self._moved = states


class TrainersOwn(Randomness):
    """Torch-compatible, with no workers. Only a stream's replay needs their states."""

    def __init__(self) -> None:
        self._watch: global_rng.Watch | None = None
        self._moved_by_trainer: set[str] = set()

    def found_by(self, load: Callable[[], Any]) -> tuple[Any, RngStates]:
        if this_thread.background:
            return load(), {}
        if self._watch is None:
            self._watch = global_rng.Watch()
            self._moved_by_trainer.update(self._watch.states)
        if moved := self._watch.changes():
            self._moved_by_trainer.update(moved)
        value = load()
        if not (used := self._watch.used()):
            return value, used
        found = {name: before for name, before in used.items() if name in self._moved_by_trainer}
        self._moved_by_trainer -= used.keys()
        return value, found

    @property
    def is_trainers(self) -> bool:
        return not this_thread.background

    def capture(self) -> RngStates:
        return global_rng.capture() if self.is_trainers else {}


class Seeded(Randomness):
    """Seeded for each batch from its context. Outside a worker process they are put back afterwards."""

    seeds_batches = True

    def __init__(self, own_process: bool) -> None:
        self._own_process = own_process

    def call(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        if not self._own_process and this_thread.background:
            return function(argument)
        trainers = {} if self._own_process else global_rng.capture()
        try:
            global_rng.seed_all(context.digest)
            return function(argument)
        finally:
            global_rng.restore(trainers)


class SeededStream(WorkersOwn):
    """Seeded, for a stream in a worker process. The generators that `worker_init_fn` has set run on.

    Workers may be seeded alike so that they shuffle alike before they shard, and ranks apart.
    """

    seeds_batches = True

    def start(self, initialize: Callable[[], None] | None) -> None:
        watch = global_rng.Watch()
        super().start(initialize)
        self._set = self._carried = frozenset(watch.changes())

    def pass_started(self, is_version_1: bool) -> None:
        self._carried = frozenset() if is_version_1 else self._set

    def call(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        global_rng.seed_all(context.digest, self._carried)
        return function(argument)

    def capture(self) -> RngStates:
        moved = super().capture() if self._carried else {}
        return {name: moved[name] for name in moved if name in self._carried}


def randomness_for(config: WorkerConfig, own_process: bool) -> Randomness:
    if config.seed is not None:
        may_be_set = own_process and config.is_iterable and config.worker_init_fn is not None
        return SeededStream() if may_be_set else Seeded(own_process)
    return WorkersOwn() if own_process else TrainersOwn()
