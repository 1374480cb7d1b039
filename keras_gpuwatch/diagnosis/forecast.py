"""When a call will end: its time so far, and its remaining steps and epochs at its own pace."""

import collections

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.time_parts import AVOIDABLE, part_s, recurring_stalls_s, time_parts
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import Forecast, NotYetKnown, PartId, Progress

_Seconds = dict[PartId, float]


def forecast(report: Report) -> Forecast | None:
    """Return the forecast, or None while the pace or the length of an epoch is unknown."""
    progress = report.progress
    if progress is None or report.time_detail.steady_steps < thresholds.LEAST_STEADY_STEPS:
        return None
    epoch_steps: float | None = progress.planned_epoch_steps
    if progress.ended_steps:
        epoch_steps = progress.ended_steps / progress.ended_epochs
    if not epoch_steps:
        return None

    epochs_left = max(progress.planned_epochs - progress.ended_epochs, 0)
    steps_left = max(progress.ended_steps + epochs_left * epoch_steps - report.steps, 0.0)
    starts_left = max(progress.planned_epochs - report.time_detail.epochs, 0)
    each_step = _each_step(report)
    first_call_s = min(_batches_per_call(report), epoch_steps) * each_step.get("input_wait", 0.0)
    parts: _Seconds = collections.defaultdict(float)
    for count, each in (
        (1, time_parts(report)),
        (steps_left, each_step),
        (starts_left, _each_epoch_start(report, first_call_s)),
        (epochs_left, _each_epoch_end(report, progress)),
        (_validations_left(report, progress), _each_validation(report, progress)),
    ):
        for part, seconds in each.items():
            parts[part] += count * (seconds or 0.0)
    return Forecast(
        total_s=sum(parts.values()),
        avoidable_s=sum(parts[part] for part in AVOIDABLE),
        epochs=progress.planned_epochs,
        parts_s={part: seconds for part, seconds in parts.items() if seconds},
        left_out=_left_out(report, progress) if epochs_left else (),
    )


def _each_step(report: Report) -> _Seconds:
    """Return the seconds of a step that is not an epoch's first.

    Once there are steps after the first epoch, only those count: the first may fill a cache.
    """
    detail = report.time_detail
    first_steps = detail.first_epoch_steps or report.steps
    later_steps = report.steps - first_steps - (detail.epochs - 1) * _batches_per_call(report)
    knows_later = later_steps >= thresholds.LEAST_STEADY_STEPS
    if knows_later:
        windows = [window for window in report.timeline if window.first_step > first_steps]
    else:
        # A later epoch's first step stays out, since `_each_epoch_start` counts its wait.
        windows = [window for window in report.timeline if window.last_step <= first_steps]
        windows = windows or list(report.timeline)
        windows = windows[len(windows) // 2 :]
    windows = windows or list(report.timeline)
    steps = sum(window.steps for window in windows) or 1

    def mean_s(name: str) -> float:
        times_ms = (window.steps * (getattr(window.mean_ms, name) or 0.0) for window in windows)
        return float(sum(times_ms) / steps / 1000)

    if report.time_s.compute is None:
        return {"other": mean_s("total")}

    wait_s = mean_s("input_wait")
    if knows_later:
        starts_s = (detail.input_restart_s or 0.0) + (detail.epoch_start_wait_s or 0.0)
        later_s = part_s(report, "input_wait") - starts_s - (detail.first_epoch_wait_s or 0.0)
        wait_s = max(later_s, 0.0) / later_steps
    # The timeline's compute includes compiling again, which counts for as long as it goes on.
    recompile_s = 0.0
    if report.time_s.recompile:
        recompile_s = max(mean_s("compute") - report.time_s.compute / report.steps, 0.0)
    hooks_s = _in_hooks_s(report, "on_train_batch", "on_predict_batch") / report.steps
    hooks_s = min(hooks_s, mean_s("other"))
    return {
        "input_wait": wait_s,
        "compute": mean_s("compute") - recompile_s,
        "recompile": recompile_s,
        "callbacks": hooks_s,
        "other": mean_s("other") - hooks_s,
    }


def _each_epoch_start(report: Report, counted_s: float) -> _Seconds:
    """Return the seconds that the start of an epoch adds.

    `counted_s` is the wait that the first step has been given already, like any other.
    """
    detail = report.time_detail
    if detail.epochs < 2:
        return {}
    gaps = detail.epochs - 1
    restart_s = (detail.input_restart_s or 0.0) / detail.epochs
    return {
        "input_wait": restart_s + (detail.epoch_start_wait_s or 0.0) / gaps - counted_s,
        "between_epochs": part_s(report, "between_epochs") / detail.epochs,
        "stalls": recurring_stalls_s(report) / detail.epochs,
    }


def _each_epoch_end(report: Report, progress: Progress) -> _Seconds:
    if not progress.ended_epochs:
        return {}
    hooks_s = _in_hooks_s(report, "on_epoch", "on_test", "background")
    return {"callbacks": hooks_s / progress.ended_epochs}


def _each_validation(report: Report, progress: Progress) -> _Seconds:
    validation = report.time_detail.validation
    if validation is None or not progress.ended_validations:
        return {}
    if validation.later_run_s is not None:
        return {"validation": validation.later_run_s}
    return {"validation": part_s(report, "validation") / validation.runs}


def _validations_left(report: Report, progress: Progress) -> int:
    validation = report.time_detail.validation
    planned = progress.planned_epochs // (report.environment.settings.validation_freq or 1)
    return max(planned - (validation.runs if validation else 0), 0)


def _left_out(report: Report, progress: Progress) -> tuple[NotYetKnown, ...]:
    """Return what the forecast cannot count, because it has not happened yet."""
    left_out: list[NotYetKnown] = []
    if progress.validates and not progress.ended_validations:
        left_out.append("validation")
    if report.kind == "fit" and not progress.ended_epochs:
        left_out.append("epoch_end")
    has_cache = any(stage.kind == "Cache" for stage in report.inputs.loader.stages)
    if has_cache and report.time_detail.epochs < 2 <= progress.planned_epochs:
        left_out.append("cache")
    return tuple(left_out)


def _in_hooks_s(report: Report, *prefixes: str) -> float:
    callbacks = report.time_detail.callbacks
    return sum(callback.in_hooks_s(prefix) for callback in callbacks for prefix in prefixes)


def _batches_per_call(report: Report) -> int:
    return report.environment.settings.steps_per_execution
