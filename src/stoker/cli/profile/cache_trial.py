"""Measuring which part of a sample's time gives the same result in every epoch, and what a cache would cost.

Some samples are each loaded twice from the same RNG state.

    the two differ              nothing is known: it has a state, or randomness that cannot be watched
    equal, and nothing drew     the whole sample repeats
    equal, and something drew   the work before the first draw repeats, which a third, traced load finds

What would be stored then goes through a real `Cache`, which gives its size and the time of a hit.
"""

from __future__ import annotations

import contextlib
import itertools
import numbers
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import mean, median
from typing import Any, NamedTuple

import torch
from torch.utils.data import SequentialSampler

from stoker import global_rng
from stoker.cache import values
from stoker.cache.api import Cache
from stoker.cache.memo import CHECK_EVERY
from stoker.cache.shared_list import SharedList
from stoker.call_context import Context, this_thread
from stoker.checks import length_of
from stoker.cli.fields import fields_of
from stoker.cli.profile.cache_advice import CacheAdvice
from stoker.cli.profile.first_draw import FirstDraw
from stoker.cli.profile.own_code import OwnCode
from stoker.cli.subject import user_objects
from stoker.loader.data_loader import DataLoader
from stoker.state import private_rng
from stoker.state.code_variables import attributes_of
from stoker.state.contents import Contents
from stoker.state.walk import Place, Walk
from stoker.transport.segments import LARGE_BYTES

_ROUNDS = (2, 4, 8, 16, 32)  # samples: the first are few, so that a slow dataset is heard from in time
_HITS = 7  # of each result; the first few are computed again, which the median leaves out


class _Sample(NamedTuple):
    """What was measured of one sample. Its times are in seconds."""

    fetch: float
    repeated: float
    batching: float = 0.0
    hit: float = 0.0
    bytes: int = 0
    first_draw: dict[str, Any] | None = None


class _Unrepeatable(Exception):
    """Two loads of a sample from the same RNG state differ, so no cache could stand in for it."""


def estimates(loader: DataLoader[Any]) -> Iterator[CacheAdvice | None]:
    """Ever better estimates for a map-style loader. None withdraws them, and so does an error."""
    dataset = user_objects(loader)["dataset"]
    count = length_of(dataset) or length_of(loader.sampler)
    if not count or not (indices := _some_indices(loader)):
        return
    dataset[indices[-1]]  # which opens files, imports modules and makes generators
    trial, samples = _Trial(loader, dataset), list[_Sample]()
    if trial.is_ruled_out:
        return
    with Cache() as cache:
        max_bytes = cache.stats().max_bytes
    waiting = iter(indices)
    for size in _ROUNDS:
        try:
            samples += trial.measure(list(itertools.islice(waiting, size)))
        except _Unrepeatable:
            yield None
            return
        yield _advice(samples, count, max_bytes)


def _some_indices(loader: DataLoader[Any]) -> list[Any]:
    """From all over the dataset. There are none if they may hold an epoch or a size, and so never recur."""
    most = sum(_ROUNDS)
    if type(loader.sampler) is SequentialSampler and loader.batch_size is not None:
        return random.Random(0).sample(range(len(loader.sampler)), min(most, len(loader.sampler)))
    batches = loader.batch_sampler
    order = loader.sampler if batches is None else itertools.chain.from_iterable(batches)
    indices = list(itertools.islice(order, most))
    return indices if all(map(_is_plain_index, indices)) else []


def _is_plain_index(index: Any) -> bool:
    return isinstance(index, (numbers.Integral, str)) or (isinstance(index, torch.Tensor) and not index.ndim)


def _advice(samples: Sequence[_Sample], count: int, max_bytes: int) -> CacheAdvice:
    draws = [tuple(each.first_draw.items()) for each in samples if each.first_draw]
    fetch, repeated = mean(each.fetch for each in samples), mean(each.repeated for each in samples)
    repeated = min(max(repeated, 0.0), fetch)
    return CacheAdvice(
        samples=count,
        seconds=fetch + mean(each.batching for each in samples),
        repeated_seconds=repeated,
        hit_seconds=mean(each.hit for each in samples) + repeated / CHECK_EVERY,
        bytes=round(count * mean(each.bytes for each in samples)),
        max_bytes=max_bytes,
        first_draw=dict(Counter(draws).most_common(1)[0][0]) if draws else None,
    )


class _Trial:
    """Measures samples of one dataset."""

    def __init__(self, loader: DataLoader[Any], dataset: Any) -> None:
        self._loader, self._dataset, self._own_code = loader, dataset, OwnCode(dataset)
        self._parts: dict[int, Any] = {}  # all that the dataset holds, by id
        Walk({"dataset": dataset}, self._notice)
        contents = Contents({"dataset": dataset})
        self._generators = list(contents.generators.values())
        may_change = bool(contents.stateful or contents.shared or contents.has_queue)
        self.is_ruled_out = may_change or any(map(_rules_out, self._parts.values()))

    def measure(self, indices: list[Any]) -> list[_Sample]:
        if not indices:
            return []
        samples, loaded, kept = map(list, zip(*map(self._measure_one, indices), strict=True))
        fetch, scale = sum(each.fetch for each in samples), 1.0
        if fetch_batch := getattr(self._dataset, "__getitems__", None):  # which may be far quicker
            seconds, batch = _timed(fetch_batch, indices)
            if not any(each.first_draw for each in samples) and fields_of(batch) != fields_of(loaded):
                raise _Unrepeatable  # `cache.dataset` refuses it
            loaded, scale = batch, min(1.0, seconds / fetch)
        batching = min(self._batching_seconds(loaded) for _ in range(2)) / len(indices)
        return [
            each._replace(
                fetch=each.fetch * scale,
                repeated=each.repeated * scale,
                batching=batching,
                hit=hit,
                bytes=size,
            )
            for each, (hit, size) in zip(samples, _costs_in_a_cache(kept), strict=True)
        ]

    def _measure_one(self, index: Any) -> tuple[_Sample, Any, Any]:
        """The times, the sample, and what a cache would keep of it."""
        start, fetch = _RngState(self._generators), self._dataset.__getitem__
        first, sample = _timed(fetch, index)
        expected, has_drawn = fields_of(sample), start.watch_what_moved()
        del sample  # so that the next has its memory: a fresh page costs more than filling it
        start.restore()
        again, sample = _timed(fetch, index)
        if fields_of(sample) != expected:
            raise _Unrepeatable
        # The second is quicker where the dataset has a cache of its own, or the page cache serves as one.
        seconds = min(first, again)
        if not has_drawn:
            return _Sample(seconds, seconds), sample, sample
        start.restore()
        draw = FirstDraw(start.has_moved, self._own_code.includes)
        draw.run(fetch, index)
        if draw.place is None:  # no Python code ran after it
            raise _Unrepeatable
        repeated = min(seconds - draw.seconds_after, draw.seconds_before)
        return _Sample(seconds, repeated, first_draw=draw.place), sample, self._computed(draw.held, sample)

    def _computed(self, held: list[Any], sample: Any) -> Any:
        """The data among a call's variables. Where it is in none, as in `load(i) + noise()`, the sample."""
        new = {id(each): each for each in held if id(each) not in self._parts and not callable(each)}
        sizes = {}
        for key, value in new.items():
            with contextlib.suppress(Exception):  # an open file, say
                sizes[key] = _stored_bytes(value)
        return [new[key] for key in sizes] if sum(sizes.values()) >= LARGE_BYTES else sample

    def _batching_seconds(self, samples: Any) -> float:
        loader = self._loader

        def make(samples: Any) -> None:
            batch = loader.collate_fn(samples)
            if loader.batch_transform:
                loader.batch_transform(batch)

        size = loader.batch_size or 1
        if loader.batch_sampler is None:
            return sum(_timed(make, sample)[0] for sample in samples)
        if type(samples) is not list:
            return _timed(make, samples)[0]
        # Samples of several shapes may be batched only as the user's own sampler groups them.
        return sum(_timed(make, samples[at : at + size])[0] for at in range(0, len(samples), size))

    def _notice(self, value: Any, place: Place) -> bool:
        self._parts[id(value)] = value
        return False


def _rules_out(part: Any) -> bool:
    """It follows the epoch, or is cached already."""
    kind = type(part)
    is_cache = str(kind.__module__).startswith("stoker.cache.") and kind is not SharedList
    return is_cache or hasattr(kind, "set_epoch") or "set_epoch" in attributes_of(part)


class _RngState:
    """The state of all that a sample may draw from: the global generators, its own and `stoker.context()`."""

    def __init__(self, generators: list[Any]) -> None:
        self._global = global_rng.capture()
        self._own = [(each, private_rng.get_state(each)) for each in generators]
        self._watched = [(each, private_rng.mark(each)) for each in generators]
        self.restore()

    def restore(self) -> None:
        global_rng.restore(self._global)
        for generator, state in self._own:
            private_rng.set_state(generator, state)
        this_thread.context = Context(("profile",), 0, 0)
        self._watch, self._context_calls = global_rng.Watch(), this_thread.context_calls

    def has_moved(self) -> bool:
        if self._watch.changes() or this_thread.context_calls != self._context_calls:
            return True
        return any(private_rng.mark(each) != was for each, was in self._watched)

    def watch_what_moved(self) -> bool:
        """Like `has_moved`, and makes that quicker: it no longer asks the generators that stood still."""
        self._watched = [(each, was) for each, was in self._watched if private_rng.mark(each) != was]
        return self.has_moved()


class _Results:
    """A function that gives results which are ready, by their number."""

    def __init__(self, results: Sequence[Any]) -> None:
        self._results = results

    def __call__(self, number: int) -> Any:
        return self._results[number]

    def cache_identity(self) -> None:
        """Or the cache would read all the results, to know the function again."""


def _costs_in_a_cache(results: Sequence[Any]) -> list[tuple[float, int]]:
    """The seconds of a hit, and the bytes, of each."""
    with Cache() as cache:
        cached = cache.function(_Results(results))
        passes = [[_timed(cached, number)[0] for number in range(len(results))] for _ in range(1 + _HITS)]
    hits = map(median, zip(*passes[1:], strict=True))
    return list(zip(hits, map(_stored_bytes, results), strict=True))


def _stored_bytes(value: Any) -> int:
    return sum(map(len, values.encode(value, b"")))


def _timed(function: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    value = function(argument)
    return time.perf_counter() - started, value
