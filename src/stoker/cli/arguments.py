"""The arguments that `profile` and `verify` share."""

from __future__ import annotations

from typing import Annotated

import typer

_A_WEEK = 7 * 86_400


def positive_seconds(seconds: float) -> float:
    if not 0 < seconds <= _A_WEEK:
        raise typer.BadParameter("must be a positive number of seconds, and at most a week")
    return seconds


Factory = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:FACTORY",
        help="A function that takes no arguments and returns a dataset or a loader.",
    ),
]
BatchSize = Annotated[int, typer.Option(min=1, help="Used if the factory returns a dataset.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
