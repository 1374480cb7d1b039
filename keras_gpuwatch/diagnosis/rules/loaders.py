"""A loader written in Python: too few workers, the wrong kind, or slow to restart."""

from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Part
from keras_gpuwatch.diagnosis.changes.workers import more_workers
from keras_gpuwatch.diagnosis.facts import is_worth, working_s
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats
from keras_gpuwatch.diagnosis.rules.inputs import is_serial_by_lock
from keras_gpuwatch.diagnosis.rules.slowdown import slowdown
from keras_gpuwatch.record.report import Report


def python_loader(report: Report) -> Iterator[Cause]:
    """Find a Python loader that needs more workers.

    `serial_loader` where threads would help, `gil_bound_loader` where only processes would.
    """
    stats = input_stats(report)
    if stats is None or not stats.is_starved:
        return
    lost_s = stats.lost_s - (report.time_detail.loader_hooks_s or 0.0)  # no worker runs those
    if not is_worth(report, lost_s):
        return
    gil_bound = stats.is_gil_bound or stats.competition == "gil"
    has_no_room = stats.is_saturated or stats.competition == "cores" or stats.workers_keep_up
    if (has_no_room and not gil_bound) or is_serial_by_lock(stats) or _wait_mostly_grew(stats):
        return
    if (advice := more_workers(stats)) is not None:
        yield Cause(
            "gil_bound_loader" if stats.is_gil_bound else "serial_loader",
            describe(stats),
            advice,
            lost_s,
            part=Part.INPUT,
            evidence={
                "batch_ms": stats.batch_ms,
                "gil_share": stats.load.loader_gil_share if stats.load else None,
            },
        )


def describe(stats: InputStats) -> str:
    """Say how often a Python loader gives a batch, and what limits it."""
    loader = stats.loader
    text = f"The {loader.kind} `{loader.name}` gives a batch every {stats.batch_ms:.3g} ms"
    if stats.is_gil_bound:
        return f"{text}, in Python code that holds the GIL, so threads cannot share the work."
    if (loader.workers or 0) > 1:
        return f"{text}: its {loader.workers} workers cannot keep up."
    return f"{text}, and makes them one at a time."


def _wait_mostly_grew(stats: InputStats) -> bool:
    """Whether most of the wait came as the fit went on, which more workers would not stop."""
    return any(
        decay.evidence["part"] == "input_wait"
        and decay.evidence["early_ms"] <= (1 - thresholds.GROWTH_OF_WAIT) * stats.wait_ms
        for decay in slowdown(stats.report)
    )


def slow_restart(report: Report) -> Iterator[Cause]:
    """Find epochs that wait for the loader to stop and start, or for its first batch."""
    stats = input_stats(report)
    detail = report.time_detail
    if stats is None or detail.epochs < 2 or stats.stage_that_fills:
        return
    loader = stats.loader
    hooks_s = detail.loader_hooks_s or 0.0
    is_hook = hooks_s >= detail.epochs * thresholds.SLOW_START_S and is_worth(report, hooks_s)
    lost_s = hooks_s
    if not is_hook:
        lost_s = (detail.input_restart_s or 0.0) + stats.refill_s
        if stats.is_starved or lost_s < thresholds.INPUT_CRITICAL_SHARE * working_s(report):
            return  # slow workers are slow to finish their queue, too
    if is_hook:
        fix = "Do less in its `on_epoch_end` and `on_epoch_begin`, where that time goes."
    elif loader.kind == "DataLoader" and loader.processes and not loader.persistent:
        fix = (
            "Create the DataLoader with `persistent_workers=True`. The workers then no longer see "
            "changes that you make to the dataset between epochs."
        )
    elif loader.workers:
        fix = (
            "Keras stops and starts the workers in every epoch, so make epochs longer: return "
            "several passes from `__len__`, and divide `epochs`, and any patience, by as much."
        )
    else:
        fix = "Move whatever it does before its first batch out of the epochs, and do that once."
    yield Cause(
        "shuffle_refill",
        f"Each epoch waits {lost_s / detail.epochs:.3g} s for the input to stop and start again.",
        Advice(fix, settings={"remedy": "start"}),
        min(lost_s, stats.wait_s),
        part=Part.INPUT,
        evidence={"wait_per_epoch_s": lost_s / detail.epochs},
    )
