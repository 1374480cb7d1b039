"""The page's findings: what to change, and which change to make first."""

import json

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.facts import reading, used_gpus
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.views import words
from keras_gpuwatch.views.markup import Html, folded, join, note, prose, section, table, tag


def mood(report: Report) -> str:
    """The verdict's colour: "good" only where the fit was measured in full and needs nothing."""
    severities = {finding.severity for finding in report.findings}
    if "critical" in severities:
        return "critical"
    if (
        "warning" in severities
        or report.ended_early
        or report.verdict in ("input_bound", "overhead_bound")
    ):
        return "warning"
    measured = report.verdict == "compute_bound" and report.input_wait_share is not None
    busy = (reading(gpu, "utilization_pct") for gpu in used_gpus(report))
    idles = any(stat and stat.mean < thresholds.BUSY_PCT for stat in busy)
    return "good" if measured and report.complete and not idles else "info"


def findings_section(report: Report) -> Html:
    inside = join(*map(note, filter(None, [words.look_inside(report), words.judged_by(report)])))
    if not report.findings:
        found = (
            "Nothing stands out, as far as we looked." if mood(report) == "good" else "No findings."
        )
        return section("What to change", tag("p", found), inside)
    first = _first_to_fix(report)
    ordered = sorted(report.findings, key=lambda finding: finding is not first)
    return section(
        "What to change", *(_card(finding, finding is first) for finding in ordered), inside
    )


def trials_section(report: Report) -> Html | None:
    if report.trials is None:
        return None
    rows = [
        (
            trial.id,
            trial.outcome,
            words.trial_result(trial) if trial.speedup is not None else "",
            join(prose(trial.change), note(trial.note) if trial.note else None),
            prose(trial.changes_training or ""),
        )
        for trial in (*report.trials.trials, *filter(None, [report.trials.best]))
    ]
    header = ("Trial", "Outcome", "Speed-up (95% interval)", "Change", "Changes training")
    return section("Measured by keras-gpuwatch try", table(header, rows))


def _first_to_fix(report: Report) -> Finding | None:
    """The gravest cause. `input_bound` ranks highest, but is the symptom that the verdict gave."""
    serious = [finding for finding in report.findings if finding.severity != "info"]
    return min(
        serious,
        key=lambda finding: (
            finding.id != "out_of_memory",
            finding.id == "input_bound",
            finding.severity != "critical",
        ),
        default=None,
    )


def _card(finding: Finding, first: bool) -> Html:
    gain = words.finding_gain(finding)
    evidence = [(key, _evidence(value)) for key, value in finding.evidence.items()]
    return tag(
        f"article.finding.{finding.severity}{'.first' if first else ''}",
        tag(
            "div.what",
            tag("p.start", "Start here") if first else None,
            tag("p.summary", prose(words.finding_summary(finding))),
            tag("p.fix", tag("b", "Fix: "), prose(finding.fix)),
            note(
                f"To measure it: `keras-gpuwatch try --only {finding.trial} -- python YOUR_SCRIPT`"
            )
            if finding.trial and finding.speedup_basis != "measured"
            else None,
            folded(
                f"{finding.severity} · {finding.id}",
                table((), evidence) if evidence else note("No further evidence."),
                key=finding.id,
            ),
        ),
        tag("div.gain", gain, title="The whole fit, without first compilation") if gain else None,
    )


def _evidence(value: object) -> str:
    if value is None:
        return words.UNAVAILABLE
    if isinstance(value, float):
        return words.number(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
