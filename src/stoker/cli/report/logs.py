"""Reading the monitor's logs, also those cut off in mid-row or saved again by a spreadsheet."""

from __future__ import annotations

import csv
import dataclasses
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.diagnostics.logs import FORMAT_VERSION, IDENTITY, LOG_NAME, SINCE_VERSION_2
from stoker.errors import StokerError

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Table = dict[str, Floats]

OWN_CPU_COLUMNS = ("cpu_user", "cpu_system")
CPU_COLUMNS = (*OWN_CPU_COLUMNS, "cpu_children_user", "cpu_children_system")
SAMPLE, START, END = 0.0, 1.0, 2.0  # what the column `event` is read as
_EVENTS = {"sample": SAMPLE, "start": START, "stop": END, "gone": END}
_WORKER = (
    *IDENTITY,
    *CPU_COLUMNS,
    *("cpu_queued", "cpus_allowed", "cpus_on_host", "cpu_num", "read_bytes", "read_chars"),
    *("rss_bytes", "anonymous_bytes", "private_bytes", "event"),
)
_TRAINER = (*_WORKER, "samples", "wait_seconds", "loop_seconds", "restarts", "errors", *SINCE_VERSION_2)
_OPTIONAL = ("event", *SINCE_VERSION_2)  # so version 1 is read as version 2 with those cells empty
_ROW_STARTS = {f"{version}," for version in range(1, FORMAT_VERSION + 1)}
_SECONDS = (*CPU_COLUMNS, "cpu_queued", "wait_seconds", "loop_seconds", "start_seconds")
_LEAST, _MOST_SECONDS, _MOST = 1e-9, 1e11, 2.0**64
# A comma that cannot be grouping thousands. Every log has some, in its times, if commas are its decimal mark.
_DECIMAL_COMMA = re.compile(r",(\d{1,2}|\d{4,})(?!\d)|(\d{4}|\.\d{3}|^0),\d")
_DECIMAL_POINT = re.compile(r"\.(\d{1,2}|\d{4,})(?!\d)|(\d{4}|,\d{3}|^0)\.\d")
_NUMBER = re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([,\s'\u2019]\d{3})+)(\.\d*)?([eE][+-]?\d{1,2})?")
_SWAP_MARKS = str.maketrans(",.", ".,")


class BadLog(StokerError):
    """A log or its folder cannot be read. The message names which, and the cause."""


@dataclasses.dataclass(frozen=True)
class Log:
    """One log file, and whose it is by its name."""

    path: Path
    host: str
    rank: int
    worker: int | None  # None for the trainer


def find_logs(folder: Path) -> list[Log]:
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise BadLog(f"cannot read the folder {folder}: {error.strerror}") from None
    logs = [
        Log(path, name["host"], int(name["rank"]), int(name["worker"]) if name["worker"] else None)
        for path in paths
        if (name := LOG_NAME.fullmatch(path.name)) and not path.name.startswith("._")  # macOS's side files
    ]
    if not logs:
        raise BadLog(f"{folder} has no logs: monitor= writes files named like HOST-rank0-trainer.csv")
    return sorted(logs, key=lambda log: (log.rank, log.worker is not None, log.worker or 0, log.host))


def read_log(log: Log) -> tuple[Table, int]:
    """The columns that the report uses, with NaN for an empty cell, and the count of rows cut off."""
    wanted = _TRAINER if log.worker is None else _WORKER
    parts, cut_off = [np.empty((0, len(wanted)))], 0
    try:
        if not stat.S_ISREG(log.path.stat().st_mode):  # a pipe or a device might never end
            raise ValueError("it is not a regular file")
        text = log.path.read_text(encoding="utf-8-sig", errors="replace")
        for first_line, lines in _sections(text):
            part, skipped = _read_section(lines, first_line, wanted)
            parts.append(part)
            cut_off += skipped
        table = dict(zip(wanted, np.concatenate(parts).T, strict=True))
        _check(table)
    except OSError as error:
        raise BadLog(f"cannot read {log.path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise BadLog(f"cannot read {log.path}: {error}") from None
    return table, cut_off


def _sections(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each line of column names with the rows below it, and its line number."""
    lines = text.split("\n")
    # Testing the first character spares nearly every row the search.
    starts = [
        n for n, line in enumerate(lines) if line[:2] not in _ROW_STARTS and "loader_id" in _normalised(line)
    ]
    if not starts and not ",".join(IDENTITY).startswith(text.strip("\0\n")):
        raise ValueError("it has no line of column names (version, time, loader_id, ...) in UTF-8")
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        yield start + 1, lines[start:end]


def _normalised(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _read_section(lines: list[str], first_line: int, wanted: tuple[str, ...]) -> tuple[Floats, int]:
    delimiter = max(",;\t|", key=lines[0].count)
    names = [_normalised(name) for name in _cells(lines[0], delimiter)]
    while not names[-1]:
        names.pop()
    rows = [line for line in lines[1:] if line]
    if not rows:
        return np.empty((0, len(wanted))), 0
    if missing := [name for name in wanted if name not in names and name not in _OPTIONAL]:
        raise ValueError(f"line {first_line} lacks the column {missing[0]}")
    if repeated := [name for name in wanted if names.count(name) > 1]:
        raise ValueError(f"line {first_line} has the column {repeated[0]} twice")
    present = [name in names for name in wanted]
    positions = [names.index(name) for name in wanted if name in names]
    try:
        values, cut_off = _read_as_written(rows, delimiter, names, positions)
    except ValueError:
        values, cut_off = _read_cell_by_cell(lines[1:], first_line + 1, delimiter, names, positions)
    if all(present):
        return values, cut_off
    widened = np.full((len(values), len(wanted)), np.nan)
    widened[:, present] = values
    return widened, cut_off


def _read_as_written(
    rows: list[str], delimiter: str, names: list[str], positions: list[int]
) -> tuple[Floats, int]:
    """The fast way, for rows that are as the monitor wrote them. Any other is a ValueError."""
    width = len(names)
    whole = [row for row in rows if row.count(",") == width - 1]
    odd = [row for row in rows if row.count(",") != width - 1] if len(whole) < len(rows) else []
    if delimiter != "," or names[-1] != "event" or not whole:
        raise ValueError
    if any(row.count(",") >= width or row[:2] not in _ROW_STARTS for row in odd):
        raise ValueError
    whole = [row.replace(",,", ",nan,").replace(",,", ",nan,") if ",," in row else row for row in whole]
    values = np.loadtxt(
        whole,
        delimiter=",",
        usecols=positions,
        converters={width - 1: _EVENTS.__getitem__},
        comments=None,
        quotechar='"',
        ndmin=2,
        encoding=None,
    )
    if len(values) != len(whole) or _absurd(values, [names[position] for position in positions]).any():
        raise ValueError
    return values, len(odd)


def _read_cell_by_cell(
    lines: list[str], first_line: int, delimiter: str, names: list[str], positions: list[int]
) -> tuple[Floats, int]:
    rows: dict[int, list[str]] = {}
    cut_off = 0
    for number, line in enumerate(lines, first_line):
        cells = _cells(line, delimiter)
        if any(cells[len(names) :]):
            raise ValueError(f"line {number} has {len(cells)} cells under {len(names)} column names")
        if not any(cells):
            continue
        # A spreadsheet pads a row that was cut off, but `event` then stays empty.
        if len(cells) < len(names) or ("event" in names and not cells[names.index("event")]):
            cut_off += 1
        else:
            rows[number] = [cells[position] for position in positions]
    decimal_comma = any(_DECIMAL_COMMA.search(cell) for cells in rows.values() for cell in cells)
    # A column that the spreadsheet took for text keeps its points.
    columns = zip(*rows.values(), strict=True)
    swapped = [decimal_comma and not any(map(_DECIMAL_POINT.search, column)) for column in columns]
    values = np.full((len(rows), len(positions)), np.nan)
    for row, (number, cells) in enumerate(rows.items()):
        for column, cell in enumerate(cells):
            text = cell.translate(_SWAP_MARKS) if swapped[column] else cell
            name = names[positions[column]]
            if name == "event":
                values[row, column] = _EVENTS.get(cell.lower(), SAMPLE)  # it may be cut off
            elif _NUMBER.fullmatch(text):
                values[row, column] = float(re.sub(r"[,\s'\u2019]", "", text))
            elif cell or column < len(IDENTITY):
                raise ValueError(f"line {number} has {cell[:40]!r} for {name}, where a number belongs")
    if len(absurd := np.argwhere(_absurd(values, [names[position] for position in positions]))):
        row, column = absurd[0].tolist()
        number, cells = list(rows.items())[row]
        name = names[positions[column]]
        raise ValueError(f"line {number} has {cells[column][:40]!r} for {name}, which is out of range")
    return values, cut_off


def _absurd(values: Floats, names: list[str]) -> Mask:
    """The cells that no monitor writes. With the others, no sum or quotient in the report overflows."""
    most = np.array([_MOST_SECONDS if name in _SECONDS else _MOST for name in names])
    absurd = (values > most) | ((values < _LEAST) & (values != 0))
    for column, name in enumerate(IDENTITY):
        cells = values[:, column]
        absurd[:, column] |= np.isnan(cells) if name == "time" else cells != np.floor(cells)
    return np.asarray(absurd)


def _cells(line: str, delimiter: str) -> list[str]:
    # A machine that loses power can leave NULs where the last rows were.
    reader = csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _check(table: Table) -> None:
    if (version := table["version"].max(initial=0)) > FORMAT_VERSION:
        raise ValueError(
            f"its format is version {version:g}, and this Stoker reads {FORMAT_VERSION}: upgrade"
        )
    if len(odd := table["time"][table["time"] > _MOST_SECONDS]):
        raise ValueError(f"the time {odd[0]:g} is not in seconds since 1970")
