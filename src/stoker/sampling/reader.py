"""Reading batches of indices from a sampler, with the global generators handled as the kind of pass needs."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import RandomSampler

from stoker import global_rng
from stoker.call_context import canonical, canonical_batches, derive, this_thread
from stoker.default_device import CPU, draw_seed, iter_on_cpu
from stoker.global_rng import RngStates
from stoker.interrupts import is_interrupt
from stoker.sampling.drawn_order import DrawnOrder
from stoker.sampling.source import DRAWS_AT_START, IndexSource
from stoker.state.resumable import END, Resumable
from stoker.state.serialize import Serialized, is_stateful
from stoker.state.user_states import items_of


@dataclass
class SamplerStart:
    """What a sampler's first steps depended on. It is stored by these names; None is a step yet to come."""

    private: list[Any] = field(default_factory=list)  # see `IndexSource.generator_states`
    call_draws: RngStates = field(default_factory=dict)  # those of the global ones that __iter__ used
    read_private: list[Any] | None = None  # and the same two for the first reads
    read_draws: RngStates | None = None
    has_drawn: bool = False  # in a seeded pass, for its first batch
    shuffle_seed: int | None = None  # what RandomSampler drew
    earlier: list[tuple[int, Any]] = field(default_factory=list)  # the epoch's first indices, by batch


class SamplerReader(Resumable):
    """One torch-compatible pass over a sampler. An item is a batch of indices."""

    unit, digest_name = "indices", "the digest of {}'s indices"
    advice = (
        "Give it state_dict and load_state_dict, or use seed= if it draws from the global generators as "
        "it goes."
    )
    digest: int

    def __init__(self, samplers: IndexSource, set_epoch: int | None, *, strict: bool) -> None:
        """`set_epoch` is what the samplers have been set to."""
        super().__init__(samplers.iterable, "sampler", "the sampler", strict=strict)
        self.samplers, self._set_epoch = samplers, set_epoch
        self.size = samplers.batch_size
        self.start = SamplerStart()

    def read(self) -> Any:
        if self.iterator is None:  # BatchSampler opens its sampler only when it is read
            self.open()
        if self.size is None:
            indices = next(self.iterator, END)
            self.ended = indices is END
            # A batch sampler may go on to change the list that it gave, or give a one-shot iterator.
            is_fleeting = type(indices) is list or (
                self.samplers.is_batched and isinstance(indices, Iterator)
            )
            return list(indices) if is_fleeting else indices
        batch = self._next_indices(self.size)[0]
        self.ended = len(batch) < self.size
        return END if not batch or (self.ended and self.samplers.drop_last) else batch

    def read_ahead(self, most: int, size: int) -> Iterator[list[Any]]:
        """As `next`, and several times quicker. It stops at what is no whole batch of integers."""
        indices, array = self._next_indices(most * size)
        forms = canonical_batches(indices if array is None else array, size)
        if rest := indices[len(forms) * size :]:
            self.iterator = chain(rest, self.iterator)
        for begin, form in zip(range(0, len(indices), size), forms, strict=False):
            self.count, self.digest = self.count + 1, zlib.crc32(form, self.digest)
            yield indices[begin : begin + size]

    def iterate(self) -> Any:
        sampler = self.source
        if type(sampler) is RandomSampler and sampler.generator is None:
            # Without a batch size it is opened early, and draws only when it is read.
            return next(self._shuffle()) if self.size else chain.from_iterable(self._shuffle())
        if type(sampler) is RandomSampler and sampler.generator.device == CPU:
            return iter_on_cpu(sampler)
        return iter(sampler)

    def extend_digest(self, item: Any) -> int:
        try:
            return zlib.crc32(canonical(item), self.digest)
        except Exception as error:
            if is_interrupt(error):
                raise
            return zlib.crc32(b"?", self.digest)  # without workers, an index need not even be picklable

    def present_state(self) -> Serialized | None:
        return self.samplers.states()

    def prepare_to_reopen(self) -> Callable[[], None]:
        private, draws = self.samplers.generator_states(), global_rng.capture()

        def undo() -> None:
            self.samplers.set_generator_states(private)
            if not this_thread.background:
                global_rng.restore(draws)
            self.samplers.restore_epoch(self._set_epoch)

        return undo

    @contextmanager
    def recording_draws(self) -> Iterator[RngStates]:
        """Gives the earlier states of the global generators that the block draws from, once it has ended."""
        sampler, draws = self.source, RngStates()
        keeps_its_own = type(sampler) is RandomSampler and sampler.generator is not torch.default_generator
        watch = None if keeps_its_own else global_rng.Watch()
        yield draws
        draws.update(watch.used() if watch else {})

    def _next_indices(self, most: int) -> tuple[list[Any], Any]:
        """As a list, and as an array too if they are kept as one."""
        if type(self.iterator) is DrawnOrder:
            array = self.iterator.take(most)
            return array.tolist(), array
        return list(islice(items_of(self.iterator), most)), None

    def _shuffle(self) -> Iterator[Iterator[Any]]:
        """RandomSampler's own draw, made here so that the state holds one number for it."""
        if self.start.shuffle_seed is None:
            self.start.shuffle_seed = int(draw_seed().item())
        yield _iterate_with_seed(self.source, self.start.shuffle_seed)


class SeededSamplerReader(SamplerReader):
    """One seeded pass over a sampler: each of its steps runs under generators seeded for that step."""

    def __init__(
        self, samplers: IndexSource, set_epoch: int | None, key: tuple[int, int], *, strict: bool
    ) -> None:
        """`key` is the seed and the epoch."""
        super().__init__(samplers, set_epoch, strict=strict)
        self._seed_key, self._may_draw = key, not samplers.free_batches

    def read(self) -> Any:
        with self._seeded(self.count):
            return super().read()

    def iterate(self) -> Any:
        sampler = self.source
        if type(sampler) in DRAWS_AT_START and sampler.generator is None:
            return _iterate_with_seed(
                sampler, int.from_bytes(derive(*self._seed_key, "sampler")[:8], "little")
            )
        with self._seeded(-1):
            return iter(sampler)

    @contextmanager
    def recording_draws(self) -> Iterator[RngStates]:
        yield {}

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        if not self._may_draw or this_thread.background:
            yield
            return
        with global_rng.preserved():
            global_rng.seed_all(derive(*self._seed_key, "sampler", step))
            watch = global_rng.Watch() if step == 0 and is_stateful(self.source) else None
            yield
            self.start.has_drawn |= bool(watch and watch.changes())


def _iterate_with_seed(sampler: Any, seed: int) -> Iterator[Any]:
    generator = torch.Generator().manual_seed(seed)
    if (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return DrawnOrder(len(sampler), generator)
    seeded = copy.copy(sampler)
    seeded.generator = generator
    return islice(iter_on_cpu(seeded), len(seeded))  # run to its end, it would shuffle once more for nothing
