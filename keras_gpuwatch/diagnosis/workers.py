"""Merges the reports of a distributed fit, and finds the worker that holds up the rest."""

from collections.abc import Sequence
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, findings, ranked
from keras_gpuwatch.record.report import Finding, Report, WorkerSummary


def merge_workers(reports: Sequence[Report]) -> Report:
    """Return the first worker's report, with a row per worker and any straggler.

    Where one worker holds up the rest, its verdict and findings are those of the whole job.
    """
    if len(reports) == 1:
        return reports[0]
    reports = sorted(reports, key=lambda report: report.worker)
    chief = reports[0]
    merged = replace(
        chief,
        complete=all(report.complete for report in reports),
        captures=tuple(capture for report in reports for capture in report.captures),
        workers=tuple(_summary(report) for report in reports),
    )
    slowest = max(reports, key=_own_delay_ms)
    finding = _straggler(slowest, reports)
    if finding is None:
        return replace(merged, findings=ranked([*chief.findings, *_hidden_straggler(reports)]))
    causes = [
        replace(cause, summary=f"Worker {slowest.worker}: {cause.summary}")
        for cause in slowest.findings
    ]
    return replace(merged, verdict=slowest.verdict, findings=(finding, *causes))


def _summary(report: Report) -> WorkerSummary:
    return WorkerSummary(
        worker=report.worker,
        complete=report.complete,
        steps=report.steps,
        step_ms=report.step_ms,
        samples_per_s=report.samples_per_s,
        host_name=report.environment.host_name,
        device=report.devices.summary,
    )


def _own_delay_ms(report: Report) -> float:
    """Return the time per step outside the synchronised step, which others see as compute."""
    return (report.step_ms.input_wait or 0.0) + (report.step_ms.other or 0.0)


def _straggler(slowest: Report, reports: Sequence[Report]) -> Finding | None:
    """Return a finding if the slowest worker's own delay is well above a typical worker's."""
    step = slowest.step_ms
    others = [
        report
        for report in reports
        if report is not slowest and report.step_ms.input_wait is not None
    ]
    if not step.total or step.input_wait is None or not others:
        return None
    typical = sorted(others, key=_own_delay_ms)[(len(others) - 1) // 2]
    extra_ms = _own_delay_ms(slowest) - _own_delay_ms(typical)
    if extra_ms < thresholds.STRAGGLER_SHARE * step.total:
        return None
    for_input = step.input_wait - (typical.step_ms.input_wait or 0.0) >= extra_ms / 2
    why = "waiting for its input" if for_input else "in its callbacks"
    cause = Cause(
        "straggler",
        f"Worker {slowest.worker} holds up the rest: it spends {extra_ms:.1f} ms more per step "
        f"{why}. The other workers see that delay as compute.",
        Advice(f"Apply worker {slowest.worker}'s findings, and compare its host with the others."),
        extra_ms * slowest.steps / 1000,
        Cost.FAULT,
        evidence={
            "worker": slowest.worker,
            "host_name": slowest.environment.host_name,
            "cause": "input_wait" if for_input else "callbacks",
            "extra_ms": extra_ms,
        },
    )
    return findings(slowest, [cause])[0]


def _hidden_straggler(reports: Sequence[Report]) -> list[Finding]:
    """Return a remark where all workers wait for input.

    TensorFlow's workers agree inside the fetch on whether data remains, so all wait alike.
    """
    share = min(report.input_wait_share or 0.0 for report in reports)
    chief = reports[0]
    if chief.environment.settings.backend != "tensorflow" or share < thresholds.STARVED:
        return []
    return [
        Finding(
            "straggler",
            "info",
            "All workers wait about equally for input. With a finite dataset TensorFlow makes "
            "them wait for each other inside the fetch, which hides whether one is the cause.",
            "To tell them apart, `repeat()` the dataset, and pass its length as `steps_per_epoch`.",
            {"worker": None, "least_input_wait_share": share},
        )
    ]
