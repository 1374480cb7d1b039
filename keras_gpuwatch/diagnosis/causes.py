"""What a rule states, and the one function that makes findings of that."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.changes.advice import Advice as Advice
from keras_gpuwatch.diagnosis.facts import working_s
from keras_gpuwatch.diagnosis.input_stats import input_comes_first
from keras_gpuwatch.diagnosis.time_parts import part_s
from keras_gpuwatch.diagnosis.where import costliest_lines, lines_of
from keras_gpuwatch.record.report import CostIs, Finding, Report, Severity
from keras_gpuwatch.record.timing import PartId


class Cost(enum.Enum):
    """What a cause's seconds are."""

    BOUND = "the most that removing it could save, by this fit's own times"
    ESTIMATE = "rough: they rank it, and give no gain"
    REMARK = "rough, and whatever they are it is only worth knowing"
    FAULT = "rough, and whatever they are it is worth a warning"
    BLOCKER = "rough, and whatever they are it is critical"


class Part(enum.Enum):
    """Where the seconds lie."""

    INPUT = "in waiting for batches"
    STEP = "in the steps, during which a loader in the background goes on working"
    OTHER = "elsewhere"


_LIES_IN: dict[Part, PartId | None] = {
    Part.INPUT: "input_wait",
    Part.STEP: "compute",
    Part.OTHER: None,
}


@dataclass(frozen=True)
class Cause:
    """What a rule found.

    Attributes:
        seconds: What a fix could save so far, with what it shortens in other parts of the call.
        lies_in: The part of the account that it belongs to, if `part` does not say.
        owned_s: Its seconds in that part, if they are not `seconds`.
        once_s: Of those, the seconds that later epochs do not bring again.
    """

    id: str
    summary: str
    advice: Advice
    seconds: float = 0.0
    cost: Cost = Cost.BOUND
    part: Part = Part.OTHER
    evidence: Mapping[str, Any] = field(default_factory=dict)
    lies_in: PartId | None = None
    owned_s: float | None = None
    once_s: float = 0.0


def findings(report: Report, causes: Iterable[Cause]) -> tuple[Finding, ...]:
    """Turn causes into findings, gravest first. Of like ones about several cards, one is kept."""
    found = [_finding(report, cause) for cause in _one_for_the_wait(report, list(causes))]
    kept = []
    about_a_card: set[str] = set()
    for finding in ranked(found):
        if "gpu" in finding.evidence:
            if finding.id in about_a_card:
                continue
            about_a_card.add(finding.id)
        kept.append(finding)
    return tuple(kept)


def _one_for_the_wait(report: Report, causes: list[Cause]) -> list[Cause]:
    """Keep one cause of the input wait, and point `input_bound` to it.

    Two fixes for the same wait can undo each other.
    """
    of_wait = [cause for cause in causes if cause.part is Part.INPUT and cause.id != "input_bound"]
    if not of_wait:
        return causes
    most_s = thresholds.SAME_LOSS * max(cause.seconds for cause in of_wait)
    first = next(cause for cause in of_wait if cause.seconds >= most_s)
    kept = []
    for cause in causes:
        if cause is first:
            lines = costliest_lines(lines_of(report, "input"), part_s(report, "input_wait"))
            kept.append(replace(cause, summary=cause.summary + lines))
        elif cause.id == "input_bound" and cause.part is Part.INPUT:
            pointer = Advice(f"See `{first.id}`, which has the cause and the fix.", "ready_batches")
            evidence = {**cause.evidence, "explained_by": first.id}
            kept.append(replace(cause, advice=pointer, evidence=evidence))
        elif cause not in of_wait:
            kept.append(cause)
    return kept


def ranked(found: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sort findings: what ended the call, then warnings, then by seconds. Equals keep order."""

    def order(finding: Finding) -> tuple[bool, bool, float]:
        ended_it = finding.id in ("out_of_memory", "standstill")
        return not ended_it, finding.severity == "info", -(finding.time_lost_s or 0.0)

    return tuple(sorted(found, key=order))


def _finding(report: Report, cause: Cause) -> Finding:
    """Work out a cause's severity, gain and cost."""
    cost = cause.cost
    fix = cause.advice.text
    whole_s = working_s(report)
    if cause.part is Part.STEP and input_comes_first(report):
        cost = Cost.REMARK
        fix = f"Fix the input first: until then, time saved here only becomes waiting. Then: {fix}"
    share = cause.seconds / whole_s
    # Where the wait may be higher than was measured, it is no ceiling.
    is_unbounded = cause.part is Part.INPUT and report.input_wait_is_lower_bound
    gives_gain = cost is Cost.BOUND and not is_unbounded and 0 < share < 1
    part = cause.lies_in or _LIES_IN[cause.part]
    owned_s = cause.seconds if cause.owned_s is None else cause.owned_s
    if part is not None:
        owned_s = min(owned_s, part_s(report, part))
    # Where the figure is not the account's own, the rule's estimate ranks it.
    is_measured = part not in (None, "compute", "input_wait")
    return Finding(
        cause.id,
        _severity(cost, cause.part, share),
        cause.summary,
        fix,
        {**cause.evidence, **cause.advice.settings},
        speedup=1 / (1 - share) if gives_gain else None,
        time_lost_s=owned_s if is_measured else cause.seconds,
        speedup_basis="bound" if gives_gain else None,
        trial=cause.advice.trial,
        part=part,
        cost_s=_in_the_end_s(report, part, owned_s, cause.once_s) or None,
        cost_is=_cost_is(report, cause, part) if owned_s else None,
    )


def _in_the_end_s(report: Report, part: PartId | None, owned_s: float, once_s: float) -> float:
    """Return what those seconds come to in the forecast, growing as their part of it does."""
    forecast = report.forecast
    if forecast is None or owned_s <= once_s:
        return owned_s
    growing_s = working_s(report)
    to_come_s = forecast.total_s - report.time_s.total
    if part is not None:
        growing_s = part_s(report, part)
        to_come_s = forecast.parts_s.get(part, 0.0) - growing_s
    if part == "callbacks":
        growing_s -= sum(callback.once_s for callback in report.time_detail.callbacks)
    return owned_s + to_come_s * min((owned_s - once_s) / max(growing_s, 1e-9), 1.0)


def _cost_is(report: Report, cause: Cause, part: PartId | None) -> CostIs:
    """Return the words that say how exact a finding's cost is."""
    if cause.id == "standstill" or (part == "input_wait" and report.input_wait_is_lower_bound):
        return "at least"
    return "up to" if part in (None, "compute") else "about"


def _severity(cost: Cost, part: Part, share: float) -> Severity:
    critical = thresholds.CRITICAL_SHARE
    if part is Part.INPUT:
        critical = thresholds.INPUT_CRITICAL_SHARE
    if cost is Cost.BLOCKER or (cost is Cost.BOUND and share >= critical):
        return "critical"
    if cost is Cost.FAULT or (cost is not Cost.REMARK and share >= thresholds.WARNING_SHARE):
        return "warning"
    return "info"
