"""The sentences that give the forecast, and a finding's cost in its time."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.time_parts import AVOIDABLE
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.record.timing import Forecast

_SPENT = {
    "input_wait": "waiting for data",
    "callbacks": "callbacks",
    "recompile": "compiling again",
    "between_epochs": "the gaps between epochs",
    "stalls": "TensorFlow's stalls",
}
_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60))


def roughly(seconds: float) -> str:
    """Return a time to two digits, such as "45 seconds", "2.5 minutes" or "11 hours"."""
    unit, length_s = next((unit for unit in _UNITS if seconds >= 2 * unit[1]), ("second", 1))
    count = seconds / length_s
    figure = f"{count:,.0f}" if count >= 10 else f"{round(count, 3):.2g}"
    return f"{figure} {unit}" if figure == "1" else f"{figure} {unit}s"


def forecast_sentence(report: Report) -> str | None:
    """Say how long the call will take, how much of that can be avoided, and what is left out."""
    forecast = report.forecast
    if forecast is None:
        return None
    verb = "would have taken" if report.complete or report.ended_early else "will take"
    text = f"This call {verb} about {roughly(forecast.total_s)}"
    if report.kind == "fit":
        epochs = "its one epoch" if forecast.epochs == 1 else f"{forecast.epochs:,} epochs"
        text = f"This fit {verb} about {roughly(forecast.total_s)} for {epochs}"
    return " ".join([f"{text}{_avoidable(report, forecast)}.", *_left_out(forecast)])


def cost_sentence(report: Report, finding: Finding) -> str | None:
    """Say what a finding costs over the whole call, such as "It costs about 8 of 11 hours"."""
    if not finding.cost_s:
        return None
    cost = f"{finding.cost_is} {roughly(finding.cost_s)}"
    if report.forecast is not None:
        return f"It costs {cost} of the whole {roughly(report.forecast.total_s)}."
    so_far = "" if report.complete or report.ended_early else " so far"
    return f"It costs {cost} of the {roughly(report.time_s.total)}{so_far}."


def _avoidable(report: Report, forecast: Forecast) -> str:
    """Return a clause on the two largest losses that can be avoided, or else ""."""
    losses = sorted(((forecast.parts_s.get(part, 0.0), part) for part in AVOIDABLE), reverse=True)
    clauses = []
    for seconds, part in losses[:2]:
        if seconds >= thresholds.MENTION_SHARE * forecast.total_s:
            is_lower_bound = part == "input_wait" and report.input_wait_is_lower_bound
            how = "at least" if is_lower_bound else "about"
            clauses.append(f"{how} {roughly(seconds)} go to {_SPENT[part]}")
    return f", of which {' and '.join(clauses)}" if clauses else ""


def _left_out(forecast: Forecast) -> list[str]:
    unknown = []
    if "validation" in forecast.left_out:
        unknown.append("validation")
    if "epoch_end" in forecast.left_out:
        unknown.append("what happens at the end of an epoch")
    sentences = [f"That does not yet count {' or '.join(unknown)}."] if unknown else []
    if "cache" in forecast.left_out:
        sentences.append("Later epochs read from a cache, so they may be quicker than this one.")
    return sentences
