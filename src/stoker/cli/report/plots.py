"""The report's plots: a line for each of a few workers, a row of colour for each of many."""

from __future__ import annotations

import dataclasses
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stoker.cli.report.logs import Floats, Table
from stoker.cli.report.summary import Span, Summary, Track

_BINS = 400
_MAX_LINES = 9
_MAX_LABELS = 36
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5195", "#999933", "#882255")


@dataclasses.dataclass(frozen=True)
class Plot:
    """One of the report's plots: which column it draws, and where it goes."""

    section: str
    caption: str
    column: str
    unit: str  # "%", "workers" or a unit of bytes


class Curve(NamedTuple):
    """One line of a plot, or one row of colour."""

    label: str
    is_trainer: bool
    values: Floats


PLOTS = (
    Plot("Waiting", "The share of its loop that the trainer spent waiting for a batch.", "wait_seconds", "%"),
    Plot("Workers", "How many workers were alive.", "workers", "workers"),
    Plot("CPU", "CPU use, where 100% is one core.", "cpu", "%"),
    Plot("Memory", "Private memory: what each process shares with no other.", "private_bytes", "B"),
    Plot("Memory", "Resident memory, shared pages included. Copy-on-write leaves it flat.", "rss_bytes", "B"),
    Plot("I/O", "Read from files and pipes, the page cache included.", "read_chars", "B/s"),
    Plot("I/O", "Read from disks.", "read_bytes", "B/s"),
)


class Timeline:
    """The plots' time axis, with the pauses between runs cut out."""

    def __init__(self, runs: Sequence[Span]) -> None:
        lengths = np.array([end - start + 1e-3 for start, end in runs])
        self._starts = np.array([start for start, _ in runs])
        self.offsets = np.cumsum(lengths) - lengths
        self.seconds = float(lengths.sum())
        self.edges = np.linspace(0, self.seconds, _BINS + 1)
        units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
        self.unit, self.scale = next((unit for unit in units if self.seconds >= 3 * unit[1]), ("seconds", 1))

    def binned(self, stretches: Table, column: str) -> Floats:
        """The mean over each bin of the stretches that touch it, or NaN where none does."""
        known = np.isfinite(stretches[column])
        start, end, values = (stretches[name][known] for name in ("start", "end", column))
        if not len(values):
            return np.full(_BINS, np.nan)
        run = np.maximum(np.searchsorted(self._starts, start + 1e-4) - 1, 0)
        shift = self.offsets[run] - self._starts[run]
        moments = np.concatenate([start + shift, end + shift])
        order = np.argsort(moments)
        moments = moments[order]

        def integral(heights: Floats) -> Floats:
            level = np.cumsum(np.concatenate([heights, -heights])[order])[:-1]
            area = np.concatenate([[0], np.cumsum(level * np.diff(moments))])
            return np.diff(np.asarray(np.interp(self.edges, moments, area), dtype=np.float64))

        covered = integral(np.ones(len(values)))
        return np.asarray(np.maximum(integral(values), 0) / np.where(covered > 1e-6, covered, np.nan))


def draw(plot: Plot, summary: Summary, timeline: Timeline) -> bytes | None:
    """The plot as SVG, or None if the logs have nothing for it."""
    curves = [curve for curve in _curves(plot, summary, timeline) if np.isfinite(curve.values).any()]
    if not curves:
        return None
    grid = np.array([curve.values for curve in curves])
    # The trainer is often many times larger than a worker, and would flatten the colours of all of them.
    of_workers = grid[[not curve.is_trainer for curve in curves]]
    peak = float(np.nanmax(of_workers if len(curves) > _MAX_LINES and len(of_workers) else grid))
    if plot.unit == "%":
        scale, unit, peak = 0.01, "%", max(peak, 1.0)
    elif plot.unit == "workers":
        scale, unit = 1.0, plot.unit
    else:
        power = min(int(math.log(max(peak, 1), 1024)), 4)
        scale, unit = 1024.0**power, ("", "Ki", "Mi", "Gi", "Ti")[power] + plot.unit
    # The user's own settings could ask for LaTeX, and a $ in a host's name is not mathematics.
    with matplotlib.style.context("default"), matplotlib.rc_context():
        matplotlib.rcParams.update({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9})
        height = 2.3 if len(curves) <= _MAX_LINES else min(1.6 + 0.06 * len(curves), 7)
        figure = Figure(figsize=(10, height))
        # The same margins in every plot, so that a moment is at the same place in each.
        names = 0.007 * max(len(_label(track.totals.name)) for track in summary.tracks)
        left = 0.065 if len(summary.tracks) <= _MAX_LINES else max(0.065, 0.02 + names)
        right = 0.06 + names
        axes = figure.add_axes((left, 0.45 / height, 1 - left - right, 1 - 0.55 / height))
        paint = _lines if len(curves) <= _MAX_LINES else _rows_of_colour
        paint(axes, timeline, curves, grid / scale, max(peak / scale, 1), unit)
        if len(timeline.offsets) <= 50:
            for offset in timeline.offsets[1:]:
                axes.axvline(offset / timeline.scale, color="#666666", linestyle=":", linewidth=1)
        axes.set_xlim(0, timeline.seconds / timeline.scale)
        axes.set_xlabel(f"{timeline.unit} logged")
        picture = io.BytesIO()
        figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return picture.getvalue()


def _curves(plot: Plot, summary: Summary, timeline: Timeline) -> list[Curve]:
    if plot.column == "workers":
        counts = summary.worker_counts
        return [Curve(_label(c.name), False, timeline.binned(c.stretches, plot.column)) for c in counts]
    return [
        Curve(_label(track.totals.name), track.totals.worker is None, _values(plot, track, timeline))
        for track in summary.tracks
    ]


def _values(plot: Plot, track: Track, timeline: Timeline) -> Floats:
    values = timeline.binned(track.stretches, plot.column)
    if plot.column != "wait_seconds":
        return values
    looping = timeline.binned(track.stretches, "loop_seconds")
    return np.asarray(np.minimum(values / np.where(looping > 1e-6, looping, np.nan), 1))


def _label(name: str) -> str:
    return name if len(name) <= 44 else f"{name[:14]}…{name[-29:]}"


def _lines(
    axes: Axes, timeline: Timeline, curves: Sequence[Curve], grid: Floats, peak: float, unit: str
) -> None:
    edges = np.repeat(timeline.edges / timeline.scale, 2)[1:-1]  # as steps, so that a lone bin shows
    colours = iter(_COLOURS)
    lines = []
    for index, (curve, values) in enumerate(zip(curves, grid, strict=True)):
        colour = "#333333" if index == 0 and curve.is_trainer else next(colours)
        lines += axes.plot(edges, np.repeat(values, 2), color=colour, linewidth=1.3)
    labels = [curve.label for curve in curves]
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1.005, 1.04), frameon=False, fontsize=8)
    axes.set_ylim(-0.02 * peak, 1.06 * peak)
    axes.set_ylabel(unit)
    if unit == "workers":
        axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def _rows_of_colour(
    axes: Axes, timeline: Timeline, curves: Sequence[Curve], grid: Floats, peak: float, unit: str
) -> None:
    extent = (0, timeline.seconds / timeline.scale, len(curves) - 0.5, -0.5)
    image = axes.imshow(grid, aspect="auto", interpolation="none", extent=extent, vmin=0, vmax=peak)
    labelled = range(0, len(curves), math.ceil(len(curves) / _MAX_LABELS))
    axes.set_yticks(labelled, [curves[row].label for row in labelled], fontsize=8)
    beyond = "max" if np.nanmax(grid) > peak * 1.001 else "neither"
    axes.figure.colorbar(image, cax=axes.inset_axes((1.015, 0, 0.02, 1)), label=unit, extend=beyond)
