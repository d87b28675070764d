"""One pipeline's passes: what the consumer has received, and where the next pass starts.

                      iter()                       break, close, an error
    BETWEEN ----------------------> RUNNING -------------------------------> LEFT
       ^  <------------------------   ^                                       |
       |     the end of the items     | the first item                        |
       |                           RESUMING <------------> LOADED             |
       |                                    iter() / break    ^               |
       |                                       load_state_dict, from any      |
       '------------------ iter() or set_epoch: the next epoch ---------------'

Nothing here, and no thread, holds the pipeline or its iterator, so dropping those can stop it all.
"""

from __future__ import annotations

import logging
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from stoker import global_rng
from stoker.call_context import derive
from stoker.checks import raise_or_warn, warn_user
from stoker.diagnostics.counters import ConsumerCounters
from stoker.errors import StateMismatch, StokerError, mismatch
from stoker.interrupts import is_interrupt
from stoker.pipeline.chain import Chain, OpenChain
from stoker.pipeline.snapshots import peek_rng_states
from stoker.pipeline.source_stage import SourceStage, wait_for_rewind
from stoker.pipeline.stage import PassContext, attempt
from stoker.resources import Deadline
from stoker.state import pipeline_format as stored
from stoker.state.pipeline_format import Position, SavedPipeline, SourcePosition, SourceSnapshot
from stoker.state.progress import InnerStates
from stoker.state.serialize import Serialized, damaged

logger = logging.getLogger("stoker")

STOP_SECONDS = 0.5  # how long a pass that ends without close() is waited for
_PATIENCE_SECONDS = 5.0


class PassState(Enum):
    """Where a pipeline stands. The diagram is at the top of this file."""

    BETWEEN = auto()  # the next pass starts afresh, with the user's objects as they are then
    LOADED = auto()  # the next pass goes on from the position
    RESUMING = auto()  # a pass is open at that position, and has given nothing yet
    RUNNING = auto()
    LEFT = auto()  # a pass ended early: a saved state goes on with it, and iter() starts the next


# Looking up a member on the class would cost each item 0.1 microseconds.
BETWEEN, LOADED, RESUMING, RUNNING, LEFT = PassState


@dataclass(slots=True)
class Progress:
    """How far an epoch has got. It is replaced as a whole, so a signal handler never saves half a change."""

    epoch: int
    position: Position | None = None  # after the last item received; None between passes
    received: int = 0
    source_epoch: int | None = None
    first_draws: dict[str, Serialized] = field(default_factory=dict)  # the stages add to it
    strict: bool = True
    is_reading: bool = False  # still set after an interrupt, which may have lost an item on its way


class PassToken:
    """An iterator's right to the items of a pass."""

    has_ended = False


class PipelineRunner:
    """The state machine of one pipeline."""

    def __init__(self, chain: Chain, seed: int | None) -> None:
        self.chain, self.seed, self.consumer = chain, seed, ConsumerCounters()
        self._base_seed = secrets.randbits(63) if seed is None else seed
        self._rng_seeds: tuple[int, ...] = ()  # fixed by the first pass, or by a loaded state
        self._state, self._progress = BETWEEN, Progress(0)
        self._token = PassToken()  # the latest iterator's, which outlives a load_state_dict or set_epoch
        self._running: OpenChain | None = None  # kept until all of it has stopped
        self._next_epoch: int | None = None  # set in the middle of a pass
        self._position_at_close: Position | None = None  # between passes, since the source is then closed
        self._epochs_at_load: InnerStates | None = None  # the source's, until a pass goes on from the state
        self._has_warned = False
        self._pid = os.getpid()

    def begin(self, *, is_late: bool = False) -> PassToken:
        """Start a pass, and end the one before. One that `is_late` waits for `open_late` or a `read`."""
        token = self._token = PassToken()
        self._halt()
        if self._next_epoch is not None:
            self.set_epoch(self._next_epoch)
        elif self._state is LEFT:
            self._start_over(self._progress.epoch + (self._progress.received > 0))
        if not is_late:
            self._open()
        self.consumer.pass_started()
        return token

    def open_late(self, token: PassToken) -> None:
        if self._state is BETWEEN and not token.has_ended:
            self._open()

    def read(self, token: PassToken) -> tuple[Any, Position, Progress]:
        """The next value. The caller records its position in the progress, as the last thing that it does."""
        started, running = time.monotonic(), self._running
        # This comes first, since `stop` on another thread ends the token and then the stages.
        is_sound = running is not None and running.is_usable() and not self._progress.is_reading
        if token.has_ended:
            raise StopIteration
        if token is not self._token:
            token.has_ended = True
            raise StokerError("A pipeline runs one pass at a time, and a later iter() ended this one.")
        try:
            if not (running and is_sound):
                running = None
                running = self._reopen()
            progress = self._progress
            progress.is_reading = True
            value, _, position = next(running.items)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or (isinstance(error, Exception) and is_interrupt(error)):
                raise
            if running and running.is_stopped and isinstance(error, Exception):
                raise StopIteration from None
            self._end_with(error, token)
            raise
        if running.is_stopped:
            raise StopIteration
        if self._state is RESUMING or not progress.received:
            self._state, self.chain.source.unread = RUNNING, None
        self.consumer.batches += 1
        self.consumer.waited(started, time.monotonic())
        return value, position, progress

    def stop(self, timeout: float | None, token: PassToken | None = None) -> bool:
        """End the latest pass, if it is this token's. True once none of it runs."""
        token = token or self._token
        token.has_ended = True
        return token is not self._token or self._leave(timeout)

    def close(self, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        self._notice_fork()
        if self._progress.position is None and self._position_at_close is None:
            with suppress(Exception):  # its owner may have closed the source; state_dict() then says why
                self._position_at_close = self._position_between_passes()
        if running := self._running:
            running.source_stage.closes_source = True
        stopped = [
            self.stop(deadline.left()),
            self.chain.close(deadline.left()),
            bool(running) or self.chain.source.close(deadline.left()),
        ]
        return all(stopped)

    def dropped(self) -> None:
        self.stop(STOP_SECONDS)
        self.chain.close(STOP_SECONDS)

    def state_dict(self) -> dict[str, Any]:
        chain, source, progress = self.chain, self.chain.source, self._progress
        position, received = progress.position, progress.received
        if obstacle := chain.obstacle:
            raise stored.cannot_resume(obstacle)
        saved = SavedPipeline(
            source=source.kind,
            length=len(source.value) if source.is_sequence else None,
            layout=source.shard_layout(),
            steps=chain.signature,
            seed=self.seed,
            base_seed=self._base_seed if chain.signature or source.is_sequence else 0,
            epoch=progress.epoch,
            source_epoch=progress.source_epoch if position else source.present_epoch(),
            received=received,
            position=position or self._position_at_close or self._position_between_passes(),
            first_draws=dict(progress.first_draws),
            rng_seeds=self._present_rng_seeds(),
            world_size=stored.rank_and_world_size()[1],
        )
        reasons = source.state.contents.unrepeatable
        if reasons and received and not self._has_warned and stored.layers(saved.position)[0].first:
            self._has_warned = True
            warn_user(
                "The source will not give the same items again, so a resume inside an epoch will raise "
                f"StateMismatch: {reasons[0]}. Or give it state_dict and load_state_dict."
            )
        return stored.to_state(saved)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> None:
        chain, source = self.chain, self.chain.source
        try:
            rank, saved = stored.from_state(state, source.may_be_own_iterator)
            if saved.steps == chain.signature and not chain.fits(saved.position):
                raise damaged("the position", stored.layers(saved.position), "one for each stage")
        except StateMismatch as error:
            raise_or_warn(error, strict)
            return
        for problem in self._mismatches(rank, saved):
            raise_or_warn(problem, strict)
        at_source, *later = stored.nested(saved.position)
        if at_source == SourcePosition(0, SourceSnapshot()) and self._renumber(saved.epoch):
            return
        self._halt(may_be_inside=True, rewinds=False)
        if saved.source != source.kind:
            at_source = SourcePosition(at_source.count, SourceSnapshot(), None)
        position = at_source if saved.steps == chain.signature else chain.first_position(at_source)
        for layer in later if saved.steps == chain.signature else ():
            position = replace(layer, upstream=position)
        if self.seed is None and saved.seed is None:
            self._base_seed, self._rng_seeds = saved.base_seed, saved.rng_seeds
        progress = Progress(
            saved.epoch, position, saved.received, saved.source_epoch, saved.first_draws, strict
        )
        self._state, self._progress, self._next_epoch = LOADED, progress, None
        self._epochs_at_load = source.state.epochs()

    def set_epoch(self, epoch: int) -> None:
        progress = self._progress
        if self._state is RUNNING and progress.received:
            self._next_epoch = epoch
            return
        self._next_epoch = None
        if self._state in (LOADED, RESUMING) and progress.received:
            if epoch == progress.epoch:
                return
            self._finish_loaded_epoch(f"set_epoch({epoch})")
        if not self._renumber(epoch):
            self._halt(may_be_inside=not self.chain.source.has_epoch)
            self._start_over(epoch)
            self.chain.source.set_epoch(epoch)

    def _renumber(self, epoch: int) -> bool:
        """Keep a pass that has only read ahead, if its epoch changes nothing. A restart could lose items."""
        source, running = self.chain.source, self._running
        is_unused = self._state is RUNNING and not self._progress.received and running and running.is_usable()
        if not is_unused or self.chain.signature or source.has_epoch or source.kind != "stream":
            return False
        self._progress.epoch, self._next_epoch = epoch, None
        return True

    def _follow_source_epoch(self) -> None:
        """Leave a loaded epoch if the program has set another on a sampler or a dataset."""
        source, progress, at_load = self.chain.source, self._progress, self._epochs_at_load
        self._epochs_at_load = None
        if at_load is None or progress.position is None:
            return
        if chosen := source.epochs_set_since(at_load, stored.layers(progress.position)[0]):
            self._finish_loaded_epoch("Setting another epoch on the source")
            source.set_epoch(progress.source_epoch)
            self._start_over(progress.epoch + (progress.received > 0))
            source.state.restore_epochs(chosen)

    def _position_between_passes(self) -> Position:
        self.chain.look()
        return self.chain.first_position()

    def _mismatches(self, rank: str, saved: SavedPipeline) -> list[StateMismatch]:
        chain, source, (own_rank, world_size) = self.chain, self.chain.source, stored.rank_and_world_size()
        compared: list[tuple[str, object, object, str]] = [
            ("the rank", rank, str(own_rank), "Each rank saves its own."),
            ("the world size", saved.world_size, world_size, ""),
            ("the kind of source", saved.source, source.kind, ""),
            ("the chain of stages", saved.steps, chain.signature, ""),
            ("the seed", saved.seed, self.seed, ""),
        ]
        if source.is_sequence and saved.length is not None and stored.layers(saved.position)[0].count:
            compared.append(("the source's length", saved.length, len(source.value), ""))
        # A loader can spread the rest of an epoch over other ranks, but only if all had read equally far.
        is_uneven = any(spec.replays or spec.name == "filter" for spec in chain.specs)
        if is_uneven and saved.received and saved.layout is not None:
            advice = "Inside an epoch, these stages can go on only with the same shard."
            compared.append(("the source's shard", saved.layout, source.shard_layout(), advice))
        return [mismatch(what, old, new, advice) for what, old, new, advice in compared if old != new]

    def _open(self) -> OpenChain:
        """From BETWEEN or LOADED. The position is recorded before anything moves."""
        chain, source = self.chain, self.chain.source
        wait_for_rewind(source)
        chain.look()
        self._follow_source_epoch()
        progress = self._progress
        start, is_resumed = progress.position or chain.first_position(), progress.position is not None
        if not is_resumed:
            progress = Progress(progress.epoch, start, 0, source.present_epoch())
        self._progress, self._position_at_close, progress.is_reading = progress, None, False
        self._state = RESUMING if is_resumed else RUNNING
        current, at_source = self._begin_stages(), stored.layers(start)[0]
        if source.is_one_shot and not chain.signature and not source.is_touched:
            source.unread = []
        running = self._running = OpenChain(SourceStage(source, at_source, chain.source_context), current)
        try:
            chain.build(running, start)
            if is_resumed:
                if at_source.previous_pass:
                    source.rewind(at_source, progress.strict)
                source.set_epoch(progress.source_epoch)
                chain.restore(start)
            if (opened := running.source_stage.open(is_resumed=is_resumed)) is not at_source:
                progress.position = chain.first_position(opened)
            for part in running.parts:
                part.start()
        except BaseException:
            running.source_stage.keeps_source = True
            self._leave(0)
            running.close(0)
            raise
        finally:
            current.parts = []  # the contexts outlive the pass
        # Another thread or a signal handler may have stopped it before all of it was there.
        if running.is_stopped or self._token.has_ended:
            self._leave(0)
            running.close(STOP_SECONDS)
        return running

    def _begin_stages(self) -> PassContext:
        progress, self._rng_seeds = self._progress, self._present_rng_seeds()
        current = PassContext(
            self._base_seed,
            progress.epoch,
            progress.strict,
            self._rng_seeds,
            progress.first_draws,
            self.chain.limits_read_ahead,
        )
        for context in self.chain.all_contexts:
            context.begin(current)
        return current

    def _present_rng_seeds(self) -> tuple[int, ...]:
        """Each comes from its own generator, so a program that seeds only the one that it uses repeats."""
        if self._rng_seeds or self.seed is not None or not self.chain.source_context.is_replayed:
            return self._rng_seeds
        digests = [derive(state or self._base_seed) for state in peek_rng_states()]
        return tuple(int.from_bytes(digest[:6], "little") for digest in digests)

    def _reopen(self) -> OpenChain:
        """The stages are gone after a load or set_epoch, and may be broken after an interrupt or a fork."""
        if self._running and self._running.is_usable() and self._running.was_waiting:
            return self._running
        self._halt(rewinds=False)
        if self._state is LEFT:
            self._state = LOADED
        return self._open()

    def _end_with(self, error: BaseException, token: PassToken) -> None:
        token.has_ended, running, source = True, self._running, self.chain.source
        if not isinstance(error, StopIteration):
            self.consumer.errors += 1
            self._progress.is_reading = False
            # Where the source itself raised, it is for the source to say what comes next.
            self._leave(STOP_SECONDS, rewinds=not (running and running.source_stage.has_failed))
            return
        self._state, self._progress = BETWEEN, Progress(self._progress.epoch + 1)
        self._leave(STOP_SECONDS)
        source.unread = None
        source.needs_closing &= source.may_be_own_iterator  # any other may serve the next pipeline
        if self._next_epoch is not None:
            self.set_epoch(self._next_epoch)

    def _leave(self, timeout: float | None, *, rewinds: bool = True) -> bool:
        """Stop the stages, and leave the source as if nothing had been read ahead."""
        self._notice_fork()
        running, state, position = self._running, self._state, self._progress.position
        if running and not running.is_stopped and position and rewinds and state is RUNNING:
            running.source_stage.used = stored.reached_in_source(position)
            running.source_stage.reads_ahead = len(running.parts) > 1 or self._progress.is_reading
        if state in (RUNNING, RESUMING):
            self._state = LEFT if state is RUNNING else LOADED
        if running and not running.close(timeout):
            return False
        if self._running is running:
            self._running = None
        return True

    def _halt(self, *, may_be_inside: bool = False, rewinds: bool = True) -> None:
        """Stop the stages for good, before others touch the same objects.

        With `may_be_inside`, a thread that reads ahead in a one-shot iterator is not waited for yet.
        """
        if self._running:
            self._running.source_stage.keeps_source = True
        if may_be_inside and self.chain.source.unread is not None:
            self._leave(0)
        elif not self._leave(_PATIENCE_SECONDS, rewinds=rewinds):
            logger.warning("The pipeline is waiting for its last pass to leave the source or a function.")
            self._leave(None)

    def _start_over(self, epoch: int) -> None:
        """Leave the user's objects ready for a pass from the start."""
        progress = self._progress
        if progress.position is not None:
            if self._state is LOADED:
                self.chain.look()
                self.chain.source.leave_at(stored.reached_in_source(progress.position), progress.strict)
            self._begin_stages()
            self.chain.restore(progress.position, abandon=progress.received > 0, is_left=self._state is LEFT)
        self._state, self._progress, self._position_at_close = BETWEEN, Progress(epoch), None

    def _notice_fork(self) -> None:
        """In a forked child, the threads and workers are the parent's."""
        if self._pid != os.getpid():
            self._pid, self._running, self.chain.source.close_after_pass = os.getpid(), None, None
            for context in self.chain.contexts:
                context.kept = None

    def _finish_loaded_epoch(self, cause: str) -> None:
        """Before another epoch. A state from the last item goes on to the end, as the saved run did."""
        progress, source, length = self._progress, self.chain.source, None
        if not (progress.received and progress.position):
            return
        with suppress(TypeError):
            length = self.chain.length()
        is_last = length is not None and progress.received >= length
        has_moved = source.changes_at_end or stored.function_states(progress.position)
        can_repeat = not (source.is_one_shot or source.state.contents.unrepeatable)
        if (is_last or length is None) and can_repeat and has_moved:
            is_last = self._meets_end()
        if not is_last:
            warn_user(f"{cause} discards the rest of epoch {progress.epoch} from the loaded state.")

    def _meets_end(self) -> bool:
        """Resume for one item. If there is one, the pipeline is LOADED again."""
        self._halt(rewinds=False)
        token, self._token, self._epochs_at_load = self._token, PassToken(), None
        try:
            with global_rng.preserved_if_own():
                _, error = attempt(lambda: next(self._open().items))
                if isinstance(error, StopIteration):
                    self._state, self._progress = BETWEEN, Progress(self._progress.epoch + 1)
                self._halt(rewinds=False)
        finally:
            self._token = token
        return self._state is BETWEEN
