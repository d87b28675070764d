"""`stoker verify FILE.py:FACTORY`."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer
from rich.console import Console

from stoker.cli.arguments import AsJson, BatchSize, Factory, positive_seconds
from stoker.cli.host import BadTarget, Host, Target
from stoker.cli.terminal import fail, plain, print_finding, print_json, progress_bar
from stoker.cli.verify.checks import Verification


def verify(
    factory: Factory,
    batches: Annotated[int, typer.Option(min=2, help="The most batches to compare, over two epochs.")] = 100,
    batch_size: BatchSize = 8,
    timeout: Annotated[
        float,
        typer.Option(help="Seconds for each run, with its call of the factory.", callback=positive_seconds),
    ] = 120,
    as_json: AsJson = False,
) -> None:
    """Check that a loader repeats and resumes exactly in new processes. If not, say where and why."""
    try:
        target = Target.parse(factory)
        with (
            Host(target, builds=False, hash_seed=1) as first,
            Host(target, builds=False, hash_seed=2) as second,
            progress_bar() as bar,
        ):
            bar.show(f"Importing {target.path}")
            for host in (first, second):  # in turn, since importing may write files
                host.wait_until_ready(timeout, "--timeout")
            verification = Verification((first, second), batch_size, batches, timeout)
            verification.run(bar.show)
    except BadTarget as error:
        fail(str(error))
    ok, cause = all(check.ok for check in verification.checks), verification.cause
    if as_json:
        print_json(
            {
                "ok": ok,
                "checks": [{**dataclasses.asdict(check), "ok": check.ok} for check in verification.checks],
                "cause": cause and dataclasses.asdict(cause),
                "findings": [dataclasses.asdict(finding) for finding in verification.reference.findings],
                "notes": verification.reference.notes,
            }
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
        print_finding(console, f"Likely cause: {cause.title}", [cause.evidence], cause.remedy)
    for finding in verification.reference.findings:
        print_finding(console, finding.title, [finding.evidence], finding.remedy)
    for note in verification.reference.notes:
        console.print(plain(f"Note: {note}", "dim"), soft_wrap=True)
