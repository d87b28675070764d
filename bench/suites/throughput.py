"""Samples a second beside torch, torchdata, SPDL and Grain, each at its best settings."""

from __future__ import annotations

import gc
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.contenders import PEERS, import_library, run_loader, settings_for_computing, settings_for_waiting
from bench.harness import Options, Table, cell, in_fresh_process, interleave, progress, times, with_spread
from bench.measure import QUICK, Budget, Run, consume
from bench.workloads import CORES, WORKLOADS

TITLE = "Samples a second"
PEER_SETTINGS = Path(__file__).parent.parent / "peer_settings.json"
CLOSE_BEHIND = 0.8  # whatever is slower than this share of the fastest is not measured again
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
    """As the latest search on as many cores stored them. On another kind of machine, search again."""
    by_cores = json.loads(PEER_SETTINGS.read_text())
    known = by_cores.setdefault(f"{CORES} cores", {})
    if options.search or case.name not in known:
        progress(f"{case.name}: searching for the peers' best settings")
        seconds = 0.2 if options.quick else 0.7
        known[case.name] = {peer: in_fresh_process(search, peer, case, seconds) for peer in PEERS}
        if not options.quick:
            PEER_SETTINGS.write_text(json.dumps(by_cores, indent=1) + "\n")
    return known[case.name]


def measure(case: Case, settings: dict[str, dict], options: Options) -> dict[str, list[Run]]:
    progress(f"{case.name}: measuring")
    budget = case.budget(options)
    calls = {
        name: (run_loader, name, case.workload, chosen, budget, case.size)
        for name, chosen in settings.items()
    }
    runs = interleave(calls, 1)
    fastest = max((runs[peer][0].rate for peer in PEERS if peer in runs), default=0)
    # Waiting hardly depends on the machine's speed, so fewer runs settle it.
    least = fastest if case.reads else CLOSE_BEHIND * fastest
    repeats = min(options.repeats, 2) if case.reads else options.repeats
    close = [name for name in calls if name == "Stoker" or runs[name][0].rate >= least]
    for name, more in interleave({name: calls[name] for name in close}, repeats - 1).items():
        runs[name] += more
    return runs


def summary_row(case: Case, runs: dict[str, list[Run]]) -> dict:
    rates = {name: [run.rate for run in repeats] for name, repeats in runs.items()}
    medians = {name: median(values) for name, values in rates.items()}
    row = {"workload": case.name, **{name: with_spread(values) for name, values in rates.items()}}
    if peers := [medians[peer] for peer in PEERS if peer in medians]:
        row["ratio"] = times(medians["Stoker"] / max(peers))
    return row | {"_rates": rates}


def detail_row(label: str, settings: dict, runs: list[Run]) -> dict:
    return {
        "workload: loader": label,
        "settings": described(settings),
        "first batch, ms": median(run.first_batch for run in runs) * 1e3,
        "peak memory, MB": median(run.megabytes for run in runs),
    }


def default_read_ahead(ours: list[Run], options: Options) -> Table:
    """Deep read-ahead hides stragglers for any loader, but torch has it only for those who know to ask."""
    call = (
        run_loader,
        "torch",
        STRAGGLERS.workload,
        {"num_workers": STRAGGLERS.reads},
        STRAGGLERS.budget(options),
    )
    row = summary_row(STRAGGLERS, {"Stoker": ours, **interleave({"torch": call}, 1)})
    return Table("Samples a second among stragglers, beside torch with its default `prefetch_factor`", [row])


def run(options: Options) -> Iterator[Table]:
    summary, details, measured = [], [], {}
    for case in CASES:
        if options.wants(case.workload):
            settings = {"Stoker": case.stoker} | ({} if options.stoker_only else best_settings(case, options))
            runs = measured[case.name] = measure(case, settings, options)
            summary.append(summary_row(case, runs))
            details += [detail_row(f"{case.name}: {name}", settings[name], runs[name]) for name in runs]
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
