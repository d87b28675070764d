"""Loading batches of an iterable dataset, and finding the same place in it again.

A resume loads the latest snapshot and replays the batches since. But a generator that is opened again also
runs its first lines again, and if those draw random numbers, as a shuffle does, it needs the RNG states that
the pass began with, while its samples need the latest ones. So a stream that drew for its first batch is
opened further back, in the first of these ways that gives the saved batches:

1. Two snapshots back, under the first RNG states. At the next snapshot it gets that one's.
2. One snapshot back, under that one's RNG states: where it stands may depend on its draws.
3. At the start of the pass.

If none does, the stream depends on something else too, and its latest state is trusted.
"""

from __future__ import annotations

import time
from dataclasses import replace

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.engine.protocol import Result, WorkerEnv
from stoker.fetch.messages import STOP, BatchMeta, WorkerConfig
from stoker.fetch.runner import LoaderRunner
from stoker.fetch.stream_reader import StreamReader
from stoker.state.inner import COUNT, MODULE, RNG, STATE, only
from stoker.state.progress import Snapshot, WorkerState
from stoker.state.resumable import END
from stoker.state.serialize import Serialized, deserialize, is_stateful, serialize
from stoker.state.user_states import state_if_opened

_CHEAP_SNAPSHOT_SECONDS = 5e-4
_WORK_A_SNAPSHOT = 20


class IterableRunner(LoaderRunner):
    """Reads one worker's copy of an iterable dataset, and decides when to take a snapshot of it."""

    def __init__(self, config: WorkerConfig, env: WorkerEnv) -> None:
        super().__init__(config, env)
        self._stream: StreamReader | None = None
        self._unused_load: Serialized | None = None  # the dataset was given it, and has not been read since
        self._snapshot_seconds = self._seconds_since_snapshot = 0.0
        self._has_reported_end = self._has_state = self._has_trainers_states = False

    def go_to(self, state: WorkerState, *, load: bool) -> None:
        self.randomness.pass_started(isinstance(state.snapshot.digest, tuple))
        latest, inner = state.snapshot, self.inner
        trainers = inner.capture(STATE, MODULE, RNG) if load and not self.env.own_process else {}
        has_been_used = self.env.own_process or self.epoch.epoch > 0
        if load and inner.has_loaded_generators and has_been_used and not (inner.is_warm or latest.ended):
            self._warm_up(state)
        is_exact = False
        if load and latest.has_drawn and latest.state and not (latest.ended or self.epoch.is_rewind):
            is_exact = not inner.contents.unrepeatable and self._open_further_back(state)
        if not is_exact:
            self._open(state, load=load)
        if trainers and state.batches:  # what the stream has not moved since its pass began is the trainer's
            now, opening = inner.capture(), self.opening_inner
            unmoved = [name for name in trainers if now.get(name) == opening.get(name) != trainers[name]]
            inner.update({name: trainers[name] for name in unmoved})
        assert self._stream is not None
        self._stream.has_drawn, inner.is_warm = latest.has_drawn, True
        self.probe.forget_slow()
        self._has_trainers_states = not self.env.own_process and bool(
            inner.contents.stateful or inner.contents.modules
        )
        self._has_state = self.config.snapshot_every is not None and self._stream.has_state

    def _warm_up(self, state: WorkerState) -> None:
        """Read one batch for nothing, where it can be undone and costs no sample: see `state.inner`."""
        if self.inner.contents.unrepeatable or not only(state.opening.inner, RNG):
            return
        if is_stateful(self.dataset) and not (state.opening.state and state.batches):
            return
        before = self.inner.capture()
        self._open(WorkerState(state.opening, batches=1), load=True, is_trial=True)
        self.inner.restore(before, is_between_passes=True)

    def _open_further_back(self, state: WorkerState) -> bool:
        """False if none of the ways gave the saved batches."""
        latest = state.snapshot
        opening = replace(state.opening, state=state.opening.state or state_if_opened(self.dataset))
        by_count = {each.count: each for each in (*state.earlier, latest) if 0 < each.count < state.batches}
        snapshots = list(by_count.values())[-2:]
        ways: list[tuple[Snapshot | None, Snapshot | None]] = []
        if len(snapshots) == 2:
            ways += [(snapshots[0], snapshots[1]), (snapshots[1], None)]
        # Of the trainer's draws between batches, only the latest are kept.
        if not (ways and any(number for number, _ in state.draws or ())):
            ways.append((None, None))
        for start, settled in ways:
            if self._open(state._replace(opening=opening, latest=start), True, settled, is_trial=True):
                if latest.count == state.batches and not self.env.own_process:
                    self._follow_trainer(latest)
                return True
        return False

    def _follow_trainer(self, latest: Snapshot) -> None:
        """What the trainer did to its own objects after the last batch, no replay does."""
        assert self._stream is not None and latest.state is not None
        self.inner.restore(latest.inner)
        if self._stream.hugging_face_streams():  # they would keep it for every later pass
            return
        if self._stream.snapshot() != latest.state and "dataset" in (states := deserialize(latest.state)):
            self.dataset.load_state_dict(states["dataset"])

    def _open(
        self, state: WorkerState, load: bool, settled: Snapshot | None = None, *, is_trial: bool = False
    ) -> bool:
        """Start at the state's snapshot, and replay. In a trial, a replay that differs only gives False.

        Up to the snapshot `settled`, the stream runs on from the first RNG states, and is not checked.
        """
        self.close()
        start, stream = state.snapshot, StreamReader(self, state.opening, is_trial=is_trial)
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
            if load:  # before the dataset's own state, which has the last word on what it covers
                from_top = settled is not None or state.latest is None
                inner = self.opening_inner if from_top else start.inner
                self.inner.restore(inner, is_between_passes=from_top and self.epoch.epoch > 0)
            stream.open(saved, is_midway=is_midway)
            if settled:
                stream.settle(settled, dict(state.draws or ()).get(0))
            elif state.latest:  # otherwise what `iter` drew stays drawn
                stream.set_generators(start.generators)
            if state.batches > stream.count:
                self._replay(stream, state)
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
        return not stream.differs

    def _replay(self, stream: StreamReader, state: WorkerState) -> None:
        stream.draws = dict(state.draws or ())
        stops_early = stream.is_trial or stream.strict
        if stream.count == 0 and state.first_digest is not None and state.batches > 1 and stops_early:
            for _ in stream.replay(1, state.first_digest):
                self._unused_load = None
        if not stream.differs:
            for _ in stream.replay(state.batches, state.digest):
                self._unused_load = None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def run(self, payload: int, deaths: int) -> Result:
        stream = self._stream
        assert stream is not None
        if payload == STOP:
            is_cut, stream.ended = not stream.ended, True
            return Result(meta=BatchMeta(stream.digest, True, replace(self._snapshot(stream), is_cut=is_cut)))
        number, snapshot, started = stream.count, None, time.monotonic()
        self.fetch_seconds = self.collate_seconds = self.transform_seconds = 0.0
        stream.is_suspect = deaths > 0
        if not stream.ended:
            self._unused_load = None
        if self._has_trainers_states:
            trainers = self.inner.trainers_states()
        value, found = self.randomness.found_by(stream.next)
        if self._has_trainers_states:
            self.inner.note_loading(trainers)
        error, samples = stream.error, len(stream.samples)
        if number == 0 and self._has_state:
            first, now = (only(each, RNG, COUNT) for each in (self.opening_inner, self.inner.capture()))
            stream.has_drawn |= first != now
        if self.epoch.draw_check and error is None:
            self.epoch.draw_check.finish()
        stream.error, stream.samples = None, []
        if (value is END or self._has_state) and self._is_snapshot_due(stream, value is END, started):
            snapshot = self._snapshot(stream)
        slow, readings = self.probe.finish_batch(self.fetch_seconds, samples)
        draws = serialize(found) if found and (not snapshot or stream.has_drawn) else None
        meta = BatchMeta(stream.digest, value is END, snapshot, slow, readings, stream.warning, draws)
        timings = (samples, self.fetch_seconds, self.collate_seconds, self.transform_seconds)
        result, stream.warning = Result(None if value is END else value, error, meta, timings), ""
        if error is not None and stream.is_fetching:
            index = number * (self.config.batch_size or 1) + samples
            result.where = f"index {index} of the stream (batch {number})"
        elif self.env.own_process:
            result.where = f"batch {number} of the stream"
        return result

    def _is_snapshot_due(self, stream: StreamReader, is_end: bool, started: float) -> bool:
        every, cost = self.config.snapshot_every, self._snapshot_seconds
        if is_end:
            is_first, self._has_reported_end = not self._has_reported_end, True
            return is_first
        if not stream.ended and (stream.draws_ahead or self._hides_samples()):
            return False
        if stream.count == 1 and stream.follows_cut_pass:  # the opening snapshot may be from further back
            return True
        if every != "auto":
            return bool(stream.count % every == 0)
        self._seconds_since_snapshot += time.monotonic() - started
        is_affordable = (
            cost < _CHEAP_SNAPSHOT_SECONDS or self._seconds_since_snapshot > _WORK_A_SNAPSHOT * cost
        )
        return stream.ended or is_affordable

    def _hides_samples(self) -> bool:
        """Inside a pass, its state would leave out a shuffle buffer."""
        self.inner.follow_changes()
        contents = self.inner.contents
        return bool(contents.hugging_face) and contents.hides_shuffle_buffer

    def _snapshot(self, stream: StreamReader) -> Snapshot:
        if stream.ended:
            self.inner.was_read()
        started, generators, inner = time.monotonic(), self.randomness.capture(), self.capture_inner()
        if self.config.snapshot_every is None or (stream.ended and hugging_face.is_stream(self.dataset)):
            state = None  # each pass of a Hugging Face stream starts anew
        else:
            state = self._unused_load or stream.snapshot()  # until it is read, it may not show a loaded one
        self._snapshot_seconds, self._seconds_since_snapshot = time.monotonic() - started, 0.0
        return Snapshot(
            generators, state, stream.count, stream.digest, stream.ended, False, inner, stream.has_drawn
        )
