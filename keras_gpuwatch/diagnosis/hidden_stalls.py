"""A pause between epochs hides TensorFlow's iterator stalls, so ending it brings them out."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import model_is_on_cpu, working_s
from keras_gpuwatch.record.report import Report


def hidden_stalls_s(report: Report, pauses_s: float) -> float:
    """The stalls to expect once `pauses_s`, spread over the ends of all epochs, is gone."""
    epochs = report.time_detail.epochs
    if epochs < 2 or not _can_stall(report):
        return 0.0
    rest_s = working_s(report) - pauses_s - (report.time_detail.iterator_stalls_s or 0.0)
    sleep_s = min(max(rest_s / epochs, 1e-9), thresholds.LONGEST_STALL_S)
    # A stall lasts until the autotuner next wakes, and short ones are the most common.
    hidden = 1 - (1 - min(pauses_s / epochs / sleep_s, 1.0)) ** 2
    return (epochs - 1) * thresholds.STALL_SHARE * sleep_s * hidden


def _can_stall(report: Report) -> bool:
    """Whether an autotuned iterator is freed after each epoch, beside a model that is busy."""
    settings, loader, load = report.environment.settings, report.inputs.loader, report.inputs.load
    if settings.backend != "tensorflow" or settings.keras2 or settings.loop != "fit":
        return False
    if loader.untuned or loader.continues or (loader.kind == "PyDataset" and loader.workers):
        return False
    busy = load is not None and load.process_cores >= thresholds.STALL_BUSY * load.cores
    return busy and model_is_on_cpu(report)
