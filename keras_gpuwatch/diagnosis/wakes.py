"""How long it is until tf.data's autotuner wakes, by the age of its iterator.

Each of its sleeps is twice the one before, up to a minute.
"""

import math
from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds


class _Sleep(NamedTuple):
    length_s: float
    left_s: float
    area: float  # the integral of `left_s` over the iterator's life so far


def rough_sleep_s(age_s: float) -> float:
    """About how long the autotuner sleeps at this age."""
    return min(age_s, thresholds.LONGEST_STALL_S)


def overlap(age_s: float, other_s: float) -> float:
    """How much the ranges around two ages share, from 0 to 1."""
    return max(1 - abs(math.log(age_s / other_s, thresholds.EPOCH_SPREAD**2)), 0.0)


def usual_s(age_s: float) -> float:
    """The mean time to the next wake, over iterators of about this age."""
    young_s, old_s = _around(age_s)
    return (_asleep(old_s).area - _asleep(young_s).area) / (old_s - young_s)


def shortest_s(age_s: float) -> float:
    young_s, old_s = _around(age_s)
    return max(_asleep(young_s).left_s - (old_s - young_s), 0.0)


def longest_s(age_s: float) -> float:
    young_s, old_s = _around(age_s)
    return _asleep(young_s).left_s if shortest_s(age_s) else _asleep(old_s).length_s


def _around(age_s: float) -> tuple[float, float]:
    """The youngest and the oldest that an iterator predicted to reach this age may be."""
    return age_s / thresholds.EPOCH_SPREAD, age_s * thresholds.EPOCH_SPREAD


def _asleep(age_s: float) -> _Sleep:
    area, sleep_s = 0.0, thresholds.FIRST_SLEEP_S
    while age_s > sleep_s:
        area, age_s = area + sleep_s**2 / 2, age_s - sleep_s
        sleep_s = min(2 * sleep_s, thresholds.LONGEST_STALL_S)
    return _Sleep(sleep_s, sleep_s - age_s, area + age_s * (sleep_s - age_s / 2))
