"""The sentence that leads a fit's views, and says what limits it."""

from keras_gpuwatch.diagnosis.diagnose import largest_overhead
from keras_gpuwatch.diagnosis.facts import is_on_gpu
from keras_gpuwatch.diagnosis.input_stats import input_stats
from keras_gpuwatch.diagnosis.time_parts import part_s
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.views.words import at_least, call, percent, share_of

_DOING = {"fit": "Training", "evaluate": "Evaluation", "predict": "Prediction"}
_OVERHEADS = {
    "slow_callback": "callbacks take",
    "validation_heavy": "validation takes",
    "recompiling": "compiling again takes",
    "short_epochs": "the gaps between epochs take",
    "iterator_stall": "TensorFlow's stalls take",
}


def verdict_sentence(report: Report) -> str:
    """Say in one plain sentence what limits the fit. Its shares are of the whole fit."""
    if not report.ended_early:
        return _limit_sentence(report)
    error = f" with {report.ended_by}" if report.ended_by else ""
    ended = f"The {call(report)} ended early{error}, after {report.steps:,} steps."
    if not report.ended_by and report.out_of_memory is None:
        ended += " The reason was not recorded."
    is_slow = report.verdict in ("input_bound", "overhead_bound")
    return f"{ended} {_limit_sentence(report)}" if is_slow else ended


def _limit_sentence(report: Report) -> str:
    """Say what limits the call, or why that cannot be said."""
    if any(finding.id == "short_calls" for finding in report.findings):
        return "The time goes to many short calls, each with its own set-up."
    if report.step_ms.total is None and report.steps > 0 and not _could_be_warming_up(report):
        return "Steps were not timed: use GPUWatch or StepTimer to get a verdict."
    if (straggler := _straggler_sentence(report)) is not None:
        return straggler
    if report.verdict == "too_short":
        return "Too few steps for a verdict: it takes 10 after the first."
    if report.verdict == "overhead_bound":
        return _overhead_sentence(report)
    if report.verdict == "input_bound":
        return _starved_sentence(report)
    return _compute_sentence(report)


def _starved_sentence(report: Report) -> str:
    """Return the headline of an `input_bound` call."""
    who = "the GPU" if is_on_gpu(report) else "the model"
    starved = f"{_DOING[report.kind]} is starved for input: {who} waits for data"
    if report.trials:  # a fit that was cut short has other shares than the real one
        return f"{starved}."
    if report.input_wait_is_lower_bound:
        return f"{starved} {_waited(report)}, and the input slows its steps too."
    if report.time_s.input_wait is None:
        return f"{starved}."
    return f"{starved} {_waited(report)}."


def _compute_sentence(report: Report) -> str:
    """Return the headline of a `compute_bound` call."""
    if report.time_s.input_wait is None:
        return "The time goes to the steps themselves; how much of it is input wait is unavailable."
    pace = _what_sets_the_pace(report)
    stats = input_stats(report)
    if stats and stats.waits_only_at_first:
        return (
            f"After the first epoch, the {pace}. Input wait is {_waited(report)}, "
            "and is highest in that epoch, as when a cache fills."
        )
    the = "The" if report.complete else "As far as it has got, the"
    return f"{the} {pace}: input wait is {_waited(report)}."


def _what_sets_the_pace(report: Report) -> str:
    """Return a clause on the steps. They are the model's own work unless a finding disagrees."""
    in_steps = [finding for finding in report.findings if finding.part == "compute"]
    if any(finding.id == "eager_step" for finding in in_steps):
        return "steps, which run eagerly without being compiled, set the pace"
    if any(finding.severity != "info" for finding in in_steps):
        return "steps, in which some time is lost, set the pace"
    return "model's own work sets the pace"


def _waited(report: Report) -> str:
    """Return the input wait's share, such as "at least 40% of the fit"."""
    return at_least(report) + _of_whole(report, report.time_s.input_wait or 0.0)


def _of_whole(report: Report, seconds: float) -> str:
    """Return a share for the headline, which after `try` says that the fit was cut short."""
    whole = "the short fit that was measured" if report.trials else f"the {call(report)}"
    return f"{percent(share_of(seconds, report.time_s.total))} of {whole}"


def _could_be_warming_up(report: Report) -> bool:
    """Whether the steps are being timed.

    A timed fit has no steady-state step yet while it has only compiled or been profiled.
    """
    return report.time_s.compile is not None


def _straggler_sentence(report: Report) -> str | None:
    """Name the worker that holds up the rest, if any does.

    A merged report has the slow worker's verdict but the first worker's figures.
    """
    for finding in report.findings:
        worker = finding.evidence.get("worker")
        if finding.id == "straggler" and type(worker) is int:
            waits = finding.evidence.get("cause") == "input_wait"
            why = "it waits for its input" if waits else "its callbacks are slow"
            return f"Worker {worker} holds up the others: {why}."
    return None


def _overhead_sentence(report: Report) -> str:
    """Return the headline of an `overhead_bound` call."""
    cause, part, _ = largest_overhead(report)
    slowed = f"{_DOING[report.kind]} is slowed by"
    if cause == "eager_step":
        return f"{slowed} running each step eagerly, without compiling it."
    if cause == "small_steps":
        return "The steps are so small that the cost of starting each one sets the pace."
    if (seconds := part_s(report, part)) <= 0:
        return f"{slowed} overhead around the model's work."
    return f"{slowed} overhead: {_OVERHEADS[cause]} {_of_whole(report, seconds)}."
