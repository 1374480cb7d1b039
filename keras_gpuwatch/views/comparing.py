"""Compares two fits. The result is the JSON of `keras-gpuwatch compare`."""

from collections.abc import Mapping
from typing import Any

from keras_gpuwatch.diagnosis.facts import working_s
from keras_gpuwatch.diagnosis.sameness.reports import (
    did_same_work,
    judge_reports,
    why_other_jobs,
    work_ratio,
)
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.views import words

_KEYS_OF_A_SIDE = (
    "fit_id",
    "started_at",
    "complete",
    "verdict",
    "steps",
    "samples_per_s",
    "step_ms",
    "input_wait_share",
    "time_s",
)


def compare(old: Report, new: Report, max_slowdown: float | None = None) -> dict[str, Any]:
    """Return the comparison as JSON values."""
    other_jobs, same_work = why_other_jobs(old, new), did_same_work(old, new)
    speedup = per_sample = whole_speedup = passed = None
    if not (why_no_gate(old) or why_no_gate(new)) and old.samples_per_s:
        speedup = (new.samples_per_s or 0.0) / old.samples_per_s
    if all(report.steps > 0 and report.time_s.total > 0 for report in (old, new)):
        per_sample = working_s(old) / working_s(new) * work_ratio(old, new)
        whole_speedup = old.time_s.total / new.time_s.total if same_work else per_sample
    slowdown_pct, whole_slowdown_pct = _fall_pct(speedup), _fall_pct(per_sample)
    if max_slowdown is not None and slowdown_pct is not None:
        passed = max(slowdown_pct, whole_slowdown_pct or 0.0) <= max_slowdown
    sameness = judge_reports(old, new)
    result = {
        "before": _side(old),
        "after": _side(new),
        "different_jobs": other_jobs,
        "same_work": same_work,
        "whole_speedup": None if other_jobs else whole_speedup,
        "training": sameness.training,
        "why": sameness.why,
        "speedup": speedup,
        "slowdown_pct": slowdown_pct,
        "whole_slowdown_pct": whole_slowdown_pct,
        "max_slowdown_pct": max_slowdown,
        "passed": passed,
        "findings": {
            "came": [] if other_jobs else _findings(new, old, shared=False),
            "went": [] if other_jobs else _findings(old, new, shared=False),
            "stayed": [] if other_jobs else _findings(new, old, shared=True),
        },
        "versions": _differences(old.environment.versions, new.environment.versions),
        "settings": _differences(words.settings(old), words.settings(new)),
        "notes": _notes(old, new, same_work, bool(other_jobs)),
    }
    values: dict[str, Any] = encode(result)
    return values


def why_no_gate(report: Report) -> str | None:
    """Return why this fit's speed cannot be judged, as the rest of a sentence about it."""
    if report.steps <= 0:
        return "has no finished step"
    if report.out_of_memory is not None:
        return "ran out of memory"
    if report.samples_per_s is None:
        return "has no throughput figure"
    return None


def _fall_pct(speedup: float | None) -> float | None:
    """Return the fall in speed, rounded so that a fall of exactly the limit passes."""
    return None if speedup is None else round(100 * (1 - speedup), 9)


def _side(report: Report) -> dict[str, Any]:
    return {key: getattr(report, key) for key in _KEYS_OF_A_SIDE}


def _findings(report: Report, other: Report, *, shared: bool) -> list[Finding]:
    """Return the findings of `report` that `other` has too if `shared`, and else the rest."""
    others = {finding.id for finding in other.findings}
    return [finding for finding in report.findings if (finding.id in others) == shared]


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: {"before": old.get(name), "after": new.get(name)}
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    }


def _notes(old: Report, new: Report, same_work: bool, other_jobs: bool) -> list[str]:
    """Return what a reader must know to take the figures rightly."""
    notes = []
    if old == new:
        notes.append("Both sides are the same fit: a log folder stands for its latest one.")
    for name, report in (("before", old), ("after", new)):
        if not report.complete:
            notes.append(f"The fit {name} is incomplete: it is still running, or ended early.")
        if report.input_wait_is_lower_bound:
            notes.append(f"The input wait {name} is at least that: the input slowed compute too.")
        if report.verdict == "too_short" and report.samples_per_s is not None:
            notes.append(f"The fit {name} has too few steps for a reliable throughput.")
    if not same_work and not other_jobs:
        notes.append("The fits differ in length, so compare samples per second, not the totals.")
    elif old.steps != new.steps and not other_jobs:
        notes.append(
            "Both fits went over the same samples, in batches of different sizes. "
            "So the totals are the fair measure, and the times per step are not."
        )
    if old.workers or new.workers:
        notes.append("Where a fit has several workers, its figures are those of the first.")
    return notes
