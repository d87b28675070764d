"""The commands' shared arguments and printing. Users' text is never read as markup or as control codes."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from stoker.diagnostics.findings import printable

_A_WEEK = 7 * 86_400

Factory = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:FACTORY",
        help="A function that takes no arguments and returns a dataset or a loader.",
    ),
]
BatchSize = Annotated[int, typer.Option(min=1, help="Used if the factory returns a dataset.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def seconds_option(help: str) -> object:
    def check(seconds: float) -> float:
        if not 0 < seconds <= _A_WEEK:
            raise typer.BadParameter("must be a positive number of seconds, and at most a week")
        return seconds

    return typer.Option(help=help, callback=check)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def print_json(**fields: object) -> None:
    print(json.dumps(fields, indent=2, allow_nan=False, default=dataclasses.asdict))


def print_finding(console: Console, title: str, evidence: Iterable[str], remedy: str) -> None:
    console.print(plain(title, "bold yellow"))
    for line in evidence:
        console.print(Padding(plain(line), (0, 0, 0, 2), expand=False))
    console.print(Padding(plain("Remedy: ", "bold") + plain(remedy), (0, 0, 1, 2), expand=False))


@contextlib.contextmanager
def progress_bar(seconds: float | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the present step. The bar pulses unless the work's `seconds` are known.

    It is on standard error, and only if that is a terminal.
    """
    console, started = Console(stderr=True), time.monotonic()
    columns = BarColumn(30), TextColumn("{task.description}", markup=False)
    progress = Progress(*columns, console=console, transient=True)
    task = progress.add_task("", total=seconds)
    with progress if console.is_terminal else contextlib.nullcontext():
        yield lambda step: progress.update(
            task, description=printable(step), completed=time.monotonic() - started
        )


def fail(message: str) -> NoReturn:
    """Exit with status 1 and one line on standard error."""
    Console(stderr=True).print(plain("error: ", "bold red") + plain(message), soft_wrap=True)
    raise typer.Exit(1)
