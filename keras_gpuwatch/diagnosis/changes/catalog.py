"""Every trial by its id, the fix that a finding picks, and the order in which `try` goes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.changes import bounds, model, stages
from keras_gpuwatch.diagnosis.changes.advice import Advice, Refused, unless_refused
from keras_gpuwatch.diagnosis.changes.cache import cache
from keras_gpuwatch.diagnosis.changes.keeping import (
    keep_decoded,
    prepare_once,
    room_on_disk,
    way_to_keep,
)
from keras_gpuwatch.diagnosis.changes.padding import shorter_padding
from keras_gpuwatch.diagnosis.changes.rewrite import slow_indexing
from keras_gpuwatch.diagnosis.changes.workers import loader_workers, more_workers
from keras_gpuwatch.diagnosis.facts import is_on_gpu
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats, validation_stats
from keras_gpuwatch.record.inputs import Stage
from keras_gpuwatch.record.report import Report

# A fix may enter `best`. An unsafe one is known to alter training. A question has no edit to make.
Role = Literal["fix", "unsafe", "question"]
Proposal = Callable[[Report], Advice | list[Advice]]

_SMALL_STEP_MS = 20


class TrialKind(NamedTuple):
    title: str  # shown where it is not tried
    propose: Proposal
    bound: Callable[[Report, float], float]  # see `most_saved`
    role: Role = "fix"
    loss: str | None = None  # of the fixes for one loss, only the best is kept


def _for_training(propose: Callable[[InputStats], Advice | list[Advice]]) -> Proposal:
    def proposal(report: Report) -> Advice | list[Advice]:
        if (stats := input_stats(report)) is None:
            raise Refused("the input could not be timed")
        return propose(stats)

    return proposal


def stage_advice(stats: InputStats, stage: Stage) -> Advice:
    """Return the first remedy for a slow stage that is safe, and likely to work."""
    likely: list[Callable[[InputStats], Advice]] = []
    if stages.items_are_cheap(stats, stage):
        likely.append(stages.batch_before_map)
    if stages.useful_calls(stats, stage):
        likely.append(stages.parallel_map)
    for remedy in (*likely, cache):
        if advice := unless_refused(remedy, stats):
            return advice
    advice = stages.do_beforehand(stats, stage)
    if advice.settings["remedy"] == "precompute":
        return replace(advice, text=f"{advice.text} {room_on_disk(stats)}")
    return advice


def validation_input(report: Report) -> list[Advice]:
    """Propose faster input for validation.

    Keeping the data comes first. That spares all of the work, and validation has no order to keep
    fresh.
    """
    stats = validation_stats(report)
    if stats is None:
        raise Refused("the fit has no validation that waits for its input")
    if stats.loader.kind == "tf.data":
        ways = [unless_refused(way, stats) for way in (cache, stages.parallel_map)]
        found = list(filter(None, ways)) or [cache(stats)]
    elif kept := unless_refused(keep_decoded, stats):
        found = [kept]
    else:
        found = [slow_indexing(stats) or loader_workers(stats)[0]]
    return [replace(way, trial=way.trial and "validation_input") for way in found]


def _no_autotune(report: Report) -> Advice:
    both = filter(None, (input_stats(report), validation_stats(report)))
    found = list(filter(None, (unless_refused(stages.no_autotune, stats) for stats in both)))
    if not found:
        raise Refused("the fit has no tf.data pipeline whose autotuner is on")
    changes = tuple(change for advice in found for change in advice.changes)
    text = found[0].text
    if len(found) > 1:
        text += " Do the same for the validation data."
    return Advice(text, "no_autotune", changes=changes)


def _other_compilation(report: Report) -> list[Advice]:
    """Propose compiling the step, or turning that off where it is compiled already."""
    if without := unless_refused(model.no_jit_compile, report):
        return [without]
    return model.jit_compile(report)


def _of_input(title: str, propose: Callable[[InputStats], Advice | list[Advice]]) -> TrialKind:
    return TrialKind(title, _for_training(propose), bounds.input_wait, loss="input")


TRIALS = {
    "loader_workers": _of_input("Workers for the loader", loader_workers),
    "cache": _of_input("A cache after the slow stage", cache),
    "keep_decoded": _of_input("Decoded files kept in memory", keep_decoded),
    "prepare_once": _of_input("Decoded files kept on disk", prepare_once),
    "parallel_map": _of_input("Parallel calls for the slow stage", stages.parallel_map),
    "batch_before_map": _of_input("`batch` before the slow stage", stages.batch_before_map),
    "move_stage": _of_input("A later stage before the slow one", stages.move_stage),
    "prefetch": _of_input("A last `prefetch`", stages.prefetch),
    "validation_input": TrialKind(
        "Faster input for validation", validation_input, bounds.validation
    ),
    "validation_batch_size": TrialKind(
        "Larger validation batches", model.validation_batch_size, bounds.validation
    ),
    "no_autotune": TrialKind("tf.data without its autotuner", _no_autotune, bounds.everything),
    "steps_per_execution": TrialKind(
        "Several steps per execution", model.steps_per_execution, bounds.steps
    ),
    "jit_compile": TrialKind("A compiled step", _other_compilation, bounds.steps),
    "no_jit_compile": TrialKind("A step without XLA", model.no_jit_compile, bounds.steps),
    "shorter_padding": TrialKind("Less padding", shorter_padding, bounds.steps),
    "async_checkpoint": TrialKind(
        "Checkpoints in the background", model.async_checkpoint, bounds.callbacks
    ),
    "mixed_precision": TrialKind("Mixed precision", model.mixed_precision, bounds.steps, "unsafe"),
    "batch_size": TrialKind("A larger batch", model.batch_size, bounds.everything, "unsafe"),
    "without_callback": TrialKind(
        "No costly callback", model.without_callback, bounds.callbacks, "question"
    ),
    "ready_batches": TrialKind(
        "Batches from memory", model.ready_batches, bounds.everything, "question"
    ),
    "on_cpu": TrialKind("The same job on the CPU", model.on_cpu, bounds.everything, "question"),
}


def most_saved(trial_id: str, report: Report, validation_share: float) -> float:
    """Return the largest share of the fit, compiling aside, that the trial could save.

    Args:
        validation_share: Validation's share of a full epoch, which a report of a cut one lacks.
    """
    return min(TRIALS[trial_id].bound(report, validation_share), 1.0)


def propose(trial_id: str, report: Report) -> list[Advice]:
    """Return the ways to make that change, likeliest first, or raise `Refused`."""
    proposed = TRIALS[trial_id].propose(report)
    ways = [proposed] if isinstance(proposed, Advice) else proposed
    if not ways[0].changes:
        raise Refused(f"this edit needs your own hand. {ways[0].text}")
    return [way for way in ways if way.changes]


def worth_trying(report: Report, validation_share: float) -> list[str]:
    """Return the trials that bear on this fit, the likeliest first."""
    ids = [finding.trial for finding in report.findings if finding.trial]
    stats = input_stats(report)
    keeping = None
    if stats and ("ready_batches" in ids or _input_costs_time(stats)):
        if keeping := way_to_keep(stats):
            ids.insert(0, keeping)
        ids += _for_slow_input(stats)
    if validation_share >= thresholds.MENTION_SHARE:
        ids += _for_validation(report)
    if keeping and _keeps_validation_too(keeping, report):
        ids = [trial_id for trial_id in ids if trial_id != "validation_input"]
    if report.environment.settings.loop == "fit":
        ids += _for_the_step(report)
    if _checkpoint_share(report) >= thresholds.MENTION_SHARE:
        ids.append("async_checkpoint")  # where it is refused, the user is told why
    return in_running_order(list(dict.fromkeys(ids)))


def _input_costs_time(stats: InputStats) -> bool:
    share = max(stats.share, bounds.loader_cpu_share(stats))
    return share >= thresholds.STARVED or stats.takes is not None


def _for_slow_input(stats: InputStats) -> list[str]:
    ids = ["cache", "parallel_map"] if stats.loader.kind == "tf.data" else []
    workers = more_workers(stats)
    if workers and workers.trial:
        ids.append(workers.trial)
    return ids


def _checkpoint_share(report: Report) -> float:
    timed = report.time_detail.callbacks
    checkpoints = [callback for callback in timed if callback.name == "ModelCheckpoint"]
    return bounds.share_of_callbacks(report, checkpoints)


def _keeps_validation_too(trial_id: str, report: Report) -> bool:
    advice = unless_refused(TRIALS[trial_id].propose, report)
    changes = advice.changes if advice else ()
    return any(getattr(change, "data", None) == "validation" for change in changes)


def _for_validation(report: Report) -> list[str]:
    loader, stats = report.inputs.validation_loader, validation_stats(report)
    if loader is not None and loader.kind == "arrays":
        is_possible = unless_refused(model.validation_batch_size, report)
        return ["validation_batch_size"] if is_possible else []
    return ["validation_input"] if stats and stats.share >= thresholds.STARVED else []


def _for_the_step(report: Report) -> list[str]:
    likely = ["shorter_padding"]
    if (report.step_ms.compute or 0.0) < _SMALL_STEP_MS:
        likely.append("steps_per_execution")
    if report.verdict != "input_bound":
        is_jitted = unless_refused(model.no_jit_compile, report) is not None
        likely += ["no_jit_compile" if is_jitted else "jit_compile", "batch_size"]
        if is_on_gpu(report):
            likely += ["mixed_precision", "on_cpu"]
    return [trial_id for trial_id in likely if unless_refused(TRIALS[trial_id].propose, report)]


def in_running_order(ids: list[str]) -> list[str]:
    """Put the fixes first, so that time runs out on the questions and not on those."""
    roles = ("fix", "unsafe", "question")
    return sorted(
        ids, key=lambda trial_id: (roles.index(TRIALS[trial_id].role), trial_id == "on_cpu")
    )
