"""The `stoker` command. Subcommands import torch and matplotlib only once they run."""

import typer

from stoker.cli.report import report

app = typer.Typer(
    help="Find out why the accelerator is idle, and whether the data is right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(report)


@app.callback()
def _subcommands() -> None:
    """Keeps each command behind its name, however few there are."""


def main() -> None:
    app(prog_name="stoker")
