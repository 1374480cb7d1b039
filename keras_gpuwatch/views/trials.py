"""The blocks of what `try` and `verify` measured."""

from dataclasses import replace

from keras_gpuwatch.diagnosis import next_steps
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.diagnosis.overruled import UNDECIDED, is_undecided
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.record.trials import FitVerification, Trial, Trials, Verification
from keras_gpuwatch.views import patches, summary, text, words
from keras_gpuwatch.views.blocks import Block, Card, Heading, Line, Mood, Patch, Row, Table
from keras_gpuwatch.views.conclusions import Conclusions, conclude

_FINDINGS_SHOWN = 2
_OUTCOMES = {"no_gain": "no gain", "skipped": "not tried"}
_TRAINING = {
    "identical": "It trains the same (identical).",
    "equivalent": "It trains the same (equivalent).",
    "different": "It does not train the same (different).",
    "unknown": "It could not be shown to train the same (unknown).",
}


def trials_summary(report: Report) -> str:
    """Return what `try` prints. The answer comes last, where a terminal leaves it in view."""
    found = conclude(report)
    return text.render(
        [
            heading(found),
            summary.layers_row(found.report),
            *summary.cards(found, unsolved(found)),
            *measurements(found.report),
            plan(found.report),
            summary.more(report),
        ]
    )


def verification_summary(result: Verification) -> str:
    """Return what `verify` prints."""
    return text.render(verification(result))


def verification(result: Verification) -> list[Block]:
    """Return the blocks of `verify`."""
    title = Heading(result.place or "the fit", "", command="verify")
    notes = [Row("Note", note, is_minor=True) for note in result.notes]
    return [title, *_verification_rows(result), *notes, Row("Next", _what_follows(result))]


def _what_follows(result: Verification) -> str:
    """Say what to do with an edit that was verified."""
    if result.training == "different":
        return "Undo the edit, unless you meant to change what the model learns."
    if not result.is_same:
        return "Do not rely on the edit yet: it was not shown to train the same."
    if result.low is not None and result.low > 1:
        return "Keep the edit."
    if result.high is not None and result.high < 1:
        return "The edit makes the job slower, so undo it unless you need it for something else."
    return "No change in speed was shown. A larger `--seconds` may show a small one."


def heading(found: Conclusions) -> Heading:
    """Return the heading of `try`, whose own short fit is not worth a figure in the title."""
    return replace(summary.heading(found), command="try", title=summary.call_name(found.report))


def unsolved(found: Conclusions) -> list[Finding]:
    """Return the gravest findings that have no trial in the table, or whose trial lost."""
    return [
        finding
        for finding in found.report.findings
        if finding.severity != "info" and (not finding.trial or found.is_overruled(finding))
    ][:_FINDINGS_SHOWN]


def training_sentence(word: str, why: str) -> str:
    """Return whether two versions train the same, and the evidence."""
    return f"{_TRAINING[word]} {why}"


def measurements(report: Report) -> list[Block]:
    """Return the baseline, the slowest lines and the table of trials."""
    trials = _trials(report)
    baseline = f"{words.milliseconds(trials.baseline.step_ms)} per step"
    if trials.baseline.samples_per_s:
        baseline += f", {words.number(trials.baseline.samples_per_s)} samples/s"
    blocks: list[Block] = [Row("Baseline", baseline), *summary.slow_line_rows(trials.slow_lines)]
    ordered = sorted(trials.trials, key=lambda trial: _rank(trial, trials))
    header = ("Trial", "Outcome", "Speed-up of an epoch (95% interval)", "Training")
    blocks.append(Table(header, [_line(trial, trials) for trial in ordered], text_columns=4))
    return blocks


def _trials(report: Report) -> Trials:
    assert report.trials is not None
    return report.trials


def _edits(trials: Trials) -> tuple[str, ...]:
    """Return the plan's edits in words. Reports from before 0.3.0 have only `best`."""
    if trials.plan or trials.best is None:
        return trials.plan
    return (trials.best.change,)


def _is_in_plan(trial: Trial, trials: Trials) -> bool:
    if trials.best is None or trial.outcome != "faster" or _is_question(trial):
        return False
    return not (trial.left_out or trial.changes_training)


def _is_question(trial: Trial) -> bool:
    """Whether it only asks what there is to gain, and has no edit to make."""
    return trial.id in TRIALS and TRIALS[trial.id].role == "question"


def _rank(trial: Trial, trials: Trials) -> tuple[bool, bool, bool]:
    """Return what sorts the plan's trials first, then the other winners, and the untried last."""
    return not _is_in_plan(trial, trials), trial.outcome != "faster", trial.outcome == "skipped"


def _line(trial: Trial, trials: Trials) -> Line:
    result = training = ""
    if trial.speedup is not None:
        result = words.trial_result(trial)
    # How it would train matters only for an edit that is worth making.
    if trial.outcome == "faster" and not _is_question(trial):
        training = trial.training or ""

    remarks = []
    if trial.outcome != "skipped" and not _is_in_plan(trial, trials):
        remarks.append(("Tried", trial.change))
    if trial.left_out and trial.id != "ready_batches":
        remarks.append(("Note", f"It is not in the plan. {trial.left_out}"))
    elif trial.speedup is not None and trial.training is None and trial.changes_training:
        remarks.append(("Changes", trial.changes_training))  # a report from before 0.3.0
    remarks.append(("Note", trial.note or ""))
    outcome = _OUTCOMES.get(trial.outcome, trial.outcome)
    if is_undecided(trial):
        outcome = "not certain"
        remarks.append(("Next", UNDECIDED))
    rows = [Row(label, remark, is_minor=True) for label, remark in remarks]
    name = f"{trial.id} ({trial.place})" if trial.place else trial.id
    return Line((name, outcome, result, training), rows)


def plan(report: Report) -> Card:
    """Return the answer of `try`: the edits, their one gain, and whether they train the same."""
    trials = _trials(report)
    blocks: list[Block] = [
        Row(f"{number}.", edit) for number, edit in enumerate(_edits(trials), start=1)
    ]
    if trials.patch:
        is_to_apply = bool(trials.verified and not trials.written)
        blocks.append(Patch(trials.patch, is_to_apply and not patches.is_by_cell(trials.patch)))
    blocks += [Row("By hand", edit) for edit in trials.by_hand]
    if trials.verified:
        blocks += _verification_rows(trials.verified)
    elif trials.best and trials.best.training:
        blocks.append(
            Row("Training", training_sentence(trials.best.training, trials.best.covered or ""))
        )
        if not trials.patch and not trials.by_hand:
            fix = next_steps.command(report, f"try --fix {next_steps.program(report)}")
            blocks.append(Row("Next", f"Make these edits, or have {fix} check and write them."))
    blocks.append(Row("Wrote", ", ".join(trials.written)))
    blocks += [Row("Note", note, is_minor=True) for note in trials.notes]
    mood, flag = _standing(trials)
    return Card("plan", mood, "Plan", _plan_sentence(trials), blocks, flag=flag)


def _standing(trials: Trials) -> tuple[Mood, str]:
    """Return the mood and the flag of the plan's card."""
    if trials.best is None and not trials.patch:
        return "info", ""
    if trials.verified and trials.patch is None:
        return "info", "Not offered as a patch, after a check of the whole job"
    if trials.written:
        return "good", "Already written"
    return "good", summary.START_HERE


def _plan_sentence(trials: Trials) -> str:
    """Return the plan's gain: the whole job's where that was measured, and else an epoch's."""
    verified = trials.verified
    if verified and trials.patch is None:
        return "These edits won their trials, but not the check of the whole job."
    if verified and verified.before_s and verified.speedup:
        return f"With this patch, the whole job is {verified.speedup:.2f}x as fast."
    if trials.needs_seconds:
        return (
            "No fix was measured, since the time ran out first. That takes about "
            f"{trials.needs_seconds} seconds, so allow at least as many."
        )
    if not any(trial.speedup for trial in trials.trials):
        return "No fix was measured, since none of the standard ones could be tried on this fit."
    if trials.best is None and any(map(is_undecided, trials.trials)):
        return "No gain is certain yet. To settle that, measure again and allow more seconds."
    if trials.best is None:
        return "No change that trains the same was shown to be faster."
    sentence = f"An epoch is {words.trial_result(trials.best)} as fast with this."
    if len(_edits(trials)) > 1 and trials.best.note:
        sentence += f" {trials.best.note}"
    return sentence


def _verification_rows(result: Verification) -> list[Row]:
    fits = result.fits if len(result.fits) > 1 else ()
    return [
        Row("Whole job", _whole_job_sentence(result)),
        *(Row("Fit", _fit_sentence(fit), is_minor=True) for fit in fits),
        Row("Training", training_sentence(result.training, result.why)),
        *(Row("Not seen", part) for part in result.not_covered if part not in result.why),
        Row("Covered", result.covered, is_minor=True),
        Row("Assumed", " ".join(result.assumed), is_minor=True),
    ]


def _whole_job_sentence(result: Verification) -> str:
    if result.speedup is None or result.low is None or result.high is None:
        return words.UNAVAILABLE
    gain = f"{result.speedup:.2f}x as fast ({result.low:.2f} to {result.high:.2f})"
    if result.before_s is None:
        sentence = f"Its steps are {gain}."
    else:
        times = f"from {words.duration(result.before_s)} to {words.duration(result.after_s)}"
        sentence = f"{gain}: {times}, counted from the command's start to its last Keras call."
    if result.low <= 1 <= result.high:
        sentence += " That interval includes 1.0, so the gain is not certain."
    if result.pays_from_epoch == 1:
        sentence += " It pays however early training stops."
    elif result.pays_from_epoch:
        sentence += f" If training stops early, it pays from epoch {result.pays_from_epoch} on."
    return sentence


def _fit_sentence(fit: FitVerification) -> str:
    parts = [f"{fit.calls} calls"] if fit.calls > 1 else []
    if fit.before_s and fit.after_s:
        parts.append(f"from {words.duration(fit.before_s)} to {words.duration(fit.after_s)}")
    return f"{fit.place}: {', '.join([*parts, fit.training])}."
