"""A loader written in Python: too few workers, the wrong kind, or slow to restart."""

from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Cause, Change, Part
from keras_gpuwatch.diagnosis.changes.workers import more_workers
from keras_gpuwatch.diagnosis.facts import is_worth, working_s
from keras_gpuwatch.diagnosis.rules.slowdown import slowdown
from keras_gpuwatch.diagnosis.rules.supply import is_serial_by_lock
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.record.report import Report


def python_loader(report: Report) -> Iterator[Cause]:
    """`serial_loader` where threads would help, `gil_bound_loader` where only processes would."""
    supply = supply_of(report)
    if supply is None or not supply.is_starved or not is_worth(report, supply.lost_s):
        return
    gil_bound = supply.is_gil_bound or supply.competition == "gil"
    has_no_room = supply.is_saturated or supply.competition == "cores" or supply.workers_keep_up
    if (has_no_room and not gil_bound) or is_serial_by_lock(supply) or _wait_mostly_grew(supply):
        return
    if (change := more_workers(supply)) is not None:
        yield Cause(
            "gil_bound_loader" if supply.is_gil_bound else "serial_loader",
            describe(supply),
            change,
            supply.lost_s,
            part=Part.INPUT,
            evidence={
                "batch_ms": supply.batch_ms,
                "gil_share": supply.load.loader_gil_share if supply.load else None,
            },
        )


def describe(supply: Supply) -> str:
    loader = supply.loader
    text = f"The {loader.kind} `{loader.name}` gives a batch every {supply.batch_ms:.3g} ms"
    if supply.is_gil_bound:
        return f"{text}, in Python code that holds the GIL, so threads cannot share the work."
    if (loader.workers or 0) > 1:
        return f"{text}: its {loader.workers} workers cannot keep up."
    return f"{text}, and makes them one at a time."


def _wait_mostly_grew(supply: Supply) -> bool:
    return any(
        decay.evidence["part"] == "input_wait"
        and decay.evidence["early_ms"] <= (1 - thresholds.GROWTH_OF_WAIT) * supply.wait_ms
        for decay in slowdown(supply.report)
    )


def slow_restart(report: Report) -> Iterator[Cause]:
    """Each epoch waits for the loader to stop and start, or for its first batch."""
    supply, detail = supply_of(report), report.time_detail
    if supply is None or detail.epochs < 2 or supply.stage_that_fills:
        return
    loader, hooks_s = supply.loader, detail.loader_hooks_s or 0.0
    lost_s, is_hook = (detail.input_restart_s or 0.0) + supply.refill_s, False
    if hooks_s >= detail.epochs * thresholds.SLOW_START_S and is_worth(report, hooks_s):
        lost_s, is_hook = hooks_s, True
    elif supply.is_starved or lost_s < thresholds.INPUT_CRITICAL_SHARE * working_s(report):
        return  # slow workers are slow to finish their queue, too
    if is_hook:
        fix = (
            "In its `on_epoch_end`, shuffle indices and not the data, and list the files only once."
        )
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
        fix = "Do its set-up, such as listing or opening files, once and not in every epoch."
    yield Cause(
        "shuffle_refill",
        f"Each epoch waits {lost_s / detail.epochs:.3g} s for the input to stop and start again.",
        Change(fix, settings={"remedy": "start"}),
        min(lost_s, supply.wait_s),
        part=Part.INPUT,
        evidence={"wait_per_epoch_s": lost_s / detail.epochs},
    )
