"""Opening a pass. A new epoch and a resumed one are the same thing: the work that a checkpoint owes."""

from __future__ import annotations

from dataclasses import replace

from stoker import global_rng
from stoker.call_context import this_thread
from stoker.checks import raise_or_warn, warn_user
from stoker.errors import StateMismatch
from stoker.fetch.draw_check import DrawCheck
from stoker.fetch.messages import EpochConfig
from stoker.fetch.runner import seed_datapipe
from stoker.loader import dataset_state, records
from stoker.loader.chunk_run import open_run
from stoker.loader.config import Config
from stoker.loader.epochs import opened
from stoker.loader.position import Position
from stoker.loader.runs import EpochRun, IterableRun, MapStyleRun
from stoker.sampling.indexed import Batches
from stoker.sampling.iterated import IteratedBatches
from stoker.state.progress import Checkpoint, InnerStates, SamplerCursor, Seeds, WorkerState
from stoker.state.serialize import Serialized, serialize
from stoker.stream import positions


class Opening:
    """What `iter(loader)` has done for a pass, and the making of its `EpochRun`.

    Frameworks call `set_epoch` between `iter()` and the first `next()`. So a pass is either opened late, at
    that `next()`, or opened at once and opened again if the epoch has changed by then.
    """

    def __init__(self, config: Config, position: Position) -> None:
        self._config, self._position = config, position
        source, kind = config.source, config.kind
        self.can_reopen = not (config.leaves_trace or config.checks_draws) and kind.can_reopen(source)
        has_to_wait = config.rewinds or (kind.depends_on_epoch(source) and not self.can_reopen)
        self.is_late = position.loaded is not None or has_to_wait
        self._early: tuple[Checkpoint, Batches] | None = None
        self._seeds = Seeds()

    def draw(self) -> None:
        """Make the draws of torch's `iter()`, apart from those that a loaded state has made already."""
        config, position = self._config, self._position
        position.note_draws(None)
        moves_state = config.source.has_generators or config.source.is_stateful
        with position.holding(position.between_epochs(config) if moves_state else None):
            self._seeds = config.kind.draw(position.kept_seeds(config), self._open_sampler_early)
            # An unused iterator must not move the user's generator. The trainer restores the global one.
            position.note_draws(self._seeds, keep=config.generator is not None)

    def start(self) -> Checkpoint:
        """The checkpoint that the pass starts from, as it would be saved."""
        config, position = self._config, self._position
        position.refit(config)
        if position.loaded and position.resumes(config):
            self._check_order(position.loaded)
            position.restore_generators(config)
            return position.loaded
        if position.loaded and position.loaded.is_open:
            self._leave_loaded_epoch(position.loaded)
        if self._early:
            return self._early[0]._replace(seeds=self._seeds, generators=config.source.generator_states())
        return position.between_epochs(config)._replace(seeds=self._seeds)

    def run(self, saved: Checkpoint, transform: Serialized | None) -> EpochRun:
        """`saved` is from `start`, and `transform` the device transform's present state."""
        config, position, epoch = self._config, self._position, saved.epochs.epoch
        early, self._early = self._early, None
        self._set_shuffles(epoch)
        errors = saved.progress.errors if saved.is_open else ()
        inner = position.inner(config).capture()
        workers = self._workers(saved, inner)
        progress = saved.progress._replace(workers=workers, errors=errors, transform=transform)
        needs_reload = position.needs_reload and dataset_state.is_read_here(config)
        start = saved._replace(
            is_open=True,
            epochs=opened(saved.epochs),
            seeds=config.kind.seeds(self._seeds, saved.epochs),
            progress=progress,
            sampler_states=None,
            landmarks=None,
            inner=inner,
            copied=(inner if saved.copied is None else saved.copied) if config.uses_processes else None,
        )
        epoch_config = EpochConfig(
            epoch,
            start.seeds,
            config.kind.root(start.seeds, start.epochs),
            position.epochs.for_workers(config.dataset),
            WorkerState(),
            is_resumed=position.loaded is not None or needs_reload,
            strict=position.strict or position.loaded is None,
            substitutes=config.substitutes(epoch),
            follows_batches=position.lacks_history and self._is_midway(saved),
            draw_check=DrawCheck(config.contents, config.threads) if config.checks_draws else None,
        )
        if config.stream:
            return open_run(config, start, epoch_config, position.run, is_resumed=saved.is_open)
        if config.is_iterable:
            seed_datapipe(config.dataset, start.seeds.shared)
            return IterableRun(config, start, epoch_config)
        return MapStyleRun(config, start, epoch_config, early[1] if early else self._batches(saved))

    def _batches(self, saved: Checkpoint) -> Batches:
        config, position, epoch = self._config, self._position, saved.epochs.epoch
        if config.source.is_indexed:
            return config.indexed_batches(epoch, saved.origin, saved.progress)
        depth = config.prefetch_factor * config.workers
        set_epoch = position.epochs.of_samplers(config.source)
        reader = config.kind.reader(config.source, set_epoch, saved.epochs, position.strict)
        reader.maybe_exhausted = position.loaded_samplers
        batches = IteratedBatches(reader, depth, keeps_earlier=config.keeps_earlier(epoch))
        if saved.is_open:
            batches.reopen(saved.cursor or SamplerCursor(serialize({}), None, 0, None), saved.progress)
        else:
            batches.open(saved.sampler_states)
        return batches

    def _open_sampler_early(self) -> None:
        """torch opens a sampler that is in no plain BatchSampler before it draws the base seed."""
        config, source = self._config, self._config.source
        if config.is_iterable or source.is_indexed or source.batch_size is not None:
            return
        if config.workers:
            iter(source.iterable)  # and with workers once more, which shows if that draws or counts
        elif not self.is_late:
            start = self._position.between_epochs(config)
            self._set_shuffles(start.epochs.epoch)
            self._early = (start, self._batches(start))

    def _set_shuffles(self, epoch: int) -> None:
        for shuffle in self._config.source.counting:
            if not shuffle.is_set:
                shuffle.epoch = epoch

    def _workers(self, saved: Checkpoint, inner: InnerStates) -> tuple[WorkerState, ...]:
        config, workers, count = self._config, saved.progress.workers, max(1, self._config.workers)
        is_kept = len(workers) == count
        workers = workers if is_kept else (WorkerState(),) * count
        if config.uses_processes or (saved.is_open and is_kept):
            return workers
        opening = workers[0].opening
        opening = opening if opening.inner == inner else replace(opening, inner=inner)
        is_on_trainer = not (config.workers or this_thread.background)
        if config.is_iterable and config.kind.carries_generators and is_on_trainer and not saved.is_open:
            opening = replace(opening, generators=global_rng.capture())
        return (WorkerState(opening),) * count

    def _check_order(self, saved: Checkpoint) -> None:
        """Refuse a reordered dataset. Not at the load, since the trainer may reorder it after that."""
        if not (saved.landmarks and self._is_midway(saved)):
            return
        if path := records.reordered(self._config.dataset, saved.landmarks):
            problem = StateMismatch(
                f"{path} is in another order than when the state was saved, so the rest of the epoch would "
                "repeat some samples and lose others. Sort it, seed whatever shuffles or splits it, or do "
                "again what your loop did to it, such as MONAI's update_cache(). "
                "To go on all the same, load the state with strict=False."
            )
            raise_or_warn(problem, self._position.strict)

    def _leave_loaded_epoch(self, saved: Checkpoint) -> None:
        """Another epoch was set after the load."""
        config, position, workers = self._config, self._position, saved.progress.workers
        has_begun, epoch = saved.progress.high or saved.progress.batches, saved.epochs.epoch
        if has_begun and self._samples_remained(saved):
            behind = sum(
                worker.batches - worker.snapshot.count for worker in workers if worker.snapshot.state
            )
            warn_user(
                f"The loaded state is inside epoch {epoch}, but another epoch was set since, so the rest "
                f"of the saved one is dropped. Call set_epoch({epoch}) to go on with it."
                + (f" The stream's state is that of {behind} batches earlier." if behind else "")
            )
        elif has_begun and saved.cursor and (position.loaded_samplers or config.source.has_generators):
            self._finish_sampler(saved)
        if not config.persistent and self._seeds.base == saved.seeds.base:
            self._seeds = config.kind.draw(Seeds(), lambda: None)
        position.leave_loaded_epoch(config)

    def _finish_sampler(self, saved: Checkpoint) -> None:
        """The saved run went on to the sampler's end, which moves its state and its generator."""
        source = self._config.source
        present = self._position.epochs.of_samplers(source)
        source.restore_epoch(saved.epochs.asked if source.epoch is None else saved.epochs.epoch)
        try:
            batches = self._batches(saved)
            batches.pace(saved.progress)
            batches.fill(1)
        finally:
            source.restore_epoch(present)

    def _is_midway(self, saved: Checkpoint) -> bool:
        return saved.is_open and saved.progress.high > 0 and self._samples_remained(saved)

    def _samples_remained(self, saved: Checkpoint) -> bool:
        config = self._config
        if config.stream:
            return positions.has_more(config.stream, saved.stream)
        if config.is_iterable:
            return not all(worker.ended or worker.snapshot.ended for worker in saved.progress.workers)
        if config.source.is_indexed:
            batches = self._batches(saved)
            return bool(batches.backlog) or not batches.ended
        try:
            return saved.progress.numbers_done < config.source.count_batches()
        except TypeError:
            return True
