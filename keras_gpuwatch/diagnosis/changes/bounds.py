"""The largest share of a fit that each kind of fix could save. What was not measured counts in.

Each function takes the report, and validation's share of a full epoch.
"""

from keras_gpuwatch.diagnosis.facts import working_s
from keras_gpuwatch.diagnosis.input_stats import input_stats
from keras_gpuwatch.record.report import Report


def input_wait(report: Report, validation_share: float) -> float:
    """Count training's wait, and validation, whose data may pass through the same code."""
    stats = input_stats(report)
    if stats is None or stats.takes or report.input_wait_is_lower_bound:
        return 1.0
    return max(stats.share, stats.wait_s / working_s(report)) + validation_share


def validation(report: Report, validation_share: float) -> float:
    return validation_share


def steps(report: Report, validation_share: float) -> float:
    """Count all but the wait for a loader. Handing over arrays is a part of starting a step."""
    stats = input_stats(report)
    if stats is None or stats.loader.in_memory or stats.loader.overlapped:
        return 1.0
    return 1 - stats.share * (1 - validation_share)


def callbacks(report: Report, validation_share: float) -> float:
    if report.time_s.callbacks is None:
        return 1.0
    return report.time_s.callbacks / working_s(report)


def everything(report: Report, validation_share: float) -> float:
    return 1.0
