"""The thread that does all of a run's file access, so that a slow disk cannot stall training."""

import atexit
import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from keras_gpuwatch.console import Console
from keras_gpuwatch.record.report import Capture, Report
from keras_gpuwatch.store import events, files
from keras_gpuwatch.store.folder import ReportFile, RunFolder
from keras_gpuwatch.system.background import Background
from keras_gpuwatch.views import terminal
from keras_gpuwatch.views.placement import placement_markdown
from keras_gpuwatch.watch.notices import Notices
from keras_gpuwatch.watch.plan import Plan

_FLUSH_S = 1.0
_REPORT_S = 5.0  # the first few come sooner
# Each write to an object store is a whole file, so those come ever more seldom.
_REMOTE_S, _LONGEST_REMOTE_S = 30.0, 600.0
_MAX_POINTS = 20_000  # held while the disk is stuck; older ones are dropped
_QUICK_S, _USUAL_S, _PATIENT_S = 0.9, 3.0, 50.0  # how long the end of a fit waits for the disk

_late: list[Background] = []  # writers that outlived their fit


@atexit.register
def _wait_for_late_writers() -> None:
    deadline = time.monotonic() + _USUAL_S
    for thread in _late:
        thread.join(max(deadline - time.monotonic(), 0.0))


class Writer:
    """Writes scalars as they come, and the report every few seconds.

    A folder that fails gets one warning and no more writes in this fit.
    """

    def __init__(
        self, folders: list[RunFolder], plan: Plan, console: Console, announced: set[str]
    ) -> None:
        """`announced` has the findings that need no further alert."""
        self._folders = folders
        self._plan = plan
        self._console = console
        self._files: dict[RunFolder, ReportFile] = {}  # of the folders that work
        self._points: collections.deque[tuple[int, float, dict[str, float]]]
        self._points = collections.deque(maxlen=_MAX_POINTS)
        self._thread = Background(self._run, "gpuwatch-writer")
        self._placement_text = ""
        self._announced = announced
        self._notices = Notices()
        self._limit_s = _QUICK_S
        self._jobs: list[Callable[[], None]] = []  # that have yet to finish
        self._report_due = math.inf
        self._unsent = bytearray()  # events, for remote folders
        self._began = time.monotonic()
        self._remote_due = self._began

    @property
    def report_files(self) -> list[ReportFile]:
        return list(self._files.values())

    @property
    def run_dir(self) -> str | None:
        return self._folders[0].path if self._folders[0] in self._files else None

    @property
    def saves_captures(self) -> bool:
        return self._capture_folder() is not None

    @property
    def is_busy(self) -> bool:
        return self._thread.is_alive()

    @property
    def wants_report(self) -> bool:
        return time.monotonic() >= self._report_due

    def start(self) -> None:
        self._thread.start()

    def add_scalars(self, step: int, when: float, values: dict[str, float]) -> None:
        self._points.append((step, when, values))
        if len(self._points) == _MAX_POINTS // 10:
            self._post(self._flush)

    def add_report(self, report: Report) -> None:
        """Take the report so far. No other is wanted until this one is written."""
        self._report_due = math.inf
        self._post(lambda: self._write_report(report, last=False))

    def add_job(self, job: Callable[[], None]) -> None:
        """Run `job`, which may take long, on this thread."""
        self._jobs.append(job)
        self._post(job)
        self._post(lambda: self._jobs.remove(job))

    def save_capture(self, capture: Capture, mended: bytes | None) -> Capture | None:
        """Move a capture to its folder, and return it with its new paths. For jobs only."""
        if folder := self._capture_folder():
            with self._writing(folder):
                return folder.save_capture(capture, self._files[folder].number, mended)
        return None

    def catch_up(self, patient: bool) -> None:
        """Wait for the jobs so far. With `patient`, allow for captures and for remote folders."""
        if not patient:
            self._limit_s = _QUICK_S
        elif self._jobs or any(files.is_remote(folder.log_dir) for folder in self._folders):
            self._limit_s = _PATIENT_S
        else:
            self._limit_s = _USUAL_S
        if not self._thread.catch_up(self._limit_s):
            self._limit_s = 0.0

    def close(self, final: Report | None) -> None:
        """Write the final report, and wait a while for the thread to end."""
        if final is not None:
            self._post(lambda: self._write_report(final, last=True))
        self._thread.wake()
        if not self.is_busy:
            return
        self._thread.join(self._limit_s)
        if self.is_busy:
            _late[:] = [*filter(Background.is_alive, _late), self._thread]
            log_dir = self._folders[0].log_dir
            self._console.warn(log_dir, f"{log_dir} is slow to write; the logs may be incomplete.")
        elif final is not None and not final.complete and self._plan.summary:
            self._console.print(terminal.ended_early(final))

    def _run(self) -> None:
        for folder in self._folders:
            with self._writing(folder):
                self._files[folder] = folder.open()
        self._report_due = time.monotonic() + _FLUSH_S
        while not self._thread.serve(_FLUSH_S):
            self._post(self._flush)

    def _post(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            with self._console.guard("Logging"):
                job()

        self._thread.post(guarded)

    def _flush(self, more: bytes = b"") -> None:
        """Write the queued scalars and `more` events. Those for remote folders wait."""
        points = [self._points.popleft() for _ in range(len(self._points))]
        if self._files and (records := events.scalar_records(points) + more):
            for folder in self._working(remote=False):
                with self._writing(folder):
                    folder.write_events(records)
            if self._working(remote=True):
                self._unsent += records

    def _write_report(self, report: Report, last: bool) -> None:
        """Write the report and its texts, and say what is new in it."""
        age_s = time.monotonic() - self._began
        self._report_due = time.monotonic() + min(max(age_s / 2, _FLUSH_S / 2), _REPORT_S)
        texts = self._text_records(report, last)
        if self._plan.summary and not last and not self._jobs:
            for line in self._notices.news(report) + terminal.new_alerts(report, self._announced):
                self._console.say(line)
        self._flush(texts)
        due = self._working(remote=False)
        if last or time.monotonic() >= self._remote_due:
            self._send_remote_events()
            due += self._working(remote=True)
        for folder in due:
            with self._writing(folder):
                self._files[folder].write(report)

    def _text_records(self, report: Report, last: bool) -> bytes:
        """Return the events for TensorBoard's Text tab: a new placement, and the final summary."""
        step = report.step_offset + report.steps
        records = b""
        if self._plan.placement and (report.steps or last):
            text = placement_markdown(report.devices)
            if text != self._placement_text:
                self._placement_text = text
                records += events.text_record("placement/layers", step, text)
        if self._plan.summary and last:
            records += events.text_record("gpuwatch/summary", step, terminal.as_markdown(report))
        return records

    def _send_remote_events(self) -> None:
        now = time.monotonic()
        self._remote_due = now + min(max((now - self._began) / 10, _REMOTE_S), _LONGEST_REMOTE_S)
        records, self._unsent = bytes(self._unsent), bytearray()
        if records:
            for folder in self._working(remote=True):
                with self._writing(folder):
                    folder.write_events(records)

    def _working(self, remote: bool) -> list[RunFolder]:
        """Return the remote folders that have not failed, or the local ones."""
        return [folder for folder in list(self._files) if files.is_remote(folder.log_dir) == remote]

    def _capture_folder(self) -> RunFolder | None:
        wanted = self._plan.capture_dir or self._plan.log_dirs[0]
        return next((folder for folder in list(self._files) if folder.log_dir == wanted), None)

    @contextlib.contextmanager
    def _writing(self, folder: RunFolder) -> Iterator[None]:
        """Guard a write, and give up the folder if it fails."""

        def drop() -> None:
            self._files.pop(folder, None)

        with self._console.guard(f"Logging to {folder.log_dir}", drop):
            yield
