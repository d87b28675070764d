"""What the commands share for printing. Users' text is never read as markup or as control codes."""

from __future__ import annotations

import json
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def fail(message: str) -> NoReturn:
    """Exit with status 1 and one line on standard error."""
    Console(stderr=True).print(plain("error: ", "bold red") + plain(message), soft_wrap=True)
    raise typer.Exit(1)
