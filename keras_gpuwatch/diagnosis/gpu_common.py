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


def gpu_busy_ms(report: Report) -> float | None:
    """Per step, the time in which the model's busiest card ran a kernel.

    Utilization is averaged over more than the steps, so it is all put down to them: an upper bound.
    """
    stats = [reading(gpu, "utilization_pct") for gpu in used_gpus(report)]
    busy_pct = [stat.mean for stat in stats if stat]
    if not busy_pct or not report.steps or report.environment.settings.workers > 1:
        return None  # among workers, an idle card may be waiting for the others
    return 10 * max(*busy_pct, 1.0) * working_s(report) / report.steps


def bulk_copy_ms(report: Report) -> float:
    """Per step, the time for which the GPU waits while a large batch is copied to it."""
    copy_ms = report.time_detail.copy_ms or 0.0
    return copy_ms if copy_ms >= limits.BULK_COPY_MS else 0.0


def compute_s(report: Report) -> float:
    """The time that a faster device could shorten: the whole fit, where compute is unmeasured."""
    return working_s(report) if report.time_s.compute is None else report.time_s.compute
