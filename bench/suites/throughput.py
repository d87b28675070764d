"""Samples a second beside torch, torchdata, SPDL and Grain, each at its best settings."""

from __future__ import annotations

import gc
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from bench.contenders import PEERS, import_library, run_loader, settings_for_computing, settings_for_waiting
from bench.harness import (
    MeasurementFailed,
    MeasurementTimedOut,
    Options,
    Table,
    cell,
    in_fresh_process,
    progress,
    times,
    with_spread,
)
from bench.measure import QUICK, Budget, Run, consume
from bench.workloads import CORES, WORKLOADS

TITLE = "Samples a second"
PEER_SETTINGS = Path(__file__).parent.parent / "peer_settings.json"
CLOSE_BEHIND = 0.8  # whatever is slower than this share of the fastest is not measured again
RUN_TIMEOUT = 60.0  # the longest budget is 15 s, and many workers may take as long again to start and stop
SEARCH_TIMEOUT = 180.0
WORKERS_A_TRIAL = (
    8  # more of them take longer over their first batches, so their trial is longer in proportion
)


@dataclass(frozen=True)
class Case:
    """A row of the table: a workload, and Stoker's settings for it."""

    workload: str
    stoker: dict
    reads: int = 0  # for samples that wait: how many may be read at once
    variant: str = ""
    size: int | None = None  # in samples, if not the workload's default

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.workload, self.variant]))

    def budget(self, options: Options) -> Budget:
        if options.quick:
            return QUICK
        # Among slow samples, how much is read ahead is chance at any place but the end of an epoch.
        # Where the stragglers fall in one epoch is chance too, so several are timed.
        if self.workload == "stragglers":
            return Budget(warm_up=4.0, at_least=6.0, at_most=10.0)
        return Budget(warm_up=4.0) if self.reads else Budget(at_least=2.0)

    def peer_settings(self) -> dict[str, list[dict]]:
        workload = WORKLOADS[self.workload]
        if self.reads:
            return settings_for_waiting(workload, self.reads, self.stoker.get("in_order", True))
        return settings_for_computing(workload)


def on_every_core(workload: str, samples_a_core: int) -> Case:
    """The epoch grows with the workers, or its start and end would be most of it."""
    return Case(workload, {"num_workers": CORES}, size=samples_a_core * CORES)


STRAGGLERS = Case("stragglers", {"num_workers": 8, "seed": 0}, reads=8, variant="in order")
CASES = [
    on_every_core("photos", 512),
    on_every_core("clips", 128),
    on_every_core("rows", 100_000),
    on_every_core("tokens", 8_000),
    Case("tensors", {"num_workers": 0}),
    STRAGGLERS,
    Case("stragglers", {"num_workers": 8, "in_order": False}, reads=8, variant="any order"),
    Case("latency", {"num_workers": 4, "concurrency": 32}, reads=128),
]


@dataclass
class Outcome:
    """A loader's finished runs, and what kept it from more."""

    runs: list[Run] = field(default_factory=list)
    failure: str = ""

    @property
    def rates(self) -> list[float]:
        return [run.rate for run in self.runs]

    def __str__(self) -> str:
        return ", then ".join(filter(None, [self.runs and with_spread(self.rates), self.failure]))


def trial_rate(loader: Iterable, seconds: float) -> float:
    """A rough rate from the start of one epoch. Workers deliver in bursts, so take it at a burst's end."""
    start, samples, best = time.perf_counter(), 0, 0.0
    for batch in loader:
        samples += consume(batch)
        elapsed = time.perf_counter() - start
        if elapsed > seconds / 2:
            best = max(best, samples / elapsed)
        if elapsed > seconds:
            break
    return max(best, samples / elapsed)


def start_allowance(settings: dict) -> float:
    workers = max(settings.get(name, 0) for name in ("num_workers", "processes", "threads"))
    return max(1, workers / WORKERS_A_TRIAL)


def described(settings: dict) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def search(library: str, case: Case, seconds: float) -> dict:
    """The library's best settings: short trials where the cores are the limit, and a longer one to decide."""
    workload = WORKLOADS[case.workload]
    dataset = workload.build(case.size) if case.size else workload.build()
    open_loader = import_library(library)

    def rate(settings: dict, seconds: float) -> float:
        gc.collect()  # stops the workers of the trial before
        with open_loader(dataset, workload, **settings) as loader:
            return trial_rate(loader, seconds)

    candidates = case.peer_settings()[library]
    if not case.reads:
        rate(candidates[0], seconds / 4)  # so that the first trial does not pay for a cold process
        rates = [rate(settings, seconds * start_allowance(settings)) for settings in candidates]
        for settings, found in zip(candidates, rates, strict=True):
            progress(f"  {library} {described(settings)}: {cell(found)}")
        second, first = sorted(range(len(rates)), key=rates.__getitem__)[-2:]
        if rates[second] < CLOSE_BEHIND * rates[first]:
            return candidates[first]
        candidates = [candidates[first], candidates[second]]
    return max(candidates, key=lambda settings: rate(settings, 2.5 * seconds))


def best_settings(case: Case, options: Options) -> dict[str, dict]:
    """As the latest search on as many cores stored them. On another kind of machine, search again.

    A peer whose search fails is left out, and is searched for again the next time.
    """
    by_cores = json.loads(PEER_SETTINGS.read_text())
    known = by_cores.setdefault(f"{CORES} cores", {}).setdefault(case.name, {})
    seconds = 0.2 if options.quick else 0.7
    for peer in PEERS:
        if options.search or peer not in known:
            progress(f"{case.name}: searching for {peer}'s best settings")
            try:
                known[peer] = in_fresh_process(search, peer, case, seconds, timeout=SEARCH_TIMEOUT)
            except MeasurementFailed as error:
                progress(str(error))
                known.pop(peer, None)
            if not options.quick:
                PEER_SETTINGS.write_text(json.dumps(by_cores, indent=1) + "\n")
    return {peer: known[peer] for peer in PEERS if peer in known}


def add_run(outcome: Outcome, library: str, case: Case, settings: dict, options: Options) -> None:
    """A peer that fails is not run again. Stoker's failure fails the suite."""
    if outcome.failure:
        return
    arguments = (library, case.workload, settings, case.budget(options), case.size)
    try:
        outcome.runs.append(in_fresh_process(run_loader, *arguments, timeout=RUN_TIMEOUT))
    except MeasurementFailed as error:
        if library == "Stoker":
            raise
        progress(str(error))
        outcome.failure = "timed out" if isinstance(error, MeasurementTimedOut) else "failed"
    else:
        progress(f"  {library}: {cell(outcome.rates[-1])}")  # a suite that is stopped leaves these


def measure(case: Case, settings: dict[str, dict], options: Options) -> dict[str, Outcome]:
    progress(f"{case.name}: measuring")
    names = ("Stoker",) if options.stoker_only else ("Stoker", *PEERS)
    outcomes = {name: Outcome(failure="" if name in settings else "search failed") for name in names}
    for name, chosen in settings.items():
        add_run(outcomes[name], name, case, chosen, options)
    first = {name: outcome.rates[0] for name, outcome in outcomes.items() if outcome.runs}
    fastest = max((first[peer] for peer in PEERS if peer in first), default=0)
    # Waiting hardly depends on the machine's speed, so fewer runs settle it.
    least = fastest if case.reads else CLOSE_BEHIND * fastest
    repeats = min(options.repeats, 2) if case.reads else options.repeats
    close = [name for name in first if name == "Stoker" or first[name] >= least]
    for name in close * (repeats - 1):  # in turns, so that drift falls on all alike
        add_run(outcomes[name], name, case, settings[name], options)
    return outcomes


def summary_row(case: Case, outcomes: dict[str, Outcome]) -> dict:
    rates = {name: outcome.rates for name, outcome in outcomes.items() if outcome.runs}
    row = {"workload": case.name, **{name: str(outcome) for name, outcome in outcomes.items()}}
    if peers := [median(rates[peer]) for peer in PEERS if peer in rates]:
        row["ratio"] = times(median(rates["Stoker"]) / max(peers))
    return row | {"_rates": rates}


def detail_row(label: str, settings: dict, runs: list[Run]) -> dict:
    row = {"workload: loader": label, "settings": described(settings)}
    if not runs:
        return row
    return row | {
        "first batch, ms": median(run.first_batch for run in runs) * 1e3,
        "peak memory, MB": median(run.megabytes for run in runs),
    }


def default_read_ahead(ours: Outcome, options: Options) -> Table:
    """Deep read-ahead hides stragglers for any loader, but torch has it only for those who know to ask."""
    theirs = Outcome()
    add_run(theirs, "torch", STRAGGLERS, {"num_workers": STRAGGLERS.reads}, options)
    row = summary_row(STRAGGLERS, {"Stoker": ours, "torch": theirs})
    return Table("Samples a second among stragglers, beside torch with its default `prefetch_factor`", [row])


def run(options: Options) -> Iterator[Table]:
    summary, details, measured = [], [], {}
    for case in CASES:
        if options.wants(case.workload):
            settings = {"Stoker": case.stoker} | ({} if options.stoker_only else best_settings(case, options))
            outcomes = measured[case.name] = measure(case, settings, options)
            summary.append(summary_row(case, outcomes))
            for name, chosen in settings.items():
                details.append(detail_row(f"{case.name}: {name}", chosen, outcomes[name].runs))
    yield Table(
        TITLE,
        summary,
        "Steady shuffled epochs: the median of fresh processes, ± half their range. The ratio is to the "
        "fastest peer. A figure without ± is one run, of a peer behind that one. Where samples wait, a peer "
        "may read far ahead, but no more samples at once than Stoker.",
    )
    yield Table(
        "Settings, first batch and memory",
        details,
        "Memory is the highest proportional set size of the process tree, sampled after the timing.",
    )
    if options.wants("stragglers") and not options.stoker_only:
        yield default_read_ahead(measured[STRAGGLERS.name]["Stoker"], options)
