"""Advice that was tried, and lost, is no longer given."""

from dataclasses import replace

from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.record.trials import Trial

UNDECIDED = "It looks faster, but that may be noise. Measure it for longer before you edit."

_RESULTS = {
    "no_gain": "was no faster",
    "slower": "was slower",
    "failed": "failed",
    "faster": "was not shown to train the same",
}


def speaks_against(trial: Trial) -> bool:
    """Whether a trial showed that its fix is no faster, fails or changes training."""
    role = TRIALS[trial.id].role if trial.id in TRIALS else "question"
    if role == "question" or trial.outcome == "skipped" or trial.is_hidden_by_noise:
        return False
    return trial.outcome != "faster" or (role == "fix" and bool(trial.changes_training))


def overruled_by(finding: Finding, trial: Trial) -> Finding:
    """Return a finding whose advice is withdrawn, with the result of the trial as the reason."""
    result = _RESULTS[trial.outcome]
    fix = f"The usual fix, `{trial.id}`, {result} when it was tried, so it is not advised."
    return replace(finding, fix=fix, trial=trial.id, speedup=None, speedup_basis=None)


def as_tried(report: Report, finding: Finding) -> Finding:
    """Return a finding whose advice and gain agree with the trial of its fix, if there was one."""
    if trial := trial_against(report, finding):
        return overruled_by(finding, trial)
    trials = report.trials.trials if report.trials else ()
    trial = next((trial for trial in trials if trial.id == finding.trial), None)
    if trial is None or trial.speedup is None:
        return finding
    if is_undecided(trial):
        fix = f"The usual fix is `{trial.id}`. {UNDECIDED}"
        return replace(finding, fix=fix, speedup=None, speedup_basis=None)
    if finding.speedup_basis == "measured":  # before 0.4.0, a cache's was over all epochs
        return replace(finding, speedup=trial.speedup)
    return finding


def is_undecided(trial: Trial) -> bool:
    """Whether a trial of an edit looks like a gain, which its noise leaves open."""
    return trial.is_hidden_by_noise and trial.id in TRIALS and TRIALS[trial.id].role != "question"


def trial_against(report: Report, finding: Finding) -> Trial | None:
    """Return the trial of a finding's fix, if it speaks against that fix."""
    trials = report.trials.trials if report.trials else ()
    for trial in trials:
        if trial.id == finding.trial and speaks_against(trial):
            return trial
    return None
