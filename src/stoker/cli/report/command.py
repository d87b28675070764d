"""`stoker report FOLDER`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import track

from stoker.cli.terminal import fail, plain, print_finding, print_json

if TYPE_CHECKING:
    from stoker.cli.report.summary import Summary


def report(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder that was given to monitor=.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the page here, not to FOLDER/report.html.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings and totals as JSON.")] = False,
) -> None:
    """Turn a monitor's logs into findings and plots, on one page that needs no network."""
    from stoker.cli.report.digest import digest_all
    from stoker.cli.report.logs import BadLog, find_logs
    from stoker.cli.report.summary import summarise

    errors = Console(stderr=True)
    try:
        logs = find_logs(folder)
        try:
            from stoker.cli.report.page import render_page
        except ImportError as error:
            fail(f'the report needs matplotlib, which Stoker\'s "report" extra installs ({error})')
        hidden = not errors.is_terminal
        reading = track(
            digest_all(logs), "Reading", len(logs), console=errors, transient=True, disable=hidden
        )
        summary = summarise(folder, reading)
    except BadLog as error:
        fail(str(error))
    page = output or folder / "report.html"
    _write(page, render_page(summary))
    if as_json:
        print_json(
            {
                "report": str(page),
                "findings": [dataclasses.asdict(finding) for finding in summary.findings],
                "processes": [dataclasses.asdict(track.totals) for track in summary.tracks],
                "notes": summary.notes,
            }
        )
    else:
        _print(summary, page)


def _write(page: Path, text: str) -> None:
    """Through a draft, so that a full disk leaves the earlier page whole."""
    if page.suffix.lower() == ".csv":
        fail(f"will not write the page to {page}, which is named like a log: choose a name ending in .html")
    draft = page.parent / f".{page.name}.{os.getpid()}"
    try:
        if page.exists() and not page.is_file():  # a device or a pipe must not be replaced
            page.write_text(text, encoding="utf-8")
        else:
            draft.write_text(text, encoding="utf-8")
            draft.replace(page.resolve())
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        fail(f"cannot write {page}: {error.strerror}; --output chooses another place")


def _print(summary: Summary, page: Path) -> None:
    console = Console()
    for finding in summary.findings:
        print_finding(console, finding.title, finding.first_evidence(), finding.remedy)
    if not summary.findings:
        console.print(plain(summary.all_clear))
    for note in summary.notes:
        console.print(plain(f"Note: {note}", "dim"), soft_wrap=True)
    console.print(plain(f"Wrote {page}"), soft_wrap=True)
