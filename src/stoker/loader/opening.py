"""Opening a pass. A new epoch and a resumed one are the same thing: the work that a checkpoint owes."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from stoker.call_context import this_thread
from stoker.fetch.recipe import Setup
from stoker.fetch.runner import seed_datapipe
from stoker.loader import own_dataset, seeds
from stoker.loader.config import Config
from stoker.loader.history import History, Record
from stoker.loader.plans import IndexPlan, StreamPlan
from stoker.loader.seeds import Seeds
from stoker.order import generators
from stoker.order.batches import IndexedBatches
from stoker.order.checkpoint import Checkpoint
from stoker.order.dataset_epoch import takes_epoch
from stoker.order.lanes import Lane
from stoker.order.ledger import Ledger, Mark
from stoker.order.sampled import Loaded, Opening, Reading, SampledBatches
from stoker.order.warn import warn_user


class Prepared(NamedTuple):
    """What `iter()` has done for a pass."""

    seeds: Seeds
    # Without workers, torch opens the sampler before it draws the base seed.
    early: tuple[Checkpoint, SampledBatches] | None = None


def can_reopen(config: Config) -> bool:
    """A pass that has delivered nothing can be thrown away without a trace."""
    if config.is_stream or config.is_stateful:
        return False
    if config.seed is None:
        return config.workers == 0
    return config.source.is_indexed and not takes_epoch(config.dataset)


def opens_late(config: Config, history: History) -> bool:
    """Frameworks call `set_epoch` between `iter()` and the first `next()`."""
    if history.pending:
        return True
    has_epoch = config.source.epoch_holders or takes_epoch(config.dataset) or config.seed is not None
    return bool(has_epoch) and not can_reopen(config)


def prepare(config: Config, history: History, *, is_late: bool) -> Prepared:
    """Make the draws that torch's `iter()` makes, apart from those that a loaded state has made already."""
    if config.seed is not None:
        return Prepared(Seeds())
    base, shared = history.kept_seeds(config)
    shared = seeds.draw_shared(config) if shared is None else shared
    early = None
    if base is None:
        source = config.source
        if not config.is_stream and not source.is_indexed and source.batch_size is None:
            if config.workers:
                iter(source.iterable)  # torch opens it twice, which shows if that draws or counts
            elif not is_late:
                start = history.between_epochs(config)
                history.epochs.open(start.epoch, source)
                early = (start, _open_sampler(config, history, start))
        base = seeds.draw_base(config)
        if config.workers:
            seeds.draw_shared(config)  # torch draws it again once new workers have the first
    pending = history.pending
    if pending and not pending.is_open and config.generator is not None:
        # Kept, so that an unused iterator does not move the generator.
        pending.base_seed, pending.shared_seed = base, shared
    return Prepared(Seeds(base, shared), early)


def open_pass(config: Config, history: History, prepared: Prepared) -> tuple[Record, IndexPlan | StreamPlan]:
    pending, resumes = history.pending, history.resumes(config)
    start, sampled = prepared.early or (None, None)
    if pending and resumes:
        start = replace(pending)
    else:
        if pending and pending.is_open:
            prepared = _leave_saved_epoch(pending, config, history, prepared)
        start = start or history.between_epochs(config)
        lanes = start.mark.lanes
        if (
            pending
            and pending.is_open
            and own_dataset.is_read_here(config)
            and not history.dataset_shows_load
        ):
            epoch = history.epochs.of_dataset(config.dataset)
            lanes = tuple(own_dataset.at_epoch(lane, config, epoch) for lane in lanes)
        start.mark = start.mark._replace(errors=(), lanes=lanes)
    history.epochs.open(start.epoch, config.source)
    start.is_open, start.last_epoch = True, None
    start.base_seed, start.shared_seed = (
        prepared.seeds if config.seed is None else seeds.from_seed(config, start.epoch)
    )
    start.mark = _with_lanes(start.mark, config, is_fresh=not resumes)
    assert start.base_seed is not None
    setup = Setup(
        start.epoch,
        start.base_seed,
        start.shared_seed,
        history.epochs.for_workers(config.dataset),
        Lane(),
        is_resumed=pending is not None or (history.resumed_at_end and own_dataset.is_read_here(config)),
        strict=history.strict or pending is None,
        substitutes=config.source.whole_epoch(start.epoch) if config.on_error == "replace" else None,
    )
    plan: IndexPlan | StreamPlan
    if config.is_stream:
        seed_datapipe(config.dataset, start.shared_seed)
        plan = StreamPlan(config, setup, start.mark)
    elif config.source.is_indexed:
        plan = IndexPlan(config, setup, start.mark, _indexed_batches(config, start))
    else:
        if resumes:
            sampled = _reopen_sampler(config, history, start)
        sampled = sampled or _open_sampler(config, history, start)
        plan = IndexPlan(config, setup, start.mark, sampled)
    start.sampler_states = None
    return Record(config, start, Ledger(start.mark), sampled, plan), plan


def _with_lanes(mark: Mark, config: Config, *, is_fresh: bool) -> Mark:
    lanes = mark.lanes if len(mark.lanes) == config.lanes else (Lane(),) * config.lanes
    draws_from_trainer = config.seed is None and not config.workers and not this_thread.background
    if is_fresh and config.is_stream and draws_from_trainer:
        lanes = (Lane(replace(lanes[0].opening, generators=generators.capture())),)
    return mark._replace(lanes=lanes)


def _indexed_batches(config: Config, start: Checkpoint) -> IndexedBatches:
    return IndexedBatches(config.source, start.epoch, start.origin, start.mark)


def _sampled_batches(config: Config, history: History, epoch: int) -> SampledBatches:
    depth = config.prefetch_factor * config.workers
    if not depth and config.device is not None:
        depth = config.device_prefetch + 1  # the device's thread must never be the one to read the sampler
    keeps_earlier = config.on_error == "replace" and config.source.whole_epoch(epoch) is None
    key = None if config.seed is None else (config.seed, epoch)
    loaded = Loaded(history.loaded_samplers, history.epochs.of_samplers(config.source), history.strict)
    return SampledBatches(config.source, depth, key, loaded, keeps_earlier=keeps_earlier)


def _open_sampler(config: Config, history: History, start: Checkpoint) -> SampledBatches:
    sampled = _sampled_batches(config, history, start.epoch)
    sampled.open(start.sampler_states)
    return sampled


def _reopen_sampler(config: Config, history: History, start: Checkpoint) -> SampledBatches:
    sampled = _sampled_batches(config, history, start.epoch)
    if problem := sampled.reopen(start.reading or Reading(Opening().parts(), 0, None), start.mark):
        if history.strict:
            raise problem
        warn_user(f"{problem} The resume will not be exact.")
    return sampled


def _leave_saved_epoch(saved: Checkpoint, config: Config, history: History, prepared: Prepared) -> Prepared:
    """Another epoch was set after the load."""
    has_begun = saved.mark.high or any(lane.count for lane in saved.mark.lanes)
    if has_begun and _samples_remained(saved, config):
        behind = sum(lane.count - lane.snapshot.count for lane in saved.mark.lanes if lane.snapshot.state)
        warn_user(
            f"The loaded state is inside epoch {saved.epoch}, but another epoch was set since, so the rest "
            f"of the saved one is dropped. Call set_epoch({saved.epoch}) to go on with it."
            + (f" The stream's state is that of {behind} batches earlier." if behind else "")
        )
    elif has_begun and saved.reading and (history.loaded_samplers or config.source.generators):
        _finish_sampler(saved, config, history)
    if config.seed is None and not config.persistent and prepared.seeds.base == saved.base_seed:
        return Prepared(Seeds(shared=seeds.draw_shared(config), base=seeds.draw_base(config)))
    return prepared


def _finish_sampler(saved: Checkpoint, config: Config, history: History) -> None:
    """The saved run went on to the sampler's end, which moves its state and its generator."""
    source = config.source
    present = history.epochs.of_samplers(source)
    source.put_at(saved.asked_epoch if source.epoch is None else saved.epoch)
    try:
        sampled = _reopen_sampler(config, history, saved)
        sampled.pace(saved.mark)
        sampled.take()
    finally:
        source.put_at(present)


def _samples_remained(saved: Checkpoint, config: Config) -> bool:
    if config.is_stream:
        return not all(lane.ended or lane.snapshot.drained for lane in saved.mark.lanes)
    if config.source.is_indexed:
        return not _indexed_batches(config, saved).exhausted
    try:
        return saved.mark.received < config.source.count_batches()
    except TypeError:
        return True
