"""Whether a saved checkpoint fits a loader, and what to change so that it does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stoker.call_context import derive
from stoker.errors import StateMismatch, mismatch
from stoker.loader.config import Config
from stoker.order.batches import Origin
from stoker.order.checkpoint import Checkpoint
from stoker.order.ledger import Mark

_RANK_FIELDS = ("rank", "world size", "sampler rank")
_RANK_ADVICE = (
    "Save and load one state for each rank. With stoker.DistributedSampler or MixtureSampler, in order, "
    "a state loads on any rank and world size."
)


def fit(saved: Checkpoint, config: Config) -> tuple[Checkpoint, list[StateMismatch]]:
    """The checkpoint as this loader can use it, and each way in which that is not exact."""
    data, dealt, place = config.data(), config.dealt(), config.place()
    problems = _differences(saved.data, data)
    fitted = replace(saved, data=data, dealt=dealt, place=place, is_portable=config.is_portable)
    if saved.data.get("dataset kind") != data["dataset kind"]:
        return replace(
            fitted, is_open=False, mark=Mark(), reading=None, base_seed=None, template=None
        ), problems
    problems += _fit_place(saved, fitted, config)
    if saved.data.get("whether the dataset has a state") and not config.is_stateful:
        fitted.mark = fitted.mark._replace(lanes=tuple(lane.without_state() for lane in fitted.mark.lanes))
    if saved.is_open and saved.dealt != dealt:
        problems += _deal_again(saved, fitted, config)
    if fitted.is_portable and (holes := fitted.mark.holes):
        # Its own states are to be the same on all ranks, which gaps are not.
        problems.append(
            mismatch("in_order", False, True, "The state has gaps, where batches overtook others.")
        )
        fitted.mark = fitted.mark._replace(high=holes[0], holes=())
    if problems and fitted.reading:
        fitted.reading = replace(fitted.reading, digest=None)
    return fitted, problems


def _differences(saved: dict[str, Any], present: dict[str, Any], advice: str = "") -> list[StateMismatch]:
    return [
        mismatch(
            name if name.startswith(("whether", "num_")) else f"the {name}", saved.get(name), value, advice
        )
        for name, value in present.items()
        if saved.get(name) != value
    ]


def _fit_place(saved: Checkpoint, fitted: Checkpoint, config: Config) -> list[StateMismatch]:
    was, now = saved.place or {}, config.location()
    if was == now or (saved.place is None and fitted.place is None):
        return []
    problems = _differences(was, {name: now[name] for name in _RANK_FIELDS}, _RANK_ADVICE)
    is_own_rank = not problems
    if saved.is_portable:
        problems = []
    if not is_own_rank:
        fitted.mark = fitted.mark._replace(errors=())
        fitted.generators, fitted.template = [], None
    has_same_workers = was.get("num_workers") == now["num_workers"]
    is_in_streams = saved.is_open or any(lane.snapshot.state for lane in saved.mark.lanes)
    if not has_same_workers and (config.is_stream or config.is_stateful) and is_in_streams:
        advice = "Each worker has its own place in an iterable or stateful dataset."
        problems.append(mismatch("num_workers", was.get("num_workers"), now["num_workers"], advice))
    if not (is_own_rank and has_same_workers):
        fitted.mark = fitted.mark._replace(lanes=())
        if saved.base_seed is not None or saved.is_open:
            # New streams of noise, so that no worker repeats its own or another rank's.
            key = derive(saved.base_seed, saved.epoch, saved.mark.high, config.rank, config.workers)
            fitted.base_seed = int.from_bytes(key[:7], "little")
    if not saved.is_open and was.get("persistent_workers") and not config.persistent:
        fitted.mark, fitted.base_seed = fitted.mark._replace(lanes=()), None
    return problems


def _deal_again(saved: Checkpoint, fitted: Checkpoint, config: Config) -> list[StateMismatch]:
    mark, size = saved.mark, saved.dealt["batch size"] or 1
    done = mark.holes[0] if mark.holes else mark.high
    if config.source.is_indexed and not config.is_stream:
        taken = (done - saved.origin.number) * size * saved.dealt["number of replicas"]
        fitted.origin = Origin(done, saved.origin.position + taken)
        fitted.mark = fitted.mark._replace(high=done, holes=())
        if not mark.holes:
            return []
    elif not config.is_stream:
        done = done * size // (fitted.dealt["batch size"] or 1)
        fitted.mark = fitted.mark._replace(high=done, holes=(), anchor=None)
        fitted.reading = fitted.reading and replace(
            fitted.reading, reads=min(done, fitted.reading.reads), owed=None
        )
    advice = "Only an epoch in order, with seed= or one of Stoker's samplers, can be cut up anew."
    return _differences(saved.dealt, fitted.dealt, advice)
