"""Loading batches of an iterable dataset, and finding the same place in it again."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, cast

from stoker.call_context import Context, this_thread
from stoker.errors import StateMismatch, StokerError, WorkerDied, mismatch
from stoker.fetch import digest, hugging_face
from stoker.fetch.job import Outcome, Phase, Seat
from stoker.fetch.recipe import Note, Recipe
from stoker.fetch.runner import LoaderRunner
from stoker.order import generators, spent
from stoker.order.dataset_epoch import put_at, shown_epoch
from stoker.order.generators import GeneratorStates
from stoker.order.lanes import NO_DIGEST, Lane, Snapshot
from stoker.order.stored import Frozen, freeze, is_stateful, thaw

NEXT, SETTLE = 0, 1  # a stream's tasks: load a batch, or end the pass where it stands
_CHEAP_SNAPSHOT_SECONDS = 5e-4
_WORK_A_SNAPSHOT = 20
_END = object()


class StreamRunner(LoaderRunner):
    def __init__(self, recipe: Recipe, seat: Seat) -> None:
        super().__init__(recipe, seat)
        self._iterator: Iterator[Any] = iter(())
        self._count, self._digest, self._drained = 0, NO_DIGEST, False
        self._samples: list[Any] = []
        self._is_fetching = False
        self._snapshot_seconds = self._seconds_since_snapshot = 0.0
        self._warning = ""
        self._holds_loaded_state = False
        self._has_reported_end = False
        self._is_mid_step = False
        self._loaded_start: Frozen | None = None  # a state from between passes, until it is iterated

    def resume(self, *, load: bool) -> None:
        lane = self.setup.lane
        start = lane.snapshot
        self._count, self._digest, self._drained = start.count, start.digest, start.drained
        self._has_reported_end = self._is_mid_step = False
        if not (load and self._borrows_generators) or self._is_unopened(lane):
            self._go_to(lane, load=load)
            return
        with generators.preserved():
            self._go_to(lane, load=True)

    def close(self) -> None:
        self._iterator = iter(())
        self._forget_loaded_state()

    def run(self, payload: int, deaths: int) -> Outcome:
        self.timings = [0.0, 0.0, 0.0]
        if payload == SETTLE:
            self._drained = True
            return Outcome(note=Note(snapshot=self._snapshot(), digest=self._digest, is_empty=True))
        if self._is_mid_step:
            raise StokerError(
                "The stream was interrupted inside a batch, and has lost its place. "
                "Use loader.load_state_dict(loader.state_dict()) and a new iterator to go on."
            )
        snapshot = None
        if self._count == 0 and self._borrows_generators:
            snapshot = Snapshot(generators.capture())
        number, started = self._count, time.monotonic()
        self._is_mid_step = True  # stays so after Ctrl-C
        value, error = self._step(marked=deaths > 0)
        self._is_mid_step = False
        self._seconds_since_snapshot += time.monotonic() - started
        if self._is_snapshot_due(ended=value is _END):
            snapshot = self._snapshot()
        samples, self._samples = len(self._samples), []
        warning, self._warning = self._warning, ""
        fetching, collating, transforming = self.timings
        note = Note(
            samples,
            fetching,
            collating,
            transforming,
            slow=self.take_slow(),
            snapshot=snapshot,
            is_empty=value is _END,
            digest=self._digest,
            warning=warning,
            clues=self.lookout.take(),
        )
        where = f"batch {number} of the stream" if self.seat.own_process else ""
        if error is not None and self._is_fetching:
            where = f"index {number * (self.recipe.batch_size or 1) + samples} of the stream (batch {number})"
        return Outcome(None if value is _END else value, error, note, where)

    @property
    def _borrows_generators(self) -> bool:
        """The stream draws from the trainer's generators, so a replay needs them as they were."""
        return self.recipe.seed is None and not self.seat.own_process and not this_thread.background

    @staticmethod
    def _is_unopened(lane: Lane) -> bool:
        """What `iter(dataset)` draws has yet to be drawn from the trainer's generators."""
        return lane.count == 0 and lane.opening.generators == generators.capture()

    def _go_to(self, lane: Lane, *, load: bool) -> None:
        start = lane.snapshot
        saved = (start.state or lane.opening.state) if load else None
        states = thaw(saved) if saved else {}
        is_midway = start.count > 0 and not start.drained
        self._set_generators(lane.opening.generators, load=load)
        # A dataset that is its own iterator may rewind in __iter__, so it is loaded after that.
        if "dataset" in states and not (is_midway and states.get("is_iterator")):
            self.dataset.load_state_dict(states["dataset"])
            self._holds_loaded_state = True
            self._loaded_start = saved if start.count == 0 or start.drained else None
            if start.count == 0:
                self.pass_on_epoch()  # the state is from the end of the epoch before
        self._iterator = iter(()) if start.drained else self.call(self._context(-1), iter, self.dataset)
        name = "dataset" if states.get("is_iterator") else "iterator"
        if is_midway and name in states:
            cast(Any, self._iterator).load_state_dict(states[name])
        if lane.latest:  # otherwise what `iter` drew stays drawn
            self._set_generators(start.generators, load=load)
        if lane.count > self._count:
            self._replay(lane)

    def _set_generators(self, states: GeneratorStates, *, load: bool) -> None:
        if not self._borrows_generators:
            self.restore_generators(states)
        elif load:
            generators.restore(states)

    def _replay(self, lane: Lane) -> None:
        watch = generators.Watch() if self._borrows_generators else None
        while self._count < lane.count and self._step(marked=False)[0] is not _END:
            pass
        self._samples, self.slow = [], []
        if (self._count, self._digest) == (lane.count, lane.digest):
            return
        # Where the trainer drew between batches, a replay cannot repeat the noise, only the samples.
        shares_noise = bool(watch.changes()) if watch else this_thread.background
        if not (shares_noise and self._count == lane.count and self._digest[0] == lane.digest[0] != 0):
            self._refuse_replay(lane)
        self._count, self._digest = lane.count, lane.digest

    def _refuse_replay(self, lane: Lane) -> None:
        advice = (
            "The dataset did not give the same batches again. Make it repeatable, drawing only from "
            "the global generators or stoker.context().rng, or give it state_dict and load_state_dict."
        )
        stream = f"worker {self.seat.worker_id}'s stream"
        if self._count < lane.count:
            error = mismatch(
                f"the number of batches in the replay of {stream}", lane.count, self._count, advice
            )
        else:
            error = mismatch(f"the digest of the replay of {stream}", lane.digest, self._digest, advice)
        self._refuse(error)

    def _refuse(self, error: StateMismatch) -> None:
        if self.setup.is_replacement:
            raise WorkerDied(f"A worker died, and its stream cannot be replayed exactly. {error}")
        if self.setup.strict:
            raise error
        self._warning = str(error)

    def _step(self, *, marked: bool) -> tuple[Any, Exception | None]:
        """The next batch or error, which both count, or _END."""
        if self._drained:
            return _END, None
        loaded, self._loaded_start = self._loaded_start, None
        value, error = self._first_after_load(loaded, marked) if loaded else self._attempt(marked)
        self._forget_loaded_state()
        if value is not _END:
            self._count += 1
            self._digest = digest.extend(self._digest, value if error is None else type(error).__name__)
        return value, error

    def _attempt(self, marked: bool) -> tuple[Any, Exception | None]:
        context = self._context(self._count)
        try:
            return self.call(context, self._load, context, marked), None
        except Exception as raised:
            self.collator.written.clear()
            return None, raised

    def _first_after_load(self, loaded: Frozen, marked: bool) -> tuple[Any, Exception | None]:
        """The state may stand at the end of the pass before: see `spent`."""
        opening = self.setup.lane.opening
        before, draws, epoch = self._state(), generators.capture(), shown_epoch(self.dataset)
        outcome = self._attempt(marked)
        if outcome[0] is not _END or self._samples:
            return outcome
        if self.seat.own_process or epoch is None:
            epoch = self.setup.dataset_epoch
        put_at(self.dataset, epoch)  # the dataset may have taken the loaded one only now
        problem = spent.trace_of_empty_pass("the dataset", [loaded, before], self._state())
        self._set_generators(opening.generators, load=True)
        self._iterator = self.call(self._context(-1), iter, self.dataset)
        if self.seat.own_process or not this_thread.background:
            generators.restore(draws)
        outcome = self._attempt(marked)
        if problem and outcome[0] is not _END and not opening.is_cut:
            self._refuse(problem)
        return outcome

    def _load(self, context: Context, marked: bool) -> Any:
        recipe, started = self.recipe, self.board.enter(Phase.FETCHING)
        size = (recipe.batch_size or 1) if recipe.is_batched else 1
        samples = self._samples = []
        self._is_fetching = True
        context.at("sample", samples.__len__)
        if marked or self.is_timing or recipe.sample_timeout:
            self._read_marked(samples, size)
        else:
            samples.extend(islice(self._iterator, size))
        self._is_fetching, self._drained = False, len(samples) < size
        started = self.fetched(started, len(samples))
        if not samples or (self._drained and recipe.drop_last):
            self.collator.written.clear()
            return _END
        return self.finish(samples if recipe.is_batched else samples[0], context, started)

    def _read_marked(self, samples: list[Any], size: int) -> None:
        columns = None
        for slot in range(size):
            started = self.board.sample(slot)
            sample = next(self._iterator, _END)
            if sample is _END:
                return
            self.timed(slot, time.monotonic() - started)
            if slot == 0:
                columns = self.columns(sample, size)
            samples.append(columns.write(sample) if columns else sample)

    def _context(self, number: int) -> Context:
        return self.context(number, "stream", self.seat.worker_id)

    def _forget_loaded_state(self) -> None:
        if self._holds_loaded_state:
            self._holds_loaded_state = False
            hugging_face.forget_loaded_state(self.dataset)

    def _is_snapshot_due(self, *, ended: bool) -> bool:
        every = self.recipe.snapshot_every
        if ended:
            is_first, self._has_reported_end = not self._has_reported_end, True
            return is_first
        if every is None or not (is_stateful(self.dataset) or is_stateful(self._iterator)):
            return False
        if isinstance(every, int):
            return self._count % every == 0
        if self._drained:
            return True
        cost = self._snapshot_seconds
        return cost < _CHEAP_SNAPSHOT_SECONDS or self._seconds_since_snapshot > _WORK_A_SNAPSHOT * cost

    def _snapshot(self) -> Snapshot:
        started = time.monotonic()
        moved = generators.capture() if self._borrows_generators else self.moved_generators()
        snapshot = Snapshot(moved, self._state(), self._count, self._digest, self._drained)
        self._snapshot_seconds, self._seconds_since_snapshot = time.monotonic() - started, 0.0
        return snapshot

    def _state(self) -> Frozen | None:
        if self.recipe.snapshot_every is None or (self._drained and hugging_face.is_stream(self.dataset)):
            return None  # each pass of a Hugging Face stream starts anew
        if self._drained and self._loaded_start:
            return self._loaded_start  # the dataset has not been iterated since, and may not show it
        states: dict[str, Any] = {}
        if is_stateful(self.dataset):
            states = {"dataset": self.dataset.state_dict(), "is_iterator": self._iterator is self.dataset}
        if self._iterator is not self.dataset and is_stateful(self._iterator):
            states["iterator"] = self._iterator.state_dict()  # type: ignore[attr-defined]
        return freeze(states) if states else None
