"""`stoker.DataLoader`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, RandomSampler, Sampler

from stoker._compat import callers
from stoker._compat import torch as torch_private
from stoker.checks import checked_int, group_rank, is_read_in_chunks, warn_user
from stoker.diagnostics.monitor import Monitor
from stoker.engine.failure import with_message
from stoker.errors import StateMismatch, StokerError
from stoker.loader import drawn_seed, options, reshard
from stoker.loader.config import Config
from stoker.loader.iterator import LoaderIterator
from stoker.loader.shared import LoaderState
from stoker.loader.uneven.group import must_agree
from stoker.loader.uneven.iterator import EvenIterator, EvenPass
from stoker.rank_share import rank_share
from stoker.resources import DROP_SECONDS, Deadline
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.samplers import SeededShuffle
from stoker.sampling.source import IndexSource
from stoker.state import loader_format
from stoker.state.inner import MODULE, STATE, only
from stoker.state.progress import Checkpoint, SampleError
from stoker.state.resumable import StokerSource

if TYPE_CHECKING:
    from typing_extensions import Self

    from stoker.diagnostics.stats import Stats
    from stoker.fetch.ray_cluster import RayCluster

T_co = TypeVar("T_co", covariant=True)


class _Computed:
    """A read-only integer property, which a subclass's own attribute of the same name may still hide."""

    def __init__(self, compute: Callable[[Any], int]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, loader: object, kind: type | None = None) -> int:
        return self if loader is None else self._compute(loader)  # type: ignore[return-value]


def state_of(loader: DataLoader[Any]) -> LoaderState:
    """A forked child gets one of its own, since the workers and threads of the inherited one are not."""
    attributes = vars(loader)
    if attributes["_shared"].pid != os.getpid():
        attributes["_shared"] = attributes["_shared"].copy()
        torch_private.keep_iterator(loader, None)
    shared: LoaderState = attributes["_shared"]
    return shared


def epoch_of(loader: DataLoader[Any]) -> int:
    """The epoch under way, or else the next. It holds after `load_state_dict` too.

    Example:
        >>> for epoch in range(loader.epoch, 10):
        ...     loader.set_epoch(epoch)
        ...     train(loader)
    """
    position = state_of(loader).position
    inside = position.inside(partial(Config, loader))
    return inside[0] if inside else position.epochs.upcoming(Config(loader).source)


def _batches_done(loader: DataLoader[Any]) -> int:
    """The batches of `loader.epoch` that the trainer has received. It holds after `load_state_dict` too.

    Example:
        >>> loader.load_state_dict(state)
        >>> print(f"Resuming epoch {loader.epoch} after {loader.batches_done} batches")
    """
    inside = state_of(loader).position.inside(partial(Config, loader))
    return inside[1].batches if inside else 0


class DataLoader(torch.utils.data.DataLoader[T_co], StokerSource):
    """torch's DataLoader, with the same arguments and the same batches, on a faster engine.

    Args beyond torch's:
        num_workers: Also "auto", which adds and retires workers while training runs. It implies `seed`.
        seed: Makes the order and the random augmentation depend only on this and the position.
        prefetch_next_epoch: Idle workers start on the next epoch. It needs `seed`, and implies
            `persistent_workers`.
        executor: "process", "thread", "ray" or a `RayCluster`.
        concurrency: Samples fetched at once inside each worker, for map-style data that waits on I/O.
        max_buffer_bytes: The most that is loaded ahead. One batch a worker is always allowed.
        on_error: "raise", "skip" or "replace", for a bad sample of a map-style dataset or a `Stream`.
        max_errors: Bad samples tolerated in an epoch; None for no cap.
        max_retries: Times that one piece of work is redone after its worker died.
        sample_timeout: Seconds on one sample before its worker counts as dead.
        batch_transform: Applied to each batch in the worker, after collation.
        device: Batches arrive on this device.
        device_transform: Applied to each batch on that device, ahead of the trainer.
        device_prefetch: Batches held ready on that device.
        monitor: A folder, or a `Monitor`, for logs of each worker's resources.
        snapshot_every_n_steps: How often a stream's own state is saved; None: never, so a resume replays it.
        uneven: For ranks with different numbers of batches. "drop": all stop with the shortest. "pad": the
            short ones repeat a batch until the longest ends; see `is_padding`. "keep": each ends by itself.
        process_group: The ranks that end together. By default, all.

    Example:
        >>> loader = stoker.DataLoader(range(100), batch_size=10, shuffle=True, num_workers=2, seed=0)
        >>> for batch in loader:
        ...     checkpoint = loader.state_dict()
    """

    epoch = _Computed(epoch_of)
    batches_done = _Computed(_batches_done)

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        prefetch_next_epoch: bool = False,
        executor: Literal["process", "thread", "ray"] | RayCluster = "process",
        concurrency: int = 1,
        max_buffer_bytes: int | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = 100,
        max_retries: int = 3,
        sample_timeout: float | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        device_transform: Callable[[Any], Any] | None = None,
        device_prefetch: int = 2,
        monitor: Monitor | str | os.PathLike[str] | None = None,
        snapshot_every_n_steps: int | Literal["auto"] | None = "auto",
        uneven: Literal["drop", "pad", "keep"] | None = None,
        process_group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        workers = options.resolved_workers(num_workers)
        if prefetch_next_epoch and workers == 0:
            raise ValueError('prefetch_next_epoch needs workers: give num_workers a number, or "auto"')
        if process_group is not None and uneven is None:
            raise ValueError('process_group names the ranks that end together: add uneven="drop" or "pad"')
        if seed is None and isinstance(workers, options.AutoWorkers) and not is_read_in_chunks(dataset):
            seed = drawn_seed.draw(generator)
        # Plain attributes of the same names, which is how Lightning finds them when it rebuilds a loader.
        self.seed = seed
        self.prefetch_next_epoch = prefetch_next_epoch
        self.executor = executor
        self.concurrency = concurrency
        self.max_buffer_bytes = max_buffer_bytes
        self.on_error = on_error
        self.max_errors = max_errors
        self.max_retries = max_retries
        self.sample_timeout = sample_timeout
        self.batch_transform = batch_transform
        self.device = device
        self.device_transform = device_transform
        self.device_prefetch = device_prefetch
        self.monitor = monitor
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self.uneven = uneven
        self.process_group = process_group
        self._shared = LoaderState()
        # By keyword: Lightning records these if this class is first imported inside its `train_dataloader`.
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if prefetch_factor is None and self.prefetch_factor is not None:
            vars(self)["prefetch_factor"] = options.DefaultPrefetch(self.prefetch_factor)
        options.check(self)
        if options.implies_persistence(self):
            vars(self)["persistent_workers"] = True
        if seed is not None and sampler is None and isinstance(self.sampler, RandomSampler):
            shuffled = vars(self)["sampler"] = SeededShuffle(self.sampler.data_source, seed)
            if self.batch_sampler is not None:
                self.batch_sampler.sampler = shuffled  # type: ignore[attr-defined]
        source = IndexSource(self.sampler, self.batch_sampler, None)
        if (bucketed := source.find(BucketSampler)) is not None:
            self._shared.position.epochs.following = bucketed.next_loaders_epoch
        if isinstance(seed, drawn_seed.DrawnSeed) and (group := group_rank()):
            shards = source.rank_and_replicas
            if shards and shards[1] == group[1]:  # or else the first rank may have no such loader
                drawn_seed.share(self, "made")

    @classmethod
    def from_torch(cls, loader: Any, **options: Any) -> DataLoader[Any]:
        """A Stoker loader with the dataset, samplers, collator and other arguments of a torch loader.

        It raises TypeError for a loader whose class changes iteration, since the batches would differ.

        Args:
            loader: Torch's loader or a subclass, such as MONAI's or PyTorch Geometric's, or what timm's
                `create_loader` returns.
            **options: Arguments of `DataLoader`, which replace the loader's or add to them.

        Example:
            >>> loader = stoker.DataLoader.from_torch(monai.data.DataLoader(dataset, shuffle=True), seed=0)
        """
        from stoker.loader.from_torch import from_torch

        return from_torch(cls, loader, options)

    def __iter__(self) -> LoaderIterator | EvenPass:  # type: ignore[override]
        if isinstance(self.num_workers, str):
            raise ValueError('num_workers="auto" has to be given when the loader is made')
        if self.num_workers == 0 and self.timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if self.num_workers > 0 and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        started, shared = time.monotonic(), state_of(self)
        iterator: LoaderIterator | None = torch_private.persistent_iterator(self)
        shared.take_back_dataset()
        if iterator is None:
            options.check(self)
            self.check_worker_number_rationality()
            if self.persistent_workers:
                shared.position.forget_workers()
            index_source = self.sampler if self.batch_sampler is None else self.batch_sampler
            kind = EvenIterator if not shared.is_alone and must_agree(self) else LoaderIterator
            iterator = kind(shared, Config(self), index_source)
            torch_private.keep_iterator(self, iterator if iterator.config.persistent else None)
        else:
            iterator.config.refresh(self)
        iterator.restart()
        iterator.config.iter_returns()
        shared.stats.opened(time.monotonic() - started)
        return EvenPass(iterator) if isinstance(iterator, EvenIterator) else iterator

    def __len__(self) -> int:
        common = state_of(self).common_length
        if common is None:
            return super().__len__()
        if common[0] is None:
            raise TypeError("This loader has no length, since on some rank its dataset or sampler has none")
        return common[0]

    @property
    def is_padding(self) -> bool:
        """Whether the batch that the training step holds is a repeat that `uneven="pad"` added.

        Example:
            >>> for batch in loader:
            ...     (model(batch).sum() * (not loader.is_padding)).backward()
        """
        return state_of(self).padding.value

    def check_worker_number_rationality(self) -> None:
        """Warn of more worker processes than this rank has cores. It begins as torch's, for filters."""
        is_auto = isinstance(self.num_workers, options.AutoWorkers)
        if self.executor != "process" or self.num_workers <= 1 or is_auto:
            return
        share = rank_share()
        if self.num_workers > share.whole_cores:
            ranks = f", as one of {share.ranks} ranks on the host" if share.ranks > 1 else ""
            warn_user(
                f"This DataLoader will create {self.num_workers} worker processes in total. Our suggested "
                f"max number of worker in current system is {share.whole_cores}, which is smaller than what "
                f"this DataLoader is going to create. CPU affinity and cgroup quotas leave this process "
                f"{share.cores:.3g} of the cores{ranks}. More workers help only if they wait on I/O."
            )

    @property
    def multiprocessing_context(self) -> Any:
        """torch's attribute. Accelerate reads it to copy a loader, which gives the chance to refuse that."""
        if callers.is_accelerate_copying():
            raise StokerError(
                "Accelerate would replace this stoker.DataLoader with torch's, and drop its options and its "
                "position. Use stoker.integrations.accelerate.prepare(accelerator, loader), and leave out "
                "skip_first_batches. Under transformers, use stoker.integrations.transformers."
                "StokerTrainerMixin."
            )
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        vars(torch.utils.data.DataLoader)["multiprocessing_context"].fset(self, context)

    def shard_layout(self) -> dict[str, Any]:
        config = Config(self)
        return {"sampler rank": config.sampler_rank, "number of replicas": config.replicas}

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the order, the random augmentation and the dataset, in persistent workers too.

        Args:
            epoch: The number of the next pass.

        Example:
            >>> for epoch in range(10):
            ...     loader.set_epoch(epoch)
            ...     train(loader)
        """
        epoch, shared = checked_int("epoch", epoch), state_of(self)
        shared.take_back_dataset()
        shared.position.set_epoch(epoch, Config(self))

    def state_dict(self, lag: int = 0) -> dict[str, Any]:
        """A checkpoint of what the trainer has received. It waits for no worker.

        Args:
            lag: Describe the moment this many batches ago, for a framework that reads ahead.

        Example:
            >>> torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
        """
        if checked_int("lag", lag) < 0:
            raise ValueError(f"lag must not be negative, got {lag}")
        shared = state_of(self)
        if shared.stats.has_unsaved_state:
            raise StokerError(
                "The dataset that LazyDataset builds has a state, which the trainer could not know. "
                "Use its class as the factory, or leave out length=."
            )
        checkpoint, config = shared.position.checkpoint(partial(Config, self), lag)
        if config.uses_threads and config.workers > 1 and checkpoint.is_open and checkpoint.inner:
            _check_unchanged(checkpoint)
        if config.is_iterable and not shared.has_warned_of_replay and (text := _doubt(checkpoint, config)):
            shared.has_warned_of_replay = True
            warn_user(text)
        return loader_format.to_state(checkpoint, config.rank)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Have the next pass go on from a checkpoint.

        Args:
            state: What `state_dict()` returned. An empty dict loads nothing.
            strict: A state that is damaged or does not fit raises `StateMismatch`, and changes nothing.
                With False that is a warning, and the loader goes on as well as it can.

        Example:
            >>> loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
        """
        if isinstance(state, Mapping) and not state:
            return
        if callers.is_lightning_loading():
            raise StokerError(
                "On its own, Lightning resumes a loader at the wrong batch, and this Trainer lacks Stoker's "
                "callback. Add stoker.integrations.lightning.StokerCallback() to its callbacks."
            )
        seed, has_loaded = self.seed, False
        try:
            has_loaded = self._load(state, strict)
        finally:
            if not has_loaded and isinstance(seed, drawn_seed.DrawnSeed):
                drawn_seed.replace(self, seed, is_shared=seed.is_shared)

    def _load(self, state: Mapping[str, Any], strict: bool) -> bool:
        shared, config = state_of(self), Config(self)
        try:
            saved = loader_format.from_state(
                state, config.rank, lambda kind, text: with_message(kind, text, {})
            )
            if isinstance(self.seed, drawn_seed.DrawnSeed):
                drawn_seed.adopt(self, saved)
                config = Config(self)
            fitted, problems = reshard.fit(saved, config)
        except StateMismatch as problem:
            fitted, problems = None, [problem]
        if problems and strict:
            raise StateMismatch("\n".join(map(str, problems)))
        if problems:
            outcome = "The resume will not be exact." if fitted else "Nothing was loaded."
            warn_user("\n".join([*map(str, problems), outcome]))
        if fitted:
            reason = "A state was loaded after this iterator was opened. Call iter(loader) again."
            deadline = Deadline(DROP_SECONDS)
            for iterator in list(shared.iterators):
                iterator.stop(deadline.left(), reason, rewind=False)
            shared.position.load(fitted, config, strict=strict)
            kept = torch_private.persistent_iterator(self)
            if kept is not None and kept.config.seed != config.seed:
                torch_private.keep_iterator(self, None)
        return fitted is not None

    def stats(self) -> Stats:
        """Throughput, waiting and where the time goes, over all passes so far.

        Example:
            >>> print(loader.stats())
        """
        return state_of(self).stats.stats()

    @property
    def errors(self) -> list[SampleError]:
        """The samples that `on_error` skipped or replaced in the latest epoch.

        Example:
            >>> bad_indices = [bad.index for bad in loader.errors]
        """
        return list(state_of(self).position.progress.errors)

    def close(self, timeout: float | None = 5.0) -> bool:
        """Stop all workers and threads, and return True if they have. The loader can be iterated again.

        Args:
            timeout: The most seconds to wait; None for no limit.

        Example:
            >>> with stoker.DataLoader(dataset, num_workers=2, persistent_workers=True) as loader:
            ...     train(loader)  # the block calls close()
        """
        return state_of(self).close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**torch_private.without_iterator(vars(self)), "_shared": state_of(self).copy()}


def _check_unchanged(checkpoint: Checkpoint) -> None:
    """Several threads change the trainer's objects in no fixed order, and ahead of it."""
    before, now = (
        only(each or {}, STATE, MODULE)
        for each in (checkpoint.progress.workers[0].opening.inner, checkpoint.inner)
    )
    if changed := [name.partition(" ")[2] for name in now if now[name] != before.get(name)]:
        raise StokerError(
            f"Threads share {changed[0]}, so its state_dict() matches no batch: "
            'use executor="process", or one thread.'
        )


def _doubt(checkpoint: Checkpoint, config: Config) -> str:
    """What the user should know about a stream's replay while there is still time to change the set-up."""
    workers = checkpoint.progress.workers
    is_replayed = not (config.is_stateful or any(worker.snapshot.state for worker in workers))
    if is_replayed and config.contents.unrepeatable:
        return (
            "The iterable dataset will not give the same samples again, so a resume inside an epoch will "
            f"raise StateMismatch: {config.contents.unrepeatable[0]}. "
            "Or give it state_dict and load_state_dict."
        )
    if config.avoids_own_state and config.snapshot_every == "auto":
        return (
            "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so Stoker does "
            "not use it: a resume replays the epoch so far. Pass snapshot_every_n_steps=None to say so."
        )
    if any(worker.draws is None for worker in workers):
        return (
            "The iterable dataset and the training loop draw from the same global generators, too often to "
            "record, so a resume from this state will raise StateMismatch. Pass seed=, or use workers."
        )
    return ""
