"""The steps beside a capture, which are no part of the steady state."""

import collections
import statistics

from keras_gpuwatch.measure.step import Step
from keras_gpuwatch.measure.totals import Totals
from keras_gpuwatch.measure.wait import Split

_RECENT_STEPS = 10  # the fewest that set off a capture for a slowdown


class Profiled:
    def __init__(self) -> None:
        self.totals = Totals()
        self._recent_s: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._expected_s = 0.0

    def add_steady(self, step: Step, compute_s: float) -> None:
        self._recent_s.append(compute_s / step.batches)

    def add(self, step: Step, split: Split) -> None:
        self.totals.add(step, split)
        if self._recent_s:
            self._expected_s += statistics.fmean(self._recent_s) * step.batches

    def overhead_s(self, steady: Totals) -> float | None:
        """What taking, saving and reading captures added to these steps' compute.

        It is their excess over both the steps just before them and the steady state.
        """
        if not (self.totals.is_split and steady.is_split):
            return None
        usual_s = steady.compute_s / steady.steps * self.totals.steps
        return max(self.totals.compute_s - max(self._expected_s, usual_s), 0.0)
