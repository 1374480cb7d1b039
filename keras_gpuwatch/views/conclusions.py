"""What a report comes to. The terminal, the tab, the file and `compare` all take it from here."""

from dataclasses import dataclass, replace

from keras_gpuwatch import __version__
from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.facts import reading, used_gpus
from keras_gpuwatch.diagnosis.overruled import as_tried, trial_against
from keras_gpuwatch.diagnosis.today import is_judged_anew, judged_today, stored_by
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.views import words
from keras_gpuwatch.views.blocks import Mood
from keras_gpuwatch.views.headline import verdict_sentence
from keras_gpuwatch.views.state import State, state_of


@dataclass(frozen=True)
class Conclusions:
    """A report as it is shown: judged by today's rules, with its state and where to start."""

    report: Report  # with today's verdict, and with its findings in the order to show them
    stored: Report | None  # as an earlier release judged it
    state: State
    start: Finding | None  # the one to fix first; none where `try` has made a plan
    symptom: Finding | None  # the wait for input, where another finding has its cause

    @property
    def headline(self) -> str:
        """The sentence that leads every view: why the call stands still, or its verdict."""
        report = self.report
        call = words.call(self.report)
        if self.state.phase == "Killed":
            return (
                f"The {call} stopped reporting after {report.steps:,} steps: "
                "its process was killed, or is frozen."
            )
        if self.state.phase == "Stalled":
            waited = words.duration(self.state.waited_s)
            stalled = f"No step has finished for {waited}, though the {call} is still running."
            if report.standstill is not None and report.standstill.place:
                return f"{stalled} It stands at {report.standstill.place}."
            return f"{stalled} A callback, the input or compiling is holding it up."
        return verdict_sentence(report)

    @property
    def mood(self) -> Mood:
        """The headline's colour. It is "good" only for a fully measured fit that needs nothing."""
        report = self.report
        severities = {finding.severity for finding in report.findings}
        if "critical" in severities:
            return "critical"
        is_slow = report.verdict in ("input_bound", "overhead_bound")
        if "warning" in severities or is_slow or report.ended_early or self.state.waited_s:
            return "warning"
        measured = report.verdict == "compute_bound" and report.input_wait_share is not None
        busy = (reading(gpu, "utilization_pct") for gpu in used_gpus(report))
        idles = any(stat and stat.mean < thresholds.BUSY_PCT for stat in busy)
        if measured and report.complete and not idles:
            return "good"
        return "info"

    @property
    def judged_by(self) -> str | None:
        """A note on whose judgement this is, where another release stored the report."""
        version = stored_by(self.report)
        if self.stored is None:
            if version == __version__:
                return None
            return f"These findings are those that keras-gpuwatch {version} stored."
        found = ", ".join(finding.id for finding in self.stored.findings) or "none"
        return (
            f"This is today's judgement of the readings that keras-gpuwatch {version} stored. "
            f"Its own verdict was {self.stored.verdict}, and its findings were: {found}."
        )

    @property
    def first(self) -> Finding | None:
        return self.start or next(iter(self.report.findings), None)

    def is_overruled(self, finding: Finding) -> bool:
        return trial_against(self.report, finding) is not None


def conclude(stored: Report, state: State | None = None) -> Conclusions:
    """Judge a stored report by today's rules, and put its findings in the order to show them."""
    report = judged_today(stored)
    state = state or state_of(stored)
    findings = [as_tried(report, finding) for finding in report.findings]
    symptom = _put_symptom_after_cause(findings)
    start = _first_to_fix(report, [finding for finding in findings if finding is not symptom])
    has_ended = state.phase in ("Ended early", "Killed")
    report = replace(report, findings=tuple(findings), ended_early=has_ended)
    return Conclusions(report, stored if is_judged_anew(stored) else None, state, start, symptom)


def _put_symptom_after_cause(findings: list[Finding]) -> Finding | None:
    """Move the wait for input behind the finding that has its cause, if any does, and return it."""
    symptom = next((finding for finding in findings if finding.id == "input_bound"), None)
    if symptom is None:
        return None
    cause_id = symptom.evidence.get("explained_by")
    cause = next((finding for finding in findings if finding.id == cause_id), None)
    if cause is None or cause is symptom or cause.severity == "info":
        return None
    findings.remove(symptom)
    # One loss has one gain, and it belongs with the fix.
    symptom = replace(symptom, speedup=None, speedup_basis=None)
    findings.insert(findings.index(cause) + 1, symptom)
    return symptom


def _first_to_fix(report: Report, findings: list[Finding]) -> Finding | None:
    """Return the gravest finding whose fix has not lost a trial, unless `try` has a plan."""
    if report.trials is not None and report.trials.best is not None:
        return None
    for finding in findings:
        if finding.severity != "info" and not trial_against(report, finding):
            return finding
    return None
