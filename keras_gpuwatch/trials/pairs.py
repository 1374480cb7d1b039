"""Times a change against the baseline, in alternating pairs."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import mpmath

from keras_gpuwatch.record.trials import Outcome

LEAST_PAIRS, _USUAL_PAIRS, _MOST_PAIRS = 3, 6, 12
_PRECISE = 0.05  # half an interval's width, as a share


class Speedup(NamedTuple):
    """A geometric mean, and its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def outcome(self) -> Outcome:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "no_gain"


def speedup(ratios: list[float]) -> Speedup:
    """Student's interval, on the ratios' logarithms."""
    logs, freedom = [math.log(ratio) for ratio in ratios], len(ratios) - 1

    def both_tails(t: float) -> float:
        return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), True))

    t = float(
        mpmath.findroot(lambda t: both_tails(t) - 0.05, (1.9, 13), solver="bisect", verify=False)
    )
    mean, half = statistics.fmean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
    return Speedup(*(math.exp(mean + side * half) for side in (0, -1, 1)))


def measure(
    before: Callable[[], float],
    after: Callable[[], float],
    aim: float,
    deadline: float,
    clock: Callable[[], float] = time.monotonic,
) -> Speedup | None:
    """Each returns a time per batch. None if too few pairs fit before `deadline`.

    Pairs go on until `aim`, or until the interval is narrow, wherever it lies. They take turns
    at going first, so that a machine whose speed drifts favours neither.
    """
    ratios: list[float] = []
    began = clock()
    while len(ratios) < _MOST_PAIRS:
        pair_s = (clock() - began) / max(len(ratios), 1)
        if len(ratios) < LEAST_PAIRS:
            if clock() + pair_s * (LEAST_PAIRS - len(ratios)) > deadline:
                return None
        elif clock() + pair_s > aim or (len(ratios) >= _USUAL_PAIRS and _is_precise(ratios)):
            break
        if len(ratios) % 2:
            after_s, before_s = after(), before()
        else:
            before_s, after_s = before(), after()
        ratios.append(before_s / after_s)
    return speedup(ratios)


def _is_precise(ratios: list[float]) -> bool:
    result = speedup(ratios)
    return result.high / result.value - 1 < _PRECISE
