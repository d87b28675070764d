"""Loading batches of an iterable dataset, and finding the same place in it again."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.call_context import Context, this_thread
from stoker.collate.columns import writer_for
from stoker.engine.protocol import Result, WorkerEnv
from stoker.engine.status import Phase
from stoker.errors import StateMismatch, WorkerDied
from stoker.fetch.batch import is_for_trainer
from stoker.fetch.messages import STOP, BatchMeta, WorkerConfig
from stoker.fetch.runner import LoaderRunner
from stoker.global_rng import RngStates
from stoker.state import digest as digests
from stoker.state.progress import Snapshot, WorkerState
from stoker.state.resumable import END, Resumable, items_of
from stoker.state.serialize import Serialized, deserialize, serialize
from stoker.state.user_states import restore_epoch, shown_epoch, state_if_opened

_CHEAP_SNAPSHOT_SECONDS = 5e-4
_WORK_A_SNAPSHOT = 20


class _Stream(Resumable):
    """One worker's pass over an iterable dataset. An item is a batch, or None with `error` set."""

    unit = "batches"
    advice = (
        "Make it repeatable, drawing only from stoker.context().rng or, in worker processes or with seed=, "
        "from the global generators. Or give it state_dict and load_state_dict."
    )

    def __init__(self, runner: LoaderRunner, opening: Snapshot) -> None:
        name = f"worker {runner.env.worker_id}'s stream" if runner.env.num_workers > 1 else "the stream"
        super().__init__(runner.dataset, "dataset", name, strict=runner.epoch.strict)
        self._runner, self._opening = runner, opening
        self._size = (runner.config.batch_size or 1) if runner.config.is_batched else 1
        self.follows_cut_pass = opening.is_cut
        self.samples: list[Any] = []  # of the latest batch
        self.error: Exception | None = None
        self.is_fetching = self.is_suspect = False
        self.warning = ""
        self.trainers: RngStates | None = None  # its generators, while the saved ones stand in for them
        self.is_between_passes = False  # a state that is loaded is from the end of the pass before
        self.draws: dict[int, Serialized] = {}  # for a replay: see `WorkerState.draws`
        self._draws_after_iter: RngStates = {}

    def read(self) -> Any:
        runner, self.error = self._runner, None
        if self.draws and self.count in self.draws:
            self.set_generators(deserialize(self.draws[self.count]))
        context = runner.context(self.count, "stream", runner.env.worker_id)
        try:
            return runner.call(context, self._load_batch, context)
        except Exception as error:
            if not runner.env.own_process and is_for_trainer(error):
                raise
            runner.collator.discard()
            self.error = error
            if isinstance(error, StopIteration):  # as in `iterate`
                self.error = RuntimeError("collate_fn or batch_transform raised StopIteration.")
                self.error.__cause__ = error
            return None

    def iterate(self) -> Any:
        runner = self._runner
        if self.is_between_passes and not self._draws_after_iter:
            runner.pass_on_epoch()
        try:
            iterator = runner.call(runner.context(-1, "stream", runner.env.worker_id), iter, self.source)
        except StopIteration:  # in the trainer it would end the loop, and lose the other workers' batches
            iterator, self.warning = iter(()), f"iter(dataset) raised StopIteration, so {self.name} is empty."
        global_rng.restore(self._draws_after_iter)
        return iterator

    def load(self, target: Any, state: Any) -> None:
        if self.trainers is None:
            target.load_state_dict(state)
            return
        # A state may hold one of the global generators. What its own code does to those has to last.
        saved = global_rng.capture()
        global_rng.restore(self.trainers)
        target.load_state_dict(state)
        loaded = global_rng.capture()
        self.trainers = {name: before for name, before in self.trainers.items() if loaded[name] == before}
        global_rng.restore({name: saved[name] for name in self.trainers})

    def extend_digest(self, item: Any) -> digests.Digest:
        if self._runner.encodes:
            item = self._runner.collator.peek(item)
        return digests.extend(self.digest, item if self.error is None else type(self.error).__name__)

    def confirm(self, count: int, digest: digests.Digest) -> None:
        # Version 1 recorded no draws, so a stream on the trainer's generators may give other floats.
        is_old = isinstance(digest, tuple) and not self._runner.env.own_process
        if is_old and self.digest != digest and self.digest[0] == digest[0] != 0:  # type: ignore[index]
            self.warning = "This state of format version 1 was replayed with other floating-point values."
            self.digest = digest
        super().confirm(count, digest)

    def refuse(self, problem: StateMismatch) -> None:
        epoch = self._runner.epoch
        if epoch.is_rewind:
            return
        if epoch.is_replacement:
            raise WorkerDied(f"A worker died, and its stream cannot be replayed exactly. {problem}")
        if self.strict:
            raise problem
        self.warning = f"{problem} The resume is not exact."

    def prepare_to_reopen(self) -> Callable[[], None]:
        runner, draws, epoch = self._runner, global_rng.capture(), shown_epoch(self.source)

        def undo() -> None:
            is_shown = epoch is not None and not runner.env.own_process
            restore_epoch(self.source, epoch if is_shown else runner.epoch.dataset_epoch)
            self.set_generators(self._opening.generators)
            self.is_between_passes = False
            if runner.env.own_process or not this_thread.background:
                self._draws_after_iter = draws

        return undo

    def set_generators(self, states: RngStates) -> None:
        if not self._runner.randomness.is_trainers:
            self._runner.randomness.restore(states)
        else:
            global_rng.restore({name: states[name] for name in states if name in (self.trainers or states)})

    def _load_batch(self, context: Context) -> Any:
        runner, size = self._runner, self._size
        started, probe = runner.status.enter(Phase.FETCHING), runner.probe
        samples = self.samples = []
        self.is_fetching, runner.status.find_slot = True, samples.__len__
        context.slot = samples.__len__
        is_marked = self.is_suspect or probe.times_samples
        remaining = islice(self._marked() if is_marked else items_of(self.iterator), size)
        for first in remaining:
            writer = (
                writer_for(first, size, runner.collator) if runner.has_stock_collate and size > 1 else None
            )
            if writer:
                first = writer.write(first)  # frees the original, so that the next reuses its memory
            samples.append(first)
            samples.extend(map(writer.write, remaining) if writer else remaining)  # it grows as it goes
            self.maybe_exhausted = ()
        self.is_fetching, self.ended, runner.status.find_slot = False, len(samples) < size, None
        if probe.tally:
            probe.tally.read(samples, is_last=self.ended)
        if not samples or (self.ended and runner.config.drop_last):
            runner.collator.discard()
            runner.fetch_seconds = time.monotonic() - started
            return END
        return runner.finish(samples if runner.config.is_batched else samples[0], context, started)

    def _marked(self) -> Any:
        status, probe = self._runner.status, self._runner.probe
        while True:
            started = status.sample(len(self.samples))
            loaded = [next(self.iterator, END)]
            if loaded[0] is END:
                return
            probe.timed(len(self.samples), time.monotonic() - started)
            yield loaded.pop()  # a variable would keep the sample while the next is loaded


class StreamRunner(LoaderRunner):
    """Reads one worker's copy of an iterable dataset, and decides when to take a snapshot of it."""

    def __init__(self, config: WorkerConfig, env: WorkerEnv) -> None:
        super().__init__(config, env)
        self._stream: _Stream | None = None
        self._unused_load: Serialized | None = None  # the dataset was given it, and has not been read since
        self._snapshot_seconds = self._seconds_since_snapshot = 0.0
        self._has_reported_end = self._has_state = False

    def go_to(self, state: WorkerState, *, load: bool) -> None:
        self.close()
        start, stream = state.snapshot, _Stream(self, state.opening)
        self._stream, self._has_reported_end = stream, False
        stream.count, stream.digest, stream.ended = start.count, start.digest, start.ended
        saved = (start.state or state.opening.state) if load else None
        is_midway = start.count > 0 and not start.ended
        stream.is_between_passes = saved is not None and start.count == 0
        self._unused_load = None if is_midway else saved or self._unused_load
        # A pass that was left on its last batch, and rewound, has not met its end either.
        was_rewound = self.config.rewinds and state.opening.is_cut and start.count == 0
        earlier = self._unused_load or (state.opening.state if was_rewound else None)
        stream.maybe_exhausted = (earlier,) if earlier else ()
        is_trainers = self.randomness.is_trainers
        # A pass that has not begun has yet to draw for `iter(dataset)` from the trainer's generators.
        if is_trainers and load and (state.batches or state.opening.generators != global_rng.capture()):
            stream.trainers = global_rng.capture()
        try:
            if load or not is_trainers:
                stream.set_generators(state.opening.generators)
            stream.open(saved, is_midway=is_midway)
            if state.latest:  # otherwise what `iter` drew stays drawn
                stream.set_generators(start.generators)
            if state.batches > stream.count:
                stream.draws = dict(state.draws or ())
                for _ in stream.replay(state.batches, state.digest):
                    self._unused_load = None
            elif (
                self.epoch.is_rewind
                and not state.batches
                and saved
                and state_if_opened(self.dataset) != saved
            ):
                stream.next()  # it applies a load only when read, and this one is not for the next pass
                self._unused_load = None
        finally:
            global_rng.restore(stream.trainers or {})
            stream.trainers, stream.samples, stream.draws = None, [], {}
        self.probe.forget_slow()
        self._has_state = self.config.snapshot_every is not None and stream.has_state

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def run(self, payload: int, deaths: int) -> Result:
        stream = self._stream
        assert stream is not None
        if payload == STOP:
            stream.ended = True
            return Result(meta=BatchMeta(stream.digest, True, self._snapshot(stream)))
        number, snapshot, started = stream.count, None, time.monotonic()
        self.fetch_seconds = self.collate_seconds = self.transform_seconds = 0.0
        stream.is_suspect = deaths > 0
        if not stream.ended:
            self._unused_load = None
        value, found = self.randomness.found_by(stream.next)
        error, samples = stream.error, len(stream.samples)
        stream.error, stream.samples = None, []
        if (value is END or self._has_state) and self._is_snapshot_due(stream, value is END, started):
            snapshot = self._snapshot(stream)
        slow, readings = self.probe.finish_batch(self.fetch_seconds, samples)
        draws = serialize(found) if found and not snapshot else None
        meta = BatchMeta(stream.digest, value is END, snapshot, slow, readings, stream.warning, draws)
        timings = (samples, self.fetch_seconds, self.collate_seconds, self.transform_seconds)
        result, stream.warning = Result(None if value is END else value, error, meta, timings), ""
        if error is not None and stream.is_fetching:
            index = number * (self.config.batch_size or 1) + samples
            result.where = f"index {index} of the stream (batch {number})"
        elif self.env.own_process:
            result.where = f"batch {number} of the stream"
        return result

    def _is_snapshot_due(self, stream: _Stream, is_end: bool, started: float) -> bool:
        every, cost = self.config.snapshot_every, self._snapshot_seconds
        if is_end:
            is_first, self._has_reported_end = not self._has_reported_end, True
            return is_first
        if stream.count == 1 and stream.follows_cut_pass:  # the opening snapshot may be from further back
            return True
        if every != "auto":
            return bool(stream.count % every == 0)
        self._seconds_since_snapshot += time.monotonic() - started
        is_affordable = (
            cost < _CHEAP_SNAPSHOT_SECONDS or self._seconds_since_snapshot > _WORK_A_SNAPSHOT * cost
        )
        return stream.ended or is_affordable

    def _snapshot(self, stream: _Stream) -> Snapshot:
        started, generators = time.monotonic(), self.randomness.capture()
        if self.config.snapshot_every is None or (stream.ended and hugging_face.is_stream(self.dataset)):
            state = None  # each pass of a Hugging Face stream starts anew
        else:
            state = self._unused_load or stream.snapshot()  # until it is read, it may not show a loaded one
        self._snapshot_seconds, self._seconds_since_snapshot = time.monotonic() - started, 0.0
        return Snapshot(generators, state, stream.count, stream.digest, stream.ended)
