"""Finds and opens stored reports. Needs no framework."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from keras_gpuwatch.console import warn
from keras_gpuwatch.diagnosis.workers import merge_workers
from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store import files

MAX_REPORT_BYTES = 16 * 2**20

_REPORT_NAME = re.compile(r"report-(\d+)\.json")
_WORKER_NAME = re.compile(r"worker-\d+")


@dataclass(frozen=True)
class StoredFit:
    """The files of one fit: one report per worker."""

    run_dir: str  # without any worker-N
    number: int  # counts the model's fits from 1
    paths: tuple[str, ...]


def report_name(number: int) -> str:
    return f"report-{number:04}.json"


def find_fits(log_dir: str) -> list[StoredFit]:
    """List the fits under `log_dir` by run and number, without opening any."""
    paths: dict[tuple[str, int], list[str]] = {}
    for folder, names in files.walk(log_dir):
        parent, last = files.split(folder)
        run_dir = parent if _WORKER_NAME.fullmatch(last) else folder
        for match in filter(None, map(_REPORT_NAME.fullmatch, names)):
            paths.setdefault((run_dir, int(match[1])), []).append(files.join(folder, match[0]))
    return [StoredFit(*key, tuple(sorted(found))) for key, found in sorted(paths.items())]


def read_report(path: str) -> Report:
    """Open one report file, or raise `ReportError`."""
    try:
        if not files.is_remote(path) and not os.path.isfile(path):
            raise ReportError("it is not a regular file")
        data = files.read(path, MAX_REPORT_BYTES + 1)
        if len(data) > MAX_REPORT_BYTES:
            raise ReportError(f"it is over the limit of {MAX_REPORT_BYTES // 2**20} MiB")
        return Report.from_dict(json.loads(data))
    except (OSError, ReportError) as error:
        raise ReportError(f"cannot read {path}: {error}") from None
    except (ValueError, RecursionError):
        raise ReportError(f"cannot read {path}: it is truncated or not JSON") from None


def read_fit(paths: Sequence[str]) -> Report:
    """Open the reports of one fit and merge its workers. An unreadable worker is left out."""
    reports, errors = [], []
    for path in paths:
        try:
            reports.append(read_report(path))
        except ReportError as error:
            errors.append(error)
    if not reports:
        raise errors[0]
    for problem in errors:
        warn(str(problem))
    return merge_workers(reports)


def load_report(log_dir: "str | os.PathLike[str]") -> Report:
    """Return the report of the latest fit under `log_dir`, with its workers merged.

    Args:
        log_dir: A log folder, the folder of one run or worker, or one report file.

    Raises:
        ReportError: There is no report, or the latest one cannot be read.

    Example:
        >>> print(load_report("logs").verdict)
    """
    path = files.resolve(log_dir)
    accepted = "Give the log_dir of a watched fit, a run folder under it, or a report file."
    try:
        if not files.exists(path):
            raise ReportError(f"{os.fspath(log_dir)!r} does not exist. {accepted}")
        if os.path.isfile(path) or (files.is_remote(path) and path.endswith(".json")):
            return read_fit([path])
        latest_by_run = {fit.run_dir: fit for fit in find_fits(path)}
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error}") from None
    if not latest_by_run:
        raise ReportError(f"{os.fspath(log_dir)!r} holds no report. {accepted}")
    return _latest(list(latest_by_run.values()))


def _latest(fits: list[StoredFit]) -> Report:
    """Pick by start time. An unreadable report in the newest run is an error, not a reason to
    answer with an older fit."""
    reports = []
    for fit in fits:
        try:
            reports.append(read_fit(fit.paths))
        except ReportError as error:
            if fit is max(fits, key=lambda other: files.split(other.run_dir)[1]):
                raise
            warn(str(error))
    return max(reports, key=lambda report: report.started_at)
