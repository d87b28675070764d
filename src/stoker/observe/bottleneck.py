"""Rules that turn `Stats` into findings, and into one sentence."""

from __future__ import annotations

import dataclasses

from stoker.observe.counters import SLOWEST
from stoker.observe.findings import SATURATED, WAITING, Finding, format_seconds
from stoker.observe.stats import Stats, stage_name

_BLOCKED = 0.6
_OUTLIER_RATIO, _OUTLIER_SECONDS = 20, 0.05  # less may be the operating system's doing
_OUTLIERS_SHARE = 0.2


def explained(stats: Stats) -> Stats:
    """With the findings that follow from its numbers, and the bottleneck."""
    if not stats.batches:
        return stats
    waiting = f"{stats.wait_fraction:.0%} of its loop"
    if stats.wait_fraction < WAITING:
        sentence = f"The trainer is the bottleneck: it waits for data for only {waiting}."
        return dataclasses.replace(stats, bottleneck=sentence)
    found = None if stats.stages else slow_samples(stats) or waiting_on_io(stats)
    cause = _stage_at_fault(stats) if stats.stages else _step_at_fault(stats, found)
    findings = (*stats.findings, found) if found else stats.findings
    return dataclasses.replace(
        stats, findings=findings, bottleneck=f"The trainer waits for {waiting}, {cause}."
    )


def slow_samples(stats: Stats) -> Finding | None:
    listed = sum(len(slow.index) if slow.is_batch else 1 for slow in stats.slowest)
    if stats.samples <= listed:
        return None
    usual = max(0.0, stats.fetch_seconds - sum(slow.seconds for slow in stats.slowest)) / (
        stats.samples - listed
    )
    outliers = [
        slow
        for slow in stats.slowest
        if not slow.is_first
        and slow.seconds
        >= max(_OUTLIER_SECONDS, _OUTLIER_RATIO * usual * (len(slow.index) if slow.is_batch else 1))
    ]
    # A full list of outliers stands for an unknown number more.
    if (
        len(outliers) < SLOWEST
        and sum(slow.seconds for slow in outliers) <= _OUTLIERS_SHARE * stats.fetch_seconds
    ):
        return None
    return Finding(
        "slow-samples",
        "A few samples are slow",
        f"Where the others average {format_seconds(usual)}, "
        + ", ".join(f"{slow.name} took {format_seconds(slow.seconds)}" for slow in outliers[:3])
        + ".",
        "Repair or cache them. With seed= or in_order=False, the other workers go on meanwhile.",
    )


def waiting_on_io(stats: Stats) -> Finding | None:
    loading = stats.fetch_seconds + stats.collate_seconds + stats.transform_seconds
    if stats.blocked_fraction < _BLOCKED or stats.fetch_seconds < loading / 2 or _workers_rest(stats):
        return None
    return Finding(
        "waiting-on-io",
        "Loading waits on I/O",
        f"For {stats.blocked_fraction:.0%} of the time in the dataset, nothing was being computed.",
        "Overlap more reads with concurrency= (map-style datasets) or more workers, or use faster storage.",
    )


def _workers_rest(stats: Stats) -> bool:
    return bool(stats.worker_busy) and max(stats.worker_busy) < SATURATED / 2


def _step_at_fault(stats: Stats, found: Finding | None) -> str:
    if found and found.kind == "slow-samples":
        slow = next(slow for slow in stats.slowest if not slow.is_first)
        return f"held up by a few slow samples, such as {slow.name}"
    if found:
        return "because fetching samples waits on I/O: raise concurrency or num_workers"
    steps = {
        "fetching samples from the dataset": stats.fetch_seconds,
        "collating": stats.collate_seconds,
        "batch_transform": stats.transform_seconds,
        "the transfer from the workers": stats.transfer_seconds,
    }
    step, total = max(steps, key=steps.__getitem__), sum(steps.values())
    if stats.device_seconds > max(total / max(1, len(stats.worker_busy)), stats.wait_seconds / 2):
        return "mostly for the device stage: make device_transform cheaper, or the batches smaller"
    if not stats.worker_busy:
        return f"mostly for {step}, with no workers: set num_workers"
    if _workers_rest(stats):
        return (
            "though the workers are mostly idle: the time goes to starting them (see persistent_workers), "
            "to the sampler or to receiving batches"
        )
    part = steps[step] / (total or 1)
    return f"because the workers spend {part:.0%} of their time on {step}: add workers or make it cheaper"


def _stage_at_fault(stats: Stats) -> str:
    number, stage = max(enumerate(stats.stages), key=lambda pair: pair[1].busy)
    if stage.busy < stats.wait_fraction / 4:
        return "though no stage is busy: the time goes to starting workers and to passing items on"
    return f"mostly for {stage_name(number, stage.name)}, which is busy for {stage.busy:.0%} of it"
