"""Whether a saved checkpoint fits a loader, and what to change so that it does."""

from __future__ import annotations

from typing import Any

from stoker.call_context import derived_seed
from stoker.errors import StateMismatch, mismatch
from stoker.loader.config import Config
from stoker.sampling.bucket_plan import CannotShare, Capacity, Line
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.state.inner import EPOCH, MODULE, STATE, only
from stoker.state.progress import Checkpoint, MixtureState, Origin, Progress, SamplerState, Seeds, WorkerState
from stoker.stream import positions

Fitted = tuple[Checkpoint, list[StateMismatch]]

_RANK_FIELDS = ("rank", "world size", "sampler rank")
_RANK_ADVICE = (
    "Save and load one state for each rank. With stoker.DistributedSampler, MixtureSampler or BucketSampler, "
    "in order and on a stateless dataset, a state loads on any rank and world size."
)
_CUT_ADVICE = "Only an epoch in order, with seed= or one of Stoker's samplers, can be cut up anew."
_CAPACITY_FIELDS = ("budget", "max_batch_size", "number of replicas")


def fit(saved: Checkpoint, config: Config) -> Fitted:
    """The checkpoint as this loader can use it, and each way in which that is not exact."""
    fitted = saved._replace(**config.checkpoint_fields())
    fixed = {name: value for name, value in fitted.identity.items() if name != "weights"}  # see `_mix_anew`
    problems = _differences(saved.identity, fixed)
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
    fitted, found = _mix_anew(saved, fitted, config)
    problems += found
    if saved.is_open and config.source.bucketed is not None:
        fitted, found = _plan_anew(saved, fitted, config.source.bucketed)
        problems += found
    elif saved.is_open and saved.batching != fitted.batching:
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
    if not (config.is_iterable or source.gives_indices or source.is_indexed):
        return (
            "Save and load one state for each rank. Only a batch_sampler that is torch's own BatchSampler or "
            "stoker.BucketSampler can go on with another rank or world size: Stoker cannot tell where a "
            "wrapper, a subclass with its own __iter__ or any other cuts its batches."
        )
    return _RANK_ADVICE


def _cut_anew(saved: Checkpoint, fitted: Checkpoint, config: Config) -> Fitted:
    """For another batch size or number of ranks."""
    progress, size = saved.progress, saved.batching["batch size"] or 1
    done = _first_owed(progress)
    if config.source.is_indexed and not config.is_iterable:
        origin = saved.origin._replace(number=done, position=_position(saved))
        fitted = _with(fitted, high=done, holes=())._replace(origin=origin)
        if not progress.holes:
            return fitted, []
    elif not config.is_iterable:
        done = done * size // (fitted.batching["batch size"] or 1)
        cursor = fitted.cursor and fitted.cursor._replace(reads=min(done, fitted.cursor.reads), owed=None)
        fitted = _with(fitted, high=done, holes=(), sampler=SamplerState())._replace(cursor=cursor)
    advice = _CUT_ADVICE if config.source.gives_indices else ""
    return fitted, _differences(saved.batching, fitted.batching, advice)


def _plan_anew(saved: Checkpoint, fitted: Checkpoint, sampler: BucketSampler) -> Fitted:
    """For a `BucketSampler`, which may have another budget or number of ranks."""
    if saved.identity.get("digest of the lengths") != sampler.buckets.digest:  # which is a problem already
        return fitted._replace(origin=Origin()), []
    if saved.batching == fitted.batching:
        return fitted, []
    was, now = (Capacity(*(each.batching[name] for name in _CAPACITY_FIELDS)) for each in (saved, fitted))
    done, origin = _first_owed(saved.progress), saved.origin
    taken = sampler.plan(saved.epochs.epoch, was, origin.taken).taken_after(done - origin.number)
    problems = _differences(saved.batching, fitted.batching, _CUT_ADVICE) if saved.progress.holes else []
    try:
        Line(sampler.buckets, now, taken).count_steps()
    except CannotShare as error:
        advice = "Or load with strict=False, which leaves them out of this epoch."
        problems.append(StateMismatch(f"The state is too near its epoch's end: the last {error} {advice}"))
        taken = tuple(sampler.buckets.counts.tolist())
    fitted = _with(fitted, high=done, holes=())
    return fitted._replace(origin=Origin(done, sum(taken), taken=taken)), problems


def _mix_anew(saved: Checkpoint, fitted: Checkpoint, config: Config) -> Fitted:
    """For a `MixtureSampler`, which may have other weights."""
    sampler, earlier, epochs = config.source.mixture, saved.mixture, saved.epochs
    if sampler is None:
        return fitted, []
    if earlier is None or len(earlier.weights) != len(sampler.weights):
        was, now = saved.identity.get("weights"), fitted.identity.get("weights")
        advice = "This state has only their digest: load it with the saved weights, and save it again."
        problems = [mismatch("the weights", was, now, advice)] if was and not earlier and was != now else []
        return fitted._replace(mixture=MixtureState(sampler.weights, (0,) * len(sampler.weights))), problems
    if not saved.is_open:
        return fitted._replace(mixture=sampler.state_after(earlier, epochs.upcoming)), []
    fitted = fitted._replace(mixture=sampler.state_after(earlier, epochs.epoch, _position(saved)))
    if sampler.has_weights(earlier.weights) or (config.source.is_indexed and not saved.progress.holes):
        return fitted, []
    advice = "Inside an epoch they can change only if it is in order, and the sampler is the loader's own."
    return fitted, [mismatch("the weights", earlier.weights, sampler.weights, advice)]


def _first_owed(progress: Progress) -> int:
    return progress.holes[0] if progress.holes else progress.high


def _position(saved: Checkpoint) -> int:
    """That of the first batch that is owed, in the order of all ranks."""
    a_step = (saved.batching["batch size"] or 1) * saved.batching["number of replicas"]
    return int(saved.origin.position + (_first_owed(saved.progress) - saved.origin.number) * a_step)
