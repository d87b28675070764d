"""What a loader's samplers are, as far as ordering and resuming care."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from stoker import global_rng
from stoker.checks import is_read_in_chunks
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.counted import CountedEpochs
from stoker.sampling.mixture import MixtureSampler
from stoker.sampling.permutation import Identity
from stoker.sampling.samplers import (
    GatheredBatches,
    IndexedSampler,
    SeededShuffle,
    TorchShuffle,
)
from stoker.sampling.shard import Shard
from stoker.state import private_rng
from stoker.state.code_variables import attributes_used
from stoker.state.contents import Contents
from stoker.state.inner import COUNT, ORDER, RNG, InnerState
from stoker.state.serialize import Serialized, deserialize, is_stateful, serialize
from stoker.state.user_states import takes_epoch

T = TypeVar("T")

DRAWS_AT_START = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_EPOCH_NAMES = ("epoch", "_epoch")
_PURE = (*DRAWS_AT_START, SequentialSampler, DistributedSampler, tuple, range)
_ACCELERATE_UNSHUFFLED = ["BatchSamplerShard", "BatchSampler", "SequentialSampler"]


class IndexSource:
    """A loader's sampler and batch sampler, seen as one source of index batches.

    It is made afresh for each pass, since frameworks replace samplers in place.
    """

    def __init__(
        self,
        sampler: Any,
        batch_sampler: Any,
        generator: torch.Generator | None,
        dataset: Any = None,
        kept: list[InnerState] | None = None,
    ) -> None:
        """The `dataset`, which samplers often hold, is not theirs to save.

        `kept` lasts from pass to pass, and gets the samplers' `InnerState`, which knows how they first were.
        """
        self._dataset, self._kept = dataset, [] if kept is None else kept
        self._is_stream = isinstance(dataset, IterableDataset)  # whose sampler is a placeholder of torch's
        self.is_batched = batch_sampler is not None
        # torch's own BatchSampler is seen through, to reach the iterator of the sampler inside it.
        is_plain = type(batch_sampler) in (BatchSampler, GatheredBatches)
        self.batch_size: int | None = batch_sampler.batch_size if is_plain else None
        self.batch_sampler: Any = batch_sampler if is_plain else None
        self.drop_last: bool = is_plain and batch_sampler.drop_last
        self.iterable: Any = (
            batch_sampler.sampler if is_plain else batch_sampler if self.is_batched else sampler
        )
        self.chain = _wrapped(self.iterable)
        self.gives_indices = is_plain or not self.is_batched
        self.epoch_holders = [link for link in self.chain if takes_epoch(link)]
        if is_read_in_chunks(dataset):  # it is its own sampler
            self.epoch_holders.append(dataset)
        # Cheap enough for every batch. Its result changes whenever `epoch` does.
        shown = [
            (holder, name) for holder in self.epoch_holders for name in _EPOCH_NAMES if hasattr(holder, name)
        ]
        first = (*shown, *((holder, "epoch") for holder in self.epoch_holders), (None, "epoch"))[0]
        self.raw_epoch = partial(getattr, *first, None)
        found = [generator, *(getattr(link, "generator", None) for link in self.chain)]
        private = {
            id(g): g for g in found if isinstance(g, torch.Generator) and g is not torch.default_generator
        }
        self.generators = list(private.values())
        kind = type(self.iterable)
        iterates_like = getattr(kind, "__iter__", None)  # a subclass with its own has to be iterated
        is_sliced = self.gives_indices and (
            iterates_like is IndexedSampler.__iter__ or kind is SequentialSampler
        )
        is_planned = not is_plain and iterates_like is BucketSampler.__iter__
        self.is_indexed = (is_sliced or is_planned) and not is_stateful(self.iterable)
        self.bucketed: BucketSampler | None = self.iterable if is_planned and self.is_indexed else None

    def find(self, kind: type[T]) -> T | None:
        """The outermost sampler of that class."""
        return next((link for link in self.chain if isinstance(link, kind)), None)

    @property
    def epoch(self) -> int | None:
        """The epoch that a sampler has been set to, if one shows it."""
        for holder in self.epoch_holders:
            if not isinstance(holder, CountedEpochs) or holder.is_set:
                for name in _EPOCH_NAMES:
                    if hasattr(epoch := getattr(holder, name, None), "__index__"):
                        return int(cast(int, epoch))
        return None

    def set_epoch(self, epoch: int) -> None:
        for holder in self.epoch_holders:
            holder.set_epoch(epoch)

    @property
    def counting(self) -> list[CountedEpochs]:
        return [link for link in self.chain if isinstance(link, CountedEpochs)]

    @property
    def mixture(self) -> MixtureSampler | None:
        return self.find(MixtureSampler)

    @property
    def shuffles_by_epoch(self) -> bool:
        if getattr(self._dataset, "schedule", None) and is_read_in_chunks(self._dataset):
            return False  # an endless stream goes on
        return any(getattr(h, "shuffle", isinstance(h, IndexedSampler)) is True for h in self.epoch_holders)

    @property
    def rank_and_replicas(self) -> tuple[int, int] | None:
        """The rank and the number of ranks that a sampler shards for."""
        for link in self.chain:
            rank = getattr(link, "rank", getattr(link, "process_index", None))
            world = getattr(link, "num_replicas", getattr(link, "num_processes", None))
            if isinstance(rank, int) and isinstance(world, int) and not isinstance(link, SeededShuffle):
                return rank, world
        return None

    @property
    def free_batches(self) -> float:
        """How many batches can be read early without anyone being able to tell."""
        sampler = self.iterable
        if not self._is_pure:
            return 0
        if type(sampler) is not RandomSampler or sampler.generator is None:
            return math.inf
        if sampler.replacement or len(sampler) != len(sampler.data_source):
            return 0
        return (len(sampler) - 1) // (self.batch_size or 1)  # at its end it draws once more

    @property
    def can_be_foreseen(self) -> bool:
        """In a seeded pass, another epoch's order can be known without touching a sampler."""
        return self.is_indexed or (self._is_pure and getattr(self.iterable, "generator", None) is None)

    @property
    def _is_pure(self) -> bool:
        return (
            type(self.iterable) in _PURE
            or [type(link).__name__ for link in self.chain] == _ACCELERATE_UNSHUFFLED
        )

    def copy_at(self, epoch: int) -> IndexSource:
        """Of one that `can_be_foreseen`: as it would be after `set_epoch`."""
        twin = copy.copy(self)
        if type(self.iterable) is DistributedSampler:
            twin.iterable = copy.copy(self.iterable)
            twin.iterable.epoch = epoch
        return twin

    def count_batches(self) -> int:
        """A TypeError if the sampler has no length."""
        whole, rest = divmod(len(self.iterable), self.batch_size or 1)
        return whole + (rest > 0 and not self.drop_last)

    def identity(self) -> dict[str, Any]:
        if not self.is_indexed:
            return {"sampler": " of ".join(type(link).__name__ for link in self.chain)}
        if self.bucketed is not None:
            return {"sampler": "BucketSampler", **self.bucketed.identity()}
        if isinstance(self.iterable, IndexedSampler):
            return {"sampler": "indexed", **self.iterable.identity()}
        return {
            "sampler": "indexed",
            "sampler length": len(self.iterable),
            "shuffle": False,
            "sampler seed": None,
        }

    def shard(self, epoch: int, start: int = 0, torch_seed: int | None = None) -> Shard:
        sampler = self.iterable
        if not isinstance(sampler, IndexedSampler):
            return Shard(Identity(len(sampler)), 0, 1, "keep", start)
        sampler.check_ranks()
        order = sampler.order(epoch)
        if torch_seed is not None:
            order = TorchShuffle(order.size, torch_seed)
        gathered = self.batch_size if isinstance(self.batch_sampler, GatheredBatches) else None
        return Shard(order, sampler.rank, sampler.num_replicas, sampler.uneven, start, gathered)

    def substitutes(self, epoch: int) -> Shard | None:
        """For `on_error="replace"`: this rank's indices in some order. None if each batch brings its own."""
        sampler = self.iterable
        if self.is_indexed and self.bucketed is None:
            return self.shard(epoch)
        if self.gives_indices and type(sampler) is RandomSampler and not sampler.replacement:
            size = len(sampler.data_source)
            return Shard(Identity(size), 0, 1, "keep") if len(sampler) >= size else None
        return None

    def restore_epoch(self, epoch: int | None) -> None:
        """Give the user's samplers back an epoch that they have had."""
        if epoch is not None and epoch != self.epoch:
            for holder in self.epoch_holders:
                if not isinstance(holder, CountedEpochs):
                    holder.set_epoch(epoch)

    @property
    def is_stateful(self) -> bool:
        return any(map(is_stateful, self.chain))

    @cached_property
    def _inner(self) -> InnerState | None:
        if self.is_indexed or type(self.iterable) in (*_PURE, list) or self._is_stream:
            return None
        roots, skip = {"sampler": self.iterable}, [self._dataset, *self.generators]
        used = attributes_used(type(self.iterable), getattr(type(self.iterable), "__iter__", None))
        for name, value in list(getattr(self._dataset, "__dict__", {}).items()):
            if name in used and private_rng.is_generator(value):
                roots[f"dataset.{name}"] = value
        contents = Contents(roots, stream="sampler", apart="sampler", skip=skip)
        if self._kept:
            self._kept[0].look(contents)
        else:
            self._kept.append(InnerState(contents))
        return self._kept[0]

    @property
    def has_generators(self) -> bool:
        return bool(self.generators) or (self._inner is not None and not self._inner.is_empty)

    @property
    def shared_values(self) -> list[str]:
        return self._inner.contents.shared if self._inner else []

    def generator_states(self, *, with_orders: bool = True) -> list[Any]:
        """Those of `generators`. Then, by entry, other private generators, counts of passes and orders."""
        inner = self._inner and self._inner.capture(RNG, COUNT, *[ORDER] * with_orders)
        states: list[Any] = list(map(global_rng.torch_state, self.generators))
        return [*states, {name: state.text for name, state in inner.items()}] if inner else states

    def set_generator_states(self, states: Sequence[Any], *, may_iterate: bool = False) -> None:
        """With `may_iterate`, a sampler that makes its generator when it is first read is read for that."""
        if self._inner:
            texts = states[-1] if states and isinstance(states[-1], dict) else {}
            inner = {name: Serialized(text) for name, text in texts.items()}
            self._inner.restore(inner)
            if may_iterate and self._inner.is_waiting and not self.is_stateful:
                with global_rng.preserved():
                    next(iter(self.iterable), None)
                self._inner.restore(inner)
        for generator, state in zip(self.generators, states, strict=False):
            if isinstance(state, bytes):
                global_rng.set_torch_state(generator, state)

    def states(self) -> Serialized | None:
        """Of the stateful samplers, as they are between passes."""
        states = [link.state_dict() for link in self.chain if is_stateful(link)]
        return serialize(states) if states else None

    def load_states(self, states: Serialized | None) -> None:
        stateful = [link for link in self.chain if is_stateful(link)]
        for link, state in zip(stateful, deserialize(states) if states else [], strict=False):
            link.load_state_dict(state)


def _wrapped(outer: Any) -> list[Any]:
    """A sampler, and those inside it."""
    chain = [outer]
    while len(chain) < 8:
        inner = [getattr(chain[-1], name, None) for name in ("batch_sampler", "_batch_sampler", "sampler")]
        found = next(
            (link for link in inner if hasattr(link, "__iter__") and not isinstance(link, str)), None
        )
        if found is None or any(found is link for link in chain):
            break
        chain.append(found)
    return chain
