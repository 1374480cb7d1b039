"""How lost time becomes a severity, a speed-up and a rank."""

from collections.abc import Iterable
from typing import Any

from keras_gpuwatch.diagnosis import iterator_stalls, thresholds
from keras_gpuwatch.diagnosis.common import working_s
from keras_gpuwatch.record.report import Finding, Report, Severity


def costed(
    report: Report,
    id: str,
    *,
    lost_s: float,
    summary: str,
    fix: str,
    predicts: bool = True,
    ends_stalls: bool = False,
    early_s: float = 0.0,
    fills_cache: bool = False,
    **evidence: Any,
) -> Finding:
    """Build a finding whose fix saves `lost_s`. Without `predicts`, that figure only ranks it.

    `early_s` is time that the fix takes out of the first epoch, and not evenly out of all. A fix
    whose first epoch `fills_cache` takes none out of that one.
    """
    whole_s = working_s(report)
    share = lost_s / whole_s
    severity: Severity = "info"
    if share >= thresholds.WARNING_SHARE:
        severity = "critical" if predicts and share >= thresholds.CRITICAL_SHARE else "warning"
    rest_s = iterator_stalls.unstalled_s(report)
    after_s = max(rest_s - lost_s, rest_s / 1000)
    if not ends_stalls:
        after_s += iterator_stalls.remaining_s(report, after_s, early_s, fills_cache)
    gain = whole_s / after_s if predicts else None
    return Finding(id, severity, summary, fix, evidence, gain, lost_s)


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Most time lost first. Equal losses keep their order."""
    return tuple(sorted(findings, key=lambda finding: -(finding.time_lost_s or 0.0)))
