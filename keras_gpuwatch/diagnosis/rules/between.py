"""Time outside the steps: callbacks, validation, and the set-up of epochs and of calls."""

import math
from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.changes.advice import unless_refused
from keras_gpuwatch.diagnosis.changes.catalog import validation_input
from keras_gpuwatch.diagnosis.changes.model import async_checkpoint, validation_batch_size
from keras_gpuwatch.diagnosis.changes.stages import costly_stage, do_beforehand, stage_name
from keras_gpuwatch.diagnosis.facts import epoch_steps, is_worth, listed, of_whole, working_s
from keras_gpuwatch.diagnosis.input_stats import (
    InputStats,
    input_stats,
    validating_s,
    validation_stats,
)
from keras_gpuwatch.diagnosis.rules.loaders import describe
from keras_gpuwatch.diagnosis.rules.pipeline import unless_unseen
from keras_gpuwatch.diagnosis.rules.repeats import files_again
from keras_gpuwatch.diagnosis.time_parts import part_s
from keras_gpuwatch.diagnosis.where import costliest_lines, lines_of, trial_tells
from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import CallbackTime, Validation

_ON_BATCH = {
    "fit": "Call `model.train_on_batch(x, y)`, which runs no callbacks and trains one batch. One "
    "call on the whole batch gains far more, but takes one optimizer step in place of many.",
    "evaluate": "Call `model.test_on_batch(x, y)`, or make one call on all the data.",
    "predict": "Call `model.predict_on_batch(x)`, or `model(x, training=False)` for a small model. "
    "Better still, stack the inputs and make one call on the whole batch.",
}


def slow_callbacks(report: Report) -> Iterator[Cause]:
    """Find each callback that takes much time, or keeps loading from overlapping compute."""
    for callback in report.time_detail.callbacks:
        overlap_s = _lost_overlap_s(report, callback)
        lost_s = callback.total_s + overlap_s
        if not is_worth(report, lost_s):
            continue
        hook = max(callback.hooks_s, key=callback.hooks_s.__getitem__)
        share = of_whole(report, callback.total_s)
        summary = f"The callback `{callback.name}` takes {share}, in `{hook}`."
        summary += costliest_lines(lines_of(report, "callback", callback.name), callback.total_s)
        fix = _for_callback(report, callback.name, hook)
        if overlap_s > callback.total_s:
            hook = "on_train_batch_end"
            summary = (
                f"The callback `{callback.name}` has an `{hook}`, so Keras waits for the device "
                "after every step and loading no longer overlaps compute."
            )
            fix = (
                "If it only reads the logs, set `async_safe = True` on it. The hook then runs "
                "late, out of order and on other threads."
            )
        advice = Advice(fix, "without_callback")
        if callback.name == "ModelCheckpoint" and callback.total_s >= overlap_s:
            advice = unless_refused(async_checkpoint, report) or advice
        yield Cause(
            "slow_callback",
            summary,
            advice,
            lost_s,
            part=Part.STEP if "_batch" in hook and "on_test" not in hook else Part.OTHER,
            evidence={"callback": callback.name, "hook": hook, "seconds": callback.total_s},
            lies_in="input_wait" if overlap_s > callback.total_s else "callbacks",
            owned_s=max(overlap_s, callback.total_s),
            once_s=callback.once_s,
        )


def _for_callback(report: Report, name: str, hook: str) -> str:
    """Return the fix for a slow hook.

    Keras's own callbacks have options for some hooks. Which are set was not seen.
    """
    in_each_step = "_batch" in hook
    if hook in ("on_train_begin", "on_train_end"):
        return "That is paid once for each fit, however long the fit is. Do less in that hook."
    if name == "ProgbarLogger" and in_each_step:
        return "Pass `verbose=2`, for one line per epoch."
    if name in ("ModelCheckpoint", "BackupAndRestore"):
        return "Save less often, with a larger `save_freq`: a crash then loses more steps."
    if name == "TensorBoard" and not in_each_step:
        return (
            "If you set its `histogram_freq`, `embeddings_freq` or `write_images`, log those less."
        )
    if name == "TensorBoard":
        return (
            'Unless its `update_freq` is "epoch", make it that. '
            f"{trial_tells(report, 'the fit without this callback')}"
        )
    return (
        "If it only reports, do its work less often. If it steers training, as by stopping it "
        "or setting the learning rate, keep when it runs and make it cheaper."
    )


def _lost_overlap_s(report: Report, callback: CallbackTime) -> float:
    """Return the input wait that a callback causes.

    While Keras waits for the device at each step, fetching cannot overlap compute.
    """
    time, detail = report.time_s, report.time_detail
    if (
        report.environment.settings.sync_forced_by != (callback.name,)
        or report.inputs.loader.overlapped
    ):
        return 0.0
    wait_s = (time.input_wait or 0.0) - (detail.input_restart_s or 0.0)
    return min(wait_s, detail.device_sync_s or 0.0, time.compute or 0.0)


def validation_heavy(report: Report) -> Iterator[Cause]:
    """Find validation that takes much of the fit, and advise by where its time goes."""
    validation = report.time_detail.validation
    whole_s = working_s(report)
    if validation is None:
        return
    all_s = part_s(report, "validation")
    stalls_s = validation.stalls_s or 0.0
    spent_s = validating_s(report)
    stats = validation_stats(report)
    starting_s = validation.starting_s or 0.0
    wait_s = stats.wait_s if stats else 0.0
    work_s = spent_s - starting_s - wait_s
    waits = wait_s >= max(starting_s, work_s, thresholds.WARNING_SHARE * whole_s)
    # The start of a first run may be its tracing, or the filling of a cache.
    recurring_s = spent_s if validation.runs > 1 else spent_s - starting_s
    if recurring_s < thresholds.VALIDATION_HEAVY * whole_s and not waits:
        return
    summary = f"Validation takes {of_whole(report, all_s)}."
    evidence = {"seconds": all_s}
    if validation.input_wait_s is not None and spent_s:
        parts = {"starting it": starting_s, "waiting for its input": wait_s, "compute": work_s}
        shares = (
            f"{seconds / spent_s:.0%} is {part}"
            for part, seconds in sorted(parts.items(), key=lambda item: -item[1])
        )
        summary += " Of its own time, {}, {} and {}.".format(*shares)
    hooks_s = sum(callback.in_hooks_s("on_test_") for callback in report.time_detail.callbacks)
    advice = _less_validation(report, validation, spent_s)
    lost_s = spent_s + hooks_s
    if stats is not None and waits and (faster := _faster_validation(stats)):
        why, advice = faster
        summary += f" {why}"
        lost_s = wait_s + starting_s
        summary += costliest_lines(lines_of(report, "validation_input"), wait_s)
    elif starting_s > max(wait_s, work_s) and validation.runs > 1:
        advice = _quicker_start(report, validation, spent_s)
    # A shorter pass may stall less.
    yield Cause(
        "validation_heavy",
        summary,
        advice,
        lost_s + stalls_s,
        evidence=evidence,
        lies_in="validation",
        owned_s=all_s,
    )


def _quicker_start(report: Report, validation: Validation, spent_s: float) -> Advice:
    """Advise on validation that is slow to start, which less data cannot help."""
    loader = report.inputs.validation_loader or Loader()
    if loader.kind == "DataLoader" and loader.processes and not loader.persistent:
        return Advice("Create the validation's DataLoader with `persistent_workers=True`.")
    if loader.kind == "PyDataset" and loader.workers:
        return Advice(
            f"Keras starts and stops the {loader.workers} workers of `{loader.name}` for each "
            "validation. Give the validation data `workers=1` and `use_multiprocessing=False`.",
            settings={"workers": 1, "use_multiprocessing": False},
        )
    if any(stage.kind == "Shuffle" for stage in loader.stages):
        return Advice(
            "Take `shuffle` out of the validation data. Its buffer fills anew for each validation, "
            "and the order changes no figure as long as all of the data is used."
        )
    return _rarer_validation(report, validation, spent_s) or Advice(
        "This cost comes with each validation, however little data it has. Validate less often, "
        "with `validation_freq` or with longer epochs. Callbacks that monitor `val_` figures then "
        "get them less often."
    )


def _faster_validation(stats: InputStats) -> tuple[str, Advice] | None:
    """Return why validation's input is slow and the fix, if there is one."""
    training = input_stats(stats.report)
    is_same_class = training and training.is_starved and training.loader.name == stats.loader.name
    if training and is_same_class and files_again(training):
        return describe(stats), Advice("The fix for `repeated_data` serves validation too.")
    advice = unless_refused(validation_input, stats.report)
    if stage := costly_stage(stats):
        advice = unless_unseen(stats, stage, advice or do_beforehand(stats, stage))
        return f"Its costly stage is {stage_name(stage)}.", advice
    return (describe(stats), advice) if advice else None


def _too_long_by(report: Report, spent_s: float) -> int:
    """Return the factor by which validation must shrink to be a small part of the fit."""
    goal_s = (working_s(report) - spent_s) * thresholds.VALIDATION_GOAL
    return max(math.ceil(spent_s / max(goal_s, 1e-9)), 2)


def _rarer_validation(report: Report, validation: Validation, spent_s: float) -> Advice | None:
    """Advise validating less often, unless a callback may act on validation's figures."""
    settings = report.environment.settings
    if validation.runs < 2 or settings.validation_readers:
        return None
    every = min(_too_long_by(report, spent_s), validation.runs) * (settings.validation_freq or 1)
    text = (
        f"Pass `validation_freq={every}` to `fit`. The other epochs then have no `val_` "
        "figures, which a tuner or any code that reads `history` may need."
    )
    return Advice(text, None, {"validation_freq": every})


def _less_validation(report: Report, validation: Validation, spent_s: float) -> Advice:
    """Advise larger batches for validation, or else fewer runs, or else less data."""
    larger = unless_refused(validation_batch_size, report)
    if advice := larger or _rarer_validation(report, validation, spent_s):
        return advice
    readers = report.environment.settings.validation_readers
    steps = max(validation.steps // validation.runs // _too_long_by(report, spent_s), 1)
    subset = "1 batch" if steps == 1 else f"{steps} batches"
    text = f"Validate on a fixed, random subset of {subset}. Its figures are noisier"
    if readers:
        text += f", so {listed(readers)} may act in another epoch"
    return Advice(f"{text}.", None, {"validation_steps": steps})


def epoch_gaps_s(report: Report) -> float:
    """Return the time between epochs, where those are many, without TensorFlow's random stalls."""
    detail = report.time_detail
    settings = report.environment.settings
    epochs = min(detail.epochs, settings.epochs or detail.epochs)  # `try` runs more than planned
    if epochs < thresholds.MANY_EPOCHS or settings.loop != "fit":
        return 0.0
    return part_s(report, "between_epochs")


def short_epochs(report: Report) -> Iterator[Cause]:
    """Find epochs so short that the gaps between them take much of the fit."""
    lost_s, steps = epoch_gaps_s(report), epoch_steps(report)
    if lost_s < thresholds.SHORT_EPOCHS_SHARE * working_s(report):
        return
    epochs = report.environment.settings.epochs or report.time_detail.epochs
    # Enough epochs must be left for a curve of the losses, and for callbacks to act on.
    most = min(thresholds.MOST_PASSES, max(epochs // thresholds.MANY_EPOCHS, 2))
    passes = max((n for n in range(2, most + 1) if epochs % n == 0), default=most)
    hooks_s = sum(callback.in_hooks_s("on_epoch") for callback in report.time_detail.callbacks)
    # These become rarer too. An epoch's first batch is slow to come even from arrays.
    rarer_s = hooks_s + (report.time_s.validation or 0.0)
    rarer_s += report.time_detail.epoch_start_wait_s or 0.0
    how = f"a loader that repeats its data {passes} times"
    if report.inputs.loader.kind == "tf.data":
        how = f"`{report.source.data or ''}.repeat({passes})`"
    elif report.inputs.loader.kind == "arrays":
        how = f"a shuffled `tf.data.Dataset` of your arrays that ends in `.repeat({passes})`"
    yield Cause(
        "short_epochs",
        f"An epoch has only {_steps(steps)}, so ending one and "
        f"starting the next takes {of_whole(report, lost_s)}.",
        Advice(
            f"Put {passes} passes in each epoch, with {how} and "
            f"`epochs={math.ceil(epochs / passes)}`. Validation and callbacks then run once in "
            f"{passes} passes, so divide any patience or schedule that counts epochs by that.",
            settings={"passes": passes},
        ),
        lost_s + rarer_s,
        evidence={"steps_per_epoch": steps, "seconds": lost_s},
        lies_in="between_epochs",
        owned_s=lost_s,
    )


def short_calls(report: Report) -> Iterator[Cause]:
    """Find Keras calls in a loop that are mostly set-up.

    No gain is given: one call on the whole batch saves more than the set-up.
    """
    for calls in report.calls:
        setup_s = calls.total_s - calls.steps_s
        steps = calls.steps / (calls.count - 1)
        share = setup_s / max(calls.total_s, 1e-9)
        if share < thresholds.WARNING_SHARE and steps > 1:
            continue
        fix = _ON_BATCH[calls.kind]
        if steps > 1:
            same = "takes more epochs" if calls.kind == "fit" else "takes all the data"
            fix = f"Make one call that {same}. Or, batch by batch: {fix}"
        yield Cause(
            "short_calls",
            f"`{calls.kind}` was called {calls.count:,} times in a loop ({calls.place}), for "
            f"{_steps(steps)} each. At least {share:.0%} of those "
            "calls' time is their set-up.",
            Advice(fix),
            min(setup_s, working_s(report)),
            Cost.FAULT,
            evidence={"place": calls.place, "calls": calls.count, "setup_share": share},
        )


def _steps(mean: float) -> str:
    return "1 step" if mean == 1 else f"{mean:.3g} steps"
