"""Keeps a running call's findings from coming and going between two of its reports."""

from dataclasses import replace

from keras_gpuwatch.diagnosis.causes import ranked
from keras_gpuwatch.record.report import Finding, Report

_REPORTS = 4  # in a row without a finding, after which it goes


class LastingFindings:
    """A share near a threshold, or a reading that is missing once, does not end a finding."""

    def __init__(self) -> None:
        self._shown: tuple[Finding, ...] = ()
        self._missed: dict[object, int] = {}

    def steadied(self, report: Report) -> Report:
        """Return `report` with the findings of earlier ones that have only just gone."""
        found = set(map(_key, report.findings))
        gone = [old for old in self._shown if _key(old) not in found and old.id != "standstill"]
        self._missed = {_key(old): self._missed.get(_key(old), 0) + 1 for old in gone}
        kept = [old for old in gone if self._missed[_key(old)] < _REPORTS]
        current = list(report.findings)
        # The wait has one cause, to which its finding points.
        if any(map(_explains_the_wait, kept)):
            current = [new for new in current if new.part != "input_wait"]
            kept += [old for old in self._shown if old.part == "input_wait" and old not in gone]
        self._shown = ranked([*current, *kept])
        return replace(report, findings=self._shown)


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.id, finding.evidence.get("callback"), finding.evidence.get("layer")


def _explains_the_wait(finding: Finding) -> bool:
    return finding.part == "input_wait" and finding.id != "input_bound"
