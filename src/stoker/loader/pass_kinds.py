"""The two kinds of pass, and all that differs between them in the trainer.

A torch-compatible pass makes torch's draws at torch's moments, and carries the workers' RNG states along.
In a seeded pass a batch is a function of its position, so nothing is drawn and any worker can take any batch.
`fetch/randomness.py` is the workers' side of this.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterDataPipe

from stoker.call_context import derived_seed
from stoker.checks import group_rank
from stoker.default_device import draw_seed
from stoker.sampling.reader import SamplerReader, SeededSamplerReader
from stoker.sampling.source import IndexSource
from stoker.state.progress import EpochState, Seeds
from stoker.state.user_states import takes_epoch


class PassKind(ABC):
    """Where a pass's randomness comes from, and what follows for its scheduling."""

    carries_generators: bool  # a batch depends on the RNG state that the one before it left

    def __init__(self, config: Any) -> None:
        self._dataset, self._workers, self._persistent = config.dataset, config.workers, config.persistent
        self._generator, self._seed = config.generator, config.seed
        self._is_datapipe = isinstance(config.dataset, IterDataPipe)

    @abstractmethod
    def draw(self, kept: Seeds, open_sampler: Callable[[], None]) -> Seeds:
        """What `iter(loader)` draws beyond `kept`. It calls `open_sampler` where torch opens the sampler."""

    @abstractmethod
    def seeds(self, drawn: Seeds, epochs: EpochState) -> Seeds:
        """Those of a pass, once its epoch is known."""

    @abstractmethod
    def root(self, seeds: Seeds, epochs: EpochState) -> int:
        """What the keys of a pass's batches are derived from."""

    @abstractmethod
    def reader(
        self, source: IndexSource, set_epoch: int | None, epochs: EpochState, strict: bool
    ) -> SamplerReader: ...

    @abstractmethod
    def can_reopen(self, source: IndexSource) -> bool:
        """A pass over a stateless map-style dataset that has delivered nothing leaves no trace."""

    @abstractmethod
    def depends_on_epoch(self, source: IndexSource) -> bool:
        """A `set_epoch` between `iter()` and the first `next()` changes the batches."""


class TorchPass(PassKind):
    """A pass without `seed`, which gives torch's batches."""

    carries_generators = True

    def draw(self, kept: Seeds, open_sampler: Callable[[], None]) -> Seeds:
        shared = self._draw_shared() if kept.shared is None else kept.shared
        if kept.base is not None:
            return Seeds(kept.base, shared)
        open_sampler()
        base = int(draw_seed(self._generator).item())
        if self._workers:
            self._draw_shared()  # torch draws it again once new workers have the first
        return Seeds(base, shared)

    def seeds(self, drawn: Seeds, epochs: EpochState) -> Seeds:
        return drawn

    def root(self, seeds: Seeds, epochs: EpochState) -> int:
        return seeds.base or 0

    def reader(
        self, source: IndexSource, set_epoch: int | None, epochs: EpochState, strict: bool
    ) -> SamplerReader:
        return SamplerReader(source, set_epoch, strict=strict)

    def can_reopen(self, source: IndexSource) -> bool:
        return not self._workers

    def depends_on_epoch(self, source: IndexSource) -> bool:
        return bool(source.epoch_holders) or takes_epoch(self._dataset)

    def _draw_shared(self) -> int | None:
        if not self._is_datapipe:
            return None
        seed = draw_seed(self._generator)
        if (group_rank() or (0, 1))[1] > 1:
            dist.broadcast(seed, src=0, group=_gloo_group(dist.group.WORLD))
        return int(seed.item())


class SeededPass(PassKind):
    """A pass with `seed`, which leaves the trainer's generators alone."""

    carries_generators = False

    def draw(self, kept: Seeds, open_sampler: Callable[[], None]) -> Seeds:
        return Seeds()

    def seeds(self, drawn: Seeds, epochs: EpochState) -> Seeds:
        # Persistent workers start once, so their seed cannot depend on the epoch in which that happens.
        root, epoch = self.root(drawn, epochs), epochs.epoch
        key = (self._seed, "workers", None) if self._persistent else (root, "workers", epoch)
        return Seeds(derived_seed(*key), derived_seed(root, "datapipe", epoch) if self._is_datapipe else None)

    def root(self, seeds: Seeds, epochs: EpochState) -> int:
        seed: int = self._seed
        return derived_seed(seed, "repeat", epochs.repeat) if epochs.repeat else seed

    def reader(
        self, source: IndexSource, set_epoch: int | None, epochs: EpochState, strict: bool
    ) -> SamplerReader:
        return SeededSamplerReader(
            source, set_epoch, (self.root(Seeds(), epochs), epochs.epoch), strict=strict
        )

    def can_reopen(self, source: IndexSource) -> bool:
        return source.is_indexed and not takes_epoch(self._dataset)

    def depends_on_epoch(self, source: IndexSource) -> bool:
        return True


@functools.lru_cache(maxsize=1)
def _gloo_group(world: Any) -> Any:
    return dist.new_group(backend="gloo")
