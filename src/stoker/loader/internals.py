"""What the integrations need of a loader beyond its public names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from stoker import global_rng
from stoker.checks import group_rank, length_of
from stoker.errors import StateMismatch
from stoker.loader import drawn_seed
from stoker.loader.chunk_run import ChunkRun
from stoker.loader.config import Config
from stoker.loader.data_loader import DataLoader, state_of
from stoker.loader.epochs import opened
from stoker.loader.uneven import group
from stoker.sampling.samplers import IndexedSampler
from stoker.sampling.source import IndexSource
from stoker.state import loader_format
from stoker.state.progress import Checkpoint, EpochState, Origin, Progress

Bookmark = Callable[[], dict[str, Any]]  # gives the state that a loader had at some earlier moment

_COMPARED = 256  # indices or batches


def is_inside_epoch(loader: DataLoader[Any]) -> bool:
    """A pass was begun and not finished, or such a state is loaded, and no other epoch was set since."""
    return state_of(loader).position.inside(partial(Config, loader)) is not None


def batches_received(loader: DataLoader[Any]) -> int:
    """Over all passes."""
    return state_of(loader).stats.batches


def join_ranks(loader: DataLoader[Any], world: int) -> None:
    """For a framework with that many ranks, each of which has to call this. With one, none is uneven."""
    config = Config(loader)
    has_no_others = group_rank() is None or config.stream is not None
    state_of(loader).is_alone = world == config.replicas == 1 and has_no_others
    if not state_of(loader).is_alone:
        agree_on_length(loader)


def agree_on_length(loader: DataLoader[Any]) -> None:
    """Under "drop" and "pad", make `len(loader)` the steps that all ranks take. Each has to call this."""
    if group_rank() and group.must_agree(loader):
        shared = state_of(loader)
        board, shared.common_length = group.next_board(loader.process_group, shared), None
        length = group.common_length(board, length_of(loader), is_longest=loader.uneven == "pad")
        shared.common_length = (length,)


def draws_from_trainer(loader: DataLoader[Any]) -> bool:
    """Fetching a batch may draw from the trainer's generators, in the sampler, dataset or transform."""
    config = Config(loader)
    return config.kind.carries_generators and (
        _has_own_sampler(config) or not config.workers or config.device_transform is not None
    )


def carries_state(loader: DataLoader[Any]) -> bool:
    """A dataset or sampler has a state of its own, so the next epoch may depend on the saved one."""
    config = Config(loader)
    is_endless = config.stream is not None and config.stream.schedule is not None
    return is_endless or config.is_stateful or config.source.is_stateful or config.has_inner_states


def bookmark_after_pass(loader: DataLoader[Any]) -> Bookmark:
    """The state with the pass counted as over, for a trainer that leaves it without seeing its end."""
    shared, config = state_of(loader), Config(loader)
    for iterator in list(shared.iterators):
        if iterator.config.drains or iterator.config.rewinds:
            iterator.end_pass()  # as the next iter() would, since it moves the dataset
    checkpoint = shared.position.checkpoint(lambda: config, is_over=True)[0]
    return partial(loader_format.to_state, checkpoint, config.rank)


def bookmark(loader: DataLoader[Any], *, is_brief: bool) -> Bookmark:
    """The present state, at less cost than `state_dict()`.

    With `is_brief`, it is used within two batches of the same pass or not at all, and mostly costs nothing.
    """
    position = state_of(loader).position
    run = position.run
    # Its iterator goes on even if someone has called set_epoch since.
    is_over = False if run and run.progress is not run.start.progress and not run.is_finished else None

    def mark(lag: int = 0) -> Bookmark:
        checkpoint, config = position.checkpoint(partial(Config, loader), lag, is_over=is_over)
        return partial(loader_format.to_state, checkpoint, config.rank)

    if (
        run
        and is_brief
        and position.followed is run
        and is_over is False
        and not _has_own_sampler(run.config)
    ):
        return partial(lambda received: mark(run.progress.batches - received)(), run.progress.batches)
    return mark()


def leave_loaded_pass(loader: DataLoader[Any]) -> None:
    """For a trainer that ends an epoch without having read from the state that it loaded inside it."""
    loaded = state_of(loader).position.loaded
    if loaded and loaded.is_open:
        loader.load_state_dict(bookmark_after_pass(loader)())


def give_back(loader: DataLoader[Any], batches: int) -> bool:
    """A framework leaves a pass with that many read ahead. True if the next pass will begin with them."""
    run = state_of(loader).position.run
    if not (isinstance(run, ChunkRun) and run.config.stream and run.config.stream.schedule):
        return False
    if run.is_finished or run.failed or run.progress.batches - batches < run.start.progress.batches:
        return False
    run.progress = run.checkpoint(batches).progress
    run.open_chunks = None  # if the pass was left already, they are past those batches
    return True


def go_on_from(loader: DataLoader[Any], earlier: DataLoader[Any]) -> None:
    """Have a new loader of a `Stream` go on from the one that it replaces, unless their data differ."""
    position = state_of(loader).position
    if position.run or position.loaded or not (Config(loader).stream and Config(earlier).stream):
        return
    with suppress(StateMismatch):
        restore(loader, bookmark_after_pass(earlier)())


def mix_on_from(loader: DataLoader[Any], earlier: DataLoader[Any], epoch: int) -> None:
    """From that epoch, have the sources of a new loader's mixture go on from those of the one it replaces."""
    new, old = Config(loader).source.mixture, Config(earlier).source.mixture
    if new is not None and old is not None and new.has_sources_of(old):
        new.state = new.state_after(old.state, epoch)


def restore(loader: DataLoader[Any], state: Mapping[str, Any]) -> None:
    """Load a state that no user has asked for. If a `Stream` has another `process` now, that only warns."""
    loader.load_state_dict(state)
    state_of(loader).position.strict = False


def has_ended(loader: DataLoader[Any]) -> bool:
    """Its latest pass has been read to the end, or such a state is loaded."""
    position = state_of(loader).position
    return not position.loaded.is_open if position.loaded else bool(position.run and position.run.is_finished)


def adopt_seed(loader: DataLoader[Any], state: Mapping[str, Any]) -> None:
    """Of the first rank's state, which this one cannot load, take a drawn seed that the ranks share."""
    drawn_seed.adopt(loader, _of_first_rank(state))


def place_in(state: Mapping[str, Any]) -> tuple[int, int | None]:
    """The epoch of a state's next batch, and the batches of it so far, or None between epochs."""
    saved = _of_first_rank(state)
    if saved.is_open:
        return saved.epochs.epoch, saved.progress.numbers_done or saved.progress.batches
    return saved.epochs.upcoming, None


def batches_left(loader: DataLoader[Any]) -> int | None:
    """Of the epoch that a loaded state is inside, if its order is computed by index or has `num_samples`."""
    loaded, config = state_of(loader).position.loaded, Config(loader)
    if config.stream:
        if not (loaded and loaded.is_open and loaded.stream and config.stream.num_samples):
            return None
        size, done = config.batch_size or 1, loaded.stream.slot - loaded.stream.epoch_slot
        turns = config.stream.epoch_turns(done, config.replicas, size if config.drop_last else 1)
        return math.ceil(turns / size)
    if not (loaded and loaded.is_open and config.source.is_indexed) or config.is_iterable:
        return None
    return config.indexed_batches(loaded.epochs.epoch, loaded.origin, loaded.progress).unread


def is_recut(loader: DataLoader[Any]) -> bool:
    """A loaded state is from inside an epoch that had another batch size, budget or number of ranks."""
    loaded = state_of(loader).position.loaded
    if loaded and loaded.stream:  # which keeps no record of that
        return batches_left(loader) is not None
    return loaded is not None and loaded.origin.position > 0 and loaded.origin.number == loaded.progress.high


def had_other_budget(loader: DataLoader[Any], state: Mapping[str, Any]) -> bool:
    """The loader has a `BucketSampler`, whose steps held more or less in that state's run."""
    config = Config(loader)
    return config.source.bucketed is not None and _of_first_rank(state).batching != config.batching()


def samples_before_padding(loader: DataLoader[Any]) -> int:
    """In all ranks' last batches of the next pass, which has `GatheredBatches`. 0 if they have no padding."""
    position, config = state_of(loader).position, Config(loader)
    start = position.loaded.origin.position if position.loaded and position.resumes(config) else 0
    shard, size = config.source.shard(loader.epoch, start), config.source.batch_size or 1
    last = (len(shard) - 1) % size + 1
    is_dropped = config.source.drop_last and last < size
    return last * shard.world - shard.padding if shard.padding and not is_dropped else 0


def seek(loader: DataLoader[Any], epoch: int, batches: int, *, was_torchs: bool) -> bool:
    """Without a state, have the next pass go on after that many batches. False if their order is unknown.

    With `was_torchs`, they came from torch's loader, under the sampler that the framework gave that.
    """
    config = Config(loader)
    source, torch_seed = config.source, None
    if batches and (config.is_iterable or config.stream or carries_state(loader)):
        return False
    if batches and was_torchs and any(map(_reorders, source.chain)):
        if not source.is_indexed or source.iterable.torch_seed is None:
            return False
        torch_seed = source.iterable.torch_seed + epoch
    if batches and not source.is_indexed and not _is_repeatable(source, epoch):
        return False
    source.set_epoch(epoch)
    epochs = EpochState(epoch, epoch, None, None, None, shuffle_is_set=True)
    saved = Checkpoint(
        **config.checkpoint_fields(),
        epochs=opened(epochs) if batches else epochs,
        is_open=batches > 0,
        origin=Origin(torch_seed=torch_seed),
        progress=Progress(batches, batches),
    )
    loader.load_state_dict(loader_format.to_state(saved, config.rank))
    return True


def _of_first_rank(state: Mapping[str, Any]) -> Checkpoint:
    return loader_format.from_state(state, 0, lambda kind, text: Exception(text))


def _has_own_sampler(config: Config) -> bool:
    """One that may draw or react to training as it is read."""
    return not (config.is_iterable or config.stream or config.source.is_indexed or config.source.free_batches)


def _reorders(sampler: object) -> bool:
    return isinstance(sampler, IndexedSampler) and sampler.identity().get("shuffle") is not False


def _is_repeatable(source: IndexSource, epoch: int) -> bool:
    """Whether the samplers' order depends on the epoch alone, judged by reading its start twice."""

    def start() -> str:
        source.set_epoch(epoch)
        return repr(list(islice(source.iterable, _COMPARED)))

    with global_rng.preserved():
        before = global_rng.marks()
        return start() == start() and global_rng.marks() == before
