"""What `try` and `try_changes` give: the trials, the plan, and findings that agree with both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.console import Console
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.diagnosis.overruled import overruled_by, speaks_against
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.record.report import Finding, Report, Worker
from keras_gpuwatch.record.trials import Baseline, Trial, Trials
from keras_gpuwatch.store import files
from keras_gpuwatch.store.folder import RunFolder
from keras_gpuwatch.tune.progress import SearchProgress, not_measured
from keras_gpuwatch.views.trials import trials_summary

_NO_TIME = "It did not fit in the time. Allow more seconds."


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
        """Store the report with the user's others, and return results that know its folder."""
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


def results_of(
    searched: Sequence[SearchProgress], only: Sequence[str] | None, why_not_run: str
) -> Results:
    """Gather the trials of all fits under the report of the first, which is the costliest.

    Args:
        why_not_run: What to say of the trials that are still pending.
    """
    main = searched[0]
    assert main.report is not None
    report = _without_start(_without_cut_parts(main.report))
    trials = []
    for progress in searched:
        assert progress.report is not None
        place = progress.report.source.place if len(searched) > 1 else None
        trials += [replace(trial, place=place) for trial in _trials_of(progress, only, why_not_run)]
    edits = (kept.trial.change for progress in searched for kept in progress.plan)
    notes = (note for progress in searched for note in progress.notes)
    found = Trials(
        Baseline(report.samples_per_s, report.step_ms.total),
        tuple(trials),
        best=next(filter(None, map(_best_of, searched)), None),
        slow_lines=report.slow_lines,
        notes=tuple(dict.fromkeys(notes)),
        plan=tuple(dict.fromkeys(edits)),
        needs_seconds=_needs_seconds(searched),
    )
    findings = tuple(_as_measured(finding, main) for finding in report.findings)
    return Results(replace(report, findings=findings, trials=found))


def _trials_of(
    progress: SearchProgress, only: Sequence[str] | None, why_not_run: str
) -> list[Trial]:
    trials = [*progress.trials]
    trials += [not_measured(trial_id, _NO_TIME) for trial_id in progress.lacked_time]
    trials += [not_measured(trial_id, why_not_run) for trial_id in progress.pending]
    order = [*(only or ()), *progress.planned]
    return sorted(trials, key=lambda trial: order.index(trial.id))


def _best_of(progress: SearchProgress) -> Trial | None:
    """Return the plan as one trial. Its last fix was judged together with all before it."""
    if not progress.plan:
        return None
    ids = [kept.trial.id for kept in progress.plan]
    note = f"That is {listed(ids, len(ids))}, each measured on top of those before it."
    value, low, high = progress.gain
    return replace(
        progress.plan[-1].trial,
        id="best",
        change=" ".join(kept.trial.change for kept in progress.plan),
        speedup=value,
        low=low,
        high=high,
        note=note if len(ids) > 1 else f"That is `{ids[0]}` alone.",
    )


def _needs_seconds(searched: Sequence[SearchProgress]) -> int | None:
    """Return how many seconds to ask for, if the time ran out before any fix was measured."""
    trials = [trial for progress in searched for trial in progress.trials]
    if any(trial.speedup and TRIALS[trial.id].role == "fix" for trial in trials):
        return None
    if not any(progress.lacked_time for progress in searched):
        return None
    return 10 * math.ceil(sum(progress.needs_s or 0.0 for progress in searched) / 10) or None


def _as_measured(finding: Finding, progress: SearchProgress) -> Finding:
    """Advise a fix that was tried in the form that won, or no longer advise it at all."""
    trial = _trial_for(finding, progress)
    if trial is None or trial.outcome == "skipped":
        return finding
    if finding.evidence.get("callback", "") not in trial.change:
        return finding
    if speaks_against(trial):
        return overruled_by(finding, trial)
    is_question = TRIALS[trial.id].role == "question"
    if trial.speedup is None or (trial.outcome == "no_gain" and not is_question):
        return finding
    fix = finding.fix if is_question else trial.change
    return replace(
        finding, fix=fix, trial=trial.id, speedup=trial.speedup, speedup_basis="measured"
    )


def _trial_for(finding: Finding, progress: SearchProgress) -> Trial | None:
    """Return the trial of a finding's fix. Any about training's input takes the plan's for that."""
    is_of_input = bool(finding.trial and TRIALS[finding.trial].loss)
    is_of_input |= bool(finding.evidence.get("remedy")) or finding.id == "cpu_saturated"
    if is_of_input and finding.id != "validation_heavy":
        for kept in progress.plan:
            if TRIALS[kept.trial.id].loss:
                return kept.trial
    return next((trial for trial in progress.trials if trial.id == finding.trial), None)


def _without_start(report: Report) -> Report:
    """Leave out what comes once in a fit, which has too large a share of one that was stopped."""
    detail, spent = report.time_detail, report.time_s
    planned = (report.environment.settings.epochs or math.inf) * (detail.first_epoch_steps or 1)
    if report.steps >= planned:
        return report
    setup_s = min(detail.setup_s or 0.0, spent.other or 0.0)
    total_s, other_s = spent.total - (spent.compile or 0.0) - setup_s, spent.other
    spent = replace(spent, total=total_s, compile=None, other=other_s and other_s - setup_s)
    return diagnose(replace(report, time_s=spent, time_detail=replace(detail, setup_s=None)))


def _without_cut_parts(report: Report) -> Report:
    """Leave out what comes once in an epoch, which has too large a share of one that was cut."""
    detail, spent = report.time_detail, report.time_s
    if detail.epochs > 1 or report.steps >= (detail.first_epoch_steps or report.steps + 1):
        return report
    in_steps = []
    for callback in detail.callbacks:
        hooks_s = {
            hook: seconds for hook, seconds in callback.hooks_s.items() if "on_train_batch" in hook
        }
        if hooks_s:
            in_steps.append(replace(callback, total_s=sum(hooks_s.values()), hooks_s=hooks_s))
    callbacks_s = spent.callbacks and sum(callback.total_s for callback in in_steps)
    left_out_s = (spent.validation or 0.0) + (spent.callbacks or 0.0) - (callbacks_s or 0.0)
    spent = replace(spent, total=spent.total - left_out_s, validation=None, callbacks=callbacks_s)
    detail = replace(detail, validation=None, callbacks=tuple(in_steps))
    return diagnose(replace(report, time_detail=detail, time_s=spent))
