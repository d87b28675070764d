"""`stoker verify FILE.py:FACTORY`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.console import Console

from stoker.cli import terminal
from stoker.cli.host import BadTarget, Host
from stoker.cli.terminal import AsJson, BatchSize, Factory, fail, plain, progress_bar, seconds_option
from stoker.cli.verify.checks import Verification


def verify(
    target: Factory,
    batches: Annotated[int, typer.Option(min=2, help="The most batches to compare, over two epochs.")] = 100,
    batch_size: BatchSize = 8,
    timeout: Annotated[float, seconds_option("Seconds for each run, with its call of the factory.")] = 120,
    as_json: AsJson = False,
) -> None:
    """Check that a loader repeats and resumes exactly in new processes. If not, say where and why."""
    try:
        with (
            Host(target, builds=False, hash_seed=1) as first,
            Host(target, builds=False, hash_seed=2) as second,
            progress_bar() as show,
        ):
            show(f"Importing {first.file}")
            for host in (first, second):  # in turn, since importing may write files
                host.wait_until_ready(timeout, "--timeout")
            verification = Verification((first, second), batch_size, batches, timeout)
            verification.run(show)
    except BadTarget as error:
        fail(str(error))
    ok, reference = all(check.ok for check in verification.checks), verification.reference
    if as_json:
        checks = [{**vars(check), "ok": check.ok} for check in verification.checks]
        terminal.print_json(
            ok=ok, checks=checks, cause=verification.cause, findings=reference.findings, notes=reference.notes
        )
    else:
        _print(verification)
    raise typer.Exit(0 if ok else 1)


def _print(verification: Verification) -> None:
    console = Console()
    for check in verification.checks:
        console.print(
            plain("ok     ", "green") if check.ok else plain("FAILED ", "bold red"), plain(check.title)
        )
        details = [check.error] if check.error else []
        if found := check.difference:
            details += [f"First difference: batch {found.batch} of epoch {found.epoch}, in {found.field}"]
            details += [f"  expected {found.expected}", f"  got      {found.got}"]
        for line in details:
            console.print(plain(f"        {line}"), soft_wrap=True)
    console.print()
    if cause := verification.cause:
        terminal.print_finding(console, f"Likely cause: {cause.title}", [cause.evidence], cause.remedy)
    for finding in verification.reference.findings:
        terminal.print_finding(console, finding.title, [finding.evidence], finding.remedy)
    for note in verification.reference.notes:
        console.print(plain(f"Note: {note}", "dim"), soft_wrap=True)
