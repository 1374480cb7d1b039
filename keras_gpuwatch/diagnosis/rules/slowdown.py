"""The finding that throughput decays over a run."""

import statistics
from collections.abc import Iterator, Sequence

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost
from keras_gpuwatch.diagnosis.where import line_name
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import StepSpan

_PARTS = {
    "input_wait": ("input wait", "Find what the loader does more of as the fit goes on."),
    "compute": ("compute", "Capture an early and a late step with `profile_steps`, and compare."),
    "other": ("time in callbacks", "Find what a callback does more of as the fit goes on."),
}
_READINGS = {
    "rss_mib": "host memory (MiB)",
    "allocator_used_mib": "GPU memory in use (MiB)",
    "temperature_c": "GPU temperature (C)",
    "sm_clock_mhz": "the GPU clock (MHz)",
    "cpu_pct": "CPU load (%)",
}


def slowdown(report: Report) -> Iterator[Cause]:
    """Find throughput that falls over the run, and say what grew.

    It goes by samples per second, so that a growing batch is no slowdown.
    """
    # Workers have two queues' worth ready for a fit's start.
    ready = 2 * (thresholds.QUEUE_BATCHES + 2) if report.inputs.loader.workers else 0
    windows = [
        window for window in report.timeline if window.samples_per_s and window.last_step > ready
    ]
    seconds = [window.steps * (window.mean_ms.total or 0.0) / 1000 for window in windows]
    if (
        len(windows) < thresholds.SLOWDOWN_LEAST_WINDOWS
        or sum(seconds) < thresholds.SLOWDOWN_LEAST_S
    ):
        return
    rates = [window.samples_per_s or 0.0 for window in windows]
    quarter = len(windows) // 4
    early_low, early_rate, _ = statistics.quantiles(rates[:quarter])
    _, late_rate, late_high = statistics.quantiles(rates[-quarter:])
    # Even the early run's slow windows must beat the late run's fast ones, or it may be noise.
    if early_low < thresholds.SLOWDOWN_FACTOR * late_high:
        return
    early = windows[:quarter]
    late = windows[-quarter:]
    growth = {part: _median_ms(late, part) - _median_ms(early, part) for part in _PARTS}
    part = max(growth, key=lambda part: growth[part])
    summary = f"Throughput fell from {early_rate:,.0f} to {late_rate:,.0f} samples/s over the run."
    # A queue that filled during compilation makes a quick start too, but only a short one.
    is_brief = early[-1].last_step < thresholds.QUEUE_STEPS
    second_rate = statistics.median(rates[quarter : 2 * quarter])
    fell_at_once = second_rate < (1 + thresholds.MOVED_WITH_IT) * late_rate
    if part == "input_wait" and is_brief and fell_at_once:
        return
    label, fix = _PARTS[part]
    early_ms, late_ms = _median_ms(early, part), _median_ms(late, part)
    if growth[part] > 0:
        summary += f" What grew is {label}, from {early_ms:.3g} to {late_ms:.3g} ms per step."
        during = {"input_wait": "input", "other": "callback"}.get(part)
        if line := next((line for line in report.slow_lines if line.during == during), None):
            summary += f" Its costliest code is {line_name(line)}."
    moved = _moved(windows)
    if moved:
        summary += " Meanwhile " + " and ".join(list(moved.values())[:2]) + "."
    slight = part == "compute" and late_ms < thresholds.MACHINE_DRIFT * early_ms
    may_be_drift = slight and sum(seconds) < thresholds.MACHINE_DRIFT_S
    if may_be_drift:
        summary += " In so short a fit, that can be the machine's own speed changing."
    yield Cause(
        "slowdown",
        summary,
        Advice(fix),
        sum(s * (1 - rate / early_rate) for s, rate in zip(seconds, rates, strict=True)),
        Cost.REMARK if may_be_drift else Cost.ESTIMATE,
        evidence={
            "early_samples_per_s": early_rate,
            "late_samples_per_s": late_rate,
            "part": part if growth[part] > 0 else None,
            "early_ms": early_ms,
            "late_ms": late_ms,
            "moved_with_it": list(moved),
        },
    )


def _median_ms(windows: Sequence[StepSpan], part: str) -> float:
    return float(statistics.median(getattr(window.mean_ms, part) or 0.0 for window in windows))


def _moved(windows: Sequence[StepSpan]) -> dict[str, str]:
    """Describe, by tag, the readings that changed between their first and last quarter."""
    series: dict[str, list[float]] = {}
    for window in windows:
        for tag, value in window.readings.items():
            series.setdefault(tag, []).append(value)
    moved = {}
    for metric, label in _READINGS.items():
        for tag, values in series.items():
            if tag.endswith(f"/{metric}") and len(values) > 1:
                quarter = max(len(values) // 4, 1)
                before, after = map(statistics.median, (values[:quarter], values[-quarter:]))
                if abs(after - before) > thresholds.MOVED_WITH_IT * before:
                    moved[tag] = f"{label} went from {before:,.0f} to {after:,.0f}"
    return moved
