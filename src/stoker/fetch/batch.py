"""One batch of a map-style dataset while it is being loaded, and how messages name its indices."""

from __future__ import annotations

from typing import Any

from stoker.call_context import Context
from stoker.errors import WorkerDied
from stoker.fetch.bad_samples import SKIPPED, BadSamples
from stoker.fetch.job import Phase
from stoker.fetch.recipe import IndexTask
from stoker.fetch.runner import LoaderRunner

_MOST_NAMED = 8


def name_indices(indices: Any, slot: int | None = None) -> str:
    if slot is not None or len(indices) == 1:
        return f"index {_plain(indices[slot or 0])!r:.200}"
    more = f" and {len(indices) - _MOST_NAMED} more" if len(indices) > _MOST_NAMED else ""
    return f"the batch of indices {[_plain(index) for index in indices[:_MOST_NAMED]]!r:.300}{more}"


def as_list(indices: Any, *, is_batched: bool) -> list[Any]:
    if not is_batched:
        return [indices]
    return indices if type(indices) is list else list(indices)


class Batch:
    __slots__ = ("bad", "context", "count", "culprit", "deaths", "indices", "is_whole", "runner", "task")

    def __init__(self, runner: LoaderRunner, task: IndexTask, deaths: int, *, is_whole: bool) -> None:
        self.runner, self.task, self.deaths = runner, task, deaths
        self.is_whole = is_whole  # the dataset is asked through `__getitems__`
        self.indices = as_list(task.indices, is_batched=runner.recipe.is_batched)
        self.context: Context = runner.context(task.number, task.indices)
        self.culprit: int | None = None  # the slot whose error is being raised
        self.bad: BadSamples | None = None
        self.count = len(self.indices)

    def __str__(self) -> str:
        return name_indices(self.indices, self.culprit)

    def check_not_fatal(self, slot: int) -> None:
        """Stand in for a sample that is known to kill its worker."""
        for fatal_slot, how in self.task.fatal:
            if fatal_slot == slot:
                raise WorkerDied(how)

    def fetch_one(self, slot: int, index: Any) -> Any:
        self.runner.board.sample(slot)
        self.check_not_fatal(slot)
        self.context.at("sample", lambda: slot)
        dataset = self.runner.dataset
        return dataset.__getitems__([index]) if self.is_whole else dataset[index]

    def instead_of(self, slot: int, error: BaseException) -> tuple[Any, Any]:
        """Apply `on_error`: the index and the sample that take the slot, or SKIPPED for the sample."""
        self.culprit, runner = slot, self.runner
        if runner.recipe.on_error == "raise" or not isinstance(error, Exception):
            raise error
        self.bad = self.bad or BadSamples(
            runner.recipe.on_error, self.task, self.indices, self.context, runner.setup.substitutes
        )
        index, sample = self.bad.handle(slot, error, self.fetch_one)
        runner.board.enter(Phase.FETCHING)  # a later death is not the substitute's doing
        self.culprit = None
        self.count -= sample is SKIPPED
        return index, sample


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index
