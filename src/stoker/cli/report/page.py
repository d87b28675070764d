"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import html
import itertools
import re
from collections.abc import Callable, Iterator

from stoker.cli.report.plots import PLOTS, Timeline, draw
from stoker.cli.report.summary import SharedFinding, Summary, Totals, format_time
from stoker.diagnostics.findings import format_bytes, printable

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>Stoker report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1e21; background: #fff; max-width: 980px;
       margin: 0 auto; padding: 16px 20px 48px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin: 8px 0 0 }
h2 { font-size: 19px; margin: 24px 0 8px; border-bottom: 1px solid #ddd }
h3 { font-size: 16px; margin: 0 }
p { margin: 3px 0 }
.quiet, figcaption { color: #555 }
.finding, .clear { border-left: 4px solid #d55e00; background: #fdf5ee; padding: 9px 14px; margin: 10px 0 }
.clear { border-color: #009e73; background: #eef8f4 }
figure { margin: 0 0 10px }
figure, .wide { overflow-x: auto }
img { width: 100%; min-width: 680px }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #eee }
th:first-child { text-align: left }
tbody th { font-weight: normal }
</style>
<h1>Stoker report</h1>"""
# The table's headings, each with its field of `Totals` and how that is written.
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "Starts": ("starts", "{:,}".format),
    "CPU": ("cpu_percent", "{:.0f}%".format),
    "Peak resident": ("peak_rss_bytes", format_bytes),
    "Peak private": ("peak_private_bytes", format_bytes),
    "Read": ("read_chars_per_second", lambda rate: f"{format_bytes(rate)}/s"),
    "Samples/s": ("samples_per_second", "{:,.0f}".format),
    "Waiting": ("wait_fraction", "{:.0%}".format),
}


def render_page(summary: Summary) -> str:
    return "\n".join(_parts(summary)) + "\n"


def _parts(summary: Summary) -> Iterator[str]:
    yield _HEAD
    timeline = Timeline(summary.runs)
    period = f"{format_time(summary.runs[0][0])} to {format_time(summary.runs[-1][1])}"
    logged = f"{timeline.seconds / timeline.scale:.1f} {timeline.unit} logged"
    if len(summary.runs) > 1:
        logged += f" in {len(summary.runs):,} runs, plotted without the pauses between them"
    yield f'<p class="quiet">{_text(str(summary.folder))} · {period} · {logged}</p>'
    yield "<h2>Findings</h2>"
    yield from map(_finding, summary.findings)
    if not summary.findings:
        yield f'<p class="clear">{_text(summary.all_clear)}</p>'
    for section, plots in itertools.groupby(PLOTS, key=lambda plot: plot.section):
        yield f"<h2>{section}</h2>"
        for plot in plots:
            if (picture := draw(plot, summary, timeline)) is None:
                yield f'<p class="quiet">{plot.caption} These logs have no readings of it.</p>'
                continue
            source = f"data:image/svg+xml;base64,{base64.b64encode(picture).decode()}"
            image = f'<img alt="Plot over time. {plot.caption}" src="{source}">'
            yield f"<figure><figcaption>{plot.caption}</figcaption>{image}</figure>"
    yield '<h2>Totals</h2><div class="wide"><table><thead><tr>'
    yield from (f"<th>{heading}</th>" for heading in ("Process", *_COLUMNS))
    yield "</tr></thead><tbody>"
    yield from (_row(track.totals) for track in summary.tracks)
    yield "</tbody></table></div>"
    if summary.notes:
        yield "<h2>Notes</h2>"
        yield from (f"<p>{_text(note)}</p>" for note in summary.notes)
    yield "</html>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _finding(finding: SharedFinding) -> str:
    evidence = "".join(f"<p>{_text(line)}</p>" for line in finding.first_evidence())
    remedy = re.sub(r"`(.+?)`", r"<code>\1</code>", _text(finding.remedy))
    return (
        f'<section class="finding"><h3>{_text(finding.title)}</h3>{evidence}'
        f"<p><b>Remedy.</b> {remedy}</p></section>"
    )


def _row(totals: Totals) -> str:
    values = [(getattr(totals, field), spell) for field, spell in _COLUMNS.values()]
    cells = "".join(f"<td>{'' if value is None else spell(value)}</td>" for value, spell in values)
    return f"<tr><th>{_text(totals.name)}</th>{cells}</tr>"
