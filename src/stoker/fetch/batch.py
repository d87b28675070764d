"""One batch of a map-style dataset while it is being loaded: `__getitems__`, and the `on_error` policy."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Subset

from stoker import global_rng
from stoker.call_context import canonical, this_thread
from stoker.engine.failure import Failure, attributes_of, text_of, with_message
from stoker.engine.status import Phase
from stoker.errors import NotCacheable, WorkerDied
from stoker.fetch.messages import BadSample, IndexPayload
from stoker.fetch.runner import LoaderRunner
from stoker.interrupts import is_interrupt
from stoker.sampling.permutation import Permutation
from stoker.sampling.shard import Shard
from stoker.state import private_rng
from stoker.state.serialize import deserialize, is_stateful, serialize

SKIPPED = object()  # in place of a sample, or of a batch that has no good one

_MOST_NAMED = 8
_MOST_SUBSTITUTES = 1024
_CHUNK = 8


def name_indices(indices: Any, slot: int | None = None) -> str:
    if slot is not None or len(indices) == 1:
        return f"index {_plain(indices[slot or 0])!r:.200}"
    more = f" and {len(indices) - _MOST_NAMED} more" if len(indices) > _MOST_NAMED else ""
    return f"the batch of indices {[_plain(index) for index in indices[:_MOST_NAMED]]!r:.300}{more}"


def as_list(indices: Any, is_batched: bool) -> list[Any]:
    if not is_batched:
        return [indices]
    return indices if type(indices) is list else list(indices)


def refusal(error: BaseException, reason: str) -> BaseException:
    """A bad sample's error, raised after all, with the reason."""
    return with_message(type(error), f"{text_of(error)} ({reason})", attributes_of(error))


def is_for_trainer(error: BaseException) -> bool:
    """Outside a worker process: whether this is an interrupt, which is no error of the batch."""
    return not this_thread.background and is_interrupt(error)


class Batch:
    """The indices of one task, and what has gone wrong with them so far.

    A slot is a sample's place in the batch. Those past its end are substitutes, in the order tried.
    """

    culprit: int | None = None  # the slot whose error is being raised
    bad: tuple[BadSample, ...] = ()
    _known_bad: frozenset[bytes] = frozenset()
    _substitutes_tried = 0

    def __init__(self, runner: LoaderRunner, payload: IndexPayload, deaths: int, is_whole: bool) -> None:
        self.runner, self.deaths = runner, deaths
        self.is_whole = is_whole  # the dataset is asked through `__getitems__`
        self.number, self.given, self._substitutes, self.fatal = self._payload = payload
        self.indices = as_list(self.given, runner.config.is_batched)
        self.context = runner.context(self.number, self.given)
        self.count = len(self.indices)  # of good samples

    def __str__(self) -> str:
        return name_indices(self.indices, self.culprit)

    def anew(self) -> Batch:
        """The same task, for another attempt."""
        return Batch(self.runner, self._payload, self.deaths, self.is_whole)

    def check_not_fatal(self, slot: int) -> None:
        """Stand in for a sample that is known to kill its worker."""
        for fatal_slot, how in self.fatal:
            if fatal_slot == slot:
                raise WorkerDied(how)

    def fetch_one(self, slot: int, index: Any) -> Any:
        self.runner.status.sample(slot)
        self.check_not_fatal(slot)
        self.context.at("sample", lambda: slot)
        dataset = self.runner.dataset
        return dataset.__getitems__([index]) if self.is_whole else dataset[index]

    def is_sample_error(self, error: BaseException) -> bool:
        if isinstance(error, NotCacheable):
            return False
        return isinstance(error, Exception) and (self.runner.env.own_process or not is_for_trainer(error))

    def instead_of(self, slot: int, error: BaseException) -> tuple[Any, Any]:
        """Apply `on_error`: the index and the sample that take the slot, or SKIPPED for the sample."""
        self.culprit, policy = slot, self.runner.config.on_error
        if policy == "raise" or not self.is_sample_error(error):
            raise error
        trace = "".join(traceback.format_exception(error))
        self.bad += (BadSample(slot, Failure.of(error, "")._replace(message=text_of(error)), trace),)
        self._known_bad |= {canonical(self.indices[slot])}
        index, sample = (None, SKIPPED) if policy == "skip" else self._substitute(slot, error)
        self.runner.status.enter(Phase.FETCHING)  # a later death is not the substitute's doing
        self.culprit = None
        self.count -= sample is SKIPPED
        return index, sample

    def drop(self) -> object:
        """No sample was good."""
        if self.runner.config.world == self.runner.config.replicas == 1:
            return SKIPPED
        self.culprit = self.bad[-1].slot
        reason = 'the whole batch is bad, and dropping it would stall the other ranks: use on_error="replace"'
        raise refusal(self.bad[-1].failure.rebuild(), reason)

    def _substitute(self, slot: int, error: BaseException) -> tuple[Any, Any]:
        for index in self._candidates(slot):
            if canonical(index) in self._known_bad:
                continue
            self._substitutes_tried += 1
            try:
                return index, self.fetch_one(len(self.indices) + self._substitutes_tried - 1, index)
            except Exception as raised:
                if not self.is_sample_error(raised):
                    raise
                self._known_bad |= {canonical(index)}  # it is reported in its own turn
        reason = f"on_error found no good sample to put in its place, among {len(self._known_bad)}"
        raise refusal(error, reason) from error

    def _candidates(self, slot: int) -> Iterator[Any]:
        choices: Any = self.runner.epoch.substitutes
        choices = self._substitutes if choices is None else choices
        order = Permutation(len(choices), int.from_bytes(self.context.digest, "little"), slot)
        shuffled = Shard(order, 0, 1, "keep")
        for begin in range(0, min(len(choices), _MOST_SUBSTITUTES), _CHUNK):
            yield from (choices[position] for position in shuffled.slice(begin, begin + _CHUNK))


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def fetches_whole_batches(dataset: Any) -> bool:
    """Subset's own `__getitems__` only passes the batch on."""
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            break
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def fetch_whole(batch: Batch) -> Any:
    if batch.fatal:
        return _fetch_singly(batch)
    if batch.deaths:
        probe(batch, stop_at_error=False)  # if this worker dies too, its status shows the sample
    try:
        return _fetch_together(batch, batch.given)
    except Exception as error:
        if not batch.is_sample_error(error):
            raise
        if batch.runner.config.on_error == "raise":
            batch.culprit = probe(batch, stop_at_error=True)
            raise error
    return _fetch_singly(batch)


def _fetch_together(batch: Batch, indices: Any) -> Any:
    runner = batch.runner
    batch.context.at("batch")
    runner.status.enter(Phase.FETCHING, max(1, len(batch.indices)))
    return runner.dataset.__getitems__(indices)


def _fetch_singly(batch: Batch) -> Any:
    indices, pieces = [], []
    for slot, index in enumerate(batch.indices):
        try:
            piece = batch.fetch_one(slot, index)
        except BaseException as error:
            index, piece = batch.instead_of(slot, error)
        if piece is not SKIPPED:
            indices.append(index)
            pieces.append(piece)
    if all(type(piece) is list and len(piece) == 1 for piece in pieces):
        return [piece[0] for piece in pieces]
    return _fetch_together(batch, indices)  # columns, which only the dataset knows how to join


def probe(batch: Batch, *, stop_at_error: bool, most: int | None = None) -> int | None:
    """Ask for each index alone, and leave no trace of it. Returns the slot that it stopped at."""
    with _undone(batch.runner):
        for slot, index in enumerate(batch.indices[:most]):
            try:
                batch.fetch_one(slot, index)
            except Exception as error:
                if not batch.is_sample_error(error):
                    raise
                if stop_at_error:
                    return slot
    return None


@contextmanager
def _undone(runner: LoaderRunner) -> Iterator[None]:
    dataset, inner = runner.dataset, runner.inner
    before = inner.capture()
    seeded = [
        (each, private_rng.get_state(each)) for each in inner.contents.generators.values() if inner.seeds
    ]
    state = serialize(dataset.state_dict()) if is_stateful(dataset) else None
    with global_rng.preserved_if_own():
        yield
        if state is not None:
            dataset.load_state_dict(deserialize(state))
        inner.restore(before)
        for generator, earlier in seeded:
            private_rng.set_state(generator, earlier)
