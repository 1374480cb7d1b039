"""The one interval: how far a speed-up can be trusted, from the ratios of paired timings."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from keras_gpuwatch.record.trials import Outcome

# Student's t for a two-sided 95% interval, with 1, 2, 3... degrees of freedom. More degrees than
# are listed get the last value, which is then a little wide.
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179)

# What is assumed of a ratio's noise before any is seen: each of its two timings is off by about
# 5%. The assumption weighs as much as two degrees of freedom, so measurements soon outweigh it.
ASSUMED_NOISE = 0.05 * math.sqrt(2)
_ASSUMED_DEGREES = 2


class Speedup(NamedTuple):
    """How many times as fast one version is as another, with the 95% interval of that."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, half_width: float) -> "Speedup":
        """Make one from half the width of the interval of its logarithm."""
        return cls(value, value / math.exp(half_width), value * math.exp(half_width))

    @property
    def half_width(self) -> float:
        return math.log(self.high / self.value)

    @property
    def outcome(self) -> Outcome:
        if self.low > 1:
            return "faster"
        if self.high < 1:
            return "slower"
        return "no_gain"

    def then(self, other: "Speedup") -> "Speedup":
        """Combine it with a speed-up that was measured on top of it, in other timings."""
        half_width = math.hypot(self.half_width, other.half_width)
        return Speedup.around(self.value * other.value, half_width)


def student(degrees: int) -> float:
    """Return how many standard errors a 95% interval reaches to each side."""
    return _STUDENT[min(degrees, len(_STUDENT)) - 1]


def speedup_of(ratios: Sequence[float], noise: float = 0.0) -> Speedup:
    """Return the geometric mean of the ratios, with a moderated t interval on their logarithms.

    A few timings can agree by luck, and a single one has no spread at all. So the variance pools
    what was seen with what was assumed (Smyth, 2004):

        variance = (assumed degrees * assumed noise ** 2 + sum of squares) / all degrees

    Args:
        noise: What is known of one ratio's standard error from inside its timings.
    """
    logarithms = [math.log(ratio) for ratio in ratios]
    mean = statistics.fmean(logarithms)
    seen_squares = sum((logarithm - mean) ** 2 for logarithm in logarithms)
    assumed_squares = _ASSUMED_DEGREES * max(ASSUMED_NOISE, noise) ** 2
    degrees = _ASSUMED_DEGREES + len(logarithms) - 1
    variance = (assumed_squares + seen_squares) / degrees
    standard_error = math.sqrt(variance / len(logarithms))
    return Speedup.around(math.exp(mean), student(degrees) * standard_error)
