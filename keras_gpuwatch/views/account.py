"""The blocks of a script's account: where all of its time went."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.rules.calls import calling_in_callback, compiling_again
from keras_gpuwatch.record.account import Account, CallTotals
from keras_gpuwatch.record.report import Finding
from keras_gpuwatch.views import blocks, summary, words

_LINES_SHOWN = 6


class TimeRow(NamedTuple):
    """One row of the account's table."""

    label: str
    seconds: float
    share: float  # of the script
    is_part: bool = False  # whether its time is also in a row above
    remark: str = ""


def section(
    account: Account, shown: Collection[tuple[str, object]], most_findings: int | None = None
) -> blocks.Section:
    """Return the account. `shown` has the id and place of each finding that a fit has given."""
    lines = []
    for row in rows(account):
        label = f"  {row.label}" if row.is_part else row.label
        figures = words.duration(row.seconds), words.percent(row.share)
        lines.append(blocks.Line((label, *figures, row.remark)))
    new = [
        summary.card(finding)
        for finding in findings(account)
        if (finding.id, finding.evidence["place"]) not in shown
    ]
    remarks = [blocks.Row("Note", note, is_minor=True) for note in notes(account)]
    title = f"The whole script: {account.script}, {words.duration(account.total_s)}"
    return blocks.Section(title, [blocks.Table((), lines), *new[:most_findings], *remarks])


def rows(account: Account) -> list[TimeRow]:
    """Return the parts of the script's time.

    The costliest lines come in the script's order, and the rest share a row.
    """

    def row(label: str, seconds: float, is_part: bool = False, remark: str = "") -> TimeRow:
        return TimeRow(label, seconds, words.share_of(seconds, account.total_s), is_part, remark)

    costliest = sorted(account.calls, key=lambda calls: -calls.total_s)[:_LINES_SHOWN]
    outer = [calls for calls in account.calls if calls.inside is None]
    found = [row("Before the first Keras call", account.before_s)]
    for calls in (calls for calls in outer if calls in costliest):
        remark = f"{words.duration(calls.compile_s)} of it compiling"
        compiles = _is_much(account, calls.compile_s or 0.0, 0.01)
        found.append(row(_label(calls), calls.total_s, remark=remark if compiles else ""))
        for inner in costliest:
            if inner.inside == calls.place:
                found.append(row(f"of that, {_label(inner)}", inner.total_s, is_part=True))
    if others := [calls for calls in outer if calls not in costliest]:
        label = f"Calls from {_counted(len(others), 'other line')}"
        found.append(row(label, sum(calls.total_s for calls in others)))
    if sum(calls.count for calls in outer) > 1:
        found.append(row("Between the calls", account.between_s))
    return [*found, row("After the last call", account.after_s)]


def notes(account: Account) -> list[str]:
    """Return what a reader must know of the rows, and of the summaries that were not printed."""
    found = []
    if sum(row.seconds for row in rows(account) if not row.is_part) > 1.05 * account.total_s:
        found.append("Calls ran on several threads at once, so the shares add up to over 100%.")
    for calls in account.calls:
        if calls.later_findings and _is_much(account, calls.total_s):
            later = (
                f"`{finding_id}` ({_counted(count, 'call')})"
                for finding_id, count in calls.later_findings.items()
            )
            found.append(
                f"Later calls at {calls.place} had findings that the first did not: "
                f"{', '.join(later)}. Each has its own report in TensorBoard."
            )
    return found


def findings(account: Account) -> list[Finding]:
    """Return the findings on how the script calls Keras, costliest first, with shares of it."""

    def share(seconds: float) -> str:
        return f"{words.percent(words.share_of(seconds, account.total_s))} of the script"

    causes = [
        cause
        for calls in account.calls
        for cause in (
            *compiling_again(calls, share(calls.compiled_again_s)),
            *calling_in_callback(calls, share(calls.total_s)),
        )
        if _is_much(account, cause.seconds)
    ]
    return [
        Finding(
            cause.id,
            "warning" if _is_much(account, cause.seconds, thresholds.WARNING_SHARE) else "info",
            cause.summary,
            cause.advice.text,
            dict(cause.evidence),
            time_lost_s=cause.seconds,
        )
        for cause in sorted(causes, key=lambda cause: -cause.seconds)
    ]


def keys(shown: Iterable[Finding]) -> set[tuple[str, object]]:
    """Return the id and place of each finding, by which `section` knows it as shown."""
    return {(finding.id, finding.evidence.get("place")) for finding in shown}


def _label(calls: CallTotals) -> str:
    what = "a watched loop" if calls.kind == "loop" else calls.kind
    times = f", {calls.count:,} times" if calls.count > 1 else ""
    where = f", in the callback {calls.callback}" if calls.callback else ""
    return f"{what} at {calls.place}{times}{where}"


def _counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def _is_much(account: Account, seconds: float, share: float = thresholds.MENTION_SHARE) -> bool:
    return seconds >= share * account.total_s
