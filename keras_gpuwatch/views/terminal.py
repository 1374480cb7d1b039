"""What is printed of a fit: its summary, and the lines that cannot wait for that."""

import textwrap
from collections.abc import Collection

from keras_gpuwatch.console import printable
from keras_gpuwatch.diagnosis import next_steps
from keras_gpuwatch.record.account import Account
from keras_gpuwatch.record.report import Capture, Finding, Report
from keras_gpuwatch.views import account as script
from keras_gpuwatch.views import summary as fit
from keras_gpuwatch.views import text, trials, words
from keras_gpuwatch.views.blocks import Block, Row
from keras_gpuwatch.views.conclusions import conclude
from keras_gpuwatch.views.headline import verdict_sentence
from keras_gpuwatch.views.state import State

_FINDINGS_SHOWN = 3
_CAPTURES_SHOWN = 3
_ALERT_AFTER_S = 1.5  # of steady steps; sooner, a finding may be a passing one


def summary(report: Report, every_finding: bool = False, state: State | None = None) -> str:
    """Return the summary that a fit ends with."""
    found = conclude(report, state)
    report = found.report
    if every_finding:
        shown = list(report.findings)
        others = []
    else:
        findings = fit.main_findings(found)
        shown, others = findings[:_FINDINGS_SHOWN], findings[_FINDINGS_SHOWN:]
    blocks: list[Block] = [
        fit.heading(found),
        *fit.cost(report),
        *fit.cards(found, shown),
        _others_row(others, report),
        fit.next_step(found),
        *fit.readings(found),
        *(_capture_row(capture, report) for capture in report.captures[:_CAPTURES_SHOWN]),
    ]
    if report.trials:
        blocks += [*trials.measurements(report), trials.plan(report)]
    return text.render([*blocks, fit.more(report)])


def findings_shown(report: Report) -> list[Finding]:
    """Return the findings that `summary` prints in full."""
    return fit.main_findings(conclude(report))[:_FINDINGS_SHOWN]


def _others_row(findings: list[Finding], report: Report) -> Row:
    if not findings:
        return Row("Also", None)
    ids = ", ".join(finding.id for finding in findings)
    return Row("Also", f"{ids}: see {_report_command(report)}")


def _report_command(report: Report) -> str:
    return next_steps.command(report, f"report {fit.log_dir_argument(report)}")


def _capture_row(capture: Capture, report: Report) -> Row:
    where = "the Profile tab"
    if capture.profiler == "torch":
        where = capture.path
    elif report.environment.in_notebook:
        where = next_steps.command(report, f"capture {next_steps.path_argument(capture.path)}")
    noun = "step" if capture.first_step == capture.last_step else "steps"
    return Row("Capture", f"{noun} {words.captured_steps(capture, '-')}: see {where}")


def as_markdown(report: Report) -> str:
    """Return the summary as an indented code block, inside which users' names are only text."""
    return textwrap.indent(summary(report, every_finding=True), "    ")


def one_line(report: Report) -> str:
    """Return a line for a call beside the fit, or nothing where there is nothing to change."""
    if (start := conclude(report).start) is None:
        return ""
    name = fit.call_name(report)
    return printable(f"keras-gpuwatch: {name}: {start.summary} See {report.run_dir}")


def script_account(account: Account, shown: Collection[tuple[str, object]] = ()) -> str:
    """Return a script's account, without the findings that have been `shown`."""
    return text.render([script.section(account, shown, _FINDINGS_SHOWN)])


def ended_early(report: Report) -> str:
    """Return what is said of a fit that raised: one line, unless it ran out of memory."""
    if report.out_of_memory is not None:
        return "\n" + summary(report)
    line = f"keras-gpuwatch: {verdict_sentence(report)}"
    if report.run_dir:
        line += f" For its report: {_report_command(report).strip('`')}"
    return printable(line)


def is_settled(report: Report) -> bool:
    """Whether a running fit has had enough steady steps for its findings to be told."""
    steady_s = report.time_detail.steady_steps * (report.step_ms.total or 0.0) / 1000
    return report.verdict != "too_short" and steady_s >= _ALERT_AFTER_S


def new_alerts(report: Report, announced: set[str]) -> list[str]:
    """Return a line for each critical finding that is not yet in `announced`, and add it there."""
    if not is_settled(report):
        return []
    lines = []
    for finding in report.findings:
        if finding.severity != "critical" or finding.id in announced:
            continue
        announced.add(finding.id)
        if finding.id == "standstill":  # `watch/notices.py` says that each time that it happens
            continue
        if finding.id == "input_bound":
            lines.append(finding.summary)
        else:
            lines.append(f"{finding.summary} {finding.fix}")
    return lines
