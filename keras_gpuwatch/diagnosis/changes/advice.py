"""A proposal's result, and the wording that proposals share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_gpuwatch.diagnosis.facts import at, in_mib
from keras_gpuwatch.diagnosis.input_stats import InputStats
from keras_gpuwatch.record.changes import Change
from keras_gpuwatch.record.report import Report


class Refused(Exception):
    """A change cannot apply, or would not be safe. The message is a clause that says why."""


@dataclass(frozen=True)
class Advice:
    """One way to make a change, in words and as typed values.

    Followed to the letter, it leaves training as it was, or its text says what changes.
    """

    text: str
    trial: str | None = None  # the id under which `try` measures it
    settings: Mapping[str, Any] = field(default_factory=dict)  # the same, for a program
    changes: tuple[Change, ...] = ()  # none where only the user can make the edit


def unless_refused(propose: Callable[..., Any], *arguments: Any) -> Advice | None:
    """Return the first way that a proposal gives, or None if it refuses."""
    try:
        proposed = propose(*arguments)
    except Refused:
        return None
    return proposed if isinstance(proposed, Advice) else proposed[0]


def variable_of(stats: InputStats) -> str | None:
    """Return the user's name for that data, if it is one that can be assigned to."""
    source = stats.report.source
    name = source.data if stats.data == "training" else source.validation
    return name if name and all(part.isidentifier() for part in name.split(".")) else None


def the_call(report: Report) -> str:
    """Name the call, as in "`fit` (train.py:41)", or else the library that makes it."""
    source = report.source
    name = f"your call to `{source.library}`" if source.library else f"`{report.kind}`"
    return f"{name}{at(source.place)}"


def before_fit(stats: InputStats, code: str) -> str:
    return f"Before {the_call(stats.report)}, write `{code}`."


def append_to_data(stats: InputStats, code: str, first: str | None = None) -> str:
    """Say how to add `code` at a pipeline's end, with the statements in `first` before it."""
    if name := variable_of(stats):
        assignment = f"{name} = {name}{code}"
        return before_fit(stats, f"{first}; {assignment}" if first else assignment)
    what = "validation dataset" if stats.data == "validation" else "dataset"
    where = f"to the {what} that you pass to {the_call(stats.report)}"
    if first:
        return f"Write `{first}`, and append `{code}` {where}."
    return f"Append `{code}` {where}."


def room(report: Report, mib: float | None, on_disk: bool = False) -> str:
    """Say what keeping that much takes, what is free, and when it pays."""
    if on_disk:
        where = "on disk until the run ends"
        free_mib = report.look.free_disk_mib if report.look else None
    else:
        where = "in memory"
        free_mib = report.inputs.load.free_memory_mib if report.inputs.load else None
    text = f"It holds {in_mib(mib) if mib else 'all of that data'} {where}"
    if free_mib:
        text += f", where {in_mib(free_mib)} is free"
    return f"{text}, and pays from the second epoch."


def require_arguments_of_fit(report: Report) -> None:
    """Refuse if a library calls `fit`, and hands it none of the user's arguments."""
    if not report.source.passes_arguments:
        raise Refused(f"`{report.source.library}` calls `fit`, and only it can pass that argument")
