"""What `try` and `try_changes` give: the trials, the plan, and findings that agree with both."""

import math
from dataclasses import dataclass, replace
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.console import Console
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.diagnosis.overruled import overruled_by, speaks_against
from keras_gpuwatch.record.changes import Cache, Change
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.record.report import Finding, Report, Worker
from keras_gpuwatch.record.trials import Baseline, Outcome, Trial, Trials
from keras_gpuwatch.store import files
from keras_gpuwatch.store.folder import RunFolder
from keras_gpuwatch.tune.best import best_ids, checked_trials, plan_of
from keras_gpuwatch.tune.progress import Progress
from keras_gpuwatch.views.trials import trials_summary


@dataclass(frozen=True, repr=False)
class Results:
    """What `try_changes` returns. Print it, show it in a notebook, or call `to_dict()`.

    Attributes:
        report: The baseline's report, with the trials and their measured gains.
    """

    report: Report

    @property
    def trials(self) -> Trials:
        assert self.report.trials is not None
        return self.report.trials

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = encode(self.trials)
        return values

    def with_trials(self, **changes: Any) -> "Results":
        return Results(replace(self.report, trials=replace(self.trials, **changes)))

    def saved(self, log_dir: str | None) -> "Results":
        log_dir = files.resolve(log_dir or options.resolve(options.Options()).log_dir or "")
        environment = self.report.environment
        settings = replace(environment.settings, log_dir=log_dir)
        report = replace(self.report, environment=replace(environment, settings=settings))
        with Console().guard(f"Logging to {log_dir}"):
            file = RunFolder(log_dir, report.model_name, Worker()).open()
            file.write(report)
            report = replace(report, run_dir=file.folder.path)
        return Results(report)

    def __repr__(self) -> str:
        return trials_summary(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def results_of(progress: Progress, only: tuple[str, ...] | None, why_not_run: str) -> Results:
    assert progress.report is not None
    report, plan = _without_start(_without_cut_parts(progress.report)), plan_of(progress)
    trials = [replace(one, left_out=plan.left_out.get(one.id)) for one in checked_trials(progress)]
    trials += [not_measured(one, why_not_run) for one in progress.pending]
    trials.sort(key=lambda trial: (only or progress.planned).index(trial.id))
    by_id, chosen = {trial.id: trial for trial in trials}, best_ids(progress)
    findings = tuple(_as_measured(one, by_id, chosen, progress) for one in report.findings)
    baseline = Baseline(report.samples_per_s, report.step_ms.total)
    edits = tuple(by_id[one].change for one in chosen)
    found = Trials(
        baseline, tuple(trials), plan.best, progress.slow_lines, progress.notes, plan=edits
    )
    return Results(replace(report, findings=findings, trials=found))


def not_measured(trial_id: str, note: str, outcome: Outcome = "skipped", change: str = "") -> Trial:
    why = "It was not measured, and so not compared."
    change = change or TRIALS[trial_id].title
    return Trial(
        trial_id, change, outcome, changes_training=why, note=note, training="unknown", why=why
    )


def edits_of(progress: Progress, ids: tuple[str, ...]) -> list[tuple[str, tuple[Change, ...]]]:
    """For each of those trials, its words and its changes."""
    return [
        (progress.measured[one].advice.text, progress.measured[one].advice.changes) for one in ids
    ]


def _as_measured(
    finding: Finding, trials: dict[str, Trial], chosen: tuple[str, ...], progress: Progress
) -> Finding:
    """A fix that was tried is advised in the form that won, or no longer advised at all."""
    trial = trials.get(finding.trial or "")
    of_input = "wait" if finding.trial and TRIALS[finding.trial].loss else None
    if of_input or finding.evidence.get("remedy") or finding.id == "cpu_saturated":
        winners = (
            trials[one] for one in chosen if TRIALS[one].loss and finding.id != "validation_heavy"
        )
        trial = next(winners, trial)
    if (
        trial is None
        or trial.outcome == "skipped"
        or finding.evidence.get("callback", "") not in trial.change
    ):
        return finding
    role = TRIALS[trial.id].role
    if speaks_against(trial):
        return overruled_by(finding, trial)
    if trial.speedup is None or (trial.outcome == "no_gain" and role != "question"):
        return finding
    speedup, epochs = trial.speedup, progress.job.epochs
    if epochs and any(isinstance(one, Cache) for one in progress.measured[trial.id].advice.changes):
        speedup = epochs / (1 + (epochs - 1) / speedup)
    fix = finding.fix if role == "question" else trial.change
    return replace(finding, fix=fix, trial=trial.id, speedup=speedup, speedup_basis="measured")


def _without_start(report: Report) -> Report:
    """What comes once in a fit has too large a share of one that was stopped early."""
    detail, spent = report.time_detail, report.time_s
    planned = (report.environment.settings.epochs or math.inf) * (detail.first_epoch_steps or 1)
    if report.steps >= planned:
        return report
    setup_s = min(detail.setup_s or 0.0, spent.other or 0.0)
    total_s, other_s = spent.total - (spent.compile or 0.0) - setup_s, spent.other
    spent = replace(spent, total=total_s, compile=None, other=other_s and other_s - setup_s)
    return diagnose(replace(report, time_s=spent, time_detail=replace(detail, setup_s=None)))


def _without_cut_parts(report: Report) -> Report:
    """What comes once in an epoch has too large a share of one that was cut, so it is left out."""
    detail, spent = report.time_detail, report.time_s
    if detail.epochs > 1 or report.steps >= (detail.first_epoch_steps or report.steps + 1):
        return report
    in_steps = []
    for one in detail.callbacks:
        hooks = {name: s for name, s in one.hooks_s.items() if "on_train_batch" in name}
        in_steps += [replace(one, total_s=sum(hooks.values()), hooks_s=hooks)] if hooks else []
    callbacks_s = spent.callbacks and sum(one.total_s for one in in_steps)
    left_out_s = (spent.validation or 0.0) + (spent.callbacks or 0.0) - (callbacks_s or 0.0)
    spent = replace(spent, total=spent.total - left_out_s, validation=None, callbacks=callbacks_s)
    detail = replace(detail, validation=None, callbacks=tuple(in_steps))
    return diagnose(replace(report, time_detail=detail, time_s=spent))
