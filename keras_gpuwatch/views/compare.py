"""The blocks of two fits side by side."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_gpuwatch.diagnosis import next_steps
from keras_gpuwatch.diagnosis.sameness.reports import why_models_differ
from keras_gpuwatch.diagnosis.time_parts import time_parts
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.views import summary, words
from keras_gpuwatch.views.blocks import Bar, Bars, Block, Heading, Line, Mood, Row, Section, Table
from keras_gpuwatch.views.conclusions import Conclusions
from keras_gpuwatch.views.trials import training_sentence

_NOTABLE = 0.005  # of the step or the fit; a smaller change in one of its parts is not shown
_CLEAR_CHANGE = 1.05  # a smaller one gets no colour, and no cause
_FINDINGS = (("came", "New"), ("went", "Gone"), ("stayed", "Stayed"))


def comparison(
    before: Conclusions, after: Conclusions, names: Sequence[str], result: dict[str, Any]
) -> list[Block]:
    """Return the blocks for `result`, which is what `comparing.compare` gave for these fits."""
    old, new = before.report, after.report
    title = " against ".join(names)
    blocks: list[Block] = [Heading(title, _headline(result), _mood(result), command="compare")]
    if result["different_jobs"]:
        blocks.append(Row("Why", f"The sign of it is that {result['different_jobs']}."))
    else:
        blocks += [
            Row("Why", _largest_change(old, new, result)),
            Row("Differs", why_models_differ(old, new)),
            Row("Training", training_sentence(result["training"], result["why"])),
            Row("Next", _next_step(after, result)),
        ]
    blocks.append(Row("Gate", _gate_sentence(result)))
    blocks += [Row("Note", note, is_minor=True) for note in result["notes"]]
    blocks += [_bars(old, new, names), _figures(before, after)]
    if not result["different_jobs"]:
        blocks.append(_findings(result))
    return [*blocks, _differences(result)]


def _headline(result: dict[str, Any]) -> str:
    """Return the one gain that the comparison leads with."""
    if result["different_jobs"]:
        return "These are different jobs, so neither is a faster version of the other."
    if (speedup := result["whole_speedup"]) is None:
        return "The fits cannot be compared: one of them has no finished step."
    if not result["same_work"]:
        return f"Per sample, and without first compilation, the whole fit {_change(speedup)}."
    was, now = (words.duration(result[side]["time_s"]["total"]) for side in ("before", "after"))
    return f"The whole fit {_change(speedup)}: from {was} to {now}."


def _change(speedup: float) -> str:
    if abs(speedup - 1) < 0.005:
        return "takes the same time"
    if speedup > 1:
        return f"is {words.times(speedup)} as fast"
    return f"takes {words.times(1 / speedup)} as long"


def _mood(result: dict[str, Any]) -> Mood:
    speedup = result["whole_speedup"] or 1.0
    if result["passed"] is False:
        return "critical"
    if speedup < 1 / _CLEAR_CHANGE:
        return "warning"
    if speedup > _CLEAR_CHANGE and result["training"] == "identical":
        return "good"
    return "info"


def _largest_change(old: Report, new: Report, result: dict[str, Any]) -> str | None:
    """Name the part of the fit that did most to make it faster, or slower."""
    speedup = result["whole_speedup"] or 1.0
    if not result["same_work"] or 1 / _CLEAR_CHANGE < speedup < _CLEAR_CHANGE:
        return None
    was, now = time_parts(old), time_parts(new)
    saved_s = {
        part: was_s - now_s
        for part, was_s in was.items()
        if was_s is not None and (now_s := now[part]) is not None
    }
    direction = 1 if speedup > 1 else -1
    largest = max(saved_s, key=lambda part: direction * saved_s[part], default=None)
    if largest is None or direction * saved_s[largest] <= 0:
        return None
    times = f"from {words.duration(was[largest])} to {words.duration(now[largest])}"
    return f"The largest change is in {words.PART_NAMES[largest]}: {times}."


def _next_step(after: Conclusions, result: dict[str, Any]) -> str | None:
    if result["training"] == "unknown":
        verify = next_steps.verify_command(after.report)
        return f"{verify} can tell whether they train the same, by running both versions."
    if after.start is not None:
        return f"{after.start.summary} {after.start.fix}"
    return None


def _gate_sentence(result: dict[str, Any]) -> str | None:
    limit = result["max_slowdown_pct"]
    if result["passed"] is None:
        return None
    if result["passed"]:
        return f"Passed: neither the steps nor the whole fit got more than {limit:g}% slower."
    falls = {
        "in the steps": result["slowdown_pct"],
        "over the whole fit, without first compilation": result["whole_slowdown_pct"] or 0.0,
    }
    over = " and ".join(f"by {pct:.1f}% {where}" for where, pct in falls.items() if pct > limit)
    return f"FAILED: samples per second fell {over}. The limit is {limit:g}%."


def _bars(old: Report, new: Report, names: Sequence[str]) -> Bars:
    longest_s = max(old.time_s.total, new.time_s.total)
    bars = []
    for side, name, report in zip(("before", "after"), names, (old, new), strict=True):
        parts = summary.time_parts(report, longest_s)
        bars.append(Bar(f"{side}: {name}", words.duration(report.time_s.total), parts))
    return Bars(bars)


def _figures(before: Conclusions, after: Conclusions) -> Table:
    old, new = before.report, after.report
    lines = [
        Line(("Started", words.started(old), words.started(new), "")),
        Line(("State", before.state.phase, after.state.phase, "")),
        Line(("Verdict", old.verdict, new.verdict, "")),
        Line(("Steps", f"{old.steps:,}", f"{new.steps:,}", "")),
        _line("Whole fit", old.time_s.total, new.time_s.total, words.duration),
    ]
    least_s = _NOTABLE * min(old.time_s.total, new.time_s.total)
    was, now = time_parts(old), time_parts(new)
    for part, name in words.PART_NAMES.items():
        if was[part] or now[part]:
            lines.append(_line(f"  {name}", was[part], now[part], words.duration, least_s))
    lines.append(_line("Samples per second", old.samples_per_s, new.samples_per_s, words.number))
    least_ms = _NOTABLE * min(old.step_ms.total or 0.0, new.step_ms.total or 0.0)
    for key, old_ms in vars(old.step_ms).items():
        label = "Time per step" if key == "total" else f"  {key.replace('_', ' ')}"
        lines.append(_line(label, old_ms, getattr(new.step_ms, key), words.milliseconds, least_ms))
    return Table(("", "before", "after", "change"), lines)


def _line(
    label: str,
    old: float | None,
    new: float | None,
    form: Callable[[float | None], str],
    least: float = 0.0,
) -> Line:
    """Return two figures and their difference, by which the part that matters stands out."""
    change = ""
    if old is not None and new is not None and form(old) != form(new) and abs(new - old) >= least:
        change = ("+" if new > old else "-") + form(abs(new - old))
    return Line((label, form(old), form(new), change))


def _findings(result: dict[str, Any]) -> Section:
    rows = [
        Row(title, f"`{finding['id']}`: {finding['summary']}")
        for key, title in _FINDINGS
        for finding in result["findings"][key]
    ]
    return Section("Findings", rows or [Row("", "Neither has any.")])


def _differences(result: dict[str, Any]) -> Section:
    rows = []
    for name, sides in (result["versions"] | result["settings"]).items():
        was, now = (value or words.UNAVAILABLE for value in sides.values())
        rows.append(Row("", f"{name}: {was} -> {now}"))
    return Section("Versions and settings that differ", rows or [Row("", "None.")])
