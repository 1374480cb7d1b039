"""What is said while a long call runs: when it will end, and where it stands if it hangs."""

from keras_gpuwatch.diagnosis.forecast_words import forecast_sentence, roughly
from keras_gpuwatch.record.report import Report

_LONG_S, _LEAST_LEFT_S = 60.0, 30.0  # a call that ends sooner gets no forecast
_SETTLED_S = 3.0  # of steady steps
_UNKNOWN_AFTER_S = 20.0
# The change at which it is said again: where more is counted now, and where the pace has changed.
_MORE_COUNTED, _OTHER_PACE = 0.05, 0.20


class Notices:
    """Remembers what has been said, so that only news is."""

    def __init__(self) -> None:
        self._said: Report | None = None  # the report whose forecast was said last
        self._said_unknown = self._said_standstill = False

    def news(self, report: Report) -> list[str]:
        """Return the lines that a running call's latest report calls for."""
        return list(filter(None, [self._forecast(report), self._standstill(report)]))

    def _standstill(self, report: Report) -> str | None:
        finding = next((found for found in report.findings if found.id == "standstill"), None)
        if finding is None or self._said_standstill:
            return None
        self._said_standstill = True
        return finding.summary

    def _forecast(self, report: Report) -> str | None:
        forecast = report.forecast
        step_s = (report.step_ms.total or 0.0) / 1000
        steady_s = report.time_detail.steady_steps * step_s
        if forecast is None:
            return self._why_unknown(report, steady_s)
        is_long = forecast.total_s >= max(_LONG_S, report.time_s.total + _LEAST_LEFT_S)
        if steady_s < _SETTLED_S or not is_long or report.standstill or not self._is_news(report):
            return None
        self._said = report
        return forecast_sentence(report)

    def _is_news(self, report: Report) -> bool:
        """Whether the forecast differs enough from the one that was said last."""
        said, forecast = self._said, report.forecast
        if said is None or said.forecast is None or forecast is None:
            return True
        change = abs(forecast.total_s / said.forecast.total_s - 1)
        if forecast.left_out != said.forecast.left_out:
            return change >= _MORE_COUNTED
        return change >= _OTHER_PACE and report.time_s.total >= 2 * said.time_s.total

    def _why_unknown(self, report: Report, steady_s: float) -> str | None:
        """Return, once, the line for a long fit whose epochs have no known length."""
        progress = report.progress
        if self._said_unknown or report.time_s.total < _UNKNOWN_AFTER_S or steady_s < _SETTLED_S:
            return None
        if progress is None or progress.planned_epoch_steps or report.kind != "fit":
            return None
        self._said_unknown = True
        return (
            f"1,000 steps take about {roughly(report.step_ms.total or 0.0)}. Keras does not know "
            "how many an epoch has, so a forecast follows once the first epoch ends."
        )
