"""The verdict, and the list of rules. To add a finding, write one function and list it here."""

from collections.abc import Callable
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.costs import ranked
from keras_gpuwatch.diagnosis.drag import without_drag
from keras_gpuwatch.diagnosis.rules import hardware, overhead, pipeline, slowdown
from keras_gpuwatch.diagnosis.rules import loaders as parallel
from keras_gpuwatch.diagnosis.rules import supply as loaders
from keras_gpuwatch.record.report import Finding, Report, Verdict

# Where two findings cost the same, the earlier one here comes first.
RULES: tuple[Callable[[Report], Finding | list[Finding] | None], ...] = (
    loaders.input_bound,
    loaders.cpu_saturated,
    loaders.slow_storage,
    parallel.python_loader,
    parallel.stalled_by_threads,
    pipeline.shuffle_refill,
    pipeline.no_prefetch,
    pipeline.slow_stage,
    pipeline.iterator_stall,
    overhead.recompiling,
    overhead.eager_step,
    overhead.small_steps,
    overhead.slow_callbacks,
    overhead.validation_heavy,
    slowdown.slowdown,
    *hardware.RULES,
)


def diagnose(report: Report) -> Report:
    """Return `report` with its verdict and findings."""
    report = replace(report, verdict=verdict(report))
    findings: list[Finding] = []
    undisturbed = without_drag(report)
    for rule in RULES:
        found = rule(undisturbed) or []
        findings += found if isinstance(found, list) else [found]
    return replace(report, findings=ranked(findings))


def verdict(report: Report) -> Verdict:
    if report.steps <= thresholds.LEAST_STEPS or report.step_ms.total is None:
        return "too_short"
    if (report.input_wait_share or 0.0) >= thresholds.INPUT_CRITICAL:
        return "input_bound"
    time, dispatch_s = report.time_s, overhead.dispatch_s(report)
    overhead_s = dispatch_s + sum(
        s or 0.0 for s in (time.callbacks, time.validation, time.recompile)
    )
    work_s = (time.other if time.compute is None else time.compute) or 0.0
    return "overhead_bound" if overhead_s > work_s - dispatch_s else "compute_bound"
