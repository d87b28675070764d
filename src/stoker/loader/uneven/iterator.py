"""The iterator of a loader whose ranks end each pass together."""

from __future__ import annotations

import time
from typing import Any, NoReturn

import torch.distributed as dist

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.engine.protocol import Result
from stoker.interrupts import is_interrupt
from stoker.loader.config import Config
from stoker.loader.iterator import LoaderIterator, State
from stoker.loader.runs import EpochRun
from stoker.loader.shared import LoaderState
from stoker.loader.uneven import group, spare
from stoker.loader.uneven.agreement import Longest, Shortest
from stoker.loader.uneven.gate import Gate
from stoker.resources import Finalizer, this_process
from stoker.state.progress import Progress

_LEAST_DISCARDED = 1000  # batches, or as many as the epoch had: the rest may be endless


class _OutOfBatches(Exception):
    """This rank has given all of its own."""


class EvenIterator(LoaderIterator):
    """A `LoaderIterator` that stops with the shortest rank, or pads until the longest has ended."""

    def __init__(self, shared: LoaderState, config: Config, index_source: Any) -> None:
        super().__init__(shared, config, index_source)
        self._spare: list[Any] = []  # a copy of the first batch of this pass
        self._has_spare = False  # and it is the one to pad with
        self._is_out = False  # of batches of its own

    @property
    def gate(self) -> Gate:
        assert self._gate is not None
        return self._gate

    def restart(self) -> None:
        config, self._spare, self._has_spare, self._is_out = self.config, [], False, False
        self._leave()
        self._shared.padding.clear()
        board = group.next_board(config.process_group, self._shared)
        gate = Gate(self._pool, (Longest if config.uneven == "pad" else Shortest)(board))
        try:
            super().restart()
        except BaseException:
            gate.leave()
            raise
        self._gate = gate

    def end_pass(self) -> None:
        self._leave()
        super().end_pass()

    def stop(self, timeout: float | None, refusal: str | None = None, *, rewind: bool = True) -> None:
        try:
            super().stop(timeout, refusal, rewind=rewind)
        finally:
            self._leave()

    def __next__(self) -> Any:
        if not self._is_out:
            try:
                return super().__next__()
            except _OutOfBatches:
                pass
        return self._pad()

    def _leave(self) -> None:
        if self._gate and this_process.pid == self._shared.pid:
            self._spare = []
            self._gate.leave()

    def _get_ready(self) -> EpochRun:
        run, gate = super()._get_ready(), self.gate
        if gate.run is not run and self.config.uneven == "pad" and not run.progress.batches:
            spare.note_rng(run, self._pool.stage)
        gate.run = run
        return run

    def _hand_over(self, result: Result, progress: Progress) -> None:
        super()._hand_over(result, progress)
        if self.config.uneven == "pad" and not self._spare:
            self._spare = [spare.copied(result.value)]
        self._shared.padding.note(False)

    def _reached_end(self, run: EpochRun) -> NoReturn:
        if self._run is run and self.gate.held:
            self._cut_short(run)
        if self._run is not run or run.error is not None or not run.exhausted:
            super()._reached_end(run)
        # The workers are done, but until the others end too a state has to be inside the pass.
        with self._shared.position.holding(run.checkpoint(0)):
            try:
                run.is_finished = True
                self._end_workers_pass()
            finally:
                run.is_finished = False
        self._is_out, self._is_midway = True, False
        raise _OutOfBatches

    def _pad(self) -> Any:
        """The next padding batch, or the end of the pass."""
        run, shared, gate, started = self._get_ready(), self._shared, self.gate, time.monotonic()
        step = gate.steps + 1
        try:
            has_step = gate.agreement.goes_on_without(step)
            if has_step and not self._has_spare:
                self._find_spare(run)
            kept = self._spare
            has_step = has_step and gate.agreement.admits(step, 0)
        except BaseException as error:
            self._is_midway = is_interrupt(error) and not gate.agreement.is_waiting
            self._failed_to_get(error)
            raise
        if self._run is run:
            shared.position.follow(run)
        if not (has_step and kept):
            self._finish(run)
        batch, progress = spare.copied(kept[0]), run.after_padding()
        shared.padding.note(True)
        shared.stats.waited(started, time.monotonic())
        shared.stats.batches += 1
        run.progress = progress  # last, with no call after it: see `stoker.interrupts`
        return batch

    def _find_spare(self, run: EpochRun) -> None:
        """A resumed pass has not seen the first batch of its epoch. Failing that one, any other will do."""
        position, cause = self._shared.position, None
        if run.start.progress.batches:
            position.follow(run)
            present = position.checkpoint(lambda: self.config, is_over=False)[0]
            with position.holding(present):
                loaded, cause = spare.load_again(self._shared, run, present)
            self._spare = loaded or self._spare
        if not self._spare:
            raise self.gate.agreement.failure(
                f'With uneven="pad", rank {dist.get_rank()} has to repeat a batch of its own, and has no '
                'batch at all in this epoch. Give every rank some data, or use uneven="keep".'
            ) from cause
        self._has_spare = True

    def _cut_short(self, run: EpochRun) -> NoReturn:
        """End the pass before this rank's batches do."""
        config, gate = self.config, self.gate
        self._leave()
        self._shared.position.follow(run)
        if gate.agreement.has_run_out and _keeps_place(config):
            try:
                run.discard(gate.rest(max(_LEAST_DISCARDED, run.progress.batches)))
            except Exception as error:
                self._failed_to_get(error)
                raise
            run.is_finished = gate.held is None
        if config.rewinds and not run.is_finished:
            run.drained = None
        gate.held = None
        self._end_workers_pass()
        if self._pool.stage:
            self._pool.stage.restore(run.progress.transform)
        if not (config.workers or run.drained) and config.saves_dataset and not config.avoids_own_state:
            with global_rng.preserved():
                self._pool.rewind(run)  # the held batch belongs to the next pass
        self._finish(run)

    def _finish(self, run: EpochRun) -> NoReturn:
        self._leave()
        self._shared.padding.clear()
        if self._run is run:
            run.is_finished, self._state, self._run, self._is_midway = True, State.IDLE, None, False
        super()._reached_end(run)


def _keeps_place(config: Config) -> bool:
    """The next pass would go on with what this one leaves unread, and so be as short as that."""
    if not config.is_iterable:
        return config.source.is_stateful and not config.source.is_indexed
    outlives_pass = config.persistent or not config.uses_processes
    return outlives_pass and config.is_stateful and not hugging_face.is_stream(config.dataset)


class EvenPass:
    """What `iter(loader)` returns in the place of an `EvenIterator`. Dropping it leaves the pass.

    The iterator itself would not do, since a loader with persistent workers holds on to it.
    """

    def __init__(self, iterator: EvenIterator) -> None:
        self._iterator, self._finalizer = iterator, Finalizer(iterator.gate.leave)

    def __iter__(self) -> EvenPass:
        return self

    def __len__(self) -> int:
        return len(self._iterator)

    def __getstate__(self) -> NoReturn:
        self._iterator.__getstate__()

    @property
    def is_running(self) -> bool:
        return self._iterator.is_running

    def __next__(self) -> Any:
        try:
            return self._iterator.__next__()
        except BaseException:
            del self  # or the error's traceback would keep this rank in the pass
            raise
