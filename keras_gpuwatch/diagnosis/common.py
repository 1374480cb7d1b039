"""Facts about a fit that several rules need."""

from keras_gpuwatch.record.report import Report


def working_s(report: Report) -> float:
    """The fit without first compilation and the watcher: the base of every share."""
    time = report.time_s
    return max(time.total - (time.compile or 0.0) - (time.watcher or 0.0), 1e-9)


def epoch_steps(report: Report) -> float:
    return report.steps / max(report.time_detail.epochs, 1)


def model_is_on_cpu(report: Report) -> bool:
    placement = report.devices.placement
    return placement is not None and not placement.on_gpu
