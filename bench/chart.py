"""The README's chart of the throughput suite."""

from __future__ import annotations

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from bench.contenders import PEERS
from bench.harness import cell
from bench.suites.throughput import TITLE

COLOURS = dict(zip(("Stoker", *PEERS), ("#d9480f", "#364fc7", "#74a9e8", "#495057", "#adb5bd"), strict=True))
COLUMNS = 4


def draw(suite: dict, path: Path) -> None:
    """One panel for each workload of the saved suite, because their rates differ a thousandfold."""
    rows = suite["tables"][TITLE]["rows"]
    lines = -(-len(rows) // COLUMNS)
    figure = Figure(figsize=(11, 0.6 + 1.8 * lines), layout="constrained")
    figure.suptitle("Samples a second, with each peer at its best settings", fontweight="bold")
    figure.supxlabel(suite["machine"], fontsize=8, color="#495057")
    for number, row in enumerate(rows, 1):
        rates = {name: median(values) for name, values in row["_rates"].items()}
        panel = figure.add_subplot(lines, COLUMNS, number)
        bars = panel.barh(list(rates), list(rates.values()), color=[COLOURS[name] for name in rates])
        panel.bar_label(bars, [cell(rate) for rate in rates.values()], padding=3, fontsize=8)
        panel.set_title(": ".join(filter(None, [row["workload"], row.get("ratio")])), fontsize=10, loc="left")
        panel.set(xticks=[], xlim=(0, 1.4 * max(rates.values())))
        panel.invert_yaxis()
        panel.tick_params(length=0, labelsize=9)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "stoker"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
