"""What the commands share for printing. Users' text is never read as markup or as control codes."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from typing import NoReturn

import typer
from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stoker.observe.findings import printable as printable


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_finding(console: Console, title: str, evidence: Iterable[str], remedy: str) -> None:
    console.print(plain(title, "bold yellow"))
    for line in evidence:
        console.print(Padding(plain(line), (0, 0, 0, 2), expand=False))
    console.print(Padding(plain("Remedy: ", "bold") + plain(remedy), (0, 0, 1, 2), expand=False))


class Bar:
    """It pulses until it is told how long the work will take, and then follows the clock."""

    def __init__(self) -> None:
        self._text = ""
        self._seconds: float | None = None
        self._started = 0.0

    def show(self, text: str) -> None:
        self._text = text

    def run_for(self, seconds: float) -> None:
        self._seconds, self._started = seconds, time.monotonic()

    def __rich__(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(self._seconds, time.monotonic() - self._started, 30), plain(self._text))
        return row


@contextlib.contextmanager
def progress_bar() -> Iterator[Bar]:
    """On standard error, and only if that is a terminal."""
    bar, console = Bar(), Console(stderr=True)
    with Live(bar, console=console, transient=True) if console.is_terminal else contextlib.nullcontext():
        yield bar


def fail(message: str) -> NoReturn:
    """Exit with status 1 and one line on standard error."""
    Console(stderr=True).print(plain("error: ", "bold red") + plain(message), soft_wrap=True)
    raise typer.Exit(1)
