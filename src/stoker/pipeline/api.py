"""`Pipeline` and `prefetch`: they check options and put the parts together."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from multiprocessing.util import Finalize
from typing import Any

from stoker.engine.backends import executor_kind
from stoker.observe.stats import Stats
from stoker.pipeline.apply import Apply
from stoker.pipeline.batch import Batch
from stoker.pipeline.chain import Chain, with_window
from stoker.pipeline.filter import Filter
from stoker.pipeline.iterator import EXIT_PRIORITY, PipelineIterator
from stoker.pipeline.map import Map
from stoker.pipeline.map_batches import MapBatches
from stoker.pipeline.parallel_map import ParallelMap
from stoker.pipeline.passes import STOP_SECONDS, Passes
from stoker.pipeline.prefetch import Prefetch
from stoker.pipeline.source import Source
from stoker.pipeline.stage import Step, check_callable, checked_int
from stoker.pipeline.stats import stats_of
from stoker.pipeline.to_device import ToDevice
from stoker.pipeline.unbatch import Unbatch
from stoker.pipeline.window import Window

__all__ = ["Pipeline", "prefetch"]


class _Lease:
    """Held by every pipeline on one source, which is closed when the last of them is dropped."""

    def __init__(self, source: Any) -> None:
        self.source = Source(source)
        Finalize(self, self.source.dropped, (STOP_SECONDS,), exitpriority=EXIT_PRIORITY - 1)


class Pipeline:
    """A chain of stages over a source. Each stage method returns a new pipeline, and `iter()` starts a pass.

    With `seed`, `stoker.context().rng` in a stage depends only on the seed, the epoch, the stage and the
    item's position.
    """

    def __init__(self, source: Any, seed: int | None = None) -> None:
        self._assemble(_Lease(source), (), None if seed is None else checked_int("seed", seed))

    def map(
        self, fn: Callable[[Any], Any], num_workers: int = 0, executor: Any = "thread", in_order: bool = True
    ) -> Pipeline:
        """Call `fn` on each item: inline, or on "thread", "process" or "ray" workers or a RayCluster's."""
        check_callable("fn", fn)
        kind, num_workers = executor_kind(executor), checked_int("num_workers", num_workers, 0)
        if num_workers:
            return self._then(ParallelMap(fn, num_workers, executor, bool(in_order)))
        if kind == "ray":
            raise ValueError("A map on Ray needs num_workers of at least 1.")
        return self._then(Map(fn))

    def filter(self, predicate: Callable[[Any], Any]) -> Pipeline:
        """Keep the items for which `predicate` is true."""
        check_callable("predicate", predicate)
        return self._then(Filter(predicate))

    def batch(
        self, batch_size: int, drop_last: bool = False, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> Pipeline:
        """Give lists of `batch_size` items, or what `collate_fn` makes of them."""
        if collate_fn is not None:
            check_callable("collate_fn", collate_fn)
        return self._then(Batch(checked_int("batch_size", batch_size, 1), bool(drop_last), collate_fn))

    def unbatch(self) -> Pipeline:
        """Give the items of each batch singly."""
        return self._then(Unbatch())

    def apply(self, stage: Any) -> Pipeline:
        """Give what `stage.push(item)` and at the end `stage.flush()` return: any number of items each.

        To resume, the stage also needs `state_dict` and `load_state_dict`.
        """
        has_methods = all(callable(getattr(stage, name, None)) for name in ("push", "flush"))
        if isinstance(stage, type) or not has_methods:
            raise TypeError(f"apply needs an object with push(item) and flush(), got {stage!r:.80}")
        return self._then(Apply(stage))

    def map_batches(self, fn: Callable[[list[Any]], Any], batch_size: int, device: Any = None) -> Pipeline:
        """Call `fn` on lists of items, on a thread of its own; its equally many results go on singly.

        Nothing is moved. With `device`, that device's side stream is current while `fn` runs.
        """
        check_callable("fn", fn)
        size = checked_int("batch_size", batch_size, 1)
        return self._then(MapBatches(fn, size, None if device is None else _checked_device(device)))

    def window(self, width: int, step: int = 1, partial: bool = False, skip_gaps: bool = True) -> Pipeline:
        """Give lists of the `width` items from item `k * step`; with `partial`, also the shrinking tail.

        With `skip_gaps`, items in no window are dropped ahead of the one-to-one stages before this one.
        """
        window = Window(checked_int("width", width, 1), checked_int("step", step, 1), bool(partial))
        return self._with(with_window(self._passes.chain.steps, window, skip_gaps))

    def to(self, device: Any, transform: Callable[[Any], Any] | None = None) -> Pipeline:
        """Copy each item to `device` and call `transform` on it there, ahead of the consumer."""
        if transform is not None:
            check_callable("transform", transform)
        return self._then(ToDevice(_checked_device(device), transform))

    def prefetch(self, depth: int = 2) -> Pipeline:
        """Run the stages so far on a thread, up to `depth` items ahead. With 0 there is no thread."""
        return self._then(Prefetch(checked_int("depth", depth, 0)))

    def __iter__(self) -> PipelineIterator:
        self._passes.begin()
        return PipelineIterator(self._passes, self)

    def __len__(self) -> int:
        return self._passes.chain.length()

    def __bool__(self) -> bool:
        return True

    @property
    def in_order(self) -> bool:
        """Whether the order of the items is independent of timing."""
        chain = self._passes.chain
        return not chain.source.is_unordered and all(getattr(s, "in_order", True) for s in chain.steps)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item received. Raises if the chain cannot resume exactly."""
        return self._passes.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from `state`. If it does not fit, raise `StateMismatch`, or warn if not `strict`."""
        self._passes.load_state_dict(state, strict)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, and of the source if it has `set_epoch`."""
        self._passes.set_epoch(checked_int("epoch", epoch, 0))

    def stats(self) -> Stats:
        """Throughput, waiting and each stage's busy share, over all passes so far."""
        return stats_of(self._passes.chain, self._passes.consumer)

    def close(self, timeout: float | None = 5.0) -> bool:
        """Stop the latest pass and close the source; True if everything stopped in time."""
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, got {timeout!r}")
        return self._passes.close(None if timeout == float("inf") else timeout)

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        chain = self._passes.chain
        names = [type(chain.source.value).__name__, *(step.signature for step in chain.steps)]
        return f"<Pipeline {' > '.join(names)}>"

    def _assemble(self, lease: _Lease, steps: tuple[Step, ...], seed: int | None) -> None:
        self._lease, self._passes = lease, Passes(Chain(lease.source, steps), seed)
        Finalize(self, self._passes.dropped, exitpriority=EXIT_PRIORITY)

    def _then(self, step: Step) -> Pipeline:
        return self._with((*self._passes.chain.steps, step))

    def _with(self, steps: tuple[Step, ...]) -> Pipeline:
        pipeline = Pipeline.__new__(Pipeline)
        pipeline._assemble(self._lease, steps, self._passes.seed)
        return pipeline


class StartedPipeline(Pipeline):
    """What `prefetch` returns: its first `iter()` is the pass that is already running."""

    def __init__(self, iterable: Any, depth: int) -> None:
        self._assemble(_Lease(iterable), (Prefetch(depth),), None)
        self._passes.begin()
        self._is_claimed = False

    def __iter__(self) -> PipelineIterator:
        was_claimed, self._is_claimed = self._is_claimed, True
        if was_claimed:
            self._passes.begin()
        return PipelineIterator(self._passes, self)

    def __next__(self) -> Any:
        return self._passes.next()

    def __enter__(self) -> StartedPipeline:
        return self

    def _with(self, steps: tuple[Step, ...]) -> Pipeline:
        """Further stages read this pipeline, so that what it has read ahead is not lost."""
        own = self._passes.chain.steps[0]
        return Pipeline(self)._with(tuple(step for step in steps if step is not own))


def prefetch(iterable: Any, depth: int = 2) -> StartedPipeline:
    """Start reading `iterable` on a thread, up to `depth` items ahead. With 0 it is read directly."""
    return StartedPipeline(iterable, checked_int("depth", depth, 0))


def _checked_device(device: Any) -> Any:
    from stoker.device.stage import check_device

    return check_device(device)
