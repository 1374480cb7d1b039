"""How far the trials have got, and the result that is made of that. Needs no framework."""

from dataclasses import dataclass, field, replace
from typing import Any

from keras_gpuwatch.console import Console
from keras_gpuwatch.record.codec import dumps, encode
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.record.trials import Baseline, Trial, Trials
from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import report_name
from keras_gpuwatch.views import terminal

IDS = (
    *("ready_batches", "loader_workers", "parallel_map", "cache", "prefetch", "without_callback"),
    *("jit_compile", "steps_per_execution", "mixed_precision", "batch_size", "on_cpu"),
)
BEST, SECONDS = "best", 120.0
NO_TIME = "It did not fit in the time. Allow more seconds."


@dataclass(frozen=True)
class Progress:
    report: Report | None = None  # the baseline's
    planned: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()
    choices: dict[str, int] = field(default_factory=dict)  # which of its candidates each measured
    best: Trial | None = None
    running: str | None = None
    without_callbacks: bool = False  # whether the baseline failed with them
    finished: bool = False
    refusal: str | None = None

    @property
    def pending(self) -> list[str]:
        return [one for one in self.planned if all(trial.id != one for trial in self.trials)]

    def describe(self) -> str:
        if self.running in self.planned:
            number = self.planned.index(self.running) + 1
            return f"trial {number} of {len(self.planned)}: {self.running}"
        return "the winners together" if self.running == BEST else "watching the baseline"


def parse_only(only: Any) -> tuple[str, ...] | None:
    """Takes ids in a list, or as text with commas or spaces between them."""
    if only is None:
        return None
    ids = only.replace(",", " ").split() if isinstance(only, str) else list(only)
    ids = [str(one).lower().replace("-", "_") for one in ids]
    if not ids or (unknown := [one for one in ids if one not in IDS]):
        raise ValueError(f"there is no trial {unknown[0] if ids else ''!r}. Use {', '.join(IDS)}.")
    return tuple(dict.fromkeys(ids))


class Results:
    """What `try_changes` returns. Print it, show it in a notebook, or call `to_dict()`.

    Attributes:
        report: The baseline's report, with the trials and their measured gains.
    """

    def __init__(self, progress: Progress, why_not_run: str = NO_TIME) -> None:
        report = progress.report
        assert report is not None
        left = (Trial(one, one, "skipped", note=why_not_run) for one in progress.pending)
        baseline = Baseline(report.samples_per_s, report.step_ms.total)
        self._trials = Trials(baseline, (*progress.trials, *left), progress.best)
        measured = {trial.id: trial for trial in progress.trials if trial.speedup}
        findings = tuple(_measured(finding, measured) for finding in report.findings)
        self.report = replace(report, findings=findings, trials=self._trials)

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = encode(self._trials)
        return values

    def save(self) -> None:
        """Replace the baseline's report, which is the last in its folder."""
        if folder := self.report.run_dir:
            with Console().guard(f"Logging to {folder}"):
                number = sum(name.startswith("report-") for name in files.names_in(folder))
                files.replace(files.join(folder, report_name(number)), dumps(self.report).encode())

    def __repr__(self) -> str:
        return terminal.trials_summary(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def _measured(finding: Finding, measured: dict[str, Trial]) -> Finding:
    trial = measured.get(finding.trial or "")
    if trial is None or finding.evidence.get("callback", "") not in trial.change:
        return finding
    # The figure is for what was tried, which may differ from the advice in its numbers.
    fix = finding.fix if trial.id == "ready_batches" else trial.change
    changes = "" if trial.id == "ready_batches" else trial.changes_training or ""
    fix = " ".join(filter(None, [fix, changes]))
    return replace(finding, fix=fix, speedup=trial.speedup, speedup_basis="measured")
