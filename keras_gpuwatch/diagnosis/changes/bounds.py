"""The largest share of a fit that each kind of fix could save. What was not measured counts in.

Each bound takes the report, and validation's share of a full epoch.
"""

from collections.abc import Iterable

from keras_gpuwatch.diagnosis.facts import is_on_cpu, working_s
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import CallbackTime


def input_wait(report: Report, validation_share: float) -> float:
    """Count what training's input costs, and validation, whose data may pass through its code."""
    stats = input_stats(report)
    if stats is None or stats.takes or report.input_wait_is_lower_bound:
        return 1.0
    waiting = max(stats.share, stats.wait_s / working_s(report))
    return max(waiting, loader_cpu_share(stats)) + validation_share


def loader_cpu_share(stats: InputStats) -> float:
    """Return the share of the fit's own CPU time that a loader takes beside a model on the CPU.

    No step need wait for such a loader. Other programs do not change this share, as they do a share
    of the machine.
    """
    load, loader = stats.load, stats.loader
    if load is None or not is_on_cpu(stats.report) or loader.in_memory or not loader.overlapped:
        return 0.0
    if not load.loader_cores:
        return 0.0
    return load.loader_cores / max(load.process_cores, load.loader_cores)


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
    return share_of_callbacks(report, report.time_detail.callbacks)


def share_of_callbacks(report: Report, timed: Iterable[CallbackTime]) -> float:
    """Return their share of the fit. What comes once in an epoch is spread over a whole one."""
    seen_s = working_s(report)
    cut_steps = max((report.time_detail.first_epoch_steps or 0) - report.steps, 0)
    uncut_s = seen_s + cut_steps * (report.step_ms.total or 0.0) / 1000
    share = 0.0
    for callback in timed:
        in_steps_s = callback.in_hooks_s("on_train_batch")
        share += in_steps_s / seen_s + (callback.total_s - in_steps_s) / uncut_s
    return share


def everything(report: Report, validation_share: float) -> float:
    return 1.0
