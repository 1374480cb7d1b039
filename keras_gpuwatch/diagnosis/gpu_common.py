"""What the rules about hardware share."""

from keras_gpuwatch.diagnosis import gpu_thresholds as limits
from keras_gpuwatch.diagnosis.common import working_s
from keras_gpuwatch.record.devices import Gpu, Stat
from keras_gpuwatch.record.report import Report


def used_gpus(report: Report) -> list[Gpu]:
    return [gpu for gpu in report.devices.gpus if gpu.used_by_model]


def reading(gpu: Gpu, name: str) -> Stat | None:
    """The metric, if it has enough samples to go by."""
    stat = gpu.readings.get(name)
    return stat if stat and stat.samples >= limits.MIN_SAMPLES else None


def compute_s(report: Report) -> float:
    """The time that a faster device could shorten: the whole fit, where compute is unmeasured."""
    return working_s(report) if report.time_s.compute is None else report.time_s.compute
