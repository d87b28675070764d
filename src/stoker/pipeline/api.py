"""`Pipeline`, its iterator and `prefetch`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stoker.checks import check_callable, checked_int
from stoker.diagnostics.stats import Stats
from stoker.engine.backend import executor_kind
from stoker.pipeline.chain import Chain
from stoker.pipeline.parallel import ParallelMap, UnorderedMap
from stoker.pipeline.runner import STOP_SECONDS, PassToken, PipelineRunner
from stoker.pipeline.source import Source
from stoker.pipeline.stage import StageSpec
from stoker.pipeline.stages import Apply, Batch, Filter, Gaps, Map, Unbatch, Window
from stoker.pipeline.threaded import MapBatches, Prefetch, ToDevice
from stoker.resources import Deadline, Finalizer
from stoker.state.resumable import StokerSource

__all__ = ["Pipeline", "prefetch"]


class Pipeline(StokerSource):
    """A chain of stages over a source. Each stage method returns a new pipeline, and `iter()` starts a pass.

    Args:
        source: Any iterable or sequence, such as a list, a generator or a DataLoader.
        seed: With it, `stoker.context().rng` in a stage depends only on the seed, the epoch, the stage and
            the item's position. Without it, a random one stands in and is saved in the state.

    Example:
        >>> list(Pipeline(range(5), seed=0).map(str, num_workers=2).batch(2))
        [['0', '1'], ['2', '3'], ['4']]
    """

    _specs: tuple[StageSpec, ...] = ()  # the stages that a longer pipeline begins with

    def __init__(self, source: Any, seed: int | None = None) -> None:
        shared, seed = Source(source), None if seed is None else checked_int("seed", seed)
        self._assemble(Chain(shared, (), is_seeded=seed is not None), seed)

    def map(
        self,
        fn: Callable[[Any], Any],
        num_workers: int = 0,
        executor: Any = "thread",
        in_order: bool = True,
        prefetch_factor: int | None = None,
    ) -> Pipeline:
        """Give `fn(item)` for each item.

        Args:
            fn: The function.
            num_workers: How many workers call it. With 0, the thread that reads this stage does.
            executor: What the workers are: "thread", "process", "ray" or a `stoker.RayCluster`'s.
            in_order: If False, results are given as they come.
            prefetch_factor: How far each worker may be ahead, in items, or in batches if a later stage makes
                them. The default is 2 for a source that reading may use up, and otherwise goes by bytes.

        Example:
            >>> list(Pipeline([-1, -2]).map(abs, num_workers=2))
            [1, 2]
        """
        check_callable("fn", fn)
        kind, num_workers = executor_kind(executor), checked_int("num_workers", num_workers, 0)
        factor = None if prefetch_factor is None else checked_int("prefetch_factor", prefetch_factor, 1)
        if num_workers:
            return self._then((ParallelMap if in_order else UnorderedMap)(fn, num_workers, executor, factor))
        if kind == "ray":
            raise ValueError("A map on Ray needs num_workers of at least 1.")
        return self._then(Map(fn))

    def filter(self, predicate: Callable[[Any], Any]) -> Pipeline:
        """Keep some of the items.

        Args:
            predicate: Is true for an item to keep.

        Example:
            >>> list(Pipeline(["a", "", "b"]).filter(len))
            ['a', 'b']
        """
        check_callable("predicate", predicate)
        return self._then(Filter(predicate))

    def batch(
        self, batch_size: int, drop_last: bool = False, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> Pipeline:
        """Give lists of items.

        Args:
            batch_size: The items in a list.
            drop_last: Whether to drop a shorter last list.
            collate_fn: Makes each list into what is given instead.

        Example:
            >>> list(Pipeline(range(5)).batch(2, drop_last=True, collate_fn=tuple))
            [(0, 1), (2, 3)]
        """
        if collate_fn is not None:
            check_callable("collate_fn", collate_fn)
        return self._then(Batch(checked_int("batch_size", batch_size, 1), bool(drop_last), collate_fn))

    def unbatch(self) -> Pipeline:
        """Give the items of each batch singly. A batch may be any iterable but a dict.

        Example:
            >>> list(Pipeline([[0, 1], [2]]).unbatch())
            [0, 1, 2]
        """
        return self._then(Unbatch())

    def apply(self, stage: Any) -> Pipeline:
        """Run a stage of your own that holds items, such as a packer or a shuffle buffer.

        Args:
            stage: Has `push(item)` and, for the end, `flush()`, which each return any number of items. To
                resume, it also needs `state_dict` and `load_state_dict`.

        Example:
            >>> class Twice:
            ...     def push(self, item):
            ...         return [item, item]
            ...     def flush(self):
            ...         return []
            >>> list(Pipeline("ab").apply(Twice()))
            ['a', 'a', 'b', 'b']
        """
        has_methods = all(callable(getattr(stage, name, None)) for name in ("push", "flush"))
        if isinstance(stage, type) or not has_methods:
            raise TypeError(f"apply needs an object with push(item) and flush(), got {stage!r:.80}")
        return self._then(Apply(stage))

    def map_batches(self, fn: Callable[[list[Any]], Any], batch_size: int, device: Any = None) -> Pipeline:
        """Call a function on lists of items, on a thread of its own, and give its results singly.

        Args:
            fn: Takes a list, and returns as many results.
            batch_size: The items in a list.
            device: Its side stream is current while `fn` runs. Nothing is moved.

        Example:
            >>> list(Pipeline(range(4)).map_batches(reversed, batch_size=2))
            [1, 0, 3, 2]
        """
        check_callable("fn", fn)
        size = checked_int("batch_size", batch_size, 1)
        if device is None:
            return self._then(MapBatches(fn, size, None))
        return self._then_on_device(partial(MapBatches, fn, size), device, fn, depth=size)

    def window(self, width: int, step: int = 1, partial: bool = False, skip_gaps: bool = True) -> Pipeline:
        """Give sliding windows, as lists.

        Args:
            width: The items in a window.
            step: Window `k` starts at item `k * step`.
            partial: Whether to give the shrinking windows at the end too.
            skip_gaps: Whether items in no window are dropped ahead of the one-to-one stages before this.

        Example:
            >>> list(Pipeline(range(5)).window(3, step=2))
            [[0, 1, 2], [2, 3, 4]]
        """
        window = Window(checked_int("width", width, 1), checked_int("step", step, 1), bool(partial))
        if window.step <= window.size:
            return self._then(window)
        specs, index = self._specs, len(self._specs)
        while skip_gaps and index and specs[index - 1].is_one_to_one:
            index -= 1
        return self._with((*specs[:index], Gaps(window), *specs[index:], window))

    def to(self, device: Any, transform: Callable[[Any], Any] | None = None) -> Pipeline:
        """Copy the tensors in each item to a device, ahead of the consumer.

        Args:
            device: A `torch.device`, or its name.
            transform: Is called on each item there.

        Example:
            >>> import torch
            >>> list(Pipeline([torch.ones(1)]).to("cpu", transform=torch.neg))
            [tensor([-1.])]
        """
        if transform is not None:
            check_callable("transform", transform)
        return self._then_on_device(partial(ToDevice, transform=transform), device, transform, depth=2)

    def prefetch(self, depth: int = 2) -> Pipeline:
        """Run the stages so far on a thread.

        Args:
            depth: How many items it may be ahead. With 0 there is no thread.

        Example:
            >>> list(Pipeline(range(3)).map(str).prefetch(4))
            ['0', '1', '2']
        """
        return self._then(Prefetch(checked_int("depth", depth, 0)))

    def __iter__(self) -> PipelineIterator:
        return PipelineIterator(self._runner, self._runner.begin(), self)

    def __len__(self) -> int:
        return self._runner.chain.length()

    def __bool__(self) -> bool:
        return True

    @property
    def in_order(self) -> bool:
        """Whether the order of the items is independent of timing."""
        chain = self._runner.chain
        return not chain.source.is_unordered and all(spec.in_order for spec in chain.specs)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item received. It raises if the chain cannot resume exactly.

        Example:
            >>> sorted(Pipeline(range(3)).state_dict())
            ['format_version', 'pipeline_rank_0']
        """
        return self._runner.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Have the next pass go on from a saved position.

        Args:
            state: What `state_dict()` returned.
            strict: Whether a state that is damaged or does not fit raises `StateMismatch`, or only warns.

        Example:
            >>> first, second = Pipeline("abc"), Pipeline("abc")
            >>> next(iter(first))
            'a'
            >>> second.load_state_dict(first.state_dict())
            >>> list(second)
            ['b', 'c']
        """
        self._runner.load_state_dict(state, strict)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, and of the source, or of a loader's samplers and dataset.

        Args:
            epoch: Any integer.

        Example:
            >>> import stoker
            >>> pipeline = Pipeline("ab").map(lambda _: stoker.context().epoch)
            >>> pipeline.set_epoch(7)
            >>> list(pipeline)
            [7, 7]
        """
        self._runner.set_epoch(checked_int("epoch", epoch))

    def shard_layout(self) -> dict[str, Any]:
        """The rank and replicas of the source's sampler, for a pipeline that has this one as its source."""
        return self._runner.chain.source.shard_layout()

    def stats(self) -> Stats:
        """Throughput, waiting and each stage's busy share, over all passes so far.

        Example:
            >>> [stage.name for stage in Pipeline(range(3)).map(str).stats().stages]
            ['source', 'map']
        """
        return self._runner.chain.stats(self._runner.consumer)

    def close(self, timeout: float | None = 5.0) -> bool:
        """Stop the latest pass and close the source. Returns whether everything stopped in time.

        Args:
            timeout: The seconds to wait. None and infinity mean no limit.

        Example:
            >>> Pipeline(range(3)).prefetch().close()
            True
        """
        return self._runner.close(timeout)

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        chain = self._runner.chain
        names = [type(chain.source.value).__name__, *(spec.signature for spec in chain.specs)]
        return f"<Pipeline {' > '.join(names)}>"

    @property
    def _may_keep_place(self) -> bool:
        return self._runner.chain.source.may_keep_place

    @property
    def _is_used_up(self) -> bool:
        return self._runner.chain.source.is_used_up

    @property
    def _source(self) -> Any:
        return self._runner.chain.source.value

    @property
    def _has_epoch(self) -> bool:
        return bool(self._runner.chain.signature) or self._runner.chain.source.has_epoch

    def _assemble(self, chain: Chain, seed: int | None, shared: Finalizer | None = None) -> None:
        # The last pipeline on a source calls the one finalizer that they share.
        source_finalizer = shared or Finalizer(partial(chain.source.dropped, STOP_SECONDS))
        self._runner = PipelineRunner(chain, seed)
        self._finalizer, self._source_finalizer = Finalizer(self._runner.dropped), source_finalizer

    def _then(self, spec: StageSpec) -> Pipeline:
        return self._with((*self._specs, spec))

    def _then_on_device(
        self, stage: Callable[..., StageSpec], device: Any, function: Any, depth: int
    ) -> Pipeline:
        """A stage that cannot have a thread gets a `prefetch`, so that those before it still run ahead."""
        from stoker.device.overlap import must_not_overlap
        from stoker.device.stage import check_device

        checked = check_device(device)
        if not must_not_overlap(checked, function):
            return self._then(stage(checked))
        return self._with((*self._specs, Prefetch(depth), stage(checked, is_tied=True)))

    def _with(self, specs: tuple[StageSpec, ...]) -> Pipeline:
        pipeline, chain = (
            Pipeline.__new__(Pipeline),
            Chain(self._runner.chain.source, specs, is_seeded=self._runner.seed is not None),
        )
        pipeline._specs = specs  # noqa: SLF001
        pipeline._assemble(chain, self._runner.seed, self._source_finalizer)  # noqa: SLF001
        return pipeline


class _Receiver:
    """The `__next__` of an iterator and of a started pipeline."""

    _runner: PipelineRunner
    _token: PassToken

    def __next__(self) -> Any:
        value, position, progress = self._runner.read(self._token)
        # Nothing is called from here on, so Ctrl-C finds the item either still owed or returned.
        progress.position, progress.received, progress.is_reading = position, progress.received + 1, False
        return value


class PipelineIterator(_Receiver):
    """One pass over a pipeline. Dropping it ends the pass."""

    def __init__(self, runner: PipelineRunner, token: PassToken, owner: Pipeline) -> None:
        self._runner, self._token = runner, token
        self._finalizer = Finalizer(partial(runner.stop, STOP_SECONDS, token))
        self._owner = owner  # dropping the pipeline would end the pass too

    def __iter__(self) -> PipelineIterator:
        return self

    def close(self, timeout: float | None = 5.0) -> bool:
        """End this pass, from any thread. True if all of it has stopped."""
        return self._runner.stop(Deadline(timeout).left(), self._token)


class StartedPipeline(Pipeline, _Receiver):
    """What `prefetch` returns: a pipeline whose first `iter()` is the pass that is already running."""

    def __init__(self, iterable: Any, depth: int) -> None:
        source = Source(iterable)
        self._assemble(Chain(source, (Prefetch(depth),)), None)
        # Someone may yet call `set_epoch` on a sampler, and what was read could not always be taken back.
        self._token, self._is_claimed = self._runner.begin(is_late=source.has_epoch), False

    def __iter__(self) -> PipelineIterator:
        was_claimed, self._is_claimed = self._is_claimed, True
        if was_claimed:
            self._token = self._runner.begin()
        else:
            self._runner.open_late(self._token)
        return PipelineIterator(self._runner, self._token, self)

    def __enter__(self) -> StartedPipeline:
        return self

    def _with(self, specs: tuple[StageSpec, ...]) -> Pipeline:
        """Further stages read this pipeline, so that what it has read ahead is not lost."""
        return Pipeline(self)._with(specs)  # noqa: SLF001


def prefetch(iterable: Any, depth: int = 2) -> StartedPipeline:
    """Start reading an iterable on a thread. Returns a pipeline that also supports `next()`.

    One that has an epoch, such as a loader with a `DistributedSampler`, starts at `iter()` or `next()`.

    Args:
        iterable: Any iterable or sequence.
        depth: How many items the thread may be ahead. With 0 the iterable is read directly.

    Example:
        >>> with prefetch(line.strip() for line in ["a ", "b "]) as lines:
        ...     next(lines), list(lines)
        ('a', ['b'])
    """
    return StartedPipeline(iterable, checked_int("depth", depth, 0))
