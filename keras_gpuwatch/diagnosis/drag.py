"""A capture slows the steps beside it, and neither a fix nor its gain should count that time."""

from dataclasses import replace

from keras_gpuwatch.diagnosis.common import epoch_steps
from keras_gpuwatch.record.report import Report


def without_drag(report: Report) -> Report:
    """The fit as it would have run with no capture.

    As far as the slowed steps waited less than the others, the drag only stood in for input wait.
    The rest is the watcher's time.
    """
    time, detail = report.time_s, report.time_detail
    if not (detail.capture_drag_s and time.compute and detail.epochs):
        return report
    drag_s = min(detail.capture_drag_s, time.compute)
    fetch_ms = detail.fetch_with_profiled_ms or 0.0
    spared_s = ((detail.fetch_ms or 0.0) - fetch_ms) * report.steps / 1000
    wait_s = min(max(spared_s, 0.0), drag_s) * report.inputs.loader.overlapped
    return replace(
        report,
        time_s=replace(
            time,
            compute=time.compute - drag_s,
            input_wait=(time.input_wait or 0.0) + wait_s,
            watcher=(time.watcher or 0.0) + drag_s - wait_s,
        ),
        time_detail=replace(
            detail,
            first_epoch_wait_s=(detail.first_epoch_wait_s or 0.0) + wait_s * _early_share(report),
            fetch_with_profiled_ms=fetch_ms + 1000 * wait_s / report.steps,
        ),
    )


def _early_share(report: Report) -> float:
    """The share of the captures that began in the first epoch."""
    early = [capture.first_step <= epoch_steps(report) for capture in report.captures]
    return sum(early) / len(early) if early else 1.0
