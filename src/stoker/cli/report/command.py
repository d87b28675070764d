"""`stoker report FOLDER`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from stoker.cli.report.logs import BadLog
from stoker.cli.report.summary import Summary, summarise
from stoker.cli.terminal import AsJson, fail, plain, print_finding, print_json, progress_bar


def report(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder that was given to monitor=.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the page here, not to FOLDER/report.html.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a monitor's logs into findings and plots, on one page that needs no network."""
    try:
        from stoker.cli.report.page import render_page
    except ImportError as error:
        fail(f'the report needs matplotlib, which Stoker\'s "report" extra installs ({error})')
    try:
        with progress_bar() as show:
            summary = summarise(folder, show)
    except BadLog as error:
        fail(str(error))
    page = output or folder / "report.html"
    if output is None and os.path.exists(page) and not page.is_file():  # a pipe would wait for a reader
        fail(f"cannot write {page}: it is not a regular file; --output chooses another place")
    _write(page, render_page(summary))
    if as_json:
        processes = [track.totals for track in summary.tracks]
        print_json(
            report=str(page),
            findings=summary.findings,
            processes=processes,
            workers=[count.as_dict() for count in summary.worker_counts],
            notes=summary.notes,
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
