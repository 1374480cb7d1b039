"""Finds and opens stored reports. Needs no framework."""

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from keras_gpuwatch.console import warn
from keras_gpuwatch.diagnosis.today import is_judged_anew, judged_today
from keras_gpuwatch.diagnosis.workers import merge_workers
from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.record.report import Environment, Report
from keras_gpuwatch.store import files

MAX_REPORT_BYTES = 16 * 2**20

_REPORT_NAME = re.compile(r"report-(\d+)\.json")
_HEAD = re.compile(rb'"started_at": ?"([^"]+)",\s*"(kind|format_version)": ?"?(\w+)')
# Enough of a report for a row of an overview.
_BRIEF = frozenset(
    {"format_version", "fit_id", "started_at", "kind", "model_name", "complete", "ended_early"}
    | {"ended_by", "verdict", "steps", "samples_per_s", "step_ms", "time_s", "findings"}
    | {"updated_at", "last_step_at", "trials"}
)
_WORKER_NAME = re.compile(r"worker-\d+")


class UnreadableFile(ReportError):
    """A stored file cannot be read. `why` says so without its path, for a row of a list."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(path, why)
        self.path = path
        self.why = why

    def __str__(self) -> str:
        return f"cannot read {self.path}: {self.why}"


@dataclass(frozen=True)
class StoredFit:
    """The files of one fit: one report per worker."""

    run_dir: str  # without any worker-N
    number: int  # counts the model's fits from 1
    paths: tuple[str, ...]

    @property
    def name(self) -> str:
        file = files.split(self.paths[0])[1]
        is_numbered = _REPORT_NAME.fullmatch(file)
        if not is_numbered:
            return file
        return f"{files.split(self.run_dir)[1]}, fit {self.number}"


class Listed(NamedTuple):
    """A fit with the main figures of its report, or with why that cannot be read."""

    fit: StoredFit
    report: Report | None
    problem: str | None = None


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


@contextlib.contextmanager
def reading(path: str) -> Iterator[bytes]:
    """Lend a stored file's bytes. A failure to read or to decode them raises `UnreadableFile`."""
    try:
        if not files.is_remote(path) and not os.path.isfile(path):
            raise ReportError("it is not a regular file")
        data = files.read(path, MAX_REPORT_BYTES + 1)
        if len(data) > MAX_REPORT_BYTES:
            raise ReportError(f"it is over the limit of {MAX_REPORT_BYTES // 2**20} MiB")
        yield data
    except OSError as error:
        raise UnreadableFile(path, error.strerror or str(error)) from None
    except ReportError as error:
        raise UnreadableFile(path, str(error)) from None
    except ArithmeticError:
        raise UnreadableFile(path, "it holds figures that no fit could have") from None
    except (ValueError, RecursionError):
        raise UnreadableFile(path, "it is truncated or not JSON") from None


def read_report(path: str, brief: bool = False) -> Report:
    """Open one report file, or raise `ReportError`. A `brief` one has only its main figures."""
    with reading(path) as data:
        if brief:
            return _brief(data)
        return Report.from_dict(json.loads(data))


def _brief(data: bytes) -> Report:
    """Return a report with only its main figures, and with today's verdict and findings."""
    values = json.loads(_without_timeline(data))
    if not isinstance(values, dict):
        return Report.from_dict(values)
    main = {key: values[key] for key in _BRIEF & values.keys()}
    for part, key in (("devices", "summary"), ("environment", "versions"), ("source", "place")):
        if isinstance(values.get(part), dict) and key in values[part]:
            main[part] = {key: values[part][key]}
    if not is_judged_anew(report := Report.from_dict(main)):
        return report
    if any(finding.id == "slowdown" for finding in report.findings):
        values = json.loads(data)  # only this finding needs the timeline
    today = judged_today(Report.from_dict(values))
    return replace(
        report, verdict=today.verdict, findings=today.findings, environment=Environment()
    )


def _without_timeline(data: bytes) -> bytes:
    """Cut the timeline out of a report's JSON.

    Parsing it is most of the work. A quotation mark in a text is escaped.
    """
    start, end = data.find(b'"timeline":'), data.rfind(b'"findings":')
    return data[:start] + data[end:] if 0 <= start < end else data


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

    Where there is no fit, it is that of the latest `evaluate` or `predict`.

    Args:
        log_dir: A log folder, the folder of one run or worker, or one report file.

    Raises:
        ReportError: There is no report, or the latest one cannot be read.

    Example:
        >>> print(load_report("logs").verdict)
    """
    return open_latest(log_dir)[1]


def open_latest(log_dir: "str | os.PathLike[str]") -> tuple[StoredFit, Report]:
    """Return the latest fit and its report. Of the others, only the first bytes are read."""
    fits = fits_under(log_dir)
    starts = {fit: _start(fit) for fit in fits}
    damaged = [fit for fit in fits if starts[fit] is None]
    # An unreadable newest report is an error, not a reason to answer with an older fit.
    if (newest := max(fits, key=_by_name)) in damaged:
        return newest, read_fit(newest.paths)
    for fit in damaged:
        warn(f"cannot read {fit.paths[0]}")
    latest = max(fits, key=lambda fit: (starts[fit] or (False, ""), fit.number))
    return latest, read_fit(latest.paths)


def fits_under(log_dir: "str | os.PathLike[str]") -> list[StoredFit]:
    """Return the fits under a folder, or the one in a file. Raise `ReportError` for none."""
    path = files.resolve(log_dir)
    accepted = "Give the log_dir of a watched fit, a run folder under it, or a report file."
    try:
        if not files.exists(path):
            raise ReportError(f"{os.fspath(log_dir)!r} does not exist. {accepted}")
        if os.path.isfile(path) or (files.is_remote(path) and path.endswith(".json")):
            folder, name = files.split(path)
            number = _REPORT_NAME.fullmatch(name)
            return [StoredFit(folder, int(number[1]) if number else 1, (path,))]
        fits = find_fits(path)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error}") from None
    if not fits:
        raise ReportError(f"{os.fspath(log_dir)!r} holds no report. {accepted}")
    return fits


def list_fits(fits: Sequence[StoredFit]) -> list[Listed]:
    """Read each fit's main figures, and return them newest first.

    A report that cannot be read comes last, and costs only its own row.
    """
    rows = [_listed(fit, stamp(fit)) for fit in fits]
    return sorted(
        rows,
        key=lambda row: (row.report.started_at if row.report else "", row.fit.number),
        reverse=True,
    )


def stamp(fit: StoredFit) -> object:
    """Return a value that changes when the fit's files do. For remote ones, that is every 10 s."""
    with contextlib.suppress(OSError):
        if not files.is_remote(fit.run_dir):
            stats = map(os.stat, fit.paths)
            return tuple((stat.st_mtime_ns, stat.st_size, stat.st_ino) for stat in stats)
    return time.monotonic() // 10


@functools.lru_cache(maxsize=20_000)
def _listed(fit: StoredFit, _: object) -> Listed:
    """Read one fit's row. The second argument ages the cache."""
    try:
        if len(fit.paths) > 1:
            return Listed(fit, read_fit(fit.paths))
        return Listed(fit, read_report(fit.paths[0], brief=True))
    except UnreadableFile as error:
        return Listed(fit, None, error.why)


def _by_name(fit: StoredFit) -> tuple[str, int]:
    return files.split(fit.run_dir)[1], fit.number


def _start(fit: StoredFit) -> tuple[bool, str] | None:
    """Return whether the call is a `fit`, and when it began, or None if that cannot be read."""
    for path in fit.paths:
        with contextlib.suppress(OSError, ReportError):
            is_file = files.is_remote(path) or os.path.isfile(path)
            if is_file and (head := _HEAD.search(files.read(path, 256))):
                started_at, next_key, value = head.groups()
                is_fit = next_key != b"kind" or value == b"fit"  # the oldest reports have no kind
                return is_fit, started_at.decode("latin-1")
            report = read_report(path, brief=True)
            return report.kind == "fit", report.started_at
    return None
