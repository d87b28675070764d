"""What the consumer has received, from one pass to the next. Only `Passes.next` moves the position."""

from __future__ import annotations

import logging
import secrets
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stoker.engine.background import Deadline
from stoker.errors import mismatch
from stoker.observe.counters import ConsumerCounters
from stoker.pipeline.chain import Chain, Key, Run
from stoker.pipeline.readers import replay_mismatch
from stoker.pipeline.source import is_front_door
from stoker.pipeline.stage import Position
from stoker.pipeline.state import Saved, cannot_resume, complain, from_state, layers, to_state

logger = logging.getLogger("stoker")

STOP_SECONDS = 0.5  # how long a pass that ends without close() is waited for
_PATIENCE_SECONDS = 5.0


class Passes:
    """Nothing here, and no thread, holds the pipeline or its iterator, so dropping those can stop it all."""

    def __init__(self, chain: Chain, seed: int | None) -> None:
        self.chain, self.consumer = chain, ConsumerCounters()
        self.seed = seed
        self._noise = secrets.randbits(63) if seed is None else seed
        self.number = 0  # of the latest pass
        self.is_open = False  # its iterator may still give items
        self._run: Run | None = None  # kept until all of it has stopped
        self._epoch, self._received = 0, 0
        self._source_epoch: int | None = None
        self._position: Position | None = None  # None: the start, with all objects as they now are
        self._resumes = False  # the next run goes on from `_position`
        self._at_end: Position | None = None  # stands in for None once the source may be closed
        self._next_epoch: int | None = None  # set in the middle of a pass
        self._strict = True
        self._must_catch_up = False

    @property
    def _key(self) -> Key:
        return self._noise, self._epoch

    def begin(self) -> None:
        self._halt()
        self.number, self.is_open = self.number + 1, False
        if self._next_epoch is not None:
            self.set_epoch(self._next_epoch)
        elif self._position is not None and not self._resumes:
            self._start_over(self._epoch + 1)
        self._start()
        self.is_open = True
        self.consumer.pass_started()

    def next(self) -> Any:
        started = time.monotonic()
        if not self.is_open:
            raise StopIteration
        run = None
        try:
            run = self._run or self._start()
            if self._must_catch_up:
                self._catch_up(run)
            value, _, position = run.last.next()
        except BaseException as error:
            if run and run.is_stopped and isinstance(error, Exception):
                raise StopIteration from None
            self.stop(STOP_SECONDS)
            if isinstance(error, StopIteration):
                self._finish()
            else:
                self.consumer.errors += 1
            raise
        if run.is_stopped:
            raise StopIteration
        self._position, self._resumes = position, False
        self._received += 1
        self.consumer.batches += 1
        self.consumer.waited(started, time.monotonic())
        return value

    def stop(self, timeout: float | None) -> bool:
        """End the latest pass."""
        self.is_open, run = False, self._run
        if run is None:
            return True
        run.interrupt()
        if not run.join(Deadline(timeout)):
            return False
        self._run = None if self._run is run else self._run
        return True

    def close(self, timeout: float | None) -> bool:
        deadline, run, source = Deadline(timeout), self._run, self.chain.source
        if self._position is None and self._at_end is None:
            with suppress(Exception):  # its owner may have closed the source; state_dict() then says why
                self._at_end = self.chain.fresh(self._key)
        reader_closes = run is not None and run.reader.close_source_too()
        if run is not None:
            run.interrupt()
        # Closing a loader or a pipeline is also what frees a thread that waits inside it.
        stopped = source.close(deadline) if is_front_door(source.value) or not reader_closes else True
        return stopped & self.stop(deadline.left()) & self.chain.close(deadline)

    def dropped(self) -> None:
        self.stop(STOP_SECONDS)
        self.chain.close(Deadline(STOP_SECONDS))

    def state_dict(self) -> dict[str, Any]:
        chain = self.chain
        if obstacle := chain.obstacle:
            raise cannot_resume(obstacle)
        position = self._position or self._at_end or chain.fresh(self._key)
        source_epoch = self._source_epoch if self._position else chain.source.present_epoch()
        noise = self._noise if chain.signature else 0
        progress = (self._epoch, source_epoch, self._received, position)
        return to_state(Saved(chain.source.kind, chain.signature, self.seed, noise, *progress))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> None:
        saved, chain, source = from_state(state, strict), self.chain, self.chain.source
        at_source = layers(saved.position)[0]
        if saved.source != source.kind:
            complain(mismatch("the kind of source", saved.source, source.kind), strict)
        elif source.is_sequence and at_source[1] and at_source[2] != len(source.value):
            complain(mismatch("the source's length", at_source[2], len(source.value)), strict)
        if saved.steps != chain.signature:
            complain(mismatch("the chain of stages", saved.steps, chain.signature), strict)
        if saved.seed != self.seed:
            complain(mismatch("the seed", saved.seed, self.seed), strict)
        if self._only_reads_ahead() and not self._received:
            self._must_catch_up = True
        else:
            self._halt()
        if source.is_sequence or saved.source != source.kind:
            check = len(source.value) if source.is_sequence else 0
            at_source = (None, at_source[1], check, *at_source[3:])
        position = at_source
        if saved.steps == chain.signature:
            for layer in layers(saved.position)[1:]:
                position = (position, *layer[1:])
        else:
            position = chain.fresh(self._key, at_source)
        if self.seed is None and saved.seed is None:
            self._noise = saved.noise
        self._epoch, self._source_epoch, self._received = saved.epoch, saved.source_epoch, saved.received
        self._position, self._resumes, self._strict, self._next_epoch = position, True, strict, None

    def set_epoch(self, epoch: int) -> None:
        if self._position is not None and not self._resumes and self.is_open:
            self._next_epoch = epoch
            return
        self._next_epoch = None
        is_loaded_midway = self._resumes and self._received > 0
        if is_loaded_midway and epoch == self._epoch:
            return
        if is_loaded_midway and self._has_remainder():
            warnings.warn(
                f"set_epoch({epoch}) discards the rest of epoch {self._epoch} from the loaded state.",
                stacklevel=3,
            )
        if self._only_reads_ahead() and self._resumes and not hasattr(self.chain.source.value, "set_epoch"):
            self._epoch, self._received, self._must_catch_up = epoch, 0, False
            self._position = self.chain.fresh(self._key)
            return
        self._halt()
        self._start_over(epoch)
        self.chain.source.set_epoch(epoch)

    def _start(self) -> Run:
        source = self.chain.source
        if self._position is not None and self._source_epoch is not None:
            source.set_epoch(self._source_epoch)
        self._run, self._position = self.chain.open(self._key, self._position, self._strict)
        self._source_epoch, self._resumes, self._at_end = source.present_epoch(), True, None
        return self._run

    def _start_over(self, epoch: int) -> None:
        """Undo the reading ahead, and leave the objects ready for a pass from the start."""
        position = self._position
        if position is not None:
            if not self._received:
                self.chain.source.load(layers(position)[0][3], self._strict)
            self.chain.restore(self._key, position, abandon=self._received > 0)
        self._epoch, self._received, self._position, self._resumes = epoch, 0, None, False
        self._at_end = None

    def _finish(self) -> None:
        self._epoch, self._received, self._position, self._resumes = self._epoch + 1, 0, None, False
        source = self.chain.source
        source.needs_closing &= source.may_be_own_iterator  # any other may serve the next pipeline
        if self._next_epoch is not None:
            self.set_epoch(self._next_epoch)

    def _halt(self) -> None:
        """Stop the present run for good, before another touches the same objects."""
        run, was_open = self._run, self.is_open
        if run is not None:
            run.reader.keeps_source = True
            if not self.stop(_PATIENCE_SECONDS):
                logger.warning("The pipeline is waiting for its last pass to leave the source or a function.")
                self.stop(None)
        self.is_open, self._must_catch_up = was_open, False

    def _only_reads_ahead(self) -> bool:
        """A one-shot source cannot restart, but with no stage that changes items it need not."""
        chain = self.chain
        return self.is_open and self._run is not None and chain.source.is_one_shot and not chain.signature

    def _catch_up(self, run: Run) -> None:
        assert self._position is not None
        count, saved_digest = self._position[1:3]
        self._must_catch_up, digest = False, 0
        if count:
            logger.warning("The source has no state to restore, so its first %d items are skipped.", count)
        for number in range(count):
            try:
                digest = run.last.next()[2][2]
            except StopIteration:
                if not run.is_stopped:
                    what = "the number of items in the replayed source"
                    complain(mismatch(what, count, number), self._strict)
                raise
        if digest != saved_digest:
            complain(replay_mismatch(saved_digest, digest), self._strict)

    def _has_remainder(self) -> bool:
        with suppress(TypeError):
            return self._received < self.chain.length()
        return True
