"""A step on the CPU runs slower after a pause, so ending the pause gains more than its length."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import model_is_on_cpu
from keras_gpuwatch.record.report import Report


def cold_ms(report: Report, ended_ms: float) -> float:
    """The compute per batch that would go, along with `ended_ms` of the pauses per batch."""
    step, detail, load = report.step_ms, report.time_detail, report.inputs.load
    idle_ms = (step.input_wait or 0.0) + (step.other or 0.0)
    if not (model_is_on_cpu(report) and load and detail.paused_steps and step.total and idle_ms):
        return 0.0
    paused = detail.paused_steps / detail.steady_steps
    before_ms, after_ms = idle_ms / paused, max(idle_ms - ended_ms, 0.0) / paused
    on_core_ms = min(step.compute or 0.0, load.process_cores * step.total)
    least_ms, longest_ms = thresholds.COLD_MS
    full_ms = min(max(thresholds.COLD_GROWTH * on_core_ms, least_ms), longest_ms)
    most_ms = min(full_ms * _coldness(before_ms), thresholds.COLD_SHARE * on_core_ms)
    return paused * most_ms * (1 - _coldness(after_ms) / _coldness(before_ms))


def _coldness(pause_ms: float) -> float:
    return pause_ms / (pause_ms + thresholds.COLD_HALF_PAUSE_MS)
