"""The loader's iterator: one state machine, and the only place where a batch counts as received."""

from __future__ import annotations

import logging
import time
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from stoker._compat import torch as torch_private
from stoker.checks import warn_user
from stoker.engine.failure import text_of
from stoker.engine.protocol import Result
from stoker.engine.supervisor import WaitTimedOut
from stoker.errors import StokerError
from stoker.fetch.batch import name_indices, refusal
from stoker.interrupts import is_interrupt
from stoker.loader.config import Config
from stoker.loader.opening import Opening
from stoker.loader.pool import WorkerPool
from stoker.loader.runs import EpochRun, MapStyleRun
from stoker.loader.shared import LoaderState
from stoker.loader.steps import has_batch
from stoker.resources import DROP_SECONDS, Finalizer, this_process
from stoker.state.progress import Progress

if TYPE_CHECKING:
    from stoker.loader.uneven.gate import Gate

logger = logging.getLogger("stoker")

_PROFILER_RANGE = "enumerate(DataLoader)#LoaderIterator.__next__"
_INTERRUPTED = (
    "This pass was interrupted half-way through a step. "
    "Use loader.load_state_dict(loader.state_dict()) and a new iterator to go on."
)


class State(Enum):
    """The life of an iterator. docs/architecture.md has the diagram."""

    IDLE = auto()  # no pass: it is new, or the last has ended or been stopped
    PREPARED = auto()  # `iter()` has drawn the seeds, and the pass opens at the first `next()`
    OPEN = auto()  # the pass is open, and nothing has been asked of it
    RUNNING = auto()


class LoaderIterator:
    """What `iter(loader)` returns. With persistent workers, one serves every pass."""

    def __init__(self, shared: LoaderState, config: Config, index_source: Any) -> None:
        self._shared, self.config, self._index_source = shared, config, index_source
        self._pool = WorkerPool(shared, config)
        self._finalizer = Finalizer(partial(self._pool.close, DROP_SECONDS))
        self._state = State.IDLE
        self._opening: Opening | None = None  # while PREPARED or OPEN
        self._run: EpochRun | None = None  # while OPEN or RUNNING
        self._refusal: str | None = None  # what the next `next()` raises while IDLE, in place of the end
        self._stops = 0  # calls of `stop`, which may come from another thread
        self._is_midway = False  # inside a step of `__next__` that cannot be taken up again
        self._gate: Gate | None = None  # only an `EvenIterator` has one
        shared.iterators.add(self)

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._index_source)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled: save loader.state_dict() instead")

    @property
    def is_running(self) -> bool:
        return self._state is State.RUNNING

    def restart(self) -> None:
        """What `iter(loader)` does."""
        shared, stops = self._shared, self._stops
        self.end_pass()
        self._refusal = None
        shared.start_monitor(self.config)
        shared.stats.configure(self.config)
        opening = self._opening = Opening(self.config, shared.position)
        opening.draw()
        self._state = State.PREPARED
        if not opening.is_late:
            self._open(opening, stops)
            if self._run and not opening.can_reopen:
                shared.position.epochs.count(self._run.start.epochs, self.config.source)

    def end_pass(self) -> None:
        """Leave the present pass, and keep the workers."""
        self._state, self._run, self._opening = State.IDLE, None, None
        if self._is_midway:
            self._is_midway = False
            self._pool.close(DROP_SECONDS)
        self._pool.end_pass()

    def stop(self, timeout: float | None, refusal: str | None = None, *, rewind: bool = True) -> None:
        """End the pass and stop the workers, from any thread. `next()` raises the refusal once."""
        self._stops += 1
        if self._state is not State.IDLE:
            self._refusal = refusal
        self._state, self._run, self._opening = State.IDLE, None, None
        self._pool.close(timeout, rewind=rewind)

    def __next__(self) -> Any:
        shared, pool = self._shared, self._pool
        position, stats = shared.position, shared.stats
        started = stats.waiting_since = time.monotonic()
        try:
            while True:
                run = self._run
                if (
                    run is None
                    or self._state is not State.RUNNING
                    or self._is_midway
                    or run.failed
                    or run.live_batch_size() != run.batch_size
                    or this_process.pid != shared.pid
                ):
                    run = self._get_ready()
                prefetcher = pool.prefetcher
                source = self._gate or prefetcher or pool.scheduler
                self._is_midway = True
                try:
                    if source is None:
                        result = None
                    elif torch_private.is_profiling():
                        with torch.profiler.record_function(_PROFILER_RANGE):
                            result = source.next()
                    else:
                        result = source.next()
                except BaseException as error:
                    self._is_midway = not (source and source.was_waiting)
                    self._failed_to_get(error)
                    raise
                if result is None or source is None:
                    self._reached_end(run)
                if pool.inline_step and has_batch(result):
                    pool.inline_step.apply(result)
                if result.meta is None and run.needs_meta:
                    self.stop(DROP_SECONDS)  # the stream could not start or be found again
                    raise result.error

                progress = run.after(result, prefetcher.transform_state if prefetcher else None)
                if run.allows_more:
                    source.feed()
                if position.followed is not run or run.config.source.raw_epoch() != position.raw_epoch:
                    position.follow(run)
                meta = result.meta
                if meta and (meta.bad or meta.warning):
                    self._report(result, progress)
                is_batch = result.error is None and not (meta and meta.is_empty)
                if is_batch and (pool.stage or self._gate or self.config.reported_length is not None):
                    self._hand_over(result, progress)
                stats.add(result, run, started if is_batch else None)
                if pool.autoscaler and is_batch and time.monotonic() >= pool.autoscaler.due_at:
                    pool.resize(pool.autoscaler, run)

                # From here on nothing is called, so no signal handler can run: see `stoker.interrupts`.
                if result.error is not None:
                    run.failed, self._is_midway = progress, False
                    raise result.error
                run.progress, self._is_midway = progress, False
                if is_batch:
                    return result.value
        except BaseException:
            result = None  # or the error's traceback would hold the error, and the workers with it
            stats.waited(started, time.monotonic())
            raise

    def _get_ready(self) -> EpochRun:
        """All that `__next__` may have to do before it asks for a result."""
        position, config = self._shared.position, self.config
        if this_process.pid != self._shared.pid:
            raise StokerError("This iterator belongs to the process that made it. Call iter(loader) here.")
        if self._is_midway and self._state is not State.IDLE:
            self.stop(DROP_SECONDS, _INTERRUPTED)
        stops, opening, run = self._stops, self._opening, self._run
        self._is_midway = True
        if opening and run and opening.can_reopen and position.is_outdated(run):
            self._state, self._run = State.PREPARED, None
            self._end_workers_pass()
        if opening and self._state is State.PREPARED:
            self._open(opening, stops)
        if opening and (run := self._run) and self._state is State.OPEN:
            if opening.is_late or opening.can_reopen:
                position.epochs.count(run.start.epochs, config.source)
            self._pool.first_next(run)
            self._state, self._opening = State.RUNNING, None
            self._shared.stats.pass_started()
        if (run := self._run) is None or self._stops != stops:
            if self._stops != stops:  # another thread stopped it while it was opening
                self.stop(DROP_SECONDS, self._refusal)
            reason, self._refusal, self._is_midway = self._refusal, None, False
            raise StokerError(reason) if reason else StopIteration
        if run.failed:
            run.progress, run.failed = run.failed, None
        if isinstance(run, MapStyleRun) and run.live_batch_size() != run.batch_size:
            self._pool.recut(run)
        self._is_midway = False
        return run

    def _open(self, opening: Opening, stops: int) -> None:
        position, stage = self._shared.position, self._pool.stage
        try:
            saved = opening.start()
            with position.holding(saved):
                if stage and position.loaded:
                    stage.restore(saved.progress.transform)
                run = opening.run(saved, stage.snapshot() if stage else saved.progress.transform)
                self._pool.start(run)
                position.follow(run)
        except BaseException as error:
            self.stop(0, _INTERRUPTED if is_interrupt(error) else None, rewind=False)
            raise
        self._state, self._run = State.OPEN, run
        if self._stops != stops:
            self.stop(DROP_SECONDS, self._refusal)

    def _end_workers_pass(self) -> None:
        if self.config.persistent:
            self._pool.end_pass()
        else:
            self._pool.close(DROP_SECONDS)

    def _failed_to_get(self, error: BaseException) -> None:
        if isinstance(error, WaitTimedOut):
            raise RuntimeError(*error.args) from None
        if not is_interrupt(error):
            self.stop(DROP_SECONDS)

    def _reached_end(self, run: EpochRun) -> NoReturn:
        if self._run is run and (run.error is not None or not run.exhausted):
            self.stop(DROP_SECONDS)
            raise StokerError(_INTERRUPTED) if run.error is None else run.error
        if self._run is run:
            self._shared.position.follow(run)
            run.is_finished, self._state, self._run, self._is_midway = True, State.IDLE, None, False
            self._end_workers_pass()
        reason, self._refusal = self._refusal, None
        raise StokerError(reason) if reason else StopIteration

    def _report(self, result: Result, progress: Progress) -> None:
        """Warn of what a worker found. Past `max_errors`, a batch with a bad sample becomes an error."""
        config, meta, errors = self.config, result.meta, progress.errors
        if meta.warning:
            warn_user(meta.warning)
        if not meta.bad or result.error is not None:
            return
        verb = "Skipped" if config.on_error == "skip" else "Replaced"
        for bad in errors[-len(meta.bad) :]:
            place, kind = _name(bad.index, config), type(bad.error).__name__
            logger.warning("%s %s: %s: %s", verb, place, kind, text_of(bad.error))
        if config.max_errors is not None and len(errors) > config.max_errors:
            reason = (
                f"{_name(errors[-1].index, config)} makes {len(errors)} bad samples in this epoch, "
                f"more than max_errors={config.max_errors}; loader.errors lists them"
            )
            result.error = refusal(errors[-1].error, reason)
            BaseException.__setattr__(result.error, "__cause__", errors[-1].error)  # its class may be frozen

    def _hand_over(self, result: Result, progress: Progress) -> None:
        config, stage = self.config, self._pool.stage
        if config.reported_length is not None and progress.batches > config.reported_length:
            advice = " Each worker may be reading all of it: shard it with get_worker_info()."
            warn_user(
                f"Length of IterableDataset {config.dataset} was reported to be {config.reported_length}"
                f"(when accessing len(dataloader)), but {progress.batches} samples have been fetched."
                + (advice if config.workers else "")
            )
        if stage:
            result.value = stage.receive(result.value)


def _name(index: Any, config: Config) -> str:
    return str(index) if config.stream else name_indices([index])
