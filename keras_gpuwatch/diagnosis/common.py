"""What the rules share: how lost time becomes a severity, a speed-up and a rank."""

from collections.abc import Iterable
from typing import Any

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.record.report import Finding, Report, Severity


def working_s(report: Report) -> float:
    """The fit without first compilation and the watcher: the base of every share."""
    time = report.time_s
    return max(time.total - (time.compile or 0.0) - (time.watcher or 0.0), 1e-9)


def model_is_on_cpu(report: Report) -> bool:
    placement = report.devices.placement
    return placement is not None and not placement.on_gpu


def speedup(report: Report, saved_s: float, ends_stalls: bool) -> float:
    """TensorFlow's stalls shrink in step with the epochs, unless the fix ends them."""
    whole_s = working_s(report)
    rest_s = max(whole_s - (report.time_detail.iterator_stalls_s or 0.0), 1e-9)
    return (whole_s if ends_stalls else rest_s) / max(rest_s - saved_s, rest_s / 1000)


def costed(
    report: Report,
    id: str,
    *,
    lost_s: float,
    summary: str,
    fix: str,
    predicts: bool = True,
    ends_stalls: bool = False,
    **evidence: Any,
) -> Finding:
    """Build a finding whose fix saves `lost_s`. Without `predicts`, that figure only ranks it."""
    share = lost_s / working_s(report)
    severity: Severity = "info"
    if share >= thresholds.WARNING_SHARE:
        severity = "critical" if predicts and share >= thresholds.CRITICAL_SHARE else "warning"
    gain = speedup(report, lost_s, ends_stalls) if predicts else None
    return Finding(id, severity, summary, fix, evidence, gain, lost_s)


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Most time lost first. Equal losses keep their order."""
    return tuple(sorted(findings, key=lambda finding: -(finding.time_lost_s or 0.0)))
