"""A line for each fit, for the tab and for `report --all`, and names that tell fits apart."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import Listed, StoredFit
from keras_gpuwatch.views import words
from keras_gpuwatch.views.blocks import Line, Row, Table
from keras_gpuwatch.views.conclusions import conclude
from keras_gpuwatch.views.state import state_of

HEADER = (
    "Run",
    "Fit",
    "Call",
    "Device",
    "Start (UTC)",
    "State",
    "Verdict",
    "First finding",
    "Samples/s",
    "Duration",
)

_OUR_FOLDERS = re.compile(r"(^|/)gpuwatch/[^/]+$")  # what the watcher adds to a log folder


class Cell(NamedTuple):
    text: str
    value: float | None = None  # by which it sorts, where that is not its text
    remark: str = ""


def table(rows: Sequence[Listed], runs: Sequence[str]) -> Table:
    """Return the table of these fits, which are newest first. `runs` has each one's folder."""
    lines = []
    for found in map(cells, rows, runs, turns(rows)):
        remarks = [Row("", cell.remark) for cell in found]
        lines.append(Line([cell.text for cell in found], remarks))
    return Table(HEADER, lines, text_columns=8, name_columns=4)


def turns(rows: Sequence[Listed]) -> list[str]:
    """Return, for each of these fits, its turn among the like calls of its log folder.

    The folds of a cross-validation have one name and one place, so only their order tells them
    apart. `rows` are newest first. A call that is alone gets "".
    """
    keys = [_likeness(row) for row in rows]
    totals = collections.Counter(keys)
    later = collections.Counter[object]()
    found = []
    for key in keys:
        turn = totals[key] - later[key]
        later[key] += 1
        found.append(f"{turn} of {totals[key]}" if totals[key] > 1 else "")
    return found


def _likeness(row: Listed) -> object:
    """Return a key that is equal for calls of one kind from one line into one log folder."""
    if row.report is None or row.report.source.place is None:
        return row.fit
    return files.split(row.fit.run_dir)[0], row.report.kind, row.report.source.place


def cells(row: Listed, run: str, turn: str = "") -> list[Cell]:
    """Return a fit's cells, in the order of `HEADER`."""
    report = row.report
    named = [Cell(run), Cell(str(row.fit.number), row.fit.number)]
    if report is None:
        empty = Cell("")
        return [*named, *[empty] * 4, Cell("unreadable", remark=row.problem or ""), *[empty] * 3]
    found = conclude(report, state_of(report, row.fit.paths))
    call: str = report.kind
    if report.source.place:
        call += f" at {report.source.place}"
    if turn:
        call += f", {turn}"
    last_step = f"last step at {found.state.last_step}" if found.state.last_step else ""
    return [
        *named,
        Cell(call),
        Cell(report.devices.name or words.UNAVAILABLE),
        Cell(words.date_and_time(report.started_at)),
        Cell(found.state.phase, remark=last_step),
        Cell(found.report.verdict),
        Cell(found.first.id if found.first else "none"),
        Cell(words.number(report.samples_per_s), report.samples_per_s or 0.0),
        Cell(words.duration(report.time_s.total), report.time_s.total),
    ]


def fit_name(fit: StoredFit, run: str, turn: str = "") -> str:
    """Return a fit's name in the tab. `run` is its folder, from the log folder on."""
    name = f"{run}, fit {fit.number}"
    return f"{name} (call {turn} from its line)" if turn else name


def pair_names(runs: Sequence[str], full_names: Sequence[str]) -> list[str]:
    """Return names for two fits: the folders that the user chose, if those tell them apart."""
    chosen = [_OUR_FOLDERS.sub("", run) for run in runs]
    if all(chosen) and len(set(chosen)) == len(chosen):
        return chosen
    return list(full_names)
