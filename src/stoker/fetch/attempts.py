"""Loading a map-style batch with its private generators seeded or restored, even those that it makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker import global_rng
from stoker.call_context import this_thread
from stoker.fetch.batch import Batch, probe
from stoker.fetch.runner import LoaderRunner
from stoker.global_rng import RngStates
from stoker.state.progress import InnerStates
from stoker.state.serialize import Serialized, deserialize

Outcome = tuple[Batch, Any, BaseException | None]  # with the value or the error


class Attempts:
    """The attempts at one batch: see `state.inner` for why there may be more than one.

    Args:
        runner: The runner.
        attempt: Loads a batch.
        has_been_used: The run whose states were restored had read from the dataset.
    """

    def __init__(
        self, runner: LoaderRunner, attempt: Callable[[Batch], Outcome], *, has_been_used: bool
    ) -> None:
        self._runner, self._attempt, self._inner = runner, attempt, runner.inner
        self._has_been_used = has_been_used

    def load(self, batch: Batch, dataset_state: Serialized | None) -> Outcome:
        """`dataset_state` is the dataset's own, from before this batch."""
        inner = self._inner
        inner.follow_changes()
        is_restored = inner.has_loaded_generators and self._has_been_used
        may_undo_seed = bool(inner.contents.generators) and inner.contents.may_seed
        if not inner.is_warm and (may_undo_seed if inner.seeds else is_restored):
            self._warm_up(batch.anew())
        before = inner.capture() if inner.seeds or inner.is_waiting else {}
        generators = self._runner.randomness.capture() if inner.is_waiting else {}
        trainers, held = inner.trainers_states(), inner.contents.generators
        outcome = self._seeded(batch)
        is_late, now = inner.follow_changes(), inner.contents.generators
        # One that is replaced in every batch gains nothing from being seeded again.
        earlier, inner.replaced = inner.replaced, {path for path in now if held.get(path) is not now[path]}
        if is_late or (inner.seeds and inner.replaced - earlier):
            outcome = self.again(batch, dataset_state, before, generators)
        inner.note_loading(trainers)
        inner.is_warm = True
        inner.was_read()
        return outcome

    def again(
        self, batch: Batch, dataset_state: Serialized | None, inner: InnerStates, generators: RngStates
    ) -> Outcome:
        """Load it from the given states, which are those from before the first attempt."""
        runner = self._runner
        if dataset_state:
            runner.dataset.load_state_dict(deserialize(dataset_state)["dataset"])
        self._inner.restore(inner)
        (global_rng if runner.randomness.is_trainers else runner.randomness).restore(generators)
        return self._seeded(batch.anew())

    def _seeded(self, batch: Batch) -> Outcome:
        if not self._inner.seeds:
            return self._attempt(batch)
        try:
            self._inner.seed(batch.context.digest)
            return self._attempt(batch)
        finally:
            if not self._runner.env.own_process:
                self._inner.unseed()

    def _warm_up(self, batch: Batch) -> None:
        """Load one sample for nothing."""
        outer, this_thread.context = this_thread.context, batch.context
        try:
            probe(batch, stop_at_error=True, most=1)
        finally:
            this_thread.context = outer
