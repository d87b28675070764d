"""Whether a saved checkpoint fits a loader, and what to change so that it does."""

from __future__ import annotations

from typing import Any

from stoker.call_context import derived_seed
from stoker.errors import StateMismatch, mismatch
from stoker.loader.config import Config
from stoker.state.inner import EPOCH, MODULE, STATE, only
from stoker.state.progress import Checkpoint, SamplerState, Seeds, WorkerState
from stoker.stream import positions

Fitted = tuple[Checkpoint, list[StateMismatch]]

_RANK_FIELDS = ("rank", "world size", "sampler rank")
_RANK_ADVICE = (
    "Save and load one state for each rank. With stoker.DistributedSampler or MixtureSampler, in order, "
    "a state loads on any rank and world size."
)


def fit(saved: Checkpoint, config: Config) -> Fitted:
    """The checkpoint as this loader can use it, and each way in which that is not exact."""
    fitted = saved._replace(**config.checkpoint_fields())
    problems = _differences(saved.identity, fitted.identity)
    if saved.identity.get("dataset kind") != fitted.identity["dataset kind"]:
        epochs = saved.epochs._replace(following=saved.epochs.epoch)
        return Checkpoint(**config.checkpoint_fields(), epochs=epochs, generators=saved.generators), problems
    if config.stream:
        if saved.stream:
            position, found = positions.fitted(config.stream, saved.stream, config.replicas)
            fitted, problems = fitted._replace(stream=position), problems + found
        return fitted, problems
    fitted, found = _move(saved, fitted, config)
    problems += found
    progress = fitted.progress
    if saved.identity.get("whether the dataset has a state") and not config.is_stateful:
        fitted = _with(fitted, workers=tuple(worker.without_state() for worker in progress.workers))
    if saved.is_open and saved.batching != fitted.batching:
        fitted, found = _cut_anew(saved, fitted, config)
        problems += found
    if fitted.is_portable and (holes := fitted.progress.holes):
        # Its own states are to be the same on all ranks, which gaps are not.
        problems.append(
            mismatch("in_order", False, True, "The state has gaps, where batches overtook others.")
        )
        fitted = _with(fitted, high=holes[0], holes=())
    if problems and fitted.cursor:
        fitted = fitted._replace(cursor=fitted.cursor._replace(digest=None))
    return fitted, problems


def _with(checkpoint: Checkpoint, **progress: Any) -> Checkpoint:
    return checkpoint._replace(progress=checkpoint.progress._replace(**progress))


def _differences(saved: dict[str, Any], present: dict[str, Any], advice: str = "") -> list[StateMismatch]:
    return [
        mismatch(
            name if name.startswith(("whether", "num_")) else f"the {name}", saved.get(name), value, advice
        )
        for name, value in present.items()
        if saved.get(name) != value
    ]


def _move(saved: Checkpoint, fitted: Checkpoint, config: Config) -> Fitted:
    """To this rank and its number of workers."""
    was, now = saved.location or {}, config.location()
    if was == now or (saved.location is None and fitted.location is None):
        return fitted, []
    problems = _differences(was, {name: now[name] for name in _RANK_FIELDS}, _rank_advice(config))
    is_own_rank, has_same_workers = not problems, was.get("num_workers") == now["num_workers"]
    has_inner_states = any(_has_changed_inner_state(each, saved) for each in saved.progress.workers)
    if saved.is_portable and not has_inner_states:
        problems = []
    if not is_own_rank:
        inner = saved.inner and only(saved.inner, STATE, MODULE, EPOCH)
        fitted = _with(fitted, errors=())._replace(generators=[], template=None, inner=inner, copied=None)
    is_in_streams = saved.is_open or any(worker.snapshot.state for worker in saved.progress.workers)
    is_bound = has_inner_states or ((config.is_iterable or config.is_stateful) and is_in_streams)
    if not has_same_workers and is_bound:
        advice = "Each worker has its own place in an iterable or stateful dataset."
        problems.append(mismatch("num_workers", was.get("num_workers"), now["num_workers"], advice))
    if not saved.is_open and was.get("persistent_workers") and not config.persistent:
        fitted = _with(fitted, workers=())._replace(seeds=Seeds(shared=saved.seeds.shared))
    elif not (is_own_rank and has_same_workers):
        fitted = _with(fitted, workers=())
        if saved.seeds.base is not None or saved.is_open:
            # New random numbers, so that no worker repeats its own or another rank's.
            base = derived_seed(
                saved.seeds.base, saved.epochs.epoch, saved.progress.high, config.rank, config.workers
            )
            fitted = fitted._replace(seeds=saved.seeds._replace(base=base))
    return fitted, problems


def _has_changed_inner_state(worker: WorkerState, saved: Checkpoint) -> bool:
    """A worker process starts with none, and the trainer with all that there are."""
    snapshot = worker.latest if saved.copied is None else worker.snapshot
    return bool(snapshot and only(snapshot.inner, STATE, MODULE))


def _rank_advice(config: Config) -> str:
    source = config.source
    if not (config.is_iterable or source.gives_indices):
        return (
            "Save and load one state for each rank. Only a batch_sampler that is torch's own BatchSampler "
            "can go on with another rank or world size: Stoker cannot tell where another cuts its batches."
        )
    return _RANK_ADVICE


def _cut_anew(saved: Checkpoint, fitted: Checkpoint, config: Config) -> Fitted:
    """For another batch size or number of ranks."""
    progress, size = saved.progress, saved.batching["batch size"] or 1
    done = progress.holes[0] if progress.holes else progress.high
    if config.source.is_indexed and not config.is_iterable:
        taken = (done - saved.origin.number) * size * saved.batching["number of replicas"]
        fitted = _with(fitted, high=done, holes=())._replace(
            origin=saved.origin._replace(number=done, position=saved.origin.position + taken)
        )
        if not progress.holes:
            return fitted, []
    elif not config.is_iterable:
        done = done * size // (fitted.batching["batch size"] or 1)
        cursor = fitted.cursor and fitted.cursor._replace(reads=min(done, fitted.cursor.reads), owed=None)
        fitted = _with(fitted, high=done, holes=(), sampler=SamplerState())._replace(cursor=cursor)
    advice = "Only an epoch in order, with seed= or one of Stoker's samplers, can be cut up anew."
    return fitted, _differences(
        saved.batching, fitted.batching, advice if config.source.gives_indices else ""
    )
