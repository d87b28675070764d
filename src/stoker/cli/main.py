"""The `stoker` command. Subcommands import torch and matplotlib only once they run."""

import typer

from stoker.cli.profile.command import profile
from stoker.cli.report.command import report
from stoker.cli.verify.command import verify

app = typer.Typer(
    help="Find out why the accelerator is idle, and whether the data is right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(profile)
app.command()(verify)
app.command()(report)


def main() -> None:
    app(prog_name="stoker")
