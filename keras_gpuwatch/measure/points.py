"""Groups steps into the points of the step-time scalars."""

from collections.abc import Callable

from keras_gpuwatch.measure.step import QUICK_S, Step
from keras_gpuwatch.measure.totals import Totals
from keras_gpuwatch.measure.wait import Split
from keras_gpuwatch.options import UpdateFreq

_WINDOW_S = 0.25  # under "auto", quick steps are averaged over this long


class Points:
    def __init__(
        self, update_freq: UpdateFreq, emit: Callable[[int, float, dict[str, float]], None]
    ) -> None:
        """`emit` gets the step within the fit, the time on the run's clock, and the scalars."""
        self._update_freq = update_freq
        self._emit = emit
        self._totals = Totals()
        self._last = (0, 0.0)

    def add(self, last_step: int, step: Step, split: Split) -> None:
        alone = self._update_freq == "auto" and split.total >= QUICK_S * step.batches
        if alone:
            self.flush()
        self._totals.add(step, split)
        self._last = (last_step, split.end)
        if self._update_freq == "auto":
            full = alone or self._totals.total_s >= _WINDOW_S
        else:
            full = self._totals.steps >= self._update_freq
        if full:
            self.flush()

    def flush(self) -> None:
        """Emit a point for the steps since the last one, if there are any."""
        totals = self._totals
        if not totals.steps:
            return
        self._totals = Totals()
        mean = totals.mean_ms()
        share = totals.wait_share
        values = {
            "step_time/total_ms": mean.total,
            "step_time/input_wait_ms": mean.input_wait,
            "step_time/compute_ms": mean.compute,
            "step_time/other_ms": mean.other,
            "step_time/input_wait_pct": None if share is None else 100 * share,
            "throughput/samples_per_s": totals.samples_per_s,
        }
        self._emit(*self._last, {tag: value for tag, value in values.items() if value is not None})
