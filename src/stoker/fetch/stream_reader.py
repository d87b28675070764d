"""One worker's pass over an iterable dataset: reading batches, and replaying them."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from stoker import global_rng
from stoker._compat import datasets as hugging_face
from stoker.call_context import Context, this_thread
from stoker.collate.columns import writer_for
from stoker.engine.status import Phase
from stoker.errors import StateMismatch, WorkerDied
from stoker.fetch.batch import is_for_trainer
from stoker.fetch.runner import LoaderRunner
from stoker.global_rng import RngStates
from stoker.state import digest as digests
from stoker.state.between_passes import consume_load
from stoker.state.inner import RNG, only
from stoker.state.progress import Snapshot
from stoker.state.resumable import END, Resumable
from stoker.state.serialize import Serialized, deserialize, is_stateful, serialize
from stoker.state.user_states import items_of, restore_epoch, shown_epoch


class StreamReader(Resumable):
    """One worker's pass over an iterable dataset. An item is a batch, or None with `error` set."""

    unit = "batches"
    advice = (
        "Make it repeatable, drawing only from stoker.context().rng or, in worker processes or with seed=, "
        "from the global generators. Or give it state_dict and load_state_dict."
    )

    def __init__(self, runner: LoaderRunner, opening: Snapshot, *, is_trial: bool = False) -> None:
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
        self.has_drawn = False  # see `Snapshot`
        self.draws_ahead = False  # it holds random samples, which a resume from its state would draw anew
        self.is_trial, self.differs = is_trial, False  # in a trial, a replay that differs is not refused
        self._is_opening = False  # the next batch runs under the first one's key

    def read(self) -> Any:
        runner, self.error = self._runner, None
        if self.draws and self.count in self.draws:
            self.set_generators(deserialize(self.draws[self.count]))
        number, self._is_opening = 0 if self._is_opening else self.count, False
        context = runner.context(number, "stream", runner.env.worker_id)
        try:
            return runner.call(context, self._load_batch if self.count else self._load_first_batch, context)
        except Exception as error:
            if not runner.env.own_process and is_for_trainer(error):
                raise
            runner.collator.discard()
            self.error = error
            if inspect.isgenerator(self.iterator) and self.iterator.gi_frame is None:
                self.ended = True  # or a resume would go on where the unbroken run cannot
            if isinstance(error, StopIteration):  # as in `iterate`
                self.error = RuntimeError("collate_fn or batch_transform raised StopIteration.")
                self.error.__cause__ = error
            return None

    def settle(self, snapshot: Snapshot, first_draws: Serialized | None) -> None:
        """Read up to a snapshot as if the pass began here, and then take its RNG states."""
        self._is_opening, self.draws = True, {self.count: first_draws} if first_draws else {}
        for _ in self.replay(snapshot.count, None):
            pass
        self.differs, self.digest = self.count < snapshot.count, snapshot.digest
        self.set_generators(snapshot.generators)
        self._runner.inner.restore(snapshot.inner)

    def hugging_face_streams(self) -> list[Any]:
        self._runner.inner.follow_changes()
        streams = self._runner.inner.contents.hugging_face
        return list(streams.values()) if streams and is_stateful(self.source) else []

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
        runner, was_left = self._runner, self.is_between_passes and self.follows_cut_pass
        saved = serialize(state) if was_left else None  # it may keep and change what it is given
        self._load(target, state)
        if saved and not (runner.epoch.is_rewind or self.hugging_face_streams()):
            before, epoch, has_used_load = runner.inner.capture(), shown_epoch(target), False
            with suppress(Exception):  # the pass itself will meet it again
                has_used_load = consume_load(target, lambda: self._load(target, deserialize(saved)))
            runner.inner.restore(before)
            if not has_used_load:
                self._load(target, deserialize(saved))
            restore_epoch(target, epoch)

    def _load(self, target: Any, state: Any) -> None:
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
        if self.is_trial or epoch.is_rewind:
            self.differs = self.is_trial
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
            runner.inner.restore(runner.opening_inner)
            self.is_between_passes = False
            if runner.env.own_process or not this_thread.background:
                self._draws_after_iter = draws

        return undo

    def set_generators(self, states: RngStates) -> None:
        if not self._runner.randomness.is_trainers:
            self._runner.randomness.restore(states)
        else:
            global_rng.restore({name: states[name] for name in states if name in (self.trainers or states)})

    def _load_first_batch(self, context: Context) -> Any:
        if not self.has_state:
            return self._load_batch(context)
        watch = None if this_thread.background else global_rng.Watch()

        def note_draws() -> bool:
            self.has_drawn |= context.has_drawn or bool(watch and watch.changes())
            return self.has_drawn

        def fetched() -> None:  # before the collator, whose draws are for this batch alone
            if any(map(hugging_face.calls_user_ahead, self.hugging_face_streams())):
                first, now = self._runner.opening_inner, self._runner.inner.capture()
                self.draws_ahead = note_draws() or only(first, RNG) != only(now, RNG)

        try:
            return self._load_batch(context, fetched)
        finally:
            if self.is_fetching:  # a sample raised
                fetched()
            note_draws()

    def _load_batch(self, context: Context, fetched: Callable[[], None] | None = None) -> Any:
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
        if fetched:
            fetched()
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
