"""Measure Stoker beside its peers, print Markdown tables and save them as JSON in bench/results."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
import sys
import time
import traceback
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from bench import suites
from bench.harness import RESULTS, Options, Table, progress

FULL_RESULTS = RESULTS / "results.json"
TRIAL_RESULTS = RESULTS / "trial.json"  # --quick and --stoker-only, which must not replace a real run
CHART = Path(__file__).parent.parent / "docs" / "img" / "throughput.svg"


def find_suites() -> dict[str, ModuleType]:
    names = [name for section in suites.SECTIONS.values() for name in section]
    return {name: importlib.import_module(f"{suites.__name__}.{name}") for name in names}


def parse_arguments(known: dict[str, ModuleType]) -> argparse.Namespace:
    listing = "\n".join(f"  {name:16}{suite.__doc__.splitlines()[0]}" for name, suite in known.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    add("--only", action="append", default=[], metavar="WORKLOAD", help="just this workload; may be repeated")
    add("--quick", action="store_true", help="one short run of each measurement")
    add("--stoker-only", action="store_true", help="leave the peers out")
    add("--search", action="store_true", help="search for the peers' best settings again, and store them")
    add("--show", action="store_true", help="print the saved tables as docs/benchmarks.md has them")
    add("--chart", action="store_true", help="draw docs/img/throughput.svg from the saved results")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in known]:
        parser.error(f"no suite named {', '.join(unknown)}; choose from {', '.join(known)}")
    return arguments


def load(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, suite: str, tables: list[Table], partial: bool) -> None:
    """Replace the suite's saved tables, or after a partial run only the rows that were measured again."""
    results = load(path)
    saved = results[suite]["tables"] if partial and suite in results else {}
    for table in tables:
        rows = [*saved.get(table.title, {}).get("rows", []), *table.rows]
        latest = {next(iter(row.values())): row for row in rows}
        saved[table.title] = asdict(table) | {"rows": list(latest.values()) if partial else table.rows}
    machine = (
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )
    results[suite] = {"machine": machine, "date": time.strftime("%Y-%m-%d"), "tables": saved}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(results, indent=1, default=float))


def markdown(results: dict) -> str:
    """The saved tables under their headings, after a line on the machine."""
    machines = dict.fromkeys(saved["machine"] for saved in results.values())
    parts = [f"Measured on {'; '.join(machines)}."]
    for heading, names in suites.SECTIONS.items():
        if tables := [
            table for name in names if name in results for table in results[name]["tables"].values()
        ]:
            parts += [f"## {heading}", *(Table(**table).markdown() for table in tables)]
    return "\n\n".join(parts)


def run_suite(name: str, suite: ModuleType, options: Options, path: Path) -> int:
    """Print and save the suite's tables as they come, and return how many there were."""
    print(f"{name}:", file=sys.stderr, flush=True)
    start, tables = time.monotonic(), []
    for table in suite.run(options):
        if table.rows:
            print(table.markdown(), end="\n\n", flush=True)
            tables.append(table)
            save(path, name, tables, partial=bool(options.only))
    progress(f"took {time.monotonic() - start:.0f} s")
    return len(tables)


def main() -> str | None:
    """Returns the reason for failing, if there is one."""
    known = find_suites()
    arguments = parse_arguments(known)
    options = Options(tuple(arguments.only), arguments.quick, arguments.stoker_only, arguments.search)
    path = TRIAL_RESULTS if options.quick or options.stoker_only else FULL_RESULTS
    names = arguments.suites or list(known)

    if arguments.chart:
        from bench.chart import draw

        if not (saved := load(path).get("throughput")):
            return "There is nothing to draw: run `python -m bench throughput` first."
        draw(saved, CHART)
        print(CHART)
        return None
    if arguments.show:
        if not (results := {name: saved for name, saved in load(path).items() if name in names}):
            return "No results are saved yet."
        print(markdown(results))
        return None

    failed, table_count, start = [], 0, time.monotonic()
    for name in names:
        try:
            table_count += run_suite(name, known[name], options, path)
        except Exception:  # one broken suite must not cost the rest of a long run
            traceback.print_exc()
            failed.append(name)
    print(f"all: {(time.monotonic() - start) / 60:.1f} minutes", file=sys.stderr)
    if failed:
        return f"These suites failed: {', '.join(failed)}"
    return None if table_count else "Nothing was measured: see above, or check the names given to --only."


if __name__ == "__main__":
    sys.exit(main())
