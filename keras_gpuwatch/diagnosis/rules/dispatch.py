"""Time that goes on getting the device to work: starting steps, compiling and copying."""

from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.changes import model
from keras_gpuwatch.diagnosis.changes.advice import unless_refused
from keras_gpuwatch.diagnosis.facts import (
    batch_shape,
    compute_s,
    gpu_busy_pct,
    gpu_idle_s,
    is_on_cpu,
    is_on_gpu,
    is_worth,
    listed,
    of_whole,
    working_s,
)
from keras_gpuwatch.diagnosis.rules.inputs import fewer_bytes
from keras_gpuwatch.diagnosis.where import trial_tells
from keras_gpuwatch.record.model import NO_LAYER, scaled_to
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import Validation


def dispatch_s(report: Report) -> float:
    """Estimate the time that went on starting ops and steps, where that dominates a step."""
    settings, compute_ms = report.environment.settings, report.step_ms.compute
    if not compute_ms or report.time_detail.steady_steps < thresholds.LEAST_STEADY_STEPS:
        return 0.0
    estimate_s = max(_estimate_ms(report), _seen_ms(report)) * report.steps / 1000
    all_s = report.time_s.compute or 0.0
    idle_s = gpu_idle_s(report)
    if idle_s is None or (settings.eager and _is_idle_otherwise(report)):
        dominates = settings.eager or _is_mostly_starting(report, 1000 * estimate_s / report.steps)
        return min(estimate_s, 0.9 * all_s) if dominates else 0.0
    if settings.eager:
        return idle_s
    is_low = (gpu_busy_pct(report) or 0.0) < thresholds.BUSY_PCT
    explains = idle_s <= thresholds.DISPATCH_EXPLAINS * estimate_s
    is_much = idle_s >= (1 - thresholds.BUSY_PCT / 100) * all_s
    if is_low and is_much and explains and not _is_idle_otherwise(report):
        return idle_s
    return 0.0


def _is_mostly_starting(report: Report, starting_ms: float) -> bool:
    """Whether starting a step is most of its compute.

    Other programs can only lengthen a step, so this goes by the quicker part of the fit.
    """
    windows = sorted(filter(None, (window.mean_ms.compute for window in report.timeline)))
    compute_ms = report.step_ms.compute or 0.0
    if windows:
        compute_ms = windows[len(windows) // 4]
    return starting_ms >= thresholds.DISPATCH_DOMINATES * compute_ms


def _seen_ms(report: Report) -> float:
    """Return the time that a capture of a short step found outside all parts of the model."""
    compute_ms = report.step_ms.compute or 0.0
    settings = report.environment.settings
    if compute_ms > thresholds.SHORT_STEP_MS or settings.steps_per_execution > 1:
        return 0.0
    rows = scaled_to(report.layer_times, compute_ms) if is_on_cpu(report) else ()
    return sum(row.total_ms for row in rows if row.name == NO_LAYER)


def _estimate_ms(report: Report) -> float:
    """Estimate what starting one step costs.

    Starting a step is mostly Python's work, so its cost follows Python's speed.
    """
    settings, load = report.environment.settings, report.inputs.load
    per_call_ms, per_weight_ms = thresholds.EAGER_MS
    if not settings.eager:
        per_call_ms, per_weight_ms = thresholds.DISPATCH_MS.get(settings.backend or "", (0.0, 0.0))
    if report.kind != "fit":  # no gradients, and no optimizer
        per_call_ms, per_weight_ms = per_call_ms / 2, per_weight_ms / 4
    ms = per_call_ms / settings.steps_per_execution + per_weight_ms * (settings.weight_tensors or 0)
    least, most = thresholds.HOST_SLOWNESS
    loop_ns = (load.python_loop_ns if load else None) or thresholds.USUAL_LOOP_NS
    return ms * min(max(loop_ns / thresholds.USUAL_LOOP_NS, least), most)


def _is_idle_otherwise(report: Report) -> bool:
    """Whether something other than starting steps explains an idle GPU."""
    devices = report.devices
    is_split = devices.placement is not None and (devices.placement.weights_on_gpu_pct or 0) < 100
    return is_split or bool(devices.model and devices.model.off_cudnn) or _has_large_copy(report)


def _has_large_copy(report: Report) -> bool:
    is_large = (report.inputs.batch_mib or 0.0) >= thresholds.LARGE_BATCH_MIB
    return is_large or (report.time_detail.copy_ms or 0.0) >= thresholds.BULK_COPY_MS


def eager_step(report: Report) -> Iterator[Cause]:
    """Find a step that is not compiled, and say how to compile it."""
    settings = report.environment.settings
    lost_s = dispatch_s(report)
    if not settings.eager or not is_worth(report, lost_s):
        return
    traits = report.devices.model
    on_jax = settings.backend == "jax"
    if settings.loop == "custom":
        decorator = "@jax.jit" if on_jax else "@tf.function"
        advice = Advice(
            f"Put the loop's body in a function under `{decorator}`. Python in it then runs only "
            "once, so keep prints, counters and NumPy's random numbers outside."
        )
    elif on_jax and traits and traits.without_xla:
        names = listed([note.name for note in traits.without_xla])
        advice = Advice(
            f"Move {names} into the input pipeline: Keras compiles no model with such a layer."
        )
    else:
        advice = unless_refused(model.jit_compile, report) or Advice(
            "Remove `run_eagerly=True` from `compile`. Python in your layers then runs only once."
        )
    yield Cause(
        "eager_step",
        "The step is not compiled, so Python starts every op one by one.",
        advice,
        lost_s,
        Cost.ESTIMATE,
        Part.STEP,
        {"compute_ms": report.step_ms.compute},
        owned_s=compute_s(report),
    )


def small_steps(report: Report) -> Iterator[Cause]:
    """Find compiled steps so short that starting them is most of their time."""
    settings = report.environment.settings
    lost_s = dispatch_s(report)
    if settings.eager or lost_s < thresholds.WARNING_SHARE * working_s(report):
        return

    compute_ms = report.step_ms.compute or 0.0
    busy_pct = gpu_busy_pct(report)
    summary = (
        f"A step computes for only {compute_ms:.2g} ms, which is little more than Keras usually "
        "needs to start one."
    )
    if busy_pct is not None:
        summary = (
            f"A step computes for only {compute_ms:.2g} ms, and the GPU is busy {busy_pct:.0f}% of "
            "the time. That fits the cost of starting each step."
        )
    evidence = {"compute_ms": compute_ms, "batch_size": settings.batch_size}
    yield Cause(
        "small_steps",
        summary,
        _larger_steps(report),
        lost_s,
        Cost.ESTIMATE,
        Part.STEP,
        evidence,
        owned_s=compute_s(report),
    )


def _larger_steps(report: Report) -> Advice:
    """Return how to put more work into each step."""
    batch_size = report.environment.settings.batch_size
    size = f" (it is {batch_size})" if batch_size else ""
    if report.kind != "fit":
        return Advice(f"Use a larger batch size{size}, which changes no result.")
    fewer = "which means fewer optimizer steps, so the learning rate may need tuning"
    if batch_size == 1 and (shape := batch_shape(report)):
        return Advice(
            f"A batch holds a single sample: it is {shape}. Unless you meant that, put 32 or more "
            f"in each, {fewer}.",
            "batch_size" if unless_refused(model.batch_size, report) else None,
        )
    return (
        unless_refused(model.steps_per_execution, report)
        or unless_refused(model.batch_size, report)
        or Advice(f"Use a larger batch size{size}, {fewer}.")
    )


def large_batches(report: Report) -> Iterator[Cause]:
    """Find a GPU that waits while each batch is copied to it. Only JAX and torch time that."""
    busy_pct = gpu_busy_pct(report)
    idle_s = gpu_idle_s(report)
    inputs = report.inputs
    if (
        not is_on_gpu(report)
        or not _has_large_copy(report)
        or (busy_pct or 0) >= thresholds.BUSY_PCT
    ):
        return
    copy_ms = report.time_detail.copy_ms
    lost_s = idle_s or 0.0
    if copy_ms:
        lost_s = copy_ms * report.steps / 1000
    # Without a timed copy, it must be large enough to explain the idle time, at 1 GiB/s or more.
    explains = copy_ms or lost_s <= (inputs.batch_mib or 0.0) * report.steps / 1024
    if not explains or not is_worth(report, lost_s):
        return
    size = f"of {inputs.batch_mib:.3g} MiB " if inputs.batch_mib else ""
    share = f"for {of_whole(report, lost_s)}" if copy_ms else "for part of each step"
    fix = "Send fewer bytes: crop or shrink the samples, which changes what the model sees."
    if how := fewer_bytes(report):
        fix = f"Send fewer bytes. {how}"
    yield Cause(
        "large_batches",
        f"The GPU stands idle {share} while each batch {size}is copied to it.",
        Advice(fix),
        lost_s,
        Cost.BOUND if copy_ms else Cost.ESTIMATE,
        Part.STEP,
        {"batch_mib": inputs.batch_mib, "dtype": inputs.batch_dtype, "copy_ms": copy_ms},
    )


def recompiling(report: Report) -> Iterator[Cause]:
    """Find steps that keep being compiled.

    The validation step compiles again too, and one fix serves both.
    """
    validation = report.time_detail.validation or Validation(0, 0)
    parts = [
        (report.time_detail.recompiles, report.time_s.recompile or 0.0),
        (validation.recompiles, validation.recompile_s or 0.0),
    ]
    found = [(recompiles, seconds) for recompiles, seconds in parts if recompiles]
    count = sum(recompiles.count for recompiles, _ in found)
    lost_s = sum(seconds for _, seconds in found)
    if count < thresholds.LEAST_RECOMPILES or not is_worth(report, lost_s):
        return
    costliest = max(found, key=lambda part: part[1])[0]
    varying = costliest.varying
    summary = f"The step was compiled {count} more times"
    if costliest.for_new_shapes is not None and 2 * costliest.for_new_shapes < costliest.count:
        summary += ", for inputs of shapes that it knew."
        fix = (
            "What made it compile was not seen. Python numbers that change do that, and so does a "
            "call of `compile`, `tf.function` or `jax.jit` inside the loop. Pass such numbers as "
            "tensors or variables, and make those calls once."
        )
    elif report.environment.settings.traces_all_lengths and is_on_cpu(report):
        return  # those steps were slow for their size, or by chance
    else:
        summary += ", for new input shapes."
        if varying:
            summary += f" What varies is {varying[0]}."
        fix = (
            "Pad that axis to one size, or to a few, and mask the padding if the layers take a "
            "mask. Those that take none read it too, which changes what they learn."
        )
        if costliest.batch_axis_varies:
            fix = "Give every batch the same number of samples, by carrying the rest to the next."
    if validation.recompiles:
        summary += f" Of those, {validation.recompiles.count} were in validation."
        too = " too" if len(found) > 1 else ""
        fix += f" Do so for the validation data{too}."
    advice = Advice(fix)
    if report.environment.settings.auto_jit:
        advice = Advice(
            f"{fix} Or turn XLA off, in `TF_XLA_FLAGS` or `tf.config.optimizer.set_jit`."
        )
    elif varying and unless_refused(model.no_jit_compile, report):
        advice = Advice(f"{fix} {trial_tells(report, '`jit_compile=False`')}", "no_jit_compile")
    in_validation = costliest is validation.recompiles
    evidence = {"recompiles": count, "varying": list(varying)}
    yield Cause(
        "recompiling",
        summary,
        advice,
        lost_s,
        part=Part.OTHER if in_validation else Part.STEP,
        evidence=evidence,
        lies_in="validation" if in_validation else "recompile",
    )
