"""`stoker profile FILE.py:FACTORY`."""

from __future__ import annotations

import os
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table

from stoker.cli import terminal
from stoker.cli.host import BadTarget, Host
from stoker.cli.profile.search import NO_BATCH, Search, Trial, recommended
from stoker.cli.terminal import AsJson, BatchSize, Factory, fail, plain, progress_bar, seconds_option
from stoker.diagnostics.findings import format_seconds


def profile(
    target: Factory,
    budget: Annotated[float, seconds_option("Seconds for all trials, once the factory has returned.")] = 30,
    batch_size: BatchSize = 32,
    build_timeout: Annotated[float, seconds_option("Seconds to import the file and call the factory.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Find the fastest settings for a dataset, the lines where its time goes, and what a cache would gain."""
    try:
        with Host(target, builds=True) as host:
            with progress_bar() as show:
                show(f"Building {target}")
                host.wait_until_ready(build_timeout, "--build-timeout")
            with progress_bar(budget) as show:
                search = Search(host, batch_size, budget, show)
                search.run()
    except BadTarget as error:
        fail(str(error))
    best = recommended(search.ranked("stoker"))
    if as_json:
        terminal.print_json(
            trials=[_row(trial) for trial in search.trials],
            untried=search.untried,
            best=best and _row(best),
            call=best and search.facts.call(best.setting),
            options=search.facts.options(best.setting) if best else {},
            lines=search.lines,
            findings=search.findings,
            cache=search.cache and search.cache.as_dict(),
        )
    elif best or all(trial.problem.startswith(NO_BATCH) for trial in search.trials):
        _print(search, best)
    if not best:
        problem = search.trials[0].problem
        hint = "; --budget allows more" if problem.startswith(NO_BATCH) else ""
        fail(f"no setting could load {target}: {problem}{hint}")


def _row(trial: Trial) -> dict[str, Any]:
    return {
        "loader": trial.setting.library,
        "arguments": trial.setting.arguments(),
        "samples_per_second": trial.samples_per_second or None,
        "first_batch_seconds": trial.first_batch_seconds or None,
        "includes_start_up": not (trial.is_steady or trial.problem),
        "problem": trial.problem or None,
    }


def _print(search: Search, best: Trial | None) -> None:
    console = Console(highlight=False)
    if best:
        _print_trials(console, search, best)
    if search.lines:
        console.print(plain("Where the time goes, without workers", "bold"))
        lines = Table.grid("", "", "", padding=(0, 2), pad_edge=True)
        lines.columns[0].justify, lines.columns[1].overflow = "right", "fold"
        for line in search.lines:
            place = f"{os.path.basename(line['file'])}:{line['line']}"
            lines.add_row(f"{line['share']:.0%}", plain(place, "dim"), plain(line["code"]))
        if (rest := 1 - sum(line["share"] for line in search.lines)) >= 0.05:
            lines.add_row(f"{rest:.0%}", "", plain("other lines, collation and the loader itself", "dim"))
        console.print(lines, "")
    for finding in [*search.findings, *([search.cache.as_finding()] if search.cache else [])]:
        terminal.print_finding(console, finding.title, [finding.evidence], finding.remedy)
    if best:
        console.print(plain("Use", "bold"))
        console.print(plain(f"  {search.facts.call(best.setting)}", "green"), soft_wrap=True)
        if best.setting.workers and not search.ranked("stoker")[0].setting.workers:
            console.print("  num_workers=0 is faster alone, but workers load while the trainer computes.")
        if best.setting.is_threaded:
            console.print("  The dataset must be safe to call from several threads.")
        if "dataset" in search.draws:
            console.print("  Threads and concurrency were not tried: they would share a generator that the")
            console.print("  dataset draws from. To use them, draw from stoker.context().rng.")
        if options := search.facts.options(best.setting):
            console.print(plain("Also consider", "bold"))
            for code, effect in options.items():
                console.print(plain(f"  {code} {effect}."), soft_wrap=True)


def _print_trials(console: Console, search: Search, best: Trial) -> None:
    torchs = search.ranked("torch")
    table = Table("loader", "settings", box=None, header_style="bold")
    for name in ("samples/s", "vs torch", "first batch"):
        table.add_column(name, justify="right", no_wrap=True)
    for trial in sorted(search.trials, key=lambda trial: -trial.samples_per_second):
        rate, cells = trial.samples_per_second, ["-"] * 3
        if not trial.problem:
            shown = f"{rate:,.{0 if rate >= 100 else 1}f}{' ' if trial.is_steady else '*'}"
            ratio = f"{rate / torchs[0].samples_per_second:.2f}x" if torchs else "-"
            cells = [shown, ratio, format_seconds(trial.first_batch_seconds)]
        style = "green" if trial is best else None
        table.add_row(trial.setting.library, str(trial.setting), *cells, style=style)
    console.print(table)
    for trial in search.trials:
        if trial.problem:
            console.print(plain(f" {trial.setting.library}, {trial.setting}: {trial.problem}", "red"))
    if not all(trial.is_steady or trial.problem for trial in search.trials):
        console.print(plain(" * Too few batches to leave start-up out. --budget allows more.", "dim"))
    if search.untried:
        console.print(plain(f" Settings left untried: {search.untried}. --budget allows more.", "dim"))
    console.print()
