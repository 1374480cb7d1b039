"""Whether the GPU utilization figure is a problem, in one sentence."""

from statistics import fmean

from keras_gpuwatch.diagnosis import gpu_thresholds as limits
from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import model_is_on_cpu
from keras_gpuwatch.diagnosis.gpu_common import bulk_copy_ms, reading, used_gpus
from keras_gpuwatch.record.devices import Gpu
from keras_gpuwatch.record.report import Report

_INSTEAD = "so go by samples per second"


def utilization_sentence(report: Report) -> str:
    devices = report.devices
    if model_is_on_cpu(report):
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
    wait = report.input_wait_share
    others = (reading(gpu, "others_utilization_pct") for gpu in gpus)
    if any(stat and stat.mean >= limits.OTHERS_UTILIZATION_PCT for stat in others):
        return f", but that includes other processes' work, {_INSTEAD}"
    if wait is not None and wait >= thresholds.INPUT_WARNING:
        return f", and could be higher: {wait:.0%} of each step is spent waiting for input"
    if report.verdict == "overhead_bound":
        return ", and could be higher: much of the fit is spent outside the model's own work"
    if mean_pct >= limits.BUSY_PCT:
        return ", which is healthy: the GPU is kept busy"
    copy_share = bulk_copy_ms(report) / (report.step_ms.total or float("inf"))
    if copy_share >= limits.COPY_SHARE:
        return (
            f", and could be higher: {copy_share:.0%} of each step is spent copying the batch to "
            "the GPU, so send fewer bytes, such as `uint8` images that the model rescales"
        )
    if any(finding.severity != "info" for finding in report.findings):
        return ", and the findings say what holds the fit back"
    if wait is None:
        return "; with input wait unavailable, slow input and a small model cannot be told apart"
    return (
        ", which is no fault: input keeps up, and a model or batch this small leaves "
        "the GPU idle between kernels"
    )


def _fall(report: Report, gpu: Gpu) -> str | None:
    tag = f"gpu{gpu.index}/utilization_pct"
    values = [window.readings[tag] for window in report.timeline if tag in window.readings]
    third = len(values) // 3
    if third < limits.MIN_SAMPLES:
        return None
    early, late = fmean(values[:third]), fmean(values[-third:])
    fell = late < early * (1 - limits.UTILIZATION_FALL) and early - late >= 5
    return f"fell from {early:.0f}% to {late:.0f}%" if fell else None
