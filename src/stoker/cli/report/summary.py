"""A folder of logs as findings, and as one track for each worker of each loader."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from stoker.cli.report.digest import Digest, digest_all
from stoker.cli.report.lives import part
from stoker.cli.report.logs import BadLog, Floats, Log, Table, find_logs
from stoker.cli.report.rules import MIN_LOOP_SECONDS, diagnose
from stoker.cli.report.usage import Loop, Usage
from stoker.cli.report.worker_counts import WorkerCount, counted
from stoker.diagnostics.findings import printable

_EVIDENCE_SHOWN = 4
Loader = tuple[int, int]  # rank and loader_id
Span = tuple[float, float]  # start and end


@dataclasses.dataclass(frozen=True)
class SharedFinding:
    """A finding, with the evidence from every rank and run that has it, the latest first."""

    kind: str
    title: str
    evidence: list[str]
    remedy: str

    def first_evidence(self) -> list[str]:
        more = len(self.evidence) - _EVIDENCE_SHOWN
        return self.evidence[:_EVIDENCE_SHOWN] + [f"And {more:,} more, which --json lists."] * (more > 0)


@dataclasses.dataclass(frozen=True)
class Totals:
    """One log's figures over its whole time: a row of the report's table."""

    name: str
    host: str
    rank: int
    worker: int | None
    starts: int
    rows: int
    seconds: float
    cpu_percent: float | None
    peak_rss_bytes: float | None
    peak_private_bytes: float | None
    read_chars_per_second: float | None
    samples_per_second: float | None
    wait_fraction: float | None


@dataclasses.dataclass(frozen=True)
class Track:
    """One log's totals, and its readings over time for the plots."""

    totals: Totals
    stretches: Table


@dataclasses.dataclass(frozen=True)
class Summary:
    """All that a report says, before it is printed or drawn."""

    folder: Path
    findings: list[SharedFinding]
    all_clear: str  # what to say if there are no findings
    tracks: list[Track]
    worker_counts: list[WorkerCount]
    runs: list[Span]  # the periods in which anything was logged
    notes: list[str]


def summarise(folder: Path, show: Callable[[str], object] = str) -> Summary:
    """`show` is told how far the reading is."""
    logs = find_logs(folder)
    digests: list[Digest] = []
    notes: list[str] = []
    for number, each in enumerate(digest_all(logs), 1):
        show(f"Read {number} of {len(logs)} logs")
        name = each.log.path.name
        if each.cut_off:
            notes.append(f"{name}: left out {each.cut_off:,} incomplete row{'s' * (each.cut_off > 1)}.")
        if each.lives:
            digests.append(each)
        else:
            notes.append(f"{name} has no whole rows.")
    if not digests:
        raise BadLog(f"the logs in {folder} have no rows to report on: {notes[0]}")
    spans = _spans(digests)
    places = _places(spans)
    tracks = _tracks(digests, places)
    if not any(track.totals.worker is None for track in tracks):
        all_clear = "No findings, but waiting cannot be judged: the folder has no trainer's log."
    elif all(track.totals.wait_fraction is None for track in tracks):
        all_clear = "No findings, but the loop was too short to judge waiting."
    else:
        all_clear = "No findings: the loader kept up, and the logs show no fault in its workers."
    findings, counts = _findings(digests, spans, places), _worker_counts(digests, spans, places)
    return Summary(folder, findings, all_clear, tracks, counts, _runs(spans), notes)


def format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _spans(digests: Sequence[Digest]) -> dict[Loader, Span]:
    spans: dict[Loader, Span] = {}
    for each in digests:
        for loader_id, lives in each.lives_by_loader():
            loader, start, end = (each.log.rank, loader_id), lives["start"].min(), lives["end"].max()
            earliest, latest = spans.get(loader, (start, end))
            spans[loader] = float(min(earliest, start)), float(max(latest, end))
    return spans


def _places(spans: Mapping[Loader, Span]) -> dict[Loader, int]:
    """Number a rank's loaders from 1. Those open at once differ; a resumed run takes its number again."""
    places = {}
    taken_until: dict[int, dict[int, float]] = defaultdict(dict)
    for loader, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        taken = taken_until[loader[0]]
        places[loader] = next((place for place, until in taken.items() if until < start), len(taken) + 1)
        taken[places[loader]] = end
    return places


def _runs(spans: Mapping[Loader, Span]) -> list[Span]:
    runs: list[Span] = []
    for start, end in sorted(spans.values()):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], end)
        else:
            runs.append((start, end))
    return runs


def _findings(
    digests: Sequence[Digest], spans: Mapping[Loader, Span], places: Mapping[Loader, int]
) -> list[SharedFinding]:
    loops: dict[Loader, Loop] = {}
    trainers: dict[Loader, Usage] = {}
    workers: dict[Loader, list[Usage]] = defaultdict(list)
    for each in digests:
        for loader_id, usage in each.usages.items():
            loader = each.log.rank, loader_id
            if each.log.worker is None:
                loops[loader], trainers[loader] = each.loops[loader_id], usage
            else:
                workers[loader].append(usage)
    several_ranks = len({rank for rank, _ in spans}) > 1
    several_loaders = max(places.values()) > 1
    several_runs = len({(loader[0], place) for loader, place in places.items()}) < len(places)
    shared: dict[tuple[str, str], SharedFinding] = {}
    for loader in sorted(spans, key=lambda loader: (-(spans[loader][1] // 60), loader[0], -spans[loader][0])):
        parts = [f"rank {loader[0]}"] * several_ranks + [f"loader {places[loader]}"] * several_loaders
        where = ", ".join(parts + [f"run of {format_time(spans[loader][0])}"] * several_runs)
        for finding in diagnose(loops.get(loader), trainers.get(loader), workers[loader]):
            empty = SharedFinding(finding.kind, finding.title, [], finding.remedy)
            evidence = f"{where[0].upper()}{where[1:]}: {finding.evidence}" if where else finding.evidence
            shared.setdefault((finding.kind, finding.remedy), empty).evidence.append(evidence)
    return list(shared.values())


def _worker_counts(
    digests: Sequence[Digest], spans: Mapping[Loader, Span], places: Mapping[Loader, int]
) -> list[WorkerCount]:
    lives: dict[Loader, dict[int, list[Table]]] = defaultdict(lambda: defaultdict(list))
    for each in digests:
        if each.log.worker is not None:
            for loader_id, table in each.lives_by_loader():
                lives[each.log.rank, loader_id][each.log.worker].append(table)
    runs: dict[tuple[int, int], list[Table]] = defaultdict(list)
    for loader in sorted(spans, key=spans.__getitem__):
        runs[loader[0], places[loader]].append(counted(lives[loader], *spans[loader]))
    several_ranks, several_loaders = len({rank for rank, _ in spans}) > 1, max(places.values()) > 1
    counts = []
    for (rank, place), tables in sorted(runs.items()):
        parts = [f"rank {rank}"] * several_ranks + [f"loader {place}"] * several_loaders
        stretches = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        counts.append(WorkerCount(" ".join([*parts, "workers"]), rank, stretches))
    return counts


def _tracks(digests: Sequence[Digest], places: Mapping[Loader, int]) -> list[Track]:
    several_hosts = len({each.log.host for each in digests}) > 1
    several_ranks = len({each.log.rank for each in digests}) > 1
    several_loaders = max(places.values()) > 1
    tracks = []
    for each in digests:
        log = each.log
        loaders_at: dict[int, list[float]] = defaultdict(list)
        for loader_id in np.unique(each.lives["loader_id"]).tolist():
            loaders_at[places[log.rank, int(loader_id)]].append(loader_id)
        for place, loader_ids in loaders_at.items():
            parts = [printable(log.host)] * several_hosts + [f"rank {log.rank}"] * several_ranks
            parts += [f"loader {place}"] * several_loaders
            name = " ".join([*parts, "trainer" if log.worker is None else f"worker {log.worker}"])
            lives, stretches = _of(each.lives, loader_ids), _of(each.stretches, loader_ids)
            tracks.append(((log.rank, place), Track(_totals(name, log, lives, stretches), stretches)))
    return [track for _, track in sorted(tracks, key=lambda pair: pair[0])]


def _of(table: Table, loader_ids: Sequence[float]) -> Table:
    return part(table, np.isin(table["loader_id"], loader_ids))


def _totals(name: str, log: Log, lives: Table, stretches: Table) -> Totals:
    seconds = stretches["end"] - stretches["start"]

    def total(column: str) -> float:
        return float(np.nansum(stretches[column] * seconds))

    def rate(column: str, scale: float = 1) -> float | None:
        known = float(seconds[np.isfinite(stretches[column])].sum())
        return round(scale * total(column) / known, 1) if known else None

    looped = total("loop_seconds")
    return Totals(
        name=name,
        host=log.host,
        rank=log.rank,
        worker=log.worker,
        starts=len(lives["rows"]),
        rows=int(lives["rows"].sum()),
        seconds=round(float((lives["end"] - lives["start"]).sum()), 3),
        cpu_percent=rate("cpu", 100),
        peak_rss_bytes=_peak(lives["rss_bytes"]),
        peak_private_bytes=_peak(lives["private_bytes"]),
        read_chars_per_second=rate("read_chars"),
        samples_per_second=round(total("samples") / looped, 1) if looped else None,
        wait_fraction=round(total("wait_seconds") / looped, 3) if looped >= MIN_LOOP_SECONDS else None,
    )


def _peak(values: Floats) -> int | None:
    return int(np.nanmax(values)) if np.isfinite(values).any() else None
