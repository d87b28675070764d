"""Where a loader stands, and the checkpoint that says so."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from stoker._compat import datasets as hugging_face
from stoker.checks import raise_or_warn
from stoker.loader import dataset_state, records, reshard
from stoker.loader.chunk_run import ChunkRun
from stoker.loader.config import Config
from stoker.loader.epochs import EpochCounter
from stoker.loader.runs import EpochRun
from stoker.state.contents import Contents
from stoker.state.inner import EPOCH, RNG, InnerState, only
from stoker.state.progress import Checkpoint, Progress, Seeds, Snapshot, WorkerState
from stoker.state.serialize import Serialized
from stoker.state.stream_position import StreamPosition
from stoker.state.user_states import LoadedState, restore_epoch, shown_epoch, takes_epoch
from stoker.stream import positions

logger = logging.getLogger("stoker")

_NO_STATE = WorkerState()


class Position:
    """A loader's place in its data: nowhere yet, in or after its latest pass, or at a loaded checkpoint.

    At most one of `run` and `loaded` is set. Only its own methods change it.
    """

    def __init__(self) -> None:
        self.epochs = EpochCounter()
        self.run: EpochRun | None = None
        self.loaded: Checkpoint | None = None  # it waits for the first `next()`
        self.strict = True  # of that load
        self._has_history = False  # the trainer's own dataset has been read up to that very point
        self.loaded_samplers: tuple[Serialized, ...] = ()  # every state that it gives the samplers
        self.followed: EpochRun | None = None  # `run`, until anything else happens here
        self.raw_epoch: Any = None  # the sampler's then
        self._epochs_seen: tuple[int | None, int | None] = (None, None)  # at the run's latest batch
        self._drawn: Seeds | None = None  # by an iterator that has not opened its pass yet
        self._template: Serialized | None = None  # for `run`; asked for once, since it may be large
        self._landmarks: records.Landmarks | None = None  # likewise
        self._dataset_load: LoadedState | None = None  # until the dataset is next read
        self._samplers_load: LoadedState | None = None
        self._held: Checkpoint | None = None  # stands in while a pass opens
        self.of_samplers: list[InnerState] = []  # see `IndexSource`
        self._inner: InnerState | None = None
        self._looked_at: Contents | None = None

    def copy(self) -> Position:
        """For a copy of the loader: the epoch and any loaded state."""
        twin = Position()
        twin.epochs, twin.loaded, twin.strict = replace(self.epochs), self.loaded, self.strict
        return twin

    def inner(self, config: Config) -> InnerState:
        """Of the trainer's own dataset, collator and batch transform."""
        contents, seeds = config.contents, config.seeds_private_generators
        if self._inner is None or self._inner.seeds != seeds:
            self._inner = InnerState(contents, seeds=seeds)
        elif contents is not self._looked_at:
            self._inner.look(contents)
        self._looked_at = contents
        return self._inner

    @property
    def progress(self) -> Progress:
        return self.loaded.progress if self.loaded else self.run.received if self.run else Progress()

    def inside(self, configure: Callable[[], Config]) -> tuple[int, Progress] | None:
        """The epoch and the progress, if a pass is under way or is about to be resumed."""
        if self.run and self._is_inside(self.run):
            return self.run.epoch, self.run.progress
        if self.loaded and self.resumes(configure()):
            return self.loaded.epochs.epoch, self.loaded.progress
        return None

    def resumes(self, config: Config) -> bool:
        """The loaded state is inside the epoch that comes next."""
        if self.loaded is None or not self.loaded.is_open:
            return False
        saved = self.loaded.epochs
        is_same_epoch = self.epochs.chosen(config.source) in (None, saved.epoch)
        return is_same_epoch and saved.of_dataset in (None, shown_epoch(config.dataset))

    def is_outdated(self, run: EpochRun) -> bool:
        """Another epoch was set, or another pass counted, since this one was opened."""
        source = run.config.source
        is_overtaken = source.epoch is None and run.epoch != self.epochs.following
        is_overtaken |= run.start.epochs.repeat != self.epochs.repeat_of(run.epoch)
        return is_overtaken or run is not self.run or self._epochs_seen != (source.epoch, self.epochs.asked)

    def checkpoint(
        self, configure: Callable[[], Config], lag: int = 0, *, is_over: bool | None = None
    ) -> tuple[Checkpoint, Config]:
        """`is_over` is for a framework, which knows whether it will go on with the latest pass."""
        run = self.run if self._drawn is None and self._held is None else None
        if run and (lag or is_over is False or self._is_inside(run)) and not is_over:
            return _with_location(self._inside_run(run, lag), run.config), run.config
        if lag:
            raise ValueError(f"lag={lag} reaches too far back: no batch of this pass has been received")
        config = configure()
        if self.loaded and self.resumes(config) and not is_over:
            return _with_location(self.loaded, config), config
        saved = self._held or self.between_epochs(config)
        if is_over and self.loaded and self.loaded.is_open:  # those seeds were for the pass that is over
            saved = saved._replace(seeds=Seeds(self.loaded.seeds.base if config.persistent else None))
        saved = saved._replace(template=dataset_state.template(config), inner=self.inner(config).capture())
        return _with_location(saved, config), config

    def between_epochs(self, config: Config) -> Checkpoint:
        """The point from which a new pass starts."""
        source, progress, states = config.source, self.progress, config.source.states()
        workers, last = self._carried_workers(config), self.loaded or (self.run and self.run.start)
        return Checkpoint(
            **config.checkpoint_fields(),
            epochs=self.epochs.state(source, config.dataset),
            progress=Progress(workers=workers, errors=progress.errors, transform=progress.transform),
            seeds=self._drawn or self.kept_seeds(config),
            sampler_states=self._samplers_load.updated(states) if self._samplers_load else states,
            generators=source.generator_states(),
            copied=last.copied if last and config.persistent and workers else None,
            stream=self._stream_between_epochs(config),
        )

    def kept_seeds(self, config: Config) -> Seeds:
        """What the next pass does not have to draw."""
        loaded = self.loaded
        if loaded and (not loaded.is_open or self.resumes(config)):
            return loaded.seeds
        last = loaded or (self.run and self.run.start)
        return Seeds(last.seeds.base) if last and config.persistent else Seeds()

    @property
    def needs_reload(self) -> bool:
        """The dataset that is read here was given a state, and no pass has used that up."""
        has_ended = self.run and any(worker.snapshot.ended for worker in self.run.start.progress.workers)
        return bool(has_ended or self._dataset_load)

    @property
    def lacks_history(self) -> bool:
        """A state is loaded, and the dataset that will be read is not the one that gave its batches."""
        return self.loaded is not None and not self._has_history

    @contextmanager
    def holding(self, checkpoint: Checkpoint | None) -> Iterator[None]:
        """While samplers and generators are between two states, a signal handler is given this one."""
        try:
            self._held = checkpoint
            yield
        finally:
            self._held = None

    def set_epoch(self, epoch: int, config: Config) -> None:
        self.followed = None
        self.epochs.set(epoch, config.source, config.dataset)

    def note_draws(self, seeds: Seeds | None, *, keep: bool = False) -> None:
        """An iterator has drawn its seeds. With `keep`, a later one uses them again after a load."""
        self.followed = None
        if self.loaded and self.loaded.is_open:  # it has its seeds, and another epoch would draw its own
            return
        self._drawn = seeds
        if keep and seeds and self.loaded:
            self.loaded = self.loaded._replace(seeds=seeds)

    def follow(self, run: EpochRun) -> None:
        """Of several open passes, the state describes the one that was last opened or read."""
        source = run.config.source
        if run is not self.run:
            self._template, self._landmarks = run.start.template, None
        self._epochs_seen, self.raw_epoch = (source.epoch, self.epochs.asked), source.raw_epoch()
        self.run, self.loaded, self._drawn, self.followed = run, None, None, run
        self._dataset_load = self._samplers_load = None

    def forget_workers(self) -> None:
        """The persistent workers were let go, so as in torch the next ones are seeded anew."""
        if not isinstance(self.run, ChunkRun):  # which holds the stream's position, and no seed
            self.run = self.followed = None

    def load(self, saved: Checkpoint, config: Config, *, strict: bool) -> None:
        """Users' objects get their states now, so that what the trainer then does to them is kept."""
        source, states, workers = config.source, saved.sampler_states, saved.progress.workers
        with self.epochs.restoring(saved.epochs, source, config.dataset):
            present = source.states() if states else None
            try:
                source.load_states(states)
                dataset_load = _load_dataset(saved, config)
            except Exception:
                source.load_states(present)
                raise
            self._dataset_load, self._samplers_load = (
                dataset_load,
                states and LoadedState(states, source.states()),
            )
        self._load_generators(saved, config)
        if config.stream and saved.stream:
            config.stream.adopt(saved.stream)
        if saved.mixture and (mixture := source.mixture) is not None:
            mixture.state = saved.mixture
        given = (states, saved.cursor and saved.cursor.start_states, saved.progress.sampler.state)
        self.loaded_samplers = tuple(state for state in given if state)
        reached = self.run and not config.uses_processes and (self.run.epoch, self.run.progress.batches)
        self._has_history = reached == (saved.epochs.epoch, saved.progress.batches)
        self.loaded, self.strict, self.run, self._drawn, self.followed = saved, strict, None, None, None
        stateless = [worker for worker in workers if not worker.snapshot.state and not worker.ended]
        if replayed := sum(worker.batches - worker.snapshot.count for worker in stateless):
            logger.warning(
                "Resuming by loading %d batches again and discarding them, as the stream has no saved state.",
                replayed,
            )

    def _load_generators(self, saved: Checkpoint, config: Config) -> None:
        """After the epochs are restored, since `set_epoch` may seed a generator."""
        source, dataset, epochs = config.source, config.dataset, saved.epochs
        source.set_generator_states(saved.generators, may_iterate=not saved.is_open)
        self.inner(config).restore(saved.inner or {}, is_between_passes=not saved.is_open)
        # If the trainer had set the next epoch before the load, it has to take effect again.
        if saved.generators and (epoch := self.epochs.of_samplers(source)) == epochs.epoch + 1:
            source.set_epoch(epoch)
        was = epochs.asked if epochs.of_dataset is None else epochs.of_dataset
        if (
            saved.inner
            and takes_epoch(dataset)
            and (epoch := self.epochs.of_dataset(dataset)) not in (None, was)
        ):
            dataset.set_epoch(epoch)

    def refit(self, config: Config) -> None:
        """The budget, the batch size or the number of ranks may have changed since the load."""
        loaded = self.loaded
        if loaded and loaded.is_open and config.source.is_indexed and loaded.batching != config.batching():
            fitted, problems = reshard.fit(loaded, config)
            for problem in problems:
                raise_or_warn(problem, self.strict)
            self.loaded = fitted

    def restore_generators(self, config: Config) -> None:
        """As a pass resumes: a loop calls `set_epoch` after the load, and that may have seeded them."""
        assert self.loaded is not None
        if self.loaded.generators:
            config.source.set_generator_states(self.loaded.generators)
        if saved := only(self.loaded.inner or {}, RNG):
            self.inner(config).update(saved)

    def load_dataset(self, state: Serialized | None, config: Config) -> None:
        """Give the dataset that is read here a state for the next pass to start from. Its epoch stays."""
        epoch = self.epochs.of_dataset(config.dataset)
        self._dataset_load = dataset_state.load(state, config)
        restore_epoch(config.shared_dataset, epoch)

    def leave_loaded_epoch(self, config: Config) -> None:
        """Another epoch was set after a load, so the dataset's state is now one that a pass starts from."""
        assert self.loaded is not None
        workers, has_epoch = self.loaded.progress.workers, self.epochs.of_dataset(config.dataset) is not None
        is_waiting = workers and dataset_state.is_read_here(config) and not self._dataset_load
        if is_waiting and has_epoch and takes_epoch(config.shared_dataset):
            self.load_dataset(workers[0].snapshot.state, config)

    def _stream_between_epochs(self, config: Config) -> StreamPosition | None:
        stream, run, loaded = config.stream, self.run, self.loaded.stream if self.loaded else None
        if stream is None:
            return None
        if isinstance(run, ChunkRun) and stream.schedule:
            return run.position_at(run.received)
        return (
            loaded
            if loaded and stream.schedule
            else positions.unread(stream, run.start.stream if run else loaded)
        )

    def _is_inside(self, run: EpochRun) -> bool:
        is_same_epoch = self._epochs_seen == (run.config.source.epoch, self.epochs.asked)
        return is_same_epoch and not run.is_finished and self._drawn is None

    def _inside_run(self, run: EpochRun, lag: int) -> Checkpoint:
        config, saved = run.config, run.checkpoint(lag)
        inner, workers = self.inner(config), saved.progress.workers
        is_at_rest = not config.workers and not lag and run.is_at_rest
        if is_at_rest and run.progress is not run.start.progress:
            worker = dataset_state.up_to_date(workers[0], config, inner)
            if worker is not workers[0]:
                saved = saved._replace(progress=saved.progress._replace(workers=(worker,)))
        if inner.is_empty:
            pass
        elif config.uses_processes:  # an epoch that the workers share may have been moved by them since
            saved = saved._replace(inner=inner.capture() | only(saved.inner or {}, EPOCH))
        elif is_at_rest or len(workers) > 1:
            saved = saved._replace(inner=inner.capture())
        else:
            states = workers[0].opening.inner | workers[0].snapshot.inner | inner.trainers_states()
            is_replayed_here = (
                config.is_iterable and not config.workers
            )  # which sets those that it draws from
            saved = saved._replace(inner=states | inner.capture(RNG) if is_replayed_here else states)
        self._template = self._template or dataset_state.template(config)
        if self._landmarks is None:
            self._landmarks = (
                {}
                if config.is_iterable or config.stream or config.is_stateful
                else records.landmarks(config.dataset)
            )
        if self._template is saved.template and not self._landmarks:
            return saved
        return saved._replace(template=self._template, landmarks=self._landmarks)

    def _carried_workers(self, config: Config) -> tuple[WorkerState, ...]:
        """What the next pass inherits: the state of a dataset, and of workers, that outlive a pass."""
        loaded = self.loaded.progress.workers if self.loaded else ()
        is_between = self.loaded is not None and bool(loaded) and not self.loaded.is_open
        is_read_here, load = dataset_state.is_read_here(config), self._dataset_load
        if not (is_read_here or config.persistent):
            return loaded if is_between else ()
        latest = (self.run.drained or self.run.received.workers) if self.run else loaded
        is_cut = any(worker.carried_over().opening.is_cut for worker in latest)
        if is_read_here and load:
            state = load.updated(dataset_state.live(config))
            if not (is_between and state == load.given):
                return (WorkerState(Snapshot(state=state, is_cut=is_cut)),)
        elif is_read_here and not (loaded or self.needs_reload):
            return (WorkerState(Snapshot(state=dataset_state.live(config), is_cut=is_cut)),)
        if is_between:
            return loaded
        keeps_state = not hugging_face.is_stream(config.dataset)  # each pass of those starts anew
        return tuple(worker.carried_over(keeps_state=keeps_state) for worker in latest)


def _with_location(saved: Checkpoint, config: Config) -> Checkpoint:
    """With as much about the rank and its workers as a resume depends on."""
    workers = saved.progress.workers
    if config.stream:
        return saved
    if saved.location is None:
        # A module's buffers are taken for frozen weights until they change.
        has_own = saved.inner or any(each.snapshot.inner for each in workers)
        return saved._replace(location=config.location()) if has_own else saved
    if config.kind.carries_generators or config.is_iterable or saved.inner or saved.copied:
        return saved
    if config.is_stateful or workers.count(_NO_STATE) < len(workers):
        return saved
    # Any workers would give the same batches, so the state is the same whichever there are.
    location = {**saved.location, "num_workers": None, "persistent_workers": None}
    progress, seeds = saved.progress._replace(workers=()), saved.seeds._replace(base=None)
    return saved._replace(location=location, progress=progress, seeds=seeds, copied=None)


def _load_dataset(saved: Checkpoint, config: Config) -> LoadedState | None:
    if not dataset_state.is_read_here(config):
        dataset_state.load_template(saved.template, config)
        return None
    if not saved.progress.workers:
        return dataset_state.load(saved.template, config)
    snapshot = saved.progress.workers[0].snapshot
    is_midway = config.is_iterable and saved.is_open and not snapshot.ended
    return None if is_midway else dataset_state.load(snapshot.state, config)
