"""`stoker.Stream`."""

from __future__ import annotations

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from stoker._compat import callers
from stoker.call_context import derive
from stoker.checks import check_callable, checked_int, group_rank, length_of
from stoker.errors import StokerError
from stoker.files.api import Files
from stoker.files.source import Source
from stoker.sampling.samplers import LateShard
from stoker.state.serialize import is_stateful
from stoker.state.stream_position import ALL_SOURCES, SourceLayout, StreamPosition
from stoker.stream.dataset_source import DatasetSource
from stoker.stream.direct import samples_of
from stoker.stream.layout import CutSource, layout_of
from stoker.stream.weights import checked_schedule

logger = logging.getLogger("stoker")

Process = Callable[[list[Any]], Iterable[Any]]
Transform = Callable[[Any], Any]

_ONLY_SOURCE = "data"
_JUDGED_CHUNKS, _FEW_ROWS = 16, 3
_GROWTH = 8  # by default, partitions for each rank
_loaded: defaultdict[bytes, Iterator[int]] = defaultdict(itertools.count)  # streams, by their arguments


class Stream(LateShard, IterableDataset[Any]):
    """An iterable dataset that shards, shuffles and mixes its sources, and resumes on any number of ranks.

    Its order is a function of the data and of these arguments. Give it to a `stoker.DataLoader`, whose state
    holds its position.

    Args:
        sources: A `Files` or a map-style dataset, or a dict of them by name.
        process: Turns a list of records, one chunk's, into any number of samples: it may filter, tokenise
            and `pack`. It must keep nothing between calls. One function, or a dict by source.
        transform: Turns one sample into one, after the shuffle. One function, or a dict by source.
        weights: Each source's share of the samples, or a schedule `{samples so far: weights}`. With them the
            stream is endless. Without them, an epoch is one pass over all sources.
        num_samples: The length of an endless stream's epoch, over all ranks.
        shuffle: With False, each partition is in the order of the files.
        seed: Of the order, and of the random numbers in `process` and `transform`.
        partitions: The parts that the data is dealt to. World sizes that divide it give the same global
            batches. By default eight for each rank, or what a loaded state has.
        chunk_bytes: The uncompressed size of a chunk. By default a megabyte, or less for a small source.
        num_replicas: The ranks that share the data. By default, the process group's.
        rank: This process's place among them.

    Example:
        >>> def tokenize(records):
        ...     ids = tokenizer([record["text"] for record in records])["input_ids"]
        ...     return stoker.pack(ids, 4096, separator=tokenizer.eos_token_id)
        >>> stream = stoker.Stream(stoker.Files("web/*.parquet"), tokenize)
        >>> loader = stoker.DataLoader(stream, batch_size=8, num_workers="auto")
    """

    is_read_in_chunks = True  # how the lower layers know a Stream

    def __init__(
        self,
        sources: Any,
        process: Process | Mapping[str, Process | None] | None = None,
        *,
        transform: Transform | Mapping[str, Transform | None] | None = None,
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
        num_samples: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        partitions: int | None = None,
        chunk_bytes: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self._given = _checked_sources(sources)
        self.names = sorted(self._given)
        self.processes = _by_source("process", process, self.names)
        self.transforms = _by_source("transform", transform, self.names)
        if weights is None and num_samples is not None:
            if len(self.names) > 1:
                raise ValueError("num_samples cuts an endless stream into epochs, so it needs weights")
            weights = {self.names[0]: 1}
        self.schedule = None if weights is None else checked_schedule(weights, self.names)
        if not isinstance(shuffle, bool):
            raise TypeError(f"shuffle must be True or False, got {shuffle!r:.80}")
        self.shuffle, self.seed = shuffle, checked_int("seed", seed)
        self.num_samples = _positive("num_samples", num_samples)
        self.chunk_bytes = _positive("chunk_bytes", chunk_bytes)
        self.given_partitions = self._partitions = _positive("partitions", partitions)
        LateShard.__init__(self, rank, num_replicas)
        self._pickled_shard: tuple[int, int] | None = None  # the process group's, where this copy came from
        self.epoch: int | None = None  # until someone sets it, a loader counts its passes
        self._layouts: dict[tuple[str, int], SourceLayout] = {}
        self._cut: dict[tuple[str, int, int], CutSource] = {}
        self._packed: dict[str, tuple[int, int]] = {}  # by source: its first chunks, and their rows

    @property
    def partitions(self) -> int:
        return self._partitions or _GROWTH * self.shard()[1]

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, as `loader.set_epoch` does."""
        self.epoch = checked_int("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        """This rank's samples of the epoch, for a look at them or for another library's loader."""
        (rank, world), worker = self.shard(), get_worker_info()
        if world > 1 and callers.is_accelerate_sharding():
            raise StokerError(
                "A Stream gives each rank its own share, and Accelerate would share that out again, which "
                "loses most samples. Use stoker.integrations.accelerate.prepare with a stoker.DataLoader, "
                "or stoker.integrations.transformers.StokerTrainerMixin."
            )
        if worker:
            rank, world = rank * worker.num_workers + worker.id, world * worker.num_workers
        return samples_of(self, rank, world)

    def __len__(self) -> int:
        if self.num_samples is None:
            raise TypeError("A Stream has a length only with num_samples, since process may give any number")
        return int(self.epoch_turns(0, self.shard()[1], 1))

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cut": {}, "_pickled_shard": group_rank() or self._pickled_shard}

    @cached_property
    def sources(self) -> dict[str, Source]:
        return {
            name: given.source
            if isinstance(given := self._given[name], Files)
            else DatasetSource(given, name)
            for name in self.names
        }

    @cached_property
    def _name(self) -> bytes:
        functions = [getattr(each, "__qualname__", type(each).__name__) for each in self.processes.values()]
        arguments = derive(self.names, functions, self.seed, self.shuffle, self.schedule is None)
        return derive(arguments, next(_loaded[arguments]))

    def shard(self, assumed: tuple[int, int] | None = None) -> tuple[int, int]:
        """The rank and the world size."""
        is_spawned_worker = get_worker_info() and not group_rank()
        return super().shard(self._pickled_shard if is_spawned_worker else assumed)

    def identity(self) -> dict[str, Any]:
        """The arguments that must be the same wherever a state is loaded."""
        return {
            "stream's seed": self.seed,
            "stream's shuffle": self.shuffle,
            "stream's chunk_bytes": self.chunk_bytes,
            "whether the stream has weights": self.schedule is not None,
        }

    def adopt(self, position: StreamPosition) -> None:
        self._partitions = position.partitions

    def layouts(self, partitions: int, names: list[str] | None = None) -> dict[str, SourceLayout]:
        names = self.names if names is None else names
        for name in names:
            if (name, partitions) not in self._layouts:
                self._layouts[name, partitions] = layout_of(self.sources[name], self.chunk_bytes, partitions)
        return {name: self._layouts[name, partitions] for name in names}

    def cut(self, position: StreamPosition) -> dict[str, CutSource]:
        """The sources as that position has them cut. They are kept, since cutting may read every file."""
        seed, known = self.seed if self.shuffle else None, self._cut
        keys = [(name, position.layouts[name].chunk_size, position.partitions) for name in self.names]
        self._cut = {
            key: known.get(key) or CutSource(key[0], self.sources[key[0]], *key[1:], seed) for key in keys
        }
        return {name: source for (name, _, _), source in self._cut.items()}

    def exchange_name(self, position: StreamPosition) -> str:
        """See `Hints`. Two streams that differ only in what `process` does are told apart by their order."""
        epoch = None if self.schedule else position.epoch
        return derive(self._name, sorted(position.layouts.items()), position.partitions, epoch)[:12].hex()

    def note_packing(self, name: str, rows: int) -> None:
        """`pack` has made that many rows of one chunk. It says so once if chunks are too small for them."""
        chunks, total = self._packed.get(name, (0, 0))
        if chunks < _JUDGED_CHUNKS:
            self._packed[name] = chunks + 1, total + rows
        if chunks + 1 == _JUDGED_CHUNKS and total + rows < _FEW_ROWS * _JUDGED_CHUNKS:
            logger.warning(
                "The chunks of source %r give only %.1f packed rows each, and the last of each is padded or "
                "dropped. Give the Stream a larger chunk_bytes.",
                name,
                (total + rows) / _JUDGED_CHUNKS,
            )

    def epoch_turns(self, done: int, world: int, multiple: int) -> float:
        """Each rank's samples in the rest of an epoch, after `done` over all ranks."""
        if self.num_samples is None:
            return math.inf
        return max(0, -((done - self.num_samples) // world)) // multiple * multiple


def _positive(name: str, value: Any) -> int | None:
    return None if value is None else checked_int(name, value, 1)


def _checked_sources(sources: Any) -> dict[str, Any]:
    is_named = isinstance(sources, Mapping)
    named = dict(sources) if is_named else {_ONLY_SOURCE: sources}
    if not named:
        raise ValueError("sources is empty: give at least one Files or dataset")
    for name, source in named.items():
        label = f"source {name!r}" if is_named else "sources"
        if not isinstance(name, str) or name == ALL_SOURCES:
            raise TypeError(f"a source's name must be a string that is not empty, got {name!r:.80}")
        if isinstance(source, Files):
            continue
        if isinstance(source, (str, bytes)) or hasattr(source, "__fspath__"):
            raise TypeError(f"{label} is a path: use stoker.Files({source!r:.200})")
        if (
            isinstance(source, IterableDataset)
            or not hasattr(source, "__getitem__")
            or length_of(source) is None
        ):
            raise TypeError(
                f"{label} must be a stoker.Files or a map-style dataset with a length, "
                f"got a {type(source).__name__}"
            )
        if isinstance(source, (list, tuple)) and source and isinstance(source[0], Files):
            raise TypeError(f"{label} is a list of Files: use a dict, which gives each a name")
        if is_stateful(source):
            raise ValueError(f"{label} has a state_dict, but a Stream reads its chunks in any order")
    return named


def _by_source(argument: str, given: Any, names: list[str]) -> dict[str, Any]:
    functions = dict(given) if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if unknown := [name for name in functions if name not in names]:
        raise ValueError(f"{argument} names {unknown}, but the sources are {names}")
    for function in functions.values():
        if function is not None:
            check_callable(argument, function)
    return {name: functions[name] for name in names if functions.get(name) is not None}
