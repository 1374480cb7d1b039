"""Whether a fix that was measured belongs in the plan: what it saves over the whole fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from keras_gpuwatch.diagnosis.changes.advice import Advice
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.trials import Sameness, Trial
from keras_gpuwatch.tune.interval import Speedup
from keras_gpuwatch.tune.measurement import CallTime
from keras_gpuwatch.tune.progress import Kept, SearchProgress

WORTHWHILE_SHARE = 0.03  # of the fit: to save less is not worth an edit
_USUAL_EPOCHS = 10  # for a hand-written loop, which does not say how many it plans


class Measured(NamedTuple):
    """One way to make a change, timed against the plan so far.

    Attributes:
        more_compile_s: How much longer it compiles.
        while_filling: Whether it acts only in the epoch that fills the plan's cache.
    """

    advice: Advice
    speedup: Speedup
    sameness: Sameness
    more_compile_s: float = 0.0
    while_filling: bool = False


def trial_of(trial_id: str, measured: Measured, under: Sequence[str] = ()) -> Trial:
    """Put a measurement into words. `under` names the trials that both of its sides had."""
    speedup, sameness, changes = measured.speedup, measured.sameness, measured.advice.changes
    notes = []
    if measured.while_filling:
        notes.append("The gain is for the first epoch, since later ones read what it has kept.")
    elif under:
        notes.append(f"It was measured on top of {listed(list(under), len(under))}.")
    if speedup.outcome == "faster" and any(change.fills for change in changes):
        notes.append("The gain is for the epochs after the first, which fills the cache.")
    if kinds.ReadyBatches() in changes:
        notes.append(
            "This is the ceiling for every fix to training's input, so the true input wait is "
            f"{max(1 - 1 / speedup.value, 0):.0%} of an epoch."
        )
    if kinds.OnCpu() in changes:
        notes.append(f"So the GPU trains this {1 / speedup.value:.2g} times as fast as the CPU.")
    trial = Trial(
        trial_id,
        measured.advice.text,
        speedup.outcome,
        *speedup,
        changes_training=None if sameness.is_same else sameness.why,
        training=sameness.training,
        why=sameness.why,
        covered=sameness.covered,
    )
    if trial.is_hidden_by_noise:
        notes.append("It looks faster, but its timings varied too much. Allow more seconds.")
    return replace(trial, note=" ".join(notes) or None)


def with_result(progress: SearchProgress, trial: Trial, measured: Measured) -> SearchProgress:
    """Add a trial's result. It joins the plan if it pays on top of that, and trains the same."""
    assert progress.time is not None
    before = progress.plan[-1].time if progress.plan else progress.time
    after = _time_with(before, measured)
    if trial.outcome == "faster":
        epochs = progress.epochs or _USUAL_EPOCHS
        pays = after.seconds(epochs) < (1 - WORTHWHILE_SHARE) * before.seconds(epochs)
        is_fix = TRIALS[trial.id].role != "question"
        gain = Speedup(1, 1, 1) if measured.while_filling else measured.speedup
        kept = Kept(trial, measured.advice, gain, after)
        left_out = _why_left_out(trial, measured, pays)
        trial = replace(trial, left_out=left_out)
        if left_out is None:
            progress = replace(progress, plan=(*progress.plan, kept))
        elif is_fix and pays and _announces_a_difference(trial, measured):
            progress = replace(progress, unsafe=(*progress.unsafe, kept))
    return progress.with_trial(trial)


def _time_with(before: CallTime, measured: Measured) -> CallTime:
    """Return the fit's time with one more fix.

    A cache saves nothing in the epoch that fills it, and a fix before it saves only there.
    """
    speedup = measured.speedup.value
    first_s, later_s = before.first_s[:1], (before.epoch_s,)
    if not any(change.fills for change in measured.advice.changes):
        first_s = tuple(seconds / speedup for seconds in first_s)
    if not measured.while_filling:
        later_s = (before.epoch_s / speedup,)
    first_s += tuple(later_s[0] * seconds / before.epoch_s for seconds in before.first_s[1:])
    return CallTime(before.start_s + measured.more_compile_s, first_s, later_s)


def _announces_a_difference(trial: Trial, measured: Measured) -> bool:
    """Say whether a change is known to alter training, as `--unsafe-fixes` requires."""
    alters = any(change.alters for change in measured.advice.changes)
    return alters or TRIALS[trial.id].role == "unsafe"


def _why_left_out(trial: Trial, measured: Measured, pays: bool) -> str | None:
    """Say why a faster change does not join the plan, or return None if it does."""
    if TRIALS[trial.id].role == "question":
        return "It answers a question, and is no edit that we would make for you."
    for change in measured.advice.changes:
        if change.alters and measured.sameness.is_same:
            return f"It changes training. {change.alters}"
    if measured.sameness.training == "different":
        return f"It changes training. {measured.sameness.why}"
    if not measured.sameness.is_same:
        return f"It was not shown to train the same. {measured.sameness.why}"
    if not pays:
        return "Over the whole fit, with any compiling, it saves next to nothing."
    return None
