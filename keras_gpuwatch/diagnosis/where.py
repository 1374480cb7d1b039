"""The sentences that show the place: the user's line, and the ops."""

from keras_gpuwatch.diagnosis.facts import at
from keras_gpuwatch.diagnosis.next_steps import command, program
from keras_gpuwatch.record.places import Activity, CostlyOp, SlowLine
from keras_gpuwatch.record.report import Report

_WORTH_NAMING = 0.15  # of the loss that a finding tells of
_LONGEST_TEXT = 90


def lines_of(report: Report, during: Activity, callback: str | None = None) -> list[SlowLine]:
    """Return the slow lines of one activity, costliest first."""
    return [
        line for line in report.slow_lines if (line.during, line.callback) == (during, callback)
    ]


def costliest_lines(lines: list[SlowLine], loss_s: float) -> str:
    """Return a sentence on those that explain much of a loss, after a space, or else ""."""
    named = [line for line in lines if (line.seconds or 0.0) >= _WORTH_NAMING * loss_s > 0][:2]
    if not named:
        return ""
    return f" Much of that time is in {' and in '.join(map(line_name, named))}."


def line_name(line: SlowLine) -> str:
    """Return a line with its place, such as "`x = warp(x)` (train.py:12)"."""
    if line.whole_function:
        return f"the plain Python of `{line.function}`{at(line.place)}"
    return code_at(line.text, line.function, line.place)


def code_at(text: str | None, function: str | None, place: str | None) -> str:
    """Return a line's text, or else its function, shortened and with its place."""
    code = (text or function or "?").replace("`", "'")
    if len(code) > _LONGEST_TEXT:
        code = f"{code[:_LONGEST_TEXT]}..."
    return f"`{code}`{at(place)}"


def op_name(op: CostlyOp) -> str:
    """Name an op, as in "`MatMul` on (32, 64) and (64, 10), from train.py:7"."""
    name = f"`{op.name}`"
    if op.shape:
        name += f" on {op.shape}"
    if op.place:
        name += f", from {op.place}"
    return name


def costliest_op(report: Report, owner: str | None) -> str:
    """Return a sentence on the costliest op of a row of the step, after a space, or else ""."""
    op = next((op for op in report.costly_ops if op.owner == owner), None)
    if op is None or op.share < _WORTH_NAMING:
        return ""
    return f" The costliest op there, with {op.share:.0%} of the step, is {op_name(op)}."


def trial_tells(report: Report, what: str) -> str:
    """Say that `try` measures `what`, for a remedy that nothing observed speaks for."""
    return f"{command(report, f'try {program(report)}')} measures {what}."
