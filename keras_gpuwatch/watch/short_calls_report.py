"""The one report and the one summary of all of a process's loops of short calls."""

import time
from dataclasses import replace

from keras_gpuwatch.console import Console
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.devices import Devices
from keras_gpuwatch.record.report import Report, Worker
from keras_gpuwatch.record.timing import Calls, FitSeconds, StepMs, TimeDetail
from keras_gpuwatch.store.folder import ReportFile, RunFolder
from keras_gpuwatch.system.background import Background
from keras_gpuwatch.views import terminal
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.short_calls import ShortCalls

_WRITE_S = 1.0
_ALERT_AFTER_S = 30.0  # for a loop that may never end
_MOST_LOOPS = 16


class ShortCallsReport:
    """Writes that report from a thread of its own, for as long as calls keep coming."""

    def __init__(self) -> None:
        self._thread = Background(self._keep_writing, "gpuwatch-calls")
        self._has_news = self._alerted = self._shown = False
        self._loops: list[ShortCalls] = []
        self._header: Report | None = None
        self._file: ReportFile | None = None
        self._spare: list[ReportFile] = []
        self._console = Console()
        self._log_dir = ""

    def add(self, calls: ShortCalls, last: Report, plan: Plan) -> None:
        """Take a loop's calls on, with the files that they left. `last` is the latest's report."""
        self._loops = [*self._loops[1 - _MOST_LOOPS :], calls]
        self._spare += calls.files
        if self._header is None:
            self._console = Console(plan.verbose)
            self._log_dir = plan.log_dirs[0]
            self._header = last
        self.note_news()

    def note_news(self) -> None:
        """Have the report written again soon."""
        had_news, self._has_news = self._has_news, True
        if not had_news and not self._thread.is_alive():
            self._thread = Background(self._keep_writing, "gpuwatch-calls")
            self._thread.start()

    def close(self) -> None:
        """Write and print it. Loops that go on are in later reports, but not printed again."""
        self._has_news = False
        report = self._thread.ask(self._write)
        if report is not None and not self._shown:
            self._shown = True
            self._console.print("\n" + terminal.summary(report))

    def stop(self) -> None:
        self._thread.wake()
        self._thread.join(_WRITE_S)

    def _keep_writing(self) -> None:
        began = time.monotonic()
        thread = self._thread
        with self._console.guard("Logging"):
            while self._has_news:
                self._has_news = False
                age_s = time.monotonic() - began
                report = self._write()
                if report and report.findings and age_s > _ALERT_AFTER_S and not self._alerted:
                    self._alerted = True
                    self._console.say(f"{report.findings[0].summary} {report.findings[0].fix}")
                thread.serve(min(max(age_s, _WRITE_S), _ALERT_AFTER_S))

    def _write(self) -> Report | None:
        if self._header is None:
            return None
        report = _report_of(
            self._header, [calls for loop in self._loops for calls in loop.figures()]
        )
        with self._console.guard(f"Logging to {self._log_dir}"):
            self._file = self._file or self._first_file(report)
            report = replace(report, run_dir=self._file.folder.path)
            self._file.write(report)
            while self._spare:
                self._spare.pop().remove()
        return report

    def _first_file(self, report: Report) -> ReportFile:
        if self._spare:
            return self._spare.pop(0)
        return RunFolder(self._log_dir, f"{report.model_name[:50]}-calls", Worker()).open()


def _report_of(header: Report, loops: list[Calls]) -> Report:
    """Return one report for all these loops. `header` is the report of one of their calls."""
    total_s = sum(loop.total_s for loop in loops)
    steps_s = sum(loop.steps_s for loop in loops)
    steps = sum(loop.steps for loop in loops)
    devices = header.devices
    return diagnose(
        Report(
            header.fit_id,
            header.started_at,
            kind="fit" if any(loop.kind == "fit" for loop in loops) else header.kind,
            model_name=header.model_name,
            complete=True,
            steps=steps,
            step_ms=StepMs(1000 * steps_s / steps if steps else None),
            time_s=FitSeconds(total_s, other=total_s),
            time_detail=TimeDetail(between_epochs_s=0.0, setup_s=total_s - steps_s),
            inputs=replace(header.inputs, load=None),
            devices=Devices(devices.summary, devices.placement),
            environment=header.environment,
            calls=tuple(loops),
            source=header.source,
        )
    )
