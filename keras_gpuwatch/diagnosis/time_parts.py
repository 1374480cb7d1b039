"""The one account of a call's time. The bar, the headline and the findings all read this."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import PartId

# In these the model stands still, and no result depends on their length.
AVOIDABLE: tuple[PartId, ...] = ("input_wait", "callbacks", "recompile", "between_epochs", "stalls")


def time_parts(report: Report) -> dict[PartId, float | None]:
    """Return the seconds of each part. They add up to the call's total.

    A part that was not measured is None, and its time is inside "other".
    """
    time, detail = report.time_s, report.time_detail
    between_s = detail.between_epochs_s
    unfinished_s = detail.unfinished_step_s or 0.0
    stalls_s = min(detail.iterator_stalls_s or 0.0, between_s or 0.0)
    if between_s is not None:
        between_s -= stalls_s
    if between_s and detail.epochs < 2:  # a single epoch has no gap
        if not report.complete and detail.unfinished_step_s is None:  # stored before 0.4.0
            unfinished_s = between_s
        between_s = 0.0

    other_s = time.other
    if other_s is not None:
        named_s = (between_s or 0.0) + stalls_s + unfinished_s + (detail.setup_s or 0.0)
        other_s = max(other_s - named_s, 0.0)

    validation_s = time.validation
    if validation_s and detail.validation:
        in_validation_s = min(detail.validation.stalls_s or 0.0, validation_s)
        validation_s -= in_validation_s
        stalls_s += in_validation_s

    return {
        "input_wait": time.input_wait,
        "compute": time.compute,
        "callbacks": time.callbacks,
        "validation": validation_s,
        "compile": time.compile,
        "recompile": time.recompile,
        "between_epochs": between_s,
        "stalls": None if between_s is None and not stalls_s else stalls_s,
        "unfinished_step": unfinished_s,
        "setup": detail.setup_s,
        "watcher": time.watcher,
        "other": other_s,
    }


def part_s(report: Report, part: PartId) -> float:
    """Return one part's seconds so far, or 0 where it was not measured."""
    return time_parts(report)[part] or 0.0


def recurring_stalls_s(report: Report) -> float:
    """Return the time of TensorFlow's stalls, unless they were so few that they are bad luck."""
    detail = report.time_detail
    validation = report.time_detail.validation
    chances = detail.iterator_stalls or 0
    if validation and validation.stalls_s:
        chances += validation.runs
    if chances >= thresholds.LEAST_STALLS:
        return part_s(report, "stalls")
    return 0.0
