"""A row per fit, for the tab and for `report --all`."""

import contextlib
import os
import time
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.store.reports import Listed, StoredFit
from keras_gpuwatch.views import words

HEADER = (
    "Run",
    "Fit",
    "Kind",
    "Start (UTC)",
    "Device",
    "Verdict",
    "First finding",
    "Samples/s",
    "Duration",
)

_RUNNING_WITHIN_S = 60  # a running fit replaces its report every few seconds
_CLOCKS_AGREE_S = 900  # also longer than between two writes to an object store


class Cell(NamedTuple):
    text: str
    value: float | None = None  # by which it sorts, where that is not its text


def cells(row: Listed, run: str) -> list[Cell]:
    report, named = row.report, [Cell(run), Cell(str(row.fit.number), row.fit.number)]
    if report is None:
        return [*named, *map(Cell, ["", "", "", "unreadable", row.problem or "", "", ""])]
    first = first_finding(report)
    verdict = report.verdict if report.complete else f"{report.verdict} ({state(row).lower()})"
    return [
        *named,
        Cell(report.kind),
        Cell(words.started(report).removesuffix(" UTC")),
        Cell(
            (report.devices.summary or words.UNAVAILABLE).partition(" on ")[2] or words.UNAVAILABLE
        ),
        Cell(verdict),
        Cell(first.id if first else "none"),
        Cell(words.number(report.samples_per_s), report.samples_per_s or 0.0),
        Cell(words.duration(report.time_s.total), report.time_s.total),
    ]


def first_finding(report: Report) -> Finding | None:
    """`input_bound` only repeats the verdict, so its cause goes before it."""
    ranked = sorted(report.findings, key=lambda f: (f.severity == "info", f.id == "input_bound"))
    return ranked[0] if ranked else None


def as_shown(fit: StoredFit, report: Report) -> Report:
    """A process that was killed could not note that its fit had ended."""
    has_died = not report.complete and state(Listed(fit, report)) != "Running"
    return replace(report, ended_early=True) if has_died else report


def state(row: Listed) -> str:
    """What to call a fit that is not complete. A copied file is new, so its clock counts too."""
    report = row.report
    if report is None or report.ended_early:
        return "Ended early"
    with contextlib.suppress(ValueError, OverflowError):
        written = datetime.fromisoformat(report.started_at).timestamp() + report.time_s.total
        if time.time() - written > _CLOCKS_AGREE_S:
            return "Ended early"
    with contextlib.suppress(OSError):  # as for a remote folder
        if time.time() - max(map(os.path.getmtime, row.fit.paths)) > _RUNNING_WITHIN_S:
            return "Ended early"
    return "Running"
