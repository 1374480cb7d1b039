"""The verdict, and the list of rules. To add a finding, write one function and list it here."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Cause, findings
from keras_gpuwatch.diagnosis.facts import working_s
from keras_gpuwatch.diagnosis.forecast import forecast
from keras_gpuwatch.diagnosis.input_stats import input_comes_first, input_loss_s, input_stats
from keras_gpuwatch.diagnosis.rules import (
    between,
    calls,
    dispatch,
    hardware,
    inputs,
    kernels,
    layers,
    loaders,
    memory,
    mistakes,
    padding,
    pipeline,
    repeats,
    slowdown,
    standstill,
)
from keras_gpuwatch.diagnosis.time_parts import part_s, recurring_stalls_s
from keras_gpuwatch.record.model import scaled_to
from keras_gpuwatch.record.report import Report, Verdict
from keras_gpuwatch.record.timing import PartId

# Causes of the same wait cost the same. Then the earlier one here comes first: work that need not
# be done at all, then the cause that is most particular.
RULES: tuple[Callable[[Report], Iterator[Cause]], ...] = (
    memory.out_of_memory,
    standstill.standstill,
    inputs.input_bound,
    pipeline.discarded_work,
    repeats.remade_items,
    inputs.wasted_reads,
    inputs.slow_storage,
    pipeline.shuffle_refill,
    loaders.python_loader,
    loaders.slow_restart,
    pipeline.no_prefetch,
    pipeline.slow_stage,
    inputs.cpu_saturated,
    inputs.slow_line,
    pipeline.iterator_stall,
    calls.rebuilt_model,
    calls.keras_in_callback,
    between.short_calls,
    between.short_epochs,
    between.slow_callbacks,
    between.validation_heavy,
    dispatch.recompiling,
    dispatch.eager_step,
    dispatch.small_steps,
    dispatch.large_batches,
    repeats.extra_passes,
    layers.frozen_layers,
    padding.padding,
    layers.small_ops,
    layers.costly_layers,
    layers.costly_op,
    layers.costly_optimizer,
    slowdown.slowdown,
    hardware.gpu_unused,
    hardware.weights_on_cpu,
    kernels.rnn_not_cudnn,
    kernels.xla_disabled,
    kernels.precision,
    hardware.throttled,
    hardware.gpu_shared,
    memory.memory_pressure,
    mistakes.validation_leak,
    mistakes.cached_randomness,
    mistakes.data_ran_out,
    mistakes.repeated_samples,
)


def diagnose(report: Report) -> Report:
    """Return `report` with its verdict and findings."""
    stats = input_stats(report)
    competes = stats is not None and stats.takes is not None
    report = replace(report, input_wait_is_lower_bound=competes, memory=memory.with_peak(report))
    step_ms = report.step_ms.compute or report.step_ms.total
    report = replace(report, layer_times=scaled_to(report.layer_times, step_ms))
    report = replace(report, verdict=_verdict(report), forecast=forecast(report))
    causes = [cause for rule in RULES for cause in rule(report)]
    return replace(report, findings=findings(report, causes))


class Overhead(NamedTuple):
    """Time that is lost around the model's work."""

    finding: str  # the id of the finding that explains it
    part: PartId
    seconds: float


def largest_overhead(report: Report) -> Overhead:
    """Return the loss that the headline of an `overhead_bound` call names."""
    return max(_overheads(report), key=lambda overhead: overhead.seconds)


def _overheads(report: Report) -> list[Overhead]:
    callbacks_s = part_s(report, "callbacks")
    recompile_s = part_s(report, "recompile")
    dispatch_s = dispatch.dispatch_s(report)
    if input_comes_first(report):  # what is saved in the steps would only become waiting
        callbacks = report.time_detail.callbacks
        callbacks_s -= sum(callback.in_hooks_s("on_train_batch") for callback in callbacks)
        recompile_s = dispatch_s = 0.0
    dispatching = "eager_step" if report.environment.settings.eager else "small_steps"
    return [
        Overhead("slow_callback", "callbacks", callbacks_s),
        Overhead("validation_heavy", "validation", part_s(report, "validation")),
        Overhead("short_epochs", "between_epochs", between.epoch_gaps_s(report)),
        Overhead("iterator_stall", "stalls", recurring_stalls_s(report)),
        Overhead("recompiling", "recompile", recompile_s),
        Overhead(dispatching, "compute", dispatch_s),
    ]


def _verdict(report: Report) -> Verdict:
    """Return the verdict, which names the largest loss."""
    if any(between.short_calls(report)):
        return "overhead_bound"
    if report.steps <= thresholds.LEAST_STEPS or report.step_ms.total is None:
        return "too_short"
    input_s = input_loss_s(report)
    lost = [loss.seconds for loss in _overheads(report)]
    serious_s = thresholds.INPUT_CRITICAL_SHARE * working_s(report)
    if input_s >= max(serious_s, *lost):
        return "input_bound"
    steps_s = report.time_s.compute
    if steps_s is None:  # the steps were not split, so they are inside "other"
        steps_s = report.time_s.other or 0.0
    work_s = steps_s - dispatch.dispatch_s(report)
    is_overhead = sum(lost) > work_s or input_s >= serious_s
    return "overhead_bound" if is_overhead else "compute_bound"
