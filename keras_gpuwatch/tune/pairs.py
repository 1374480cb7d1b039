"""Times a change against the baseline, in alternating pairs."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from keras_gpuwatch.record.trials import LIKELY_GAIN, Outcome
from keras_gpuwatch.tune.live.clock import OutOfTime

WORTHWHILE = 1.03  # a smaller gain is not worth an edit

_USUAL_PAIRS, _MOST_PAIRS = 3, 12
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201)
_PRECISE = 0.05  # half an interval's width, as a share


class Speedup(NamedTuple):
    """A geometric mean, and its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def outcome(self) -> Outcome:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "no_gain"

    @property
    def is_hidden(self) -> bool:
        """Whether it looks like a gain, which the noise still hides."""
        return self.low <= 1 and self.value > LIKELY_GAIN

    @classmethod
    def around(cls, value: float, half_width: float) -> "Speedup":
        """`half_width` is that of the interval of the logarithm."""
        return cls(value, value / math.exp(half_width), value * math.exp(half_width))


def student(count: int) -> float:
    """How many standard errors a 95% interval reaches to each side, with that many values."""
    return _STUDENT[min(count - 2, len(_STUDENT) - 1)]


def speedup(ratios: list[float]) -> Speedup:
    """Student's interval, on the ratios' logarithms."""
    logs = [math.log(ratio) for ratio in ratios]
    half = student(len(logs)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Speedup.around(math.exp(statistics.fmean(logs)), half)


def measure(
    before: Callable[[], float],
    after: Callable[[], float],
    aim: float,
    patience_s: float = 0.0,
    clock: Callable[[], float] = time.monotonic,
) -> Speedup:
    """Each returns a time, or raises `OutOfTime`, which is passed on unless two pairs are done.

    Pairs go on until `aim`, or until more would not change the answer. A large gain that noise
    still hides gets `patience_s` more. They take turns at going first, so that a machine whose
    speed drifts favours neither.
    """
    ratios: list[float] = []
    began = clock()
    while len(ratios) < _MOST_PAIRS:
        try:
            if len(ratios) % 2:
                after_s, before_s = after(), before()
            else:
                before_s, after_s = before(), after()
        except OutOfTime:
            if len(ratios) < 2:
                raise
            break
        ratios.append(before_s / after_s)
        if len(ratios) >= _USUAL_PAIRS:
            result, is_late = speedup(ratios), clock() + (clock() - began) / len(ratios) > aim
            is_hidden = result.is_hidden and clock() < max(aim, began) + patience_s
            if (is_late and not is_hidden) or _is_settled(result, len(ratios)):
                break
    return speedup(ratios)


def _is_settled(result: Speedup, count: int) -> bool:
    width = result.high / result.value - 1
    is_clear = result.high < WORTHWHILE or (result.low > 1.5 and width < 3 * _PRECISE)
    return is_clear or (count >= 2 * _USUAL_PAIRS and width < _PRECISE)
