"""Findings about time around the model's work: dispatch, compiling, callbacks, validation."""

import math

from keras_gpuwatch.diagnosis import iterator_stalls, thresholds
from keras_gpuwatch.diagnosis.cold import cold_ms
from keras_gpuwatch.diagnosis.common import working_s
from keras_gpuwatch.diagnosis.costs import costed
from keras_gpuwatch.diagnosis.gpu_common import bulk_copy_ms, gpu_busy_ms
from keras_gpuwatch.diagnosis.pace import behind_loader
from keras_gpuwatch.record.report import Finding, Report, Settings
from keras_gpuwatch.record.timing import CallbackTime, Validation

_CALLBACK_FIXES = {
    "ProgbarLogger": "Pass `verbose=2` to `fit`, for one line per epoch.",
    "ModelCheckpoint": "Save less often (`save_freq`, `save_best_only`), or only the weights.",
    "BackupAndRestore": "Back up less often, with `save_freq`.",
    "TensorBoard": "Log less: `update_freq='epoch'`, `histogram_freq=0`, `write_graph=False`.",
}


def dispatch_s(report: Report) -> float:
    """Roughly, the fit's time that went on starting ops and steps, where that dominates a step."""
    settings, compute_ms = report.environment.settings, report.step_ms.compute
    if not compute_ms or report.time_detail.steady_steps < thresholds.LEAST_STEADY_STEPS:
        return 0.0
    share = _measured_dispatch_share(report)
    least = thresholds.GPU_IDLE_IN_COMPUTE
    if share is None:
        dispatch_ms = _typical_dispatch_ms(settings) * _host_slowness(report)
        share, least = min(dispatch_ms / compute_ms, 0.9), thresholds.DISPATCH_DOMINATES
    if share < least and not settings.eager:
        return 0.0
    return share * (report.time_s.compute or 0.0)


def _typical_dispatch_ms(settings: Settings) -> float:
    per_call_ms, per_weight_ms = thresholds.EAGER_MS
    if not settings.eager:
        per_call_ms, per_weight_ms = thresholds.DISPATCH_MS.get(settings.backend or "", (0.0, 0.0))
    return per_call_ms / settings.steps_per_execution + per_weight_ms * (
        settings.weight_tensors or 0
    )


def _host_slowness(report: Report) -> float:
    """Starting a step is mostly Python's work, so its cost follows Python's speed."""
    loop_ns = report.inputs.load.python_loop_ns if report.inputs.load else None
    least, most = thresholds.HOST_SLOWNESS
    return min(max(loop_ns / thresholds.USUAL_LOOP_NS, least), most) if loop_ns else 1.0


def _measured_dispatch_share(report: Report) -> float | None:
    """The share of compute in which the GPU ran nothing, unless something else explains that."""
    busy_ms, devices = gpu_busy_ms(report), report.devices
    if busy_ms is None or not report.time_s.compute:
        return None
    split = devices.placement and (devices.placement.weights_on_gpu_pct or 0.0) < 100
    if split or (devices.model and devices.model.off_cudnn):
        return None if report.environment.settings.eager else 0.0
    compute_ms = 1000 * report.time_s.compute / report.steps  # without recompiling
    return max(1 - (busy_ms + bulk_copy_ms(report)) / compute_ms, 0.0)


def eager_step(report: Report) -> Finding | None:
    settings, lost_s = report.environment.settings, dispatch_s(report)
    if not settings.eager or lost_s < thresholds.MENTION_SHARE * working_s(report):
        return None
    fix = "Remove `run_eagerly=True` from `compile`, and any `tf.config.run_functions_eagerly`."
    if settings.backend == "jax":
        fix = "Compile with `jit_compile=True` and without `run_eagerly`; unset JAX_DISABLE_JIT."
        if report.devices.model and report.devices.model.without_xla:
            layers = ", ".join(f"`{note.name}`" for note in report.devices.model.without_xla[:3])
            fix = f"Move {layers} out of the model: Keras compiles no model with such a layer."
    finding = costed(
        report,
        "eager_step",
        lost_s=lost_s,
        predicts=False,
        summary="The training step is not compiled, so Python starts every op one by one.",
        fix=fix,
        compute_ms=report.step_ms.compute,
    )
    return behind_loader(report, finding)


def small_steps(report: Report) -> Finding | None:
    settings, lost_s = report.environment.settings, dispatch_s(report)
    if settings.eager or lost_s < thresholds.WARNING_SHARE * working_s(report):
        return None
    size = f" (it is {settings.batch_size})" if settings.batch_size else ""
    fix = f"Use a larger batch size{size}"
    if settings.backend == "tensorflow" and settings.loop == "fit":
        fix += f", or `compile(steps_per_execution={32 * settings.steps_per_execution})`"
    summary = (
        f"A step computes for only {report.step_ms.compute:.2g} ms, most of which is the cost of "
        "starting it. At this size a GPU is no faster than a CPU."
    )
    if (busy_ms := gpu_busy_ms(report)) is not None:
        summary = (
            f"Of a step's {report.step_ms.compute:.3g} ms of compute, the GPU works for at most "
            f"{busy_ms:.2g} ms. The rest is spent on the host, usually in starting the GPU's work."
        )
    return costed(
        report,
        "small_steps",
        lost_s=lost_s,
        predicts=False,
        summary=summary,
        fix=f"{fix}.",
        compute_ms=report.step_ms.compute,
        gpu_busy_ms=busy_ms,
        batch_size=settings.batch_size,
        steps_per_execution=settings.steps_per_execution,
    )


def recompiling(report: Report) -> Finding | None:
    """The validation step compiles for new shapes too, and one fix serves both."""
    validation = report.time_detail.validation or Validation(0, 0)
    parts = [
        (report.time_detail.recompiles, report.time_s.recompile or 0.0, report.steps),
        (validation.recompiles, validation.recompile_s or 0.0, validation.steps),
    ]
    found = [(recompiles, seconds, steps) for recompiles, seconds, steps in parts if recompiles]
    count = sum(recompiles.count for recompiles, _, _ in found)
    lost_s = sum(seconds for _, seconds, _ in found)
    if count < thresholds.LEAST_RECOMPILES or lost_s < thresholds.MENTION_SHARE * working_s(report):
        return None
    padding_s = sum((recompiles.padding_ms or 0.0) * steps for recompiles, _, steps in found) / 1000
    costliest = max(found, key=lambda part: part[1])[0]
    varying = costliest.varying
    summary = f"The step was compiled {count} more times, for new input shapes"
    fix = "Pad that axis to one fixed size, or to a few bucket sizes"
    if varying and varying[0].startswith("axis 0 "):
        fix = "Give every batch the same number of samples"
    if validation.recompiles:
        summary += f", {validation.recompiles.count} of them in validation"
        fix += f", in the validation data{' too' * (len(found) > 1)}"
    lost_s += iterator_stalls.after_validation_s(report, validation.recompile_s or 0.0)
    finding = costed(
        report,
        "recompiling",
        lost_s=max(lost_s - padding_s, 0.0),
        predicts=costliest.padding_ms is not None,  # else no step ever ran without compiling
        early_s=lost_s,
        summary=f"{summary}." + (f" What varies is {varying[0]}." if varying else ""),
        fix=f"{fix}.",
        recompiles=count,
        varying=list(varying),
    )
    return behind_loader(report, finding, between_steps_s=lost_s, early_s=lost_s)


def slow_callbacks(report: Report) -> list[Finding]:
    findings = (_slow_callback(report, callback) for callback in report.time_detail.callbacks)
    return [finding for finding in findings if finding is not None]


def _slow_callback(report: Report, callback: CallbackTime) -> Finding | None:
    settings, detail, whole_s = report.environment.settings, report.time_detail, working_s(report)
    # While Keras waits for the device at each step, fetching cannot overlap compute.
    overlap_s = 0.0
    if settings.sync_forced_by == (callback.name,) and not report.inputs.loader.overlapped:
        wait_s = (report.time_s.input_wait or 0.0) - (detail.input_restart_s or 0.0)
        overlap_s = min(wait_s, detail.device_sync_s or 0.0, report.time_s.compute or 0.0)
    lost_s = callback.total_s + overlap_s
    if lost_s < thresholds.MENTION_SHARE * whole_s:
        return None
    hook = max(callback.hooks_s, key=lambda hook: callback.hooks_s[hook])
    summary = (
        f"The callback `{callback.name}` takes {lost_s / whole_s:.0%} of the fit, in `{hook}`."
    )
    fix = _CALLBACK_FIXES.get(
        callback.name, "Do its work less often, or hand it to a background thread."
    )
    if overlap_s > callback.total_s:
        hook = "on_train_batch_end"
        summary = (
            f"The callback `{callback.name}` has an `{hook}`, so Keras waits for the device after "
            "every step and loading no longer overlaps compute."
        )
        fix = "Remove that hook, or set `async_safe = True` if it may run late on another thread."
    in_steps_s = callback.in_hooks_s("on_train_batch")
    steps = max(report.steps, 1)
    cold_s = cold_ms(report, 1000 * (in_steps_s + overlap_s) / steps) * steps / 1000
    stalls_s = iterator_stalls.after_validation_s(report, callback.in_hooks_s("on_test_"))
    hidden_s = iterator_stalls.hidden_s(report, callback.in_hooks_s("on_epoch_"))
    if hidden_s > thresholds.MENTION_SHARE * (whole_s - lost_s):
        summary += " Without that pause, TensorFlow's stalls between epochs take some of the gain."
    finding = costed(
        report,
        "slow_callback",
        lost_s=lost_s + cold_s + stalls_s - hidden_s,
        summary=summary,
        fix=fix,
        callback=callback.name,
        hook=hook,
        seconds=callback.total_s,
    )
    return behind_loader(report, finding, between_steps_s=callback.total_s - in_steps_s + stalls_s)


def validation_heavy(report: Report) -> Finding | None:
    validation, whole_s = report.time_detail.validation, working_s(report)
    if validation is None:
        return None
    # Validating less compiles no less, but it does call the callbacks' hooks less.
    recompile_s = validation.recompile_s or 0.0
    recompile_s += iterator_stalls.after_validation_s(report, recompile_s)
    spent_s = (report.time_s.validation or 0.0) - recompile_s
    if spent_s < thresholds.VALIDATION_HEAVY * whole_s:
        return None
    hooks = "on_test_" if validation.runs > 1 else "on_test_batch_"
    hooks_s = sum(callback.in_hooks_s(hooks) for callback in report.time_detail.callbacks)
    goal_s = (whole_s - spent_s) * thresholds.VALIDATION_GOAL
    factor = max(math.ceil(spent_s / max(goal_s, 1e-9)), 2)
    steps = max(validation.steps // validation.runs, 1)
    if validation.runs > 1:
        factor = min(factor, validation.runs)
        kept = (validation.runs // factor) / validation.runs
        every = factor * (report.environment.settings.validation_freq or 1)
        change = {"validation_freq": every}
        fix = f"Pass `validation_freq={every}` to `fit`, or use a validation set that much smaller."
    else:
        change = {"validation_steps": max(steps // factor, 1)}
        kept = change["validation_steps"] / steps
        fix = f"Pass `validation_steps={change['validation_steps']}` to `fit`."
    beside = ", not counting its recompiling" if validation.recompiles else ""
    summary = f"Validation takes {spent_s / whole_s:.0%} of the fit{beside}."
    if (validation.input_wait_s or 0.0) > spent_s / 2:
        summary += " Most of that is waiting for its input, so caching that data would help too."
    return costed(
        report,
        "validation_heavy",
        lost_s=(spent_s + hooks_s) * (1 - kept),
        summary=summary,
        fix=fix,
        validation_share=spent_s / whole_s,
        **change,  # type: ignore[arg-type]
    )
