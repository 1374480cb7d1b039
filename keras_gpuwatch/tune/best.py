"""Which of the faster trials make up the plan, and why each of the others is left out."""

from dataclasses import replace
from typing import NamedTuple

from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.record.changes import Cache
from keras_gpuwatch.record.trials import Trial
from keras_gpuwatch.tune.pairs import WORTHWHILE
from keras_gpuwatch.tune.progress import BEST, Progress

_CEILING, _ABOVE_CEILING = "ready_batches", 1.1
_PAYS = 0.015  # of the whole job


class Plan(NamedTuple):
    ids: tuple[str, ...]  # the winners that agree with each other, most saved first
    left_out: dict[str, str]  # of `best`, with the reason
    best: Trial | None


def plan_of(progress: Progress, unsafe: bool = False) -> Plan:
    """With `unsafe`, changes that alter training are among the ids too."""
    chosen, left_out = _choose(progress, unsafe)
    ids = tuple(one.id for one in chosen)
    if not chosen:
        return Plan(ids, left_out, None)
    first = chosen[0]
    alone = replace(first, id=BEST, note=f"That is `{first.id}` alone.")
    together = progress.together[1] if progress.together and progress.together[0] == ids else None
    if together is None:
        why = "There was no time to measure it together with the others."
    elif together.outcome == "faster" and together.changes_training:
        why = f"With `{first.id}`, it was not shown to train the same. {together.changes_training}"
    elif together.outcome != "faster" or (together.high or 0.0) < (alone.low or 0.0):
        why = f"Together with `{first.id}`, it was no faster than that alone."
    else:
        return Plan(ids, left_out, together)
    return Plan(ids, left_out | dict.fromkeys(ids[1:], why), alone)


def best_ids(progress: Progress) -> tuple[str, ...]:
    """Those that `best` is made of. Winners that had no time to be measured together are not."""
    plan = plan_of(progress)
    return tuple(one for one in plan.ids if one not in plan.left_out)


def checked_trials(progress: Progress) -> list[Trial]:
    """No fix to the input can beat batches that cost nothing. One that seems to is a fault."""
    ceiling = next((one.high for one in progress.trials if one.id == _CEILING), None) or 0.0

    def checked(trial: Trial) -> Trial:
        if not TRIALS[trial.id].loss or not 0 < _ABOVE_CEILING * ceiling < (trial.low or 0.0):
            return trial
        note = (
            f"It measured {trial.speedup:.2f}x, though batches that cost nothing give at most "
            f"{ceiling:.2f}x. One of the two timings is wrong, so this is no result."
        )
        return replace(trial, outcome="failed", speedup=None, low=None, high=None, note=note)

    return list(map(checked, progress.trials))


def _choose(progress: Progress, unsafe: bool) -> tuple[list[Trial], dict[str, str]]:
    faster = [one for one in checked_trials(progress) if one.outcome == "faster"]
    left_out = {one.id: why for one in faster if (why := _unfit(one, unsafe))}
    saved = {one.id: _saved_s(progress, one) for one in faster if one.id not in left_out}
    job = progress.job
    whole_s = job.start_s + job.epoch_s * (job.epochs or 1)
    some_pay = job.epochs and any(seconds > _PAYS * whole_s for seconds in saved.values())

    def order(trial: Trial) -> tuple[bool, bool, float]:
        is_stacked = bool(progress.measured[trial.id].on_top_of)
        return bool(trial.changes_training), is_stacked, -saved[trial.id]

    chosen: dict[str, Trial] = {}
    for trial in sorted((one for one in faster if one.id in saved), key=order):
        loss = TRIALS[trial.id].loss
        rival = next((one for one in chosen.values() if loss and TRIALS[one.id].loss == loss), None)
        if missing := [one for one in progress.measured[trial.id].on_top_of if one not in chosen]:
            left_out[trial.id] = f"It gains only on top of {listed(missing)}."
        elif some_pay and saved[trial.id] <= _PAYS * whole_s:
            left_out[trial.id] = "Over the whole job, with any compiling, it saves next to nothing."
        elif rival and not _go_together(rival, trial, job.epoch_s / (whole_s - saved[rival.id])):
            left_out[trial.id] = f"`{rival.id}` mends the same loss, and saves more."
        else:
            chosen[trial.id] = trial
    return list(chosen.values()), left_out


def _saved_s(progress: Progress, trial: Trial) -> float:
    """Over the whole job. A cache saves nothing in the epoch that fills it."""
    measured, job = progress.measured[trial.id], progress.job
    under = [one.speedup or 1.0 for one in progress.trials if one.id in measured.on_top_of]
    fills = any(isinstance(one, Cache) for one in measured.advice.changes)
    each_s = job.epoch_s / max(under, default=1.0) * (1 - 1 / (trial.speedup or 1.0))
    return ((job.epochs or 10) - fills) * each_s - measured.more_compile_s


def _unfit(trial: Trial, unsafe: bool) -> str | None:
    if TRIALS[trial.id].role == "question":
        return "It answers a question, and is no edit that we would make for you."
    if trial.changes_training and not (unsafe and trial.training == "different"):
        differs = trial.training == "different"
        said = "It changes training." if differs else "It was not shown to train the same."
        return f"{said} {trial.changes_training}"
    return "Its gain is too small for an edit." if (trial.speedup or 0.0) < WORTHWHILE else None


def _go_together(chosen: Trial, other: Trial, first_epoch_share: float) -> bool:
    """A parallel `map` shortens the epoch that fills a cache, and the cache all later ones."""
    speedup = other.speedup or 1.0
    if (chosen.id, other.id) == ("cache", "parallel_map"):
        return first_epoch_share * (1 - 1 / speedup) > 0.05
    return (chosen.id, other.id) == ("parallel_map", "cache") and speedup > 1.1 * (
        chosen.speedup or 0
    )
