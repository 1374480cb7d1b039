"""What a fix does to TensorFlow's stalls as it frees an iterator.

A stall lasts until tf.data's autotuner next wakes. The last epoch's training iterator outlives the
fit, so it adds no stall.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds, wakes
from keras_gpuwatch.diagnosis.common import model_is_on_cpu, working_s
from keras_gpuwatch.record.report import Report


class _Ages(NamedTuple):
    """How old the first epoch's iterator is when it is freed, and how old the later ones are."""

    first_s: float
    later_s: float


def unstalled_s(report: Report) -> float:
    return max(working_s(report) - (report.time_detail.iterator_stalls_s or 0.0), 1e-9)


def remaining_s(report: Report, after_s: float, early_s: float, fills_cache: bool) -> float:
    """What would be left of the stalls after epochs, if `unstalled_s` became `after_s`.

    `early_s` of the time that goes lies in the first epoch, and none if that `fills_cache`. As many
    epochs would stall, each until the wake after its new end.
    """
    detail, compile_s = report.time_detail, report.time_s.compile or 0.0
    if not detail.iterator_stalls or not detail.iterator_stalls_s:
        return 0.0
    kept_s = fills_cache * (unstalled_s(report) - after_s) / max(detail.epochs - 1, 1)
    before = _ages(report, unstalled_s(report) - early_s, compile_s + early_s)
    after = _ages(report, after_s - kept_s, compile_s + kept_s)
    stall_s = detail.iterator_stalls_s / detail.iterator_stalls
    if _mean(report, wakes.shortest_s, before) <= stall_s <= _mean(report, wakes.longest_s, before):
        # How near a wake an epoch happened to end tells nothing of a far shorter one.
        luck_s = stall_s - _mean(report, wakes.usual_s, before)
        luck_s *= _mean(report, wakes.overlap, before, after)
        stall_s = max(_mean(report, wakes.usual_s, after) + luck_s, 0.0)
    else:  # the wakes do not explain these stalls, so they shrink with the epochs
        stall_s *= _mean(report, wakes.rough_sleep_s, after)
        stall_s /= _mean(report, wakes.rough_sleep_s, before)
    return detail.iterator_stalls * stall_s


def hidden_s(report: Report, pauses_s: float) -> float:
    """A pause at the end of an epoch hides stalls: these return once `pauses_s` is gone."""
    epochs = report.time_detail.epochs
    if epochs < 2 or not _can_stall(report):
        return 0.0
    sleep_s = _mean(report, wakes.rough_sleep_s, _ages(report, unstalled_s(report) - pauses_s))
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


def _ages(report: Report, even_s: float, early_s: float = 0.0) -> _Ages:
    """All epochs share `even_s`, and the first has `early_s` as well."""
    epoch_s = max(even_s / max(report.time_detail.epochs, 1), 1e-9)
    return _Ages(epoch_s + early_s, epoch_s)


def _mean(report: Report, at_age: Callable[..., float], *ages: _Ages) -> float:
    """Average over the iterators that the fit frees."""
    firsts, laters = zip(*ages, strict=True)
    later = max(report.time_detail.epochs - 2, 0)
    return (at_age(*firsts) + later * at_age(*laters)) / (1 + later)


def _can_stall(report: Report) -> bool:
    """Whether an autotuned iterator is freed after each epoch, beside a model that is busy."""
    settings, loader, load = report.environment.settings, report.inputs.loader, report.inputs.load
    if settings.backend != "tensorflow" or settings.keras2 or settings.loop != "fit":
        return False
    if loader.untuned or loader.continues or (loader.kind == "PyDataset" and loader.workers):
        return False
    busy = load is not None and load.process_cores >= thresholds.STALL_BUSY * load.cores
    return busy and model_is_on_cpu(report)
