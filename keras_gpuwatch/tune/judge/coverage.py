"""Accounts for each changed file and line: it ran or was read, or it is not covered."""

import ast
import os
from collections.abc import Iterator

from keras_gpuwatch.tune.observe.edit import SIDES, ChangedFile, Edit, Side
from keras_gpuwatch.tune.observe.marks import Event, Mark
from keras_gpuwatch.tune.observe.statements import (
    Statement,
    called_name,
    changed_statements,
    only_logs,
    own_nodes,
    statements_of,
)
from keras_gpuwatch.tune.observe.trace import Trace

_PROSE = (".md", ".rst", ".gitignore", "LICENSE")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_KERAS_RESULTS = ("fit", "evaluate", "predict", "history")
_SHOWN_CHARACTERS = 60

_LEAVE_OUT = "Leave that out of the edit"
_GAPS = {
    "unrun": f"did not run, so what it does is not known. {_LEAVE_OUT}, or verify a command that "
    "runs it before the script's last Keras call.",
    "one_way": "went only one way here, and may go the other way in a full run. "
    f"{_LEAVE_OUT}, or compare two full runs.",
    "result": "uses what a fit has learnt to prepare a later fit, and the fits were cut short "
    f"here. {_LEAVE_OUT}, or compare two full runs.",
}


def not_covered(edit: Edit, before: Trace, after: Trace) -> list[str]:
    """Return a sentence for each part of the edit that the two runs say nothing about."""
    traces: dict[Side, Trace] = {"before": before, "after": after}
    sentences = []
    for file in edit:
        is_read = {side: Mark(file.path, "read") in traces[side].marks for side in SIDES}
        if not file.is_tracked and not any(is_read.values()):
            continue
        if why := _gap_in_file(file, is_read, traces):
            sentences.append(f"{file.name} {why}")
        elif file.is_python:
            sentences += _gaps_in_code(file, traces)
    return sentences


def _gap_in_file(
    file: ChangedFile, is_read: dict[Side, bool], traces: dict[Side, Trace]
) -> str | None:
    """Return the rest of a sentence on why the file as a whole is not covered, if it is not."""
    is_output = all(Mark(file.path, "rewritten") in trace.marks for trace in traces.values())
    if is_output and not any(is_read.values()):
        return None
    if file.obstacle:
        return f"has changed, and both versions ran with it as it is now: {file.obstacle}."
    if file.before is None and is_read["before"]:
        return (
            "is read by both versions, but its earlier version is not on record. If it is no part "
            "of the edit, commit it."
        )
    if any(is_read.values()) or os.path.basename(file.path).endswith(_PROSE):
        return None
    if file.is_python and not any(changed_statements(file).values()):
        return None
    return (
        "has changed, but the script's Python did not read it up to its last Keras call. If it is "
        "no part of the edit, commit it."
    )


def _gaps_in_code(file: ChangedFile, traces: dict[Side, Trace]) -> list[str]:
    """Return a sentence for each run of statements with one gap. A line's two sides share one."""
    sentences: dict[tuple[int, str], str] = {}
    for side in reversed(SIDES):
        for gap, (first, *others) in _neighbours(_gaps(file, side, traces[side])):
            line = getattr(first.node, "pattern", first.node).lineno
            text = file.source(side).split("\n")[line - 1].strip()
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[:_SHOWN_CHARACTERS]}..."
            more = f", with the {len(others)} after it," if others else ""
            sentence = f"{file.place(side, line)} (`{text}`){more} {_GAPS[gap]}"
            sentences.setdefault((line, gap), sentence)
    return list(sentences.values())


def _neighbours(gaps: Iterator[tuple[Statement, str]]) -> list[tuple[str, list[Statement]]]:
    """Group the statements that follow each other and have the same gap."""
    groups: list[tuple[str, list[Statement]]] = []
    expected = None
    for statement, gap in gaps:
        if (statement.number, gap) != expected:
            groups.append((gap, []))
        groups[-1][1].append(statement)
        expected = statement.number + 1, gap
    return groups


def _gaps(file: ChangedFile, side: Side, trace: Trace) -> Iterator[tuple[Statement, str]]:
    """Yield each changed statement that is not covered, with its key in `_GAPS`."""
    results = _names_of_results(file.source(side))
    for statement in changed_statements(file)[side]:
        marks: dict[Event, Mark] = {
            event: Mark(file.path, event, statement.number) for event in ("ran", "true", "false")
        }
        if only_logs(statement.node):
            continue
        if marks["ran"] not in trace.marks:
            yield statement, "unrun"
        elif marks["ran"] in trace.marks_between_fits and _decides_by(statement.node, results):
            yield statement, "result"
        elif isinstance(statement.node, ast.If):
            went = {event for event, mark in marks.items() if mark in trace.marks}
            if not _ways_to_see(statement.node) <= went:
                yield statement, "one_way"


def _ways_to_see(node: ast.If) -> set[Event]:
    """Return the ways that an `if` must be seen to go: both, if it has a threshold."""
    if any(isinstance(inner, _ORDERINGS) for inner in ast.walk(node.test)):
        return {"true", "false"}
    return {"true"}


def _names_of_results(source: str) -> set[str]:
    """Return the variables whose values come from what a Keras call returned."""
    statements = statements_of(ast.parse(source))
    names: set[str] = set()
    for statement in statements * 2:  # a loop may use a name above the line that sets it
        if isinstance(statement.node, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
            nodes = list(own_nodes(statement.node))
            if any(_is_result(node, names) for node in nodes):
                stored = (node for node in nodes if isinstance(node, ast.Name))
                names |= {node.id for node in stored if isinstance(node.ctx, ast.Store)}
    return names


def _is_result(node: ast.AST, names: set[str]) -> bool:
    if isinstance(node, ast.Name):
        return isinstance(node.ctx, ast.Load) and node.id in names
    return isinstance(node, ast.Attribute) and node.attr in _KERAS_RESULTS


def _decides_by(statement: ast.AST, results: set[str]) -> bool:
    """Whether it uses a fit's results. A Keras call does not count, since it is compared."""
    nodes = list(own_nodes(statement))
    if any(isinstance(node, ast.Call) and called_name(node) in _KERAS_RESULTS for node in nodes):
        return False
    return any(_is_result(node, results) for node in nodes)
