"""What a fix does to TensorFlow's stalls as it frees an iterator.

A stall lasts until tf.data's autotuner next wakes, and each of its sleeps is twice the one before.
The last epoch's training iterator outlives the fit, so it adds no stall.
"""

from collections.abc import Callable

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import model_is_on_cpu, working_s
from keras_gpuwatch.record.report import Report


def unstalled_s(report: Report) -> float:
    return max(working_s(report) - (report.time_detail.iterator_stalls_s or 0.0), 1e-9)


def remaining_s(report: Report, after_s: float, early_s: float) -> float:
    """What would be left of the stalls after epochs, if `unstalled_s` became `after_s`.

    `early_s` of the time that goes lies in the first epoch. As many epochs would stall, each until
    the wake after its new end. What the wakes do not explain shrinks with the epochs.
    """
    detail, compile_s = report.time_detail, report.time_s.compile or 0.0
    if not detail.iterator_stalls or not detail.iterator_stalls_s:
        return 0.0
    before, after = (unstalled_s(report) - early_s, compile_s + early_s), (after_s, compile_s)
    unexplained_s = detail.iterator_stalls_s - detail.iterator_stalls * _stall_s(report, *before)
    unexplained_s *= _sleep_s(report, *after) / _sleep_s(report, *before)
    return max(detail.iterator_stalls * _stall_s(report, *after) + unexplained_s, 0.0)


def hidden_s(report: Report, pauses_s: float) -> float:
    """A pause at the end of an epoch hides stalls: these return once `pauses_s` is gone."""
    epochs = report.time_detail.epochs
    if epochs < 2 or not _can_stall(report):
        return 0.0
    sleep_s = _sleep_s(report, unstalled_s(report) - pauses_s)
    hidden = 1 - (1 - min(pauses_s / epochs / sleep_s, 1.0)) ** 2  # short ones are most common
    return (epochs - 1) * thresholds.STALL_SHARE * sleep_s * hidden


def after_validation_s(report: Report, part_s: float) -> float:
    """The stalls after validation that come with `part_s` of its length."""
    detail = report.time_detail
    if detail.validation is None or not (stalls_s := detail.validation.stalls_s):
        return 0.0
    hooks_s = sum(callback.in_hooks_s("on_test_") for callback in detail.callbacks)
    length_s = (report.time_s.validation or 0.0) - stalls_s + hooks_s
    return stalls_s * part_s / max(length_s, part_s, 1e-9)


def _sleep_s(report: Report, even_s: float, early_s: float = 0.0) -> float:
    """The longest that a stall could be, on average over the epochs."""
    return _mean_at_ends(report, even_s, early_s, lambda age: min(age, thresholds.LONGEST_STALL_S))


def _stall_s(report: Report, even_s: float, early_s: float) -> float:
    return _mean_at_ends(report, even_s, early_s, _until_wake_s)


def _mean_at_ends(
    report: Report, even_s: float, early_s: float, at_age: Callable[[float], float]
) -> float:
    """Average over the freed iterators. All epochs share `even_s`; the first has `early_s` too."""
    epochs = max(report.time_detail.epochs, 1)
    epoch_s, later = max(even_s / epochs, 1e-9), max(epochs - 2, 0)
    return (at_age(epoch_s + early_s) + later * at_age(epoch_s)) / (1 + later)


def _until_wake_s(age_s: float) -> float:
    """The mean time to the autotuner's next wake, over iterators of about this age."""
    young_s, old_s = age_s / thresholds.EPOCH_SPREAD, age_s * thresholds.EPOCH_SPREAD
    return (_until_wake_integral(old_s) - _until_wake_integral(young_s)) / (old_s - young_s)


def _until_wake_integral(age_s: float) -> float:
    area, sleep_s = 0.0, thresholds.FIRST_SLEEP_S
    while age_s > sleep_s:
        area, age_s = area + sleep_s**2 / 2, age_s - sleep_s
        sleep_s = min(2 * sleep_s, thresholds.LONGEST_STALL_S)
    return area + age_s * (sleep_s - age_s / 2)


def _can_stall(report: Report) -> bool:
    """Whether an autotuned iterator is freed after each epoch, beside a model that is busy."""
    settings, loader, load = report.environment.settings, report.inputs.loader, report.inputs.load
    if settings.backend != "tensorflow" or settings.keras2 or settings.loop != "fit":
        return False
    if loader.untuned or loader.continues or (loader.kind == "PyDataset" and loader.workers):
        return False
    busy = load is not None and load.process_cores >= thresholds.STALL_BUSY * load.cores
    return busy and model_is_on_cpu(report)
