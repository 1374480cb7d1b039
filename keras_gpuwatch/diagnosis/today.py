"""Today's judgement of the readings in a report that an earlier release stored."""

import re
from dataclasses import replace

from keras_gpuwatch import __version__
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.report import Finding, Report


def stored_by(report: Report) -> str:
    """Return the release of keras-gpuwatch that stored a report."""
    return report.environment.versions.get("keras_gpuwatch", __version__)


def is_judged_anew(report: Report) -> bool:
    """Whether today's rules replace its findings, because an earlier release stored it.

    A report that was merged from workers has lost their readings, so it keeps its findings.
    """
    return _numbers(stored_by(report)) < _numbers(__version__) and not report.workers


def judged_today(report: Report) -> Report:
    """Diagnose an earlier release's report again.

    A fix that `try` measured stays as it was measured.
    """
    if not is_judged_anew(report):
        return report
    measured = {old.id: old for old in report.findings if old.speedup_basis == "measured"}

    def as_measured(finding: Finding) -> Finding:
        if (old := measured.get(finding.id)) is None:
            return finding
        return replace(old, summary=finding.summary, severity=finding.severity)

    today = diagnose(report)
    return replace(today, findings=tuple(map(as_measured, today.findings)))


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", version)[:3]]
