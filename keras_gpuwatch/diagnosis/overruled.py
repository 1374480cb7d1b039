"""Advice that was tried, and lost, is no longer given."""

from dataclasses import replace

from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.record.trials import Trial

_RESULTS = {
    "no_gain": "was no faster",
    "slower": "was slower",
    "failed": "failed",
    "faster": "was not shown to train the same",
}


def speaks_against(trial: Trial) -> bool:
    role = TRIALS[trial.id].role if trial.id in TRIALS else "question"
    if role == "question" or trial.outcome == "skipped" or trial.is_hidden_by_noise:
        return False
    return trial.outcome != "faster" or (role == "fix" and bool(trial.changes_training))


def overruled_by(finding: Finding, trial: Trial) -> Finding:
    result = _RESULTS[trial.outcome]
    fix = f"The usual fix, `{trial.id}`, {result} when it was tried, so it is not advised."
    return replace(finding, fix=fix, trial=trial.id, speedup=None, speedup_basis=None)


def trial_against(report: Report, finding: Finding) -> Trial | None:
    trials = report.trials.trials if report.trials else ()
    return next((one for one in trials if one.id == finding.trial and speaks_against(one)), None)
