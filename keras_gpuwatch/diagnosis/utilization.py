"""Whether the GPU utilization figure is a problem, in one sentence."""

from statistics import fmean

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.diagnose import largest_overhead
from keras_gpuwatch.diagnosis.facts import is_on_cpu, of_whole, reading, used_gpus, working_s
from keras_gpuwatch.record.devices import Gpu
from keras_gpuwatch.record.report import Report

_INSTEAD = "so go by samples per second"
_IDLE_BECAUSE = {
    "input_bound": "the input holds it up",
    "small_steps": "the steps are so small that starting each one leaves the GPU idle",
    "eager_step": "Python starts each op by itself",
    "large_batches": "the GPU waits while each batch is copied to it",
    "recompiling": "the GPU waits while the step is compiled again",
    "slow_callback": "the GPU waits for callbacks",
    "validation_heavy": "much of the fit is validation",
    "short_epochs": "the GPU waits between epochs",
    "iterator_stall": "the GPU waits while TensorFlow stalls between epochs",
    "weights_on_cpu": "some weights are on the CPU",
    "rnn_not_cudnn": "a recurrent layer runs as many small kernels",
    "xla_disabled": "without XLA, the step runs as many small kernels",
    "small_ops": "a layer runs as many small kernels",
    "costly_layer": "a part of the step does its work on the host",
}


def utilization_sentence(report: Report) -> str:
    """Say how busy the GPU was and whether that is a problem, or why that is not known."""
    devices = report.devices
    if is_on_cpu(report):
        return "The model is not on a GPU, so there is no GPU utilization to judge."
    gpus = used_gpus(report) or list(devices.gpus)
    if devices.nvml_problem and not any("utilization_pct" in gpu.readings for gpu in gpus):
        return f"GPU utilization is unavailable ({devices.nvml_problem}), {_INSTEAD}."
    if not any(gpu.readings for gpu in gpus):
        return f"GPU utilization was not measured, {_INSTEAD}."
    if not any("utilization_pct" in gpu.readings for gpu in gpus):
        return f"This card does not report its utilization, {_INSTEAD}."
    if not used_gpus(report) and (len(gpus) > 1 or devices.placement is not None):
        return f"It is not known that the model is on a watched card, {_INSTEAD}."
    stats = [stat for gpu in gpus if (stat := reading(gpu, "utilization_pct"))]
    if not stats or report.verdict == "too_short":
        return "The fit was too short to judge GPU utilization."
    mean_pct = fmean(stat.mean for stat in stats)
    if len(gpus) == 1 and (fall := _fall(report, gpus[0])):
        return f"GPU utilization {fall}, which is a problem if samples per second fell with it."
    return f"GPU utilization averaged {mean_pct:.0f}%{_meaning(report, gpus, mean_pct)}."


def _meaning(report: Report, gpus: list[Gpu], mean_pct: float) -> str:
    """Return the rest of the sentence that begins with the mean utilization."""
    wait = report.input_wait_share
    others = (reading(gpu, "others_utilization_pct") for gpu in gpus)
    if any(stat and stat.mean >= thresholds.OTHERS_UTILIZATION_PCT for stat in others):
        return f", but that includes other processes' work, {_INSTEAD}"
    if wait is not None and wait >= thresholds.STARVED and mean_pct < thresholds.BUSY_PCT:
        least = "at least " if report.input_wait_is_lower_bound else ""
        waited = of_whole(report, report.time_s.input_wait or 0.0)
        return f", and could be higher: {least}{waited} is spent waiting for input"
    if mean_pct >= thresholds.BUSY_PCT:
        return ", which is healthy: the GPU is kept busy"
    for finding in report.findings:
        if finding.severity != "info" and finding.id in _IDLE_BECAUSE:
            return f", and could be higher: {_IDLE_BECAUSE[finding.id]}"
    cause, _, seconds = largest_overhead(report)
    if seconds >= (1 - mean_pct / 100) * working_s(report) / 2:
        return f", and could be higher: {_IDLE_BECAUSE[cause]}"
    if wait is None:
        return "; with input wait unavailable, slow input and a small model cannot be told apart"
    return ", and the idle time is unexplained: input keeps up. A capture shows what the host does"


def _fall(report: Report, gpu: Gpu) -> str | None:
    """Say how far utilization fell from the run's first third to its last, if it fell much."""
    tag = f"gpu{gpu.index}/utilization_pct"
    values = [window.readings[tag] for window in report.timeline if tag in window.readings]
    third = len(values) // 3
    if third < thresholds.MIN_SAMPLES:
        return None
    early = fmean(values[:third])
    late = fmean(values[-third:])
    fell = late < early * (1 - thresholds.UTILIZATION_FALL) and early - late >= 5
    return f"fell from {early:.0f}% to {late:.0f}%" if fell else None
